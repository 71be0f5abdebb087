//! A limit knows its holders' runs, and a queue knows which runs wait for a holder.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use keylane::{Action, Jitter, ProvisioningLimit, Rate, Throttle, WorkQueue, step_aside};
use tokio::time::{Instant, sleep, timeout};

use crate::slot_fleet::shared;
use crate::support::secs;

#[tokio::test(start_paused = true)]
async fn a_sync_frees_no_slot_while_its_run_waits_for_a_paused_throttle() {
    let (queue, limit) = (WorkQueue::new(), shared(ProvisioningLimit::new(10)));
    let throttle = shared(Throttle::new(Rate::bucket(100, secs(1), 100)).unwrap());
    throttle.pause((), secs(300));
    let backend = shared(Mutex::new(BTreeSet::new()));
    let work = queue.run(|key: u32| async move {
        if let Err(ticket) = limit.admit(key) {
            return Action::wait_for(ticket);
        }
        step_aside(throttle.acquire(())).await;
        backend.lock().unwrap().insert(key);
        Action::done()
    });
    let syncs = async {
        for _ in 0..10 {
            sleep(secs(60)).await;
            limit.begin_sync().finish(backend.lock().unwrap().clone(), secs(30));
        }
    };
    (&queue).extend(0..100);
    _ = timeout(secs(601), async { tokio::join!(work, syncs) }).await;
    assert_eq!(*backend.lock().unwrap(), BTreeSet::from_iter(0..10));
}

#[tokio::test(start_paused = true)]
async fn the_grace_counts_from_the_end_of_the_run_and_looking_does_not_prolong_it() {
    let queue = WorkQueue::builder().jitter(Jitter::none()).build().unwrap();
    let limit = shared(ProvisioningLimit::new(1));
    let work = queue.run(|key: u32| async move {
        if !limit.holds(&key) && limit.try_admit(key) {
            sleep(secs(100)).await;
        }
        Action::requeue_after(secs(7))
    });
    let syncs = async {
        for (after, is_held) in [(99, true), (30, true), (2, false)] {
            sleep(secs(after)).await;
            limit.begin_sync().finish([], secs(30));
            assert_eq!(limit.in_use() == 1, is_held);
        }
    };
    queue.add(0);
    tokio::select! {
        () = work => unreachable!("the queue is open"),
        () = syncs => {}
    }
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_polls_goes_ahead_of_a_backlog() {
    for is_adopted in [false, true] {
        let queue = WorkQueue::builder().concurrency(8).jitter(Jitter::none()).build().unwrap();
        let (limit, began) = (shared(ProvisioningLimit::new(1)), Instant::now());
        if is_adopted {
            limit.adopt(0);
        }
        let held_for = shared(Mutex::new(None));
        let work = queue.run(|key: u32| async move {
            if key != 0 {
                sleep(secs(1)).await;
            } else if began.elapsed() < secs(10) {
                assert!(if is_adopted { limit.holds(&key) } else { limit.try_admit(key) });
                return Action::requeue_after(secs(10));
            } else {
                limit.release(&key);
                *held_for.lock().unwrap() = Some(began.elapsed());
            }
            Action::done()
        });
        (&queue).extend(0..=8000);
        _ = timeout(secs(20), work).await;
        assert!(held_for.lock().unwrap().is_some_and(|time| time <= secs(11)), "{held_for:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn keys_that_await_their_slots_plainly_do_not_keep_the_holder_from_its_next_run() {
    for by_permit in [false, true] {
        let queue = WorkQueue::builder().concurrency(8).build().unwrap();
        let (limit, done) = (shared(ProvisioningLimit::new(1)), shared(AtomicU64::new(0)));
        let work = queue.run(|key: u32| async move {
            if by_permit && key != 0 {
                drop(limit.acquire().await);
            } else if !limit.release(&key) {
                limit.wait_for_slot(key).await;
                return Action::requeue_after(secs(10));
            }
            done.fetch_add(1, Relaxed);
            Action::done()
        });
        (&queue).extend(0..20);
        _ = timeout(secs(3600), work).await;
        assert_eq!(done.load(Relaxed), 20);
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_ends_though_runs_wait_for_what_only_a_named_holder_can_free() {
    for by_permit in [false, true] {
        let (queue, limit) = (WorkQueue::new(), shared(ProvisioningLimit::new(1)));
        // A permit has the slot when the runs begin to wait, and only then does a name get it.
        let (permit, _first) = (limit.try_acquire(), limit.admit(99));
        let work = queue.run(|key: u32| async move {
            if by_permit {
                drop(step_aside(limit.acquire()).await);
            } else {
                step_aside(limit.wait_for_slot(key)).await;
            }
            Action::done()
        });
        (&queue).extend(0..3);
        let drain = async {
            sleep(secs(1)).await;
            let free = async {
                sleep(secs(1)).await;
                drop(permit);
            };
            tokio::join!(queue.drain(), free);
        };
        timeout(secs(60), async { tokio::join!(work, drain) }).await.expect("the drain hangs");
        assert_eq!(limit.waiting(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_waits_for_runs_that_only_other_permits_keep_out() {
    let (queue, limit, done) =
        (WorkQueue::new(), shared(ProvisioningLimit::<()>::new(1)), shared(AtomicU64::new(0)));
    let work = queue.run(|_: u32| async move {
        let _permit = step_aside(limit.acquire()).await;
        sleep(secs(10)).await;
        done.fetch_add(1, Relaxed);
        Action::done()
    });
    (&queue).extend(0..5);
    let drain = async {
        sleep(secs(1)).await;
        queue.drain().await;
    };
    tokio::join!(work, drain);
    assert_eq!(done.load(Relaxed), 5);
}
