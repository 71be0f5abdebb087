//! Why a request did not pass.

use std::error::Error;
use std::fmt;
use std::time::Duration;

/// A request that cannot pass yet. Nothing was charged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Throttled {
    pub(super) wait: Duration,
}

impl Throttled {
    /// How long to wait before asking again, as for `Action::requeue_after`. It is never zero.
    ///
    /// With nobody waiting it is exact, unless others spend the budget meanwhile. Behind waiters it
    /// is an estimate that counts their weight.
    pub fn wait(&self) -> Duration {
        self.wait
    }
}

impl fmt::Display for Throttled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "throttled: try again in {:?}", self.wait)
    }
}

impl Error for Throttled {}

/// A request that is heavier than its key's whole budget, so that no wait would help.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Overweight {
    pub(super) weight: u64,
    pub(super) burst: u32,
}

impl Overweight {
    /// What the request would have charged to the key.
    pub fn weight(&self) -> u64 {
        self.weight
    }

    /// The most that the key's rate admits at once: a bucket's `burst`, or a window's `n`.
    pub fn burst(&self) -> u32 {
        self.burst
    }
}

impl fmt::Display for Overweight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { weight, burst } = self;
        write!(f, "a weight of {weight} can never pass: the rate admits at most {burst} at once")
    }
}

impl Error for Overweight {}

/// Why a weighted request that does not wait was refused. Nothing was charged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ThrottleError {
    /// It can pass later.
    Throttled(Throttled),
    /// It can never pass.
    Overweight(Overweight),
}

impl From<Throttled> for ThrottleError {
    fn from(error: Throttled) -> Self {
        Self::Throttled(error)
    }
}

impl From<Overweight> for ThrottleError {
    fn from(error: Overweight) -> Self {
        Self::Overweight(error)
    }
}

impl fmt::Display for ThrottleError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Throttled(error) => error.fmt(f),
            Self::Overweight(error) => error.fmt(f),
        }
    }
}

impl Error for ThrottleError {}
