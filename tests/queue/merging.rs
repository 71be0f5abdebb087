//! One entry per key: how adds, timers, `reschedule` and `remove` combine.

use std::future::ready;
use std::time::Duration;

use keylane::{Action, AddOptions, Jitter, KeyState, Priority};
use tokio::time::{advance, sleep};

use crate::harness::*;

const HOUR: Duration = secs(3600);

#[test]
fn a_repeated_add_keeps_its_place() {
    let queue = queue();
    ["a", "b", "a"].into_iter().for_each(|key| queue.add(key));
    assert_eq!(finish_all(&queue), ["a", "b"]);
    assert!(queue.is_empty());
}

#[test]
fn any_number_of_adds_during_a_run_give_one_more_run_after_it() {
    let queue = builder().concurrency(8).build().unwrap();
    queue.add("k");
    let item = take(&queue, "k");
    (0..5).for_each(|_| queue.add("k"));
    assert!(queue.try_get().is_none());
    item.finish(Action::done());
    assert_eq!(finish_all(&queue), ["k"]);
}

#[tokio::test(start_paused = true)]
async fn the_earliest_time_and_the_highest_priority_win() {
    let queue = queue();
    queue.add_with("k", AddOptions::new().after(secs(9)).priority(Priority::High));
    queue.add_with("k", AddOptions::new().after(secs(5)).priority(Priority::Low));
    queue.add_after("k", secs(7));
    let status = queue.status("k").unwrap();
    assert_eq!((status.due_in, status.priority), (Some(secs(5)), Priority::High));
}

#[tokio::test(start_paused = true)]
async fn an_add_during_a_run_merges_with_the_action() {
    for (added, requeued) in [(3, 8), (8, 3)] {
        let queue = queue();
        queue.add("k");
        let item = take(&queue, "k");
        queue.add_with("k", AddOptions::new().after(secs(added)).priority(Priority::High));
        item.finish(Action::requeue_after(secs(requeued)));
        let status = queue.status("k").unwrap();
        assert_eq!((status.due_in, status.priority), (Some(secs(3)), Priority::High));
    }
}

#[tokio::test(start_paused = true)]
async fn an_add_replaces_a_later_timer() {
    let queue = queue();
    let runs = serve(&queue, |_, _| ready(Action::done()));
    queue.add_after("k", 5 * HOUR);
    queue.add("k");
    sleep(6 * HOUR).await;
    assert_eq!(runs.of("k"), [secs(0)]);
}

#[tokio::test(start_paused = true)]
async fn huge_delays_neither_panic_nor_disturb_a_short_one() {
    let year = 365 * 24 * HOUR;
    let queue = queue();
    let runs = serve(&queue, |_, _| ready(Action::done()));
    queue.add_after("far", 3 * year);
    queue.add_after("never", Duration::MAX);
    queue.add_after("soon", secs(1));
    for _ in 0..4 {
        sleep(year).await;
    }
    assert_eq!(runs.all(), [("soon", secs(1)), ("far", 3 * year)]);
    assert_eq!(due_in(&queue, "never"), Duration::MAX);
}

#[tokio::test(start_paused = true)]
async fn every_way_to_give_a_delay_takes_the_largest_duration() {
    let queue = builder().jitter(Jitter::fraction(f64::MAX)).build().unwrap();
    for (key, action) in
        [Action::requeue_after, Action::advance_after, Action::retry_after].into_iter().enumerate()
    {
        queue.add(key);
        take(&queue, key).finish(action(Duration::MAX));
    }
    queue.reschedule(3, Duration::MAX);
    queue.add_with(4, AddOptions::new().after(Duration::MAX).spread(Duration::MAX));
    assert!((0..5).all(|key| due_in(&queue, key) == Duration::MAX));
}

#[tokio::test(start_paused = true)]
async fn reschedule_moves_a_timer_later_or_earlier() {
    let queue = queue();
    let runs = serve(&queue, |_, _| ready(Action::done()));
    queue.add_after("later", secs(600));
    queue.add_after("earlier", secs(600));
    sleep(secs(300)).await;
    queue.reschedule("later", secs(600));
    queue.reschedule("earlier", secs(1));
    queue.reschedule("new", secs(2));
    sleep(HOUR).await;
    assert_eq!(runs.all(), [("earlier", secs(301)), ("new", secs(302)), ("later", secs(900))]);
}

