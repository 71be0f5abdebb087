//! The queue as a state machine: no mutex, no task, no waker. It is given the time, and reports
//! its next deadline.
//!
//! The only foreign code that runs in here is `Eq` and `Clone`, always before anything changes.
//! Whatever has a foreign `Drop` is handed to the caller.

mod actions;
mod causes;
mod given_up;
mod inspect;
mod labels;
mod notes;
mod order;
mod promotions;
mod requests;
mod runs;
mod waits;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fastrand::Rng;

pub(super) use self::causes::{Glance, Sighting};
use self::given_up::GivenUp;
pub(super) use self::labels::{Label, Labels};
use self::notes::Note;
use self::order::Order;
use self::promotions::Promotion;
pub(super) use self::requests::{Arrival, Timing};
use self::runs::{Aside, Run};
pub(super) use self::runs::{Finished, Started};
use self::waits::Wait;
use super::bell::Claims;
use super::event::Event;
use super::metrics::{Report, Tally};
use super::reply::Reply;
use super::settings::Settings;
use super::store::{
    Activity, Extra, GroupId, Id, IdMap, LabelIds, Location, NO_PLACE, Place, PromotionId, Store,
    WaitId,
};
use super::tuning::Tuning;
use crate::Rate;
use crate::pace::adaptive::Tuner;
use crate::pace::rate::Meter;
use crate::time::{Clock, Tick};

/// The time of one step. Reading a clock costs as much as an add, so it is read only if needed.
pub(super) struct Now<'a> {
    clock: &'a Clock,
    tick: Option<Tick>,
}

impl<'a> Now<'a> {
    #[inline]
    pub(super) fn new(clock: &'a Clock) -> Self {
        Self { clock, tick: None }
    }

    #[inline]
    pub(super) fn get(&mut self) -> Tick {
        *self.tick.get_or_insert_with(|| self.clock.now())
    }

    /// [`Tick::START`] stands for "at once".
    #[inline]
    fn after(&mut self, delay: Duration) -> Tick {
        if delay.is_zero() { Tick::START } else { self.get().after(delay) }
    }

    #[inline]
    pub(super) fn has_reached(&mut self, moment: Tick) -> bool {
        moment == Tick::START || moment <= self.get()
    }
}

/// A queue moves only down this list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Open,
    Draining,
    Closed,
}

/// What a getter should do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outlook {
    Take,
    /// Nothing changes by itself before then, which may be never.
    SleepUntil(Tick),
    /// Nothing will be handed out again.
    Exhausted,
}

/// Something to do at a time, for a key that may be in line and so can have no timer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reminder {
    Promote(PromotionId),
    EndReprieve(WaitId),
}

/// Tells the queues of a process apart, for a limit that several share.
static QUEUES: AtomicU64 = AtomicU64::new(0);

