//! Keeps runs that hang from stopping the rest in silence.
//!
//! A run that has been at work for [`LONG`] is logged. Unless the user has chosen a concurrency, it also
//! ceases to count against it: the queue gets one more worker for as long as that run keeps its own.
//! Nothing is cancelled.
//!
//! That alone would take [`LONG`] for every eight objects of a backend that is dead. So each run that
//! seems to *hang* makes room for [`GROWTH`] others for a while, and the wait is logarithmic. Runs that are
//! only slow must not grow the concurrency without bound, so for a while after a long run has succeeded, one
//! seems to hang only after twice that time.
//!
//! Time aside does not count. The queue tells only whether a run is aside now, so that is sampled.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use keylane::{Action, Cause, ConfigError, Outcome, WorkQueue};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::ObjectKey;
use crate::shrink::smaller_capacity;

const LONG: Duration = Duration::from_secs(30);
const GROWTH: usize = 4;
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
    /// How many have begun to hang within the last [`LONG`].
    newly_hung: usize,
    /// The time at work of the latest long run that succeeded, and when that was.
    slow_success: Option<(Duration, Instant)>,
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

    /// How many runs are long, and for how long the controller has been stalled.
    pub fn report(&self) -> (usize, Option<Duration>) {
        let inner = self.inner.lock();
        (inner.long, inner.stalled_for)
    }

    /// Does `work`, which is the whole of a run of `key`.
    pub async fn time<F>(&self, key: &ObjectKey, mut work: Pin<&mut F>) -> F::Output
    where
        F: Future<Output = Result<Action, String>>,
    {
        struct End<'a> {
            runs: &'a LongRuns,
            key: &'a ObjectKey,
            has_succeeded: bool,
        }

        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.runs.end(self.key, self.has_succeeded);
            }
        }

        let was_polled = self.begin(key);
        let mut end = End { runs: self, key, has_succeeded: false };
        let outcome = poll_fn(|cx| {
            was_polled.store(true, Ordering::Relaxed);
            work.as_mut().poll(cx)
        })
        .await;
        let is_success = |it: &Action| {
            matches!(
                it.outcome(),
                Outcome::Done | Outcome::Requeue | Outcome::Advance | Outcome::Wait
            )
        };
        end.has_succeeded = outcome.as_ref().is_ok_and(is_success);
        outcome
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

    fn end(&self, key: &ObjectKey, has_succeeded: bool) {
        let mut inner = self.inner.lock();
        (inner.blocked_since, inner.stalled_for) = (None, None);
        if let Some(run) = inner.runs.remove(key).filter(Run::is_long) {
            inner.long -= 1;
            if has_succeeded {
                (inner.slow_success, inner.newly_hung) = (Some((run.worked, Instant::now())), 0);
            }
            self.adjust_concurrency(&inner);
        }
    }

    fn adjust_concurrency(&self, inner: &Inner) {
        let Some(default) = inner.default_concurrency else { return };
        let others = default.max(GROWTH * inner.newly_hung);
        self.queue.set_concurrency(inner.long + others).expect("it is not zero");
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
        // By then a run that began beside it has ended or seems to hang, so it says nothing of later ones.
        let recent = inner.slow_success.filter(|&(worked, at)| now - at < 2 * worked);
        let hangs_after = recent.map_or(LONG, |(worked, _)| 2 * worked);
        let newly_hung = times().filter(|it| (hangs_after..hangs_after + LONG).contains(it));
        let (long, newly_hung, shortest) = (times().count(), newly_hung.count(), times().min());
        if (inner.long, inner.newly_hung) != (long, newly_hung) {
            (inner.long, inner.newly_hung) = (long, newly_hung);
            self.adjust_concurrency(inner);
        }
        if let Some(capacity) = smaller_capacity(inner.runs.len(), inner.runs.capacity()) {
            inner.runs.shrink_to(capacity);
        }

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
