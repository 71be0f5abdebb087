use std::time::Duration;

use keylane::ProvisioningLimit;
use tokio::time::advance;

use super::{full, holders, join};
use crate::support::secs;

const NO_GRACE: Duration = Duration::ZERO;

#[test]
fn a_restart_recovers_its_slots_before_it_admits_anyone() {
    let limit = ProvisioningLimit::new(0);
    let early = join(&limit, 9);
    limit.begin_sync().finish([1, 2, 2], NO_GRACE);
    limit.set_limit(2);
    assert_eq!((holders(&limit), limit.in_use(), early.is_woken()), (vec![1, 2], 2, false));
}

#[tokio::test(start_paused = true)]
async fn a_key_that_asks_during_a_listing_keeps_its_slot() {
    let limit = full(4);
    limit.set_limit(5);
    let listing = limit.begin_sync();
    limit.admit(9).unwrap();
    limit.admit(0).unwrap();
    assert!(limit.try_admit(1));
    limit.adopt(2);
    listing.finish([], NO_GRACE);
    assert_eq!(holders(&limit), [0, 1, 2, 9]);
}

#[test]
fn vanished_holders_are_freed_once() {
    let limit = full(5);
    let sixth = join(&limit, 5);
    limit.begin_sync().finish([], NO_GRACE);
    assert!(sixth.is_woken());
    limit.admit(5).unwrap();
    assert!((0..5).all(|key| !limit.release(&key)));
    assert_eq!(limit.in_use(), 1);
}

#[test]
fn a_key_released_during_a_listing_is_not_adopted_even_if_it_held_nothing() {
    let limit = full(1);
    limit.release(&7);
    let listing = limit.begin_sync();
    assert!(limit.release(&0) && !limit.release(&1));
    listing.finish([0, 1, 7], NO_GRACE);
    assert_eq!(holders(&limit), [7]);
}

#[test]
fn a_release_binds_only_the_listings_that_began_before_it() {
    let limit = full(0);
    let older = limit.begin_sync();
    limit.release(&1);
    limit.release(&2);
    let newer = limit.begin_sync();
    limit.release(&2);
    newer.finish([1, 2], NO_GRACE);
    drop(older);
    assert_eq!(holders(&limit), [1]);
}

#[tokio::test(start_paused = true)]
async fn grace_is_counted_back_from_the_start_of_the_listing() {
    let limit = full(2);
    advance(secs(1)).await;
    limit.admit(1).unwrap();
    advance(secs(29)).await;
    let listing = limit.begin_sync();
    advance(secs(1000)).await;
    listing.finish([], secs(30));
    assert_eq!(holders(&limit), [1]);
    limit.begin_sync().finish([], Duration::MAX);
    assert_eq!(holders(&limit), [1]);
}

#[test]
fn a_listing_does_nothing_once_a_later_one_has_finished() {
    let limit = full(1);
    let older = limit.begin_sync();
    limit.begin_sync().finish([0], NO_GRACE);
    older.finish([1], NO_GRACE);
    assert_eq!(holders(&limit), [0]);
}

#[test]
fn a_later_listing_overrules_what_an_earlier_one_adopted() {
    let limit = full(0);
    let (older, newer) = (limit.begin_sync(), limit.begin_sync());
    older.finish([1], NO_GRACE);
    assert_eq!(holders(&limit), [1]);
    newer.finish([2], NO_GRACE);
    assert_eq!(holders(&limit), [2]);
}

#[test]
fn a_dropped_listing_changes_nothing_and_voids_no_other() {
    let limit = full(1);
    let older = limit.begin_sync();
    drop(limit.begin_sync());
    assert_eq!(holders(&limit), [0]);
    older.finish([1], NO_GRACE);
    assert_eq!(holders(&limit), [1]);
}

#[test]
fn a_listing_that_swaps_one_holder_for_another_admits_nobody() {
    let limit = full(1);
    let (listed, unlisted) = (join(&limit, 1), join(&limit, 2));
    limit.begin_sync().finish([1], NO_GRACE);
    assert!(listed.is_woken() && !unlisted.is_woken());
    assert_eq!((holders(&limit), limit.in_use(), limit.waiting()), (vec![1], 1, 1));
}

#[test]
fn a_listing_leaves_permits_and_slots_set_aside_alone() {
    let limit = full(2);
    limit.release(&0);
    let _permit = limit.try_acquire().unwrap();
    let _ticket = join(&limit, 2);
    limit.release(&1);
    limit.begin_sync().finish([], NO_GRACE);
    assert_eq!(limit.in_use(), 2);
    assert!(limit.try_admit(2));
}

#[tokio::test(start_paused = true)]
async fn a_listing_that_lags_does_not_bring_back_a_key_released_within_the_grace() {
    let limit = full(1);
    limit.begin_sync().finish([0], secs(30));
    limit.release(&0);
    for (wait, expected) in [(1, vec![]), (28, vec![]), (1, vec![0])] {
        advance(secs(wait)).await;
        limit.begin_sync().finish([0], secs(30));
        assert_eq!(holders(&limit), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_listing_does_not_bring_back_a_holder_released_within_the_grace() {
    let limit = full(3);
    limit.release(&0);
    advance(secs(1)).await;
    limit.release(&1);
    drop(limit.begin_sync());
    limit.fail(2);
    advance(secs(29)).await;
    for (wait, expected) in [(0, vec![0]), (0, vec![0]), (1, vec![0, 1, 2])] {
        advance(secs(wait)).await;
        limit.begin_sync().finish([0, 1, 2], secs(30));
        assert_eq!(holders(&limit), expected);
    }
}
