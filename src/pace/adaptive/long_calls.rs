//! Noticing an outage behind no-ops that are too slow to be told from calls one by one.
//!
//! Such no-ops go on succeeding while the backend is away. What gives the outage away is that the long
//! successes stop, and about as many overloads come in their place. Either alone would not do: long
//! calls also stop when the work changes, and overloads also come from broken objects.

use std::time::Duration;

/// A success is long from this share of the typical time on.
const LONG_SHARE: f64 = 0.5;
/// Under this share it is tiny: further below than even calls with long tails often are.
const TINY_SHARE: f64 = 0.03;
/// So many long calls have to be missing, which chance does not explain.
const MISSING_IN_AN_OUTAGE: f64 = 24.0;
/// The overloads match the missing calls if neither are more than this many times the others.
const MISMATCH: f64 = 2.0;
/// The long calls may have stopped for good, beside a background. So it starts afresh after this many
/// overloads, which is over an hour of probes.
const MOST_PROBES: f64 = 1000.0;
/// The means are over about this many successes.
const MEMORY: u32 = 512;
/// The memory while overloads outnumber long successes. As an outage begins, thousands of no-ops can end
/// before the last long call does, and they must not become what is typical.
const MEMORY_IN_DOUBT: u32 = 1 << 17;
/// The weight of the last run in the balance, and the least balance at which overloads outnumber.
const TREND_STEP: f64 = 1.0 / 64.0;
const LEAST_SURPLUS: f64 = 0.002;

#[derive(Debug, Default)]
pub(super) struct LongCalls {
    /// The *typical time* is the second of these over the first.
    ///
    /// They are the means of a weight, and of that weight times the seconds, over recent successes. The weight is
    /// the root of the seconds, so that many no-ops count for little and one slow call not for too much.
    mean_weight: f64,
    mean_weighted_time: f64,
    /// The share of recent successes that were long.
    share: f64,
    successes: u32,
    /// The share of overloads among the latest runs, less that of long successes.
    balance: f64,
    since_last: Interval,
    are_refused: bool,
}

/// The runs since the last long success.
#[derive(Debug, Default)]
struct Interval {
    /// The share of long calls when it began.
    share: f64,
    /// How many of its runs would have been long at that share.
    expected: f64,
    overloads: f64,
    runs: f64,
}

impl LongCalls {
    /// Whether overloads have taken the place of the long calls.
    #[inline]
    pub(super) fn are_refused(&self) -> bool {
        self.are_refused
    }

    #[inline]
    pub(super) fn is_long(&self, time: Duration) -> bool {
        time.as_secs_f64() * self.mean_weight >= LONG_SHARE * self.mean_weighted_time
    }

    #[inline]
    pub(super) fn is_tiny(&self, time: Duration) -> bool {
        time.as_secs_f64() * self.mean_weight < TINY_SHARE * self.mean_weighted_time
    }

    #[inline]
    pub(super) fn reset(&mut self) {
        self.since_last = Interval { share: self.share, ..Interval::default() };
        self.are_refused = false;
    }

    #[inline]
    pub(super) fn note_success(&mut self, time: Duration) {
        let (is_long, seconds) = (self.is_long(time), time.as_secs_f64());
        self.balance += TREND_STEP * (-f64::from(is_long) - self.balance);
        let memory = if self.balance > LEAST_SURPLUS && self.successes > 0 {
            MEMORY_IN_DOUBT
        } else {
            self.successes = MEMORY.min(self.successes + 1);
            self.successes
        };
        let step = 1.0 / f64::from(memory);
        self.mean_weight += step * (seconds.sqrt() - self.mean_weight);
        self.mean_weighted_time += step * (seconds.sqrt() * seconds - self.mean_weighted_time);
        self.share += step * (f64::from(is_long) - self.share);
        if is_long { self.reset() } else { self.note_other_run() }
    }

    pub(super) fn note_overload(&mut self) {
        self.balance += TREND_STEP * (1.0 - self.balance);
        self.since_last.overloads += 1.0;
        self.note_other_run();
        if self.are_refused && self.since_last.overloads > MOST_PROBES {
            *self = Self::default();
        }
    }

    fn note_other_run(&mut self) {
        self.since_last.expected += self.since_last.share;
        self.since_last.runs += 1.0;
        let Interval { expected, overloads, runs, .. } = self.since_last;
        if expected >= MISSING_IN_AN_OUTAGE && !self.are_refused {
            self.reset();
            // Far more short successes than before mean that the calls have got faster.
            self.are_refused = (expected / MISMATCH..=expected * MISMATCH).contains(&overloads)
                && runs - overloads <= MISMATCH * (runs - expected);
        }
    }
}
