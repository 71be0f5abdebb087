//! The series of each controller: those of controller-runtime, so that its dashboards carry over,
//! and those of its health.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use keylane::{Outcome, RunEnd, WorkQueue, WorkQueueBuilder};
use metrics::{Counter, Gauge, Histogram};

use super::handle::Handle;
use super::health::Health;
use super::worker::is_skipped;
use crate::ObjectKey;

const SAMPLE_EVERY: Duration = Duration::from_secs(1);

/// The name of a gauge, its description, and its value.
type HealthGauge = (&'static str, &'static str, fn(&Health) -> f64);

const HEALTH: [HealthGauge; 6] = [
    ("keylane_controller_ready", "1 while it is ready.", |it| it.is_ready().into()),
    ("keylane_controller_live", "1 while it is live.", |it| it.is_live().into()),
    ("keylane_controller_objects_set_aside", "Objects that cannot be used.", |it| {
        it.set_aside.len() as f64
    }),
    ("keylane_controller_failing_requests", "Watches and Leases that fail.", |it| {
        it.failing_requests.len() as f64
    }),
    ("keylane_controller_stalled_seconds", "How long its runs have held every worker.", |it| {
        it.stalled_for.unwrap_or_default().as_secs_f64()
    }),
    ("keylane_controller_cache_behind_seconds", "How long a cache has been behind.", |it| {
        it.caches_behind.values().max().map_or(0.0, Duration::as_secs_f64)
    }),
];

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
    health: [Gauge; HEALTH.len()],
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
    pub async fn sample(&self, handle: &Handle) {
        struct Idle<'a>(&'a Series);

        impl Drop for Idle<'_> {
            fn drop(&mut self) {
                self.0.health.iter().chain([&self.0.active_workers]).for_each(|it| it.set(0));
            }
        }

        let Some(series) = self.0.get() else { return };
        let _idle_at_the_end = Idle(series);
        loop {
            let (stats, health) = (handle.stats(), handle.health());
            series.max_concurrent.set(stats.concurrency as f64);
            series.active_workers.set((stats.running - stats.aside) as f64);
            for (gauge, (.., value)) in series.health.iter().zip(HEALTH) {
                gauge.set(value(&health));
            }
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
            health: HEALTH.map(|(name, help, _)| gauge(name, help)),
        }
    }

    fn count(&self, end: &RunEnd<'_, ObjectKey>) {
        let (error, errors) = (&self.error, &self.errors);
        let counters: &[&Counter] = match end.outcome {
            Outcome::Cancelled => return,
            Outcome::Done | Outcome::Wait | Outcome::Advance
                if end.reason.is_some_and(is_skipped) =>
            {
                return;
            }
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
