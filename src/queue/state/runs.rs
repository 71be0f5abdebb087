//! Handing a key out, lending its worker, and ending its run.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::given_up::Surrender;
use super::{Now, State};
use crate::Priority;
use crate::park_link::ParkLink;
use crate::queue::aside::Purpose;
use crate::queue::bell::Claims;
use crate::queue::event::Event;
use crate::queue::outcome::{Next, Outcome, Terms};
use crate::queue::store::{Activity, GroupId, Location, NO_LABEL, Place, RunId, WaitId};
use crate::time::Tick;

#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) priority: Priority,
    /// The place that the key had in line, which `advance` takes again.
    pub(super) place: Place,
    /// The group that the run counts against, wherever the key goes meanwhile.
    pub(super) group: GroupId,
    /// The earliest time asked for during the run by a request that does not respect backoff.
    pub(super) forced_due: Tick,
    pub(super) began_in_backoff: bool,
    /// The next run has been asked for by resyncs, and by nothing else.
    pub(super) is_resynced: bool,
    pub(super) is_aside: bool,
    pub(super) removed: bool,
    pub(super) owed_to_drain: bool,
    /// It has a reply in `State::replies_of_runs`.
    pub(super) is_awaited: bool,
    /// When it began, and when it would have had it never stood aside, if runs are timed.
    pub(super) began: Tick,
    pub(super) work_began: Tick,
}

impl Run {
    #[inline(always)]
    fn new(priority: Priority, place: Place, group: GroupId, began_in_backoff: bool) -> Self {
        Self {
            priority,
            place,
            group,
            forced_due: Tick::NEVER,
            began_in_backoff,
            is_resynced: false,
            is_aside: false,
            removed: false,
            owed_to_drain: false,
            is_awaited: false,
            began: Tick::START,
            work_began: Tick::START,
        }
    }
}

pub(super) struct Aside {
    since: Tick,
    /// `None` once it has been woken, and only lacks a worker.
    pub(super) purpose: Option<Purpose>,
}

pub(crate) struct Started<K> {
    pub(crate) key: K,
    pub(crate) run: RunId,
    pub(crate) failures: u32,
}

pub(crate) struct Finished<K> {
    /// If the key now waits for a future, what to call `end_wait` with, and the future's link.
    pub(crate) wait: Option<(WaitId, ParkLink)>,
    /// A key that the queue has let go of.
    pub(crate) key: Option<K>,
}

impl<K: Clone> State<K> {
    #[inline(always)]
    pub(crate) fn start(&mut self, now: &mut Now<'_>) -> Option<Started<K>> {
        if self.keys.running() >= self.run_limit {
            return None;
        }
        // Most hand-outs have no other level, group, rate or backoff to consider.
        let plain_run = |priority, place| Run::new(priority, place, NO_LABEL, false);
        let uncontested =
            if self.is_paced { None } else { self.keys.begin_uncontested_run(plain_run) };
        if let Some((key, run)) = uncontested {
            self.order.hand_out_uncontested();
            self.observe_start(run, now);
            return Some(Started { key, run, failures: 0 });
        }
        // Taken apart, so that the short path can leave its result in registers.
        let Started { key, run, failures } = self.start_by_the_rules(now)?;
        Some(Started { key, run, failures })
    }

    #[inline(never)]
    fn start_by_the_rules(&mut self, now: &mut Now<'_>) -> Option<Started<K>> {
        let choice = self.order.next(&self.keys)?;
        let id = choice.id;
        let allowed = self.pace_allows_at(now);
        if !now.has_reached(allowed) {
            return None;
        }
        let key = self.keys[id].key.clone();

        if let Some((rate, meter)) = &mut self.meter {
            meter.charge(rate, 1, now.get());
        }
        self.order.hand_out(&mut self.keys, choice);
        let (group, failures) = (self.keys.labels(id).group, self.keys.extra(id).failures);
        let in_backoff = !now.has_reached(failures.backoff_ends);
        let run =
            self.keys.begin_run(id, |priority, place| Run::new(priority, place, group, in_backoff));
        self.observe_start(run, now);
        self.pass_reply_to(run, id);
        self.update_link(id, now);
        self.block_offers_in(group, now);
        Some(Started { key, run, failures: failures.count })
    }

    #[inline(always)]
    fn observe_start(&mut self, run: RunId, now: &mut Now<'_>) {
        if self.is_observed {
            self.time_run(run, now);
        }
    }

    #[inline(never)]
    fn time_run(&mut self, run: RunId, now: &mut Now<'_>) {
        let id = self.keys.run(run).0;
        let timed = self.keys.run_mut(run);
        (timed.began, timed.work_began) = (now.get(), now.get());
        let due_since = self.keys.stamps_of(id).map_or(Tick::START, |stamps| stamps.since);
        let was_overloaded = self.keys.extra(id).failures.was_overloaded;
        self.observe(Event::Started { run, due_since, was_overloaded }, now);
    }
}

impl<K> State<K> {
    /// Ends a run whose action is a plain `done`.
    #[inline(always)]
    pub(crate) fn finish_done(&mut self, run_id: RunId, now: &mut Now<'_>) -> Option<K> {
        const DONE: Terms = Terms::of(Outcome::Done);
        let (id, run) = self.keys.run(run_id);
        if self.keys[id].location() != Location::Nowhere || run.is_awaited {
            return self.finish(run_id, Next::Nothing, DONE, None, now).key;
        }
        self.end_run(run_id, DONE, now);
        Some(self.forget(id))
    }

