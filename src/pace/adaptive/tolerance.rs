//! Forgiving the overloads that do not depend on the load.
//!
//! A backend that is over its capacity stops refusing once the load is lowered. Overloads that go on at a much
//! lower load, and are independent of each other, are its *background*: broken objects, or a bad replica.
//!
//! To take a shared quota for a background is the worse mistake. That client takes the others' shares, until they
//! make it too. So where a quota is suspected, it goes by the rate of accepted calls, which a quota keeps up.

use super::chain::Chain;
use super::independence::Independence;
use crate::time::Tick;

/// Overloads are forgiven so many at once, and so many for each call accepted, without a background.
const BURST: f64 = 4.0;
const RATE: f64 = 0.04;
/// A background varies, so nearly twice as much is forgiven. At once, it is what so many calls would bring.
const MARGIN: f64 = 1.85;
const CALLS_IN_A_BURST: f64 = 110.0;
/// An outage gets so many calls before it is noticed.
const MOST_AT_ONCE: f64 = 36.0;
/// Overloads are counted in spans of this many accepted calls, or of two rounds if that is more. Calls that are
/// spaced are scarce, so there the overloads count too.
const SPAN: usize = 100;
/// From so many in a row on, overloads are more likely the load's, and are left out of a span.
const LONG_CHAIN: u8 = 3;
/// A limit or a rate is much lower at this share of its peak. A first background that may be a quota takes the second.
const MUCH_LOWER: f64 = 0.75;
const FAR_LOWER: f64 = 0.35;
/// The share of the way by which a span with the usual overloads lowers the peak rate.
const PEAK_RATE_STEP: f64 = 0.5;
/// The overloads for each call accepted that come of trying for more, at the most. Spacing takes twice that.
const COST_OF_RISES: f64 = 0.01;
/// A background of less seldom hits the call that a rise lets in.
const LEAST_BACKGROUND: f64 = 0.1;
/// A mistake about a background under the first does little harm. One over the second shows without a lower rate.
const SMALL_BACKGROUND: f64 = 0.07;
const LARGE_BACKGROUND: f64 = 0.2;
/// Where most calls are overloaded, the backend is short of something, and has no broken few.
const MOST_BACKGROUND: f64 = 1.1;
/// Overloads that fall to this share from one span to the next are those of clients that are still slowing down.
const FALLING: f64 = 0.7;
/// A background could hide refusals for the load. So it fades with each call, and has to show again. That takes
/// less evidence, up to so many times what it was at first.
const FADING: f64 = 0.99975;
const MOST_RENEWAL: f64 = 1.75;
/// A background explains a chain that it brings with this chance, if it is larger than known by the second number.
/// One that has yet to show at a lower load counts for at most the third.
const CHANCE_OF_CHAIN: f64 = 0.0015;
const UNKNOWN_SHARE: f64 = 0.025;
const MOST_UNPROVEN_SHARE: f64 = 0.2;
/// A smaller share of overloads is what clients that share a quota live with.
const LEAST_SHARE_TO_HOLD: f64 = 0.06;

#[derive(Debug, Default)]
pub(super) struct Tolerance {
    /// In overloads for each call accepted.
    background: f64,
    /// The overloads that have been forgiven, and that accepted calls have not yet made up for.
    debt: f64,
    span: Span,
    pub(super) independence: Independence,
    /// The highest limit and rate of late. They sink only while overloads keep within the background.
    peak: usize,
    peak_rate: f64,
    /// The overloads for each call accepted in the last span whose load was much lower.
    when_lower: Option<f64>,
    /// The background before it faded and was renewed.
    first_background: f64,
}

#[derive(Debug, Default)]
struct Span {
    began: Tick,
    accepted: usize,
    overloads: usize,
    highest_limit: usize,
    overloaded_at_minimum: bool,
}

/// The overloads of late have turned out to be background.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Finding {
    New,
    Renewed,
}

impl Tolerance {
    /// How many overloads are forgiven at once.
    pub(super) fn burst(&self) -> f64 {
        (BURST + CALLS_IN_A_BURST * self.background).min(MOST_AT_ONCE)
    }

    pub(super) fn has_background(&self) -> bool {
        self.background > LEAST_BACKGROUND
    }

    pub(super) fn has_any_background(&self) -> bool {
        self.background > COST_OF_RISES
    }

    /// In accepted calls a second.
    pub(super) fn peak_rate(&self) -> f64 {
        self.peak_rate
    }

