//! Spacing the calls to a backend that has a quota.
//!
//! No concurrency keeps to a quota: one call at a time may be too many, and calls that start together empty a
//! small bucket. So the pacer keeps a *gap* between starts, and takes the overloads in place of the ceiling. Each
//! that counts widens the gap. A *run* of calls without one narrows it ever faster, until it is negligible.
//! Clients that share a quota are all refused, so they slow down together.
//!
//! A backend whose capacity has fallen looks like a quota at first, and a gap would leave much of it idle. So
//! spacing lasts for a *term*, and then the ceiling has another try. If that soon fails, the next term is longer.

use std::time::Duration;

use super::call::Call;
use crate::time::Tick;

/// The logarithm of the factor by which an overload widens the gap, and that under a heavy loss.
const MARGIN: f64 = 0.05;
const MARGIN_IF_HEAVY: f64 = 0.12;
const HEAVY_LOSS: f64 = 0.4;
/// An overload after a shorter run than this widens it by less. The last one has yet to take effect.
const SHORT_RUN: f64 = 4.0;
/// A run's mean gap counts as at most so many times its last, or a quota that has grown would take long to find.
const MOST_MEAN_GAP: f64 = 3.0;
/// The *patience* is the run that takes the margin back. It is so many times the usual run, and at least the
/// second number, or the third under a heavy loss. So a gap that does not make runs long is soon gone.
const PATIENCE_IN_RUNS: f64 = 3.5;
const LEAST_PATIENCE: f64 = 8.0;
const LEAST_PATIENCE_IF_HEAVY: f64 = 2.0;
/// It is at most the first number, plus the second times the gap in seconds to the power of the third. So a client
/// with a small share speeds up sooner than one with a large share, which evens them out.
const MOST_PATIENCE: (f64, f64, f64) = (25.0, 85.0, -0.6);
/// The weight of the last run in the usual one, and of the last call in the loss.
const RUN_SMOOTHING: f64 = 0.2;
const LOSS_SMOOTHING: f64 = 0.05;
/// A wide gap takes long to undo. So it is at most this share of the time since spacing began, within bounds.
const WIDEST_SHARE: f64 = 0.005;
const WIDEST: [f64; 2] = [1.5, 60.0];
/// A paused clock gives calls that take no time.
const NARROWEST: f64 = 1e-5;
/// A term ends early once a run has narrowed the gap to this share, and to the second share of a call's time.
const NEGLIGIBLE: f64 = 0.4;
const NEGLIGIBLE_OF_A_CALL: f64 = 0.5;
/// Or after so many calm calls, if they take the second number of seconds. A confirmed overload takes away the third.
const CALM_CALLS: u32 = 600;
const CALM_SECONDS: f64 = 100.0;
const CALM_CALLS_FOR_AN_OVERLOAD: u32 = 300;
/// The first and the longest term, in calls, and the factor from one to the next.
const TERMS: [u32; 2] = [100, 25_600];
const TERM_GROWTH: u32 = 32;
/// The gap is forgotten if the ceiling does without it for so many calls.
const CALLS_REMEMBERED: u32 = 500;
/// Timers are late by about this much, which must not add to each gap.
const SLACK: Duration = Duration::from_millis(2);

#[derive(Debug, Default)]
pub(super) struct Pacer {
    spacing: Option<Spacing>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum TermEnd {
    /// The quota may still be there.
    Expired,
    /// The gap has become negligible.
    Needless,
}

/// Gaps are in seconds.
#[derive(Debug, Default)]
struct Spacing {
    began: Tick,
    term: u32,
    /// Those accepted since the term began. Between terms they are at least `term`.
    calls: u32,
    /// When the run began, and its gap then.
    since: Tick,
    first_gap: f64,
    run: u32,
    sum_of_gaps: f64,
    usual_run: f64,
    /// The share of recent calls that widened the gap, and whether that was heavy when the run began.
    loss: f64,
    is_heavy: bool,
    calm_calls: u32,
    next_start: Tick,
    /// The serial of the call whose start set `next_start`.
    last_serial: u64,
}

impl Spacing {
    #[inline]
    fn is_in_term(&self) -> bool {
        self.calls < self.term
    }

    fn gap(&self) -> f64 {
        let (margin, least_patience) = match self.is_heavy {
            true => (MARGIN_IF_HEAVY, LEAST_PATIENCE_IF_HEAVY),
            false => (MARGIN, LEAST_PATIENCE),
        };
        let (base, factor, power) = MOST_PATIENCE;
        let patience = (PATIENCE_IN_RUNS * self.usual_run)
            .clamp(least_patience, base + factor * self.first_gap.powf(power));
        (self.first_gap * (-margin * (f64::from(self.run) / patience).powi(2)).exp()).max(NARROWEST)
    }

    fn begin_run(&mut self, gap: f64) {
        (self.first_gap, self.run, self.sum_of_gaps) = (gap, 0, 0.0);
    }

