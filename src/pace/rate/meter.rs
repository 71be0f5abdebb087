//! What has been spent of one budget.

use super::bucket::Bucket;
use super::budget::{Kind, Rate};
use super::window::Window;
use crate::time::Tick;

/// What has been spent of one [`Rate`].
///
/// The rate is passed to each call, so that a million meters share one copy. It must be valid and
/// the same each time, and `now` must not go back.
#[derive(Debug, Clone)]
pub(crate) enum Meter {
    Bucket(Bucket),
    Window(Box<Window>),
}

impl Meter {
    /// A full budget.
    #[inline]
    pub(crate) fn new(rate: &Rate) -> Self {
        match rate.kind {
            Kind::Bucket => Self::Bucket(Bucket::default()),
            Kind::Window => Self::Window(Box::default()),
        }
    }

    /// The earliest moment, from `now` on, at which `weight` passes.
    #[inline(always)]
    pub(crate) fn ready_at(&self, rate: &Rate, weight: u32, now: Tick) -> Tick {
        let Some(room) = rate.burst.checked_sub(weight) else { return Tick::NEVER };
        match self {
            Self::Bucket(bucket) => bucket.spent_falls_to(room, rate, now),
            Self::Window(window) => window.spent_falls_to(room, rate, now),
        }
    }

    /// Spends `weight`, which [`ready_at`](Self::ready_at) has said passes now.
    #[inline(always)]
    pub(crate) fn charge(&mut self, rate: &Rate, weight: u32, now: Tick) {
        match self {
            Self::Bucket(bucket) => bucket.charge(rate, weight, now),
            Self::Window(window) => window.charge(rate, weight, now),
        }
    }
}

#[cfg(feature = "limit")]
impl Meter {
    /// Whether this is as good as a new meter.
    #[inline]
    pub(crate) fn is_full(&self, rate: &Rate, now: Tick) -> bool {
        self.ready_at(rate, rate.burst, now) == now
    }

    /// When the last of `backlog` requests of weight 1 would pass, if they began at `from`.
    pub(crate) fn backlog_clears_at(&self, rate: &Rate, backlog: u64, from: Tick) -> Tick {
        match self {
            Self::Bucket(bucket) => bucket.backlog_clears_at(rate, backlog, from),
            Self::Window(_) => {
                // Each request passes one period after the one that was `n` places ahead of it.
                let n = u64::from(rate.burst);
                let periods = backlog.saturating_sub(1) / n;
                let first_round = u32::try_from(backlog - periods * n).unwrap_or(rate.burst);
                let delay = rate.per.saturating_mul(u32::try_from(periods).unwrap_or(u32::MAX));
                self.ready_at(rate, first_round, from).after(delay)
            }
        }
    }

    /// Frees the memory of what no longer counts.
    pub(crate) fn forget_expired(&mut self, rate: &Rate, now: Tick) {
        if let Self::Window(window) = self {
            window.forget_expired(rate, now);
        }
    }

    /// How many whole requests could pass now.
    pub(crate) fn left(&mut self, rate: &Rate, now: Tick) -> u32 {
        self.forget_expired(rate, now);
        rate.burst.saturating_sub(match self {
            Self::Bucket(bucket) => bucket.spent(rate, now),
            Self::Window(window) => window.spent(),
        })
    }

    /// Charges or refunds, so that `wanted` requests could pass now, as far as the burst allows.
    pub(crate) fn set_left(&mut self, rate: &Rate, wanted: u32, now: Tick) {
        let (left, wanted) = (self.left(rate, now), wanted.min(rate.burst));
        match self {
            _ if wanted <= left => self.charge(rate, left - wanted, now),
            Self::Bucket(bucket) => bucket.refund(rate, wanted - left),
            Self::Window(window) => window.refund(window.spent() - (rate.burst - wanted)),
        }
    }

    /// Moves from the rate `old` to `new`, with no fresh burst for a meter that is in use.
    ///
    /// A window goes on counting what was spent. A bucket starts with what was left instead: a
    /// debt run up at a high rate could take days to pay at a low one.
    ///
    /// `hides_use` says that the meter shows less than was spent, so that being full earns nothing.
    pub(crate) fn change_rate(&mut self, old: &Rate, new: &Rate, now: Tick, hides_use: bool) {
        if !hides_use && self.is_full(old, now) {
            *self = Self::new(new);
            return;
        }
        match (&mut *self, new.kind) {
            (Self::Bucket(bucket), Kind::Bucket) => bucket.change_rate(old, new, now),
            (Self::Window(window), Kind::Window) => window.forget_expired(old, now),
            (Self::Bucket(bucket), Kind::Window) => {
                let hidden = if hides_use { new.burst.saturating_sub(old.burst) } else { 0 };
                let spent = bucket.spent(old, now).saturating_add(hidden);
                *self = Self::new(new);
                self.charge(new, spent, now);
            }
            (Self::Window(window), Kind::Bucket) => {
                window.forget_expired(old, now);
                let left = old.burst.saturating_sub(window.spent());
                *self = Self::new(new);
                self.charge(new, new.burst.saturating_sub(left), now);
            }
        }
    }
}
