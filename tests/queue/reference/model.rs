//! The simplest queue that follows the rules: a map, searched whole for every question.

use std::collections::BTreeMap;

use keylane::{KeyState, Priority};

use super::ops::{Add, End, Key, Setup};

/// Milliseconds.
pub type Time = u64;
pub const NEVER: Time = Time::MAX;
pub const PRIORITIES: [Priority; 3] = [Priority::Low, Priority::Normal, Priority::High];

pub const BACKOFF: (Time, Time) = (2, 16);
pub const DEBOUNCE: (Time, Time) = (3, 7);
pub const WINDOW: (usize, Time) = (3, 5);
pub const MAX_ADVANCES: u32 = 2;
pub const MAX_KEYS: usize = 4;

#[derive(Debug, Clone, Copy)]
struct Request {
    priority: Priority,
    /// When it comes due, and a serial that orders equal times. `None` once it has.
    timer: Option<(Time, u64)>,
    place: Option<u64>,
    debounce_limit: Option<Time>,
    /// It was due when the drain began.
    drained: bool,
}

#[derive(Debug, Clone, Copy)]
struct Run {
    priority: Priority,
    place: u64,
    group: Option<u8>,
    insisted_on: Time,
    began_in_backoff: bool,
    removed: bool,
}

#[derive(Debug, Clone, Copy, Default)]
struct Failures {
    count: u32,
    doublings: u32,
    backoff_ends: Time,
    not_before: Time,
}

#[derive(Debug, Clone, Copy, Default)]
struct Entry {
    request: Option<Request>,
    run: Option<Run>,
    parked: Option<Priority>,
    holds_future: bool,
    group: Option<u8>,
    failures: Failures,
    advances: u32,
}

impl Entry {
    fn is_due(&self) -> bool {
        self.request.is_some_and(|request| request.timer.is_none())
    }
}

#[derive(Default)]
pub struct Model {
    setup: Setup,
    pub now: Time,
    pub concurrency: usize,
    entries: BTreeMap<Key, Entry>,
    serial: u64,
    passed_over: [u32; 3],
    hand_outs: Vec<Time>,
    pub shut_down: bool,
    closed: bool,
}

impl Model {
    pub fn new(setup: Setup) -> Self {
        Self { setup, concurrency: setup.concurrency(), ..Self::default() }
    }

    fn entry(&mut self, key: Key) -> &mut Entry {
        self.entries.entry(key).or_default()
    }

    fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Moves the key's request to `due`.
    fn set_time(&mut self, key: Key, due: Time) {
        let (now, serial) = (self.now, self.serial());
        let request = self.entry(key).request.as_mut().unwrap();
        request.timer = (due > now).then_some((due, serial));
        if due <= now {
            request.place.get_or_insert(serial);
            request.debounce_limit = None;
        }
    }

    /// Makes sure that the key has a request of at least this priority, and returns its time.
    fn ask(&mut self, key: Key, priority: Priority) -> Option<Time> {
        let new = self.entry(key).request.is_none();
        let blank =
            Request { priority, timer: None, place: None, debounce_limit: None, drained: false };
        let request = self.entry(key).request.get_or_insert(blank);
        request.priority = request.priority.max(priority);
        (!new).then_some(request.timer.map_or(0, |timer| timer.0))
    }

    fn merge(&mut self, key: Key, due: Time, priority: Priority) {
        if self.ask(key, priority).is_none_or(|present| due < present) {
            self.set_time(key, due);
        }
        let limit = &mut self.entry(key).request.as_mut().unwrap().debounce_limit;
        *limit = limit.map(|limit| limit.min(due));
    }

    /// Sets a request back to `due`, at the cost of its place.
    fn set_back(&mut self, key: Key, due: Time) {
        let priority = self.entry(key).request.take().map_or(Priority::Normal, |r| r.priority);
        self.merge(key, due, priority);
    }

    pub fn add(&mut self, key: Key, add: Add) {
        let (now, priority) = (self.now, add.priority.get());
        let debounced = self.setup.debounced && add.delay.get() == 0;
        let due = now.saturating_add(if debounced { DEBOUNCE.0 } else { add.delay.get() });
        let group = self.setup.group(add.group);
        let entry = self.entry(key);
        entry.group = group;
        let earliest = match &mut entry.run {
            Some(_) if add.respects_backoff => 0,
            Some(run) => {
                run.insisted_on = run.insisted_on.min(due);
                0
            }
            None if add.respects_backoff => entry.failures.backoff_ends,
            None => entry.failures.not_before,
        };
        if !debounced || earliest > due || entry.is_due() {
            return self.merge(key, due.max(earliest), priority);
        }
        let present = self.ask(key, priority);
        let limit = &mut self.entry(key).request.as_mut().unwrap().debounce_limit;
        let due = due.min(*limit.get_or_insert(present.unwrap_or(NEVER).min(now + DEBOUNCE.1)));
        if present != Some(due) {
            self.set_time(key, due);
        }
    }