#[tokio::test(start_paused = true)]
async fn reschedule_takes_a_ready_key_out_of_line() {
    let queue = queue();
    queue.add_with("k", AddOptions::new().priority(Priority::Low));
    queue.reschedule("k", secs(5));
    let status = queue.status("k").unwrap();
    assert_eq!((status.state, status.priority), (KeyState::Delayed, Priority::Low));
    assert!(queue.try_get().is_none());
}

#[tokio::test(start_paused = true)]
async fn remove_forgets_a_timer_and_failures() {
    let queue = queue();
    queue.add("k".to_owned());
    queue.try_get().unwrap().finish(Action::retry());
    assert!(queue.remove("k"));
    assert!(!queue.remove("k"));
    advance(HOUR).await;
    assert!(queue.is_empty());
    queue.add("k".to_owned());
    assert_eq!(queue.try_get().unwrap().failures(), 0);
}

#[test]
fn a_removed_run_finishes_and_its_action_is_ignored() {
    let queue = queue();
    queue.add("k");
    let item = take(&queue, "k");
    queue.add("k");
    assert!(queue.remove("k"));
    assert!(!queue.remove("k"));
    assert_eq!(queue.stats().running, 1);
    item.finish(Action::requeue());
    assert!(queue.is_empty());
}

#[test]
fn an_add_after_a_remove_runs_fresh_once_the_old_run_has_ended() {
    let queue = builder().concurrency(2).build().unwrap();
    queue.add("k");
    let item = take(&queue, "k");
    queue.remove("k");
    queue.add("k");
    assert!(queue.try_get().is_none());
    item.finish(Action::retry_after(HOUR));
    assert_eq!(take(&queue, "k").failures(), 0);
}

#[tokio::test(start_paused = true)]
async fn add_spread_is_low_priority_repeatable_and_within_its_span() {
    let times = |seed| {
        let queue = builder().seed(seed).build().unwrap();
        queue.add_spread(0..1000, secs(30));
        assert_eq!(queue.status(&0).unwrap().priority, Priority::Low);
        (0..1000).map(|key| due_in(&queue, key)).collect::<Vec<_>>()
    };
    assert_eq!(times(1), times(1));
    assert_ne!(times(1), times(2));
    let mut thirds = [0; 3];
    times(1).iter().for_each(|time| thirds[time.as_secs() as usize / 10] += 1);
    assert!(thirds.iter().all(|count| (280..390).contains(count)), "{thirds:?}");
}

#[tokio::test(start_paused = true)]
async fn stats_count_each_key_in_one_state() {
    let queue = builder().concurrency(5).build().unwrap();
    queue.add(0);
    take(&queue, 0).finish(Action::wait_for(std::future::pending::<()>()));
    (1..=6).for_each(|key| queue.add(key));
    let _running = [take(&queue, 1), take(&queue, 2)];
    queue.add(1);
    (7..=9).for_each(|key| queue.add_after(key, HOUR));

    let stats = queue.stats();
    assert_eq!((stats.waiting, stats.running, stats.delayed, stats.ready), (1, 2, 3, 4));
    assert_eq!((queue.len(), stats.concurrency, stats.closed), (10, 5, false));
    let states = [0, 1, 7, 3].map(|key| queue.status(&key).unwrap().state);
    assert_eq!(states, [KeyState::Waiting, KeyState::Running, KeyState::Delayed, KeyState::Ready]);
    assert_eq!(queue.status(&10), None);
}

#[tokio::test(start_paused = true)]
async fn the_action_of_a_removed_run_is_ignored_also_if_it_has_stood_aside() {
    let queue = queue();
    serve(&queue, |_, _| keylane::step_aside(work(secs(2), Action::requeue_after(secs(60)))));
    queue.add("k");
    sleep(secs(1)).await;
    queue.remove("k");
    sleep(secs(2)).await;
    assert!(queue.is_empty());
}
