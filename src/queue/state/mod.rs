//! The queue as a state machine: no mutex, no task, no waker. It is given the time, and reports
//! its next deadline.
//!
//! The only foreign code that runs in here is `Eq` and `Clone`, always before anything changes.
//! Whatever has a foreign `Drop` is handed to the caller.

mod entry;
mod groups;
mod hash_index;
mod id_map;
mod inspect;
mod keys;
mod lines;
mod probe;
mod requests;
mod ring;
mod runs;
mod slots;
mod split_table;
mod timers;

use std::time::Duration;

use fastrand::Rng;

use self::entry::{Activity, Id, NO_PLACE, Place, Spot};
pub(super) use self::groups::GroupName;
use self::id_map::IdMap;
use self::keys::Keys;
use self::lines::Lines;
use self::probe::Probe;
pub(super) use self::probe::Report;
pub(super) use self::requests::{Arrival, Timing};
pub(super) use self::runs::{Finished, Next, Started};
use self::runs::{Run, Wait};
use self::slots::Slots;
use self::timers::Timers;
use crate::pace::rate::Meter;
use crate::time::{Clock, Tick};
use crate::{Backoff, Jitter, Rate};

pub(super) type RunId = slots::SlotId;
pub(super) type WaitId = u32;

/// The settings that shape the state machine, already validated.
#[derive(Debug, Clone, Copy)]
pub(super) struct Settings {
    pub(super) concurrency: usize,
    pub(super) backoff: Backoff,
    pub(super) jitter: Jitter,
    pub(super) max_advances: u32,
    pub(super) group_limit: usize,
    pub(super) debounce: Option<Debounce>,
    pub(super) rate: Option<Rate>,
    pub(super) max_keys: usize,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Debounce {
    pub(super) quiet: Duration,
    pub(super) max_wait: Duration,
}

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
    fn get(&mut self) -> Tick {
        *self.tick.get_or_insert_with(|| self.clock.now())
    }

    /// [`Tick::START`] stands for "at once".
    #[inline]
    fn after(&mut self, delay: Duration) -> Tick {
        if delay.is_zero() { Tick::START } else { self.get().after(delay) }
    }

    #[inline]
    fn has_reached(&mut self, moment: Tick) -> bool {
        moment == Tick::START || moment <= self.get()
    }
}

/// It only ever moves down this list.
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

pub(super) struct State<K> {
    settings: Settings,
    phase: Phase,
    keys: Keys<K>,
    lines: Lines,
    timers: Timers,
    runs: Slots<Run>,
    waits: IdMap<Wait>,
    last_place: Place,
    /// The running keys whose next run a drain still has to hand out.
    owed_to_drain: usize,
    meter: Option<(Rate, Meter)>,
    rng: Rng,
    probe: Option<Box<Probe>>,
    /// Groups and futures, for the caller to drop once it has released its mutex.
    pub(super) discards: Vec<Box<dyn Send>>,
}

impl<K> State<K> {
    pub(super) fn new(settings: Settings, seed: u64, probed: bool) -> Self {
        Self {
            settings,
            phase: Phase::Open,
            keys: Keys::new(),
            lines: Lines::new(settings.group_limit),
            timers: Timers::default(),
            runs: Slots::default(),
            waits: IdMap::default(),
            last_place: NO_PLACE,
            owed_to_drain: 0,
            meter: settings.rate.map(|rate| (rate, Meter::new(&rate))),
            rng: Rng::with_seed(seed),
            probe: probed.then(Box::default),
            discards: Vec::new(),
        }
    }

    /// Lets the timers that have run out take their places. Every step begins with this, so that
    /// the order of keys does not depend on whether a getter was there to see them come due.
    #[inline(always)]
    pub(super) fn catch_up(&mut self, now: &mut Now<'_>) {
        if self.timers.first().is_some() {
            self.fire_timers(now.get(), now);
        }
    }

    fn fire_timers(&mut self, until: Tick, now: &mut Now<'_>) {
        while let Some((due, id)) = self.timers.first().filter(|&(due, _)| due <= until) {
            self.come_due(id, due, now);
        }
    }

    /// Whether there are discards to drop or a report to take.
    #[inline(always)]
    pub(super) fn has_news(&mut self) -> bool {
        !self.discards.is_empty() || self.probe().is_some()
    }

    pub(super) fn outlook(&mut self, now: &mut Now<'_>) -> Outlook {
        if self.is_exhausted() {
            return Outlook::Exhausted;
        }
        let deadline = if self.runs.len() >= self.settings.concurrency {
            Tick::NEVER
        } else if self.lines.has_runnable() {
            let allowed = self.rate_allows_at(now);
            if now.has_reached(allowed) {
                return Outlook::Take;
            }
            allowed
        } else {
            Tick::NEVER
        };
        // The metrics count a key when it comes due, even if it cannot be handed out then.
        let watches_timers = self.probe().is_some()
            || (self.phase == Phase::Open && self.runs.len() < self.settings.concurrency);
        let timer = self.timers.first().filter(|_| watches_timers).map_or(Tick::NEVER, |t| t.0);
        Outlook::SleepUntil(deadline.min(timer).min(self.next_refresh(now)))
    }

