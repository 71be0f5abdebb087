//! How a request for a run merges with what its key is already owed.

use std::borrow::Borrow;
use std::time::Duration;

use super::State;
use super::event::Event;
use super::messages::{Arrival, Timing};
use super::now::Now;
use super::tombstones::{Memory, Tombstone, TombstoneId, is_alive};
use crate::Priority;
use crate::pace::jitter::random_below;
use crate::queue::options::AddOptions;
use crate::queue::outcome::Outcome;
use crate::queue::settings::Debounce;
use crate::queue::store::{Activity, Failures, Id, LabelIds, Location, Spacing};
use crate::time::Tick;

impl<K: Eq> State<K> {
    #[inline(always)]
    pub(crate) fn request(
        &mut self,
        arrival: &mut Arrival<'_, K>,
        timing: Timing,
        now: &mut Now<'_>,
    ) {
        let known = self.find_arrival(arrival);
        // Most adds are of a new key that is due at once or of one that is queued, and need none of the rules.
        let is_plain = known.is_none()
            && self.settings.debounce.is_none()
            && self.is_open()
            && !self.is_behind
            && self.find_tombstone(arrival).is_none();
        match timing {
            Timing::Add(options) if is_plain && !options.is_delayed() => {
                let labels = arrival.labels.as_mut().map(|labels| self.order.register(labels));
                let mut entry = arrival.take_entry();
                (entry.priority, entry.seq) = (options.priority, self.next_seq());
                let id = match labels {
                    None => self.keys.append_plain(entry),
                    Some(labels) => {
                        let id = self.keys.insert(entry, labels);
                        self.enqueue(id);
                        id
                    }
                };
                self.observe_due(id, Tick::START, now);
            }
            Timing::Add(options)
                if arrival.labels.is_none() && known.is_some_and(|id| self.covers(id, options)) => {
            }
            // Built anew, so that the short way need not have it in memory.
            Timing::Add(options) => _ = self.merge(known, arrival, Timing::Add(options), now),
            timing => _ = self.merge(known, arrival, timing, now),
        }
    }

    /// Whether the key is queued so that such an add changes nothing.
    #[inline(always)]
    fn covers(&self, id: Id, options: AddOptions) -> bool {
        let entry = &self.keys[id];
        entry.location() == Location::Listed
            && entry.priority >= options.priority
            && !(entry.has_extra() || options.is_delayed())
    }

    #[inline(never)]
    pub(super) fn merge(
        &mut self,
        known: Option<Id>,
        arrival: &mut Arrival<'_, K>,
        timing: Timing,
        now: &mut Now<'_>,
    ) -> Id {
        let tombstone = if known.is_none() { self.find_tombstone(arrival) } else { None };
        let id = self.enter(known, arrival);
        if known.is_none() {
            self.restart_clock(id, now);
        }
        if let Some(Tombstone { key, memory, .. }) =
            tombstone.and_then(|it| self.tombstones.remove(it))
        {
            arrival.key = Some(key);
            self.recall(id, memory, now);
        }
        match timing {
            Timing::Add(options) | Timing::Awaited(options) => {
                self.add(id, options, matches!(timing, Timing::Awaited(_)), now);
            }
            Timing::Reschedule(delay) => self.reschedule(id, delay, now),
        }
        self.update_link(id, now);
        self.review_reply(id);
        id
    }

    /// Whether `max_keys` keeps this key out.
    pub(crate) fn is_full_for(&self, arrival: &Arrival<'_, K>) -> bool {
        self.keys.len() >= self.settings.max_keys && self.find_arrival(arrival).is_none()
    }

    /// Says whether there was anything to forget, and gives up the stored key unless it runs.
    pub(crate) fn remove<Q>(&mut self, hash: u32, key: &Q, now: &mut Now<'_>) -> (bool, Option<K>)
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let Some(id) = self.keys.find(hash, key) else {
            let tombstone = self.tombstones.find(hash, key).map(|(id, _)| id);
            let Some(tombstone) = tombstone.and_then(|id| self.tombstones.remove(id)) else {
                return (false, None);
            };
            let dependent = tombstone.memory.dependent.inspect(|&it| self.discard_dependent(it));
            return (dependent.is_some(), Some(tombstone.key));
        };
        let was_requested = self.keys[id].location() != Location::Nowhere;
        self.withdraw(id, now);
        let Some(run) = self.keys[id].run() else {
            return (true, Some(self.forget(id)));
        };
        // The entry has to stay, or an add would let the key run twice at once.
        self.clear_extra(id);
        self.clear_labels(id);
        self.keys[id].set_last_outcome(None);
        let run = self.keys.run_mut(run);
        (run.forced_due, run.is_resynced) = (Tick::NEVER, false);
        (!std::mem::replace(&mut run.removed, true) || was_requested, None)
    }

