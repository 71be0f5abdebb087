//! Runs that lend their worker while they wait.

use std::future::{pending, ready};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use keylane::{Action, KeyState, KeyedMutex, WorkQueue, step_aside};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tokio_test::task::spawn;
use tokio_test::{assert_pending, assert_ready};

use super::serve;
use crate::harness::*;
use crate::support::trap::unwind;

/// Waits aside for the first of its key's two times, and then works for the second.
async fn wait_then_work((aside, working): (u64, u64)) -> Action {
    step_aside(sleep(secs(aside))).await;
    work(secs(working), Action::done()).await
}

#[tokio::test(start_paused = true)]
async fn a_run_that_stands_aside_holds_no_worker_and_still_counts_as_running() {
    let queue = queue();
    let runs = serve(&queue, |key, _| wait_then_work(key));
    (&queue).extend([(10, 0), (20, 0)]);
    sleep(secs(1)).await;
    queue.add((10, 0));
    sleep(secs(1)).await;
    assert_eq!((queue.stats().running, queue.stats().aside), (2, 2));
    assert_eq!(queue.status(&(10, 0)).unwrap().state, KeyState::Running);
    queue.idle().await;
    assert_eq!(runs.all(), [((10, 0), secs(0)), ((20, 0), secs(0)), ((10, 0), secs(10))]);
}

#[tokio::test(start_paused = true)]
async fn a_future_that_is_ready_gives_nothing_up() {
    let queue = queue();
    let runs = serve(&queue, |_, _| async {
        work(secs(5), step_aside(ready(Action::done())).await).await
    });
    (&queue).extend(["a", "b"]);
    queue.idle().await;
    assert_eq!(runs.of("b"), [secs(5)]);
}

#[tokio::test(start_paused = true)]
async fn a_run_that_stands_aside_keeps_its_room_in_its_group() {
    let queue = builder().group_by(|_| Some(()), 1).build().unwrap();
    let runs = serve(&queue, |key, _| wait_then_work(key));
    (&queue).extend([(10, 0), (1, 0)]);
    queue.idle().await;
    assert_eq!(runs.of((1, 0)), [secs(10)]);
}

#[tokio::test(start_paused = true)]
async fn a_run_that_releases_a_lock_leaves_its_worker_to_the_next_holder() {
    let (mut queue, start) = (builder().concurrency(2).build().unwrap(), Instant::now());
    queue.extend(0..1000);
    let (lock, last_holder) = (Arc::new(KeyedMutex::new()), queue.add_and_wait(199));
    serve(&queue, move |key, _| {
        let lock = lock.clone();
        async move {
            let _guard = if key < 200 { Some(step_aside(lock.lock(())).await) } else { None };
            work(secs(if key < 200 { 1 } else { 60 }), Action::done()).await
        }
    });
    last_holder.await.unwrap();
    assert_eq!(start.elapsed(), secs(200));
}

