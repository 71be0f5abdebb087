//! Nobody waits for ever or for a whole backlog, and the means to that end break no other promise.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use keylane::{
    Action, AddOptions, Demand, KeyedMutex, Priority, ProvisioningLimit, Rate, SingleFlight,
    Throttle, WorkQueue, step_aside,
};
use tokio::time::{sleep, timeout};

use crate::support::{millis, secs};

const HOUR: Duration = secs(3600);

/// A key's first letter is its tenant.
type Key = &'static str;

struct Shared {
    locks: KeyedMutex<u8>,
    limit: ProvisioningLimit<Key>,
    has_finished: AtomicBool,
}

/// Serves the queue with `handler`, and lets the key `busy` make one call after another for ever.
fn start(
    queue: &WorkQueue<Key>,
    handler: for<'a> fn(Key, &'a Shared) -> BoxFuture<'a, ()>,
) -> Arc<Shared> {
    let (locks, limit) = (KeyedMutex::new(), ProvisioningLimit::new(1));
    let shared = Arc::new(Shared { locks, limit, has_finished: false.into() });
    let for_handler = shared.clone();
    tokio::spawn(queue.run_owned(move |key| {
        let shared = for_handler.clone();
        async move {
            if key == "busy" {
                sleep(secs(1)).await;
                return Action::requeue();
            }
            handler(key, &shared).await;
            Action::done()
        }
    }));
    shared
}

fn fair_queue(concurrency: usize) -> WorkQueue<Key> {
    let builder = WorkQueue::builder().concurrency(concurrency);
    builder.fair_by(|key: &Key| key.chars().next()).build().unwrap()
}

async fn assert_it_leaves(queue: &WorkQueue<Key>, key: Key) {
    sleep(HOUR).await;
    assert_eq!(queue.explain(key).map(|explanation| explanation.to_string()), None);
}

#[tokio::test(start_paused = true)]
async fn a_slots_holder_runs_although_its_tenant_is_charged_for_the_waiter() {
    let queue = fair_queue(1);
    let shared = start(&queue, |key, Shared { limit, .. }| {
        async move {
            limit.wait_for_slot(key).await;
            limit.release(&key);
        }
        .boxed()
    });
    assert!(shared.limit.try_admit("a-holder"));
    queue.add("a-waiter");
    queue.add("busy");
    queue.add_after("a-holder", secs(10));
    assert_it_leaves(&queue, "a-waiter").await;
}

#[tokio::test(start_paused = true)]
async fn a_locks_holder_resumes_although_its_tenant_is_charged_for_the_waiter() {
    let queue = fair_queue(2);
    start(&queue, |key, Shared { locks, .. }| {
        async move {
            let _guard = locks.lock(0).await;
            if key == "a-holder" {
                step_aside(sleep(secs(10))).await;
            }
        }
        .boxed()
    });
    queue.add("a-holder");
    queue.add("a-waiter");
    queue.add("busy");
    assert_it_leaves(&queue, "a-waiter").await;
}

#[tokio::test(start_paused = true)]
async fn a_hung_run_does_not_keep_its_tenants_lock_from_other_tenants() {
    let queue = fair_queue(2);
    start(&queue, |key, Shared { locks, .. }| {
        async move {
            if key == "a-hung" {
                return pending().await;
            }
            let _guard = step_aside(locks.lock(0)).await;
            step_aside(sleep(secs(10))).await;
        }
        .boxed()
    });
    for key in ["a-hung", "a-holder", "busy"] {
        queue.add(key);
    }
    queue.add_after("c-waiter", secs(5));
    assert_it_leaves(&queue, "c-waiter").await;
}

#[tokio::test(start_paused = true)]
async fn a_heartbeat_beside_a_wait_does_not_keep_the_holder_from_a_worker() {
    let queue = WorkQueue::builder().concurrency(1).build().unwrap();
    let shared = start(&queue, |key, Shared { limit, .. }| {
        async move {
            let mut slot = std::pin::pin!(step_aside(limit.wait_for_slot(key)));
            while timeout(secs(10), &mut slot).await.is_err() {}
            limit.release(&key);
        }
        .boxed()
    });
    assert!(shared.limit.try_admit("holder"));
    queue.add("first");
    queue.add("second");
    queue.add_after("holder", secs(1));
    assert_it_leaves(&queue, "first").await;
}

