//! Keeps runs that hang from stopping the rest in silence.
//!
//! A run that has been at work for [`LONG`] is logged. Unless the user has chosen a concurrency, it
//! also ceases to count against it: the queue gets one more worker for as long as that run keeps
//! its own. Nothing is cancelled.
//!
//! So while no run ends, the default number of runs starts once in each [`LONG`], and no more.
//! Until a run ends, nothing tells a slow backend from a dead one, and any faster growth would
//! flood the slow one.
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

use super::health::Health;
use crate::ObjectKey;
use crate::shrink::Shrink;

const LONG: Duration = Duration::from_secs(30);
const SAMPLE_EVERY: Duration = Duration::from_secs(1);

pub(super) struct LongRuns {
    kind: Arc<str>,
    queue: WorkQueue<ObjectKey>,
    inner: Mutex<Inner>,
    began_first_run: Notify,
}

#[derive(Default)]
struct Inner {
    /// The concurrency that long runs do not count against. `None` once the user has chosen one.
    default_concurrency: Option<usize>,
    runs: HashMap<ObjectKey, Run>,
    /// How many of them are long, and hold a worker.
    long: usize,
    /// Since when objects have been waiting for a worker, with no run ending.
    blocked_since: Option<Instant>,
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
        let inner = Inner { default_concurrency, ..Inner::default() };
        Self { kind, queue, inner: Mutex::new(inner), began_first_run: Notify::new() }
    }

    /// From now on, `concurrency` holds for all runs.
    pub fn set_concurrency(&self, concurrency: usize) -> Result<(), ConfigError> {
        let mut inner = self.inner.lock();
        self.queue.set_concurrency(concurrency)?;
        inner.default_concurrency = None;
        Ok(())
    }

    /// Fills in how many runs are long, and for how long the controller has been stalled.
    pub fn report(&self, health: &mut Health) {
        let inner = self.inner.lock();
        (health.long_runs, health.stalled_for) = (inner.long, inner.stalled_for);
        health.adds_workers = inner.default_concurrency.is_some();
    }

    /// Does `work`, which is the whole of a run of `key`.
    pub async fn time<F: Future>(&self, key: &ObjectKey, mut work: Pin<&mut F>) -> F::Output {
        struct End<'a>(&'a LongRuns, &'a ObjectKey);

        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0.end(self.1);
            }
        }

        let was_polled = self.begin(key);
        let _end = End(self, key);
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
        (inner.blocked_since, inner.stalled_for) = (None, None);
        if inner.runs.remove(key).is_some_and(|run| run.is_long()) {
            inner.long -= 1;
            self.adjust_concurrency(&inner);
        }
    }

    fn adjust_concurrency(&self, inner: &Inner) {
        let Some(default) = inner.default_concurrency else { return };
        self.queue.set_concurrency(inner.long + default).expect("it is not zero");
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
                    "the controller is stalled: objects wait for a worker, and no run has ended for \
                     {LONG:?}; give the queue a timeout, or a higher concurrency"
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
        // Before the concurrency grows, so that the new workers do not pass for free ones.
        let stats = self.queue.stats();
        let is_full = stats.running - stats.aside >= stats.concurrency;
        let is_blocked = is_full && stats.ready > 0 && !stats.paused;
        inner.blocked_since = is_blocked.then(|| inner.blocked_since.unwrap_or(now));

        let times = || inner.runs.values().filter(|it| it.is_long()).map(|it| it.worked);
        let (long, shortest) = (times().count(), times().min());
        if std::mem::replace(&mut inner.long, long) != long {
            self.adjust_concurrency(inner);
        }
        inner.runs.shrink_if_sparse();

        let stalled_for = match (inner.blocked_since, inner.default_concurrency) {
            (None, _) => None,
            (Some(_), None) => shortest.filter(|_| long >= stats.concurrency),
            // The first workers that were added have had their chance.
            (Some(since), Some(_)) => {
                Some(now - since).filter(|time| long > 0 && *time > LONG + SAMPLE_EVERY)
            }
        };
        let earlier = std::mem::replace(&mut inner.stalled_for, stalled_for);
        (newly_long, stalled_for.is_some() && earlier.is_none())
    }
}
