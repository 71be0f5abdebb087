//! The observer that turns a queue's runs into the calls of an adaptive concurrency.

use super::event::Event;
use super::outcome::{Outcome, Terms, Verdict};
use super::store::IdMap;
use crate::pace::adaptive::{Answer, Call, Tuner};
use crate::time::Tick;

/// A run that stands aside is no call in flight, and that time is no part of its latency.
struct TunedRun {
    call: Option<Call>,
    was_overloaded: bool,
}

pub(super) struct Tuning {
    pub(super) tuner: Tuner,
    runs: IdMap<TunedRun>,
}

impl Tuning {
    pub(super) fn new(tuner: Tuner) -> Self {
        Self { tuner, runs: IdMap::default() }
    }

    pub(super) fn hear(&mut self, event: Event, now: Tick) {
        match event {
            Event::Started { run, was_overloaded, .. } => {
                let call = Some(self.tuner.begin(now));
                self.runs.get_or_insert(run.get(), || TunedRun { call, was_overloaded });
            }
            Event::SteppedAside { run } => {
                if let Some(call) = self.runs[run.get()].call.take() {
                    self.tuner.end(call, Answer::Nothing, now);
                }
            }
            Event::Returned { run, worked } => {
                let (run, mut call) = (&mut self.runs[run.get()], self.tuner.begin(now));
                call.started = now.before(worked);
                run.call = Some(call);
            }
            Event::Ended { run, terms, .. } => {
                if let Some(TunedRun { call: Some(call), was_overloaded, .. }) =
                    self.runs.remove(run.get())
                {
                    self.tuner.end(call, answer(terms, was_overloaded), now);
                }
            }
            Event::CameDue | Event::Withdrawn | Event::Delayed => {}
        }
    }
}

fn answer(terms: Terms, was_overloaded: bool) -> Answer {
    match terms.outcome {
        outcome if outcome.is_overload() && was_overloaded => Answer::OverloadedAgain,
        outcome if outcome.is_overload() => Answer::Overloaded,
        Outcome::GiveUp | Outcome::Error => Answer::Nothing,
        _ if terms.verdict == Verdict::Failure => Answer::Nothing,
        _ => Answer::Served,
    }
}
