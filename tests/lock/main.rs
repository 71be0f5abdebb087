//! The keyed locks and the batcher, through their public API.

#[path = "../support/mod.rs"]
mod support;

#[cfg(feature = "batch")]
mod batcher;
mod flight;
mod foreign_code;
mod labels;
mod map;
mod memory;
mod mutex;
mod notify;
mod owned_flight;
mod reference;
mod runtime;
mod rwlock;
mod semaphore;
mod send_sync;
mod several_keys;

use futures::FutureExt;
use keylane::LaneInfo;
use proptest::proptest;
use tokio_test::task::{self, Spawn};

/// The output of a future that must not wait.
#[track_caller]
fn at_once<F: Future>(future: F) -> F::Output {
    future.now_or_never().expect("the future had to wait")
}

/// A task that has been polled once and must wait.
#[track_caller]
fn waiting<F: Future>(future: F) -> Spawn<F> {
    let mut task = task::spawn(future);
    assert!(task.poll().is_pending(), "the future did not wait");
    task
}

/// The output of a task that must have been woken.
#[track_caller]
fn woken<F: Future>(mut task: Spawn<F>) -> F::Output {
    assert!(task.is_woken(), "the task was not woken");
    tokio_test::assert_ready!(task.poll())
}

#[track_caller]
fn assert_still_waits<F: Future>(task: &mut Spawn<F>) {
    assert!(!task.is_woken(), "the task was woken");
    assert!(task.poll().is_pending(), "the task did not wait");
}

/// Each lane's key, holders and waiters, in the order of the keys.
fn sorted<K: Ord>(lanes: Vec<LaneInfo<K>>) -> Vec<(K, usize, usize)> {
    let mut lanes = Vec::from_iter(lanes.into_iter().map(|it| (it.key, it.holders, it.waiters)));
    lanes.sort();
    lanes
}

proptest! {
    #![proptest_config(support::seeded(500))]

    #[test]
    fn the_locks_agree_with_their_reference(
        setup in support::decoded(),
        ops in support::sequences(120),
    ) {
        reference::locks::check(setup, ops);
    }

    #[test]
    fn the_single_flight_agrees_with_its_reference(
        hashing in support::decoded(),
        ops in support::sequences(120),
    ) {
        reference::flight::check(hashing, ops);
    }

    #[cfg(feature = "batch")]
    #[test]
    fn the_batcher_agrees_with_its_reference(
        setup in support::decoded(),
        ops in support::sequences(60),
    ) {
        reference::batcher::check(setup, ops);
    }
}
