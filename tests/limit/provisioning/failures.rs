use std::time::Duration;

use keylane::Demand;
use tokio_test::task::spawn;
use tokio_test::{assert_pending, assert_ready};

use super::{Waiters, full, holders, join};

#[test]
fn nobody_gets_the_slot_of_the_failure_that_spends_the_budget() {
    let limit = full(3);
    limit.set_failure_budget(2);
    let mut waiters = Waiters::new(&limit);
    (3..9).for_each(|key| waiters.ask(key, Demand::new()));
    limit.fail(0);
    limit.fail(0);
    assert_eq!(waiters.admitted(), [3]);
    limit.fail(1);
    assert_eq!((waiters.release(2), limit.is_halted(), limit.in_use()), (vec![], true, 1));
    assert!(limit.admit(3).is_ok() && limit.try_acquire().is_none());
    let why = limit.explain(&4).unwrap().to_string();
    assert!(why.ends_with("whose failure budget is spent, with 2 of 2 failed"), "{why}");

    assert_eq!(waiters.release(0), [4, 5]);
    assert_eq!((limit.failed(), limit.has_failed(&0)), (vec![1], false));
}

#[test]
fn slots_that_were_set_aside_are_refused_once_the_budget_is_spent_and_keep_their_order() {
    let limit = full(2);
    let _first = join(&limit, 2);
    let mut second = spawn(limit.acquire());
    assert_pending!(second.poll());
    let third = join(&limit, 3);
    (0..2).for_each(|key| assert!(limit.release(&key)));
    limit.set_failure_budget(1);
    limit.fail(9);
    let first = join(&limit, 2);
    assert_pending!(second.poll());
    assert_eq!((limit.in_use(), limit.waiting()), (0, 3));

    limit.release(&9);
    assert!(first.is_woken() && second.is_woken() && !third.is_woken());
    drop(assert_ready!(second.poll()));
}

#[test]
fn a_failed_key_may_try_again_and_counts_until_it_is_released() {
    let limit = full(1);
    limit.fail(0);
    assert!(limit.try_admit(0));
    limit.begin_sync().finish([], Duration::ZERO);
    assert!(limit.has_failed(&0));
    limit.release(&0);
    assert!(!limit.has_failed(&0));
}

#[test]
fn a_listing_does_not_bring_back_a_key_that_failed_meanwhile() {
    let limit = full(2);
    let listing = limit.begin_sync();
    limit.fail(0);
    listing.finish([0, 1], Duration::ZERO);
    assert_eq!(holders(&limit), [1]);
}

#[test]
fn a_budget_of_zero_admits_nobody() {
    let limit = keylane::ProvisioningLimit::new(1);
    limit.set_failure_budget(0);
    assert!(limit.is_halted() && !limit.try_admit(0));
}
