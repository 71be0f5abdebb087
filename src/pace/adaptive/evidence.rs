//! Whether the backend is there, judged by how calls end and how long they take.
//!
//! It counts the *streak*: the overloads since the backend last showed that it is there. Other ends
//! earn points towards that proof, and an overload takes them all away. One success is enough, but a
//! no-op earns little, since it succeeds in an outage too.

use std::time::Duration;

use super::call::Answer;
use super::long_calls::LongCalls;

/// The points that prove the backend to be there. A success earns them all.
const PROOF: u32 = 512;
const POINTS_FOR_A_FAILURE: u32 = PROOF / 16;
/// No-ops are no sign of room in the backend. But they may be its fastest calls, so a few count.
const NO_OPS_FOR_A_CALL: u8 = 32;
/// A run under the first time may always be a no-op, and one over the second only by [`LongCalls`].
const LONGEST_NO_OP: [Duration; 2] = [Duration::from_micros(250), Duration::from_millis(50)];
/// The usual time is the mean of about this many successes.
const SUCCESSES_REMEMBERED: u32 = 256;
/// The memory during a streak. The no-ops of an outage must not soon become what is usual, but they may
/// be calls that have got faster.
const SUCCESSES_REMEMBERED_IN_A_STREAK: u32 = 8192;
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
    /// In seconds.
    usual_time: f64,
    successes: u32,
    last_overload_time: Option<Duration>,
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

    /// Whether a run that was no overload is too short to have reached the backend.
    ///
    /// A refusal is a trip to the backend and back, but it can be slower than a success. So a no-op is
    /// shorter than both, or else far shorter than the long calls. Once those are seen to be refused,
    /// anything shorter than they are is a no-op.
    #[inline]
    pub(super) fn is_no_op(&self, time: Duration) -> bool {
        let Some(overload_time) = self.last_overload_time else { return false };
        let is_short = time < LONGEST_NO_OP[0]
            || (time < LONGEST_NO_OP[1] && time.as_secs_f64() < self.usual_time / 2.0);
        (is_short && time < overload_time)
            || self.long_calls.is_tiny(time)
            || (self.long_calls.are_refused() && !self.long_calls.is_long(time))
    }

    #[inline]
    pub(super) fn note_end(&mut self, answer: Answer, time: Duration, is_no_op: bool) {
        self.points += match answer {
            Answer::Overloaded | Answer::OverloadedAgain => {
                if answer == Answer::Overloaded {
                    self.streak = self.streak.saturating_add(1);
                    self.long_calls.note_overload();
                }
                (self.points, self.last_overload_time) = (0, Some(time));
                return;
            }
            Answer::Nothing => 0,
            // Slow no-ops earn more, so that the proof does not take long if they are calls after all.
            _ if is_no_op => {
                (time.div_duration_f64(LONGEST_NO_OP[1]) as u32).clamp(1, POINTS_FOR_A_FAILURE)
            }
            Answer::Undecided | Answer::Failed => POINTS_FOR_A_FAILURE,
            Answer::Served | Answer::ServedCall => PROOF,
        };
        if self.points >= PROOF {
            (self.streak, self.points) = (0, 0);
            if self.long_calls.are_refused() {
                self.long_calls.reset();
            }
        }
        if matches!(answer, Answer::Served | Answer::ServedCall) {
            self.successes = SUCCESSES_REMEMBERED.min(self.successes + 1);
            let memory =
                if self.streak == 0 { self.successes } else { SUCCESSES_REMEMBERED_IN_A_STREAK };
            self.usual_time += (time.as_secs_f64() - self.usual_time) / f64::from(memory);
        }
        if answer == Answer::Served {
            self.long_calls.note_success(time);
        }
    }

    /// Whether an end that was no overload counts as a call that the backend accepted.
    #[inline]
    pub(super) fn counts_as_call(&mut self, is_no_op: bool) -> bool {
        if !is_no_op {
            return true;
        }
        self.uncounted_no_ops = (self.uncounted_no_ops + 1) % NO_OPS_FOR_A_CALL;
        self.uncounted_no_ops == 0
    }
}
