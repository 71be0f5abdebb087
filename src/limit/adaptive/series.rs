//! The series of a named adaptive limit.

use crate::pace::adaptive::Answer;
use crate::wait_queue::{Counter, Gauge, Reporter, WaitSeries};

pub(super) struct Series {
    succeeded: Counter,
    failed: Counter,
    overloaded: Counter,
    pub(super) waits: WaitSeries,
}

impl Series {
    pub(super) fn new(name: Option<&str>) -> Self {
        let reporter = Reporter(name);
        let calls = ("keylane_adaptive_calls_total", "Calls that have ended.");
        Self {
            succeeded: reporter.counter(calls, Some("succeeded")),
            failed: reporter.counter(calls, Some("failed")),
            overloaded: reporter.counter(calls, Some("overloaded")),
            waits: reporter.waits(
                ("keylane_adaptive_waiters", "Callers that are waiting for room."),
                ("keylane_adaptive_wait_seconds", "How long those that had to wait did."),
            ),
        }
    }

    #[inline]
    pub(super) fn count(&self, answer: Answer) {
        match answer {
            Answer::ServedCall => self.succeeded.count(),
            Answer::Overloaded => self.overloaded.count(),
            _ => self.failed.count(),
        }
    }
}

/// What one backend adds to each of the [`Gauges`].
#[derive(Clone, Copy, Default)]
pub(super) struct Figures([usize; 3]);

impl Figures {
    #[inline]
    pub(super) fn new(limit: usize, in_flight: usize, is_in_outage: bool) -> Self {
        Self([limit, in_flight, is_in_outage.into()])
    }
}

/// Sums over the backends that are in use or remembered.
pub(super) struct Gauges([Gauge; 3]);

impl Gauges {
    pub(super) fn new(name: &str) -> Self {
        let series = [
            ("keylane_adaptive_limit", "The sum of the backends' limits."),
            ("keylane_adaptive_in_flight", "Calls in flight to all backends."),
            ("keylane_adaptive_outages", "Backends that seem to be away."),
        ];
        Self(series.map(|series| Reporter(Some(name)).gauge(series)))
    }

    pub(super) fn change(&self, from: Figures, to: Figures) {
        for (index, gauge) in self.0.iter().enumerate() {
            gauge.change(from.0[index], to.0[index]);
        }
    }
}
