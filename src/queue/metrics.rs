//! The series that a named queue reports. Their meaning is in `docs/metrics.md`.

#[cfg(not(feature = "metrics"))]
pub(super) use disabled::Metrics;
#[cfg(feature = "metrics")]
pub(super) use enabled::Metrics;

#[cfg(feature = "metrics")]
mod enabled {
    use std::sync::atomic::{AtomicIsize, Ordering};

    use metrics::{Counter, Gauge, Histogram, Label, counter, gauge, histogram};

    use crate::queue::action::Outcome;
    use crate::queue::state::Report;

    /// In the order of [`Outcome`].
    const OUTCOMES: [&str; 10] = [
        "done",
        "give_up",
        "requeue",
        "advance",
        "wait",
        "retry",
        "error",
        "panic",
        "timeout",
        "cancelled",
    ];

    pub(in crate::queue) struct Metrics {
        /// Moved by differences, which give the right sum in whichever order threads publish them.
        depth: Gauge,
        own_depth: AtomicIsize,
        adds: Counter,
        retries: Counter,
        queue_duration: Histogram,
        work_duration: Histogram,
        unfinished_work: Gauge,
        longest_running: Gauge,
        runs: [Counter; OUTCOMES.len()],
    }

    impl Metrics {
        pub(in crate::queue) fn register(name: &str) -> Option<Self> {
            let labels = || ["name", "controller"].map(|l| Label::new(l, name.to_owned())).to_vec();

            /// Describes a series, and registers it with the queue's labels.
            macro_rules! series {
                ($kind:ident, $describe:ident, $name:literal, $help:literal) => {{
                    metrics::$describe!($name, $help);
                    $kind!($name, labels())
                }};
            }

            metrics::describe_counter!("keylane_runs_total", "Runs that ended, by outcome.");
            Some(Self {
                depth: series!(gauge, describe_gauge, "workqueue_depth", "Keys that are due."),
                own_depth: AtomicIsize::new(0),
                adds: series!(
                    counter,
                    describe_counter,
                    "workqueue_adds_total",
                    "Keys that came due."
                ),
                retries: series!(
                    counter,
                    describe_counter,
                    "workqueue_retries_total",
                    "Adds, requeues and retries that had a delay."
                ),
                queue_duration: series!(
                    histogram,
                    describe_histogram,
                    "workqueue_queue_duration_seconds",
                    "Seconds from coming due to being handed out."
                ),
                work_duration: series!(
                    histogram,
                    describe_histogram,
                    "workqueue_work_duration_seconds",
                    "Seconds from being handed out to being finished."
                ),
                unfinished_work: series!(
                    gauge,
                    describe_gauge,
                    "workqueue_unfinished_work_seconds",
                    "The sum of the ages of the running items."
                ),
                longest_running: series!(
                    gauge,
                    describe_gauge,
                    "workqueue_longest_running_processor_seconds",
                    "The age of the oldest running item."
                ),
                runs: OUTCOMES.map(|outcome| {
                    let mut labels = labels();
                    labels.push(Label::from_static_parts("outcome", outcome));
                    counter!("keylane_runs_total", labels)
                }),
            })
        }

        pub(in crate::queue) fn publish(&self, report: &Report) {
            if report.depth_change != 0 {
                self.own_depth.fetch_add(report.depth_change, Ordering::Relaxed);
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
            if let Some(duration) = report.worked_for {
                self.work_duration.record(duration);
            }
            if let Some((sum, longest)) = report.ages {
                self.unfinished_work.set(sum);
                self.longest_running.set(longest);
            }
        }

        pub(in crate::queue) fn count_run(&self, outcome: Outcome) {
            self.runs[outcome as usize].increment(1);
        }
    }

    impl Drop for Metrics {
        /// A new queue of the same name shares the series, and must not inherit this backlog.
        fn drop(&mut self) {
            self.depth.decrement(*self.own_depth.get_mut() as f64);
        }
    }
}

#[cfg(not(feature = "metrics"))]
mod disabled {
    use crate::queue::action::Outcome;
    use crate::queue::state::Report;

    /// Has no values, so an `Option` of it takes no room and no branch.
    pub(in crate::queue) enum Metrics {}

    impl Metrics {
        pub(in crate::queue) fn register(_name: &str) -> Option<Self> {
            None
        }

        pub(in crate::queue) fn publish(&self, _report: &Report) {}

        pub(in crate::queue) fn count_run(&self, _outcome: Outcome) {}
    }
}