    /// Whether a background may well have brought so many overloads in a row. One alone always may.
    pub(super) fn explains(&self, overloads: u8) -> bool {
        let known = self.background / (1.0 + self.background) + UNKNOWN_SHARE;
        let share = known.max(self.independence.most_background().min(MOST_UNPROVEN_SHARE));
        overloads < 2 || share.powi(overloads.into()) > CHANCE_OF_CHAIN
    }

    /// Whether a background is about to show at this rate, so that a lower one would be a waste.
    pub(super) fn is_low_enough(&self, rate: f64) -> bool {
        let test = &self.independence;
        let is_far_lower = rate < FAR_LOWER * self.peak_rate;
        (is_far_lower && test.is_likely() && test.share() > LEAST_SHARE_TO_HOLD)
            || (rate < self.peak_rate && test.is_proven() && !self.has_any_background())
    }

    /// Counts an overload, which came `at_minimum` if no lower limit could have spared it.
    pub(super) fn forgives(&mut self, chain: Chain, at_minimum: bool) -> bool {
        self.span.overloads += usize::from(chain.overloads < LONG_CHAIN);
        self.span.overloaded_at_minimum |= at_minimum;
        let forgives = self.debt + 1.0 <= self.burst();
        self.debt += f64::from(forgives);
        forgives
    }

    /// For when a quota is first suspected. What came before was not spaced, and so is no evidence against it.
    pub(super) fn restart_spans(&mut self, now: Tick) {
        (self.span, self.when_lower) = (Span { began: now, ..Span::default() }, None);
    }

    #[inline]
    pub(super) fn note_accepted(
        &mut self,
        limit: usize,
        suspects_quota: bool,
        now: Tick,
    ) -> Option<Finding> {
        self.debt = (self.debt - RATE - MARGIN * self.background).max(0.0);
        self.background *= FADING;
        self.span.accepted += 1;
        self.span.highest_limit = self.span.highest_limit.max(limit);
        let calls = self.span.accepted + if suspects_quota { self.span.overloads } else { 0 };
        if calls < SPAN.max(limit.saturating_mul(2)) {
            return None;
        }
        self.end_span(limit, suspects_quota, now)
    }

    fn end_span(&mut self, limit: usize, suspects_quota: bool, now: Tick) -> Option<Finding> {
        let span = std::mem::replace(&mut self.span, Span { began: now, ..Span::default() });
        let ratio = span.overloads as f64 / span.accepted as f64;
        // A paused clock gives spans that take no time.
        let rate = span.accepted as f64 / now.seconds_since(span.began).max(1e-6);
        let cost = if suspects_quota { 2.0 * COST_OF_RISES } else { COST_OF_RISES };
        let is_usual = ratio <= self.background + cost;
        let step = if is_usual { PEAK_RATE_STEP } else { 0.0 };
        self.peak_rate = rate.max(self.peak_rate + step * (rate - self.peak_rate));

        let (test, is_first) = (&self.independence, !self.has_any_background());
        let is_renewal = !is_first && ratio < MOST_RENEWAL * self.first_background;
        let may_be_quota = !is_renewal && !test.is_proven();
        let is_lower = if suspects_quota || (may_be_quota && ratio > SMALL_BACKGROUND) {
            rate <= self.peak_rate * if may_be_quota { FAR_LOWER } else { MUCH_LOWER }
                || (is_first && test.is_proven() && ratio > LARGE_BACKGROUND)
        } else {
            span.overloaded_at_minimum || span.highest_limit as f64 <= MUCH_LOWER * self.peak as f64
        };
        // A span can be usual by luck, so one alone must not make a slow fall look like none.
        // A rise that overshot within the span is no peak: three quarters of it may still be too much.
        self.peak = limit.max(if is_usual { self.peak.midpoint(limit) } else { self.peak });

        // One span could hold a fall of the capacity, so it takes two. While a background lasts, the
        // span that last showed it is the first of them, which spares a long stay at a low limit.
        if !is_lower || is_usual || ratio > MOST_BACKGROUND {
            self.when_lower.take_if(|_| is_first);
            return None;
        }
        let before = self.when_lower.replace(ratio)?;
        let is_independent = if suspects_quota { test.is_likely() } else { test.is_very_likely() };
        let is_shown = if is_renewal {
            !(suspects_quota && test.is_refuted())
        } else {
            is_independent && ratio >= FALLING * before
        };
        if !is_shown {
            return None;
        }
        (self.background, self.peak) = (ratio.min(before), limit);
        if is_renewal {
            return Some(Finding::Renewed);
        }
        self.first_background = ratio.max(before);
        Some(Finding::New)
    }
}
