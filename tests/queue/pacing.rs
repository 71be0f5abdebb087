//! `debounce`, `rate` and `max_keys`, alone and with the other features.

use std::future::ready;

use keylane::{Action, AddOptions, Priority, Rate, Refused, WorkQueue};
use tokio::time::{advance, sleep};

use super::serve;
use crate::harness::*;

fn debounced() -> WorkQueue<&'static str> {
    builder().debounce(secs(1), secs(5)).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn endless_adds_run_once_per_max_wait() {
    let queue = debounced();
    let runs = serve(&queue, |_, _| ready(Action::done()));
    for _ in 0..34 {
        queue.add("k");
        sleep(millis(500)).await;
    }
    assert_eq!(runs.of("k"), [5000, 10_500, 16_000].map(millis));
}

#[tokio::test(start_paused = true)]
async fn a_burst_runs_once_it_has_been_quiet() {
    let queue = debounced();
    let runs = serve(&queue, |_, _| ready(Action::done()));
    for _ in 0..3 {
        queue.add("k");
        sleep(millis(500)).await;
    }
    queue.idle().await;
    assert_eq!(runs.of("k"), [secs(2)]);
}

#[tokio::test(start_paused = true)]
async fn debouncing_postpones_no_timer_and_no_action() {
    let queue = debounced();
    queue.add_after("k", millis(1200));
    queue.add("k");
    advance(millis(900)).await;
    queue.add("k");
    assert_eq!(due_in(&queue, "k"), millis(300));

    advance(millis(300)).await;
    queue.add("k");
    let item = take(&queue, "k");
    queue.add("k");
    item.finish(Action::advance());
    assert_eq!(finish_all(&queue), ["k"]);
    assert!(queue.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_debounced_add_can_respect_a_backoff_or_cut_it_short() {
    let queue = builder().debounce(millis(100), millis(200)).build().unwrap();
    queue.reschedule("k", secs(0));
    take(&queue, "k").finish(Action::retry());
    queue.add_with("k", AddOptions::new().respect_backoff());
    assert_eq!(due_in(&queue, "k"), secs(1));
    queue.add("k");
    assert_eq!(due_in(&queue, "k"), millis(100));
}

#[tokio::test(start_paused = true)]
async fn adds_of_a_busy_key_do_not_spend_the_rate() {
    let queue = builder().rate(Rate::bucket(5, secs(1), 1)).build().unwrap();
    let runs = serve(&queue, |_, _| ready(Action::done()));
    for _ in 0..600 {
        queue.add("k");
        sleep(millis(100)).await;
    }
    queue.add("j");
    queue.idle().await;
    assert!(runs.of("j")[0] <= millis(60_500));
    assert!((299..=301).contains(&runs.of("k").len()));
}

#[tokio::test(start_paused = true)]
async fn a_bucket_and_a_window_pace_a_drain() {
    for (rate, starts) in [
        (Rate::bucket(1, secs(10), 2), [0, 0, 10, 20, 30]),
        (Rate::window(2, secs(10)), [0, 0, 10, 10, 20]),
    ] {
        let queue = builder().concurrency(8).rate(rate).build().unwrap();
        (0..5).for_each(|key| queue.add(key));
        let runs = serve(&queue, |_, _| ready(Action::done()));
        queue.drain().await;
        assert_eq!(runs.all(), Vec::from_iter((0..5).zip(starts.map(secs))));
    }
}

#[tokio::test(start_paused = true)]
async fn the_next_token_goes_to_the_highest_priority_at_that_moment() {
    let queue = builder().rate(Rate::window(1, secs(10))).build().unwrap();
    ["a", "b"].into_iter().for_each(|key| queue.add(key));
    queue.add_with("urgent", AddOptions::new().after(secs(9)).priority(Priority::High));
    let runs = serve(&queue, |_, _| ready(Action::done()));
    queue.idle().await;
    assert_eq!(runs.all(), [("a", secs(0)), ("urgent", secs(10)), ("b", secs(20))]);
}

#[test]
fn max_keys_refuses_only_a_new_key_and_only_in_try_add() {
    let queue = builder().max_keys(2).build().unwrap();
    assert_eq!([queue.try_add("a"), queue.try_add("b")], [Ok(()), Ok(())]);
    let running = take(&queue, "a");
    assert_eq!(queue.try_add("c"), Err(Refused::Full("c")));
    assert_eq!(queue.try_add("a"), Ok(()));
    queue.add("d");
    running.finish(Action::done());
    assert_eq!(finish_all(&queue), ["b", "a", "d"]);
    assert_eq!(queue.try_add("c"), Ok(()));
}

#[test]
fn a_refusal_says_why_and_gives_the_key_back() {
    let queue = builder().max_keys(1).build().unwrap();
    queue.add("a");
    let full = queue.try_add("b").unwrap_err();
    assert!(full.to_string().contains("max_keys"));
    queue.close();
    let closed = queue.try_add("a").unwrap_err();
    assert!(closed.to_string().contains("shut down"));
    assert_eq!(format!("{full:?} {closed:?}"), "Full(..) ShutDown(..)");
    assert_eq!((full.into_key(), closed.into_key()), ("b", "a"));
}
