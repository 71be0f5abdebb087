//! How long a key waits after a failure.

use std::time::Duration;

use crate::ConfigError;

/// How long a key waits after a failure. The default doubles from 5 ms up to 1000 s.
///
/// ```
/// use std::time::Duration;
/// use keylane::Backoff;
///
/// let backoff = Backoff::exponential(Duration::from_secs(1), Duration::from_secs(60));
/// assert_eq!(backoff.delay(3), Duration::from_secs(4));
/// assert_eq!(backoff.delay(1000), Duration::from_secs(60));
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backoff {
    base: Duration,
    cap: Duration,
}

impl Backoff {
    /// Waits `base` after the first failure, and twice as long after each further one, up to `cap`.
    ///
    /// A `base` of zero, which would retry in a hot loop, and a `cap` below `base` are a
    /// [`ConfigError`] when the queue is built.
    pub const fn exponential(base: Duration, cap: Duration) -> Self {
        Self { base, cap }
    }

    /// The wait after this many failures in a row, before jitter. It is zero after none.
    pub fn delay(&self, failures: u32) -> Duration {
        // This many doublings take one nanosecond past `Duration::MAX`.
        const SATURATING_DOUBLINGS: u32 = 95;

        let Some(doublings) = failures.checked_sub(1) else { return Duration::ZERO };
        let mut delay = self.base;
        for _ in 0..doublings.min(SATURATING_DOUBLINGS) {
            if delay >= self.cap {
                break;
            }
            delay = delay.saturating_mul(2);
        }
        delay.min(self.cap)
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        if self.base.is_zero() {
            return Err(ConfigError::new("backoff base", self.base, "be longer than zero"));
        }
        if self.cap < self.base {
            return Err(ConfigError::new("backoff cap", self.cap, "be at least the base"));
        }
        Ok(())
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self::exponential(Duration::from_millis(5), Duration::from_secs(1000))
    }
}
