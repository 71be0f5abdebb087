use std::time::Duration;

use loom::future::block_on;
use loom::thread;

use crate::ProvisioningLimit;
use crate::sync::{beside, bounded_model, model, poll_once};

/// One slot, held by the key 0.
fn full() -> ProvisioningLimit<u32> {
    let limit = ProvisioningLimit::new(1);
    limit.adopt(0);
    limit
}

#[track_caller]
fn assert_sole_holder(limit: &ProvisioningLimit<u32>, key: u32) {
    limit.check_invariants();
    assert_eq!((limit.holds(&key), limit.in_use(), limit.waiting()), (true, 1, 0));
}

#[test]
fn one_slot_goes_to_one_of_a_name_and_a_permit() {
    model(|| {
        let limit = ProvisioningLimit::new(1);
        let name = beside(&limit, |limit| limit.try_admit(1));
        let permit = limit.try_acquire();
        assert_ne!(name.join().unwrap(), permit.is_some());
    });
}

#[test]
fn release_against_admit_loses_no_wake_up() {
    model(|| {
        let limit = full();
        let release = beside(&limit, |limit| limit.release(&0));
        block_on(limit.wait_for_slot(1));
        assert!(release.join().unwrap());
        assert_sole_holder(&limit, 1);
    });
}

#[test]
fn a_dropped_permit_against_acquire_loses_no_wake_up() {
    model(|| {
        let limit = ProvisioningLimit::<u32>::new(1);
        let permit = limit.try_acquire();
        let release = thread::spawn(|| drop(permit));
        drop(block_on(limit.acquire()));
        release.join().unwrap();
        assert_eq!(limit.in_use(), 0);
    });
}

#[test]
fn a_ticket_dropped_against_its_grant_passes_the_slot_on() {
    bounded_model(3, || {
        let limit = ProvisioningLimit::new(1);
        let permit = limit.try_acquire();
        let (fickle, patient) = (limit.admit(1).unwrap_err(), limit.admit(2).unwrap_err());
        let threads = [thread::spawn(|| drop(permit)), thread::spawn(|| drop(fickle))];
        let _turn = block_on(patient);
        assert!(limit.try_admit(2));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_sole_holder(&limit, 2);
    });
}

#[test]
fn an_acquire_cancelled_against_its_grant_passes_the_slot_on() {
    model(|| {
        let limit = full();
        let mut fickle = Box::pin(limit.acquire());
        assert!(poll_once(fickle.as_mut()).is_pending());
        let patient = limit.admit(1).unwrap_err();
        let release = beside(&limit, |limit| limit.release(&0));
        drop(fickle);
        let _turn = block_on(patient);
        assert!(limit.try_admit(1) && release.join().unwrap());
        assert_sole_holder(&limit, 1);
    });
}

#[test]
fn asking_again_against_the_drop_of_a_turn_counts_one_slot() {
    model(|| {
        let limit = full();
        let ticket = limit.admit(1).unwrap_err();
        limit.release(&0);
        let turn = block_on(ticket);
        let dropper = thread::spawn(|| drop(turn));
        assert!(limit.admit(1).is_ok());
        dropper.join().unwrap();
        assert_sole_holder(&limit, 1);
    });
}

#[test]
fn adopting_a_waiter_against_its_grant_counts_one_slot() {
    model(|| {
        let limit = ProvisioningLimit::new(1);
        let permit = limit.try_acquire();
        let _ticket = limit.admit(1).unwrap_err();
        let release = thread::spawn(|| drop(permit));
        limit.adopt(1);
        release.join().unwrap();
        assert_sole_holder(&limit, 1);
    });
}

#[test]
fn a_raised_limit_wakes_a_waiter_that_is_just_joining() {
    model(|| {
        let limit = ProvisioningLimit::new(0);
        let raise = beside(&limit, |limit| limit.set_limit(1));
        block_on(limit.wait_for_slot(1));
        raise.join().unwrap();
        assert_sole_holder(&limit, 1);
    });
}

#[test]
fn nobody_enters_after_the_limit_is_lowered_against_a_release() {
    model(|| {
        let limit = full();
        let _ticket = limit.admit(1).unwrap_err();
        let release = beside(&limit, |limit| limit.release(&0));
        limit.set_limit(0);
        release.join().unwrap();
        assert_eq!((limit.waiting(), limit.in_use()), (1, 0));
    });
}

#[test]
fn a_listing_against_admit_keeps_the_new_holder() {
    model(|| {
        let limit = full();
        let listing = limit.begin_sync();
        let sync = thread::spawn(|| listing.finish([], Duration::ZERO));
        block_on(limit.wait_for_slot(1));
        sync.join().unwrap();
        assert_sole_holder(&limit, 1);
    });
}

#[test]
fn a_listing_against_release_does_not_revive_the_key() {
    model(|| {
        let limit = full();
        let listing = limit.begin_sync();
        let release = beside(&limit, |limit| limit.release(&0));
        listing.finish([0, 1], Duration::ZERO);
        assert!(release.join().unwrap());
        assert_sole_holder(&limit, 1);
    });
}

#[test]
fn a_listing_that_swaps_holders_never_shows_a_free_slot() {
    model(|| {
        let limit = full();
        let listing = limit.begin_sync();
        let newcomer = beside(&limit, |limit| limit.try_acquire().is_some());
        listing.finish([1], Duration::ZERO);
        assert!(!newcomer.join().unwrap());
    });
}

#[test]
fn the_later_of_two_listings_wins() {
    model(|| {
        let limit = full();
        let (older, newer) = (limit.begin_sync(), limit.begin_sync());
        let sync = thread::spawn(|| older.finish([1], Duration::ZERO));
        newer.finish([2], Duration::ZERO);
        sync.join().unwrap();
        assert_sole_holder(&limit, 2);
    });
}
