//! The queue's rules, as a state machine. It spawns nothing and wakes nobody: the runtime calls it under the
//! queue's mutex, gives it the time, and asks for its next deadline. The only mutexes that it takes are
//! those of the runs' links, which are innermost.
//!
//! Each key has one entry in the store. An entry has an *activity* (resting, parked or running) and,
//! independently, a *location* for the request of its next run (nowhere, on a timer, held, or in a wait queue).
//!
//! | File | Job |
//! |---|---|
//! | `requests` | An add merges with what the key is already owed |
//! | `deadlines` | Timers run out |
//! | `order` | Which queued key is next |
//! | `runs`, `actions` | A key is handed out, and its run ends |
//! | `suspension`, `dormant`, `inheritance` | A run waits on this crate, and lends its worker |
//! | `waits` | A key is parked on a future |
//! | `tombstones`, `attachments`, `dependents`, `promotions` | What only some keys have |
//! | `discards` | What the caller drops once it has released the mutex |
//! | `metrics`, `tuning` | The observers of each `event` |
//! | `inspect`, `causes` | Questions, and the checks of these invariants |
//!
//! Invariants:
//!
//! - An entry exists only while its key runs, is parked, or has a request.
//! - A running key is in no wait queue, so no key runs twice at once. Its request is *held* until the run ends.
//! - A key that is due has a sequence number that no other has.
//! - The only user code that runs in here is a key's or a label's `Eq` and `Clone`, always before anything
//!   changes. Whatever has a user's `Drop` is handed to the caller.

mod actions;
mod attachments;
mod causes;
mod deadlines;
mod dependents;
mod discards;
mod dormant;
mod event;
mod inheritance;
mod inspect;
mod labels;
mod messages;
mod metrics;
mod now;
mod order;
mod promotions;
mod records;
mod requests;
mod runs;
mod suspension;
mod tombstones;
mod tuning;
mod waits;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use fastrand::Rng;

use self::discards::Discards;
use self::dormant::Dormant;
use self::event::Event;
pub(super) use self::labels::{Label, Labels};
pub(super) use self::messages::*;
#[cfg(feature = "metrics")]
pub(super) use self::metrics::Levels;
use self::metrics::Metrics;
pub(super) use self::metrics::Report;
pub(super) use self::now::Now;
use self::order::Order;
use self::records::{Attachments, DependentKey, Linked, Promotion, Reminder, Run, Wait};
use self::tombstones::Tombstones;
use self::tuning::Tuning;
use super::reply::Reply;
use super::settings::Settings;
use super::store::{
    Activity, Extra, GroupId, Id, IdMap, LabelIds, Location, NO_SEQ, RunId, Seq, Store, WaitId,
};
use crate::Rate;
use crate::context::Heirs;
use crate::pace::adaptive::Tuner;
use crate::pace::rate::Meter;
use crate::time::Tick;

/// Tells the queues of a process apart, for a limit that several share.
static QUEUES: AtomicU64 = AtomicU64::new(0);

