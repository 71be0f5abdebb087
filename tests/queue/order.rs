//! Priorities, starvation and `advance`.

use keylane::{Action, AddOptions, Priority, WorkQueue, WorkQueueBuilder};
use tokio::time::{advance, sleep};

use crate::harness::*;

fn at(priority: Priority) -> AddOptions {
    AddOptions::new().priority(priority)
}

#[tokio::test(start_paused = true)]
async fn higher_priority_goes_first_and_then_whichever_came_due_first() {
    let queue = queue();
    queue.add_with("low", at(Priority::Low));
    queue.add_after("timer", secs(1));
    queue.add("first");
    advance(secs(2)).await;
    queue.add("last");
    queue.add_with("high", at(Priority::High));
    assert_eq!(finish_all(&queue), ["high", "first", "timer", "last", "low"]);
}

#[tokio::test(start_paused = true)]
async fn timers_due_at_the_same_moment_keep_the_order_of_their_adds() {
    let queue = queue();
    (0..100).for_each(|key| queue.add_after(key, secs(1)));
    advance(secs(1)).await;
    assert_eq!(finish_all(&queue), Vec::from_iter(0..100));
}

#[test]
fn a_key_whose_priority_is_raised_keeps_its_place() {
    let queue = queue();
    queue.add("a");
    queue.add_with("b", at(Priority::Low));
    queue.add("c");
    queue.add("b");
    assert_eq!(finish_all(&queue), ["a", "b", "c"]);
}