    #[inline(always)]
    pub(super) fn find_arrival(&self, arrival: &Arrival<'_, K>) -> Option<Id> {
        self.keys.find(arrival.hash, arrival.key.as_ref()?)
    }

    #[inline(always)]
    fn find_tombstone(&self, arrival: &Arrival<'_, K>) -> Option<TombstoneId> {
        Some(self.tombstones.find(arrival.hash, arrival.key.as_ref()?)?.0)
    }

    /// Makes the entry of a key unless it is `known`, and puts it in its group and its tenant.
    #[inline(always)]
    fn enter(&mut self, known: Option<Id>, arrival: &mut Arrival<'_, K>) -> Id {
        let labels = arrival.labels.as_mut().map(|labels| self.order.register(labels));
        let Some(id) = known else {
            return self.keys.insert(arrival.take_entry(), labels.unwrap_or_default());
        };
        if let Some(labels) = labels {
            self.relabel(id, labels);
        }
        id
    }
}

impl<K> State<K> {
    /// Gives a new entry what is remembered of its key.
    #[cold]
    pub(super) fn recall(&mut self, id: Id, memory: Memory, now: &mut Now<'_>) {
        self.set_hold(id, memory.hold.filter(is_alive));
        memory.dependent.into_iter().for_each(|dependent| self.attach_to_entry(dependent, id));
        let mut last_run = memory.done.map(|(at, reason)| (Outcome::Done, at, reason));
        if let Some(give_up) = memory.give_up {
            if give_up.is_recent(now.get()) {
                let spacing = Spacing { is_hurried: true, ..give_up.spacing };
                self.keys.edit_extra(id, |extra| extra.failures.spacing = spacing);
            }
            last_run = give_up.is_listed.then_some((Outcome::GiveUp, give_up.at, give_up.reason));
        }
        if let Some((outcome, at, reason)) = last_run {
            self.record_last_run(id, outcome, reason);
            if let Some(stamps) = self.keys.stamps_mut(id) {
                stamps.last_run_ended = at;
            }
        }
    }

    /// The key has been registered under its `new` labels.
    pub(super) fn relabel(&mut self, id: Id, new: LabelIds) {
        let old = self.keys.labels(id);
        if new != old {
            self.reposition(id, |state| _ = state.keys.labels_mut(id).map(|it| *it = new));
        }
        self.leave_labels(old);
    }

    #[inline(always)]
    pub(super) fn add(&mut self, id: Id, options: AddOptions, is_awaited: bool, now: &mut Now<'_>) {
        if options.supersedes {
            self.supersede(id);
        }
        let is_delayed = options.is_delayed();
        let debounce = self.settings.debounce.filter(|_| !is_delayed);
        let delay = match debounce {
            Some(debounce) => debounce.quiet,
            None if is_delayed => {
                self.observe(Event::Delayed, now);
                options.delay.saturating_add(random_below(options.spread, &mut self.rng))
            }
            None => Duration::ZERO,
        };
        let due = now.after(delay);

        let AddOptions { mut priority, mut is_resync, .. } = options;
        let earliest = match self.keys[id].run() {
            // The run's action decides what backoff there is, so that is applied when it ends.
            Some(run) => {
                if self.keys.run(run).1.is_linked && !options.is_delayed() {
                    self.raise_run(run, priority);
                }
                let is_first = self.keys[id].location() == Location::Nowhere;
                let run = self.keys.run_mut(run);
                run.is_resynced = is_resync && (is_first || run.is_resynced);
                if !options.respects_backoff {
                    run.forced_due = run.forced_due.min(due);
                }
                Tick::START
            }
            None if self.keys[id].has_extra() => {
                if self.hold_of(id).is_some() {
                    (priority, is_resync) = (Priority::High, false);
                }
                self.earliest_after_failure(id, due, options.respects_backoff, is_awaited, now)
            }
            None => Tick::START,
        };

        if is_resync {
            self.lend_no_priority(id, due.max(earliest), priority);
        } else {
            self.promote_now(id);
        }
        self.raise_priority(id, priority);
        match debounce {
            Some(debounce) if earliest <= due => self.debounce(id, debounce, now),
            _ => self.bring_forward(id, due.max(earliest), now),
        }
    }

    /// The key's failures are those of an old intent. What a backend has asked for with `retry_after` is not.
    #[inline(never)]
    fn supersede(&mut self, id: Id) {
        let (run, failures) = (self.keys[id].run(), self.keys.extra(id).failures);
        if failures != Failures::NONE {
            // The add may be the key's own doing, so it stays spaced, and cannot spin.
            let is_hurried = failures.spacing.is_hurried || (run.is_none() && failures.count > 0);
            let spacing = Spacing { is_hurried, ..failures.spacing };
            let kept = Failures { not_before: failures.not_before, spacing, ..Failures::NONE };
            self.keys.edit_extra(id, |extra| extra.failures = kept);
        }
        let Some(run) = run else { return };
        self.keys.run_mut(run).is_superseded = true;
        if let Some(signal) = self.links.get(run.get()).map(|linked| linked.link.superseded()) {
            self.discards.wake(|wakeups| signal.fire(wakeups));
        }
    }