    pub(super) fn set_concurrency(&mut self, concurrency: usize) {
        self.settings.concurrency = concurrency;
    }

    pub(super) fn shut_down(&mut self, phase: Phase) {
        if self.phase == Phase::Open {
            for id in self.runs.ids() {
                let run = &mut self.runs[id];
                run.owed_to_drain = self.keys[run.id].spot.is_due();
                self.owed_to_drain += usize::from(run.owed_to_drain);
            }
            self.discards.extend(self.waits.values_mut().filter_map(|w| w.future.take()));
        }
        self.phase = self.phase.max(phase);
    }

    pub(super) fn next_refresh(&mut self, now: &mut Now<'_>) -> Tick {
        self.probe().map_or(Tick::NEVER, |probe| probe.next_refresh(now.get()))
    }

    #[inline]
    pub(super) fn take_report(&mut self, now: &mut Now<'_>) -> Option<Report> {
        self.probe().map(|probe| probe.take_report(now.get()))
    }

    /// Without the feature this is a constant, and every use of the probe compiles to nothing.
    #[inline]
    fn probe(&mut self) -> Option<&mut Probe> {
        self.probe.as_deref_mut().filter(|_| cfg!(feature = "metrics"))
    }

    #[inline]
    fn rate_allows_at(&self, now: &mut Now<'_>) -> Tick {
        self.meter.as_ref().map_or(Tick::START, |(rate, meter)| meter.ready_at(rate, 1, now.get()))
    }

    #[inline]
    fn next_place(&mut self) -> Place {
        self.last_place += 1;
        self.last_place
    }

    /// Makes a key due that was not, as of `at`.
    fn come_due(&mut self, id: Id, at: Tick, now: &mut Now<'_>) {
        if self.keys[id].spot == Spot::Timer {
            self.timers.remove(&mut self.keys, id);
            self.end_debounce(id);
        }
        if self.keys[id].place == NO_PLACE {
            self.keys[id].place = self.next_place();
        }
        if self.keys[id].activity != Activity::Running && self.phase == Phase::Open {
            self.lines.insert(&mut self.keys, id);
        } else {
            self.keys.set_spot(id, Spot::Held);
        }
        if let Some(probe) = self.probe() {
            probe.came_due(id, if at == Tick::START { now.get() } else { at });
        }
    }

    /// Cancels the request for a key's next run, with its place.
    fn withdraw(&mut self, id: Id) {
        match self.keys[id].spot {
            Spot::Nowhere | Spot::Held => {}
            Spot::Timer => self.timers.remove(&mut self.keys, id),
            Spot::Listed | Spot::Sorted | Spot::Grouped => self.lines.remove(&mut self.keys, id),
        }
        self.keys.set_spot(id, Spot::Nowhere);
        self.keys[id].place = NO_PLACE;
        self.end_debounce(id);
        if let Some(run) = self.keys[id].run() {
            self.owed_to_drain -= usize::from(std::mem::take(&mut self.runs[run].owed_to_drain));
        }
        if let Some(probe) = self.probe() {
            probe.no_longer_due(id);
        }
    }

    fn end_debounce(&mut self, id: Id) {
        if self.keys.extra(id).debounce_limit.is_some() {
            self.keys.edit_extra(id, |extra| extra.debounce_limit = None);
        }
    }

    /// Lets go of a key's failures, future and group.
    fn clear_extra(&mut self, id: Id) {
        let extra = self.keys.edit_extra(id, |extra| std::mem::replace(extra, entry::Extra::NONE));
        self.discard_wait(extra.wait);
        self.discards.extend(extra.group.and_then(|group| self.lines.groups.leave(group)));
    }

    fn discard_wait(&mut self, wait: Option<WaitId>) {
        self.discards.extend(wait.and_then(|wait| self.waits.remove(wait)?.future));
    }

    /// Deletes the entry of a key that is owed nothing.
    #[inline(always)]
    fn forget(&mut self, id: Id) -> K {
        if self.keys[id].has_extra {
            self.clear_extra(id);
        }
        let (key, moved_from) = self.keys.remove(id);
        if let Some(from) = moved_from {
            self.follow(from, id);
        }
        key
    }

    /// Points whatever referred to an entry at its new id.
    #[inline(always)]
    fn follow(&mut self, from: Id, id: Id) {
        match self.keys[id].spot {
            Spot::Nowhere | Spot::Held => {}
            Spot::Timer => self.timers.follow(&self.keys, id),
            Spot::Listed | Spot::Sorted | Spot::Grouped => self.lines.follow(&mut self.keys, id),
        }
        if let Some(run) = self.keys[id].run() {
            self.runs[run].id = id;
        }
        if let Some(wait) = self.keys.extra(id).wait {
            self.waits[wait].id = id;
        }
        if let Some(probe) = self.probe() {
            probe.follow(from, id);
        }
    }
}
