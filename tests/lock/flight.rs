use std::cell::Cell;
use std::future::{pending, ready};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::BoxFuture;
use keylane::SingleFlight;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::reference::Hashing;
use crate::support::trap::{self, Site, TrapKey};
use crate::support::{millis, secs};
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
fn run_fallible_shares_an_error_that_cannot_be_cloned_and_the_next_caller_tries_again() {
    let flights = SingleFlight::new();
    let (end, call) = oneshot::channel();
    let leader = waiting(flights.run_fallible("k", call.map(Result::unwrap)));
    let follower = waiting(flights.run_fallible("k", never_polled()));
    end.send(Err(io::Error::other("no such VM"))).unwrap();

    let errors = (woken(leader).unwrap_err(), woken(follower).unwrap_err());
    assert!(Arc::ptr_eq(&errors.0, &errors.1) && errors.0.to_string() == "no such VM");
    assert_eq!(at_once(flights.run_fallible_ref(&"k", ready(Ok(1)))).unwrap(), 1);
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
        sleep(secs(1)).await;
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
    let flights = Arc::new(SingleFlight::new());
    let ask = || {
        let flights = flights.clone();
        let call = async { sleep(secs(10)).await };
        timeout(secs(3), tokio::spawn(async move { flights.run("k", call).await }))
    };
    let mut timeouts = 0;
    while ask().await.is_err() {
        timeouts += 1;
    }
    assert_eq!(timeouts, 3);
}

#[test]
fn leaders_that_are_dropped_hand_the_call_to_the_oldest_and_the_newest_by_turns() {
    let flights = SingleFlight::<_, ()>::new();
    let mut callers = [(); 7].map(|()| Some(waiting(flights.run("k", pending()))));
    callers[6] = None;
    for pair in [0, 1, 5, 2, 4, 3].windows(2) {
        callers[pair[0]] = None;
        let is_woken = |at: &usize| callers[*at].as_ref().is_some_and(|it| it.is_woken());
        assert_eq!(Vec::from_iter((0..7).filter(is_woken)), [pair[1]]);
        assert!(callers[pair[1]].as_mut().unwrap().poll().is_pending());
    }
}

/// Callers come `gap` ms apart with timeouts of 5 s. The first call takes 6 s, and the rest 100 ms.
/// Returns how many got a result, and how many calls were made.
async fn after_one_slow_call(callers: usize, gap: u64) -> (usize, usize) {
    let shared = Arc::new((SingleFlight::new(), AtomicUsize::new(0)));
    let mut tasks = JoinSet::new();
    for _ in 0..callers {
        let shared = shared.clone();
        tasks.spawn(timeout(secs(5), async move {
            let time = || if shared.1.fetch_add(1, Ordering::Relaxed) == 0 { 6000 } else { 100 };
            shared.0.run("k", async { sleep(millis(time())).await }).await;
        }));
        if gap > 0 {
            sleep(millis(gap)).await;
        }
    }
    (tasks.join_all().await.iter().flatten().count(), shared.1.load(Ordering::Relaxed))
}

#[tokio::test(start_paused = true)]
async fn one_slow_call_fails_only_the_callers_that_were_about_to_time_out() {
    for gap in [10, 90, 110] {
        let (served, _) = after_one_slow_call(2000, gap).await;
        assert!(served >= 1985, "{served} were served, {gap} ms apart");
    }
}

#[tokio::test(start_paused = true)]
async fn callers_that_time_out_together_do_not_each_start_a_call() {
    let (_, calls) = after_one_slow_call(10_000, 0).await;
    assert!(calls <= 20, "{calls}");
}

#[tokio::test(start_paused = true)]
async fn a_stream_of_impatient_callers_does_not_starve_a_patient_one() {
    let flights = Arc::new(SingleFlight::new());
    let ask = |patience| {
        let flights = flights.clone();
        tokio::spawn(timeout(patience, async move {
            flights.run("k", async { sleep(secs(2)).await }).await
        }))
    };
    let mut patient = None;
    for caller in 0..100 {
        ask(secs(1));
        if caller == 20 {
            patient = Some(ask(secs(5)));
        }
        sleep(millis(100)).await;
    }
    assert!(patient.unwrap().await.unwrap().is_ok());
}