pub(super) struct State<K> {
    serial: u64,
    settings: Settings,
    phase: Phase,
    is_paused: bool,
    /// By the ids of their runs.
    links: IdMap<Linked>,
    /// Each group's runs that have been blocked or suspended, if it has any.
    heirs: BTreeMap<GroupId, Heirs>,
    /// How many runs have lent their worker, and how many keep it while they wait on this crate.
    suspended: usize,
    blocked: usize,
    /// Those of both that wait for a slot which only another key's run can free.
    slot_waiters: BTreeSet<(GroupId, RunId)>,
    /// How many waits are at [`Offer::Output`](records::Offer::Output).
    outputs: usize,
    dormant: Dormant,
    /// The one run that is at work above the concurrency, because all the others were blocked.
    overflow: Option<RunId>,
    /// Whether a pause or an outage keeps runs from making calls, and whether one has been kept from it.
    holds_calls_back: Arc<AtomicBool>,
    has_held_calls: bool,
    /// No key is handed out while this many run. It follows from the fields above.
    run_limit: usize,
    keys: Store<K, Run>,
    order: Order,
    waits: IdMap<Wait>,
    /// The waits whose keys may hold the offer of a slot, and would lose it if their group filled.
    offers: BTreeSet<(GroupId, WaitId)>,
    /// The full groups that have a key which keeps its offer for now.
    grace_periods: BTreeMap<GroupId, WaitId>,
    /// The waits that lost their offer to a full group, and whose keys have not run since.
    blocked_offers: BTreeSet<(GroupId, WaitId)>,
    /// The waits that lost their offer to the present pause.
    paused_offers: BTreeSet<WaitId>,
    promotions: IdMap<Promotion>,
    reminders: BTreeSet<(Tick, Reminder)>,
    attachments: IdMap<Attachments>,
    replies_of_runs: IdMap<Reply>,
    tombstones: Tombstones<K>,
    dependents: IdMap<DependentKey>,
    last_seq: Seq,
    /// The running keys whose next run a drain still has to hand out.
    owed_to_drain: usize,
    meter: Option<(Rate, Meter)>,
    rng: Rng,
    metrics: Option<Box<Metrics>>,
    tuning: Option<Box<Tuning>>,
    /// Whether runs are timed: for metrics, for a tuning, for their tenants, or to explain them.
    is_observed: bool,
    /// Whether a hand-out has more to consider than the queued keys: a meter, a tuning, woken runs, or
    /// blocked ones.
    is_contested: bool,
    /// Whether a step has to catch up although no timer is set.
    needs_upkeep: bool,
    /// The time up to which the last step has caught up.
    latest: Tick,
    /// Whether timers have run out that the last step had no time for.
    is_behind: bool,
    /// The last timer whose key could go ahead of the plain `Normal` keys is due no later than this.
    last_overtaker: Tick,
    /// Labels, futures and wake-ups, for the caller to drop once it has released its mutex.
    pub(super) discards: Discards,
}

impl<K> State<K> {
    pub(super) fn new(mut settings: Settings, seed: u64, reports: bool) -> Self {
        let tuner = settings.adaptive.map(|bounds| Tuner::new(bounds, settings.concurrency));
        settings.concurrency = tuner.as_ref().map_or(settings.concurrency, Tuner::limit);
        let keeps_times = reports || settings.keeps_times;
        Self {
            serial: QUEUES.fetch_add(1, Ordering::Relaxed),
            settings,
            phase: Phase::Open,
            is_paused: false,
            links: IdMap::default(),
            heirs: BTreeMap::new(),
            suspended: 0,
            blocked: 0,
            slot_waiters: BTreeSet::new(),
            outputs: 0,
            dormant: Dormant::default(),
            overflow: None,
            holds_calls_back: Arc::default(),
            has_held_calls: false,
            run_limit: settings.concurrency,
            keys: Store::new(keeps_times, settings.has_labels),
            order: Order::new(settings.group_limit),
            waits: IdMap::default(),
            offers: BTreeSet::new(),
            grace_periods: BTreeMap::new(),
            blocked_offers: BTreeSet::new(),
            paused_offers: BTreeSet::new(),
            promotions: IdMap::default(),
            reminders: BTreeSet::new(),
            attachments: IdMap::default(),
            replies_of_runs: IdMap::default(),
            tombstones: Tombstones::new(),
            dependents: IdMap::default(),
            last_seq: NO_SEQ,
            owed_to_drain: 0,
            meter: settings.rate.map(|rate| (rate, Meter::new(&rate))),
            rng: Rng::with_seed(seed),
            is_observed: keeps_times || tuner.is_some() || settings.has_tenants,
            is_contested: settings.rate.is_some() || tuner.is_some(),
            needs_upkeep: true,
            latest: Tick::START,
            is_behind: false,
            last_overtaker: Tick::START,
            metrics: reports.then(Box::default),
            tuning: tuner.map(|tuner| Box::new(Tuning::new(tuner))),
            discards: Discards::default(),
        }
    }

