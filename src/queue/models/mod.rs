//! Loom models. A lost wake-up shows as a deadlock.

mod aside;
mod context;
#[cfg(feature = "metrics")]
mod named;
mod replies;
mod workers;

use std::future::{pending, ready};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::future::block_on;
use loom::thread::{self, JoinHandle};

use super::{Action, WorkQueue, WorkQueueBuilder};
use crate::Jitter;
use crate::collections::wait_list::Wakeups;
use crate::sync::signal::Signal;
use crate::sync::{bounded_model, model, poll_once};
use crate::time::manual::advance;

const SECOND: Duration = Duration::from_secs(1);

fn builder(concurrency: usize) -> WorkQueueBuilder<u8> {
    WorkQueue::builder().concurrency(concurrency).jitter(Jitter::none()).seed(0)
}

fn queue_of(concurrency: usize, keys: &[u8]) -> WorkQueue<u8> {
    let queue = builder(concurrency).build().unwrap();
    keys.iter().for_each(|&key| queue.add(key));
    queue
}

fn on_thread<T: 'static>(queue: &WorkQueue<u8>, work: fn(WorkQueue<u8>) -> T) -> JoinHandle<T> {
    let queue = queue.clone();
    thread::spawn(move || work(queue))
}

fn get_and_finish(queue: WorkQueue<u8>) -> Option<u8> {
    let item = block_on(queue.get())?;
    let key = *item.key();
    item.finish(Action::done());
    Some(key)
}

/// Two workers each take one item. Loom fails the model unless one run is ordered after the other.
fn assert_runs_exclude_each_other(queue: WorkQueue<u8>, during_first_run: fn(&WorkQueue<u8>)) {
    #[expect(clippy::arc_with_non_send_sync, reason = "loom's threads share one real thread")]
    let backend = Arc::new(UnsafeCell::new(()));
    let work = move |queue: &WorkQueue<u8>, meanwhile: fn(&WorkQueue<u8>)| {
        let item = block_on(queue.get()).unwrap();
        meanwhile(queue);
        backend.with_mut(|_| {});
        item.finish(Action::done());
    };
    let other = thread::spawn({
        let (queue, work) = (queue.clone(), work.clone());
        move || work(&queue, during_first_run)
    });
    work(&queue, during_first_run);
    other.join().unwrap();
    queue.check_invariants();
}

#[test]
fn an_add_that_races_a_finish_gives_exactly_one_more_run() {
    model(|| {
        let queue = queue_of(2, &[1]);
        let item = queue.try_get().unwrap();
        let adder = on_thread(&queue, |queue| queue.add(1));
        item.finish(Action::done());
        assert_eq!(get_and_finish(queue.clone()), Some(1));
        adder.join().unwrap();
        assert!(queue.is_empty());
    });
}

#[test]
fn a_key_added_during_its_run_never_runs_twice_at_once() {
    bounded_model(3, || assert_runs_exclude_each_other(queue_of(2, &[1]), |queue| queue.add(1)));
}

#[test]
fn a_key_removed_and_added_during_its_run_never_runs_twice_at_once() {
    bounded_model(3, || {
        assert_runs_exclude_each_other(queue_of(2, &[1]), |queue| {
            queue.remove(&1);
            queue.add(1);
        });
    });
}

#[test]
fn two_keys_of_a_full_group_run_one_after_the_other() {
    bounded_model(3, || {
        let queue = builder(2).group_by(|_| Some(()), 1).build().unwrap();
        [1, 2].into_iter().for_each(|key| queue.add(key));
        assert_runs_exclude_each_other(queue, |_| {});
    });
}

#[test]
fn a_getter_that_is_dropped_passes_its_wake_up_on() {
    bounded_model(3, || {
        let queue = queue_of(1, &[]);
        let mut cancelled = Box::pin(queue.get());
        assert!(poll_once(cancelled.as_mut()).is_pending());
        let worker = on_thread(&queue, get_and_finish);
        let adder = on_thread(&queue, |queue| queue.add(1));
        drop(cancelled);
        adder.join().unwrap();
        assert_eq!(worker.join().unwrap(), Some(1));
    });
}

#[test]
fn a_timekeeper_that_is_dropped_passes_the_deadline_on() {
    bounded_model(3, || {
        let queue = queue_of(1, &[]);
        queue.add_after(1, SECOND);
        let mut timekeeper = Box::pin(queue.get());
        assert!(poll_once(timekeeper.as_mut()).is_pending());
        let worker = on_thread(&queue, get_and_finish);
        let clock = on_thread(&queue, |queue| {
            // Gives loom a point at which to switch threads before time moves.
            queue.len();
            advance(SECOND);
        });
        drop(timekeeper);
        clock.join().unwrap();
        assert_eq!(worker.join().unwrap(), Some(1));
    });
}

