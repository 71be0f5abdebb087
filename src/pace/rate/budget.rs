//! A budget of requests over time, as the user states it.

use std::fmt;
use std::time::Duration;

use crate::ConfigError;

/// A budget of requests over time: a token bucket or a sliding window.
///
/// Choose the kind that the backend enforces. A bucket lets a full burst through and then its
/// refill, so one span of `per` can see both. Only a window bounds every span.
///
/// A zero anywhere in a rate is a [`ConfigError`] where the rate is put to use.
///
/// ```
/// use std::time::Duration;
/// use keylane::Rate;
///
/// // Four writes a minute, and up to twelve at once after a quiet spell.
/// let writes = Rate::bucket(4, Duration::from_secs(60), 12);
/// // Never more than 3000 deletes in any half hour.
/// let deletes = Rate::window(3000, Duration::from_secs(30 * 60));
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rate {
    pub(super) kind: Kind,
    /// How much comes back in one `per`.
    pub(super) refill: u32,
    pub(super) per: Duration,
    /// The most that can pass at one moment.
    pub(super) burst: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Bucket,
    Window,
}

impl Rate {
    /// A token bucket that holds `burst` tokens, starts full, and gains `refill` tokens in each
    /// `per`, evenly spaced.
    pub const fn bucket(refill: u32, per: Duration, burst: u32) -> Self {
        Self { kind: Kind::Bucket, refill, per, burst }
    }

    /// A sliding window that admits at most `n` in any span of `per`.
    ///
    /// What passes at one moment is available again exactly `per` later. The window keeps 16 bytes
    /// for each moment of the last `per` at which something passed.
    pub const fn window(n: u32, per: Duration) -> Self {
        Self { kind: Kind::Window, refill: n, per, burst: n }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        if self.refill == 0 {
            let setting = match self.kind {
                Kind::Bucket => "rate refill",
                Kind::Window => "rate count",
            };
            return Err(ConfigError::new(setting, self.refill, "be at least 1"));
        }
        if self.per.is_zero() {
            return Err(ConfigError::new("rate period", self.per, "be longer than zero"));
        }
        if self.burst == 0 {
            return Err(ConfigError::new("rate burst", self.burst, "be at least 1"));
        }
        Ok(())
    }

    /// The heaviest request that can ever pass.
    #[cfg(feature = "limit")]
    #[inline]
    pub(crate) fn burst(&self) -> u32 {
        self.burst
    }

    /// A bucket with the same average rate and the same burst.
    #[cfg(feature = "limit")]
    pub(crate) fn as_bucket(&self) -> Self {
        Self { kind: Kind::Bucket, ..*self }
    }

    /// The average time between two requests at this rate, and never zero.
    #[cfg(feature = "limit")]
    pub(crate) fn spacing(&self) -> Duration {
        (self.per / self.refill).max(Duration::from_nanos(1))
    }
}

impl fmt::Debug for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, refill, per, burst } = self;
        match kind {
            Kind::Bucket => write!(f, "Rate::bucket({refill}, {per:?}, {burst})"),
            Kind::Window => write!(f, "Rate::window({refill}, {per:?})"),
        }
    }
}