    pub(super) fn outlook(&mut self, now: &mut Now<'_>) -> Outlook {
        if self.is_exhausted() {
            return Outlook::Exhausted;
        }
        let has_room = self.keys.running() < self.run_limit;
        // The metrics count a key when it comes due, even if it cannot be handed out then.
        let watches_timers = self.metrics().is_some() || (self.is_open() && has_room);
        if self.is_behind && (watches_timers || has_room) {
            return Outlook::Take;
        }
        let deadline = if has_room && self.order.has_runnable(&self.keys) {
            let allowed = self.pace_allows_at(now);
            if !now.has_reached(allowed) {
                allowed
            } else if self.new_key_goes_first() && !self.is_kept_from_next_key() {
                return Outlook::Take;
            } else {
                Tick::NEVER
            }
        } else {
            Tick::NEVER
        };
        let timer = self.keys.first_timer().filter(|_| watches_timers).map_or(Tick::NEVER, |t| t.0);
        let reminder = self.reminders.first().filter(|_| !self.grace_periods.is_empty());
        let reminder = reminder.map_or(Tick::NEVER, |&(at, _)| at);
        let deadline = deadline.min(self.next_probe_for_stalled_runs(now));
        let deadline = deadline.min(self.order.rotation.worker_kept_until());
        Outlook::SleepUntil(deadline.min(timer).min(reminder).min(self.next_refresh(now)))
    }

    /// Whether nearly every step needs the time.
    pub(super) fn is_timed(&self) -> bool {
        self.is_observed
    }

    pub(super) fn set_concurrency(&mut self, concurrency: usize) {
        self.settings.concurrency = self.tuning.as_mut().map_or(concurrency, |tuning| {
            tuning.tuner.restart_at(concurrency);
            tuning.tuner.limit()
        });
        self.update_run_limit();
    }

    pub(super) fn set_paused(&mut self, is_paused: bool, now: &mut Now<'_>) {
        if std::mem::replace(&mut self.is_paused, is_paused) != is_paused {
            self.update_run_limit();
            self.review_offers_for_pause(now);
        }
    }

    /// How many runs have a worker, blocked ones too.
    fn at_work(&self) -> usize {
        self.keys.running() - self.suspended
    }

    fn is_full(&self) -> bool {
        self.at_work() >= self.settings.concurrency
    }

    #[inline(never)]
    fn update_run_limit(&mut self) {
        let (at_work, concurrency) = (self.at_work(), self.settings.concurrency);
        self.overflow.take_if(|_| at_work <= concurrency);
        let may_overflow = self.may_overflow();
        // Above the concurrency a new key starts only if it may be the holder that all are waiting for.
        let may_be_awaited = || !self.slot_waiters.is_empty() || self.outputs > 0;
        let workers = if may_overflow && may_be_awaited() { at_work + 1 } else { concurrency };
        let is_running = self.phase != Phase::Closed;
        let hands_out = is_running && !self.is_paused;
        self.run_limit = if hands_out { workers.saturating_add(self.suspended) } else { 0 };
        self.is_contested = self.meter.is_some()
            || self.tuning.is_some()
            || self.blocked + self.suspended > 0
            || self.overflow.is_some();

        let spaces_calls = self.tuning.as_ref().is_some_and(|tuning| tuning.tuner.spaces_calls());
        let holds_calls_back = (self.is_paused && is_running) || (spaces_calls && self.is_open());
        self.holds_calls_back.store(holds_calls_back, Ordering::Relaxed);
    }

