//! Whether the backend is there, judged by how calls end and how long they take.

use std::time::Duration;

use super::call::Answer;

/// So many ends with no overload between them show that the backend is there, as one success does:
/// of those that took the time of a call, and of those too short to have reached it.
const FAILURES_TO_CONVINCE: u32 = 16;
const NO_OPS_TO_CONVINCE: u32 = 512;
/// No-ops are no sign of room in the backend. But they may be its fastest calls, so a few count.
const NO_OPS_FOR_A_CALL: u8 = 32;
/// Whatever is usual, nothing shorter than the first reaches a backend, and no no-op takes the second.
const LONGEST_NO_OP: [Duration; 2] = [Duration::from_micros(250), Duration::from_millis(50)];
/// The usual time is the mean of about this many successes.
const SUCCESSES_REMEMBERED: u32 = 256;
/// The no-ops of an outage must not soon be what is usual. But they may be calls that have got faster.
const SUCCESSES_REMEMBERED_IN_DOUBT: u32 = 8192;
/// When a call is overdue, if none has succeeded yet.
const OVERDUE_AT_FIRST: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Evidence {
    /// The overloads since the backend was last seen to be there.
    streak: u32,
    /// What has been seen of it since the last overload, in no-ops.
    signs: u32,
    uncounted_no_ops: u8,
    usual_time: Duration,
    successes: u32,
    last_overload_time: Option<Duration>,
}

impl Evidence {
    pub(super) fn streak(&self) -> u32 {
        self.streak
    }

    pub(super) fn has_seen_overload(&self) -> bool {
        self.last_overload_time.is_some()
    }

    pub(super) fn is_overdue(&self, time: Duration) -> bool {
        time > if self.successes == 0 { OVERDUE_AT_FIRST } else { 2 * self.usual_time }
    }

    pub(super) fn note_end(&mut self, answer: Answer, time: Duration) {
        self.signs += match answer {
            Answer::Overloaded | Answer::OverloadedAgain => {
                self.streak = self.streak.saturating_add(u32::from(answer == Answer::Overloaded));
                (self.signs, self.last_overload_time) = (0, Some(time));
                return;
            }
            Answer::Nothing => 0,
            _ if self.is_no_op(time) => 1,
            Answer::Undecided | Answer::Failed => NO_OPS_TO_CONVINCE / FAILURES_TO_CONVINCE,
            Answer::Served => NO_OPS_TO_CONVINCE,
        };
        if self.signs >= NO_OPS_TO_CONVINCE {
            (self.streak, self.signs) = (0, 0);
        }
        if answer == Answer::Served {
            self.successes = SUCCESSES_REMEMBERED.min(self.successes + 1);
            let count =
                if self.streak == 0 { self.successes } else { SUCCESSES_REMEMBERED_IN_DOUBT };
            self.usual_time = (self.usual_time * (count - 1) + time) / count;
        }
    }

    /// Whether an end that was no overload counts as a call that the backend accepted.
    pub(super) fn counts_as_call(&mut self, time: Duration) -> bool {
        if !self.is_no_op(time) {
            return true;
        }
        self.uncounted_no_ops = (self.uncounted_no_ops + 1) % NO_OPS_FOR_A_CALL;
        self.uncounted_no_ops == 0
    }

    /// A refusal is a trip to the backend and back, but it can be slower than a success. So a no-op
    /// has to be shorter than both.
    fn is_no_op(&self, time: Duration) -> bool {
        time < (self.usual_time / 2).clamp(LONGEST_NO_OP[0], LONGEST_NO_OP[1])
            && self.last_overload_time.is_some_and(|overload| time < overload)
    }
}
