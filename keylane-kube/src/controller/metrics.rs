//! The series that controller-runtime has for each controller, so that its dashboards carry over.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use keylane::{Outcome, RunEnd, WorkQueue, WorkQueueBuilder};
use metrics::{Counter, Gauge, Histogram};

use super::worker::SKIPPED;
use crate::ObjectKey;

const SAMPLE_EVERY: Duration = Duration::from_secs(1);

/// Empty unless the queue has a name, which is known only once it is built.
#[derive(Default)]
pub(super) struct Metrics(Arc<OnceLock<Series>>);

struct Series {
    success: Counter,
    error: Counter,
    requeue: Counter,
    requeue_after: Counter,
    errors: Counter,
    terminal_errors: Counter,
    panics: Counter,
    timeouts: Counter,
    time: Histogram,
    max_concurrent: Gauge,
    active_workers: Gauge,
}

impl Metrics {
    pub fn hook(&self, queue: WorkQueueBuilder<ObjectKey>) -> WorkQueueBuilder<ObjectKey> {
        let series = self.0.clone();
        queue.on_run_end(move |end| series.get().into_iter().for_each(|it| it.count(end)))
    }

    pub fn register(&self, queue: &WorkQueue<ObjectKey>) {
        if let Some(name) = queue.name() {
            self.0.get_or_init(|| Series::register(name));
        }
    }

    /// The queue tells nobody when a run steps aside, or its concurrency adapts.
    pub async fn sample_workers(&self, queue: &WorkQueue<ObjectKey>) {
        struct Idle<'a>(&'a Gauge);

        impl Drop for Idle<'_> {
            fn drop(&mut self) {
                self.0.set(0);
            }
        }

        let Some(series) = self.0.get() else { return };
        let _idle_at_the_end = Idle(&series.active_workers);
        loop {
            let stats = queue.stats();
            series.max_concurrent.set(stats.concurrency as f64);
            series.active_workers.set((stats.running - stats.aside) as f64);
            tokio::time::sleep(SAMPLE_EVERY).await;
        }
    }
}

impl Series {
    fn register(controller: &str) -> Self {
        let labels = [("controller", controller.to_owned())];
        let counter = |name, help| {
            metrics::describe_counter!(name, help);
            metrics::counter!(name, &labels)
        };
        let gauge = |name, help| {
            metrics::describe_gauge!(name, help);
            metrics::gauge!(name, &labels)
        };
        let (total, time) =
            ("controller_runtime_reconcile_total", "controller_runtime_reconcile_time_seconds");
        metrics::describe_counter!(total, "Reconciles that ended, by result.");
        metrics::describe_histogram!(time, "Seconds that a reconcile took.");
        let result = |result: &'static str| metrics::counter!(total, "controller" => controller.to_owned(), "result" => result);
        Self {
            success: result("success"),
            error: result("error"),
            requeue: result("requeue"),
            requeue_after: result("requeue_after"),
            errors: counter("controller_runtime_reconcile_errors_total", "Reconciles that failed."),
            terminal_errors: counter(
                "controller_runtime_terminal_reconcile_errors_total",
                "Reconciles that gave up.",
            ),
            panics: counter(
                "controller_runtime_reconcile_panics_total",
                "Reconciles that panicked.",
            ),
            timeouts: counter(
                "controller_runtime_reconcile_timeouts_total",
                "Reconciles that timed out.",
            ),
            time: metrics::histogram!(time, &labels),
            max_concurrent: gauge(
                "controller_runtime_max_concurrent_reconciles",
                "The most reconciles that may hold a worker.",
            ),
            active_workers: gauge(
                "controller_runtime_active_workers",
                "Reconciles that hold a worker.",
            ),
        }
    }

    fn count(&self, end: &RunEnd<'_, ObjectKey>) {
        let (error, errors) = (&self.error, &self.errors);
        let counters: &[&Counter] = match end.outcome {
            Outcome::Cancelled => return,
            Outcome::Done if end.reason == Some(SKIPPED) => return,
            Outcome::Done => &[&self.success],
            Outcome::Requeue | Outcome::Advance if end.delay > Some(Duration::ZERO) => {
                &[&self.requeue_after]
            }
            Outcome::Requeue | Outcome::Advance | Outcome::Wait => &[&self.requeue],
            Outcome::GiveUp => &[error, errors, &self.terminal_errors],
            Outcome::Panic => &[error, errors, &self.panics],
            Outcome::Timeout => &[error, errors, &self.timeouts],
            _ => &[error, errors],
        };
        counters.iter().for_each(|counter| counter.increment(1));
        self.time.record(end.duration);
    }
}
