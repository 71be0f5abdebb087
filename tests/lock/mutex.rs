use std::hash::RandomState;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;

use futures::FutureExt;
use keylane::KeyedMutex;

use crate::reference::Hashing;
use crate::support::trap;
use crate::{assert_still_waits, at_once, sorted, waiting, woken};

#[test]
fn a_newcomer_cannot_overtake_a_waiter_that_has_not_been_polled_since_the_hand_off() {
    let lock = KeyedMutex::new();
    let a = at_once(lock.lock("k"));
    let b = waiting(lock.lock("k"));
    drop(a);

    assert!(lock.try_lock("k").is_none());
    let mut c = waiting(lock.lock("k"));
    let b = woken(b);
    assert_still_waits(&mut c);
    drop(b);
    drop(woken(c));
    assert!(lock.is_empty());
}

#[test]
fn waiters_dropped_just_after_the_hand_off_leave_nothing_behind() {
    let lock = KeyedMutex::new();
    for key in 0..10_000 {
        let a = at_once(lock.lock(key));
        let b = waiting(lock.lock(key));
        drop(a);
        drop(b);
    }
    assert_eq!(lock.len(), 0);
}

#[test]
fn a_waiter_dropped_just_after_the_hand_off_passes_the_key_on() {
    let lock = KeyedMutex::new();
    let a = at_once(lock.lock("k"));
    let (b, mut c) = (waiting(lock.lock("k")), waiting(lock.lock("k")));
    drop(a);
    assert_still_waits(&mut c);
    drop(b);
    let _c = woken(c);
    assert_eq!(sorted(lock.lanes()), [("k", 1, 0)]);
}

#[test]
fn waiters_go_in_order_whoever_leaves_the_line() {
    let lock = KeyedMutex::new();
    let mut guard = at_once(lock.lock("k"));
    let line = Vec::from_iter((0..200).map(|_| waiting(lock.lock("k"))));
    let stayers = Vec::from_iter(line.into_iter().skip(3).step_by(7));
    assert_eq!(sorted(lock.lanes()), [("k", 1, stayers.len())]);

    for mut next in stayers {
        assert_still_waits(&mut next);
        drop(guard);
        guard = woken(next);
    }
}

#[test]
fn a_future_joins_the_line_at_its_first_poll() {
    let lock = KeyedMutex::new();
    let made_first = lock.lock("k");
    assert!(lock.is_empty());

    let guard = at_once(lock.lock("k"));
    let polled_first = waiting(lock.lock("k"));
    let mut made_first = waiting(made_first);
    drop(guard);
    let _guard = woken(polled_first);
    assert_still_waits(&mut made_first);
}

#[test]
fn the_waker_of_the_latest_poll_is_woken() {
    let lock = KeyedMutex::new();
    let guard = at_once(lock.lock("k"));
    let mut future = pin!(lock.lock("k"));
    assert!(future.as_mut().now_or_never().is_none());
    let task = waiting(future);
    drop(guard);
    drop(woken(task));
}

#[test]
fn keys_with_the_same_hash_never_wait_for_each_other() {
    let lock = KeyedMutex::with_hasher(Hashing::Same);
    let mut guards = Vec::from_iter((0..100).map(|key| at_once(lock.lock(key))));
    assert_eq!(lock.len(), 100);

    for key in (0..100).rev() {
        assert!(lock.is_locked(&key));
        guards.pop();
        assert!(!lock.is_locked(&key));
    }
}

#[test]
fn every_form_of_locking_meets_in_one_lane() {
    let lock = Arc::new(KeyedMutex::<String, RandomState>::default());
    let first = lock.clone().try_lock_owned("k".into()).unwrap();
    let by_ref = waiting(lock.lock_ref("k"));
    let owned = waiting(lock.clone().lock_owned("k".into()));
    assert!(lock.clone().try_lock_owned("k".into()).is_none());
    assert!(lock.is_locked("k") && !lock.is_locked("other") && !lock.is_empty());
    assert_eq!(sorted(lock.lanes()), [("k".to_owned(), 1, 2)]);

    drop(first);
    drop(woken(by_ref));
    drop(woken(owned));
    assert!(lock.is_empty());
}

#[test]
fn an_owned_guard_keeps_the_lock_alive() {
    let lock = Arc::new(KeyedMutex::new());
    let weak = Arc::downgrade(&lock);
    let guard = at_once(lock.lock_owned("k"));
    assert!(weak.upgrade().unwrap().is_locked(&"k"));
    drop(guard);
    assert!(weak.upgrade().is_none());
}

#[test]
fn a_holder_that_panics_hands_the_key_over() {
    let lock = KeyedMutex::new();
    let guard = at_once(lock.lock("k"));
    let waiter = waiting(lock.lock("k"));
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let _guard = guard;
        trap::unwind()
    }));
    assert!(outcome.is_err());
    drop(woken(waiter));
}

#[test]
fn a_key_need_not_be_clone_or_debug() {
    #[derive(PartialEq, Eq, Hash)]
    struct Plain;

    let lock = KeyedMutex::new();
    let guard = at_once(lock.lock(Plain));
    assert_eq!(format!("{lock:?} {guard:?}"), "KeyedMutex { len: 1, .. } KeyedMutexGuard { .. }");
}
