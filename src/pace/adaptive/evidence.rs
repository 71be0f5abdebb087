//! Whether the backend is there, judged by how calls end and how long they take.
//!
//! It counts the *streak*: the overloads since the backend last showed that it is there. Other ends
//! earn points towards that proof, and an overload takes them all away. One success is enough, but a
//! no-op earns little, since it succeeds in an outage too.

use std::time::Duration;

use super::call::Answer;
use super::long_calls::LongCalls;
use super::retries::Retries;
use crate::time::Tick;

/// The points that prove the backend to be there. A success earns them all.
const PROOF: u32 = 512;
const POINTS_FOR_A_FAILURE: u32 = PROOF / 16;
/// No-ops are no sign of room in the backend. But they may be its fastest calls, so a few count, and
/// fewer once recoveries have shown how long calls take.
const NO_OPS_FOR_A_CALL: [u8; 2] = [32, 128];
/// A run under the first time may always be a no-op, and one over the second only by [`LongCalls`].
const LONGEST_NO_OP: [Duration; 2] = [Duration::from_micros(250), Duration::from_millis(50)];
/// The usual time is the mean of about this many successes.
const SUCCESSES_REMEMBERED: u32 = 256;
/// The memory during a streak. The no-ops of an outage must not soon become what is usual, but they may
/// be calls that have got faster.
const SUCCESSES_REMEMBERED_IN_A_STREAK: u32 = 8192;
/// An overload that takes longer is a timeout, and no refusal.
const LONGEST_REFUSAL: Duration = Duration::from_secs(1);
/// Where no run is known to have been a call, an outage is certain once so many keys have been refused.
const KEYS_FOR_CERTAINTY: f64 = 450.0;
/// When a call is overdue, if none has succeeded yet.
const OVERDUE_AT_FIRST: Duration = Duration::from_secs(1);

/// The fields that every call writes come first, as in the tuner.
#[derive(Debug, Default)]
#[repr(C)]
pub(super) struct Evidence {
    streak: u32,
    /// Those earned since the last overload.
    points: u32,
    uncounted_no_ops: u8,
    /// A success has been long enough for a call, or come under a permit.
    has_seen_call: bool,
    /// A bit for each of the last successes, set for a no-op.
    no_ops: u8,
    /// In seconds.
    usual_time: f64,
    successes: u32,
    last_overload_time: Option<Duration>,
    retries: Retries,
    long_calls: LongCalls,
}

impl Evidence {
    /// Long calls that are refused count as an endless streak, since no-ops have kept the real one short.
    #[inline]
    pub(super) fn streak(&self) -> u32 {
        if self.long_calls.are_refused() { u32::MAX } else { self.streak }
    }

    pub(super) fn has_seen_overload(&self) -> bool {
        self.last_overload_time.is_some()
    }

    pub(super) fn is_overdue(&self, time: Duration) -> bool {
        match self.successes {
            0 => time > OVERDUE_AT_FIRST,
            _ => time.as_secs_f64() > 2.0 * self.usual_time,
        }
    }

    /// Whether several of the last successes were no-ops.
    fn has_no_ops(&self) -> bool {
        self.no_ops.count_ones() > 2
    }

    /// In seconds.
    pub(super) fn usual_time(&self) -> f64 {
        self.usual_time
    }

    /// Takes a repeated overload for an ordinary one, unless its key may be broken.
    #[inline]
    pub(super) fn judge(&self, answer: Answer) -> Answer {
        match answer {
            Answer::OverloadedAgain if !self.retries.are_suspect() => Answer::Overloaded,
            answer => answer,
        }
    }

    /// Whether all successes so far may have been no-ops, and every call refused.
    fn is_unproven(&self) -> bool {
        !(self.has_seen_call || self.retries.have_succeeded())
            && self.successes > 0
            && self.last_overload_time.is_some_and(|time| time < LONGEST_REFUSAL)
    }

    /// How sure an outage is, from 0 to 1. A fast backend with a few broken keys looks like one.
    pub(super) fn certainty(&self) -> f64 {
        if self.is_unproven() {
            (f64::from(self.streak) / KEYS_FOR_CERTAINTY).min(1.0)
        } else {
            1.0
        }
    }

    /// A recovery shows how long calls take, or that an outage in which other runs succeed is none.
    pub(super) fn wants_retry(&self, is_in_outage: bool) -> bool {
        if is_in_outage { self.has_no_ops() } else { !self.retries.know_calls() }
    }