    pub(crate) fn finish(
        &mut self,
        run_id: RunId,
        next: Next<Box<dyn Send>>,
        terms: Terms,
        reason: Option<String>,
        now: &mut Now<'_>,
    ) -> Finished<K> {
        let (id, &run) = self.keys.run(run_id);
        let gives_up = terms.outcome == Outcome::GiveUp && !run.removed;
        let failures = if gives_up { self.keys.extra(id).failures.count } else { 0 };
        // The action is applied while the key still counts as running, which keeps it out of line.
        let mut wait = None;
        match next {
            Next::Wait(future) if run.removed => self.discards.push(future),
            _ if run.removed => {}
            next => wait = self.apply(id, run, next, terms, now),
        }
        let owed_to_drain = self.end_run(run_id, terms, now);
        if run.is_awaited {
            self.reply_for(run_id, terms.outcome, reason.clone());
        }

        self.keys
            .set_activity(id, if wait.is_some() { Activity::Parked } else { Activity::Resting });
        let location = self.keys[id].location();
        if location == Location::Held && (self.is_open() || owed_to_drain) {
            self.order.join(&mut self.keys, id);
        }
        self.update_link(id, now);

        if location == Location::Nowhere && wait.is_none() {
            let (hash, key) = (self.keys[id].hash, self.forget(id));
            if !gives_up {
                return Finished { wait: None, key: Some(key) };
            }
            let failures = failures.saturating_add(u32::from(terms.has_error));
            let (at, priority) = (now.get(), run.priority);
            let surrender = Surrender { key, hash, at, priority, failures, reason };
            return Finished { wait: None, key: self.given_up.insert(surrender) };
        }
        if !run.removed {
            self.note_last_run(id, terms.outcome, reason);
        }
        if let Some(stamps) = self.keys.stamps_mut(id) {
            stamps.last_run_ended = now.get();
        }
        self.review_reply(id);
        Finished { wait: wait.filter(|_| self.is_open()), key: None }
    }

    /// Frees the run's worker and its room in its group. Says whether a drain owes its key a run.
    #[inline(always)]
    fn end_run(&mut self, run_id: RunId, terms: Terms, now: &mut Now<'_>) -> bool {
        if self.is_observed {
            self.observe_end(run_id, terms, now);
        }
        let Run { group, owed_to_drain, is_aside, .. } = self.keys.end_run(run_id);
        self.owed_to_drain -= usize::from(owed_to_drain);
        if is_aside {
            self.end_aside(run_id);
        }
        if group != NO_LABEL {
            self.discards.extend(self.order.end_run(group));
        }
        owed_to_drain
    }

    #[inline(never)]
    fn observe_end(&mut self, run: RunId, terms: Terms, now: &mut Now<'_>) {
        let (worked, &Run { place, is_aside: was_aside, .. }) =
            (self.worked(run, now.get()), self.keys.run(run).1);
        self.observe(Event::Ended { run, terms, place, worked, was_aside }, now);
    }

    /// A run's key, and how long it has worked if runs are timed.
    pub(crate) fn run_so_far(&self, run: RunId, now: &mut Now<'_>) -> (&K, Duration) {
        (&self.keys[self.keys.run(run).0].key, self.worked(run, now.get()))
    }

    fn worked(&self, run_id: RunId, now: Tick) -> Duration {
        let (_, run) = self.keys.run(run_id);
        let until = if run.is_aside { self.asides[run_id.get()].since } else { now };
        until.since(run.work_began)
    }

    /// Lends the run's worker to others. Returns where it claims one again.
    pub(crate) fn step_aside(&mut self, run: RunId, purpose: Purpose, now: &mut Now<'_>) -> Claims {
        if !std::mem::replace(&mut self.keys.run_mut(run).is_aside, true) {
            let since = if self.is_observed { now.get() } else { Tick::START };
            self.asides.get_or_insert(run.get(), || Aside { since, purpose: Some(purpose) });
            self.update_run_limit();
            self.observe(Event::SteppedAside { run }, now);
        }
        self.claims.clone()
    }

    pub(crate) fn take_claim_back(&mut self) {
        self.claims.fetch_sub(1, Ordering::Relaxed);
        self.update_run_limit();
    }

    /// For a run that stands aside, has been woken, and finds no worker free.
    pub(crate) fn await_worker(&mut self, run: RunId) {
        self.asides[run.get()].purpose = None;
    }

    /// Counts a run against the concurrency again, whether or not a worker is free.
    pub(crate) fn return_to_work(&mut self, run: RunId, now: &mut Now<'_>) {
        if !self.is_aside(run) {
            return;
        }
        if self.is_observed {
            let worked = self.worked(run, now.get());
            self.keys.run_mut(run).work_began = now.get().before(worked);
            self.observe(Event::Returned { run, worked }, now);
        }
        self.keys.run_mut(run).is_aside = false;
        self.end_aside(run);
    }

    #[inline(never)]
    fn end_aside(&mut self, run: RunId) {
        self.asides.remove(run.get());
        self.update_run_limit();
    }

    /// The run may have ended, if the future that stepped it aside was leaked.
    pub(crate) fn is_aside(&self, run: RunId) -> bool {
        self.keys.find_run(run).is_some_and(|run| run.is_aside)
    }

    pub(crate) fn has_free_worker(&self) -> bool {
        self.keys.running() - self.asides.len() < self.settings.concurrency
    }
}
