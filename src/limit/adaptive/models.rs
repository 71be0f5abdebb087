//! Loom models. A lost wake-up shows as a deadlock.

use std::sync::Arc;
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::future::block_on;
use loom::thread;

use crate::sync::{beside, bounded_model, poll_once};
use crate::time::manual::advance;
use crate::{Adaptive, AdaptiveLimit};

fn one_at_a_time() -> AdaptiveLimit<u8> {
    AdaptiveLimit::new(Adaptive::between(1, 1)).unwrap()
}

#[test]
fn calls_to_a_backend_with_room_for_one_never_overlap() {
    bounded_model(3, || {
        #[expect(clippy::arc_with_non_send_sync, reason = "loom's threads share one real thread")]
        let (limit, backend) = (one_at_a_time(), Arc::new(UnsafeCell::new(())));
        let call = move || {
            let permit = block_on(limit.acquire(1));
            backend.with_mut(|_| {});
            permit.succeeded();
        };
        let other = thread::spawn(call.clone());
        call();
        other.join().unwrap();
    });
}

#[test]
fn a_waiter_that_is_dropped_as_its_turn_comes_passes_it_on() {
    bounded_model(3, || {
        let limit = one_at_a_time();
        let permit = limit.try_acquire(1).unwrap();
        let mut cancelled = Box::pin(limit.acquire(1));
        assert!(poll_once(cancelled.as_mut()).is_pending());
        let behind = thread::spawn({
            let limit = limit.clone();
            move || block_on(limit.acquire(1)).succeeded()
        });
        let holder = thread::spawn(move || permit.succeeded());
        drop(cancelled);
        [behind, holder].into_iter().for_each(|thread| thread.join().unwrap());
        assert!(limit.try_acquire(1).is_some());
    });
}

/// The first call is a lone one. It ends before the second begins, or is expanded by it.
#[test]
fn a_lone_call_that_ends_as_another_begins_is_counted_once() {
    bounded_model(3, || {
        let limit = AdaptiveLimit::new(Adaptive::between(3, 3)).unwrap();
        let lone = limit.try_acquire(1).unwrap();
        let ending = thread::spawn(move || lone.succeeded());
        let second = limit.try_acquire(1).unwrap();
        ending.join().unwrap();
        assert_eq!(limit.explain(&1).in_flight, 1);
        second.succeeded();
        assert!(limit.is_empty());
    });
}

#[test]
fn a_lone_call_that_ends_wakes_a_waiter_that_came_meanwhile() {
    bounded_model(3, || {
        let limit = AdaptiveLimit::new(Adaptive::between(2, 2)).unwrap();
        let lone = limit.try_acquire(1).unwrap();
        let ending = thread::spawn(move || lone.succeeded());
        let _held = [(); 2].map(|()| block_on(limit.acquire(1)));
        ending.join().unwrap();
        assert!(limit.try_acquire(1).is_none());
    });
}

#[test]
fn a_sweep_does_not_remove_a_backend_that_is_being_used_again() {
    bounded_model(3, || {
        let limit = one_at_a_time();
        limit.try_acquire(1).unwrap().succeeded();
        advance(Duration::from_secs(599));
        let user = beside(&limit, |limit| limit.try_acquire(1).unwrap());
        advance(Duration::from_secs(1));
        assert!(limit.len() <= 1);
        let permit = user.join().unwrap();
        assert!(limit.try_acquire(1).is_none());
        permit.succeeded();
        advance(Duration::from_secs(600));
        assert!(limit.is_empty());
    });
}
