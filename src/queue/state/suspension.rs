//! Runs that wait on this crate: lending a worker, getting one back, and going on when all are blocked.
//!
//! Invariants:
//!
//! - The runs that are not suspended number at most the concurrency, as it was when each got its worker,
//!   plus the one `overflow` run. An item whose wait is dropped is the only exception.
//! - A woken run waits only while no worker is free, a new key goes first, an outage allows no probe, or the
//!   worker is kept for another tenant. All but the first need a getter, which takes that key or watches the time.

use std::mem::{replace, take};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use super::State;
use super::event::Event;
use super::messages::Phase;
use super::now::Now;
use super::records::{Linked, Run, Worker};
use crate::Priority;
use crate::collections::wait_list::Wakeups;
use crate::context::{Cohort, Origin, Queue, RunLink, Status, Waits, WorkerState};
use crate::explain::blocker::Blocker;
use crate::pace::rank::{Standing, TenantKey};
use crate::queue::store::{Id, NO_LABEL, RunId, TenantId};
use crate::time::Tick;

impl<K> State<K> {
    /// The link of a run, which is made now if it has none.
    pub(crate) fn link(&mut self, run_id: RunId, queue: Weak<dyn Queue>) -> RunLink {
        if !replace(&mut self.keys.run_mut(run_id).is_linked, true) {
            let link = self.new_link(run_id, Some(queue));
            let linked = Linked {
                link,
                worker: Worker::AtWork,
                awaits_slot: false,
                is_at_budget: false,
                has_worked: false,
                has_resumed: false,
                was_exempt: false,
                timed_out_after: None,
                dormant: None,
            };
            self.links.get_or_insert(run_id.get(), || linked);
        }
        self.links[run_id.get()].link.clone()
    }

    /// Only a link that is to be woken needs its queue.
    pub(super) fn new_link(&self, run_id: RunId, queue: Option<Weak<dyn Queue>>) -> RunLink {
        let (id, &Run { priority, group, tenant, epoch, is_superseded, .. }) =
            self.keys.run(run_id);
        let asked = self.keys[id].location().is_due().then_some(self.keys[id].priority);
        let standing = self.standing(asked.map_or(priority, |asked| asked.max(priority)), tenant);
        let is_woken_by_wait = self.keys.extra(id).wait.is_some_and(|it| self.waits[it].has_ended);
        let cohort = Cohort { queue: self.serial, group };
        let usage = standing.tenant.map(|_| self.order.rotation.tenants[tenant].usage.clone());
        let is_retry = self.keys.extra(id).failures.count > 0;
        let origin = Origin {
            queue,
            run: run_id,
            began: epoch,
            cohort,
            standing,
            usage,
            is_woken_by_wait,
            is_retry,
        };
        let link = RunLink::new(origin, self.hold_of(id).unwrap_or_default());
        let parked = self.keys.extra(id).wait.and_then(|it| self.waits[it].links.last());
        parked.inspect(|parked| link.follow(&parked.0));
        if is_superseded {
            link.superseded().fire(&mut Wakeups::default());
        }
        link
    }

    pub(super) fn standing(&self, priority: Priority, id: TenantId) -> Standing {
        let tenant = &self.order.rotation.tenants[id];
        match id {
            NO_LABEL => Standing::new(priority, None, tenant.weight, self.links.len()),
            _ => {
                let key = TenantKey { queue: self.serial, id };
                Standing::new(priority, Some(key), tenant.weight, tenant.backlog())
            }
        }
    }

    /// The link's run, unless that has ended. Its id may be another's by then.
    pub(super) fn run_of(&self, link: &RunLink) -> Option<RunId> {
        let run = link.origin().run;
        self.links.get(run.get()).filter(|linked| linked.link.is(link)).map(|_| run)
    }

