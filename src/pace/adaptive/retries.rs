//! What the runs of overloaded keys show. Only a queue knows which those are.
//!
//! A key that was refused still needs the backend. So its next success, a *recovery*, is a real call, and
//! recoveries tell how long calls take, whatever the no-ops around them.

use std::time::Duration;

/// So many recoveries give the time of a call. The mean is over about the second number.
const ENOUGH: u8 = 4;
const MEMORY: u8 = 16;
/// A run is shorter than a call from this factor and this many standard deviations on.
const SHORTER: f64 = 2.0;
const DEVIATIONS: f64 = 2.0;

#[derive(Debug, Default)]
pub(super) struct Retries {
    /// A bit for each of the last successes, set for a recovery.
    recent: u8,
    recoveries: u8,
    /// Of the logarithm of their seconds.
    mean: f64,
    variance: f64,
    shortest_call: Duration,
}

impl Retries {
    /// Whether a key that is overloaded again may be broken. Where most successes are recoveries, an earlier
    /// overload sets no key apart.
    pub(super) fn are_suspect(&self) -> bool {
        self.recent.count_ones() <= u8::BITS / 2
    }

    pub(super) fn have_succeeded(&self) -> bool {
        self.recoveries > 0
    }

    pub(super) fn know_calls(&self) -> bool {
        self.recoveries >= ENOUGH
    }

    /// Zero until it [is known](Self::know_calls).
    #[inline]
    pub(super) fn shortest_call(&self) -> Duration {
        self.shortest_call
    }

    #[inline]
    pub(super) fn note_success(&mut self, is_recovery: bool, time: Duration) {
        self.recent = self.recent << 1 | u8::from(is_recovery);
        if is_recovery {
            self.note_recovery(time);
        }
    }

    fn note_recovery(&mut self, time: Duration) {
        self.recoveries = MEMORY.min(self.recoveries + 1);
        // A paused clock gives times of zero.
        let deviation = time.as_secs_f64().max(1e-6).ln() - self.mean;
        let step = 1.0 / f64::from(self.recoveries);
        self.mean += step * deviation;
        self.variance = (1.0 - step) * (self.variance + step * deviation * deviation);
        if self.know_calls() {
            let margin = SHORTER.ln().max(DEVIATIONS * self.variance.sqrt());
            self.shortest_call = Duration::from_secs_f64((self.mean - margin).exp());
        }
    }
}