    pub fn is_full_for(&self, key: Key) -> bool {
        self.setup.bounded && self.entries.len() >= MAX_KEYS && !self.entries.contains_key(&key)
    }

    pub fn reschedule(&mut self, key: Key, delay: Time, group: u8) {
        let (now, group) = (self.now, self.setup.group(group));
        let entry = self.entry(key);
        entry.group = group;
        let due = now.saturating_add(delay).max(entry.failures.not_before);
        entry.run.iter_mut().for_each(|run| run.insisted_on = due);
        match entry.request {
            Some(request) if due <= now => self.merge(key, due, request.priority),
            _ => self.set_back(key, due),
        }
    }

    pub fn remove(&mut self, key: Key) -> bool {
        let Some(entry) = self.entries.remove(&key) else { return false };
        let Some(run) = entry.run else { return true };
        self.entry(key).run = Some(Run { removed: true, insisted_on: NEVER, ..run });
        !run.removed || entry.request.is_some()
    }

    pub fn pass_time(&mut self, time: Time) {
        self.now += time;
        let timers = self.entries.iter().filter_map(|(&key, e)| Some((e.request?.timer?, key)));
        for ((due, _), key) in BTreeMap::from_iter(timers) {
            if due <= self.now {
                self.set_time(key, due);
            }
        }
    }

    pub fn shut_down(&mut self, close: bool) {
        for entry in self.entries.values_mut().filter(|_| !self.shut_down) {
            entry.holds_future = false;
            entry.request.iter_mut().for_each(|request| request.drained = request.timer.is_none());
        }
        (self.shut_down, self.closed) = (true, self.closed || close);
    }

    pub fn is_exhausted(&self) -> bool {
        let owed = self.entries.values().any(|e| e.request.is_some_and(|request| request.drained));
        self.closed || (self.shut_down && !owed)
    }

    pub fn is_idle(&self) -> bool {
        self.entries.is_empty() || (self.is_exhausted() && self.runs().count() == 0)
    }

    fn runs(&self) -> impl Iterator<Item = Run> {
        self.entries.values().filter_map(|entry| entry.run)
    }

    /// The first key at this priority that could run.
    fn first(&self, priority: Priority) -> Option<Key> {
        let has_room = |group: Option<u8>| {
            let running = self.runs().filter(|run| run.group == group).count();
            group.is_none() || running < self.setup.group_limit()
        };
        let could_run =
            |entry: &Entry| entry.is_due() && entry.run.is_none() && has_room(entry.group);
        let requests = self.entries.iter().filter(|(_, entry)| could_run(entry));
        requests
            .filter_map(|(&key, entry)| Some((entry.request?, key)))
            .filter(|(request, _)| request.priority == priority)
            .filter(|(request, _)| request.drained || !self.shut_down)
            .min_by_key(|(request, _)| request.place)
            .map(|(_, key)| key)
    }

    pub fn next(&self) -> Option<Key> {
        let recent = self.hand_outs.iter().filter(|&&at| at + WINDOW.1 > self.now).count();
        let paced = self.setup.paced && recent >= WINDOW.0;
        if self.closed || paced || self.runs().count() >= self.concurrency {
            return None;
        }
        // The highest level whose turn still lets every other be served in time.
        let firsts = PRIORITIES.map(|priority| self.first(priority));
        let leaves_time = |served: usize| {
            let others = (0..3).filter(|&level| level != served && firsts[level].is_some());
            let mut waits = Vec::from_iter(others.map(|level| self.passed_over[level] + 1));
            waits.sort_by(|a, b| b.cmp(a));
            waits.iter().zip(0..).all(|(wait, ahead)| wait + ahead <= 9)
        };
        (0..3).rev().filter(|&level| leaves_time(level)).find_map(|level| firsts[level])
    }