    /// Blocks or suspends a run whose poll has ended. Says whether it is suspended, and if not, whether
    /// the queue depends on its getting on.
    pub(crate) fn wait(&mut self, link: &RunLink, waits: Waits, now: &mut Now<'_>) -> (bool, bool) {
        let Some(run) = self.run_of(link) else { return (false, false) };
        // The overflow run must leave its worker to the next, or one more plain wait would deadlock. A timed wait
        // cannot, and a heavy request that only ever got this worker would otherwise be overtaken for ever.
        let is_overflow = self.overflow == Some(run);
        let is_suspended =
            waits.lend_worker || (is_overflow && waits.are_all && !waits.keep_worker_briefly);
        let since = if self.is_observed { now.get() } else { Tick::START };
        let worker =
            if is_suspended { Worker::Suspended { since, woken: None } } else { Worker::Blocked };
        let linked = &mut self.links[run.get()];
        linked.has_worked = waits.has_worked;
        linked.timed_out_after = waits.has_timed_out.then_some(waits.ended);
        if self.set_worker(run, worker, waits.include_slot, now) {
            self.wake(link, now);
        }
        if self.settings.has_labels {
            self.add_heir(run);
        }
        (is_suspended, is_overflow || (waits.include_slot && !self.is_open()))
    }

    /// Something that the run waits for has happened.
    pub(crate) fn wake(&mut self, link: &RunLink, now: &mut Now<'_>) {
        let Some(run) = self.run_of(link) else { return };
        if !self.keys.run(run).1.is_suspended {
            self.resume(run, now);
        } else if !self.stays_dormant(run) {
            self.rank_woken(run);
        }
    }

    /// Puts a suspended run among those that want a worker, or moves it up there.
    pub(super) fn rank_woken(&mut self, run: RunId) {
        let Linked { worker: Worker::Suspended { since, woken }, ref link, .. } =
            self.links[run.get()]
        else {
            return;
        };
        let (&Run { level, tenant, .. }, standing) = (self.keys.run(run).1, link.standing());
        let rotation = &mut self.order.rotation;
        let is_ours = |it: &TenantKey| it.queue == self.serial && rotation.tenants.contains(it.id);
        let payer = standing.tenant.filter(is_ours).map_or(tenant, |it| it.id);
        if let Some(waiter) = woken {
            let moves_up = level < standing.priority
                || rotation.woken_of(level, payer) + 1 < rotation.woken_of(level, tenant);
            if !moves_up {
                return;
            }
            rotation.remove_woken(level, tenant, waiter);
        }
        // It is charged to nobody now, so it can move to the priority and the tenant of an add or a loan.
        if (standing.priority, payer) != (level, tenant) {
            self.charge_run_to(run, standing.priority, payer);
        }
        let woken = Some(self.order.rotation.add_woken(standing.priority, payer, run));
        self.links[run.get()].worker = Worker::Suspended { since, woken };
    }

    /// For a suspended run that is not among the woken.
    fn charge_run_to(&mut self, run: RunId, priority: Priority, payer: TenantId) {
        let (rotation, record) = (&mut self.order.rotation, self.keys.run_mut(run));
        let level = replace(&mut record.level, priority);
        let tenant = replace(&mut record.tenant, payer);
        rotation.tenants.join(payer);
        if take(&mut self.links[run.get()].is_at_budget) {
            rotation.count_at_budget(level, tenant, false);
        }
        self.discards.extend(rotation.tenants.leave(tenant));
    }

    /// For an add that has to wait for the end of a linked run. The run takes on the add's priority.
    #[inline(never)]
    pub(super) fn raise_run(&mut self, run: RunId, priority: Priority) {
        let link = self.links[run.get()].link.clone();
        self.discards.wake(|wakeups| link.raise_priority(priority, wakeups));
    }

    /// Tells the budgets at which a woken run waits that it cannot use them yet.
    pub(crate) fn mark_if_stalled(&mut self, link: &RunLink) {
        let worker = self.run_of(link).map(|run| self.links[run.get()].worker);
        if let Some(Worker::Suspended { woken: Some(_), .. }) = worker {
            self.discards.wake(|wakeups| link.set_status(Status::Stalled, wakeups));
        }
    }

