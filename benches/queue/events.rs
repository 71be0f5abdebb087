//! A controller at work: its keys wait on timers, and events bring them forward.

use std::future::poll_fn;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, Instant};

use keylane::{Action, Adaptive, WorkQueue, WorkQueueBuilder};
use tokio::sync::Notify;

pub const KEYS: usize = 1000;
pub const EVENTS: usize = 20_000;
pub const CONCURRENCY: usize = 8;
pub const TIMEOUT: Duration = Duration::from_secs(30);
pub const RESYNC: Duration = Duration::from_secs(3600);

/// Counts the runs that a batch of events is still owed.
#[derive(Default)]
pub struct Batch {
    runs_left: AtomicUsize,
    handled: Notify,
}

impl Batch {
    /// The handler. It is pending once, as a call to a backend would be.
    pub async fn handle(&self, key: &str) {
        let mut has_waited = false;
        poll_fn(|cx| {
            if std::mem::replace(&mut has_waited, true) {
                return Poll::Ready(());
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
        black_box(key);
        if self.runs_left.fetch_sub(1, Relaxed) == 1 {
            self.handled.notify_one();
        }
    }

    /// Runs every key once, which sets its timer. Then times the events, `size` at a time.
    pub async fn time(&self, size: usize, mut add: impl FnMut(String)) -> Duration {
        let names = Vec::from_iter((0..KEYS).map(|n| format!("team-{}/host-{n:06}", n % 10)));
        // A prime stride meets every key, and not in the order of their timers.
        let mut keys = (0..).map(|event| names[event * 379 % KEYS].clone());
        let mut send = async |size| {
            self.runs_left.store(size, Relaxed);
            keys.by_ref().take(size).for_each(&mut add);
            self.handled.notified().await;
        };
        send(KEYS).await;
        let start = Instant::now();
        for _ in 0..EVENTS / size {
            send(size).await;
        }
        start.elapsed()
    }
}

pub fn with_timeout() -> WorkQueueBuilder<String> {
    WorkQueue::builder().concurrency(CONCURRENCY).timeout(TIMEOUT)
}

/// Adds 100 groups, 10 tenants, an adaptive concurrency and a hook.
pub fn with_features() -> WorkQueueBuilder<String> {
    with_timeout()
        .group_by(|key: &String| Some(key[key.len() - 2..].to_owned()), 1)
        .fair_by(|key: &String| key[..6].to_owned())
        .adaptive(Adaptive::between(CONCURRENCY, 8 * CONCURRENCY))
        .on_run_end(|end| _ = black_box(end.key))
}

pub async fn serve(queue: WorkQueue<String>, size: usize) -> Duration {
    let batch = Arc::new(Batch::default());
    let runner = tokio::spawn(queue.run_owned({
        let batch = batch.clone();
        move |key: String| {
            let batch = batch.clone();
            async move {
                batch.handle(&key).await;
                Action::requeue_after(RESYNC)
            }
        }
    }));
    let time = batch.time(size, |key| queue.add(key)).await;
    queue.close();
    runner.await.unwrap();
    assert_eq!(queue.stats().delayed, KEYS);
    time
}
