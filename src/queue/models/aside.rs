//! Stepping aside, against a finish, a close and a change of concurrency.

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::Poll;

use loom::cell::UnsafeCell;
use loom::future::block_on;
use loom::thread;

use super::{get_and_finish, on_thread, queue_of};
use crate::collections::wait_list::Wakeups;
use crate::sync::signal::Signal;
use crate::sync::{beside, bounded_model, poll_once};
use crate::{Action, step_aside};

/// Pending for the two polls by which the queue sees that it is a wait. It wakes nobody, so its run asks for a
/// worker only when it is next polled.
fn pending_once() -> impl Future<Output = ()> {
    let mut polls = 0;
    poll_fn(move |_| {
        polls += 1;
        if polls > 2 { Poll::Ready(()) } else { Poll::Pending }
    })
}

/// Loom fails the model unless the one worker passes from each use of the backend to the next.
#[test]
fn a_run_that_returns_shares_its_worker_with_no_other() {
    bounded_model(3, || {
        let queue = queue_of(1, &[1, 2]);
        #[expect(clippy::arc_with_non_send_sync, reason = "loom's threads share one real thread")]
        let backend = Arc::new(UnsafeCell::new(()));
        let mut item = queue.try_get().unwrap();
        let other = thread::spawn({
            let (queue, backend) = (queue.clone(), backend.clone());
            move || {
                let item = block_on(queue.get()).unwrap();
                backend.with_mut(|_| {});
                item.finish(Action::done());
            }
        });
        backend.with_mut(|_| {});
        let mut aside = Box::pin(item.step_aside(pending_once()));
        assert!(poll_once(aside.as_mut()).is_pending());
        block_on(aside);
        backend.with_mut(|_| {});
        item.finish(Action::done());
        other.join().unwrap();
        assert_eq!((queue.len(), queue.stats().aside), (0, 0));
    });
}

#[test]
fn a_wake_up_at_any_moment_of_stepping_aside_claims_the_worker() {
    bounded_model(3, || {
        let (queue, signal) = (queue_of(1, &[1, 2]), Arc::<Signal>::default());
        let mut item = queue.try_get().unwrap();
        let mut aside = Box::pin(item.step_aside(signal.first_firing()));
        let firer = thread::spawn(move || signal.fire(&mut Wakeups::default()));
        let _ = poll_once(aside.as_mut());
        firer.join().unwrap();
        assert!(queue.try_get().is_none());
    });
}

/// A claim that outlived the wait would keep the second item's worker from the getter for ever.
#[test]
fn a_wake_up_that_races_with_a_drop_leaves_no_claim() {
    bounded_model(3, || {
        let (queue, signal) = (queue_of(1, &[1, 2, 3]), Arc::<Signal>::default());
        let mut first = queue.try_get().unwrap();
        let mut woken = Box::pin(first.step_aside(signal.first_firing()));
        assert!(poll_once(woken.as_mut()).is_pending());
        let mut second = queue.try_get().unwrap();
        let mut never_woken = Box::pin(second.step_aside(pending::<()>()));
        assert!(poll_once(never_woken.as_mut()).is_pending());
        let waker = beside(&queue, move |queue| {
            signal.fire(&mut Wakeups::default());
            get_and_finish(queue)
        });
        drop(woken);
        first.finish(Action::done());
        assert_eq!(waker.join().unwrap(), Some(3));
    });
}

#[test]
fn a_higher_concurrency_goes_to_a_run_that_returns() {
    bounded_model(3, || {
        let queue = queue_of(1, &[1, 2]);
        let mut item = queue.try_get().unwrap();
        let mut aside = Box::pin(item.step_aside(pending_once()));
        assert!(poll_once(aside.as_mut()).is_pending());
        let _other = queue.try_get().unwrap();
        let raiser = on_thread(&queue, |queue| queue.set_concurrency(2));
        block_on(aside);
        assert_eq!(queue.stats().concurrency, 2);
        raiser.join().unwrap().unwrap();
    });
}

#[test]
fn a_run_that_is_dropped_as_it_gets_a_worker_passes_the_worker_on() {
    bounded_model(3, || {
        let queue = queue_of(1, &[1, 2, 3]);
        let mut item = queue.try_get().unwrap();
        let mut aside = Box::pin(item.step_aside(pending_once()));
        assert!(poll_once(aside.as_mut()).is_pending());
        let other = queue.try_get().unwrap();
        assert!(poll_once(aside.as_mut()).is_pending());
        let worker = thread::spawn({
            let queue = queue.clone();
            move || {
                other.finish(Action::done());
                get_and_finish(queue)
            }
        });
        drop(aside);
        item.finish(Action::done());
        assert_eq!(worker.join().unwrap(), Some(3));
        queue.check_invariants();
    });
}

#[test]
fn close_cancels_a_handler_at_any_moment_of_stepping_aside() {
    bounded_model(2, || {
        let queue = queue_of(1, &[1]);
        let runner =
            on_thread(&queue, |queue| block_on(queue.run(|_| step_aside(pending::<Action>()))));
        queue.close();
        runner.join().unwrap();
        assert_eq!((queue.stats().aside, queue.unfinished()), (0, vec![1]));
    });
}

#[test]
fn a_drain_waits_for_a_handler_that_stands_aside() {
    bounded_model(2, || {
        let (queue, signal) = (queue_of(1, &[1]), Arc::<Signal>::default());
        drop(queue.drain());
        let firer = thread::spawn({
            let signal = signal.clone();
            move || signal.fire(&mut Wakeups::default())
        });
        block_on(queue.run(|_| {
            let fired = signal.first_firing();
            async {
                step_aside(fired).await;
                Action::done()
            }
        }));
        assert!(queue.is_empty());
        firer.join().unwrap();
    });
}