    /// Counts a run against the concurrency again, whether or not a worker is free.
    pub(crate) fn return_to_work(&mut self, link: &RunLink, now: &mut Now<'_>) {
        if let Some(run) = self.run_of(link) {
            self.set_worker(run, Worker::AtWork, false, now);
        }
    }

    fn resume(&mut self, run: RunId, now: &mut Now<'_>) {
        self.set_worker(run, Worker::AtWork, false, now);
        let link = self.links[run.get()].link.clone();
        self.discards.wake(|wakeups| {
            link.set_status(Status::Running, wakeups);
            link.take_task().into_iter().for_each(|task| wakeups.push(task));
        });
    }

    /// Gives the free workers to the woken runs that are next in the queue's order.
    pub(crate) fn resume_runs(&mut self, has_taker: bool, now: &mut Now<'_>) {
        while self.has_woken_runs() {
            let is_full = self.is_full();
            if (is_full && !self.may_overflow()) || !self.is_probe_due(has_taker, now) {
                return;
            }
            // With every worker blocked, a new key competes only if it may be a slot's holder. The run limit says so.
            let could_start = has_taker && self.keys.running() < self.run_limit;
            let could_start = could_start && {
                let allowed = self.pace_allows_at(now);
                now.has_reached(allowed)
            };
            self.rouse_dormant(could_start);
            let Some(contest) = self.order.contest(&self.keys, could_start, is_full) else {
                return;
            };
            let Some(run) = contest.woken else { return };
            let &Run { level, tenant, .. } = self.keys.run(run).1;
            if has_taker && self.is_worker_kept(level, tenant) {
                return;
            }
            let is_repeat = replace(&mut self.links[run.get()].has_resumed, true);
            let seq = self.next_seq();
            self.order.settle_contest(contest, is_repeat);
            self.order.spend_turn_on_run(contest, is_repeat, seq);
            self.resume(run, now);
            self.record_hand_out(run, is_full);
        }
    }

    #[inline]
    fn has_woken_runs(&self) -> bool {
        self.order.rotation.has_woken() || !self.dormant.runs.is_empty()
    }

    /// Whether the next free worker is a new key's, given that one could start.
    pub(super) fn new_key_goes_first(&mut self) -> bool {
        self.order
            .contest(&self.keys, true, self.is_full())
            .is_none_or(|contest| contest.woken.is_none())
    }

    pub(super) fn may_overflow(&self) -> bool {
        self.blocked == self.at_work() && self.is_full() && self.overflow.is_none()
    }

    /// Whether the only free worker is being kept from this tenant, for one that is anticipated.
    fn is_worker_kept(&mut self, level: Priority, tenant: TenantId) -> bool {
        self.at_work() + 1 == self.settings.concurrency
            && self.is_open()
            && self.order.rotation.keep_worker_from(level, tenant)
    }

    #[inline]
    pub(super) fn is_kept_from(&mut self, id: Id) -> bool {
        self.order.rotation.anticipates()
            && self.is_worker_kept(self.keys[id].priority, self.keys.labels(id).tenant)
    }

    pub(super) fn is_kept_from_next_key(&mut self) -> bool {
        self.order.rotation.anticipates()
            && self.order.next(&self.keys).is_some_and(|next| self.is_kept_from(next.id))
    }

    /// For a run that has just got a worker, and `was_full` if none was free.
    pub(super) fn record_hand_out(&mut self, run: RunId, was_full: bool) {
        self.dormant.pass_over();
        if was_full {
            self.overflow = Some(run);
        }
        self.update_run_limit();
    }