    pub(super) fn shut_down(&mut self, phase: Phase) {
        if self.phase == Phase::Open {
            for run in self.keys.run_ids() {
                let is_owed = self.keys[self.keys.run(run).0].location().is_due();
                self.keys.run_mut(run).owed_to_drain = is_owed;
                self.owed_to_drain += usize::from(is_owed);
            }
            self.cancel_futures();
        }
        self.phase = self.phase.max(phase);
        self.review_all_replies();
        self.update_run_limit();
        self.wake_tasks_for_shutdown();
    }

    pub(super) fn next_refresh(&mut self, now: &mut Now<'_>) -> Tick {
        self.metrics().map_or(Tick::NEVER, |metrics| metrics.next_refresh(now.get()))
    }

    #[inline(always)]
    pub(super) fn take_report(&mut self, now: &mut Now<'_>) -> Option<Report> {
        let metrics = self.metrics.as_mut().filter(|_| cfg!(feature = "metrics"))?;
        let starts = || self.keys.runs().filter(|run| !run.is_suspended).map(|run| run.work_began);
        Some(metrics.take_report(now.get(), self.settings.concurrency, starts))
    }

    /// Without the feature this is a constant, and every use compiles to nothing.
    #[inline]
    fn metrics(&mut self) -> Option<&mut Metrics> {
        self.metrics.as_deref_mut().filter(|_| cfg!(feature = "metrics"))
    }

    #[inline(always)]
    fn observe(&mut self, event: Event, now: &mut Now<'_>) {
        if self.is_observed {
            self.tell_observers(event, now.get());
        }
    }

    /// Inlined, so that each caller keeps only the arm for its event.
    #[inline(always)]
    fn tell_observers(&mut self, event: Event, now: Tick) {
        if let Some(metrics) = self.metrics() {
            metrics.observe(event, now);
        }
        if self.tuning.is_some() && event.is_of_a_run() {
            self.tell_tuning(event, now);
        }
        if self.settings.has_tenants && event.is_of_a_run() {
            self.charge_tenant(event);
        }
    }

    #[inline(never)]
    fn tell_tuning(&mut self, event: Event, now: Tick) {
        if let Some(tuning) = &mut self.tuning {
            let spaced_calls = tuning.tuner.spaces_calls();
            tuning.observe(event, now);
            let before = std::mem::replace(&mut self.settings.concurrency, tuning.tuner.limit());
            if (before, spaced_calls) != (tuning.tuner.limit(), tuning.tuner.spaces_calls()) {
                self.update_run_limit();
            }
        }
    }

    #[inline(never)]
    fn charge_tenant(&mut self, event: Event) {
        let (run, is_at_work, took) = match event {
            Event::Started { run, .. } | Event::Returned { run, .. } => (run, true, None),
            Event::SteppedAside { run } => (run, false, None),
            Event::Ended { run, worked, was_aside: false, .. } => (run, false, Some(worked)),
            _ => return,
        };
        let (id, &Run { level, tenant, is_linked, .. }) = self.keys.run(run);
        // The next runs' time does not follow from another tenant's run, or from a wait that was not charged.
        let took = took.filter(|_| {
            self.keys.labels(id).tenant == tenant
                && !(is_linked && self.links[run.get()].was_exempt)
        });
        self.order.rotation.count_worker(level, tenant, is_at_work, took);
    }

    #[inline]
    fn pace_allows_at(&self, now: &mut Now<'_>) -> Tick {
        let by_rate = self.meter.as_ref().map(|(rate, meter)| meter.ready_at(rate, 1, now.get()));
        let by_outage = self.tuning.as_ref().map(|tuning| tuning.tuner.next_start());
        by_rate.max(by_outage).unwrap_or(Tick::START)
    }

    #[inline]
    fn next_seq(&mut self) -> Seq {
        self.last_seq += 1;
        self.last_seq
    }

    /// Makes a key due that was not, as of `at`.
    fn come_due(&mut self, id: Id, at: Tick, now: &mut Now<'_>) {
        self.keys.relocate(id, Location::Held);
        self.end_debounce(id);
        if self.keys[id].seq == NO_SEQ {
            self.keys[id].seq = self.next_seq();
        }
        if self.keys[id].activity() != Activity::Running && self.phase == Phase::Open {
            self.enqueue(id);
        }
        self.observe_due(id, at, now);
    }

