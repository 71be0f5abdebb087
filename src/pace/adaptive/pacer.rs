//! Spacing the calls to a backend whose quota no concurrency keeps to.
//!
//! A refusal is quick, so even one call at a time can ask far too often. While most calls are refused, the
//! rule measures the interval at which some get through, which is this client's share of the quota. It
//! then keeps a *gap* between calls. Overloads in a row widen the gap, and a *run* of calls without those
//! narrows it ever faster, until they return or it has become negligible.
//!
//! A client that slows down alone only leaves its share to the others. So it does not expect the
//! overloads to stop at once: the others are refused too, and follow. Overloads that have another cause
//! go on whatever the gap, so spacing is given up if even the widest does not stop them.

use std::time::Duration;

use super::call::Call;
use super::probes::LONGEST_GAP;
use crate::time::Tick;

/// Spacing begins once the overloads exceed this many for each call accepted, by the second number. A
/// background of broken objects seldom gets that far.
const LEAST_RATIO: f64 = 1.5;
const LEAST_SURPLUS: f64 = 16.0;
/// A lower limit may stop them, so it takes this surplus unless the second number came at the minimum.
const SURPLUS_ABOVE_THE_MINIMUM: f64 = 256.0;
const OVERLOADS_AT_THE_MINIMUM: u32 = 16;
/// A sample is abandoned once they fall so far short.
const MOST_SHORTFALL: f64 = 4.0;
/// Some overloads in a row show that the quota is used up. Until then the next call starts at once, and gets
/// through if they were a background. It takes as many as a background brings with this chance, within bounds.
const CHANCE_OF_STREAK: f64 = 0.001;
const STREAK: [u32; 2] = [2, 10];
/// The weight of the last accepted call in the background.
const BACKGROUND_STEP: f64 = 1.0 / 128.0;
/// The logarithm of the factor by which an overload widens the gap.
const MARGIN: f64 = 0.1;
/// The *patience* is the run that takes this margin back. It is so many times the usual run, within bounds.
/// So a gap that makes runs long is kept for long, and one that does not is gone after a few calls.
const PATIENCE_IN_RUNS: f64 = 2.0;
const PATIENCE: [f64; 2] = [2.0, 256.0];
/// It is also at most this, over the root of the gap in seconds. So a client with a small share speeds up
/// sooner than one with a large share, which evens them out.
const PATIENCE_AT_A_SECOND: f64 = 80.0;
/// The weight of the last run in the usual one.
const SMOOTHING: f64 = 0.25;
/// The narrowest and the widest gap, against the measured interval. The last client to slow down has
/// measured the shares of the others too.
const NARROWEST: f64 = 1.0 / 16.0;
const WIDEST: f64 = 8.0;
/// Spacing is given up after so many overloads at the widest gap.
const MOST_FUTILE: u32 = 64;

#[derive(Debug, Default)]
pub(super) struct Pacer {
    sample: Option<Sample>,
    spacing: Option<Spacing>,
    /// When the first overloaded call since the last accepted one began, unless calls are spaced.
    refused_since: Option<Tick>,
}

/// The calls since one that got through right after an overload. The quota was used up at that moment,
/// so what is accepted until the next such moment is what it allows.
#[derive(Debug, Default)]
struct Sample {
    /// When that call began, plus the time since in which no call was wanted.
    since: Tick,
    accepted: u32,
    overloads: u32,
    overloads_at_minimum: u32,
}

impl Sample {
    fn surplus(&self) -> f64 {
        f64::from(self.overloads) - LEAST_RATIO * f64::from(self.accepted)
    }

    fn shows_quota(&self) -> bool {
        let is_at_minimum = self.overloads_at_minimum >= OVERLOADS_AT_THE_MINIMUM;
        self.surplus() >= if is_at_minimum { LEAST_SURPLUS } else { SURPLUS_ABOVE_THE_MINIMUM }
    }
}

/// The interval and the gaps are in seconds.
#[derive(Debug, Default)]
struct Spacing {
    interval: f64,
    /// When the run began, and its gap then.
    since: Tick,
    first_gap: f64,
    run: u32,
    sum_of_gaps: f64,
    usual_run: f64,
    /// The overloads since the last two accepted calls in a row.
    streak: u32,
    /// Whether the last call was.
    was_accepted: bool,
    /// The streaks that were too short to show a quota, for each call accepted.
    background: f64,
    /// The overloads at the widest gap, less one for each at a narrower one.
    futile: u32,
    next_start: Tick,
    /// The serial of the call whose start set `next_start`.
    last_serial: u64,
}

impl Spacing {
    fn new(interval: Duration, last: Call, now: Tick) -> Self {
        let interval = interval.as_secs_f64();
        let mut spacing = Self { interval, since: now, ..Self::default() };
        spacing.widen(interval);
        spacing.note_start(last);
        spacing
    }

