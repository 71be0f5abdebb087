//! Handing a key out, and ending its run.

use std::time::Duration;

use super::State;
use super::discards::EndedLink;
use super::event::Event;
use super::messages::{Finished, Started};
use super::now::Now;
use super::records::{Run, Worker};
use super::tombstones::{GiveUp, Memory, Tombstone};
use crate::Priority;
use crate::queue::outcome::{Next, Outcome, Terms};
use crate::queue::store::{Activity, Id, LabelIds, Location, NO_LABEL, RunId};
use crate::time::Tick;

impl<K: Clone> State<K> {
    #[inline(always)]
    pub(crate) fn start(&mut self, now: &mut Now<'_>) -> Option<Started<K>> {
        if self.keys.running() >= self.run_limit
            || (self.is_behind && !self.no_timer_can_overtake())
        {
            return None;
        }
        // Most hand-outs have no other level, group, rate or backoff to consider.
        let plain_run = |priority, seq| Run::new(priority, seq, LabelIds::default(), false);
        let uncontested =
            if self.is_contested { None } else { self.keys.begin_uncontested_run(plain_run) };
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
        let is_full = self.is_full();
        let contest = self.order.contest(&self.keys, true, is_full);
        if contest.is_some_and(|contest| contest.woken.is_some()) || self.is_kept_from(id) {
            return None;
        }
        let key = self.keys[id].key.clone();

        if let Some((rate, meter)) = &mut self.meter {
            meter.charge(rate, 1, now.get());
        }
        if let Some(contest) = contest {
            self.order.settle_contest(contest, false);
        }
        self.order.hand_out(&mut self.keys, choice);
        let (labels, failures) = (self.keys.labels(id), self.keys.extra(id).failures);
        let in_backoff = !now.has_reached(failures.backoff_ends);
        let run =
            self.keys.begin_run(id, |priority, seq| Run::new(priority, seq, labels, in_backoff));
        if self.is_contested {
            self.record_hand_out(run, is_full);
        }
        self.observe_start(run, now);
        self.pass_reply_to(run, id);
        self.update_link(id, now);
        self.block_offers_in(labels.group, now);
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
    /// As `finish`, for what most runs end in: a success that has no reason, and asks for no further run or
    /// for one after a `delay`.
    #[inline(always)]
    pub(crate) fn finish_success(
        &mut self,
        run: RunId,
        delay: Option<Duration>,
        terms: Terms,
        now: &mut Now<'_>,
    ) -> Option<K>
    where
        K: Send + 'static,
    {
        let Some(id) = self.key_if_plain(run) else {
            self.learn_to_box_keys();
            return self
                .finish(run, delay.map_or(Next::Nothing, Next::Requeue), terms, None, now)
                .key;
        };
        let Some(delay) = delay else {
            self.end_run(run, false, terms, now);
            self.clear_labels(id);
            return Some(self.keys.remove(id));
        };
        self.requeue(run, delay, terms, now);
        self.end_run(run, false, terms, now);
        self.keys.set_activity(id, Activity::Resting);
        if self.keys[id].location() == Location::Held && self.is_open() {
            self.enqueue(id);
        }
        self.keys[id].set_last_outcome(Some(terms.outcome));
        if let Some(stamps) = self.keys.stamps_mut(id) {
            stamps.last_run_ended = now.get();
        }
        None
    }

    /// A run's key, if nothing but its action decides what becomes of that.
    #[inline(always)]
    pub(super) fn key_if_plain(&self, run: RunId) -> Option<Id> {
        let (id, run) = self.keys.run(run);
        let entry = &self.keys[id];
        let has_more = run.is_awaited | run.is_linked | run.removed | entry.has_extra();
        (entry.location() == Location::Nowhere && !has_more).then_some(id)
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
        let mut link = run.is_linked.then(|| self.links[run_id.get()].link.clone());
        let may_hold = (run.is_linked || self.keys[id].has_extra()) && !run.removed;
        let is_holder = may_hold && self.update_hold(id, link.as_ref());
        if may_hold {
            self.settle_dependencies(id, terms);
        }
        // The action is applied while the key still counts as running, which keeps it out of its wait queue.
        let mut wait = None;
        match next {
            Next::Wait(future) if run.removed => self.discards.push(future),
            _ if run.removed => {}
            next => wait = self.apply(run_id, next, terms, &mut link, now),
        }
        if is_holder && terms.priority.is_none() && self.keys[id].location() != Location::Nowhere {
            self.raise_priority(id, Priority::High);
        }
        let owed_to_drain = self.end_run(run_id, run.is_linked, terms, now);
        if let Some(link) = link {
            self.discards.end_link(EndedLink(link));
        }
        if run.is_awaited {
            self.reply_for(run_id, terms.outcome, reason.clone());
        }

        self.keys
            .set_activity(id, if wait.is_some() { Activity::Parked } else { Activity::Resting });
        let location = self.keys[id].location();
        if location == Location::Held && (self.is_open() || owed_to_drain) {
            self.enqueue(id);
        }

        if location == Location::Nowhere && wait.is_none() {
            let mut reason = reason;
            let give_up = gives_up.then(|| GiveUp {
                at: now.get(),
                priority: run.priority,
                failures: failures.saturating_add(u32::from(terms.has_error)),
                reason: reason.take(),
                spacing: self.keys.extra(id).failures.spacing,
                is_listed: true,
            });
            return Finished { wait: None, key: self.let_go(id, give_up, reason, now) };
        }
        self.update_link(id, now);
        if !run.removed {
            self.record_last_run(id, terms.outcome, reason);
        }
        if let Some(stamps) = self.keys.stamps_mut(id) {
            stamps.last_run_ended = now.get();
        }
        self.review_reply(id);
        Finished { wait: wait.filter(|_| self.is_open()), key: None }
    }

    /// Takes a key that is owed nothing out of the queue. Returns a key to drop, unless it is remembered.
    fn let_go(
        &mut self,
        id: Id,
        give_up: Option<GiveUp>,
        reason: Option<String>,
        now: &mut Now<'_>,
    ) -> Option<K> {
        let (hash, hold) = (self.keys[id].hash, self.hold_of(id));
        let (dependent, key) = (self.set_dependent(id, None), self.forget(id));
        if give_up.is_none() && hold.is_none() && dependent.is_none() {
            return Some(key);
        }
        self.needs_upkeep = true;
        let done = (dependent.is_some() && give_up.is_none()).then(|| (now.get(), reason));
        let memory = Memory { give_up, hold, dependent, done };
        let (tombstone, unlisted) =
            self.tombstones.insert(Tombstone { key, hash, memory }, now.get());
        dependent.into_iter().for_each(|dependent| self.attach_to_tombstone(dependent, tombstone));
        unlisted
    }

    /// Frees the run's worker and its room in its group. Says whether a drain owes its key a run.
    #[inline(always)]
    fn end_run(&mut self, run_id: RunId, is_linked: bool, terms: Terms, now: &mut Now<'_>) -> bool {
        if self.is_observed {
            self.observe_end(run_id, terms, now);
        }
        if is_linked {
            self.unlink(run_id);
        }
        let Run { group, tenant, owed_to_drain, .. } = self.keys.end_run(run_id);
        self.owed_to_drain -= usize::from(owed_to_drain);
        if self.is_contested {
            self.overflow.take_if(|overflow| *overflow == run_id);
            self.update_run_limit();
        }
        if (group, tenant) != (NO_LABEL, NO_LABEL) {
            self.order.end_run(LabelIds { group, tenant }, &mut self.discards);
        }
        owed_to_drain
    }

    #[inline(never)]
    fn observe_end(&mut self, run: RunId, terms: Terms, now: &mut Now<'_>) {
        let (worked, &Run { seq, is_suspended: was_aside, .. }) =
            (self.worked(run, now.get()), self.keys.run(run).1);
        self.observe(Event::Ended { run, terms, seq, worked, was_aside }, now);
    }

    /// A run's key, and how long it has worked if runs are timed.
    pub(crate) fn run_so_far(&self, run: RunId, now: &mut Now<'_>) -> (&K, Duration) {
        (&self.keys[self.keys.run(run).0].key, self.worked(run, now.get()))
    }

    pub(super) fn worked(&self, run_id: RunId, now: Tick) -> Duration {
        let (_, run) = self.keys.run(run_id);
        let until = match run.is_suspended.then(|| self.links[run_id.get()].worker) {
            Some(Worker::Suspended { since, .. }) => since,
            _ => now,
        };
        until.since(run.work_began)
    }
}

impl<K: Send + 'static> State<K> {
    /// Lets any later step hand a remembered key to its caller, though not every caller has these bounds.
    #[inline]
    pub(crate) fn learn_to_box_keys(&mut self) {
        self.tombstones.box_key = Some(|key| Box::new(key));
    }
}