    /// The one place where a linked run changes state. Says whether it has been woken since its last poll.
    fn set_worker(
        &mut self,
        run: RunId,
        new: Worker,
        awaits_slot: bool,
        now: &mut Now<'_>,
    ) -> bool {
        let was_suspended = self.keys.run(run).1.is_suspended;
        let worked = (self.is_observed && was_suspended).then(|| self.worked(run, now.get()));
        self.uncount(run);
        let linked = &mut self.links[run.get()];
        (linked.worker, linked.awaits_slot) = (new, awaits_slot);
        linked.was_exempt |= new == Worker::Blocked && awaits_slot;
        let state = match new {
            Worker::AtWork => WorkerState::AtWork,
            Worker::Blocked => WorkerState::Blocked,
            Worker::Suspended { .. } => WorkerState::Suspended,
        };
        let (mut is_woken, is_suspended) = (false, state == WorkerState::Suspended);
        self.discards.wake(|wakeups| is_woken = linked.link.set_worker(state, wakeups));
        if state == WorkerState::Blocked {
            self.count_blocked(run, true, awaits_slot);
        }
        self.suspended += usize::from(is_suspended);
        if is_suspended && self.settings.has_tenants {
            let (linked, &Run { level, tenant, .. }) =
                (&mut self.links[run.get()], self.keys.run(run).1);
            // A tenant that only pays for the run is not expected back, so no worker is kept for it.
            let is_own = linked.link.origin().standing.tenant.is_some_and(|it| it.id == tenant);
            linked.is_at_budget =
                is_own && matches!(linked.link.site().blocker, Some(Blocker::Budget(..)));
            if linked.is_at_budget {
                self.order.rotation.count_at_budget(level, tenant, true);
            }
        }
        if awaits_slot {
            let group = self.keys.run(run).1.group;
            self.slot_waiters.insert((group, run));
            self.review_blocked_offers(group, now);
        }
        self.keys.run_mut(run).is_suspended = is_suspended;

        if is_suspended && !was_suspended {
            self.overflow.take_if(|overflow| *overflow == run);
            self.observe(Event::SteppedAside { run }, now);
        } else if let Some(worked) = worked.filter(|_| !is_suspended) {
            self.keys.run_mut(run).work_began = now.get().before(worked);
            self.observe(Event::Returned { run, worked }, now);
        }
        self.update_run_limit();
        is_woken
    }

    fn uncount(&mut self, run: RunId) {
        self.forget_dormant(run);
        let linked = &mut self.links[run.get()];
        let awaits_slot = take(&mut linked.awaits_slot);
        if awaits_slot {
            self.slot_waiters.remove(&(self.keys.run(run).1.group, run));
        }
        match replace(&mut linked.worker, Worker::AtWork) {
            Worker::AtWork => {}
            Worker::Blocked => self.count_blocked(run, false, awaits_slot),
            Worker::Suspended { woken, .. } => {
                self.suspended -= 1;
                let &Run { level, tenant, .. } = self.keys.run(run).1;
                if take(&mut linked.is_at_budget) {
                    self.order.rotation.count_at_budget(level, tenant, false);
                }
                woken
                    .into_iter()
                    .for_each(|it| self.order.rotation.remove_woken(level, tenant, it));
            }
        }
    }

    fn count_blocked(&mut self, run: RunId, is_blocked: bool, awaits_slot: bool) {
        self.blocked = if is_blocked { self.blocked + 1 } else { self.blocked - 1 };
        let &Run { level, tenant, .. } = self.keys.run(run).1;
        if tenant != NO_LABEL {
            self.order.rotation.count_blocked(level, tenant, is_blocked, awaits_slot);
        }
    }

    /// For a run that ends. The caller has to update the run limit once it has.
    pub(super) fn unlink(&mut self, run: RunId) {
        self.uncount(run);
        self.remove_heir(run);
        let link = self.links.remove(run.get()).expect("a linked run has a record").link;
        self.discards.wake(|wakeups| _ = link.set_worker(WorkerState::AtWork, wakeups));
        self.discards.extend(link.take_task().map(|task| Box::new(task) as Box<dyn Send>));
    }

    /// Has the waiting runs look whether the shutdown cancels them.
    pub(super) fn wake_tasks_for_shutdown(&mut self) {
        let is_closed = self.phase == Phase::Closed;
        let links = self.links.iter().filter(|(_, it)| {
            it.awaits_slot
                || (is_closed && !it.has_worked && matches!(it.worker, Worker::Suspended { .. }))
        });
        let mut tasks =
            Vec::from_iter(links.filter_map(|(id, it)| Some((id, it.link.take_task()?))));
        // In an order that does not depend on a hash table.
        tasks.sort_unstable_by_key(|&(id, _)| id);
        self.discards.wake(|wakeups| tasks.into_iter().for_each(|(_, task)| wakeups.push(task)));
    }

