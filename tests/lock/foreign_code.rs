//! Keys, values and wakers that panic, or that call back into the lock.

use std::future::{pending, ready};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Waker};

use futures::FutureExt;
use futures::channel::oneshot;
use keylane::{KeyedMap, KeyedMutex, KeyedRwLock, KeyedSemaphore, SingleFlight};

use crate::support::trap::{self, SITES, Site, TrapKey};
use crate::support::wakers;
use crate::{at_once, sorted, waiting, woken};

/// Runs `scenario` with a panic at each call of the key's code in turn, and `check` after each.
fn with_each_panic(scenario: impl Fn(), check: impl Fn()) {
    for site in SITES {
        let mut calls_to_skip = 0;
        while trap::with_panic_at(site, calls_to_skip, &scenario) {
            check();
            calls_to_skip += 1;
        }
        assert!(calls_to_skip > 0, "the scenario never reaches {site:?}");
    }
}

/// Polls `future` once, and leaves the only copy of `waker` with the lock.
fn waiting_with<F: Future>(waker: Waker, future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    future
}

fn assert_panics(operation: impl FnOnce()) {
    assert!(catch_unwind(AssertUnwindSafe(operation)).is_err());
}

#[test]
fn a_key_that_panics_leaves_the_mutex_as_it_was() {
    let lock = KeyedMutex::new();
    let guard = at_once(lock.lock(TrapKey(2)));
    let waiter = waiting(lock.lock(TrapKey(2)));
    with_each_panic(
        || {
            let _by_value = at_once(lock.lock(TrapKey(0)));
            let _by_ref = at_once(lock.lock_ref(&TrapKey(4)));
            assert!(lock.try_lock(TrapKey(2)).is_none());
            assert!(lock.lock(TrapKey(2)).now_or_never().is_none());
            assert!(lock.lock_all([3, 1, 2, 1].map(TrapKey)).now_or_never().is_none());
            drop(at_once(lock.lock_all([5, 6].map(TrapKey))));
            assert_eq!(lock.lanes().len(), 3);
        },
        || assert_eq!(sorted(lock.lanes()), [(TrapKey(2), 1, 1)]),
    );
    drop(guard);
    drop(woken(waiter));
    assert!(lock.is_empty());
}

#[test]
fn a_key_that_panics_leaks_no_share_of_a_lane() {
    let (rwlock, semaphore) = (KeyedRwLock::new(), KeyedSemaphore::new(4));
    let _held = (at_once(rwlock.read(TrapKey(0))), at_once(semaphore.acquire(TrapKey(0))));
    with_each_panic(
        || {
            let _read = at_once(rwlock.read(TrapKey(0)));
            let _tried = rwlock.try_read(TrapKey(0));
            let _written = at_once(rwlock.write_ref(&TrapKey(1)));
            let _two = at_once(semaphore.acquire_many(TrapKey(0), 2));
            let _all = at_once(semaphore.acquire_all([0, 1].map(TrapKey)));
        },
        || {
            assert_eq!(sorted(rwlock.lanes()), [(TrapKey(0), 1, 0)]);
            assert_eq!((semaphore.len(), semaphore.available_permits(&TrapKey(0))), (1, 3));
        },
    );
}

#[test]
fn the_drop_of_a_key_may_use_the_lock() {
    let lock = Arc::new(KeyedMutex::new());
    let call_back_during = |operation: Box<dyn FnOnce() + '_>| {
        let lock = lock.clone();
        trap::arm(Site::Drop, 0, move || drop(lock.try_lock(TrapKey(0))));
        operation();
        assert!(trap::disarm(), "no key was dropped");
    };
    let guard = at_once(lock.lock(TrapKey(0)));
    call_back_during(Box::new(|| drop(lock.try_lock(TrapKey(0)))));
    call_back_during(Box::new(|| drop(waiting(lock.lock(TrapKey(0))))));
    call_back_during(Box::new(|| drop(guard)));
    assert!(lock.is_empty());
}

