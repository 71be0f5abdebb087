//! The observer that turns a queue's runs into the calls of an adaptive concurrency.

use std::time::Duration;

use super::event::Event;
use crate::pace::adaptive::{Answer, Call, Tuner};
use crate::queue::outcome::{Outcome, Terms, Verdict};
use crate::queue::store::{IdMap, RunId, Seq};
use crate::time::Tick;

/// A run that stands aside is no call in flight, and that time is no part of its latency.
struct TunedRun {
    call: Option<Call>,
    was_overloaded: bool,
    /// It got its worker while calls were spaced, and so has waited for its turn.
    is_probe: bool,
}

pub(super) struct Tuning {
    pub(super) tuner: Tuner,
    runs: IdMap<TunedRun>,
    /// A bit for each of the last successes, set if its key had been overloaded before.
    recoveries: u8,
    /// The sequence number of the last probe that was refused, and the last such number to be taken.
    vacancy: Option<Seq>,
    last_taken: Option<Seq>,
}

impl Tuning {
    pub(super) fn new(tuner: Tuner) -> Self {
        Self { tuner, runs: IdMap::default(), recoveries: 0, vacancy: None, last_taken: None }
    }

    pub(super) fn observe(&mut self, event: Event, now: Tick) {
        match event {
            Event::Started { run, was_overloaded, .. } => {
                let (call, is_probe) = (Some(self.tuner.begin(now)), self.tuner.spaces_calls());
                self.runs.get_or_insert(run.get(), || TunedRun { call, was_overloaded, is_probe });
            }
            Event::SteppedAside { run } => {
                if let Some(call) = self.runs[run.get()].call.take() {
                    self.tuner.pause(call, now);
                }
            }
            Event::Returned { run, worked } => {
                let (run, is_probe) = (&mut self.runs[run.get()], self.tuner.spaces_calls());
                let call =
                    if is_probe { self.tuner.begin(now) } else { self.tuner.resume(worked, now) };
                (run.call, run.is_probe) = (Some(call), is_probe);
            }
            Event::Ended { run, terms, seq, .. } => {
                if let Some(TunedRun { call: Some(call), was_overloaded, .. }) =
                    self.runs.remove(run.get())
                {
                    self.end(call, terms, (was_overloaded, seq), now);
                }
            }
            Event::CameDue | Event::Withdrawn | Event::Delayed => {}
        }
    }

    /// Whether a run that has a worker may make a call. While calls are spaced only a probe may, and this
    /// makes it one if the next is due.
    pub(super) fn allow_call(&mut self, run: RunId, now: Tick) -> bool {
        if !self.tuner.spaces_calls() || self.runs[run.get()].is_probe {
            return true;
        }
        let is_due = self.tuner.next_start() <= now;
        if is_due {
            self.observe(Event::SteppedAside { run }, now);
            self.observe(Event::Returned { run, worked: Duration::ZERO }, now);
        }
        is_due
    }

    fn end(&mut self, call: Call, terms: Terms, (was_overloaded, seq): (bool, Seq), now: Tick) {
        // A key that is overloaded again may be broken. But where most successes are of keys that had
        // been overloaded, that sets no key apart.
        let is_suspect = was_overloaded && self.recoveries.count_ones() <= u8::BITS / 2;
        let answer = match (terms.outcome, terms.verdict) {
            (outcome, _) if outcome.is_overload() && is_suspect => Answer::OverloadedAgain,
            (outcome, _) if outcome.is_overload() => Answer::Overloaded,
            (Outcome::Panic | Outcome::Cancelled, _) => Answer::Nothing,
            (Outcome::GiveUp | Outcome::Error, _) | (_, Verdict::Failure) => Answer::Failed,
            (_, Verdict::Undecided) => Answer::Undecided,
            (_, Verdict::Success) => Answer::Served,
        };
        self.tuner.end(call, answer, now);
        if answer == Answer::Served {
            self.recoveries = self.recoveries << 1 | u8::from(was_overloaded);
        }
        // A number is taken over only once, so that newcomers cannot keep the wait queue from its probes.
        if terms.outcome.is_overload() && self.tuner.is_in_outage() {
            self.vacancy = Some(seq).filter(|_| self.last_taken != Some(seq));
        }
    }

    /// A sequence number at the head of the wait queue, for a key that comes due in an outage and has not been
    /// overloaded. What looks like an outage may be a long wait queue of broken keys.
    pub(super) fn take_vacancy(&mut self) -> Option<Seq> {
        let seq = self.vacancy.take().filter(|_| self.tuner.is_in_outage())?;
        Some(*self.last_taken.insert(seq))
    }
}