#[test]
fn an_earlier_timer_moves_the_alarm_of_a_sleeping_getter() {
    model(|| {
        let queue = queue_of(1, &[]);
        queue.add_after(1, 100 * SECOND);
        let worker = on_thread(&queue, get_and_finish);
        queue.add_after(2, SECOND);
        advance(SECOND);
        assert_eq!(worker.join().unwrap(), Some(2));
    });
}

#[test]
fn raising_the_concurrency_wakes_every_getter_that_it_has_room_for() {
    bounded_model(2, || {
        let queue = queue_of(1, &[1, 2, 3]);
        let _running = queue.try_get().unwrap();
        let workers = [(); 2].map(|()| on_thread(&queue, |queue| block_on(queue.get())));
        queue.set_concurrency(3).unwrap();
        let _items = workers.map(|worker| worker.join().unwrap().unwrap());
        assert_eq!(queue.stats().running, 3);
    });
}

#[test]
fn nothing_starts_once_the_concurrency_is_lowered_to_what_runs() {
    model(|| {
        let queue = queue_of(2, &[1, 2]);
        let _running = queue.try_get().unwrap();
        let taker = on_thread(&queue, |queue| queue.try_get());
        queue.set_concurrency(1).unwrap();
        let running = queue.stats().running;
        assert_eq!(taker.join().unwrap().is_some(), running == 2);
    });
}

#[test]
fn close_ends_every_getter_and_a_racing_add_is_run_or_kept() {
    bounded_model(2, || {
        let queue = queue_of(2, &[]);
        let workers = [(); 2].map(|()| on_thread(&queue, get_and_finish));
        queue.add(1);
        queue.close();
        let runs = workers.into_iter().filter_map(|worker| worker.join().unwrap()).count();
        assert_eq!(runs + queue.unfinished().len(), 1);
    });
}

#[test]
fn a_drain_ends_only_after_the_run_that_it_owes() {
    bounded_model(3, || {
        let queue = queue_of(2, &[1]);
        let item = queue.try_get().unwrap();
        queue.add(1);
        let worker = thread::spawn({
            let queue = queue.clone();
            move || {
                item.finish(Action::done());
                get_and_finish(queue)
            }
        });
        block_on(queue.drain());
        assert!(queue.is_empty());
        assert_eq!(worker.join().unwrap(), Some(1));
    });
}

#[test]
fn idle_is_woken_by_the_last_finish() {
    model(|| {
        let queue = queue_of(1, &[1]);
        let worker = on_thread(&queue, get_and_finish);
        block_on(queue.idle());
        assert!(queue.is_empty());
        worker.join().unwrap();
    });
}

#[test]
fn a_future_that_ends_while_its_key_is_parked_runs_it_once() {
    bounded_model(3, || {
        let (queue, signal) = (queue_of(1, &[1]), Arc::<Signal>::default());
        queue.try_get().unwrap().finish(Action::wait_for(signal.first_firing()));
        signal.fire(&mut Wakeups::default());
        assert_eq!(get_and_finish(queue.clone()), Some(1));
        assert!(queue.is_empty());
    });
}

#[test]
fn a_future_that_ends_as_its_key_is_removed_does_not_bring_it_back() {
    model(|| {
        let queue = queue_of(1, &[1]);
        queue.try_get().unwrap().finish(Action::wait_for(ready(())));
        assert!(queue.remove(&1));
        queue.add_after(1, SECOND);
        assert!(queue.try_get().is_none());
    });
}

#[test]
fn abort_cancels_a_handler_at_any_moment_and_keeps_its_key() {
    bounded_model(2, || {
        let queue = queue_of(1, &[1]);
        let runner = on_thread(&queue, |queue| block_on(queue.run(|_| pending::<Action>())));
        block_on(queue.abort());
        assert_eq!((queue.stats().running, queue.unfinished()), (0, vec![1]));
        runner.join().unwrap();
    });
}

#[test]
fn dropping_run_cancels_a_handler_at_any_moment() {
    bounded_model(3, || {
        let queue = queue_of(1, &[1]);
        assert!(poll_once(pin!(queue.run(|_| pending::<Action>()))).is_pending());
        queue.add(1);
        assert_eq!(block_on(queue.get()).unwrap().failures(), 1);
    });
}

#[test]
fn an_add_and_a_getter_that_share_a_backlog_of_timers_keep_its_order() {
    bounded_model(3, || {
        let queue = queue_of(1, &[]);
        (1..=5).for_each(|key| queue.add_after(key, SECOND));
        advance(SECOND);
        let adder = on_thread(&queue, |queue| queue.add(6));
        let counter = on_thread(&queue, |queue| queue.stats().delayed);
        for key in 1..=6 {
            assert_eq!(get_and_finish(queue.clone()), Some(key));
        }
        adder.join().unwrap();
        assert_eq!(counter.join().unwrap(), 0);
        queue.check_invariants();
    });
}