#[test]
fn a_waker_may_use_the_lock_when_it_is_woken_or_dropped() {
    let lock = Arc::new(KeyedRwLock::new());
    let calls = Arc::new(AtomicUsize::new(0));
    let call_back = {
        let (lock, calls) = (lock.clone(), calls.clone());
        move || {
            assert!(lock.is_locked(&0));
            calls.fetch_add(1, Ordering::Relaxed);
        }
    };
    let writing = at_once(lock.write(0));

    let cancelled = waiting_with(wakers::on_drop(call_back.clone()), lock.read(0));
    drop(cancelled);
    let moved_to_another_task = waiting_with(wakers::on_drop(call_back.clone()), lock.read(0));
    drop(waiting(moved_to_another_task));
    let reader = waiting_with(wakers::on_wake(call_back.clone()), lock.read(0));
    let _writer = waiting_with(wakers::on_wake(call_back), lock.write(0));
    drop((writing.downgrade(), reader));

    assert_eq!(calls.load(Ordering::Relaxed), 4);
}

#[test]
fn a_waker_that_panics_costs_no_other_waiter_its_wake_up() {
    for downgrades in [false, true] {
        let lock = KeyedRwLock::new();
        let writing = at_once(lock.write(0));
        let trapped = waiting_with(wakers::on_wake(|| trap::unwind()), lock.read(0));
        let others = [waiting(lock.read(0)), waiting(lock.read(0))];

        assert_panics(|| if downgrades { drop(writing.downgrade()) } else { drop(writing) });
        let readers = (at_once(trapped), others.map(woken));
        assert_eq!(sorted(lock.lanes()), [(0, 3, 0)]);
        let writer = waiting(lock.write(0));
        drop(readers);
        drop(woken(writer));
    }
}

#[test]
fn a_waker_whose_drop_panics_costs_no_other_waiter_its_wake_up() {
    let lock = KeyedRwLock::new();
    let _reading = at_once(lock.read(0));
    let trapped = waiting_with(wakers::on_drop(|| trap::unwind()), lock.write(0));
    let behind = waiting(lock.read(0));

    assert_panics(|| drop(trapped));
    drop(woken(behind));
    assert_eq!(sorted(lock.lanes()), [(0, 1, 0)]);
}

#[test]
fn a_waker_that_panics_does_not_keep_the_other_keys_of_lock_all_held() {
    let lock = KeyedMutex::new();
    let all = at_once(lock.lock_all([0, 1, 2]));
    let _trapped = waiting_with(wakers::on_wake(|| trap::unwind()), lock.lock(0));
    assert_panics(|| drop(all));
    assert_eq!(sorted(lock.lanes()), [(0, 1, 0)]);
}

#[test]
fn a_key_that_panics_costs_the_map_no_value() {
    let map = KeyedMap::new();
    (0..3).for_each(|key| *map.blocking_lock(TrapKey(key)) = Some(key));
    with_each_panic(
        || {
            let held = at_once(map.lock(TrapKey(0)));
            drop(at_once(map.lock_ref(&TrapKey(7))));
            assert!(map.try_lock(TrapKey(0)).is_none());
            let handed_the_value = waiting(map.lock(TrapKey(0)));
            drop((held, handed_the_value));
            at_once(map.for_each(|_, _| ()));
        },
        || {
            assert_eq!((map.len(), map.lanes().len()), (3, 0));
            assert!((0..3).all(|key| *map.blocking_lock(TrapKey(key)) == Some(key)));
        },
    );
}

#[test]
fn the_drop_of_a_value_may_use_the_map_or_panic() {
    let map = Arc::new(KeyedMap::new());
    let fill = || (0..3).for_each(|key| *map.blocking_lock(key) = Some(TrapKey(key)));
    fill();
    let again = map.clone();
    trap::arm(Site::Drop, 0, move || assert_eq!(again.lanes().len(), 1));
    at_once(map.retain(|_, _| false));
    assert!(trap::disarm() && map.is_empty());

    fill();
    assert!(trap::with_panic_at(Site::Drop, 0, || at_once(map.retain(|_, _| false))));
    assert_eq!((map.len(), map.lanes().len()), (2, 0));
}

