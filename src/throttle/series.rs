//! The series of a named throttle.

use crate::wait_queue::{Counter, Reporter, WaitSeries};

pub(super) struct Series {
    pub(super) passed: Counter,
    refused: Counter,
    pub(super) pauses: Counter,
    pub(super) waits: WaitSeries,
}

impl Series {
    pub(super) fn new(name: Option<&str>) -> Self {
        let reporter = Reporter(name);
        let requests = (
            "keylane_throttle_requests_total",
            "Requests that passed, and tries that were refused.",
        );
        let pauses = ("keylane_throttle_pauses_total", "Times that a key was told to pause.");
        Self {
            passed: reporter.counter(requests, Some("passed")),
            refused: reporter.counter(requests, Some("refused")),
            pauses: reporter.counter(pauses, None),
            waits: reporter.waits(
                ("keylane_throttle_waiters", "Requests that are waiting."),
                ("keylane_throttle_wait_seconds", "How long those that had to wait did."),
            ),
        }
    }

    #[inline]
    pub(super) fn count<E>(&self, outcome: Result<(), E>) -> Result<(), E> {
        if outcome.is_ok() { &self.passed } else { &self.refused }.count();
        outcome
    }
}
