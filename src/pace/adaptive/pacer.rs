//! Spacing the calls to a backend whose quota is less than the minimum concurrency would use.
//!
//! No lower limit is left to try, so the rule limits the rate instead. It measures the quota from one
//! call that got through right after an overload to a later one: the quota was used up at both moments,
//! so what was accepted between them is what it allows. It then starts calls a little slower than that,
//! and speeds up until it is refused again or the spacing has become negligible.
//!
//! Overloads that have another cause can look like a quota. So the first spacing lasts only a few
//! calls, and the next lasts longer only if this one stopped the overloads.

use std::time::Duration;

use super::call::Call;
use super::probes::LONGEST_GAP;
use crate::time::Tick;

/// A measurement of the quota takes this many overloads.
const OVERLOADS_IN_A_SAMPLE: u32 = 6;
/// It is abandoned if more calls than this are accepted for each of them.
const MOST_ACCEPTED_PER_OVERLOAD: u32 = 10;
/// The logarithm of the factor by which a new gap exceeds the measured one.
const MARGIN: f64 = 0.1;
/// The fewest and the most calls in which the gap shrinks by that margin, and the factor between one
/// patience and the next.
const PATIENCE: [u32; 2] = [2, 256];
const PATIENCE_FACTOR: u32 = 4;
/// From this patience on, spacing has been seen to work. Below it, it is tried only while two calls in
/// three are refused, which a background of broken objects seldom does.
const PROVEN_PATIENCE: u32 = 32;
/// The gap has gone after three times the patience. The patience is remembered for so many calls more,
/// in which the next sample can be taken.
const CALLS_REMEMBERED: u32 = 32;
/// An overload is followed by this share of the gap. And spacing ends once the gap has shrunk to this share.
const SMALL_SHARE: f64 = 1.0 / 16.0;

#[derive(Debug, Default)]
pub(super) struct Pacer {
    sample: Option<Sample>,
    spacing: Option<Spacing>,
    /// When the first overloaded call since the last accepted one began.
    refused_since: Option<Tick>,
}

/// The calls since one that got through right after an overload.
#[derive(Debug)]
struct Sample {
    /// When that call began, plus the time since in which no call was wanted.
    since: Tick,
    accepted: u32,
    overloads: u32,
}

#[derive(Debug)]
struct Spacing {
    first_gap: Duration,
    /// The present gap, as a share of the first. It is zero once it has become negligible.
    share: f64,
    /// The calls in which the gap shrinks back to the measured one.
    patience: u32,
    accepted: u32,
    accepted_before_overload: Option<u32>,
    next_start: Tick,
    /// The serial of the call whose start set `next_start`.
    last_serial: u64,
}

impl Spacing {
    fn gap(&self) -> Duration {
        self.first_gap.mul_f64(self.share)
    }

    fn has_stopped_overloads(&self) -> bool {
        self.accepted_before_overload.is_none_or(|calls| calls >= self.patience / 2)
    }
}

impl Pacer {
    #[inline]
    pub(super) fn next_start(&self) -> Tick {
        self.spacing.as_ref().map_or(Tick::START, |spacing| spacing.next_start)
    }

    pub(super) fn is_spacing(&self) -> bool {
        self.spacing.as_ref().is_some_and(|it| it.share > 0.0)
    }

    /// For a call that began after a time `idle` in which it could have. That time says nothing of a quota.
    #[inline]
    pub(super) fn note_start(&mut self, call: Call, idle: Duration) {
        if let Some(sample) = &mut self.sample {
            sample.since = sample.since.after(idle);
        }
        if let Some(spacing) = &mut self.spacing {
            (spacing.next_start, spacing.last_serial) =
                (call.started.after(spacing.gap()), call.serial);
        }
    }

    /// A no-op has used none of the quota, so the next call need not wait.
    pub(super) fn note_no_op(&mut self, call: Call) {
        if let Some(spacing) = self.spacing.as_mut().filter(|it| it.last_serial == call.serial) {
            spacing.next_start = Tick::START;
        }
    }

    /// For an overload, which came `at_minimum` if no lower limit could have spared it.
    pub(super) fn note_overload(&mut self, call: Call, at_minimum: bool, now: Tick) {
        if let Some(spacing) = &mut self.spacing {
            spacing.accepted_before_overload.get_or_insert(spacing.accepted);
            spacing.next_start = now.after(spacing.gap().mul_f64(SMALL_SHARE));
        }
        if at_minimum || self.spacing.is_some() {
            self.refused_since.get_or_insert(call.started);
        }
        if let Some(sample) = &mut self.sample {
            sample.overloads = sample.overloads.saturating_add(1);
        }
    }

    #[inline]
    pub(super) fn note_accepted(&mut self, call: Call) {
        // The gap stays near the measured one for long, and then shrinks ever faster.
        self.spacing.take_if(|spacing| {
            spacing.accepted += 1;
            let progress = f64::from(spacing.accepted) / f64::from(spacing.patience);
            spacing.share = (-MARGIN * progress.powi(3)).exp();
            if spacing.share < SMALL_SHARE {
                spacing.share = 0.0;
            }
            spacing.accepted > 3 * spacing.patience + CALLS_REMEMBERED
        });
        self.sample.take_if(|sample| {
            sample.accepted = sample.accepted.saturating_add(1);
            sample.accepted / MOST_ACCEPTED_PER_OVERLOAD > sample.overloads
        });
        if let Some(refused_since) = self.refused_since {
            self.refused_since = None;
            self.note_quota_used_up(call, call.started.since(refused_since));
        }
    }

    /// For a call that got through after others had been refused for the time `refused_for`.
    fn note_quota_used_up(&mut self, call: Call, refused_for: Duration) {
        // That was an outage, and its length is no measure of a quota.
        if refused_for > 2 * LONGEST_GAP {
            self.sample = None;
        }
        match self.sample.take_if(|sample| sample.overloads >= OVERLOADS_IN_A_SAMPLE) {
            Some(sample) => self.space(call, sample),
            None => {
                _ = self.sample.get_or_insert(Sample {
                    since: call.started,
                    accepted: 0,
                    overloads: 0,
                })
            }
        }
    }

    /// Replaces the spacing by one at the rate of the sample, or by none if that shows no quota.
    fn space(&mut self, call: Call, sample: Sample) {
        let patience = self.spacing.take().map_or(0, |last| match last.has_stopped_overloads() {
            true => last.patience * PATIENCE_FACTOR,
            false => last.patience / PATIENCE_FACTOR,
        });
        let interval = call.started.since(sample.since) / sample.accepted;
        let is_mostly_refused = sample.overloads / 2 >= sample.accepted;
        if interval > LONGEST_GAP || (patience < PROVEN_PATIENCE && !is_mostly_refused) {
            return;
        }
        let first_gap = interval.mul_f64(MARGIN.exp());
        self.spacing = Some(Spacing {
            first_gap,
            share: 1.0,
            patience: patience.clamp(PATIENCE[0], PATIENCE[1]),
            accepted: 0,
            accepted_before_overload: None,
            next_start: call.started.after(first_gap),
            last_serial: call.serial,
        });
    }
}