    fn gap(&self) -> f64 {
        // A gap far above the interval may come of the others' overloads, so it is the sooner tried again.
        let patience = (PATIENCE_IN_RUNS * self.usual_run)
            .min(PATIENCE[1] * self.interval / self.first_gap)
            .min(PATIENCE_AT_A_SECOND / self.first_gap.sqrt())
            .clamp(PATIENCE[0], PATIENCE[1]);
        self.first_gap * (-MARGIN * (f64::from(self.run) / patience).powi(3)).exp()
    }

    fn note_start(&mut self, call: Call) {
        self.next_start = call.started.after(Duration::from_secs_f64(self.gap()));
        self.last_serial = call.serial;
    }

    fn note_overload(&mut self, now: Tick) {
        (self.streak, self.was_accepted) = (self.streak + 1, false);
        if self.is_used_up() {
            self.end_run(now);
        } else {
            self.next_start = Tick::START;
        }
    }

    /// One accepted call does not end a streak, since the quota may have grown by one meanwhile.
    fn note_accepted(&mut self) {
        let ends_streak = std::mem::replace(&mut self.was_accepted, true);
        let was_background = ends_streak && self.streak > 0 && !self.is_used_up();
        self.background += BACKGROUND_STEP * (f64::from(was_background) - self.background);
        self.sum_of_gaps += self.gap();
        (self.run, self.streak) = (self.run + 1, if ends_streak { 0 } else { self.streak });
    }

    fn is_used_up(&self) -> bool {
        // A streak goes on if either of the next two calls is overloaded.
        let is_rare = || (2.0 * self.background).powf(self.streak.into()) < CHANCE_OF_STREAK;
        self.streak >= STREAK[1] || (self.streak >= STREAK[0] && is_rare())
    }

    /// A burst lets the gap get far too narrow before a call is refused, so the run's mean gap counts.
    fn end_run(&mut self, now: Tick) {
        let run = f64::from(self.run);
        self.widen((self.sum_of_gaps + self.first_gap) / (run + 1.0));
        self.usual_run += SMOOTHING * (run - self.usual_run);
        (self.since, self.run, self.sum_of_gaps) = (now, 0, 0.0);
    }

    fn widen(&mut self, gap: f64) {
        let widest = (WIDEST * self.interval).min(LONGEST_GAP.as_secs_f64());
        let gap = gap * MARGIN.exp();
        self.first_gap = gap.min(widest);
        self.futile = if gap > widest { self.futile + 1 } else { self.futile.saturating_sub(1) };
    }
}

impl Pacer {
    #[inline]
    pub(super) fn next_start(&self) -> Tick {
        self.spacing.as_ref().map_or(Tick::START, |spacing| spacing.next_start)
    }

    pub(super) fn is_spacing(&self) -> bool {
        self.spacing.is_some()
    }

    /// For a call that began after a time `idle` in which it could have. That time says nothing of a quota.
    #[inline]
    pub(super) fn note_start(&mut self, call: Call, idle: Duration) {
        if let Some(sample) = &mut self.sample {
            sample.since = sample.since.after(idle);
        }
        if let Some(spacing) = &mut self.spacing {
            spacing.note_start(call);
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
        match &mut self.spacing {
            // It began under an earlier gap, which has been widened since.
            Some(spacing) if call.started < spacing.since => {}
            Some(spacing) => spacing.note_overload(now),
            None => _ = self.refused_since.get_or_insert(call.started),
        }
        self.spacing.take_if(|spacing| spacing.futile > MOST_FUTILE);
        if let Some(sample) = &mut self.sample {
            sample.overloads = sample.overloads.saturating_add(1);
            sample.overloads_at_minimum =
                sample.overloads_at_minimum.saturating_add(at_minimum.into());
        }
    }

    #[inline]
    pub(super) fn note_accepted(&mut self, call: Call, now: Tick) {
        self.spacing.take_if(|spacing| {
            spacing.note_accepted();
            spacing.gap() < NARROWEST * spacing.interval
        });
        self.sample.take_if(|sample| {
            sample.accepted = sample.accepted.saturating_add(1);
            sample.surplus() < -MOST_SHORTFALL
        });
        // An earlier call shows nothing about the quota since.
        if let Some(refused_since) = self.refused_since.take_if(|since| *since <= call.started) {
            self.note_quota_used_up(call, call.started.since(refused_since), now);
        }
    }

    /// For a call that got through after others had been refused for the time `refused_for`.
    fn note_quota_used_up(&mut self, call: Call, refused_for: Duration, now: Tick) {
        // That was an outage, and its length is no measure of a quota.
        if refused_for > 2 * LONGEST_GAP {
            self.sample = None;
        }
        let Some(sample) = self.sample.take_if(|sample| sample.shows_quota()) else {
            self.sample.get_or_insert(Sample { since: call.started, ..Sample::default() });
            return;
        };
        let interval = call.started.since(sample.since) / sample.accepted;
        if !interval.is_zero() && interval < LONGEST_GAP {
            self.spacing = Some(Spacing::new(interval, call, now));
        }
    }
}
