//! A run lends its worker only while it waits for nothing else, and `close` cuts no work in half.

use std::future::{pending, ready};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures::future::{BoxFuture, join_all};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use keylane::{
    Action, AddOptions, Cause, KeyedMutex, Outcome, Priority, SingleFlight, WorkQueue,
    interruption, name_wait, step_aside,
};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, timeout};

use super::serve;
use crate::harness::*;

type Shape = fn(WorkQueue<()>) -> BoxFuture<'static, ()>;

fn wait() -> impl Future<Output = ()> {
    step_aside(sleep(secs(100)))
}

fn call() -> impl Future<Output = ()> {
    sleep(secs(100))
}

/// Whether the run has lent its worker after 10 s, and whether a timeout of 30 s then ends it.
async fn lends_and_times_out(shape: Shape) -> (bool, bool) {
    let queue = builder().timeout(secs(30)).build().unwrap();
    let own = queue.clone();
    serve(&queue, move |(), _| shape(own.clone()).map(|()| Action::done()));
    let first_run = queue.add_and_wait(());
    sleep(secs(10)).await;
    let lends = queue.stats().aside == 1;
    let times_out = first_run.await.unwrap().outcome == Outcome::Timeout;
    queue.abort().await;
    (lends, times_out)
}

macro_rules! shapes {
    ($(|$queue:pat_param| $body:expr),+ $(,)?) => {
        [$((stringify!($body), (|$queue| async move { $body; }.boxed()) as Shape)),+]
    };
}

