//! Keys that wait for a future.

use std::future::{pending, ready};
use std::sync::Arc;

use keylane::{Action, KeyState, Priority, WorkQueue};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::harness::*;
use crate::support::trap::unwind;

/// Parks `"k"` on a future that holds one count of the returned `Arc`, and so does its output.
fn park(queue: &WorkQueue<&'static str>) -> (oneshot::Sender<()>, Arc<()>) {
    let ((end, ended), alive) = (oneshot::channel(), Arc::new(()));
    let held = alive.clone();
    queue.add("k");
    take(queue, "k").finish(Action::wait_for(async move { (ended.await, held) }));
    (end, alive)
}

#[tokio::test(start_paused = true)]
async fn a_parked_key_holds_no_worker_and_returns_at_high_priority() {
    let queue = queue();
    let (end, alive) = park(&queue);
    queue.add("other");
    assert_eq!(finish_all(&queue), ["other"]);

    queue.add("other");
    end.send(()).unwrap();
    sleep(secs(1)).await;
    assert_eq!(queue.status("k").unwrap().priority, Priority::High);
    let item = take(&queue, "k");
    assert_eq!(Arc::strong_count(&alive), 2, "the output lives through the next run");
    item.finish(Action::requeue());
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[tokio::test(start_paused = true)]
async fn an_add_runs_a_parked_key_and_the_future_then_causes_no_run() {
    let queue = queue();
    let (end, alive) = park(&queue);
    queue.add("k");
    let item = take(&queue, "k");
    assert_eq!(Arc::strong_count(&alive), 2, "the future lives through the next run");
    end.send(()).unwrap();
    sleep(secs(1)).await;
    item.finish(Action::done());
    assert_eq!((Arc::strong_count(&alive), queue.len()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn remove_and_shutdown_drop_the_future_at_once_and_end_its_task() {
    let ways: [fn(&WorkQueue<&'static str>); 4] = [
        |queue| assert!(queue.remove("k")),
        WorkQueue::close,
        |queue| drop(queue.drain()),
        |queue| drop(queue.abort()),
    ];
    for way in ways {
        let queue = queue();
        let (_end, alive) = park(&queue);
        sleep(secs(1)).await;
        way(&queue);
        assert_eq!(Arc::strong_count(&alive), 1);
        sleep(secs(1)).await;
        assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn dropping_the_queue_drops_the_future() {
    let (_end, alive) = park(&queue());
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[tokio::test(start_paused = true)]
async fn a_future_that_panics_counts_as_ended() {
    let queue = queue();
    queue.add("k");
    take(&queue, "k").finish(Action::wait_for(async { unwind() as () }));
    assert_eq!(queue.get().await.unwrap().failures(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_delayed_add_is_a_deadline_for_a_wait() {
    let queue = queue();
    let own = queue.clone();
    let runs = serve(&queue, move |key, earlier_runs| {
        if earlier_runs > 0 {
            return ready(Action::done());
        }
        own.add_after(key, secs(30));
        ready(Action::wait_for(pending::<()>()))
    });
    queue.add("k");
    queue.idle().await;
    assert_eq!(runs.of("k"), [0, 30].map(secs));
}

#[test]
fn waiting_outside_a_runtime_panics_and_keeps_the_key() {
    let queue = queue();
    queue.add("k");
    let finish = || take(&queue, "k").finish(Action::wait_for(pending::<()>()));
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(finish)).unwrap_err();
    assert_eq!(queue.status("k").unwrap().state, KeyState::Ready);
}

#[test]
fn a_future_or_an_output_that_owns_its_queue_goes_with_the_runtime() {
    for has_ended in [false, true] {
        let (runtime, alive) =
            (tokio::runtime::Builder::new_current_thread().build().unwrap(), Arc::new(()));
        runtime.block_on(async {
            let queue = queue();
            let owned = (queue.clone(), alive.clone());
            queue.add("k");
            take(&queue, "k").finish(Action::wait_for(async move {
                if has_ended { owned } else { pending().await }
            }));
            tokio::task::yield_now().await;
            assert_eq!(queue.stats().ready, usize::from(has_ended));
        });
        drop(runtime);
        assert_eq!(Arc::strong_count(&alive), 1);
    }
}

mod with_a_lock {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use keylane::{KeyedMap, KeyedMutex, KeyedRwLock, KeyedSemaphore, SingleFlight, step_aside};

    use super::*;

    const KEYS: [&str; 3] = ["a", "b", "c"];

    /// Three keys park on a lock that is held for 10 s, and work for 1 s once they have it. If `is_added`,
    /// the last is added after 5 s. Returns when each began its work.
    async fn turns<L: Send + Sync + 'static, P, T, G>(
        queue: WorkQueue<&'static str>,
        lock: L,
        park_on: fn(Arc<L>) -> P,
        take: fn(Arc<L>) -> T,
        is_added: bool,
    ) -> Vec<(&'static str, u64)>
    where
        P: Future<Output: Send> + Send + 'static,
        T: Future<Output = Option<G>> + Send + 'static,
        G: Send + 'static,
    {
        let (lock, start) = (Arc::new(lock), tokio::time::Instant::now());
        let (held, (worked, mut turns)) =
            (take(lock.clone()).await.unwrap(), tokio::sync::mpsc::unbounded_channel());
        serve(&queue, move |key, earlier_runs| {
            let (lock, worked) = (lock.clone(), worked.clone());
            async move {
                // A key that spins would keep the paused clock from moving.
                if earlier_runs > 2 {
                    return Action::give_up();
                }
                let guard = if earlier_runs == 0 { None } else { take(lock.clone()).await };
                let Some(_guard) = guard else { return Action::wait_for(park_on(lock)) };
                worked.send((key, start.elapsed().as_secs())).unwrap();
                work(secs(1), Action::done()).await
            }
        });
        for key in KEYS {
            queue.add(key);
            sleep(millis(1)).await;
        }
        sleep(secs(5)).await;
        if is_added {
            queue.add("c");
        }
        sleep(secs(5)).await;
        drop(held);
        for _ in 0..60 {
            sleep(secs(1)).await;
            queue.check_invariants();
        }
        std::iter::from_fn(|| turns.try_recv().ok()).collect()
    }

    const IN_ORDER: [(&str, u64); 3] = [("a", 10), ("b", 11), ("c", 12)];

    /// The next run waits plainly, waits aside or only tries, with and without an add.
    macro_rules! takes_over {
        ($test:ident, $lock:expr, $take:ident, $try_take:ident) => {
            #[tokio::test(start_paused = true)]
            async fn $test() {
                for (workers, is_added) in [(8, false), (1, false), (8, true), (1, true)] {
                    let queue = || builder().concurrency(workers).build().unwrap();
                    let all = [
                        turns(
                            queue(),
                            $lock,
                            |it| it.$take(0),
                            |it| async { Some(it.$take(0).await) },
                            is_added,
                        )
                        .await,
                        turns(
                            queue(),
                            $lock,
                            |it| it.$take(0),
                            |it| async { Some(step_aside(it.$take(0)).await) },
                            is_added,
                        )
                        .await,
                        turns(
                            queue(),
                            $lock,
                            |it| it.$take(0),
                            |it| ready(it.$try_take(0)),
                            is_added,
                        )
                        .await,
                    ];
                    assert_eq!(all, [IN_ORDER; 3], "{workers} workers, added: {is_added}");
                }
            }
        };
    }

    takes_over!(the_next_run_gets_the_mutex, KeyedMutex::new(), lock_owned, try_lock_owned);
    takes_over!(the_next_run_gets_the_rwlock, KeyedRwLock::new(), write_owned, try_write_owned);
    takes_over!(the_next_run_gets_the_map, KeyedMap::<_, ()>::new(), lock_owned, try_lock_owned);
    takes_over!(
        the_next_run_gets_the_permit,
        KeyedSemaphore::new(1),
        acquire_owned,
        try_acquire_owned
    );

    #[tokio::test(start_paused = true)]
    async fn the_next_run_gets_several_keys() {
        let (park_on, take) = (
            |it: Arc<KeyedMutex<_>>| it.lock_all_owned([0, 1]),
            |it: Arc<KeyedMutex<_>>| async { Some(it.lock_all_owned([0, 1]).await) },
        );
        assert_eq!(turns(queue(), KeyedMutex::new(), park_on, take, false).await, IN_ORDER);
    }

    /// If the lock went to the next waiter, that key could not run beside this one.
    #[tokio::test(start_paused = true)]
    async fn the_next_run_goes_ahead_of_the_parked_keys_of_its_group() {
        let queue = builder().concurrency(8).group_by(|_| Some(()), 1).build().unwrap();
        let take = |it: Arc<KeyedMutex<_>>| async { Some(it.lock_owned(0).await) };
        let turns = turns(queue, KeyedMutex::new(), |it| it.lock_owned(0), take, false);
        assert_eq!(turns.await, IN_ORDER);
    }

    #[tokio::test(start_paused = true)]
    async fn the_next_run_may_ask_for_more_or_for_less_than_its_key_waited_for() {
        let write = |it: Arc<KeyedRwLock<_>>| async { Some(it.write_owned(0).await) };
        let more = turns(queue(), KeyedRwLock::new(), |it| it.read_owned(0), write, false);
        assert_eq!(more.await, IN_ORDER);

        let (queue, lock) = (queue(), Arc::new(KeyedRwLock::new()));
        queue.add("k");
        take(&queue, "k").finish(Action::wait_for(lock.clone().write_owned(0)));
        let mut item = queue.get().await.unwrap();
        let read = tokio::time::timeout(secs(1), item.step_aside(lock.read(0))).await.unwrap();
        assert!(lock.try_read(0).is_some() && lock.try_write(0).is_none());
        drop(read);
        assert!(lock.is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn the_next_run_gets_the_value_of_a_guard_that_the_last_run_parked_with() {
        let (queue, map, seen) =
            (queue(), Arc::new(KeyedMap::new()), Arc::new(AtomicUsize::new(0)));
        let own = seen.clone();
        serve(&queue, move |key, _| {
            let (map, seen) = (map.clone(), own.clone());
            async move {
                let mut guard = map.lock_owned(key).await;
                let Some(value) = guard.replace(7) else { return Action::wait_for(ready(guard)) };
                seen.store(value, Ordering::Relaxed);
                Action::done()
            }
        });
        queue.add("k");
        sleep(secs(1)).await;
        assert_eq!(seen.load(Ordering::Relaxed), 7);
    }

    #[tokio::test(start_paused = true)]
    async fn a_permit_lives_through_a_run_that_it_is_not_in_the_way_of() {
        let (queue, permits) = (queue(), Arc::new(KeyedSemaphore::new(2)));
        queue.add("k");
        take(&queue, "k").finish(Action::wait_for(permits.clone().acquire_owned(0)));
        let mut item = queue.get().await.unwrap();

        let (other_key, other_lock) = (permits.try_acquire_many(1, 2), KeyedMutex::new());
        let other_guard = other_lock.try_lock(0);
        item.step_aside(async {
            assert!(tokio::time::timeout(secs(1), permits.acquire(1)).await.is_err());
            assert!(tokio::time::timeout(secs(1), other_lock.lock(0)).await.is_err());
            assert!(permits.try_acquire(1).is_none());
            drop(permits.acquire(0).await);
        })
        .await;
        drop((other_key, other_guard));
        assert_eq!(permits.available_permits(&0), 1);
        item.finish(Action::done());
        assert_eq!(permits.available_permits(&0), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_run_shares_the_call_that_its_key_is_parked_on() {
        let (queue, flight) = (queue(), Arc::new(SingleFlight::new()));
        let own = flight.clone();
        queue.add("k");
        let call = async move { own.run(0, async { (sleep(secs(10)).await, "parked").1 }).await };
        take(&queue, "k").finish(Action::wait_for(call));
        sleep(secs(1)).await;
        queue.add("k");
        assert_eq!(take(&queue, "k").step_aside(flight.run(0, ready("again"))).await, "parked");
    }
}

#[cfg(feature = "limit")]
mod with_a_limit {
    use keylane::ProvisioningLimit;

    use super::*;

    /// Three keys park on a slot that is held for 10 s, and work for 1 s once they have it. The last is added
    /// after 5 s, and asks while its future still waits.
    #[tokio::test(start_paused = true)]
    async fn the_next_run_gets_the_permit_that_its_key_waited_for() {
        for (workers, form) in
            [8, 1].into_iter().flat_map(|n| ["wait", "aside", "try"].map(|it| (n, it)))
        {
            let (queue, limit) =
                (builder().concurrency(workers).build().unwrap(), ProvisioningLimit::<()>::new(1));
            let (held, start, own) =
                (limit.try_acquire(), tokio::time::Instant::now(), limit.clone());
            let (worked, mut turns) = tokio::sync::mpsc::unbounded_channel();
            serve(&queue, move |key, earlier_runs| {
                let (limit, worked) = (own.clone(), worked.clone());
                async move {
                    let permit = match (earlier_runs, form) {
                        (0, _) => None,
                        // A key that spins would keep the paused clock from moving.
                        (3.., _) => return Action::give_up(),
                        (_, "wait") => Some(limit.acquire().await),
                        (_, "aside") => Some(keylane::step_aside(limit.acquire()).await),
                        _ => limit.try_acquire(),
                    };
                    let Some(_permit) = permit else {
                        return Action::wait_for(limit.acquire_owned());
                    };
                    worked.send((key, start.elapsed().as_secs(), limit.in_use())).unwrap();
                    work(secs(1), Action::done()).await
                }
            });
            for key in ["a", "b", "c"] {
                queue.add(key);
                sleep(millis(1)).await;
            }
            sleep(secs(5)).await;
            queue.add("c");
            sleep(secs(5)).await;
            drop(held);
            for _ in 0..60 {
                sleep(secs(1)).await;
                queue.check_invariants();
                limit.check_invariants();
            }
            let turns = Vec::from_iter(std::iter::from_fn(|| turns.try_recv().ok()));
            assert_eq!(turns, [("a", 10, 1), ("b", 11, 1), ("c", 12, 1)], "{workers}, {form}");
            assert_eq!((limit.in_use(), limit.waiting()), (0, 0));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_permit_lives_through_a_run_that_waits_for_another_limit() {
        let (queue, [limit, full]) = (queue(), [1, 0].map(ProvisioningLimit::<()>::new));
        queue.add("k");
        take(&queue, "k").finish(Action::wait_for(limit.acquire_owned()));
        let mut item = queue.get().await.unwrap();
        assert!(item.step_aside(tokio::time::timeout(secs(1), full.acquire())).await.is_err());
        assert_eq!(limit.in_use(), 1);
        item.finish(Action::done());
        assert_eq!(limit.in_use(), 0);
    }

    /// The output of a sleep is no guard, so no blocked run can be waiting for its key.
    #[tokio::test(start_paused = true)]
    async fn the_end_of_a_sleep_starts_no_run_above_the_concurrency_beside_a_throttled_one() {
        let queue = builder().concurrency(1).build().unwrap();
        let throttle = Arc::new(keylane::Throttle::new(keylane::Rate::window(1, secs(1))).unwrap());
        throttle.pause((), secs(10));
        let (start, (began, mut starts)) =
            (tokio::time::Instant::now(), tokio::sync::mpsc::unbounded_channel());
        serve(&queue, move |key, earlier_runs| {
            began.send((key, start.elapsed().as_secs())).unwrap();
            let throttle = throttle.clone();
            async move {
                match (key, earlier_runs) {
                    ("parks", 0) => return Action::wait_for(sleep(secs(1))),
                    ("throttled", _) => _ = throttle.acquire(()).await,
                    _ => {}
                }
                Action::done()
            }
        });
        ["parks", "throttled"].into_iter().for_each(|key| queue.add(key));
        sleep(secs(60)).await;
        let starts = Vec::from_iter(std::iter::from_fn(|| starts.try_recv().ok()));
        assert_eq!(starts, [("parks", 0), ("throttled", 0), ("parks", 10)]);
    }

    /// Three hosts want one slot for 600 s each. Returns when each was admitted.
    async fn admissions(b_changes_its_mind: bool) -> Vec<(&'static str, u64)> {
        let (queue, limit) = (queue(), ProvisioningLimit::new(1));
        let (start, mut admitted) = (tokio::time::Instant::now(), Vec::new());
        ["a", "b", "c"].into_iter().for_each(|key| queue.add(key));
        while !queue.is_empty() {
            let item = queue.get().await.unwrap();
            let (key, now) = (*item.key(), start.elapsed().as_secs());
            assert_eq!(item.failures(), 0);
            item.finish(if admitted.iter().any(|&(holder, _)| holder == key) {
                limit.release(&key);
                Action::done()
            } else if key == "b" && now > 0 && b_changes_its_mind {
                Action::done()
            } else if let Err(ticket) = limit.admit(key) {
                Action::wait_for(ticket)
            } else {
                admitted.push((key, now));
                Action::requeue_after(secs(600))
            });
        }
        admitted
    }

    #[test]
    fn a_bare_ticket_is_parked_with_no_task_and_no_runtime() {
        let (queue, limit) = (queue(), ProvisioningLimit::new(0));
        queue.add("k");
        take(&queue, "k").finish(Action::wait_for(limit.admit(String::from("k")).unwrap_err()));
        assert!(queue.explain("k").unwrap().holdup.is_some());
        limit.set_limit(1);
        let _item = take(&queue, "k");
        assert!(limit.admit(String::from("k")).is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn parked_tickets_are_served_in_order_without_failures() {
        assert_eq!(admissions(false).await, [("a", 0), ("b", 600), ("c", 1200)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_slot_that_its_key_no_longer_asks_for_passes_on() {
        assert_eq!(admissions(true).await, [("a", 0), ("c", 600)]);
    }
}
