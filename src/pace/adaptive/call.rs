//! What the rule is told about calls.

use super::chain::Chain;
use crate::time::Tick;

/// What a call's end says about the backend.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Answer {
    /// A success, which may have been a no-op.
    Served,
    /// A success that is known to have been a call, as one under a permit is.
    ServedCall,
    /// A success of a key that had been overloaded, which has most likely been a call.
    Recovered,
    /// A step that is neither a success nor a failure.
    Undecided,
    /// A failure that is no overload.
    Failed,
    Overloaded,
    /// An overload of a key that had been overloaded, which may be that key's own fault.
    OverloadedAgain,
    /// The call was cancelled or suspended, which says nothing.
    Nothing,
}

impl Answer {
    #[inline]
    pub(super) fn is_success(self) -> bool {
        matches!(self, Self::Served | Self::ServedCall | Self::Recovered)
    }
}

/// A call in flight.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Call {
    pub(super) serial: u64,
    pub(super) started: Tick,
    pub(super) chain: Chain,
}

impl Call {
    /// What a new tuner would return for a call that begins now.
    #[inline]
    pub(crate) fn first(now: Tick) -> Self {
        Self { serial: 1, started: now, chain: Chain::default() }
    }

    /// A later call has a higher one.
    pub(crate) fn serial(self) -> u64 {
        self.serial
    }
}

/// The counts of all calls to one backend.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Calls {
    pub(super) in_flight: usize,
    pub(super) last_serial: u64,
    /// The serial of the latest call that reached the limit.
    pub(super) last_to_fill: u64,
}
