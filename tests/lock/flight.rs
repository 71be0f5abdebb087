use std::cell::Cell;
use std::future::{pending, ready};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use futures::FutureExt;
use futures::channel::oneshot;
use keylane::SingleFlight;

use crate::support::trap::{self, Site, TrapKey};
use crate::{assert_still_waits, at_once, sorted, waiting, woken};

async fn never_polled<T>() -> T {
    panic!("a follower's call was made")
}

#[test]
fn callers_that_overlap_share_one_call_and_other_keys_make_their_own() {
    let flights = SingleFlight::new();
    let (end, call) = oneshot::channel();
    let leader = waiting(flights.run("a", call));
    let followers = [(); 3].map(|()| waiting(flights.run("a", never_polled())));
    assert_eq!(at_once(flights.run("b", ready(Ok(2)))), Ok(2));
    assert_eq!(sorted(flights.lanes()), [("a", 1, 3)]);

    end.send(1).unwrap();
    assert_eq!(woken(leader), Ok(1));
    assert!(flights.is_empty());
    assert_eq!(followers.map(woken), [Ok(1); 3]);
}

#[test]
fn nothing_is_cached_even_while_a_follower_has_not_fetched_its_result() {
    let flights = SingleFlight::new();
    let (end, call) = oneshot::channel();
    let (leader, slow) = (waiting(flights.run("k", call)), waiting(flights.run("k", pending())));
    end.send(1).unwrap();
    assert_eq!(woken(leader), Ok(1));

    assert_eq!(at_once(flights.run("k", ready(Ok(2)))), Ok(2));
    let _next = waiting(flights.run("k", pending()));
    assert_eq!(woken(slow), Ok(1));
    assert_eq!(sorted(flights.lanes()), [("k", 1, 0)]);
}

#[test]
fn when_the_leader_is_dropped_the_next_in_line_makes_the_call_for_the_rest() {
    let flights = SingleFlight::new();
    let leader = waiting(flights.run("k", pending()));
    let gives_up_too = waiting(flights.run("k", never_polled()));
    let next = waiting(flights.run("k", ready(3)));
    let mut last = waiting(flights.run("k", never_polled()));
    drop((leader, gives_up_too));

    assert_still_waits(&mut last);
    let newcomer = waiting(flights.run("k", never_polled()));
    assert_eq!([woken(next), woken(last), woken(newcomer)], [3; 3]);
}

#[test]
fn a_panic_reaches_only_the_caller_that_made_the_call() {
    let flights = SingleFlight::new();
    let (end, call) = oneshot::channel::<()>();
    let leader = waiting(flights.run("k", call.map(|_| trap::unwind())));
    let next = waiting(flights.run("k", ready(2)));
    drop(end);
    assert!(catch_unwind(AssertUnwindSafe(|| woken(leader))).is_err());
    assert_eq!(woken(next), 2);
}

#[test]
fn a_cancelled_call_is_dropped_before_the_next_may_start() {
    let flights = Arc::new(SingleFlight::<_, ()>::new());
    let in_the_call = TrapKey(0);
    let leader = waiting(flights.run("k", async move {
        let _kept = in_the_call;
        pending().await
    }));
    let next = waiting(flights.run("k", ready(())));
    let again = flights.clone();
    trap::arm(Site::Drop, 0, move || assert_eq!(sorted(again.lanes()), [("k", 1, 1)]));
    drop(leader);
    assert!(trap::disarm());
    woken(next);
}

#[test]
fn try_run_shares_an_error_that_cannot_be_cloned_and_the_next_caller_tries_again() {
    let flights = SingleFlight::new();
    let (end, call) = oneshot::channel();
    let leader = waiting(flights.try_run("k", call.map(Result::unwrap)));
    let follower = waiting(flights.try_run("k", never_polled()));
    end.send(Err(io::Error::other("no such VM"))).unwrap();

    let errors = (woken(leader).unwrap_err(), woken(follower).unwrap_err());
    assert!(Arc::ptr_eq(&errors.0, &errors.1) && errors.0.to_string() == "no such VM");
    assert_eq!(at_once(flights.try_run("k", ready(Ok(1)))).unwrap(), 1);
}

#[test]
fn a_result_that_nobody_shares_is_not_cloned_and_a_shared_one_is_not_kept() {
    let flights = SingleFlight::new();
    let alone = || drop(at_once(flights.run("k", ready(TrapKey(0)))));
    assert!(!trap::with_panic_at(Site::Clone, 0, alone));

    let (flights, result) = (SingleFlight::new(), Arc::new(()));
    let (end, call) = oneshot::channel();
    let leader = waiting(flights.run("k", call));
    let [fetches, is_dropped] = [(); 2].map(|()| waiting(flights.run("k", pending())));
    end.send(result.clone()).unwrap();
    drop((woken(leader), woken(fetches), is_dropped));
    assert_eq!(Arc::strong_count(&result), 1);
}

#[test]
fn a_call_may_run_another_key() {
    let flights = SingleFlight::new();
    let outer = flights.run("vm", async { flights.run("host", ready(1)).await + 1 });
    assert_eq!(at_once(outer), 2);
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_callers_on_ten_keys_make_ten_calls() {
    let (flights, calls) = (SingleFlight::new(), Cell::new(0));
    let call = async |key| {
        calls.set(calls.get() + 1);
        tokio::time::sleep(crate::support::secs(1)).await;
        key
    };
    let keys = || (0..10).cycle().take(10_000);
    let results = futures::future::join_all(keys().map(|key| flights.run(key, call(key)))).await;
    assert!(results.into_iter().eq(keys()));
    assert_eq!(calls.get(), 10);
}

/// The recipe in the docs, for callers whose timeouts are shorter than the call.
#[tokio::test(start_paused = true)]
async fn a_spawned_call_outlives_its_callers() {
    use crate::support::secs;
    let flights = Arc::new(SingleFlight::new());
    let ask = || {
        let flights = flights.clone();
        let call = async { tokio::time::sleep(secs(10)).await };
        tokio::time::timeout(secs(3), tokio::spawn(async move { flights.run("k", call).await }))
    };
    let mut timeouts = 0;
    while ask().await.is_err() {
        timeouts += 1;
    }
    assert_eq!(timeouts, 3);
}
