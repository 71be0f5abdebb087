//! Noticing an outage behind no-ops that are too slow to be told from calls one by one.
//!
//! Such no-ops go on succeeding while the backend is away. What gives the outage away is that the long
//! successes stop, and about as many overloads come in their place. Either alone would not do: long
//! calls also stop when the work changes, and overloads also come from broken objects. Those that came
//! while long calls still succeeded have taken the place of none, so only the rest count.

use std::time::Duration;

use crate::time::Tick;

/// A success is long from this share of the typical time on.
const LONG_SHARE: f64 = 0.5;
/// So many long calls have to be missing, which chance does not explain.
const MISSING_IN_AN_OUTAGE: f64 = 24.0;
/// They must also be so many standard deviations of the usual overloads, or those could match them by chance.
const DEVIATIONS: f64 = 10.0;
/// Their usual share is itself an estimate, so up to this many times as many still count as usual.
const NEARLY_USUAL: f64 = 1.6;
/// The overloads match the missing calls if neither are more than this many times the others.
const MISMATCH: f64 = 2.0;
/// The long calls may have stopped for good just as a background began. So it starts afresh after this
/// many overloads, which is over an hour of probes.
const MOST_PROBES: u32 = 1000;
/// That shrinks to 25 minutes if the refused keys get through.
const PROBES_FOR_A_RECOVERY: u32 = 6;
/// The means are over about this many successes.
const MEMORY: u32 = 512;
/// In runs. An error in the share of overloads would pass for overloads in the place of long calls.
const MEMORY_OF_OVERLOADS: u32 = 2048;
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
    /// The share of unusual overloads among the latest runs, less that of long successes.
    balance: f64,
    overloads: OverloadShare,
    since_last: Interval,
    /// The overloads since the long calls were found to be refused, if they are.
    probes: Option<u32>,
}

/// The share of runs that are overloaded.
#[derive(Debug, Default)]
struct OverloadShare {
    recent: f64,
    runs: u32,
    /// What `recent` was at some time. It becomes `usual` once a long call that began later succeeds, which
    /// shows that it holds no part of an outage.
    noted: (f64, Tick),
    usual: f64,
}

impl OverloadShare {
    #[inline]
    fn note_run(&mut self, is_overload: bool) {
        self.runs = MEMORY_OF_OVERLOADS.min(self.runs + 1);
        self.recent += (f64::from(is_overload) - self.recent) / f64::from(self.runs);
    }

    #[inline]
    fn note_long_success(&mut self, started: Tick, now: Tick) {
        if started >= self.noted.1 {
            (self.usual, self.noted) = (self.noted.0, (self.recent, now));
        }
    }
}

/// The runs since the last long success, or the last verdict.
#[derive(Debug, Default)]
struct Interval {
    /// The share of long calls among the runs when it began.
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
        self.probes.is_some()
    }

    #[inline]
    pub(super) fn is_long(&self, time: Duration) -> bool {
        time.as_secs_f64() * self.mean_weight >= LONG_SHARE * self.mean_weighted_time
    }

    /// For when the backend has shown that it is there.
    #[inline]
    pub(super) fn reset(&mut self) {
        self.begin_interval();
        self.probes = None;
    }

    #[inline]
    pub(super) fn note_success(&mut self, time: Duration, now: Tick) {
        let (is_long, seconds) = (self.is_long(time), time.as_secs_f64());
        self.note_run(false, is_long);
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
        if is_long {
            self.overloads.note_long_success(now.before(time), now);
            self.reset();
        } else {
            self.extend_interval();
        }
    }

    /// For a refused key that has got through with a short run. That may have been a no-op, so it takes many.
    pub(super) fn note_short_recovery(&mut self) {
        self.probes = self.probes.map(|probes| probes + PROBES_FOR_A_RECOVERY);
    }

    /// One that `is_repeated` may be a broken key's. It begins no outage, but is a probe of one.
    pub(super) fn note_overload(&mut self, is_repeated: bool) {
        match &mut self.probes {
            Some(MOST_PROBES..) => return *self = Self::default(),
            Some(probes) => *probes += 1,
            None if is_repeated => return,
            None => {}
        }
        self.note_run(true, false);
        self.since_last.overloads += 1.0;
        self.extend_interval();
    }

    #[inline]
    fn note_run(&mut self, is_overload: bool, is_long: bool) {
        self.overloads.note_run(is_overload);
        let surplus = f64::from(is_overload) - self.overloads.usual - f64::from(is_long);
        self.balance += TREND_STEP * (surplus - self.balance);
    }

    #[inline]
    fn begin_interval(&mut self) {
        let share = self.share * (1.0 - self.overloads.usual);
        self.since_last = Interval { share, ..Interval::default() };
    }

    fn extend_interval(&mut self) {
        self.since_last.expected += self.since_last.share;
        self.since_last.runs += 1.0;
        let Interval { expected, overloads, runs, .. } = self.since_last;
        let usual = self.overloads.usual * runs;
        if expected < MISSING_IN_AN_OUTAGE.max(DEVIATIONS * usual.sqrt()) {
            return;
        }
        self.begin_interval();
        let are_matched =
            (expected / MISMATCH..=expected * MISMATCH).contains(&(overloads - usual));
        // Far more short successes than before mean that the calls have got faster.
        let have_got_faster = runs - overloads > MISMATCH * (runs - usual - expected);
        if overloads < NEARLY_USUAL * usual {
            self.probes = None;
        } else if are_matched && !have_got_faster {
            self.probes.get_or_insert(0);
        }
    }
}