/// The recipe in the docs, for a handler.
#[cfg(feature = "queue")]
#[tokio::test(start_paused = true)]
async fn handlers_that_step_aside_share_calls_within_the_concurrency_and_outlast_one_that_hangs() {
    use keylane::{Action, WorkQueue, step_aside};

    let queue = WorkQueue::builder().concurrency(4).build().unwrap();
    (0..5000).for_each(|disk| queue.add(disk));
    let shared = Arc::new((SingleFlight::new(), [0; 4].map(AtomicUsize::new)));
    let handler = |disk: u32| {
        let (shared, vm) = (shared.clone(), disk / 50);
        async move {
            let (statuses, [made, ended, peak, failed]) = &*shared;
            let call = async {
                let so_far = made.fetch_add(1, Ordering::Relaxed) + 1;
                peak.fetch_max(so_far - ended.load(Ordering::Relaxed), Ordering::Relaxed);
                let status = timeout(secs(30), sleep(secs(if vm == 0 { 86_400 } else { 1 }))).await;
                ended.fetch_add(1, Ordering::Relaxed);
                status.ok()
            };
            let status = step_aside(statuses.run(vm, call)).await;
            failed.fetch_add(usize::from(status.is_none()), Ordering::Relaxed);
            Action::done()
        }
    };
    tokio::select! {
        () = queue.run(handler) => unreachable!("the queue is open"),
        () = queue.idle() => {}
    }
    let [made, _, peak, failed] = shared.1.each_ref().map(|it| it.load(Ordering::Relaxed));
    assert_eq!((peak, failed), (4, 50));
    // A VM whose first disk takes the last worker has a second call for the others.
    assert!((100..=200).contains(&made), "{made} calls");
}

#[test]
fn a_call_that_asks_for_its_own_key_panics_and_the_next_caller_makes_its_own() {
    type Ask = fn(Arc<SingleFlight<&'static str, u8>>) -> BoxFuture<'static, u8>;
    let directly: Ask = |flights| async move { flights.run("k", ready(1)).await }.boxed();
    let through_another_key: Ask = |flights| {
        async move { flights.run("other", flights.run_owned("k", ready(1))).await }.boxed()
    };
    for (ask, is_owned) in
        [directly, through_another_key].map(|it| [(it, false), (it, true)]).concat()
    {
        let flights = Arc::new(SingleFlight::new());
        let (go_on, pause) = oneshot::channel::<()>();
        let inner = ask(flights.clone());
        let call = pause.then(|_| inner);
        let first = waiting(match is_owned {
            true => flights.run_owned("k", call).boxed(),
            false => flights.run("k", call).boxed(),
        });
        let next = waiting(flights.run("k", ready(2)));

        drop(go_on);
        let panic = catch_unwind(AssertUnwindSafe(|| woken(first))).unwrap_err();
        let message = panic.downcast_ref::<&str>().unwrap_or(&"it waited");
        assert!(message.contains("asked for its own key"), "{message}");
        assert_eq!(woken(next), 2);
        assert!(flights.is_empty());
    }
}

#[test]
fn a_call_may_ask_for_its_key_after_a_forget_or_of_another_single_flight() {
    let [flights, other] = [(); 2].map(|()| SingleFlight::with_hasher(Hashing::Same));
    let leader = waiting(other.run("k", pending()));
    let asks_the_other = waiting(flights.run("k", other.run("k", ready(3))));
    drop(leader);
    assert_eq!(woken(asks_the_other), 3);

    let asks_again = flights.run("k", async {
        flights.forget("k");
        flights.run("k", ready(1)).await + 1
    });
    assert_eq!(at_once(asks_again), 2);
}