#[tokio::test(start_paused = true)]
async fn a_run_that_waits_for_nothing_else_lends_its_worker() {
    for (text, shape) in shapes![
        |_| wait().await,
        |_| tokio::join!(wait(), wait()),
        |_| join_all([wait(), wait()]).await,
        |_| tokio::join!(wait(), sleep(secs(5))),
        |_| step_aside(timeout(secs(50), pending::<()>())).await.unwrap_err(),
        |_| step_aside(FuturesUnordered::from_iter([wait(), wait()]).count()).await,
        |_| step_aside(wait()).await,
        |_| step_aside(name_wait("a name", call())).await,
        |queue| tokio::select! { () = wait() => {}, () = queue.closed() => {} },
        |_| tokio::select! { () = wait() => {}, () = interruption(sleep(secs(999))) => {} },
        |_| {
            // The channel keeps the waker of the branch that loses.
            let (_sender, mut receiver) = mpsc::channel::<()>(1);
            step_aside(sleep(secs(1))).await;
            tokio::select! { biased; _ = receiver.recv() => {}, () = ready(()) => {} }
            wait().await
        },
        |_| step_aside(SingleFlight::new().run((), wait())).await,
    ] {
        assert_eq!(lends_and_times_out(shape).await, (true, false), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn beside_a_call_a_run_keeps_its_worker_and_its_timeout_runs() {
    for (text, shape) in shapes![
        |_| tokio::join!(wait(), call()),
        |_| tokio::join!(call(), wait()),
        |_| tokio::join!(wait(), tokio::spawn(call())).1.unwrap(),
        |_| {
            let never = Notify::new();
            tokio::join!(wait(), never.notified())
        },
        |_| timeout(secs(50), wait()).await.unwrap_err(),
        |_| FuturesUnordered::from_iter([wait().boxed(), call().boxed()]).count().await,
        |_| {
            let mut lost = pin!(wait());
            tokio::select! { biased; () = &mut lost => {}, () = ready(()) => {} }
            call().await
        },
        |_| {
            let mut lost = pin!(wait());
            tokio::select! { biased; () = &mut lost => {}, () = ready(()) => {} }
            pending::<()>().await
        },
        |_| step_aside(SingleFlight::new().run((), call())).await,
        |_| step_aside(SingleFlight::new().run((), pending::<()>())).await,
        |_| {
            let flights = SingleFlight::new();
            let calls = FuturesUnordered::from_iter([1, 1, 2].map(|key| flights.run(key, call())));
            step_aside(calls.count()).await
        },
        |_| {
            let lock = KeyedMutex::new();
            let _held = lock.lock(()).await;
            drop(tokio::join!(wait(), lock.lock(())))
        },
    ] {
        assert_eq!(lends_and_times_out(shape).await, (false, true), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_keeps_its_worker_says_why_and_how_to_lend_it() {
    let (queue, lock) = (builder().concurrency(2).build().unwrap(), Arc::new(KeyedMutex::new()));
    let _held = lock.clone().lock_owned(()).await;
    serve(&queue, move |key, _| {
        let lock = lock.clone();
        async move {
            match key {
                "plain" => drop(lock.lock(()).await),
                _ => drop(timeout(secs(60), step_aside(lock.lock(()))).await),
            }
            Action::done()
        }
    });
    (&queue).extend(["plain", "timed"]);
    sleep(secs(1)).await;
    let [plain, timed] = ["plain", "timed"].map(|key| queue.explain(key).unwrap());
    assert_eq!((plain.cause, timed.cause), (Cause::Running, Cause::Running));
    assert!(
        plain.detail.contains("for a lock") && plain.detail.contains("use `step_aside`"),
        "{plain}"
    );
    assert!(
        timed.detail.contains("lending.rs") && timed.detail.contains("inside `step_aside`"),
        "{timed}"
    );
}

/// Counts the calls in flight.
#[derive(Default)]
struct Backend {
    in_flight: AtomicUsize,
    peak: AtomicUsize,
    locks: KeyedMutex<u32>,
    flights: SingleFlight<u32, ()>,
}

impl Backend {
    async fn call(&self, time: std::time::Duration) {
        self.peak.fetch_max(self.in_flight.fetch_add(1, Relaxed) + 1, Relaxed);
        sleep(time).await;
        self.in_flight.fetch_sub(1, Relaxed);
    }

    async fn call_locked(&self, key: u32) {
        let _guard = step_aside(self.locks.lock(key)).await;
        self.call(secs(1)).await;
    }
}

/// Serves `keys` keys to the end, and returns the most calls that were in flight.
async fn peak_of<F: Future<Output: Send> + Send + 'static>(
    concurrency: usize,
    keys: u32,
    handler: impl Fn(u32, Arc<Backend>) -> F + Send + 'static,
) -> usize {
    let mut queue = builder().concurrency(concurrency).build().unwrap();
    let backend = Arc::<Backend>::default();
    let own = backend.clone();
    queue.extend(0..keys);
    serve(&queue, move |key, _| handler(key, own.clone()).map(|_| Action::done()));
    timeout(secs(100_000), queue.idle()).await.expect("a deadlock");
    queue.check_invariants();
    backend.peak.load(Relaxed)
}

#[tokio::test(start_paused = true)]
async fn two_calls_at_once_in_each_run_make_twice_the_concurrency() {
    for (locks, fans_out) in [(1000, false), (1000, true), (7, false), (7, true), (30, false)] {
        let peak = peak_of(4, 500, move |key, backend| async move {
            let calls = [key % locks, (key * 7 + 1) % locks, key % locks];
            let calls = calls
                .map(|lock| backend.call_locked(lock))
                .into_iter()
                .skip(key as usize % 2)
                .take(2);
            if fans_out {
                _ = FuturesUnordered::from_iter(calls).count().await
            } else {
                _ = join_all(calls).await
            }
        });
        assert!(peak.await <= 8, "{locks} locks");
    }
}

#[tokio::test(start_paused = true)]
async fn a_shared_call_is_made_on_a_worker() {
    let peak = peak_of(8, 1000, |key, backend| async move {
        step_aside(backend.flights.run(key / 2, backend.call(secs(1)))).await
    });
    assert_eq!(peak.await, 8);
}

#[tokio::test(start_paused = true)]
async fn an_owned_call_is_made_on_a_worker_also_once_its_first_caller_has_left() {
    for patience in [secs(3600), millis(300)] {
        let peak = peak_of(8, 1000, move |key, backend| async move {
            let own = backend.clone();
            let call = async move { own.call(secs(1)).await };
            let shared = backend.flights.run_owned(key / 2, call);
            match key % 2 {
                0 if key < 8 => _ = step_aside(timeout(patience, shared)).await,
                _ => step_aside(shared).await,
            }
        });
        assert_eq!(peak.await, 8, "{patience:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_owned_call_that_steps_aside_lends_its_carriers_worker() {
    let (mut queue, backend) =
        (builder().concurrency(2).build().unwrap(), Arc::<Backend>::default());
    let (own, _held) = (backend.clone(), backend.locks.lock(0).await);
    serve(&queue, move |key: u32, _| {
        let (backend, for_call) = (own.clone(), own.clone());
        async move {
            let call = async move { for_call.call_locked(key / 100).await };
            step_aside(backend.flights.run_owned(key / 2, call)).await;
            Action::done()
        }
    });
    queue.extend(0..100);
    let start = Instant::now();
    queue.add_and_wait(100).await.unwrap();
    assert_eq!((start.elapsed(), queue.stats().aside), (secs(1), 100));
}

#[tokio::test(start_paused = true)]
async fn the_queues_timeout_ends_an_owned_call_that_hangs() {
    let mut queue = builder().concurrency(8).timeout(secs(30)).build().unwrap();
    let (flights, calls) = (Arc::new(SingleFlight::new()), Arc::new(AtomicUsize::new(0)));
    serve(&queue, move |_: u32, _| {
        let (flights, calls) = (flights.clone(), calls.clone());
        let call = async move {
            sleep(secs(if calls.fetch_add(1, Relaxed) == 0 { 1_000_000 } else { 1 })).await
        };
        async move { step_aside(flights.run_owned((), call)).map(|()| Action::done()).await }
    });
    queue.extend(0..100);
    timeout(secs(35), queue.idle()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_shared_call_is_not_slowed_by_a_backlog() {
    let mut queue = builder().concurrency(2).build().unwrap();
    let (backend, start) = (Arc::<Backend>::default(), Instant::now());
    let leader = queue.add_and_wait(0);
    queue.extend(1..100);
    serve(&queue, move |key, _| {
        let backend = backend.clone();
        async move {
            let steps = async {
                for _ in 0..10 {
                    sleep(millis(10)).await;
                }
            };
            if key < 5 {
                step_aside(backend.flights.run(0, steps)).await
            } else {
                sleep(secs(5)).await
            }
            Action::done()
        }
    });
    leader.await.unwrap();
    assert_eq!(start.elapsed(), millis(100));
}

#[tokio::test(start_paused = true)]
async fn plain_waits_beside_runs_that_step_aside_do_not_deadlock() {
    for concurrency in [1, 3] {
        let start = Instant::now();
        let peak = peak_of(concurrency, 200, |key, backend| async move {
            let _outer = step_aside(backend.locks.lock(10 + key % 9)).await;
            let inner = backend.locks.lock(key % 2);
            let _inner = if key % 3 == 0 { step_aside(inner).await } else { inner.await };
            step_aside(sleep(millis(1))).await;
            backend.call(secs(1)).await;
        });
        assert!(peak.await <= concurrency + 1 && start.elapsed() < secs(201));
    }
}

#[tokio::test(start_paused = true)]
async fn nor_do_waits_beside_a_signal_that_never_comes() {
    let peak = peak_of(2, 50, |key, backend| async move {
        let never = Notify::new();
        step_aside(sleep(millis(key.into()))).await;
        let _guard = tokio::select! {
            guard = step_aside(backend.locks.lock(0)) => guard,
            () = never.notified() => unreachable!(),
        };
        step_aside(sleep(secs(1))).await;
        backend.call(secs(1)).await;
    });
    assert_eq!(peak.await, 1);
}

#[tokio::test(start_paused = true)]
async fn two_queues_whose_workers_wait_for_one_lock_go_on() {
    let backend = Arc::<Backend>::default();
    let queues = [(); 2].map(|()| queue());
    for mut queue in queues.iter() {
        let backend = backend.clone();
        queue.extend(0..20);
        serve(queue, move |key: u32, _| {
            let backend = backend.clone();
            async move {
                let lock = backend.locks.lock(0);
                let _guard = if key % 2 == 0 { step_aside(lock).await } else { lock.await };
                work(secs(1), Action::done()).await
            }
        });
    }
    timeout(secs(41), join_all(queues.iter().map(WorkQueue::idle))).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn runs_that_poll_do_not_starve_new_keys() {
    // A `High` key is next. Any other waits for at most 9 returns, of 1 s on 8 workers.
    for (priority, bound) in [(Priority::High, 1), (Priority::Normal, 3), (Priority::Low, 3)] {
        let mut queue = builder().concurrency(8).build().unwrap();
        queue.extend(0..60);
        let runs = serve(&queue, |key, _| async move {
            for _ in 0..if key < 60 { u32::MAX } else { 0 } {
                step_aside(sleep(millis(10))).await;
                sleep(secs(1)).await;
            }
            Action::done()
        });
        sleep(secs(100)).await;
        queue.add_with(60, AddOptions::new().priority(priority));
        sleep(secs(bound)).await;
        assert_eq!(runs.of(60).len(), 1, "{priority:?}");
        queue.abort().await;
    }
}

#[tokio::test(start_paused = true)]
async fn close_cancels_the_runs_that_have_only_waited_and_keeps_their_keys() {
    let (queue, start) = (builder().concurrency(2).build().unwrap(), Instant::now());
    serve(&queue, |key, _| async move {
        match key {
            "waits" => {}
            "waits again" => step_aside(sleep(millis(1))).await,
            "has called" => sleep(millis(1)).await,
            "has called beside a wait" => {
                _ = tokio::join!(sleep(millis(1)), step_aside(sleep(millis(2))))
            }
            "has shared a call" => step_aside(SingleFlight::new().run((), sleep(millis(1)))).await,
            _ => sleep(secs(5)).await,
        }
        wait().await;
        Action::done()
    });
    (&queue).extend(["waits", "waits again", "has called", "has called beside a wait"]);
    (&queue).extend(["has shared a call", "calls"]);
    sleep(secs(1)).await;
    queue.close();
    sleep(secs(1)).await;
    assert_eq!(queue.stats().running, 4);
    queue.idle().await;
    assert_eq!(start.elapsed().as_secs(), 105);
    assert_eq!(sorted(queue.unfinished()), ["waits", "waits again"]);
}

#[cfg(feature = "batch")]
#[tokio::test(start_paused = true)]
async fn close_lets_a_run_that_has_submitted_to_a_batch_finish() {
    let mut queue = builder().concurrency(2).build().unwrap();
    let batcher =
        keylane::Batcher::with_linger(10, secs(5), |(), items: Vec<u32>| async { items }).unwrap();
    queue.extend(0..15);
    serve(&queue, move |key, _| {
        let batcher = batcher.clone();
        async move { step_aside(batcher.submit((), key)).await.map(|_| ()) }
    });
    sleep(secs(1)).await;
    queue.close();
    queue.idle().await;
    assert_eq!(queue.unfinished(), [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn an_add_raises_the_priority_of_a_run_that_waits_for_a_worker() {
    let mut queue = queue();
    queue.extend(0..100);
    let runs = serve(&queue, |_, _| async {
        step_aside(sleep(secs(1))).await;
        work(secs(10), Action::done()).await
    });
    sleep(secs(5)).await;
    queue.add_with(99, AddOptions::new().priority(Priority::High));
    sleep(secs(20)).await;
    assert_eq!(runs.of(99), [secs(0), secs(21)]);
}