    /// Whether no-ops take about half of the time or more.
    pub(super) fn has_slow_no_ops(&self) -> bool {
        self.has_no_ops()
            && self.retries.know_calls()
            && self.usual_time > 0.4 * self.retries.shortest_call().as_secs_f64()
    }

    /// Whether a no-op takes enough of the time to thin the calls out.
    pub(super) fn is_slow_no_op(&self, time: Duration) -> bool {
        time.as_secs_f64() > self.usual_time / 4.0
    }

    /// For a no-op. Some calls fall just short of the shortest that recoveries suggest.
    pub(super) fn is_far_from_a_call(&self, time: Duration) -> bool {
        !self.retries.know_calls() || time < self.retries.shortest_call() / 2
    }

    /// Whether a run that was no overload is too short to have reached the backend.
    ///
    /// A refusal is a trip to the backend and back, but it can be slower than a success. So a no-op is
    /// shorter than both, or else than the calls: those of recoveries, or the long ones that are being refused.
    #[inline]
    pub(super) fn is_no_op(&self, answer: Answer, time: Duration) -> bool {
        let Some(overload_time) = self.last_overload_time else { return false };
        let is_quick = time < LONGEST_NO_OP[1];
        let is_short =
            time < LONGEST_NO_OP[0] || (is_quick && time.as_secs_f64() < self.usual_time / 2.0);
        let is_beside_refused = self.long_calls.are_refused() && !self.long_calls.is_long(time);
        (is_short && time < overload_time)
            || match answer {
                Answer::ServedCall => false,
                Answer::Recovered => is_quick && is_beside_refused,
                _ => {
                    is_beside_refused
                        || time < self.retries.shortest_call()
                        || (is_quick && answer == Answer::Served && self.is_unproven())
                }
            }
    }

    #[inline]
    pub(super) fn note_end(&mut self, answer: Answer, time: Duration, is_no_op: bool, now: Tick) {
        self.points += match answer {
            Answer::Overloaded | Answer::OverloadedAgain => {
                let is_repeated = answer == Answer::OverloadedAgain;
                self.streak = self.streak.saturating_add(u32::from(!is_repeated));
                self.long_calls.note_overload(is_repeated);
                (self.points, self.last_overload_time) = (0, Some(time));
                return;
            }
            Answer::Nothing => 0,
            // Slow no-ops earn more, so that the proof does not take long if they are calls after all.
            _ if is_no_op => {
                (time.div_duration_f64(LONGEST_NO_OP[1]) as u32).clamp(1, POINTS_FOR_A_FAILURE)
            }
            Answer::Undecided | Answer::Failed => POINTS_FOR_A_FAILURE,
            Answer::Served | Answer::ServedCall | Answer::Recovered => PROOF,
        };
        if self.points >= PROOF {
            (self.streak, self.points) = (0, 0);
            if self.long_calls.are_refused() && answer == Answer::Recovered {
                // The calls may be short now, and must not be taken for no-ops again.
                self.long_calls = LongCalls::default();
            } else if self.long_calls.are_refused() {
                self.long_calls.reset();
            }
        }
        if answer.is_success() {
            self.no_ops = self.no_ops << 1 | u8::from(is_no_op);
            self.successes = SUCCESSES_REMEMBERED.min(self.successes + 1);
            let memory =
                if self.streak == 0 { self.successes } else { SUCCESSES_REMEMBERED_IN_A_STREAK };
            self.usual_time += (time.as_secs_f64() - self.usual_time) / f64::from(memory);
        }
        if answer == Answer::ServedCall {
            self.has_seen_call = true;
        } else if answer.is_success() {
            self.has_seen_call |= self.usual_time >= LONGEST_NO_OP[1].as_secs_f64();
            self.retries.note_success(answer == Answer::Recovered, time);
            self.long_calls.note_success(time, now);
            if answer == Answer::Recovered {
                self.long_calls.note_short_recovery();
            }
        }
    }

    /// Whether an end that was no overload counts as a call that the backend accepted.
    #[inline]
    pub(super) fn counts_as_call(&mut self, is_no_op: bool) -> bool {
        if !is_no_op {
            return true;
        }
        let for_a_call = NO_OPS_FOR_A_CALL[usize::from(self.retries.know_calls())];
        self.uncounted_no_ops = (self.uncounted_no_ops + 1) % for_a_call;
        self.uncounted_no_ops == 0
    }
}
