//! A random addition to a delay.

use std::time::Duration;

use fastrand::Rng;

use crate::ConfigError;
use crate::time::nanos;

/// A random addition to each requeue and retry, so that keys which began together drift apart.
///
/// Jitter only ever lengthens a delay. The default is `Jitter::fraction(0.1)`.
///
/// It is meant for periodic work and retries. For state machines that move in lockstep, use
/// [`Action::advance`](crate::Action::advance): it gets the first keys through many times sooner,
/// and delays none.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Jitter(Spread);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Spread {
    Fraction(f64),
    UpTo(Duration),
    ForLoad { keys: usize, step_time: Duration, concurrency: usize },
}

impl Jitter {
    /// Adds nothing.
    pub const fn none() -> Self {
        Self::fraction(0.0)
    }

    /// Adds less than `fraction` times the delay, and so nothing to a delay of zero.
    ///
    /// A negative, infinite or NaN fraction is a [`ConfigError`] when the queue is built.
    pub const fn fraction(fraction: f64) -> Self {
        Self(Spread::Fraction(fraction))
    }

    /// Adds less than `max`, also to a delay of zero.
    pub const fn up_to(max: Duration) -> Self {
        Self(Spread::UpTo(max))
    }

    /// Adds less than `1.9 × keys × step_time / concurrency`, the spread that Metal3 found best
    /// for breaking lockstep between keys that step with `requeue`.
    ///
    /// The first keys finish 10 to 15% sooner, and the last one about a third later.
    /// A `concurrency` of zero is a [`ConfigError`] when the queue is built.
    pub const fn for_load(keys: usize, step_time: Duration, concurrency: usize) -> Self {
        Self(Spread::ForLoad { keys, step_time, concurrency })
    }

    #[inline]
    pub(crate) fn lengthen(&self, delay: Duration, rng: &mut Rng) -> Duration {
        // A cast from a float saturates.
        let spread = match self.0 {
            Spread::Fraction(_) if delay.is_zero() => return delay,
            Spread::Fraction(fraction) => (fraction * nanos(delay) as f64) as u64,
            Spread::UpTo(max) => nanos(max),
            Spread::ForLoad { keys, step_time, concurrency } => {
                (1.9 * keys as f64 * nanos(step_time) as f64 / concurrency as f64) as u64
            }
        };
        delay.saturating_add(random_below(Duration::from_nanos(spread), rng))
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        match self.0 {
            Spread::Fraction(fraction) if !(fraction.is_finite() && fraction >= 0.0) => {
                Err(ConfigError::new("jitter fraction", fraction, "be finite and not negative"))
            }
            Spread::ForLoad { concurrency: 0, .. } => {
                Err(ConfigError::new("jitter concurrency", 0, "be at least 1"))
            }
            _ => Ok(()),
        }
    }
}

impl Default for Jitter {
    fn default() -> Self {
        Self::fraction(0.1)
    }
}

/// Uniform in `[0, bound)`, or zero if that is empty.
pub(crate) fn random_below(bound: Duration, rng: &mut Rng) -> Duration {
    match nanos(bound) {
        0 => Duration::ZERO,
        bound => Duration::from_nanos(rng.u64(..bound)),
    }
}