pub(super) struct State<K> {
    serial: u64,
    settings: Settings,
    phase: Phase,
    is_paused: bool,
    /// The runs that stand aside, by their ids.
    asides: IdMap<Aside>,
    claims: Claims,
    /// No key is handed out while this many run. It follows from the five fields above.
    run_limit: usize,
    keys: Store<K, Run>,
    order: Order,
    waits: IdMap<Wait>,
    /// The waits whose keys may hold the offer of a slot, and would lose it if their group filled.
    offers: BTreeSet<(GroupId, WaitId)>,
    /// The full groups that have a key which keeps its offer for now.
    reprieves: BTreeSet<GroupId>,
    promotions: IdMap<Promotion>,
    reminders: BTreeSet<(Tick, Reminder)>,
    notes: IdMap<Note>,
    replies_of_runs: IdMap<Reply>,
    given_up: GivenUp<K>,
    last_place: Place,
    /// The running keys whose next run a drain still has to hand out.
    owed_to_drain: usize,
    meter: Option<(Rate, Meter)>,
    rng: Rng,
    tally: Option<Box<Tally>>,
    tuning: Option<Box<Tuning>>,
    /// Whether runs are timed: for a tally, for a tuning, or to explain them.
    is_observed: bool,
    /// Whether there is a meter or a tuning, either of which can put a hand-out off.
    is_paced: bool,
    /// Labels, futures and wake-ups, for the caller to drop once it has released its mutex.
    pub(super) discards: Vec<Box<dyn Send>>,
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
            asides: IdMap::default(),
            claims: Claims::default(),
            run_limit: settings.concurrency,
            keys: Store::new(keeps_times, settings.has_labels),
            order: Order::new(settings.group_limit),
            waits: IdMap::default(),
            offers: BTreeSet::new(),
            reprieves: BTreeSet::new(),
            promotions: IdMap::default(),
            reminders: BTreeSet::new(),
            notes: IdMap::default(),
            replies_of_runs: IdMap::default(),
            given_up: GivenUp::new(),
            last_place: NO_PLACE,
            owed_to_drain: 0,
            meter: settings.rate.map(|rate| (rate, Meter::new(&rate))),
            rng: Rng::with_seed(seed),
            is_observed: keeps_times || tuner.is_some(),
            is_paced: settings.rate.is_some() || tuner.is_some(),
            tally: reports.then(Box::default),
            tuning: tuner.map(|tuner| Box::new(Tuning::new(tuner))),
            discards: Vec::new(),
        }
    }

    /// Lets the timers that have run out take their places. Every step begins with this, so that
    /// the order of keys does not depend on whether a getter was there to see them come due.
    #[inline(always)]
    pub(super) fn catch_up(&mut self, now: &mut Now<'_>) {
        // Its report will need the time. Reading a clock waits for all earlier work, so do it first.
        if self.tally().is_some() {
            now.get();
        }
        if !self.asides.is_empty() {
            self.update_run_limit();
        }
        if !self.reminders.is_empty() {
            self.fire_reminders(now);
        }
        if self.keys.first_timer().is_some() {
            self.fire_timers(now.get(), now);
        }
    }

    /// Each after the timers that ran out before it.
    #[cold]
    fn fire_reminders(&mut self, now: &mut Now<'_>) {
        while let Some(&(at, reminder)) = self.reminders.first().filter(|it| it.0 <= now.get()) {
            self.fire_timers(at, now);
            match reminder {
                Reminder::Promote(it) => {
                    self.promote_now(self.keys.resolve(self.promotions[it].key))
                }
                Reminder::EndReprieve(wait) => self.end_reprieve(wait, now),
            }
        }
    }

    #[inline]
    fn fire_timers(&mut self, until: Tick, now: &mut Now<'_>) {
        if self.keys.first_timer().is_some_and(|(due, _)| due <= until) {
            self.fire_due_timers(until, now);
        }
    }

    #[inline(never)]
    fn fire_due_timers(&mut self, until: Tick, now: &mut Now<'_>) {
        let is_plain =
            self.is_open() && !self.settings.has_labels && self.settings.debounce.is_none();
        for (due, id) in self.keys.take_timers_if_many(until) {
            let entry = &self.keys[id];
            if is_plain && entry.place == NO_PLACE && entry.activity() == Activity::Resting {
                let place = self.next_place();
                self.keys.append_expired(id, place);
                self.observe_due(id, due, now);
            } else {
                self.keys.hold_off_timer(id);
                self.come_due(id, due, now);
            }
            self.update_link(id, now);
        }
        while let Some((due, id)) = self.keys.first_timer().filter(|&(due, _)| due <= until) {
            self.come_due(id, due, now);
            self.update_link(id, now);
        }
    }

    pub(super) fn outlook(&mut self, now: &mut Now<'_>) -> Outlook {
        if self.is_exhausted() {
            return Outlook::Exhausted;
        }
        let has_room = self.keys.running() < self.run_limit;
        let deadline = if has_room && self.order.has_runnable(&self.keys) {
            let allowed = self.pace_allows_at(now);
            if now.has_reached(allowed) {
                return Outlook::Take;
            }
            allowed
        } else {
            Tick::NEVER
        };
        // The metrics count a key when it comes due, even if it cannot be handed out then.
        let watches_timers = self.tally().is_some() || (self.is_open() && has_room);
        let timer = self.keys.first_timer().filter(|_| watches_timers).map_or(Tick::NEVER, |t| t.0);
        let reminder = self.reminders.first().filter(|_| !self.reprieves.is_empty());
        let reminder = reminder.map_or(Tick::NEVER, |&(at, _)| at);
        Outlook::SleepUntil(deadline.min(timer).min(reminder).min(self.next_refresh(now)))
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
            if is_paused {
                self.block_all_offers(now);
            }
        }
    }

    #[inline(never)]
    fn update_run_limit(&mut self) {
        let hands_out = !self.is_paused && self.phase != Phase::Closed;
        let lent = match self.asides.len() {
            0 => 0,
            asides => asides.saturating_sub(self.claims.load(Ordering::Relaxed)),
        };
        let limit = self.settings.concurrency.saturating_add(lent);
        self.run_limit = if hands_out { limit } else { 0 };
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
    }

    pub(super) fn next_refresh(&mut self, now: &mut Now<'_>) -> Tick {
        self.tally().map_or(Tick::NEVER, |tally| tally.next_refresh(now.get()))
    }

    #[inline(always)]
    pub(super) fn take_report(&mut self, now: &mut Now<'_>) -> Option<Report> {
        let tally = self.tally.as_mut().filter(|_| cfg!(feature = "metrics"))?;
        let starts = || self.keys.runs().filter(|run| !run.is_aside).map(|run| run.work_began);
        Some(tally.take_report(now.get(), self.settings.concurrency, starts))
    }

    /// Without the feature this is a constant, and every use compiles to nothing.
    #[inline]
    fn tally(&mut self) -> Option<&mut Tally> {
        self.tally.as_deref_mut().filter(|_| cfg!(feature = "metrics"))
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
        if let Some(tally) = self.tally() {
            tally.hear(event, now);
        }
        if self.tuning.is_some() {
            self.tell_tuning(event, now);
        }
    }

    #[inline(never)]
    fn tell_tuning(&mut self, event: Event, now: Tick) {
        if let Some(tuning) = &mut self.tuning {
            tuning.hear(event, now);
            self.settings.concurrency = tuning.tuner.limit();
            self.update_run_limit();
        }
    }

    #[inline]
    fn pace_allows_at(&self, now: &mut Now<'_>) -> Tick {
        let by_rate = self.meter.as_ref().map(|(rate, meter)| meter.ready_at(rate, 1, now.get()));
        let by_outage = self.tuning.as_ref().map(|tuning| tuning.tuner.next_start());
        by_rate.max(by_outage).unwrap_or(Tick::START)
    }

    #[inline]
    fn next_place(&mut self) -> Place {
        self.last_place += 1;
        self.last_place
    }

    /// Makes a key due that was not, as of `at`.
    fn come_due(&mut self, id: Id, at: Tick, now: &mut Now<'_>) {
        self.keys.relocate(id, Location::Held);
        self.end_debounce(id);
        if self.keys[id].place == NO_PLACE {
            self.keys[id].place = self.next_place();
        }
        if self.keys[id].activity() != Activity::Running && self.phase == Phase::Open {
            self.order.join(&mut self.keys, id);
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
        if self.tuning.as_ref().is_some_and(|tuning| tuning.tuner.is_in_outage()) {
            self.offer_next_probe(id);
        }
    }

    #[cold]
    fn offer_next_probe(&mut self, id: Id) {
        let may_probe = Location::IN_LINE.contains(&self.keys[id].location())
            && !self.keys.extra(id).failures.was_overloaded;
        let tuning = self.tuning.as_mut().filter(|_| may_probe);
        if let Some(place) = tuning.and_then(|tuning| tuning.take_vacancy()) {
            self.out_of_line(id, |state| state.keys[id].place = place.min(state.keys[id].place));
        }
    }

    /// Cancels the request for a key's next run, with its place.
    fn withdraw(&mut self, id: Id, now: &mut Now<'_>) {
        let entry = &self.keys[id];
        let (location, run) = (entry.location(), entry.run());
        match location {
            Location::Listed | Location::Sorted => self.order.leave(&mut self.keys, id),
            _ => self.keys.relocate(id, Location::Nowhere),
        }
        self.keys[id].place = NO_PLACE;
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

    /// Lets go of a key's failures, future and note.
    fn clear_extra(&mut self, id: Id) {
        self.take_promotion(id);
        let extra = self.keys.edit_extra(id, |extra| std::mem::replace(extra, Extra::NONE));
        if let Some(wait) = extra.wait {
            self.discard_wait(wait);
        }
        if let Some(note) = extra.note {
            self.discard_note(note);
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