    /// How long the failures of a key that is not running hold back an add that asks for a run at `due`.
    #[inline(never)]
    fn earliest_after_failure(
        &mut self,
        id: Id,
        due: Tick,
        respects_backoff: bool,
        is_awaited: bool,
        now: &mut Now<'_>,
    ) -> Tick {
        let Failures { count, backoff_ends, not_before, spacing, .. } =
            self.keys.extra(id).failures;
        let spaced = if is_awaited { Tick::START } else { spacing.until };
        if respects_backoff {
            return backoff_ends.max(spaced);
        }
        // A key that fails and parks has its wait in place of a backoff.
        let cuts_wait_short = count > 0 && self.keys[id].activity() == Activity::Parked;
        if cuts_wait_short || (due < backoff_ends && !now.has_reached(backoff_ends)) {
            self.keys.edit_extra(id, |extra| extra.failures.spacing.is_hurried = true);
        }
        not_before.max(spaced)
    }

    /// For a resync that asks for a run at `due`.
    fn lend_no_priority(&mut self, id: Id, due: Tick, priority: Priority) {
        let (own, is_running) = (self.keys[id].priority, self.keys[id].run().is_some());
        let timer = self.keys.timer(id).filter(|&timer| due < timer && !is_running);
        if let Some(timer) = timer.filter(|_| priority < own) {
            self.promote_later(id, timer, own);
            self.keys[id].priority = priority;
            self.record_if_overtaker(id);
        }
    }

    fn reschedule(&mut self, id: Id, delay: Duration, now: &mut Now<'_>) {
        if !delay.is_zero() {
            self.observe(Event::Delayed, now);
        }
        let due = now.after(delay).max(self.keys.extra(id).failures.not_before);
        if let Some(run) = self.keys[id].run() {
            let run = self.keys.run_mut(run);
            (run.forced_due, run.is_resynced) = (due, false);
        }
        self.promote_now(id);
        if self.keys[id].location() == Location::Nowhere {
            self.keys[id].priority = Priority::Normal;
        }
        if !now.has_reached(due) {
            self.withdraw(id, now);
        }
        self.bring_forward(id, due, now);
    }

    /// The highest priority wins, and a queued key keeps its sequence number.
    #[inline(always)]
    pub(super) fn raise_priority(&mut self, id: Id, priority: Priority) {
        let entry = &mut self.keys[id];
        if entry.location() == Location::Nowhere {
            entry.priority = priority;
        } else if entry.priority < priority {
            self.reposition(id, |state| state.keys[id].priority = priority);
            self.record_if_overtaker(id);
        }
    }

    /// The earliest time wins.
    #[inline]
    pub(super) fn bring_forward(&mut self, id: Id, mut due: Tick, now: &mut Now<'_>) {
        if self.keys[id].location().is_due() {
            return;
        }
        if now.has_reached(due) {
            if !self.is_behind {
                return self.come_due(id, Tick::START, now);
            }
            due = now.get();
        }
        if self.keys.extra(id).debounce_limit.is_some_and(|limit| due < limit) {
            self.keys.edit_extra(id, |extra| extra.debounce_limit = Some(due));
        }
        if self.keys.timer(id).is_none_or(|present| due < present) {
            self.set_timer(id, due);
        }
    }

    /// Restarts the quiet period, but pushes no other request of the key back.
    fn debounce(&mut self, id: Id, debounce: Debounce, now: &mut Now<'_>) {
        if self.keys[id].location().is_due() {
            return;
        }
        let first_limit =
            now.after(debounce.max_wait).min(self.keys.timer(id).unwrap_or(Tick::NEVER));
        let limit = self.keys.edit_extra(id, |e| *e.debounce_limit.get_or_insert(first_limit));
        let due = now.after(debounce.quiet).min(limit);
        if self.keys.timer(id) != Some(due) {
            self.set_timer(id, due);
        }
    }

    /// Changes something that decides which wait queue a key is in, or where.
    #[inline(never)]
    pub(super) fn reposition(&mut self, id: Id, change: impl FnOnce(&mut Self)) {
        let is_queued = Location::QUEUED.contains(&self.keys[id].location());
        if is_queued {
            self.order.leave(&mut self.keys, id);
        }
        change(self);
        if is_queued {
            self.enqueue(id);
        }
    }
}
