//! The state machine, which passes each call to the parts of the rule and combines their limits.

use std::time::Duration;

use super::bounds::Adaptive;
use super::call::{Answer, Call, Calls};
use super::ceiling::Ceiling;
use super::chain::{Chain, Vacancy};
use super::evidence::Evidence;
use super::pacer::{Pacer, TermEnd};
use super::probes::Probes;
use super::search::Search;
use super::tolerance::{Finding, Tolerance};
use crate::time::Tick;

/// After this many overloads in a row, beyond those that are forgiven, the backend seems to be down.
const OUTAGE_STREAK: f64 = 4.0;
/// A run that steps aside within this time has done so at once.
const NO_TIME: Duration = Duration::from_micros(100);
/// Beside slow no-ops the calls in flight vary by chance, so refusals bring the ceiling down sooner. To make up for
/// that, one of so many counts towards its next rise.
const SLOW_NO_OPS_FOR_A_CALL: u64 = 13;
/// A client that others have pushed aside judges a quota by this share of its peak rate, up to so many times its own.
const FAIR_SHARE_OF_PEAK: f64 = 0.5;
const MOST_PUSHED_ASIDE: f64 = 8.0;

/// The fields that every call writes come first, so that threads pass few cache lines between them.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Tuner {
    calls: Calls,
    vacancy: Vacancy,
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
        let (ceiling, tolerance, evidence, pacer, calls, vacancy) = Default::default();
        Self { bounds, search, ceiling, tolerance, evidence, outage: None, pacer, calls, vacancy }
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

    /// Whether the next run of a key that has been overloaded would tell it something, and should come soon.
    pub(crate) fn wants_retry(&self) -> bool {
        self.evidence.wants_retry(self.is_in_outage())
    }

    /// Forgets what has been learnt, and starts from `limit`.
    pub(crate) fn restart_at(&mut self, limit: usize) {
        *self = Self { calls: self.calls, ..Self::new(self.bounds, limit) };
    }

    /// The caller has checked `has_room` and `next_start`.
    pub(crate) fn begin(&mut self, now: Tick) -> Call {
        let call = self.resume(Duration::ZERO, now);
        self.pacer.note_start(call);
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
        Call {
            serial: self.calls.last_serial,
            started: now.before(so_far),
            chain: self.vacancy.take(now),
        }
    }

    /// Whether a call has taken so long that, if it is given up now, that is a timeout.
    pub(crate) fn is_overdue(&self, call: Call, now: Tick) -> bool {
        self.evidence.is_overdue(now.since(call.started))
    }

    /// For a call that has begun or been resumed, and has not been paused since.
    pub(crate) fn end(&mut self, call: Call, answer: Answer, now: Tick) {
        self.calls.in_flight -= 1;
        // Only a call during which the limit was reached says what that limit does.
        let (limit, was_limited) = (self.limit(), self.calls.last_to_fill >= call.serial);
        let (time, mut latency) = (now.since(call.started), None);
        let answer = self.evidence.judge(answer);
        let is_no_op = self.evidence.is_no_op(answer, time);
        self.evidence.note_end(answer, time, is_no_op, now);
        let says_nothing = matches!(answer, Answer::OverloadedAgain | Answer::Nothing);
        if answer == Answer::Overloaded {
            self.note_overload(call, limit, now);
        } else if says_nothing || is_no_op {
            // A run that steps aside at once has only passed its worker on. Behind a row of no-ops, however
            // quick, another call may have reached the backend first.
            let is_handover = answer == Answer::Nothing && time < NO_TIME;
            self.vacancy.pass_on(call.chain, is_handover || limit == self.bounds.min, now);
        } else if answer.is_success() {
            self.vacancy.note_success(now);
        }
        let is_overload = matches!(answer, Answer::Overloaded | Answer::OverloadedAgain);
        if is_no_op && !is_overload && self.evidence.is_far_from_a_call(time) {
            self.pacer.note_no_op(call);
        }
        if !is_overload && !says_nothing && !self.seems_down() {
            self.note_answer(call, is_no_op, (limit, was_limited), now);
            latency = (was_limited && answer != Answer::Failed).then_some(time.as_secs_f64());
        }
        match (&mut self.outage, answer) {
            (Some(probes), Answer::Overloaded | Answer::OverloadedAgain) => {
                probes.note_overload(self.evidence.certainty(), now)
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

    /// The calls a second that a client with a fair share would make, and at least those of one at a time.
    fn fair_rate(&self, limit: usize) -> f64 {
        let one_at_a_time = self.evidence.usual_time().recip();
        let own = self.pacer.rate().min(limit as f64 * one_at_a_time);
        let before = (FAIR_SHARE_OF_PEAK * self.tolerance.peak_rate()).min(MOST_PUSHED_ASIDE * own);
        own.max(before).max(one_at_a_time)
    }

    /// Each that is not forgiven lowers the limit by one, so a round in which a share is refused
    /// lowers it by that share. Under a quota it lowers the rate instead.
    fn note_overload(&mut self, call: Call, limit: usize, now: Tick) {
        let (min, is_spacing) = (self.bounds.min, self.pacer.is_spacing());
        let at_minimum = limit == min && self.calls.in_flight < limit;
        // Against a background, one refusal does not show that the backend is full.
        let shows_capacity = !self.tolerance.has_background() && !self.seems_down() && !is_spacing;
        if shows_capacity && self.ceiling.undo_trial(call.serial, min) {
            return;
        }
        let chain = self.vacancy.note_overload(call.chain, now);
        let is_confirmed = !self.tolerance.explains(chain.overloads);
        let was_dependent = self.tolerance.independence.is_refuted();
        let calls_meanwhile = self.fair_rate(limit) * now.seconds_since(call.started);
        self.tolerance.independence.note_overload(call.chain, calls_meanwhile);
        let is_forgiven = self.tolerance.forgives(call.chain, at_minimum);
        let overload = Overload { chain, at_minimum, is_confirmed, is_forgiven, was_dependent };
        if self.seems_down() {
            self.pacer.end_term();
            // Room that is not in use is no sign of what the backend takes.
            self.ceiling.lower_to(self.calls.in_flight.min(limit - 1).max(min));
            if self.limit() == min {
                self.outage.get_or_insert_with(Probes::new);
            }
        } else if is_spacing {
            let counts =
                (is_confirmed || !is_forgiven) && !self.tolerance.is_low_enough(self.pacer.rate());
            self.pacer.note_overload(call, counts, is_confirmed, now);
        } else if self.shows_quota(overload) {
            if !self.pacer.suspects_quota() {
                self.tolerance.restart_spans(now);
            }
            self.pacer.begin_term(self.evidence.usual_time() / limit as f64, now);
        } else if !is_forgiven {
            // Where no-ops hold much of the room, one less is less than one call less. So every other takes two.
            let step = 1 + usize::from(self.evidence.has_slow_no_ops() && call.serial % 2 == 0);
            self.ceiling.lower_to(limit.saturating_sub(step).max(min));
        }
        // No rise brought this about, so the next need not wait.
        if at_minimum || self.pacer.is_spacing() {
            self.ceiling.skip_wait();
        }
    }

    /// A quota refuses a call that has room, and then the next ones too.
    fn shows_quota(&self, overload: Overload) -> bool {
        let Overload { chain, at_minimum, is_confirmed, is_forgiven, was_dependent } = overload;
        let (tolerance, is_suspected) = (&self.tolerance, self.pacer.suspects_quota());
        let is_confirmed_twice = !tolerance.explains(chain.overloads - 1);
        if !chain.follows_success {
            false
        } else if !tolerance.has_any_background() {
            (is_confirmed_twice && !tolerance.independence.is_proven())
                || (is_confirmed && !is_forgiven && was_dependent)
        } else if at_minimum {
            is_confirmed_twice || (is_confirmed && is_suspected)
        } else {
            // The background may begin a chain that a capacity goes on with, if the limit has risen above that.
            let is_wanted = !tolerance.has_background() && (is_suspected || !is_forgiven);
            is_confirmed_twice && is_wanted && !self.ceiling.has_risen()
        }
    }

    /// For an end that was no overload, of a backend that is there.
    #[inline]
    fn note_answer(
        &mut self,
        call: Call,
        is_no_op: bool,
        (limit, was_limited): (usize, bool),
        now: Tick,
    ) {
        if self.outage.take().is_some() {
            self.ceiling.skip_wait();
        }
        if self.evidence.counts_as_call(is_no_op) {
            self.note_accepted(call, limit, was_limited, now);
        } else if was_limited
            && call.serial % SLOW_NO_OPS_FOR_A_CALL == 0
            && self.evidence.is_slow_no_op(now.since(call.started))
        {
            self.ceiling.note_accepted(self.search.level());
        }
    }

    fn note_accepted(&mut self, call: Call, limit: usize, was_limited: bool, now: Tick) {
        let suspects_quota = self.pacer.suspects_quota();
        self.tolerance.independence.note_accepted(call.chain, suspects_quota);
        if let Some(finding) = self.tolerance.note_accepted(limit, suspects_quota, now) {
            self.ceiling.skip_wait();
            // Under a small quota, the ceiling would do so badly that the gap is worth keeping.
            let rate = self.tolerance.peak_rate();
            if finding == Finding::Renewed && rate * self.evidence.usual_time() < 1.0 {
                self.pacer.return_to(rate);
            } else {
                self.pacer.hurry();
            }
        }
        if was_limited {
            self.ceiling.note_accepted(self.search.level());
        }
        if let Some(end) = self.pacer.note_accepted(self.evidence.usual_time()) {
            self.ceiling.resume_at((self.calls.in_flight + 1).max(self.bounds.min));
            if end == TermEnd::Needless {
                self.ceiling.skip_wait();
            }
        }
    }
}

#[derive(Debug, Clone, Copy)]
struct Overload {
    /// With this overload in it.
    chain: Chain,
    /// No lower limit could have spared it.
    at_minimum: bool,
    /// Its chain is too long for a background.
    is_confirmed: bool,
    is_forgiven: bool,
    /// The overloads before it had come in chains already.
    was_dependent: bool,
}
