//! All that the state machine tells its observers: the metrics, and an adaptive concurrency.

use std::time::Duration;

use crate::queue::outcome::Terms;
use crate::queue::store::{RunId, Seq};
use crate::time::Tick;

#[derive(Debug, Clone, Copy)]
pub(super) enum Event {
    CameDue,
    /// A key that was due no longer is, though it did not run.
    Withdrawn,
    /// A run was asked for with a delay.
    Delayed,
    Started {
        run: RunId,
        /// `Tick::START` in a queue that keeps no times.
        due_since: Tick,
        /// The key has been overloaded since it last succeeded.
        was_overloaded: bool,
    },
    SteppedAside {
        run: RunId,
    },
    Returned {
        run: RunId,
        /// The run's time so far, less its time aside.
        worked: Duration,
    },
    /// The backend has refused the run's call, and the run goes on.
    Refused {
        run: RunId,
    },
    /// It makes that call again.
    Repeated {
        run: RunId,
    },
    Ended {
        run: RunId,
        terms: Terms,
        /// The one that its key had while it was queued.
        seq: Seq,
        worked: Duration,
        was_aside: bool,
    },
}

impl Event {
    #[inline(always)]
    pub(super) fn is_of_a_run(self) -> bool {
        !matches!(self, Self::CameDue | Self::Withdrawn | Self::Delayed)
    }
}
