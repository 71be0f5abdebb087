//! Keys, groups, wakers and closures that panic or call back.

use std::future::pending;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::Context;

use futures::FutureExt;
use keylane::{Action, WorkQueue};
use tokio_test::task::spawn;

use crate::harness::*;
use crate::support::trap::{self, SITES, Site, TrapKey, unwind};
use crate::support::wakers;

/// Keys 0 to 2, in groups whose names are trapped too. Key 9 has given up.
fn trapped_queue() -> WorkQueue<TrapKey> {
    let queue = builder().group_by(|key: &TrapKey| Some(TrapKey(key.0 / 2)), 1).max_keys(3);
    let queue = queue.show_key(|key| key.0.to_string()).on_run_end(|_| ()).build().unwrap();
    queue.add(TrapKey(9));
    queue.try_get().unwrap().finish(Action::give_up());
    (0..3).for_each(|key| queue.add(TrapKey(key)));
    queue
}

/// Each touches only key 0 or key 9.
const OPERATIONS: [fn(&WorkQueue<TrapKey>); 15] = [
    |queue| drop(queue.add_and_wait(TrapKey(0))),
    |queue| drop(queue.add_and_wait(TrapKey(9))),
    |queue| drop([0, 9].map(|key| queue.explain(&TrapKey(key)))),
    |queue| drop(queue.snapshot()),
    |queue| _ = queue.remove(&TrapKey(9)),
    |queue| queue.try_get().unwrap().finish(Action::give_up()),
    |queue| queue.add(TrapKey(0)),
    |queue| queue.add(TrapKey(9)),
    |queue| drop(queue.try_add(TrapKey(9))),
    |queue| queue.reschedule(TrapKey(0), secs(0)),
    |queue| _ = queue.status(&TrapKey(0)),
    |queue| drop(queue.unfinished()),
    |queue| queue.try_get().unwrap().finish(Action::done()),
    |queue| drop(spawn(queue.get()).poll()),
    |queue| {
        queue.add(TrapKey(9));
        queue.remove(&TrapKey(9));
    },
];

/// Tries each operation with a trap at each of its calls of `site`. `attempt` says if it sprang.
fn at_every_call(site: Site, attempt: impl Fn(&WorkQueue<TrapKey>, usize, &dyn Fn()) -> bool) {
    let mut sprung = 0;
    for operation in OPERATIONS {
        for calls_to_skip in 0.. {
            let queue = trapped_queue();
            if !attempt(&queue, calls_to_skip, &|| operation(&queue)) {
                break;
            }
            sprung += 1;
            queue.check_invariants();
            let left = finish_all(&queue);
            assert!(left.contains(&TrapKey(1)) && left.contains(&TrapKey(2)), "{site:?}");
        }
    }
    assert!(sprung > 0, "{site:?} was never reached");
}

#[test]
fn a_panic_in_a_key_or_a_group_leaves_the_queue_whole() {
    for site in SITES {
        at_every_call(site, |_, skip, operation| trap::with_panic_at(site, skip, operation));
    }
}

#[test]
fn the_drop_and_the_hash_of_a_key_or_a_group_may_call_back() {
    for site in [Site::Drop, Site::Hash] {
        at_every_call(site, |queue, skip, operation| {
            let queue = queue.clone();
            trap::arm(site, skip, move || queue.check_invariants());
            operation();
            trap::disarm()
        });
    }
}

#[test]
fn the_group_closure_may_panic_or_call_back() {
    let own = Arc::new(std::sync::OnceLock::<WorkQueue<u32>>::new());
    let inside = Arc::downgrade(&own);
    let group_of = move |&key: &u32| match key {
        0 => unwind(),
        _ => inside.upgrade()?.get().map(WorkQueue::len),
    };
    let queue = own.get_or_init(|| builder().group_by(group_of, 1).build().unwrap());
    catch_unwind(AssertUnwindSafe(|| queue.add(0))).unwrap_err();
    queue.add(1);
    assert_eq!(finish_all(queue), [1]);
}

#[test]
fn a_waker_may_call_back_when_it_is_woken_or_dropped() {
    let queue = queue();
    let (woken, dropped) = (queue.clone(), queue.clone());
    let on_wake = wakers::on_wake(move || woken.add("from wake"));
    let mut get = pin!(queue.get());
    let on_drop = wakers::on_drop(move || dropped.add_after("from drop", std::time::Duration::MAX));
    assert!(get.as_mut().poll(&mut Context::from_waker(&on_drop)).is_pending());
    drop(on_drop);
    assert!(get.as_mut().poll(&mut Context::from_waker(&on_wake)).is_pending());
    queue.add("k");
    assert_eq!(sorted(queue.unfinished()), ["from drop", "from wake", "k"]);
}

