//! The state machine, which passes each call to the parts of the rule and combines their limits.

use std::time::Duration;

use super::bounds::Adaptive;
use super::call::{Answer, Call, Calls};
use super::ceiling::Ceiling;
use super::evidence::Evidence;
use super::pacer::Pacer;
use super::probes::Probes;
use super::search::Search;
use super::tolerance::Tolerance;
use crate::time::Tick;

/// After this many overloads in a row, beyond those that are forgiven, the backend seems to be down.
const OUTAGE_STREAK: f64 = 4.0;

/// The fields that every call writes come first, so that threads pass few cache lines between them.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Tuner {
    calls: Calls,
    last_end: Tick,
    tolerance: Tolerance,
    evidence: Evidence,
    bounds: Adaptive,
    search: Search,
    ceiling: Ceiling,
    outage: Option<Probes>,
    pacer: Pacer,
}

impl Tuner {
    /// The bounds must be valid.
    pub(crate) fn new(bounds: Adaptive, start: usize) -> Self {
        let search = Search::new(bounds.clamp(start));
        let (ceiling, tolerance, evidence, pacer, calls, last_end) = Default::default();
        Self { bounds, search, ceiling, tolerance, evidence, outage: None, pacer, calls, last_end }
    }

    #[inline]
    pub(crate) fn limit(&self) -> usize {
        self.search.level().min(self.ceiling.limit()).max(self.bounds.min)
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.calls.in_flight
    }

    pub(crate) fn has_room(&self) -> bool {
        self.calls.in_flight < self.limit()
    }

    /// Whether it has reached its limit or seen an overload.
    pub(crate) fn has_learnt(&self) -> bool {
        self.calls.last_to_fill > 0 || self.evidence.has_seen_overload()
    }

    /// Whether overloads keep the limit or the rate lower than it would be.
    pub(crate) fn is_held_back(&self) -> bool {
        self.ceiling.limit() < self.search.level() || self.pacer.is_spacing()
    }

    /// No call may begin before this. It lies ahead only while [calls are spaced](Self::spaces_calls).
    #[inline]
    pub(crate) fn next_start(&self) -> Tick {
        self.outage.as_ref().map_or(Tick::START, Probes::next).max(self.pacer.next_start())
    }

    /// Whether calls have to wait for `next_start`: in an outage, or under a small quota.
    #[inline]
    pub(crate) fn spaces_calls(&self) -> bool {
        self.outage.is_some() || self.pacer.is_spacing()
    }

    pub(crate) fn is_in_outage(&self) -> bool {
        self.outage.is_some()
    }

    /// Forgets what has been learnt, and starts from `limit`.
    pub(crate) fn restart_at(&mut self, limit: usize) {
        *self = Self { calls: self.calls, ..Self::new(self.bounds, limit) };
    }

    /// The caller has checked `has_room` and `next_start`.
    pub(crate) fn begin(&mut self, now: Tick) -> Call {
        let idle_since =
            if self.calls.in_flight == 0 { self.last_end.max(self.next_start()) } else { now };
        let call = self.resume(Duration::ZERO, now);
        self.pacer.note_start(call, now.since(idle_since));
        if let Some(probes) = &mut self.outage {
            probes.note_start(call.serial, now);
        }
        call
    }

    /// Takes a call out of flight until it is resumed.
    pub(crate) fn pause(&mut self, call: Call, now: Tick) {
        if let Some(probes) = &mut self.outage {
            probes.note_pause(call.serial, now);
        }
        self.end(call, Answer::Nothing, now);
    }

    /// For a call that has taken `so_far`. It has not waited for `next_start`, so it is no probe.
    pub(crate) fn resume(&mut self, so_far: Duration, now: Tick) -> Call {
        self.calls.in_flight += 1;
        self.calls.last_serial += 1;
        if self.calls.in_flight >= self.limit() {
            self.calls.last_to_fill = self.calls.last_serial;
            self.ceiling.note_full(self.calls.last_serial);
        }
        Call { serial: self.calls.last_serial, started: now.before(so_far) }
    }

    /// Whether a call has taken so long that, if it is given up now, that is a timeout.
    pub(crate) fn is_overdue(&self, call: Call, now: Tick) -> bool {
        self.evidence.is_overdue(now.since(call.started))
    }

    /// For a call that has begun or been resumed, and has not been paused since.
    pub(crate) fn end(&mut self, call: Call, answer: Answer, now: Tick) {
        self.calls.in_flight -= 1;
        self.last_end = now;
        // Only a call during which the limit was reached says what that limit does.
        let (limit, was_limited) = (self.limit(), self.calls.last_to_fill >= call.serial);
        let (time, mut latency) = (now.since(call.started), None);
        let is_no_op = self.evidence.is_no_op(time);
        let at_minimum = limit == self.bounds.min && self.calls.in_flight < limit;
        self.evidence.note_end(answer, time, is_no_op);
        match answer {
            Answer::Overloaded => self.pacer.note_overload(call, at_minimum, now),
            Answer::OverloadedAgain => {}
            _ if is_no_op => self.pacer.note_no_op(call),
            _ => self.pacer.note_accepted(call),
        }
        match answer {
            Answer::Overloaded => self.note_overload(call, limit, at_minimum),
            Answer::Served | Answer::ServedCall | Answer::Undecided | Answer::Failed
                if !self.seems_down() =>
            {
                if self.is_in_outage() {
                    self.outage = None;
                    self.ceiling.skip_wait();
                }
                if self.evidence.counts_as_call(is_no_op) {
                    self.note_accepted(limit, was_limited);
                }
                latency = (was_limited && answer != Answer::Failed).then_some(time.as_secs_f64());
            }
            _ => {}
        }
        match (&mut self.outage, answer) {
            (Some(probes), Answer::Overloaded | Answer::OverloadedAgain) => {
                probes.note_overload(now)
            }
            (Some(probes), _) => probes.note_other_end(call.serial),
            (None, _) => {}
        }
        self.search.note_end(call.serial, latency, limit, self.calls, self.bounds);
    }

    /// Whether there have been too many overloads in a row for a backend that is merely full.
    fn seems_down(&self) -> bool {
        f64::from(self.evidence.streak()) >= self.tolerance.burst() + OUTAGE_STREAK
    }

    /// Each that is not forgiven lowers the limit by one, so a round in which a share is refused
    /// lowers it by that share.
    fn note_overload(&mut self, call: Call, limit: usize, at_minimum: bool) {
        let min = self.bounds.min;
        // Against a background, one refusal does not show that the backend is full.
        let shows_capacity = !self.tolerance.has_background() && !self.seems_down();
        if shows_capacity && self.ceiling.undo_trial(call.serial, min) {
            return;
        }
        let is_forgiven = self.tolerance.forgives(limit, at_minimum);
        if self.seems_down() {
            // Room that is not in use is no sign of what the backend takes.
            self.ceiling.lower_to(self.calls.in_flight.min(limit - 1).max(min));
            if self.limit() == min {
                self.outage.get_or_insert_with(Probes::new);
            }
        } else if !is_forgiven {
            self.ceiling.lower_to((limit - 1).max(min));
        }
        // No rise brought this about, so the next need not wait.
        if at_minimum {
            self.ceiling.skip_wait();
        }
    }

    fn note_accepted(&mut self, limit: usize, was_limited: bool) {
        let was_background = self.tolerance.note_accepted(limit);
        if was_background {
            self.ceiling.skip_wait();
        }
        if was_limited {
            self.ceiling.note_accepted(self.search.level());
        }
    }
}
