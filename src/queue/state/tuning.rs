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
    /// The sequence number of the last run that was refused, and the last such number that a newcomer took.
    vacancy: Option<Seq>,
    last_taken: Option<Seq>,
    /// It was its key's first overload. Only then may a retry take it, so that broken keys cannot stay ahead.
    is_open_to_retries: bool,
}

impl Tuning {
    pub(super) fn new(tuner: Tuner) -> Self {
        let runs = IdMap::default();
        Self { tuner, runs, vacancy: None, last_taken: None, is_open_to_retries: false }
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
            Event::Refused { run } => {
                let run = &mut self.runs[run.get()];
                let is_again = std::mem::replace(&mut run.was_overloaded, true);
                let answer = if is_again { Answer::OverloadedAgain } else { Answer::Overloaded };
                run.call.take().into_iter().for_each(|call| self.tuner.end(call, answer, now));
            }
            // A run that has lent its worker meanwhile got its call when it returned.
            Event::Repeated { run } => {
                self.runs[run.get()].call.get_or_insert_with(|| self.tuner.begin(now));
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
        let answer = match (terms.outcome, terms.verdict) {
            (outcome, _) if outcome.is_overload() && was_overloaded => Answer::OverloadedAgain,
            (outcome, _) if outcome.is_overload() => Answer::Overloaded,
            (Outcome::Panic | Outcome::Cancelled, _) => Answer::Nothing,
            (Outcome::GiveUp | Outcome::Error, _) | (_, Verdict::Failure) => Answer::Failed,
            (_, Verdict::Undecided) => Answer::Undecided,
            (_, Verdict::Success) if was_overloaded => Answer::Recovered,
            (_, Verdict::Success) => Answer::Served,
        };
        self.tuner.end(call, answer, now);
        if terms.outcome.is_overload() {
            self.is_open_to_retries = !was_overloaded && self.tuner.wants_retry();
            // A newcomer takes a number only once, so that newcomers cannot keep the wait queue from its probes.
            let is_wanted = self.is_open_to_retries || self.tuner.is_in_outage();
            self.vacancy = Some(seq).filter(|_| is_wanted && self.last_taken != Some(seq));
        }
    }

    #[inline]
    pub(super) fn has_vacancy(&self) -> bool {
        self.vacancy.is_some()
    }

    /// A sequence number at the head of the wait queue, for a key that comes due and whose run would tell the
    /// tuner something. A retry shows what a real call is like. A newcomer shows whether what looks like an
    /// outage is a long wait queue of broken keys.
    pub(super) fn take_vacancy(&mut self, was_overloaded: bool) -> Option<Seq> {
        if was_overloaded {
            return self.vacancy.take_if(|_| self.is_open_to_retries);
        }
        let seq = self.vacancy.take_if(|_| self.tuner.is_in_outage() || !self.is_open_to_retries);
        Some(*self.last_taken.insert(seq.filter(|_| self.tuner.is_in_outage())?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Adaptive;

    fn tuning() -> Tuning {
        Tuning::new(Tuner::new(Adaptive::between(1, 8), 8))
    }

    /// Plays one run of a second, which has this sequence number.
    fn run(tuning: &mut Tuning, outcome: Outcome, was_overloaded: bool, seq: Seq) {
        let call = tuning.tuner.begin(Tick::START);
        let end = Tick::START.after(Duration::from_secs(1));
        tuning.end(call, Terms::of(outcome), (was_overloaded, seq), end);
    }

    #[test]
    fn a_refused_key_keeps_its_place_for_one_retry_and_no_newcomer_takes_it() {
        let mut tuning = tuning();
        run(&mut tuning, Outcome::Overloaded, false, 5);
        assert_eq!(tuning.take_vacancy(false), None);
        assert_eq!(tuning.take_vacancy(true), Some(5));
        run(&mut tuning, Outcome::Overloaded, true, 6);
        assert_eq!(tuning.take_vacancy(true), None);
    }

    #[test]
    fn the_place_of_a_probe_lapses_with_the_outage() {
        let mut tuning = tuning();
        (1..=20).for_each(|seq| run(&mut tuning, Outcome::Overloaded, false, seq));
        assert!(tuning.tuner.is_in_outage() && tuning.has_vacancy());
        run(&mut tuning, Outcome::Done, false, 21);
        assert_eq!(tuning.take_vacancy(false), None);
        assert!(!tuning.has_vacancy());
    }
}
