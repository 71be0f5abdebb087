//! Loom models. A lost wake-up shows as a deadlock, or as a key that is not added.

use std::sync::Arc;

use loom::future::block_on;
use loom::sync::atomic::{AtomicBool, Ordering::Relaxed};
use loom::thread::JoinHandle;

use super::KeyedNotify;
use crate::sync::{beside, bounded_model, poll_once};

/// A state with no ordering of its own, and its notifier.
type Network = (Arc<AtomicBool>, KeyedNotify<u8>);

fn bring_up_beside(network: &Network) -> JoinHandle<()> {
    beside(network, |(is_up, changes)| {
        is_up.store(true, Relaxed);
        changes.notify(&0);
    })
}

#[test]
fn a_change_at_any_moment_ends_a_wait_while_another_waiter_leaves() {
    bounded_model(3, || {
        let network = Network::default();
        let changes = network.1.clone();
        let mut quitter = Box::pin(async move { changes.wait_until(0, || false).await });
        assert!(poll_once(quitter.as_mut()).is_pending());
        let others = [bring_up_beside(&network), loom::thread::spawn(|| drop(quitter))];
        block_on(network.1.wait_until(0, || network.0.load(Relaxed)));
        others.into_iter().for_each(|other| other.join().unwrap());
        assert!(network.1.is_empty());
    });
}

#[cfg(feature = "queue")]
mod dependents {
    use super::*;
    use crate::{Action, AddOptions, WorkQueue};

    /// Runs `scenario` on a queue of one key, once with metrics and a hook, and once without.
    fn with_queue(scenario: fn(WorkQueue<u8>, Network)) {
        for is_named in [false, true] {
            bounded_model(3, move || {
                let builder = WorkQueue::builder().seed(0);
                let hook = |_: &u8| Some(AddOptions::new());
                let builder =
                    if is_named { builder.name("model").on_notify(hook) } else { builder };
                let queue = builder.build().unwrap();
                queue.add(1);
                scenario(queue.clone(), Network::default());
                queue.check_invariants();
            });
        }
    }

    /// Says whether the run saw the network up. If not, it depends on it.
    fn run(queue: &WorkQueue<u8>, (is_up, changes): &Network) -> bool {
        let item = queue.try_get().unwrap();
        let saw_it_up = is_up.load(Relaxed);
        if !saw_it_up {
            item.depend_on(changes, 0);
        }
        item.finish(Action::done());
        saw_it_up
    }

    /// The second notification pushes the first out of those that are kept.
    #[test]
    fn a_change_at_any_moment_of_a_first_run_is_seen_or_adds_the_key() {
        with_queue(|queue, network| {
            let others = [bring_up_beside(&network), beside(&network.1, |it| it.notify(&9))];
            let saw_it_up = run(&queue, &network);
            others.into_iter().for_each(|other| other.join().unwrap());
            assert!(saw_it_up || run(&queue, &network));
            assert!(network.1.is_empty());
        });
    }

    #[test]
    fn a_change_as_a_dependency_is_stated_again_is_seen_or_adds_the_key() {
        with_queue(|queue, network| {
            run(&queue, &network);
            queue.add(1);
            let other = bring_up_beside(&network);
            let saw_it_up = run(&queue, &network);
            other.join().unwrap();
            assert!(saw_it_up || run(&queue, &network));
        });
    }

    #[test]
    fn a_notification_does_not_bring_back_a_key_that_is_being_removed() {
        with_queue(|queue, network| {
            run(&queue, &network);
            let other = bring_up_beside(&network);
            assert!(queue.remove(&1));
            other.join().unwrap();
            assert!(queue.is_empty() && network.1.is_empty());
        });
    }

    #[test]
    fn a_notifier_that_is_dropped_as_a_run_ends_leaves_no_dependent() {
        with_queue(|queue, network| {
            let item = queue.try_get().unwrap();
            item.depend_on(&network.1, 0);
            let other = loom::thread::spawn(|| drop(network));
            item.finish(Action::done());
            other.join().unwrap();
            assert_eq!(queue.stats().dependents, 0);
        });
    }

    #[test]
    fn a_superseding_add_is_heard_whenever_the_run_begins_to_listen() {
        with_queue(|queue, _| {
            let item = queue.try_get().unwrap();
            let other = beside(&queue, |queue| queue.add_with(1, AddOptions::new().supersede()));
            block_on(item.superseded());
            item.finish(Action::retry());
            other.join().unwrap();
            let next = queue.try_get().unwrap();
            assert_eq!(next.failures(), 0);
            assert!(poll_once(std::pin::pin!(next.superseded())).is_pending());
        });
    }
}
