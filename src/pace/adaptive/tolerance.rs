//! Forgiving the overloads that do not depend on the load.
//!
//! A backend that is over its capacity stops refusing once the limit is lowered. Overloads that go on
//! at a much lower limit, or at the minimum, are its *background*: broken objects, or a bad replica.

/// Overloads are forgiven so many at once, and so many for each call accepted, without a background.
const BURST: f64 = 4.0;
const RATE: f64 = 0.04;
/// A background varies, so nearly twice as much is forgiven. At once, it is what so many calls would bring.
const MARGIN: f64 = 1.85;
const CALLS_IN_A_BURST: f64 = 110.0;
/// An outage gets so many calls before it is noticed.
const MOST_AT_ONCE: f64 = 36.0;
/// Overloads are counted in spans of this many accepted calls, or of two rounds if that is more.
const SPAN: usize = 100;
/// A limit is much lower at this share of the last at which there were no more overloads than usual.
const MUCH_LOWER: f64 = 0.75;
/// The overloads for each call accepted that come of trying for more, at the most.
const COST_OF_RISES: f64 = 0.01;
/// A background of less seldom hits the call that a rise lets in.
const LEAST_BACKGROUND: f64 = 0.1;
/// Where most calls are overloaded, the backend is short of something, and has no broken few.
const MOST_BACKGROUND: f64 = 1.0;
/// A background could hide refusals for the load. So it fades with each call, and has to show again.
const FADING: f64 = 0.99975;

#[derive(Debug, Default)]
pub(super) struct Tolerance {
    /// In overloads for each call accepted.
    background: f64,
    /// The overloads that have been forgiven, and that accepted calls have not yet made up for.
    debt: f64,
    span: Span,
    /// The highest limit of late. It sinks only while overloads keep within the background.
    peak: usize,
    /// The overloads for each call accepted in the last span whose limit was much lower.
    when_lower: Option<f64>,
}

#[derive(Debug, Default)]
struct Span {
    accepted: usize,
    overloads: usize,
    highest_limit: usize,
    overloaded_at_minimum: bool,
}

impl Tolerance {
    /// How many overloads are forgiven at once.
    pub(super) fn burst(&self) -> f64 {
        (BURST + CALLS_IN_A_BURST * self.background).min(MOST_AT_ONCE)
    }

    pub(super) fn has_background(&self) -> bool {
        self.background > LEAST_BACKGROUND
    }

    /// Counts an overload, which came `at_minimum` if no lower limit could have spared it.
    pub(super) fn forgives(&mut self, limit: usize, at_minimum: bool) -> bool {
        self.span.overloads += 1;
        self.span.highest_limit = self.span.highest_limit.max(limit);
        self.span.overloaded_at_minimum |= at_minimum;
        let forgives = self.debt + 1.0 <= self.burst();
        self.debt += f64::from(forgives);
        forgives
    }

    /// Returns whether the overloads of late have turned out to be background.
    pub(super) fn note_accepted(&mut self, limit: usize) -> bool {
        self.debt = (self.debt - RATE - MARGIN * self.background).max(0.0);
        self.background *= FADING;
        self.span.accepted += 1;
        self.span.highest_limit = self.span.highest_limit.max(limit);
        self.span.accepted >= SPAN.max(limit.saturating_mul(2)) && self.end_span(limit)
    }

    fn end_span(&mut self, limit: usize) -> bool {
        let Span { accepted, overloads, highest_limit, overloaded_at_minimum } =
            std::mem::take(&mut self.span);
        let ratio = overloads as f64 / accepted as f64;
        let is_usual = ratio <= self.background + COST_OF_RISES;
        let is_lower =
            overloaded_at_minimum || highest_limit as f64 <= MUCH_LOWER * self.peak as f64;
        // A span can be usual by luck, so one alone must not make a slow fall look like none.
        // A rise that overshot within the span is no peak: three quarters of it may still be too much.
        self.peak = limit.max(if is_usual { self.peak.midpoint(limit) } else { self.peak });

        // One span could hold a fall of the capacity, so it takes two. While a background lasts, the
        // span that last showed it is the first of them, which spares a long stay at a low limit.
        if !is_lower || is_usual || ratio > MOST_BACKGROUND {
            self.when_lower.take_if(|_| self.background <= COST_OF_RISES);
        } else if let Some(before) = self.when_lower.replace(ratio) {
            (self.background, self.peak) = (ratio.min(before), limit);
            return true;
        }
        false
    }
}