#[tokio::test(start_paused = true)]
async fn a_run_claims_a_worker_when_it_is_woken_and_not_when_it_is_polled() {
    let (queue, (end, ended)) = (queue(), oneshot::channel::<()>());
    let mut ended = Some(ended);
    queue.add("aside");
    serve(&queue, move |_, _| {
        let ended = ended.take();
        async { step_aside(ended.unwrap()).await.map(|()| Action::done()) }
    });
    sleep(secs(1)).await;
    queue.add("new");
    end.send(()).unwrap();
    assert!(queue.try_get().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_run_that_is_woken_before_its_poll_has_ended_keeps_its_worker() {
    async fn be_woken_early() {
        let (end, ended) = oneshot::channel();
        let _ = futures::join!(step_aside(ended), async { end.send(()) });
    }
    for earlier_waits in [0, 20] {
        let (queue, start) = (queue(), Instant::now());
        let adder = queue.clone();
        serve(&queue, move |key, _| {
            let adder = adder.clone();
            async move {
                if key == 0 {
                    for _ in 0..earlier_waits {
                        be_woken_early().await;
                        step_aside(sleep(secs(1))).await;
                    }
                    adder.add(1);
                    be_woken_early().await;
                }
                work(secs(60 * key), Action::done()).await
            }
        });
        queue.add_and_wait(0).await.unwrap();
        assert_eq!(start.elapsed(), secs(earlier_waits));
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_keeps_waking_itself_lends_its_worker() {
    for steps_aside_anew in [false, true] {
        let queue = queue();
        let first = queue.add_and_wait(0);
        queue.add(1);
        let seen = queue.clone();
        serve(&queue, move |key, _| {
            let seen = seen.clone();
            let other_has_run = move || key == 1 || seen.status(&1).is_none();
            async move {
                let mut polls = 0;
                while !other_has_run() && polls < 1000 {
                    let last = if steps_aside_anew { polls + 2 } else { 1000 };
                    let spin = std::future::poll_fn(|cx| {
                        polls += 1;
                        if other_has_run() || polls == last {
                            return Poll::Ready(());
                        }
                        cx.waker().wake_by_ref();
                        Poll::Pending
                    });
                    step_aside(spin).await;
                }
                other_has_run().then_some(()).ok_or("it kept its worker")
            }
        });
        assert_eq!(first.await.unwrap().reason, None);
    }
}

#[tokio::test(start_paused = true)]
async fn the_future_keeps_one_waker_from_poll_to_poll() {
    async fn has_one_waker() -> bool {
        let first = std::future::poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        sleep(secs(1)).await;
        std::future::poll_fn(|cx| Poll::Ready(cx.waker().will_wake(&first))).await
    }
    let queue = queue();
    queue.add("item");
    let mut item = take(&queue, "item");
    assert!(item.step_aside(has_one_waker()).await);
    item.finish(Action::done());

    serve(&queue, |_, _| async { step_aside(has_one_waker()).await.then_some(()).ok_or("new") });
    assert_eq!(queue.add_and_wait("handler").await.unwrap().reason, None);
}

#[tokio::test(start_paused = true)]
async fn a_waker_that_outlives_its_future_keeps_no_worker() {
    let (queue, kept) = (queue(), Arc::new(std::sync::Mutex::new(None)));
    let keep = kept.clone();
    let runs = serve(&queue, move |_, _| {
        let keep = keep.clone();
        async move {
            // Its waker does not lead to this task.
            let mut gone = spawn(step_aside(std::future::poll_fn(|cx| {
                keep.lock().unwrap().get_or_insert_with(|| cx.waker().clone());
                Poll::<()>::Pending
            })));
            assert_pending!(gone.poll());
            drop(gone);
            step_aside(pending::<Action>()).await
        }
    });
    queue.add("first");
    sleep(secs(1)).await;
    kept.lock().unwrap().take().unwrap().wake();
    queue.add("second");
    sleep(secs(1)).await;
    assert_eq!(runs.of("second"), [secs(1)]);
}

#[tokio::test(start_paused = true)]
async fn woken_runs_get_the_next_workers_in_order_and_ahead_of_new_keys() {
    let (queue, start) = (queue(), Instant::now());
    let resumed = Arc::new(std::sync::Mutex::new(Vec::new()));
    let log = resumed.clone();
    let runs = serve(&queue, move |key: u64, _| {
        let log = log.clone();
        async move {
            if key < 10 {
                step_aside(sleep(secs(key))).await;
                log.lock().unwrap().push((key, start.elapsed()));
            }
            work(secs(10), Action::done()).await
        }
    });
    (&queue).extend([2, 1, 10, 11]);
    queue.idle().await;
    assert_eq!(*resumed.lock().unwrap(), [(1, secs(10)), (2, secs(20))]);
    assert_eq!(runs.of(11), [secs(30)]);
}

#[tokio::test(start_paused = true)]
async fn time_aside_does_not_count_towards_the_timeout_and_time_at_work_adds_up() {
    let queue = builder().timeout(secs(10)).build().unwrap();
    serve(&queue, |rounds, _| async move {
        for _ in 0..rounds {
            sleep(secs(4)).await;
            step_aside(sleep(secs(100))).await;
        }
        Action::done()
    });
    queue.add(2);
    assert!(timeout(secs(209), queue.idle()).await.is_ok());
    queue.add(3);
    sleep(millis(209_900)).await;
    assert_eq!(queue.status(&3).unwrap().failures, 0);
    sleep(millis(200)).await;
    assert_eq!(queue.status(&3).unwrap().failures, 1);
}

#[tokio::test(start_paused = true)]
async fn abort_and_dropping_run_cancel_a_run_that_waits_for_a_worker() {
    for aborts in [true, false] {
        let queue = queue();
        (&queue).extend([(1, 0), (0, 100), (2, 0)]);
        tokio::select! {
            () = queue.run(wait_then_work) => unreachable!("the queue is open"),
            () = sleep(secs(5)) => if aborts { drop(queue.abort()) },
        }
        sleep(millis(10)).await;
        assert_eq!(
            (queue.stats().running, queue.stats().aside, queue.unfinished().len()),
            (0, 0, 3)
        );
        queue.check_invariants();
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_waits_for_a_run_that_stands_aside_and_a_pause_lets_it_return() {
    let (queue, start) = (queue(), Instant::now());
    serve(&queue, |key, _| wait_then_work(key));
    queue.add((10, 1));
    sleep(secs(1)).await;
    queue.pause();
    queue.drain().await;
    assert_eq!((start.elapsed(), queue.len()), (secs(11), 0));
}

#[tokio::test(start_paused = true)]
async fn outside_a_handler_it_only_awaits_and_nothing_steps_aside_by_itself() {
    let queue = queue();
    let runs = serve(&queue, |_, _| async { tokio::spawn(wait_then_work((5, 0))).await.unwrap() });
    (&queue).extend(["a", "b"]);
    step_aside(queue.idle()).await;
    assert_eq!(runs.of("b"), [secs(5)]);
}

#[tokio::test(start_paused = true)]
async fn a_panic_while_aside_costs_no_worker_and_no_key() {
    let queue = queue();
    let runs = serve(&queue, |_, earlier_runs| {
        step_aside(async move {
            sleep(secs(1)).await;
            if earlier_runs == 0 { unwind() } else { Action::done() }
        })
    });
    queue.add("k");
    queue.idle().await;
    assert_eq!((runs.of("k"), queue.stats().aside), (vec![secs(0), secs(2)], 0));
}

#[test]
fn the_future_of_an_item_is_polled_only_while_the_item_has_a_worker() {
    let (queue, (end, ended)) = (queue(), oneshot::channel());
    (&queue).extend(["a", "b", "c"]);
    let mut item = take(&queue, "a");
    let mut aside = spawn(item.step_aside(ended));
    assert_pending!(aside.poll());
    let other = take(&queue, "b");
    end.send(7).unwrap();
    assert_pending!(aside.poll());
    other.finish(Action::done());
    assert!(aside.is_woken() && queue.try_get().is_none());
    assert_eq!(assert_ready!(aside.poll()), Ok(7));
}

#[test]
fn an_item_whose_wait_is_dropped_counts_again_and_one_whose_wait_is_leaked_can_finish() {
    let queue = queue();
    (&queue).extend(["a", "b", "c"]);
    let mut item = take(&queue, "a");
    assert_pending!(spawn(item.step_aside(pending::<()>())).poll());
    assert!(queue.try_get().is_none());

    let mut leaked = spawn(item.step_aside(pending::<()>()));
    assert_pending!(leaked.poll());
    let other = take(&queue, "b");
    assert_pending!(leaked.poll());
    std::mem::forget(leaked);
    item.finish(Action::done());
    other.finish(Action::done());
    assert_eq!(finish_all(&queue), ["c"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn the_concurrency_holds_on_threads_while_thousands_wait_for_locks() {
    let queue = WorkQueue::builder().concurrency(3).build().unwrap();
    let shared = Arc::new((KeyedMutex::new(), AtomicUsize::new(0), AtomicUsize::new(0)));
    (&queue).extend(0..5000);
    let handler = |key: u32| {
        let shared = shared.clone();
        async move {
            let (locks, inside, peak) = &*shared;
            let _lock = step_aside(locks.lock(key % 7)).await;
            peak.fetch_max(inside.fetch_add(1, Relaxed) + 1, Relaxed);
            tokio::task::yield_now().await;
            inside.fetch_sub(1, Relaxed);
            Action::done()
        }
    };
    tokio::join!(queue.drain(), queue.run(handler));
    assert!(queue.is_empty() && shared.2.load(Relaxed) <= 3);
}

#[tokio::test(start_paused = true)]
async fn a_future_that_only_yields_for_tokios_budget_gives_nothing_up() {
    async fn free_permits() {
        let permits = tokio::sync::Semaphore::new(1);
        for _ in 0..200 {
            drop(permits.acquire().await);
        }
    }

    let mut queue = queue();
    queue.extend(0..20);
    let mut item = take(&queue, 0);
    let asides = async {
        for _ in 0..3 {
            assert_eq!(queue.stats().aside, 0);
            tokio::task::yield_now().await;
        }
    };
    tokio::join!(biased; item.step_aside(free_permits()), asides);
    item.finish(Action::done());

    let inside = queue.clone();
    serve(&queue, move |_, _| {
        let queue = inside.clone();
        async move {
            step_aside(free_permits()).await;
            if queue.stats().running == 1 { Action::done() } else { Action::give_up() }
        }
    });
    queue.idle().await;
    assert_eq!(queue.snapshot().give_ups, 0);
}

/// A run that lent its worker would need one back from those that wait for its mutex.
#[tokio::test(start_paused = true)]
async fn a_run_may_hold_another_crates_mutex_while_it_backs_off() {
    let mut queue = builder().adaptive(keylane::Adaptive::between(1, 4)).build().unwrap();
    let mutex = Arc::new(tokio::sync::Mutex::new(()));
    queue.extend(0..50);
    serve(&queue, move |key, _| {
        let mutex = mutex.clone();
        async move {
            let _guard = mutex.lock().await;
            if key == 0 {
                keylane::Adaptive::back_off(sleep(secs(1))).await;
            }
            Action::done()
        }
    });
    sleep(secs(3600)).await;
    assert!(queue.is_empty(), "{:?}", queue.stats());
}
