//! A token bucket, kept as the moment at which it is full again.
//!
//! Time is counted in steps of `1 / refill` nanoseconds. A token then takes exactly as many steps
//! as `per` has nanoseconds, so nothing is rounded and nothing drifts. A `Duration` has 94 bits and
//! a count 32, so their products fit in a `u128`.

use super::budget::Rate;
use crate::time::Tick;

#[derive(Debug, Clone, Copy, Default)]
// The natural alignment of a `u128` would pad every key of a throttle.
#[repr(Rust, packed(8))]
pub(crate) struct Bucket {
    full_at: u128,
}

impl Bucket {
    /// The earliest moment, from `now` on, at which at most `tokens` are missing.
    #[inline]
    pub(super) fn spent_falls_to(&self, tokens: u32, rate: &Rate, now: Tick) -> Tick {
        let at = self.full_at.saturating_sub(cost(tokens, rate));
        if at <= steps(now, rate) {
            return now;
        }
        moment(at, rate)
    }

    #[inline]
    pub(super) fn charge(&mut self, rate: &Rate, weight: u32, now: Tick) {
        self.full_at = self.full_at.max(steps(now, rate)) + cost(weight, rate);
    }
}

#[cfg(feature = "limit")]
impl Bucket {
    /// The tokens that are missing, counting one that is partly back.
    pub(super) fn spent(&self, rate: &Rate, now: Tick) -> u32 {
        u32::try_from(self.debt(rate, now).div_ceil(cost(1, rate))).unwrap_or(u32::MAX)
    }

    pub(super) fn backlog_clears_at(&self, rate: &Rate, backlog: u64, from: Tick) -> Tick {
        let backlog = cost(1, rate).saturating_mul(backlog.into());
        let full_at = self.full_at.max(steps(from, rate)).saturating_add(backlog);
        moment(full_at.saturating_sub(cost(rate.burst, rate)), rate).max(from)
    }

    /// Keeps the tokens that are left, as far as they fit.
    pub(super) fn change_rate(&mut self, old: &Rate, new: &Rate, now: Tick) {
        let left = cost(old.burst, old).saturating_sub(self.debt(old, now));
        let (old_token, new_token) = (cost(1, old), cost(1, new));
        // Without the part of a token, a rate that is set often enough would never refill.
        let part = (left % old_token).checked_mul(new_token).map_or(0, |part| part / old_token);
        let left = left / old_token * new_token + part;
        self.full_at = steps(now, new) + cost(new.burst, new).saturating_sub(left);
    }

    pub(super) fn refund(&mut self, rate: &Rate, tokens: u32) {
        self.full_at = self.full_at.saturating_sub(cost(tokens, rate));
    }

    fn debt(&self, rate: &Rate, now: Tick) -> u128 {
        self.full_at.saturating_sub(steps(now, rate))
    }
}

#[inline]
fn steps(moment: Tick, rate: &Rate) -> u128 {
    u128::from(moment.0) * u128::from(rate.refill)
}

/// The first moment at or after `steps`.
#[inline]
fn moment(steps: u128, rate: &Rate) -> Tick {
    u64::try_from(steps.div_ceil(rate.refill.into())).map_or(Tick::NEVER, Tick)
}

#[inline]
fn cost(tokens: u32, rate: &Rate) -> u128 {
    u128::from(tokens) * rate.per.as_nanos()
}