    /// A burst lets the gap get far too narrow before a call is refused, so the run's mean gap is widened.
    fn widen(&mut self, now: Tick) {
        let run = f64::from(self.run);
        let mean =
            ((self.sum_of_gaps + self.first_gap) / (run + 1.0)).min(MOST_MEAN_GAP * self.gap());
        self.loss += LOSS_SMOOTHING * (1.0 - self.loss);
        self.is_heavy = self.loss > HEAVY_LOSS;
        let margin = if self.is_heavy {
            MARGIN_IF_HEAVY
        } else {
            MARGIN * ((run + 1.0) / SHORT_RUN).min(1.0)
        };
        let widest = (WIDEST_SHARE * now.seconds_since(self.began)).clamp(WIDEST[0], WIDEST[1]);
        self.begin_run((mean * margin.exp()).min(widest));
        self.usual_run += RUN_SMOOTHING * (run - self.usual_run);
        (self.since, self.next_start) = (now, now.after(Duration::from_secs_f64(self.first_gap)));
    }
}

impl Pacer {
    #[inline]
    fn in_term(&self) -> Option<&Spacing> {
        self.spacing.as_ref().filter(|it| it.is_in_term())
    }

    #[inline]
    fn in_term_mut(&mut self) -> Option<&mut Spacing> {
        self.spacing.as_mut().filter(|it| it.is_in_term())
    }

    #[inline]
    pub(super) fn next_start(&self) -> Tick {
        self.in_term().map_or(Tick::START, |spacing| spacing.next_start)
    }

    #[inline]
    pub(super) fn is_spacing(&self) -> bool {
        self.in_term().is_some()
    }

    /// In a term, or soon after one.
    #[inline]
    pub(super) fn suspects_quota(&self) -> bool {
        self.spacing.is_some()
    }

    /// In calls a second. It is infinite unless they are spaced.
    pub(super) fn rate(&self) -> f64 {
        self.in_term().map_or(f64::INFINITY, |spacing| spacing.gap().recip())
    }

    /// It goes on from the last term's gap, or from the seconds that now lie between calls if those are more.
    pub(super) fn begin_term(&mut self, interval: f64, now: Tick) {
        let gap = interval.clamp(NARROWEST, WIDEST[0]);
        let new = Spacing { began: now, first_gap: gap, loss: HEAVY_LOSS, ..Spacing::default() };
        let spacing = self.spacing.get_or_insert(new);
        spacing.term = (TERM_GROWTH * spacing.term).clamp(TERMS[0], TERMS[1]);
        (spacing.calls, spacing.calm_calls) = (0, 0);
        spacing.widen(now);
        spacing.first_gap = spacing.first_gap.max(gap);
    }

    pub(super) fn end_term(&mut self) {
        if let Some(spacing) = self.in_term_mut() {
            spacing.term = spacing.calls;
        }
    }

    /// For when the overloads so far turn out to have been no quota's. The gap soon goes, unless others follow.
    pub(super) fn hurry(&mut self) {
        if let Some(spacing) = self.in_term_mut() {
            spacing.begin_run(spacing.gap());
            spacing.usual_run = 0.0;
        }
    }

    /// For when only the latest were none.
    pub(super) fn return_to(&mut self, rate: f64) {
        if let Some(spacing) = self.in_term_mut() {
            spacing.begin_run(spacing.gap().min(rate.recip()));
        }
    }

    #[inline]
    pub(super) fn note_start(&mut self, call: Call) {
        if let Some(spacing) = self.in_term_mut() {
            let due = spacing.next_start.clamp(call.started.before(SLACK), call.started);
            spacing.next_start = due.after(Duration::from_secs_f64(spacing.gap()));
            spacing.last_serial = call.serial;
        }
    }

    /// A no-op has used none of the quota, so the next call need not wait.
    pub(super) fn note_no_op(&mut self, call: Call) {
        if let Some(spacing) = self.in_term_mut().filter(|it| it.last_serial == call.serial) {
            spacing.next_start = call.started;
        }
    }

    /// Unless it `is_confirmed`, the next call starts at once, and shows whether the quota is used up.
    pub(super) fn note_overload(
        &mut self,
        call: Call,
        counts: bool,
        is_confirmed: bool,
        now: Tick,
    ) {
        // One that began under an earlier gap says nothing about this one.
        let Some(spacing) = self.in_term_mut().filter(|it| call.started >= it.since) else {
            return;
        };
        if counts {
            spacing.widen(now);
        }
        if counts && is_confirmed {
            spacing.calm_calls = spacing.calm_calls.saturating_sub(CALM_CALLS_FOR_AN_OVERLOAD);
        } else {
            spacing.next_start = now;
        }
    }

    /// Says if the call was the last of a term. Calls usually take `call_time` seconds.
    #[inline]
    pub(super) fn note_accepted(&mut self, call_time: f64) -> Option<TermEnd> {
        let spacing = self.spacing.as_mut()?;
        let was_in_term = spacing.is_in_term();
        spacing.calls += 1;
        if !was_in_term {
            self.spacing.take_if(|it| it.calls > it.term + CALLS_REMEMBERED);
            return None;
        }
        let gap = spacing.gap();
        spacing.sum_of_gaps += gap;
        (spacing.run, spacing.calm_calls) = (spacing.run + 1, spacing.calm_calls + 1);
        spacing.loss *= 1.0 - LOSS_SMOOTHING;
        let negligible = (NEGLIGIBLE * spacing.first_gap).min(NEGLIGIBLE_OF_A_CALL * call_time);
        let is_calm = spacing.calm_calls >= CALM_CALLS.max((CALM_SECONDS / gap) as u32);
        let end =
            if gap <= negligible.max(NARROWEST) { TermEnd::Needless } else { TermEnd::Expired };
        if end == TermEnd::Needless || is_calm {
            spacing.term = spacing.calls;
        }
        (!spacing.is_in_term()).then_some(end)
    }
}