    #[inline(always)]
    fn observe_due(&mut self, id: Id, at: Tick, now: &mut Now<'_>) {
        if self.is_observed {
            self.tell_of_due(id, at, now);
        }
    }

    #[inline(never)]
    fn tell_of_due(&mut self, id: Id, at: Tick, now: &mut Now<'_>) {
        if let Some(stamps) = self.keys.stamps_mut(id) {
            stamps.since = if at == Tick::START { now.get() } else { at };
        }
        self.tell_observers(Event::CameDue, now.get());
        if self.tuning.as_ref().is_some_and(|tuning| tuning.has_vacancy()) {
            self.offer_next_probe(id);
        }
    }

    #[cold]
    fn offer_next_probe(&mut self, id: Id) {
        let may_probe = Location::QUEUED.contains(&self.keys[id].location());
        let was_overloaded = self.keys.extra(id).failures.was_overloaded;
        let tuning = self.tuning.as_mut().filter(|_| may_probe);
        if let Some(seq) = tuning.and_then(|tuning| tuning.take_vacancy(was_overloaded)) {
            self.reposition(id, |state| state.keys[id].seq = seq.min(state.keys[id].seq));
        }
    }

    /// Cancels the request for a key's next run, with its sequence number.
    fn withdraw(&mut self, id: Id, now: &mut Now<'_>) {
        let entry = &self.keys[id];
        let (location, run) = (entry.location(), entry.run());
        match location {
            Location::Listed | Location::Sorted => self.order.leave(&mut self.keys, id),
            _ => self.keys.relocate(id, Location::Nowhere),
        }
        self.keys[id].seq = NO_SEQ;
        self.end_debounce(id);
        if let Some(run) = run {
            let was_owed = std::mem::take(&mut self.keys.run_mut(run).owed_to_drain);
            self.owed_to_drain -= usize::from(was_owed);
        }
        if location.is_due() {
            self.restart_clock(id, now);
            self.observe(Event::Withdrawn, now);
        }
    }

    /// For a key that begins a delay.
    #[inline]
    fn restart_clock(&mut self, id: Id, now: &mut Now<'_>) {
        if let Some(stamps) = self.keys.stamps_mut(id) {
            stamps.since = now.get();
        }
    }

    #[inline(always)]
    fn end_debounce(&mut self, id: Id) {
        if self.settings.debounce.is_some() && self.keys.extra(id).debounce_limit.is_some() {
            self.keys.edit_extra(id, |extra| extra.debounce_limit = None);
        }
    }

    /// Releases a key's failures, future and attachments.
    fn clear_extra(&mut self, id: Id) {
        self.take_promotion(id);
        let extra = self.keys.edit_extra(id, |extra| std::mem::replace(extra, Extra::NONE));
        if let Some(wait) = extra.wait {
            self.discard_wait(wait);
        }
        if let Some(attachments) = extra.attachments {
            self.discard_attachments(attachments);
        }
    }

    #[inline(always)]
    fn clear_labels(&mut self, id: Id) {
        if let Some(labels) = self.keys.labels_mut(id).map(std::mem::take) {
            self.leave_labels(labels);
        }
    }

    #[inline(never)]
    fn leave_labels(&mut self, LabelIds { group, tenant }: LabelIds) {
        if let Some(name) = self.order.groups.leave(group) {
            self.discards.push(name);
        }
        if let Some(name) = self.order.rotation.tenants.leave(tenant) {
            self.discards.push(name);
        }
    }

    /// Deletes the entry of a key that is owed nothing.
    #[inline(always)]
    fn forget(&mut self, id: Id) -> K {
        if self.keys[id].has_extra() {
            self.clear_extra(id);
        }
        self.clear_labels(id);
        self.keys.remove(id)
    }
}
