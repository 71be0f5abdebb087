//! Calls that belong to their key, and keys that are forgotten.

use std::future::{pending, ready};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::FutureExt;
use futures::channel::oneshot;
use keylane::SingleFlight;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::support::{secs, trap, wakers};
use crate::{at_once, waiting, woken};

#[test]
fn a_call_goes_on_when_its_first_caller_is_dropped_or_no_longer_polled() {
    for is_dropped in [true, false] {
        let flights = SingleFlight::new();
        let (end, call) = oneshot::channel();
        let first = waiting(flights.run_owned("k", call));
        let second = waiting(flights.run("k", pending()));
        let first = (!is_dropped).then_some(first);

        end.send(1).unwrap();
        assert_eq!(woken(second), Ok(1));
        assert!(first.is_none_or(|first| woken(first) == Ok(1)));
        assert!(flights.is_empty());
    }
}

#[test]
fn a_call_is_dropped_with_its_last_caller_and_its_drop_may_ask_again() {
    let flights = Arc::new(SingleFlight::new());
    let (own, drops) = (flights.clone(), Arc::new(AtomicUsize::new(0)));
    let counted = drops.clone();
    let on_drop = wakers::on_drop(move || {
        assert!(own.run("k", ready(2)).now_or_never().is_none(), "two calls overlapped");
        counted.fetch_add(1, Ordering::Relaxed);
    });
    let first = waiting(flights.run_owned("k", pending::<()>().map(move |()| (on_drop, 1).1)));
    let second = waiting(flights.run_owned("k", pending()));

    drop(first);
    assert_eq!(drops.load(Ordering::Relaxed), 0);
    drop(second);
    assert_eq!((drops.load(Ordering::Relaxed), flights.len()), (1, 0));
}

#[test]
fn a_panic_goes_to_the_caller_that_brought_the_call_and_the_others_make_theirs() {
    let flights = SingleFlight::new();
    let (end, call) = oneshot::channel::<()>();
    let mut first = waiting(flights.run_owned("k", call.map(|_| -> u8 { trap::unwind() })));
    let second = waiting(flights.run_owned("k", ready(2)));

    drop(end);
    assert_eq!(woken(second), 2);
    assert!(first.is_woken());
    catch_unwind(AssertUnwindSafe(|| first.poll())).unwrap_err();
    drop(first);
    assert!(flights.is_empty());
}

#[test]
fn a_panic_in_the_drop_of_a_deserted_call_frees_the_key() {
    let flights = SingleFlight::new();
    let bomb = wakers::on_drop(|| trap::unwind());
    let only = waiting(flights.run_owned("k", pending::<()>().map(move |()| (bomb, 1).1)));
    catch_unwind(AssertUnwindSafe(|| drop(only))).unwrap_err();
    assert_eq!(at_once(flights.run_owned("k", ready(2))), 2);
}

#[test]
fn after_forget_a_caller_makes_a_new_call_and_the_earlier_ones_keep_theirs() {
    let flights = SingleFlight::new();
    let [(end_old, old), (end_new, new)] = [(); 2].map(|()| oneshot::channel());
    let before = (waiting(flights.run("k", old)), waiting(flights.run("k", pending())));
    flights.forget("k");
    let after = waiting(flights.run("k", new));

    end_old.send(1).unwrap();
    assert_eq!((woken(before.0), woken(before.1)), (Ok(1), Ok(1)));
    let late = waiting(flights.run("k", pending()));
    end_new.send(2).unwrap();
    assert_eq!((woken(after), woken(late)), (Ok(2), Ok(2)));
    assert!(flights.is_empty());
}

#[tokio::test(start_paused = true)]
async fn callers_whose_timeouts_are_all_shorter_than_the_call_get_its_result() {
    let (flights, start) = (Arc::new(SingleFlight::new()), Instant::now());
    let mut callers = JoinSet::new();
    for arrival in (0..60).step_by(7) {
        let flights = flights.clone();
        callers.spawn(async move {
            sleep(secs(arrival)).await;
            timeout(secs(10), flights.run_owned("k", sleep(secs(60)))).await.is_ok()
        });
    }
    assert_eq!(callers.join_all().await.into_iter().filter(|&is_ok| is_ok).count(), 1);
    assert_eq!(start.elapsed(), secs(60));
}

#[test]
fn after_a_panic_a_waiter_that_is_no_longer_polled_holds_up_nobody() {
    let flights = SingleFlight::new();
    let (end, call) = oneshot::channel::<()>();
    let (go_on, earlier) = oneshot::channel::<()>();
    let leader = waiting(flights.run("k", earlier.map(|_| 0)));
    let mut first = waiting(flights.run_owned("k", call.map(|_| -> u8 { trap::unwind() })));
    let neglected = waiting(flights.run_owned("k", ready(1)));
    let last = waiting(flights.run_owned("k", ready(2)));
    drop((leader, go_on));
    assert!(first.poll().is_pending());

    drop(end);
    catch_unwind(AssertUnwindSafe(|| woken(first))).unwrap_err();
    assert_eq!((woken(last), woken(neglected)), (2, 2));
    assert!(flights.is_empty());
}

#[cfg(feature = "queue")]
#[tokio::test(start_paused = true)]
async fn after_a_queue_s_timeout_a_waiter_that_is_no_longer_polled_holds_up_nobody() {
    let queue = keylane::WorkQueue::builder().timeout(secs(10)).build().unwrap();
    let (flights, start) = (Arc::new(SingleFlight::new()), Instant::now());
    let shared = flights.clone();
    tokio::spawn(queue.run_owned(move |()| {
        let flights = shared.clone();
        async move { flights.run_owned("k", pending()).map(|_| keylane::Action::done()).await }
    }));
    queue.add(());
    sleep(secs(1)).await;

    let neglected = waiting(flights.run_owned("k", ready(1)));
    assert_eq!(timeout(secs(3600), flights.run_owned("k", ready(2))).await, Ok(2));
    assert_eq!((start.elapsed(), woken(neglected)), (secs(10), 2));
}

#[tokio::test]
async fn a_caller_that_is_dropped_while_it_yields_leaves_no_key_to_one_that_is_not_polled() {
    let flights = SingleFlight::new();
    let (end, call) = oneshot::channel();
    while tokio::task::coop::has_budget_remaining() {
        tokio::task::coop::consume_budget().await;
    }
    let first = waiting(flights.run_owned("k", call));
    let _neglected = waiting(flights.run_owned("k", pending()));
    let last = waiting(flights.run_owned("k", pending()));
    tokio::task::yield_now().await;

    drop(first);
    let _ = end.send(1);
    assert_eq!(woken(last), Ok(1));
}
