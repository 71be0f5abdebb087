use std::future::{pending, poll_fn, ready};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, Waker};

use loom::future::block_on;
use loom::thread;

use super::{Resource, beside, guarded, in_line};
use crate::SingleFlight;
use crate::sync::signal::Signal;
use crate::sync::{bounded_model, model, poll_once};

type Flights = Arc<SingleFlight<u8, u32>>;

/// A caller that has been polled once, and can move to another thread.
fn joined<F>(flights: &Flights, call: F) -> Pin<Box<dyn Future<Output = u32>>>
where
    F: Future<Output = u32> + 'static,
{
    let flights = flights.clone();
    in_line(async move { flights.run(0, call).await })
}

/// A call that ends at its second poll.
fn slow(result: u32) -> impl Future<Output = u32> {
    let mut polls = [Poll::Pending, Poll::Ready(result)].into_iter();
    poll_fn(move |_| polls.next().unwrap())
}

#[test]
fn calls_for_one_key_never_overlap_and_each_result_is_of_a_call_that_was_made() {
    bounded_model(2, || {
        let shared = guarded(SingleFlight::new());
        let run = |id: usize, (flights, backend): (Arc<SingleFlight<u8, usize>>, Arc<Resource>)| {
            block_on(flights.run(0, async {
                backend.write();
                id
            }))
        };
        let others = [1, 2].map(|id| beside(&shared, move |shared| run(id, shared)));
        let own = run(0, shared.clone());
        let [first, second] = others.map(|other| other.join().unwrap());
        let results = [own, first, second];
        assert!(results.iter().all(|&maker| results[maker] == maker), "{results:?}");
        assert!(shared.0.is_empty());
    });
}

#[test]
fn a_follower_that_changes_its_waker_as_the_call_ends_gets_the_result() {
    model(|| {
        let flights = Flights::default();
        let (leader, follower) = (joined(&flights, slow(1)), joined(&flights, pending()));
        let leader = thread::spawn(|| block_on(leader));
        assert_eq!((block_on(follower), leader.join().unwrap()), (1, 1));
    });
}

#[test]
fn a_follower_that_asks_again_never_gets_the_same_call_twice() {
    model(|| {
        let flights = Flights::default();
        let (leader, follower) = (joined(&flights, slow(1)), joined(&flights, pending()));
        let leader = thread::spawn(|| block_on(leader));
        assert_eq!((block_on(follower), block_on(flights.run(0, ready(2)))), (1, 2));
        leader.join().unwrap();
    });
}

#[test]
fn a_follower_that_gives_up_as_the_call_ends_leaves_the_next_call_alone() {
    model(|| {
        let flights = Flights::default();
        let (leader, follower) = (joined(&flights, slow(1)), joined(&flights, pending()));
        let cancel = thread::spawn(|| drop(follower));
        assert_eq!(block_on(leader), 1);
        let _next = joined(&flights, pending());
        cancel.join().unwrap();
        assert_eq!(flights.len(), 1);
    });
}

#[test]
fn when_the_leader_and_the_next_give_up_at_once_the_third_makes_its_call() {
    model(|| {
        let flights = Flights::default();
        let quitters = [joined(&flights, pending()), joined(&flights, pending())];
        let third = joined(&flights, ready(3));
        let cancels = quitters.map(|quitter| thread::spawn(|| drop(quitter)));
        assert_eq!(block_on(third), 3);
        for cancel in cancels {
            cancel.join().unwrap();
        }
        assert!(flights.is_empty());
    });
}

#[test]
fn a_hand_over_to_the_newest_that_races_its_cancel_strands_nobody() {
    model(|| {
        let flights = Flights::default();
        let (first, mut oldest) = (joined(&flights, pending()), joined(&flights, pending()));
        let (stays, newest) = (joined(&flights, ready(3)), joined(&flights, pending()));
        drop(first);
        assert!(poll_once(Pin::new(&mut oldest)).is_pending());
        let cancels = [oldest, newest].map(|quitter| thread::spawn(|| drop(quitter)));
        assert_eq!(block_on(stays), 3);
        for cancel in cancels {
            cancel.join().unwrap();
        }
        assert!(flights.is_empty());
    });
}

/// A caller of an owned call that ends with 1 once `end` has been woken.
fn began_owned(flights: &Flights) -> (Pin<Box<dyn Future<Output = u32>>>, Waker) {
    let (flights, end) = (flights.clone(), Arc::<Signal>::default());
    let ended = end.first_firing();
    let call = async {
        ended.await;
        1
    };
    (in_line(async move { flights.run_owned(0, call).await }), end.into())
}

#[test]
fn an_owned_call_ends_for_a_follower_whenever_its_first_caller_leaves() {
    bounded_model(2, || {
        let flights = Flights::default();
        let ((first, end), follower) = (began_owned(&flights), joined(&flights, pending()));
        let others = [thread::spawn(|| drop(first)), thread::spawn(|| end.wake())];
        assert_eq!(block_on(follower), 1);
        others.into_iter().for_each(|other| other.join().unwrap());
        assert!(flights.is_empty());
    });
}

#[test]
fn an_owned_call_that_is_woken_while_one_caller_polls_it_ends_for_the_other() {
    bounded_model(2, || {
        let flights = Flights::default();
        let ((mut first, end), follower) = (began_owned(&flights), joined(&flights, pending()));
        let polls_once = thread::spawn(|| (poll_once(first.as_mut()), first).1);
        let ender = thread::spawn(|| end.wake());
        assert_eq!(block_on(follower), 1);
        ender.join().unwrap();
        drop(polls_once.join().unwrap());
    });
}

#[test]
fn a_caller_that_comes_as_the_last_one_leaves_gets_one_call_or_the_other() {
    bounded_model(3, || {
        let flights = Flights::default();
        let (first, end) = began_owned(&flights);
        end.wake();
        let leaver = thread::spawn(|| drop(first));
        assert!(matches!(block_on(flights.run_owned(0, ready(2))), 1 | 2));
        leaver.join().unwrap();
        assert!(flights.is_empty());
    });
}

#[test]
fn a_caller_after_forget_never_gets_the_earlier_call() {
    model(|| {
        let flights = Flights::default();
        let leader = joined(&flights, slow(1));
        let leader = thread::spawn(|| block_on(leader));
        flights.forget(&0);
        assert_eq!((block_on(flights.run(0, ready(2))), leader.join().unwrap()), (2, 1));
        assert!(flights.is_empty());
    });
}

#[test]
fn callers_that_come_and_go_as_an_owned_call_is_cancelled_leave_no_lane() {
    bounded_model(3, || {
        let flights = Flights::default();
        let (first, _end) = began_owned(&flights);
        let leaver = thread::spawn(|| drop(first));
        drop(began_owned(&flights));
        leaver.join().unwrap();
        assert!(flights.is_empty());
    });
}

#[test]
fn a_caller_that_is_no_longer_polled_takes_no_lane_from_a_cancelled_call() {
    bounded_model(2, || {
        let flights = Flights::default();
        let (first, end) = began_owned(&flights);
        let leaver = thread::spawn(|| drop(first));
        let (_neglected, end_of_next) = began_owned(&flights);
        [end, end_of_next].into_iter().for_each(Waker::wake);
        assert!(matches!(block_on(flights.run_owned(0, ready(2))), 1 | 2));
        leaver.join().unwrap();
    });
}