    pub(super) fn check_links(&self) {
        let count = |is_wanted: fn(&Linked) -> bool| {
            self.links.iter().filter(|(_, linked)| is_wanted(linked)).count()
        };
        assert_eq!(count(|it| it.worker == Worker::Blocked), self.blocked);
        assert_eq!(count(|it| matches!(it.worker, Worker::Suspended { .. })), self.suspended);
        assert_eq!(count(|it| it.dormant.is_some()), self.dormant.runs.len());
        assert_eq!(count(|it| it.awaits_slot), self.slot_waiters.len());
        assert_eq!(count(|it| it.is_at_budget), self.order.rotation.runs_at_budgets());
        assert!(self.heirs.keys().all(|&it| self.keys.runs().any(|run| run.group == it)));
        let woken = count(|it| matches!(it.worker, Worker::Suspended { woken: Some(_), .. }));
        assert_eq!(woken, self.order.rotation.count_woken());
        assert_eq!(self.keys.runs().filter(|run| run.is_suspended).count(), self.suspended);
        assert_eq!(self.keys.runs().filter(|run| run.is_linked).count(), self.links.len());
    }
}

/// # Calls in a pause or an outage
impl<K> State<K> {
    pub(crate) fn holds_calls_back(&self) -> Arc<AtomicBool> {
        self.holds_calls_back.clone()
    }

    /// Whether a later step may let a run go on that cannot now.
    #[inline]
    pub(crate) fn has_stalled_runs(&self) -> bool {
        self.has_held_calls || self.has_woken_runs()
    }

    pub(crate) fn allow_call(
        &mut self,
        link: &RunLink,
        has_taker: bool,
        now: &mut Now<'_>,
    ) -> bool {
        let Some(run) = self.run_of(link) else { return true };
        let is_allowed = !self.holds_calls_back.load(Ordering::Relaxed)
            || (!self.is_paused
                && (!has_taker
                    || self.tuning.as_mut().is_none_or(|it| it.allow_call(run, now.get()))));
        if !is_allowed {
            self.has_held_calls = true;
            self.discards.wake(|wakeups| link.set_status(Status::Stalled, wakeups));
        }
        is_allowed
    }

    pub(crate) fn is_adaptive(&self) -> bool {
        self.tuning.is_some()
    }

    pub(crate) fn set_refused(&mut self, link: &RunLink, is_refused: bool, now: &mut Now<'_>) {
        if let Some(run) = self.run_of(link) {
            self.observe(
                if is_refused { Event::Refused { run } } else { Event::Repeated { run } },
                now,
            );
        }
    }

    /// Whether the runs that were held back should ask again.
    pub(crate) fn release_held_calls(&mut self, has_taker: bool, now: &mut Now<'_>) -> bool {
        let is_paused = self.is_paused && self.phase != Phase::Closed;
        self.has_held_calls
            && !is_paused
            && self.is_probe_due(has_taker, now)
            && take(&mut self.has_held_calls)
    }

    /// After a shutdown no getter may be left to watch the time, so runs that have begun are not spaced.
    fn is_probe_due(&self, has_taker: bool, now: &mut Now<'_>) -> bool {
        let tuning = self.tuning.as_ref().filter(|_| has_taker && self.is_open());
        tuning.is_none_or(|tuning| now.has_reached(tuning.tuner.next_start()))
    }

    pub(super) fn next_probe_for_stalled_runs(&self, now: &mut Now<'_>) -> Tick {
        let tuning = self.tuning.as_ref().filter(|_| self.has_stalled_runs());
        let probe = tuning.map(|tuning| tuning.tuner.next_start());
        probe.filter(|&probe| !now.has_reached(probe)).unwrap_or(Tick::NEVER)
    }
}