#[tokio::test(start_paused = true)]
async fn a_heartbeat_beside_a_wait_for_a_slot_does_not_hang_a_shutdown() {
    let queue = WorkQueue::new();
    let shared = start(&queue, |key, Shared { limit, .. }| {
        async move {
            let mut slot = std::pin::pin!(step_aside(limit.wait_for_slot(key)));
            while timeout(secs(10), &mut slot).await.is_err() {}
        }
        .boxed()
    });
    assert!(shared.limit.try_admit("holder"));
    queue.add("waiter");
    sleep(secs(1)).await;
    timeout(HOUR, queue.drain()).await.expect("the drain ends");
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_a_permit_behind_a_named_slot_does_not_hang_a_shutdown() {
    let queue = WorkQueue::new();
    let shared =
        start(&queue, |_, it| async { drop(step_aside(it.limit.acquire()).await) }.boxed());
    assert!(shared.limit.try_admit("holder"));
    queue.add("waiter");
    sleep(secs(1)).await;
    timeout(HOUR, queue.drain()).await.expect("the drain ends");
}

/// On several threads any call may be answered that soon.
#[tokio::test(start_paused = true)]
async fn close_spares_a_run_whose_call_was_answered_at_once_beside_a_wait() {
    let queue = WorkQueue::new();
    let shared = start(&queue, |_, Shared { locks, has_finished, .. }| {
        async {
            step_aside(sleep(secs(1) / 2)).await;
            let (_guard, ()) = tokio::join!(step_aside(locks.lock(0)), tokio::task::yield_now());
            has_finished.store(true, Ordering::Relaxed);
        }
        .boxed()
    });
    let guard = shared.locks.lock(0).await;
    queue.add("key");
    sleep(secs(1)).await;
    queue.close();
    sleep(secs(1)).await;
    drop(guard);
    queue.idle().await;
    assert!(shared.has_finished.load(Ordering::Relaxed));
}

#[tokio::test(start_paused = true)]
async fn a_quiet_tenant_passes_a_backlog_that_has_given_up_and_asked_again() {
    const QUIET: u32 = 0;
    let queue = WorkQueue::builder().fair_by(|&key| key == QUIET).build().unwrap();
    let throttle = Throttle::new(Rate::window(1, secs(1))).unwrap();
    tokio::spawn(queue.run_owned(move |_| {
        let throttle = throttle.clone();
        async move {
            if step_aside(timeout(secs(5), throttle.acquire(()))).await.is_err() {
                step_aside(throttle.acquire(())).await;
            }
            Action::done()
        }
    }));
    (1..=200).for_each(|key| queue.add(key));
    sleep(secs(20)).await;
    // One round is a turn for each of the two tenants.
    timeout(secs(3), queue.add_and_wait(QUIET)).await.expect("it waits one round").unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_shared_call_is_no_wait_for_which_a_run_may_pass_the_concurrency() {
    let queue = WorkQueue::builder().concurrency(1).build().unwrap();
    let shared = start(&queue, |key, Shared { has_finished, .. }| {
        async move {
            if key == "caller" {
                step_aside(SingleFlight::new().run((), sleep(secs(10)))).await;
            } else {
                step_aside(sleep(secs(1))).await;
                has_finished.store(true, Ordering::Relaxed);
            }
        }
        .boxed()
    });
    queue.add("sleeper");
    queue.add("caller");
    sleep(secs(5)).await;
    assert!(!shared.has_finished.load(Ordering::Relaxed), "two runs were at work");
    assert_it_leaves(&queue, "sleeper").await;
}

/// A `FuturesUnordered` is often polled without polling the wait that has asked to keep the worker.
#[tokio::test(start_paused = true)]
async fn a_busy_queue_gets_its_turn_at_a_throttle_also_within_a_fan_out() {
    let throttle = Throttle::new(Rate::window(1, secs(10))).unwrap();
    throttle.acquire(()).await;
    let queue = WorkQueue::builder().concurrency(1).build().unwrap();
    let for_handler = throttle.clone();
    tokio::spawn(queue.run_owned(move |key| {
        let throttle = for_handler.clone();
        async move {
            if key == "busy" {
                sleep(secs(1) + millis(1)).await;
                return Action::requeue();
            }
            step_aside(FuturesUnordered::from_iter([throttle.acquire(())]).count()).await;
            Action::done()
        }
    }));
    queue.add("waiter");
    queue.add("busy");
    sleep(secs(1)).await;
    tokio::spawn(async move {
        loop {
            throttle.acquire(()).await;
        }
    });
    assert_it_leaves(&queue, "waiter").await;
}

/// The `High` key often has no worker, and the newer `Low` key then takes the budget out of order.
#[tokio::test(start_paused = true)]
async fn a_low_key_that_stands_aside_is_not_starved_by_a_newer_one_that_keeps_its_worker() {
    let throttle = Throttle::new(Rate::window(1, secs(1))).unwrap();
    throttle.acquire(()).await;
    let queue = WorkQueue::builder().concurrency(2).build().unwrap();
    tokio::spawn(queue.run_owned(move |key| {
        let throttle = throttle.clone();
        async move {
            match key {
                "hung" => pending().await,
                "newer" => throttle.acquire(()).await,
                _ => step_aside(throttle.acquire(())).await,
            }
            match key {
                "high" => Action::requeue().priority(Priority::High),
                "newer" => Action::requeue().priority(Priority::Low),
                _ => Action::done(),
            }
        }
    }));
    queue.add("hung");
    queue.add_with("high", AddOptions::new().priority(Priority::High));
    for key in ["older", "newer"] {
        queue.add_with(key, AddOptions::new().priority(Priority::Low));
    }
    assert_it_leaves(&queue, "older").await;
}

#[tokio::test(start_paused = true)]
async fn a_run_that_polls_does_not_shut_out_its_tenants_keys_while_another_tenant_has_turns() {
    let queue = fair_queue(1);
    start(&queue, |key, _| {
        async move {
            if key == "a-poller" {
                loop {
                    step_aside(sleep(millis(500))).await;
                    sleep(secs(3)).await;
                }
            }
        }
        .boxed()
    });
    queue.add("a-poller");
    queue.add("busy");
    queue.add_after("a-new", secs(10));
    assert_it_leaves(&queue, "a-new").await;
}

#[tokio::test(start_paused = true)]
async fn a_key_keeps_no_zones_turn_from_the_run_that_fills_its_group() {
    let zone = |key: Key| Demand::new().scope("zone", &key[..1], 1).priority(Priority::Normal);
    // The run begins to wait before the slot comes free, or after the parked keys have lost it.
    for (is_aside, works_first) in [(true, 0), (false, 0), (true, 10), (false, 10)] {
        let mut queue = WorkQueue::builder().group_by(|_: &Key| Some(()), 1).build().unwrap();
        let limit = ProvisioningLimit::new(1);
        limit.set_active_scopes("zone", 1);
        assert!(limit.try_admit_with("a0", zone("a0")));
        let slots = limit.clone();
        tokio::spawn(queue.run_owned(move |key: Key| {
            let slots = slots.clone();
            async move {
                if key == "b1" {
                    sleep(secs(works_first)).await;
                    let slot = slots.wait_for_slot_with(key, zone(key));
                    if is_aside { step_aside(slot).await } else { slot.await }
                } else if let Err(ticket) = slots.admit_with(key, zone(key)) {
                    return Action::wait_for(ticket);
                }
                slots.release(&key);
                Action::done()
            }
        }));
        queue.extend(["a1", "a2", "b1"]);
        sleep(secs(1)).await;
        limit.release(&"a0");
        sleep(secs(1)).await;
        queue.check_invariants();
        let ended = timeout(HOUR, queue.idle()).await;
        assert!(ended.is_ok(), "{is_aside}, {works_first}: {:?}", queue.explain(&"b1"));
        queue.check_invariants();
        limit.check_invariants();
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_whose_heartbeats_keep_waking_them_do_not_shut_out_a_slots_holder() {
    let queue = WorkQueue::builder().concurrency(1).build().unwrap();
    let shared = start(&queue, |key, Shared { limit, .. }| {
        async move {
            let mut slot = std::pin::pin!(step_aside(limit.wait_for_slot(key)));
            while timeout(secs(7), &mut slot).await.is_err() {}
            limit.release(&key);
        }
        .boxed()
    });
    assert!(shared.limit.try_admit("holder"));
    ["a", "b", "c", "d"].into_iter().for_each(|key| queue.add(key));
    sleep(secs(600)).await;
    queue.add("holder");
    assert_it_leaves(&queue, "holder").await;
    assert!(queue.is_empty());
}

#[tokio::test(start_paused = true)]
async fn one_run_after_another_goes_on_above_a_concurrency_that_was_lowered() {
    for first in ["ends", "steps aside"] {
        let queue = fair_queue(2);
        start(&queue, |key, Shared { locks, .. }| {
            async move {
                match key {
                    "holder" => {
                        let _held = locks.lock(0).await;
                        step_aside(sleep(secs(20))).await;
                    }
                    "waiter 1" | "waiter 2" => drop(locks.lock(0).await),
                    _ => step_aside(sleep(secs(10))).await,
                }
                if key == "steps aside" {
                    step_aside(pending()).await
                }
            }
            .boxed()
        });
        for key in ["holder", first, "waiter 1", "waiter 2"] {
            queue.add(key);
            sleep(secs(1)).await;
        }
        queue.set_concurrency(1).unwrap();
        assert_it_leaves(&queue, "waiter 2").await;
    }
}
