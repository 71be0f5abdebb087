//! The series that a named queue reports.

use metrics::{Counter, Gauge, Histogram, Label};

use crate::queue::state::{Levels, Report};
use crate::sync::Mutex;

/// In the order of `Outcome`.
const OUTCOMES: &str =
    "done give_up requeue advance wait retry error panic timeout cancelled overloaded";

pub(crate) struct Series {
    /// Moved by differences, which give the right sum in whichever order threads publish them.
    depth: Gauge,
    adds: Counter,
    retries: Counter,
    queue_duration: Histogram,
    work_duration: Histogram,
    unfinished_work: Gauge,
    longest_running: Gauge,
    concurrency: Gauge,
    latest_levels: Mutex<Levels>,
    runs: Vec<Counter>,
}

impl Series {
    pub(crate) fn register(name: &str) -> Option<Self> {
        let labels = || ["name", "controller"].map(|l| Label::new(l, name.to_owned())).to_vec();
        let gauge = |name, help| {
            metrics::describe_gauge!(name, help);
            metrics::gauge!(name, labels())
        };
        let counter = |name, help, label: Option<Label>| {
            metrics::describe_counter!(name, help);
            metrics::counter!(name, [labels(), Vec::from_iter(label)].concat())
        };
        let histogram = |name, help| {
            metrics::describe_histogram!(name, help);
            metrics::histogram!(name, labels())
        };
        Some(Self {
            depth: gauge("workqueue_depth", "Keys that are due."),
            adds: counter("workqueue_adds_total", "Keys that came due.", None),
            retries: counter(
                "workqueue_retries_total",
                "Adds, requeues and retries that had a delay.",
                None,
            ),
            queue_duration: histogram(
                "workqueue_queue_duration_seconds",
                "Seconds from coming due to being handed out.",
            ),
            work_duration: histogram(
                "workqueue_work_duration_seconds",
                "Seconds from being handed out to being finished.",
            ),
            unfinished_work: gauge(
                "workqueue_unfinished_work_seconds",
                "The sum of the ages of the running items.",
            ),
            longest_running: gauge(
                "workqueue_longest_running_processor_seconds",
                "The age of the oldest running item.",
            ),
            concurrency: gauge("keylane_concurrency", "The most keys that may hold a worker."),
            latest_levels: Mutex::default(),
            runs: Vec::from_iter(OUTCOMES.split(' ').map(|outcome| {
                let label = Label::from_static_parts("outcome", outcome);
                counter("keylane_runs_total", "Runs that ended, by outcome.", Some(label))
            })),
        })
    }

    #[inline(always)]
    pub(crate) fn publish(&self, report: &Report) {
        if report.depth_change != 0 {
            self.depth.increment(report.depth_change as f64);
        }
        for (counter, count) in [(&self.adds, report.adds), (&self.retries, report.retries)] {
            if count != 0 {
                counter.increment(count);
            }
        }
        if let Some(duration) = report.queued_for {
            self.queue_duration.record(duration);
        }
        if let Some((outcome, duration)) = report.ended {
            self.runs[outcome as usize].increment(1);
            self.work_duration.record(duration);
        }
        if let Some(levels) = &report.levels {
            self.publish_levels(**levels);
        }
    }

    /// The recorder runs under no mutex, so a thread may overwrite newer levels with its own. It then
    /// sees that it did, and writes the newer ones again.
    fn publish_levels(&self, own: Levels) {
        let newest = |levels: Levels| {
            let mut latest = self.latest_levels.lock();
            *latest = if levels.serial > latest.serial { levels } else { *latest };
            *latest
        };
        let (mut levels, mut written) = (newest(own), None);
        while written != Some(levels) {
            self.unfinished_work.set(levels.ages.0);
            self.longest_running.set(levels.ages.1);
            self.concurrency.set(levels.concurrency as f64);
            (written, levels) = (Some(levels), newest(levels));
        }
    }

    /// A new queue of the same name shares the series, and must not inherit this one's backlog.
    pub(crate) fn withdraw(&self, depth: usize) {
        self.depth.decrement(depth as f64);
    }
}
