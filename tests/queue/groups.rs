//! `group_by`, alone and with the other features.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use keylane::{Action, AddOptions, Priority, WorkQueue};
use tokio::time::sleep;

use crate::harness::*;

/// Groups of one by the first letter. A key that starts with `-` has none.
fn by_letter() -> WorkQueue<&'static str> {
    let letter = |key: &&str| key.chars().next().filter(|&letter| letter != '-');
    builder().concurrency(8).group_by(letter, 1).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_crowded_group_delays_no_other() {
    let queue = builder().concurrency(8).group_by(|key: &(char, u32)| Some(key.0), 1);
    let queue = queue.build().unwrap();
    (0..100).for_each(|n| queue.add(('A', n)));
    let runs = serve(&queue, |_, _| work(secs(10), Action::done()));
    sleep(secs(1)).await;
    queue.add(('B', 0));
    sleep(secs(10)).await;
    assert_eq!(runs.all(), [(('A', 0), secs(0)), (('B', 0), secs(1)), (('A', 1), secs(10))]);
}

#[test]
fn a_key_skipped_for_its_group_keeps_its_place() {
    let queue = by_letter();
    ["a1", "a2", "-1", "-2", "b1"].into_iter().for_each(|key| queue.add(key));
    let first = take(&queue, "a1");
    let _ungrouped = take(&queue, "-1");
    first.finish(Action::done());
    assert_eq!(finish_all(&queue), ["a2", "-2", "b1"]);
}

#[test]
fn priority_and_advance_order_the_keys_of_a_group() {
    let queue = by_letter();
    ["a1", "a2", "a3"].into_iter().for_each(|key| queue.add(key));
    let item = take(&queue, "a1");
    queue.add_with("a3", AddOptions::new().priority(Priority::High));
    assert!(queue.try_get().is_none());
    item.finish(Action::advance());
    assert_eq!(finish_all(&queue), ["a3", "a1", "a2"]);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_backs_off_waits_or_was_removed_leaves_room_in_its_group() {
    let queue = by_letter();
    ["a1", "a2", "a3", "a4"].into_iter().for_each(|key| queue.add(key));
    take(&queue, "a1").finish(Action::retry());
    take(&queue, "a2").finish(Action::wait_for(std::future::pending::<()>()));
    let removed = take(&queue, "a3");
    queue.remove("a3");
    assert!(queue.try_get().is_none());
    drop(removed);
    assert_eq!(finish_all(&queue), ["a4"]);
}

#[test]
fn a_running_key_stays_in_the_group_that_it_started_in() {
    let node = Arc::new(AtomicU32::new(1));
    let lookup = node.clone();
    let queue = builder().concurrency(8).group_by(move |_| Some(lookup.load(Ordering::Relaxed)), 1);
    let queue = queue.build().unwrap();
    ["moving", "on 1"].into_iter().for_each(|key| queue.add(key));
    let moving = take(&queue, "moving");

    assert!(!queue.has_left_its_group(&"moving"));
    node.store(2, Ordering::Relaxed);
    assert!(queue.has_left_its_group(&"moving") && !queue.has_left_its_group(&"on 1"));
    ["moving", "on 2"].into_iter().for_each(|key| queue.add(key));
    let on_2 = take(&queue, "on 2");
    assert!(queue.try_get().is_none());
    moving.finish(Action::done());
    assert_eq!(finish_all(&queue), ["on 1"]);
    on_2.finish(Action::done());
    assert_eq!(finish_all(&queue), ["moving"]);
}

#[test]
fn groups_whose_hashes_collide_are_still_two() {
    #[derive(PartialEq, Eq)]
    struct Colliding(u32);
    impl Hash for Colliding {
        fn hash<H: Hasher>(&self, _: &mut H) {}
    }
    let queue = builder().concurrency(8).group_by(|&key: &u32| Some(Colliding(key / 2)), 1);
    let queue = queue.build().unwrap();
    (0..4).for_each(|key| queue.add(key));
    let _running = [take(&queue, 0), take(&queue, 2)];
    assert!(queue.try_get().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_drain_waits_for_the_keys_that_a_full_group_holds_back() {
    let queue = by_letter();
    ["a1", "a2"].into_iter().for_each(|key| queue.add(key));
    let runs = serve(&queue, |_, _| work(secs(10), Action::done()));
    queue.drain().await;
    assert_eq!(runs.all(), [("a1", secs(0)), ("a2", secs(10))]);
}