#[test]
fn a_waker_that_panics_does_not_keep_the_others_asleep() {
    let queue = queue::<u32>();
    let (mut first, waker) = (pin!(queue.get()), wakers::on_wake(|| unwind()));
    assert!(first.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    let (mut second, mut closed) = (spawn(queue.get()), spawn(queue.closed()));
    assert!(second.poll().is_pending() && closed.poll().is_pending());
    catch_unwind(AssertUnwindSafe(|| queue.close())).unwrap_err();
    assert!(second.is_woken() && closed.is_woken());
}

#[test]
fn a_waker_that_panics_during_a_hand_out_loses_no_key() {
    let queue = builder().concurrency(2).build().unwrap();
    let mut woken_by_the_adds = [(); 2].map(|()| spawn(queue.get()));
    assert!(woken_by_the_adds.iter_mut().all(|getter| getter.poll().is_pending()));
    let (mut next, waker) = (pin!(queue.get()), wakers::on_wake(|| unwind()));
    assert!(next.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    ["a", "b"].into_iter().for_each(|key| queue.add(key));
    catch_unwind(AssertUnwindSafe(|| queue.try_get())).unwrap_err();
    assert_eq!((queue.stats().running, sorted(queue.unfinished())), (0, vec!["a", "b"]));
}

/// Hands "k" to a getter that slept with a waker whose destructor panics.
fn assert_a_panic_in_the_old_waker_loses_no_key(queue: &WorkQueue<&'static str>) {
    let (get, waker) = (&mut pin!(queue.get()), wakers::on_drop(|| unwind()));
    assert!(get.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    drop(waker);
    queue.add("k");
    catch_unwind(AssertUnwindSafe(|| get.now_or_never())).unwrap_err();
    assert_eq!((queue.stats().running, queue.unfinished()), (0, vec!["k"]));
}

#[test]
fn a_waker_that_panics_when_its_getter_drops_it_loses_no_key() {
    let queue = queue();
    let mut woken_by_the_add = spawn(queue.get());
    assert!(woken_by_the_add.poll().is_pending());
    assert_a_panic_in_the_old_waker_loses_no_key(&queue);
}

#[tokio::test(start_paused = true)]
async fn a_waker_that_panics_when_the_alarm_drops_it_loses_no_key() {
    let queue = queue();
    queue.add_after("k", secs(60));
    assert_a_panic_in_the_old_waker_loses_no_key(&queue);
}

#[tokio::test(start_paused = true)]
async fn an_awaited_future_may_call_back_when_it_is_polled_or_dropped() {
    let queue = queue();
    let (polled, dropped) = (queue.clone(), queue.clone());
    let adds_on_drop = wakers::on_drop(move || dropped.add("from drop"));
    queue.add("k");
    take(&queue, "k").finish(Action::wait_for(async move {
        let _held = adds_on_drop;
        polled.remove("k");
        pending::<()>().await;
    }));
    assert_eq!(*queue.get().await.unwrap().key(), "from drop");
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_the_span_closure_or_the_handlers_drop_costs_one_retry() {
    let first_call = std::sync::Once::new();
    let span_of = move |_: &&str| {
        let mut is_first = false;
        first_call.call_once(|| is_first = true);
        if is_first { unwind() } else { tracing::Span::none() }
    };
    let queue = builder().span(span_of).build().unwrap();
    let runs = serve(&queue, |_, earlier_runs| {
        let bomb = (earlier_runs == 0).then(|| wakers::on_drop(|| unwind()));
        std::future::poll_fn(move |_| (&bomb, std::task::Poll::Ready(Action::done())).1)
    });
    queue.add("k");
    queue.idle().await;
    assert_eq!(runs.of("k"), [1, 3].map(secs));
}

#[tokio::test(start_paused = true)]
async fn a_future_that_the_queue_has_no_use_for_may_call_back_when_it_is_dropped() {
    let ways: [fn(&WorkQueue<&str>); 2] = [|queue| _ = queue.remove("k"), |queue| queue.close()];
    for way in ways {
        let queue = queue();
        let own = queue.clone();
        let adds_on_drop = wakers::on_drop(move || own.add("from drop"));
        queue.add("k");
        let item = take(&queue, "k");
        way(&queue);
        item.finish(Action::wait_for(async move { adds_on_drop }));
        assert!(queue.unfinished().contains(&"from drop"));
    }
}
