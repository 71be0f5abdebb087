//! Time as a saturating integer, so that no `Duration` can panic or wrap.

#[cfg(test)]
pub(crate) mod manual;
#[cfg(not(test))]
mod runtime;

use std::time::Duration;

#[cfg(test)]
use manual as source;
#[cfg(not(test))]
use runtime as source;
#[cfg(any(feature = "queue", feature = "limit", feature = "batch"))]
pub(crate) use source::Alarm;
pub(crate) use source::Clock;

/// A moment, in nanoseconds since its [`Clock`] started. That spans 584 years.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(pub(crate) u64);

impl Tick {
    /// When the clock started: never later than now.
    pub(crate) const START: Self = Self(0);
    /// Whatever is too far away to count to.
    pub(crate) const NEVER: Self = Self(u64::MAX);

    #[inline]
    pub(crate) fn after(self, delay: Duration) -> Self {
        Self(self.0.saturating_add(nanos(delay)))
    }

    #[inline]
    pub(crate) fn before(self, time: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(time)))
    }

    /// For a metric. Zero if `earlier` is not earlier.
    #[inline]
    pub(crate) fn seconds_since(self, earlier: Self) -> f64 {
        self.0.saturating_sub(earlier.0) as f64 / 1e9
    }

    /// Zero if `earlier` is not earlier, and `Duration::MAX` for a moment that never comes.
    #[inline]
    pub(crate) fn since(self, earlier: Self) -> Duration {
        if self == Self::NEVER {
            Duration::MAX
        } else {
            Duration::from_nanos(self.0.saturating_sub(earlier.0))
        }
    }
}

/// A duration in the unit of [`Tick`], saturating.
#[inline]
pub(crate) fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}