    /// Hands out the next key, with its failure count.
    pub fn start(&mut self) -> Option<(Key, u32)> {
        let (key, now) = (self.next()?, self.now);
        let priority = self.entries[&key].request?.priority;
        self.passed_over = [0, 1, 2].map(|level| {
            let waits = PRIORITIES[level] != priority && self.first(PRIORITIES[level]).is_some();
            if waits { self.passed_over[level] + 1 } else { 0 }
        });
        self.hand_outs.push(now);
        let entry = self.entry(key);
        entry.parked = None;
        entry.run = Some(Run {
            priority,
            place: entry.request.take()?.place?,
            group: entry.group,
            insisted_on: NEVER,
            began_in_backoff: now < entry.failures.backoff_ends,
            removed: false,
        });
        Some((key, entry.failures.count))
    }

    pub fn finish(&mut self, key: Key, end: End, priority: Option<Priority>) {
        let run = self.entry(key).run.take().unwrap();
        if !run.removed {
            self.apply(key, run, end, priority);
        }
        self.entries.retain(|_, e| e.request.is_some() || e.run.is_some() || e.parked.is_some());
    }

    fn apply(&mut self, key: Key, run: Run, end: End, priority: Option<Priority>) {
        let (now, shut_down) = (self.now, self.shut_down);
        let entry = self.entry(key);
        let (before, advances) = (entry.failures, entry.advances);
        (entry.failures, entry.advances, entry.holds_future) = (Failures::default(), 0, false);
        let calmed = run.priority.min(Priority::Normal);
        let next = match end {
            End::Done | End::GiveUp => None,
            End::Requeue(delay) => Some((now.saturating_add(delay.get()), calmed)),
            End::Advance(delay) => {
                entry.advances = if advances < MAX_ADVANCES { advances + 1 } else { 0 };
                Some((now.saturating_add(delay.get()), run.priority))
            }
            End::Retry(delay) => {
                let doublings =
                    before.doublings + u32::from(before.count > 0 && !run.began_in_backoff);
                let backoff = (BACKOFF.0 << doublings.min(8)).min(BACKOFF.1);
                let not_before = now.saturating_add(delay.get());
                let backoff_ends = not_before.max(now + backoff);
                entry.failures =
                    Failures { count: before.count + 1, doublings, backoff_ends, not_before };
                Some((backoff_ends, calmed))
            }
            End::Wait => {
                (entry.failures, entry.holds_future) = (before, !shut_down);
                entry.parked = Some(priority.unwrap_or(Priority::High));
                None
            }
        };

        let Entry { failures, advances, request, .. } = *entry;
        let earliest = run.insisted_on.min(failures.backoff_ends).max(failures.not_before);
        if request.is_some_and(|request| request.timer.map_or(now, |timer| timer.0) < earliest) {
            self.set_back(key, earliest);
        }
        if let Some((due, usual)) = next {
            self.merge(key, due, priority.unwrap_or(usual));
        }
        if advances > 0 {
            self.entry(key).request.as_mut().unwrap().place = Some(run.place);
        }
    }

    pub fn end_future(&mut self, key: Key) {
        let entry = self.entries.get_mut(&key).filter(|entry| entry.holds_future);
        if let Some(priority) = entry.and_then(|entry| entry.parked.take()) {
            self.merge(key, self.now, priority);
        }
    }

    pub fn holds_future(&self, key: Key) -> bool {
        self.entries.get(&key).is_some_and(|entry| entry.holds_future)
    }

    pub fn unfinished(&self) -> Vec<Key> {
        let owed = self.entries.iter().filter(|(_, e)| e.request.is_some() || e.parked.is_some());
        owed.map(|(&key, _)| key).collect()
    }

    /// The state, the priority, the failures and the time until due.
    pub fn status(&self, key: Key) -> Option<(KeyState, Priority, u32, Option<Time>)> {
        let entry = self.entries.get(&key)?;
        let state = match entry {
            Entry { run: Some(_), .. } => KeyState::Running,
            _ if entry.is_due() => KeyState::Ready,
            Entry { parked: Some(_), .. } => KeyState::Waiting,
            _ => KeyState::Delayed,
        };
        let priority = entry.run.map(|run| run.priority).or(entry.request.map(|r| r.priority));
        let due_in = entry.request.map(|request| match request.timer {
            None => 0,
            Some((NEVER, _)) => NEVER,
            Some((due, _)) => due - self.now,
        });
        Some((state, priority.or(entry.parked)?, entry.failures.count, due_in))
    }
}
