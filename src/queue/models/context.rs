//! The run context: a wake-up against the end of a poll, the overflow run, and a ticket with no task.

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::Poll;

use futures::future::{join, select};
use loom::future::block_on;
use loom::thread;

use super::{builder, on_thread, queue_of};
use crate::collections::wait_list::Wakeups;
use crate::context::run_link;
use crate::sync::signal::Signal;
use crate::sync::{bounded_model, poll_once};
use crate::{Action, AddOptions, KeyedMutex, Priority, WorkQueue, name_wait, step_aside};

fn fire_beside(signal: &Arc<Signal>) -> thread::JoinHandle<()> {
    let signal = signal.clone();
    thread::spawn(move || signal.fire(&mut Wakeups::default()))
}

/// Drains a queue of one key, once with metrics and once without.
fn drain_one<F: Future + Send + 'static>(handler: fn(Arc<Signal>) -> F) {
    for is_named in [false, true] {
        bounded_model(2, move || {
            let builder = if is_named { builder(1).name("model") } else { builder(1) };
            let (queue, signal): (WorkQueue<u8>, _) = (builder.build().unwrap(), Arc::default());
            queue.add(1);
            drop(queue.drain());
            let firer = fire_beside(&signal);
            block_on(queue.run(|_| {
                let work = handler(signal.clone());
                async {
                    work.await;
                    Action::done()
                }
            }));
            assert!(queue.is_empty());
            queue.check_invariants();
            firer.join().unwrap();
        });
    }
}

#[test]
fn a_plain_wait_that_ends_as_its_run_is_blocked_is_not_lost() {
    drain_one(|signal| name_wait("a signal", signal.first_firing()));
}

#[test]
fn a_call_that_ends_beside_a_wait_is_not_lost() {
    drain_one(|signal| join(signal.first_firing(), step_aside(signal.first_firing())));
}

/// The one worker waits for a lock whose holder stands aside, so the holder has to go on above it.
#[test]
fn a_woken_holder_goes_on_whether_it_is_woken_before_or_after_the_last_worker_blocks() {
    bounded_model(2, || {
        let (queue, signal) = (queue_of(1, &[1, 2]), Arc::<Signal>::default());
        let lock = Arc::new(KeyedMutex::new());
        let (mut holder, guard) = (queue.try_get().unwrap(), lock.try_lock(()).unwrap());
        let mut wait = Box::pin(holder.step_aside(signal.first_firing()));
        assert!(poll_once(wait.as_mut()).is_pending());
        let mut blocked = queue.try_get().unwrap();
        let waiter = thread::spawn({
            let lock = lock.clone();
            move || {
                // Inside a shared call a wait is plain, so the item keeps its worker.
                let flight = crate::SingleFlight::new();
                block_on(blocked.step_aside(flight.run((), async { drop(lock.lock(()).await) })));
                blocked.finish(Action::done());
            }
        });
        signal.fire(&mut Wakeups::default());
        block_on(wait);
        drop(guard);
        holder.finish(Action::done());
        waiter.join().unwrap();
        queue.check_invariants();
    });
}

#[test]
fn close_never_cancels_a_run_whose_call_it_has_seen() {
    bounded_model(2, || {
        let (queue, called, recorded) =
            (queue_of(1, &[1]), Arc::<Signal>::default(), Arc::<Signal>::default());
        let runner = thread::spawn({
            let (queue, called, recorded) = (queue.clone(), called.clone(), recorded.clone());
            move || {
                block_on(queue.run(|_| {
                    let (called, recorded) = (called.clone(), recorded.first_firing());
                    async move {
                        let call = called.first_firing();
                        join(call, async { called.fire(&mut Wakeups::default()) }).await;
                        step_aside(recorded).await;
                        Action::done()
                    }
                }));
            }
        });
        block_on(called.first_firing());
        queue.close();
        recorded.fire(&mut Wakeups::default());
        runner.join().unwrap();
        assert!(queue.is_empty());
    });
}

#[test]
fn a_wake_up_that_races_the_end_of_its_run_touches_no_later_run() {
    bounded_model(3, || {
        let (queue, signal) = (queue_of(1, &[1, 2, 3]), Arc::<Signal>::default());
        let mut first = queue.try_get().unwrap();
        let mut wait = Box::pin(first.step_aside(signal.first_firing()));
        assert!(poll_once(wait.as_mut()).is_pending());
        let firer = fire_beside(&signal);
        drop(wait);
        first.finish(Action::done());
        // It has the id that the first run had.
        let mut second = queue.try_get().unwrap();
        let mut never_woken = Box::pin(second.step_aside(pending::<()>()));
        assert!(poll_once(never_woken.as_mut()).is_pending());
        firer.join().unwrap();
        assert_eq!(queue.stats().aside, 1);
    });
}

/// Keeps no waker, so only a rise of the priority can have it polled again.
fn until_high() -> impl Future<Output = ()> {
    poll_fn(|_| match run_link().expect("a run polls it").standing().priority {
        Priority::High => Poll::Ready(()),
        _ => Poll::Pending,
    })
}

fn add_high(queue: &WorkQueue<u8>, key: u8) {
    queue.add_with(key, AddOptions::new().priority(Priority::High));
}

#[test]
fn an_add_raises_a_run_whether_it_is_being_polled_or_stands_aside() {
    bounded_model(3, || {
        let queue = queue_of(1, &[1]);
        let mut item = queue.try_get().unwrap();
        let adder = on_thread(&queue, |queue| add_high(&queue, 1));
        block_on(item.step_aside(until_high()));
        adder.join().unwrap();
        queue.check_invariants();
    });
}

#[test]
fn a_holder_inherits_whether_its_waiter_comes_before_or_after_it_is_noted() {
    bounded_model(2, || {
        let (queue, lock) = (queue_of(2, &[1]), Arc::new(KeyedMutex::new()));
        let mut holder = queue.try_get().unwrap();
        add_high(&queue, 2);
        let (mut urgent, has_passed) = (queue.try_get().unwrap(), Arc::<Signal>::default());
        let waiter = thread::spawn({
            let (lock, has_passed) = (lock.clone(), has_passed.clone());
            move || {
                drop(block_on(urgent.step_aside(lock.lock(()))));
                has_passed.fire(&mut Wakeups::default());
            }
        });
        block_on(holder.step_aside(async {
            let _guard = lock.lock(()).await;
            // If the waiter was first, the holder is not in its way.
            select(Box::pin(until_high()), has_passed.first_firing()).await;
        }));
        waiter.join().unwrap();
    });
}

#[cfg(feature = "limit")]
#[test]
fn a_slot_that_comes_free_as_a_bare_ticket_is_parked_makes_its_key_due() {
    bounded_model(3, || {
        let (queue, limit) = (queue_of(1, &[1]), crate::ProvisioningLimit::new(0));
        let (item, ticket) = (queue.try_get().unwrap(), limit.admit(1).unwrap_err());
        let opener = crate::sync::beside(&limit, |limit| limit.set_limit(1));
        item.finish(Action::wait_for(ticket));
        opener.join().unwrap();
        let _item = queue.try_get().unwrap();
        assert!(limit.try_admit(1));
    });
}
