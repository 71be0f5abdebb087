//! Keeps runs that hang from stopping the rest in silence.
//!
//! A run that has been at work for [`LONG`] is logged. Unless the user has chosen a concurrency, it also
//! ceases to count against it: the queue gets one more worker for as long as that run keeps its own.
//! Nothing is cancelled.
//!
//! Time aside does not count. The queue tells only whether a run is aside now, so that is sampled.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use keylane::{Cause, ConfigError, WorkQueue};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::ObjectKey;
use crate::shrink::smaller_capacity;

const LONG: Duration = Duration::from_secs(30);
const SAMPLE_EVERY: Duration = Duration::from_secs(1);

pub(super) struct LongRuns {
    kind: Arc<str>,
    queue: WorkQueue<ObjectKey>,
    inner: Mutex<Inner>,
    began_first_run: Notify,
}

struct Inner {
    /// The concurrency that long runs do not count against. `None` once the user has chosen one.
    default_concurrency: Option<usize>,
    runs: HashMap<ObjectKey, Run>,
    /// How many of them are long, and hold a worker.
    long: usize,
    stalled_for: Option<Duration>,
}

struct Run {
    /// Only a poll can end a time aside, so this spares asking about each of many runs that wait.
    was_polled: Arc<AtomicBool>,
    sampled_at: Instant,
    is_at_work: bool,
    worked: Duration,
}

impl Run {
    fn is_long(&self) -> bool {
        self.is_at_work && self.worked >= LONG
    }
}

impl LongRuns {
    pub fn new(kind: Arc<str>, queue: WorkQueue<ObjectKey>, is_default: bool) -> Self {
        let default_concurrency = is_default.then(|| queue.stats().concurrency);
        let inner = Inner { default_concurrency, runs: HashMap::new(), long: 0, stalled_for: None };
        Self { kind, queue, inner: Mutex::new(inner), began_first_run: Notify::new() }
    }

    /// From now on, `concurrency` holds for all runs.
    pub fn set_concurrency(&self, concurrency: usize) -> Result<(), ConfigError> {
        let mut inner = self.inner.lock();
        self.queue.set_concurrency(concurrency)?;
        inner.default_concurrency = None;
        Ok(())
    }

    /// How many runs are long, and for how long they have held every worker while others wait.
    pub fn report(&self) -> (usize, Option<Duration>) {
        let inner = self.inner.lock();
        (inner.long, inner.stalled_for)
    }

    /// Does `work`, which is the whole of a run of `key`.
    pub async fn time<F: Future>(&self, key: &ObjectKey, mut work: Pin<&mut F>) -> F::Output {
        struct End<'a>(&'a LongRuns, &'a ObjectKey);

        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0.end(self.1);
            }
        }

        let (was_polled, _end) = (self.begin(key), End(self, key));
        poll_fn(|cx| {
            was_polled.store(true, Ordering::Relaxed);
            work.as_mut().poll(cx)
        })
        .await
    }

    fn begin(&self, key: &ObjectKey) -> Arc<AtomicBool> {
        let (was_polled, sampled_at) = (Arc::<AtomicBool>::default(), Instant::now());
        let mut inner = self.inner.lock();
        if inner.runs.is_empty() {
            self.began_first_run.notify_one();
        }
        let worked = Duration::ZERO;
        let run = Run { was_polled: was_polled.clone(), sampled_at, is_at_work: true, worked };
        inner.runs.insert(key.clone(), run);
        was_polled
    }

    fn end(&self, key: &ObjectKey) {
        let mut inner = self.inner.lock();
        inner.stalled_for = None;
        if inner.runs.remove(key).is_some_and(|run| run.is_long()) {
            let long = inner.long - 1;
            self.set_long(&mut inner, long);
        }
    }

    fn set_long(&self, inner: &mut Inner, long: usize) {
        if std::mem::replace(&mut inner.long, long) != long
            && let Some(concurrency) = inner.default_concurrency
        {
            self.queue.set_concurrency(concurrency + long).expect("it is not zero");
        }
    }

    pub async fn watch(&self) {
        loop {
            while self.inner.lock().runs.is_empty() {
                self.began_first_run.notified().await;
            }
            sleep(SAMPLE_EVERY).await;
            let (newly_long, begins_stall) = self.sample();
            let kind = &*self.kind;
            for object in newly_long {
                tracing::warn!(kind, %object, "a run has been at work for {LONG:?}, and may hang");
            }
            if begins_stall {
                tracing::warn!(
                    kind,
                    "the controller is stalled: every worker has been busy with one run for {LONG:?}, \
                     and objects wait; give the queue a timeout, or a higher concurrency"
                );
            }
        }
    }

    /// Returns the runs that have become long, and whether a stall has begun.
    fn sample(&self) -> (Vec<ObjectKey>, bool) {
        let (inner, now) = (&mut *self.inner.lock(), Instant::now());
        let (some_are_aside, mut newly_long) = (self.queue.stats().aside > 0, Vec::new());
        for (key, run) in &mut inner.runs {
            let may_be_at_work = run.was_polled.swap(false, Ordering::Relaxed) || run.is_at_work;
            let is_running =
                || self.queue.explain(key).is_some_and(|it| it.cause == Cause::Running);
            run.is_at_work = !some_are_aside || may_be_at_work && is_running();
            let time = now - std::mem::replace(&mut run.sampled_at, now);
            if run.is_at_work {
                let was_short = run.worked < LONG;
                run.worked += time;
                newly_long.extend((was_short && run.is_long()).then(|| key.clone()));
            }
        }
        newly_long.sort_unstable();
        let long = inner.runs.values().filter(|run| run.is_long()).count();
        self.set_long(inner, long);
        if let Some(capacity) = smaller_capacity(inner.runs.len(), inner.runs.capacity()) {
            inner.runs.shrink_to(capacity);
        }

        let stats = self.queue.stats();
        let is_stalled = long >= stats.concurrency && stats.ready > 0 && !stats.paused;
        let shortest = inner.runs.values().filter(|it| it.is_long()).map(|it| it.worked).min();
        let earlier = std::mem::replace(&mut inner.stalled_for, shortest.filter(|_| is_stalled));
        (newly_long, is_stalled && earlier.is_none())
    }
}
