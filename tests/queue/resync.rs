//! A resync borrows no priority.

use keylane::{Action, AddOptions, Priority, WorkQueue};
use tokio::time::advance;

use crate::harness::*;

fn priority(queue: &WorkQueue<u32>, key: u32) -> Priority {
    queue.status(&key).unwrap().priority
}

/// Key 0 was due in 100 s at `Normal`, and a resync has made it due now.
fn resynced() -> WorkQueue<u32> {
    let queue = queue();
    queue.add_after(0, secs(100));
    queue.add_spread([0], secs(0));
    assert_eq!(priority(&queue, 0), Priority::Low);
    queue
}

#[tokio::test(start_paused = true)]
async fn an_event_goes_ahead_of_ten_thousand_periodic_keys_that_were_resynced() {
    let queue = queue();
    for key in 0..10_000 {
        queue.add(key);
        queue.try_get().unwrap().finish(Action::requeue_after(secs(10 * 3600)));
    }
    queue.add_spread(0..10_000, secs(60));
    advance(secs(60)).await;
    queue.add(10_000);
    assert_eq!(queue.stats().ready, 10_001);
    take(&queue, 10_000).finish(Action::done());
}

#[tokio::test(start_paused = true)]
async fn a_key_has_its_priority_back_when_its_timer_would_have_run_out() {
    let queue = resynced();
    advance(secs(99)).await;
    queue.add_spread([0], secs(0));
    assert_eq!(priority(&queue, 0), Priority::Low);
    advance(secs(1)).await;
    assert_eq!(priority(&queue, 0), Priority::Normal);
}

#[tokio::test(start_paused = true)]
async fn any_other_add_merges_with_the_priority_that_the_key_had() {
    let queue = resynced();
    queue.add_with(0, AddOptions::new().priority(Priority::Low));
    assert_eq!(priority(&queue, 0), Priority::Normal);
}

#[tokio::test(start_paused = true)]
async fn a_resync_leaves_no_periodic_key_at_low_for_good() {
    let queue = resynced();
    take(&queue, 0).finish(Action::advance());
    assert_eq!(priority(&queue, 0), Priority::Low);
    take(&queue, 0).finish(Action::requeue_after(secs(100)));
    assert_eq!(priority(&queue, 0), Priority::Normal);
}

#[tokio::test(start_paused = true)]
async fn a_resync_during_a_run_borrows_nothing_from_its_requeue() {
    let queue = queue();
    queue.add(0);
    let item = take(&queue, 0);
    queue.add_spread([0], secs(0));
    item.finish(Action::requeue_after(secs(100)));
    assert_eq!((priority(&queue, 0), due_in(&queue, 0)), (Priority::Low, secs(0)));
    advance(secs(100)).await;
    assert_eq!(priority(&queue, 0), Priority::Normal);
}

#[tokio::test(start_paused = true)]
async fn a_second_resync_that_comes_sooner_costs_a_key_no_priority_either() {
    let queue = builder().seed(1).build().unwrap();
    queue.add_after(0, secs(100));
    queue.add_spread([0], secs(50));
    queue.add_spread([0], secs(0));
    advance(secs(100)).await;
    assert_eq!(priority(&queue, 0), Priority::Normal);
}