#[test]
fn a_waker_that_panics_costs_the_map_no_value() {
    let map = KeyedMap::new();
    let mut guard = at_once(map.lock(0));
    *guard = Some("kept");
    let trapped = waiting_with(wakers::on_wake(|| trap::unwind()), map.lock(0));
    assert_panics(|| drop(guard));
    assert_eq!(*at_once(trapped), Some("kept"));
}

#[test]
fn a_key_or_a_result_that_panics_leaves_no_call_behind() {
    let flights = SingleFlight::new();
    let _other = waiting(flights.run(TrapKey(9), pending()));
    with_each_panic(
        || {
            let (end, ended) = oneshot::channel();
            let key = TrapKey(0);
            let leader = waiting(flights.run_ref(&key, ended.map(|_| TrapKey(5))));
            let follower = waiting(flights.run(TrapKey(0), pending()));
            drop(waiting(flights.run(TrapKey(9), pending())));
            end.send(()).unwrap();
            assert_eq!((woken(leader).0, woken(follower).0), (5, 5));
            at_once(flights.run(TrapKey(1), ready(TrapKey(6))));
        },
        || assert_eq!(sorted(flights.lanes()), [(TrapKey(9), 1, 0)]),
    );
}

#[test]
fn if_a_result_cannot_be_cloned_the_next_caller_makes_its_own_call() {
    let flights = SingleFlight::new();
    let (end, ended) = oneshot::channel();
    let leader = waiting(flights.run("k", ended.map(|_| TrapKey(1))));
    let follower = waiting(flights.run("k", ready(TrapKey(2))));
    end.send(()).unwrap();
    assert!(trap::with_panic_at(Site::Clone, 0, || drop(woken(leader))));
    assert_eq!(woken(follower), TrapKey(2));
}

#[test]
fn a_key_whose_drop_panics_as_its_call_ends_strands_no_follower() {
    let flights = SingleFlight::new();
    let (end, ended) = oneshot::channel();
    let leader = waiting(flights.run(TrapKey(0), ended));
    let follower = waiting(flights.run(TrapKey(0), pending()));
    end.send(1).unwrap();
    assert!(trap::with_panic_at(Site::Drop, 0, || _ = woken(leader)));
    assert_eq!(woken(follower), Ok(1));
}

#[test]
fn the_clone_and_the_drop_of_a_result_may_use_the_single_flight() {
    for (site, calls_to_skip) in
        [(Site::Clone, 0), (Site::Clone, 1), (Site::Drop, 0), (Site::Drop, 1)]
    {
        let flights = Arc::new(SingleFlight::new());
        let (end, ended) = oneshot::channel();
        let leader = waiting(flights.run("k", ended.map(|_| TrapKey(1))));
        let follower = waiting(flights.run("k", pending()));
        let again = flights.clone();
        trap::arm(site, calls_to_skip, move || assert!(again.len() <= 1));
        end.send(()).unwrap();
        drop(woken(leader));
        drop(woken(follower));
        assert!(trap::disarm(), "{site:?} was not reached");
    }
}

#[test]
fn a_followers_waker_may_panic_or_call_back_and_the_others_still_share() {
    let flights = Arc::new(SingleFlight::new());
    let (end, ended) = oneshot::channel();
    let leader = waiting(flights.run("k", ended));
    let again = flights.clone();
    let call_back = move || {
        assert!(again.is_empty());
        trap::unwind()
    };
    let trapped = waiting_with(wakers::on_wake(call_back), flights.run("k", pending()));
    let behind = waiting(flights.run("k", pending()));
    end.send(1).unwrap();
    assert_panics(|| _ = woken(leader));
    assert_eq!((at_once(trapped), woken(behind)), (Ok(1), Ok(1)));
}