#[test]
fn no_level_is_passed_over_more_than_nine_times_in_a_row() {
    let queue = queue();
    for priority in [Priority::Low, Priority::Normal, Priority::High] {
        (0..200).for_each(|n| queue.add_with((priority, n), at(priority)));
    }
    let order = &finish_all(&queue)[..200];
    for priority in [Priority::Low, Priority::Normal] {
        let longest_wait = order.split(|key| key.0 == priority).map(<[_]>::len).max();
        assert_eq!(longest_wait, Some(9), "{priority:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn low_keys_run_although_normal_ones_saturate_the_queue() {
    let queue = queue();
    (0..100).for_each(|key| queue.add(key));
    (100..103).for_each(|key| queue.add_with(key, at(Priority::Low)));
    let runs = serve(&queue, |_, _| work(secs(1), Action::requeue_after(secs(30))));
    sleep(secs(30)).await;
    assert_eq!([100, 101, 102].map(|key| runs.of(key)), [[secs(9)], [secs(19)], [secs(29)]]);
}

#[test]
fn an_event_goes_ahead_of_requeued_low_keys() {
    let queue = queue();
    (0..100).for_each(|key| queue.add_with(key, at(Priority::Low)));
    (0..100).for_each(|key| take(&queue, key).finish(Action::requeue()));
    queue.add(100);
    assert_eq!(finish_all(&queue)[..2], [100, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_high_key_takes_the_first_worker_that_is_free_once_it_is_due() {
    let queue = queue();
    (0..100).for_each(|key| queue.add_with(key, at(Priority::Low)));
    queue.add_with(100, at(Priority::High).after(millis(1500)));
    let runs = serve(&queue, |_, _| work(secs(1), Action::done()));
    sleep(secs(5)).await;
    assert_eq!(runs.of(100), [secs(2)]);
}

#[tokio::test(start_paused = true)]
async fn each_action_sets_the_priority_of_the_next_run() {
    use Priority::{High, Low, Normal};
    let parked = || Action::wait_for(std::future::pending::<()>());
    for (ran_at, action, next) in [
        (Low, Action::requeue(), Low),
        (High, Action::requeue(), Normal),
        (Low, Action::retry(), Low),
        (High, Action::retry(), Normal),
        (High, Action::advance(), High),
        (Low, Action::advance(), Low),
        (Low, parked(), High),
        (High, parked().priority(Low), Low),
        (Low, Action::requeue().priority(High), High),
    ] {
        let (queue, case) = (queue(), format!("{action:?} at {ran_at:?}"));
        queue.add_with("k", at(ran_at));
        take(&queue, "k").finish(action);
        assert_eq!(queue.status("k").unwrap().priority, next, "{case}");
    }
}

#[test]
fn a_level_that_comes_back_does_not_make_another_wait_longer() {
    let queue = queue();
    let next = |count| (0..count).for_each(|_| queue.try_get().unwrap().finish(Action::done()));
    (100..200).for_each(|key| queue.add_with(key, at(Priority::High)));
    queue.add_with(0, at(Priority::Low));
    next(9);
    queue.remove(&0);
    queue.add(1);
    next(9);
    queue.add_with(2, at(Priority::Low));
    take(&queue, 1).finish(Action::done());
}

#[test]
fn advance_keeps_the_place_and_requeue_gives_it_up() {
    let queue = queue();
    ["a", "b"].into_iter().for_each(|key| queue.add(key));
    take(&queue, "a").finish(Action::advance());
    take(&queue, "a").finish(Action::requeue());
    assert_eq!(finish_all(&queue), ["b", "a"]);
}

#[tokio::test(start_paused = true)]
async fn an_advancing_key_keeps_its_place_when_an_add_has_to_wait_for_its_backoff() {
    let queue = queue();
    queue.add("a");
    let item = take(&queue, "a");
    queue.add("b");
    queue.add_with("a", AddOptions::new().respect_backoff());
    item.finish(Action::advance_after(secs(5)).count_failure());
    advance(secs(5)).await;
    assert_eq!(finish_all(&queue), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn an_advancing_key_keeps_its_place_across_a_delay_and_merged_adds() {
    let queue = queue();
    ["a", "b"].into_iter().for_each(|key| queue.add(key));
    let item = take(&queue, "a");
    queue.add("a");
    item.finish(Action::advance_after(secs(5)));
    take(&queue, "a").finish(Action::advance_after(secs(5)));
    queue.add("a");
    take(&queue, "a").finish(Action::advance_after(secs(5)));
    advance(secs(5)).await;
    assert_eq!(finish_all(&queue), ["a", "b"]);
}

#[test]
fn a_key_that_advances_for_ever_goes_to_the_back_after_max_advances() {
    let queue = builder().max_advances(3).build().unwrap();
    queue.add("endless");
    for _ in 0..2 {
        queue.add("other");
        (0..4).for_each(|_| take(&queue, "endless").finish(Action::advance()));
        take(&queue, "other").finish(Action::done());
    }
}

#[tokio::test(start_paused = true)]
async fn many_timers_stay_in_order_while_others_are_removed() {
    let (queue, mut rng) = (queue(), fastrand::Rng::with_seed(1));
    let mut keys = Vec::from_iter(1..=500);
    rng.shuffle(&mut keys);
    keys.iter().for_each(|&key| queue.add_after(key, secs(key)));
    rng.shuffle(&mut keys);
    for key in keys.split_off(250) {
        queue.remove(&key);
        queue.check_invariants();
    }
    advance(secs(500)).await;
    assert_eq!(finish_all(&queue), sorted(keys));
}

#[tokio::test(start_paused = true)]
async fn a_timer_that_ends_with_the_backoff_keeps_its_order() {
    let queue = queue();
    queue.add("a");
    let item = take(&queue, "a");
    queue.add_with("a", AddOptions::new().after(secs(1)).respect_backoff());
    queue.add_after("b", secs(1));
    item.finish(Action::retry());
    advance(secs(1)).await;
    assert_eq!(finish_all(&queue), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn timers_that_run_out_in_their_thousands_keep_their_order_and_so_do_the_rest() {
    for share in [0.05, 0.5, 1.0] {
        let (queue, mut rng) = (queue(), fastrand::Rng::with_seed(1));
        let mut delays = Vec::from_iter((0..5000).map(|key| (rng.u64(1..=1000), key)));
        delays.iter().for_each(|&(delay, key)| queue.add_after(key, secs(delay)));
        delays.sort_unstable();

        tokio::time::advance(secs(1000).mul_f64(share)).await;
        queue.check_invariants();
        let mut order = finish_all(&queue);
        tokio::time::advance(secs(1000)).await;
        order.extend(finish_all(&queue));
        assert!(order.iter().eq(delays.iter().map(|(_, key)| key)));
    }
}

/// Keys on timers in every state, and the order in which they run once the clock has made `steps`.
async fn after_timers(builder: WorkQueueBuilder<u32>, drains: bool, steps: u32) -> Vec<u32> {
    let queue = builder.concurrency(1000).max_advances(5).keep_times().build().unwrap();
    let (mut rng, mut running) = (fastrand::Rng::with_seed(1), Vec::new());
    for key in 0..1000 {
        let delay = secs(rng.u64(1..=100));
        queue.reschedule(key, secs(0));
        let item = take(&queue, key);
        let level = [Priority::Low, Priority::Normal, Priority::High][rng.usize(..3)];
        queue.add_with(key, at(level).after(delay));
        match rng.u8(..5) {
            0 => running.push(item),
            1 => item.finish(Action::advance_after(delay)),
            2 => item.finish(Action::wait_for(std::future::pending::<()>())),
            3 => item.finish(Action::retry_after(delay)),
            _ => item.finish(Action::done()),
        }
    }
    queue.add(1000);
    if drains {
        drop(queue.drain());
    }
    for _ in 0..steps {
        advance(secs(100) / steps).await;
        // Any call lets the timers run out.
        queue.stats();
    }
    queue.check_invariants();
    running.into_iter().for_each(|item| item.finish(Action::done()));
    finish_all(&queue)
}

#[tokio::test(start_paused = true)]
async fn timers_that_run_out_together_come_to_the_same_as_a_few_at_a_time() {
    let builders: [fn() -> _; 3] = [
        builder,
        || builder().group_by(|key: &u32| (key % 3 > 0).then_some(key % 7), 1000),
        || builder().debounce(secs(3), secs(9)),
    ];
    for builder in builders {
        for drains in [false, true] {
            let together = after_timers(builder(), drains, 1).await;
            assert!(drains || together.len() == 1001);
            assert_eq!(together, after_timers(builder(), drains, 100).await);
        }
    }
}

/// Far more timers than one step fires.
async fn behind_with_its_timers(builder: WorkQueueBuilder<u32>) -> WorkQueue<u32> {
    let queue = builder.build().unwrap();
    (0..10_000).for_each(|key| queue.add_after(key, millis(1 + u64::from(key))));
    advance(secs(10)).await;
    queue
}

#[tokio::test(start_paused = true)]
async fn an_add_comes_after_a_backlog_of_timers_that_it_has_not_waited_for() {
    let builders: [fn() -> _; 3] =
        [builder, || builder().group_by(|key: &u32| Some(key % 7), 1), || builder().name("hosts")];
    for builder in builders {
        let queue = behind_with_its_timers(builder()).await;
        [10_000, 9000, 10_001].into_iter().for_each(|key| queue.add(key));
        queue.try_get().unwrap().finish(Action::requeue());
        assert!(finish_all(&queue).into_iter().eq((1..10_002).chain([0])));
    }
}

#[tokio::test(start_paused = true)]
async fn a_backlog_of_timers_hides_no_high_key_from_any_getter() {
    for getter in ["try_get", "get", "run", "run_owned"] {
        let queue = behind_with_its_timers(builder()).await;
        queue.add_with(9999, at(Priority::High));
        let done = |_, _| std::future::ready(Action::done());
        let first = match getter {
            "try_get" => *queue.try_get().unwrap().key(),
            "get" => *queue.get().await.unwrap().key(),
            _ => {
                let runs =
                    if getter == "run" { serve(&queue, done) } else { serve_owned(&queue, done) };
                tokio::time::sleep(secs(1)).await;
                assert_eq!(runs.all().len(), 10_000);
                runs.all()[0].0
            }
        };
        assert_eq!(first, 9999, "{getter}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_timer_overtakes_the_line_though_nothing_else_has_read_the_clock() {
    let set_timers: [fn(&WorkQueue<u32>); 3] = [
        |queue| queue.add_with(0, at(Priority::High).after(secs(1))),
        |queue| {
            queue.add_after(0, secs(1));
            queue.add_with(0, at(Priority::High).after(secs(60)));
        },
        |queue| {
            queue.add(0);
            take(queue, 0).finish(Action::advance_after(secs(1)));
        },
    ];
    for set_timer in set_timers {
        let mut queue = queue();
        set_timer(&queue);
        queue.extend([1, 2]);
        advance(secs(1)).await;
        assert_eq!(finish_all(&queue), [0, 1, 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_debounce_pushes_back_no_key_in_a_backlog_of_timers_that_have_run_out() {
    let mut queue = builder().debounce(secs(3), secs(9)).build().unwrap();
    queue.extend(0..2000);
    advance(secs(4)).await;
    queue.add(1999);
    assert_eq!(queue.stats().ready, 2000);
}

#[test]
fn a_level_keeps_its_count_while_its_group_is_full() {
    let group = |&key: &u32| (key < 2).then_some(());
    let queue = builder().concurrency(2).group_by(group, 1).build().unwrap();
    queue.add_with(0, at(Priority::Low));
    for _ in 0..3 {
        // Three keys pass it over, and a fourth goes while it could not.
        [2, 4, 1, 3].into_iter().for_each(|key| queue.add(key));
        [2, 4].into_iter().for_each(|key| take(&queue, key).finish(Action::done()));
        let fills_the_group = take(&queue, 1);
        take(&queue, 3).finish(Action::done());
        fills_the_group.finish(Action::done());
    }
    // A count that is kept stays one short of the bound.
    [2, 4].into_iter().for_each(|key| queue.add(key));
    assert_eq!(finish_all(&queue), [2, 0, 4]);
}

#[test]
fn a_level_that_is_served_with_no_rival_starts_its_count_again() {
    let mut queue = queue();
    queue.extend([100, 101]);
    for normal in [100, 101] {
        (0..8).for_each(|key| queue.add_with(key, at(Priority::High)));
        (0..8).chain([normal]).for_each(|key| take(&queue, key).finish(Action::done()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_backlog_of_timers_does_not_let_a_woken_run_take_the_worker_of_a_high_key() {
    let queue = queue();
    let runs = serve(&queue, |key, _| async move {
        if key == 0 {
            keylane::step_aside(sleep(secs(1))).await;
        }
        work(secs(10), Action::done()).await
    });
    (&queue).extend([0, 1]);
    (2..2000).for_each(|key| queue.add_after(key, secs(2)));
    queue.add_with(2000, at(Priority::High).after(secs(3)));
    sleep(secs(15)).await;
    assert_eq!(runs.of(2000), [secs(10)]);
}
