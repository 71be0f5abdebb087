//! Waiting for a notification, outside any queue.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::Context;

use allocation_counter::measure;
use keylane::KeyedNotify;

use crate::support::trap::{self, Site, TrapKey};
use crate::support::wakers;
use crate::{assert_still_waits, at_once, waiting, woken};

#[test]
fn a_notification_wakes_all_who_wait_for_its_key_and_nobody_else() {
    let (changes, is_up) = (KeyedNotify::new(), Cell::new(false));
    let [first, second, mut other] =
        ["a", "a", "b"].map(|key| waiting(changes.wait_until(key.to_owned(), || is_up.get())));
    changes.notify("c");
    assert_still_waits(&mut other);

    is_up.set(true);
    changes.notify("a");
    assert!(!other.is_woken());
    [first, second].into_iter().for_each(woken);
    assert_eq!(changes.len(), 1);
}

#[test]
fn a_waiter_whose_state_is_not_there_yet_waits_for_the_next_notification() {
    let (changes, version) = (KeyedNotify::new(), Cell::new(0));
    at_once(changes.wait_until(0, || version.get() == 0));
    let mut waiter = waiting(changes.wait_until(0, || version.get() == 2));

    version.set(1);
    changes.notify(&0);
    assert!(waiter.is_woken() && waiter.poll().is_pending());
    version.set(2);
    changes.notify(&0);
    woken(waiter);
    assert!(changes.is_empty());
}

#[test]
fn keys_take_memory_only_while_somebody_waits() {
    let changes = KeyedNotify::new();
    let heap = measure(|| {
        drop(Vec::from_iter((0..20_000).map(|key| waiting(changes.wait_until(key, || false)))));
        (0..100_000).for_each(|key| changes.notify(&key));
    });
    assert!(changes.is_empty() && heap.bytes_current < 8000, "{heap:?}");
}

#[test]
fn a_key_or_a_condition_that_panics_leaves_the_other_waiters() {
    let (changes, is_up) = (KeyedNotify::new(), Cell::new(false));
    let waiter = waiting(changes.wait_until(TrapKey(0), || is_up.get()));
    let scenario = || {
        let _waiters = [0, 1].map(|key| waiting(changes.wait_until(TrapKey(key), || false)));
        changes.notify(&TrapKey(1));
    };
    for site in [Site::Hash, Site::Eq, Site::Drop] {
        let sprung = (0..).take_while(|&skip| trap::with_panic_at(site, skip, scenario));
        assert!(sprung.inspect(|_| assert_eq!(changes.len(), 1)).count() > 0, "{site:?}");
    }
    let mut looks = [false].into_iter();
    let panics = changes.wait_until(TrapKey(1), || looks.next().unwrap_or_else(|| trap::unwind()));
    catch_unwind(AssertUnwindSafe(|| at_once(panics))).unwrap_err();

    is_up.set(true);
    changes.notify(&TrapKey(0));
    woken(waiter);
    assert!(changes.is_empty());
}

#[test]
fn a_waker_may_call_back_or_panic_and_the_others_are_still_woken() {
    let changes = KeyedNotify::new();
    let own = changes.clone();
    let waker = wakers::on_wake(move || {
        own.notify(&1);
        trap::unwind()
    });
    let trapped = pin!(changes.wait_until(0, || false));
    assert!(trapped.poll(&mut Context::from_waker(&waker)).is_pending());
    let others = [0, 1].map(|key| waiting(changes.wait_until(key, || false)));

    catch_unwind(AssertUnwindSafe(|| changes.notify(&0))).unwrap_err();
    assert!(others.iter().all(|other| other.is_woken()));
}
