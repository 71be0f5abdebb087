//! The simplest queue that follows the rules: a map, searched whole for every question.

use std::collections::{BTreeMap, VecDeque};

use keylane::{KeyState, Priority};

use super::dependencies::Dependencies;
use super::ops::{self, Add, End, Key, Setup};
use super::order::{Candidate, Contests, Order};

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
    forced_due: Time,
    began_in_backoff: bool,
    removed: bool,
    is_resynced: bool,
    is_superseded: bool,
    is_aside: bool,
    has_stood_aside: bool,
    has_returned: bool,
    /// What it started with.
    level: Priority,
    /// The highest priority that it has or was added at, once it is linked.
    raised: Option<Priority>,
    /// What it inherits from the keys that wait for room in its group.
    loan: Option<Priority>,
    tenant: Option<u8>,
}

impl Run {
    /// `None` until it is linked.
    fn standing(&self) -> Option<Priority> {
        self.raised.max(self.loan)
    }
}

#[derive(Debug, Clone, Copy, Default)]
struct Failures {
    count: u32,
    backoff_steps: u32,
    backoff_ends: Time,
    not_before: Time,
    spacing: Spacing,
}

impl Failures {
    fn forgotten(self) -> Self {
        Self { not_before: self.not_before, spacing: self.spacing, ..Self::default() }
    }
}

#[derive(Debug, Clone, Copy, Default)]
struct Spacing {
    until: Time,
    streak: u32,
    is_hurried: bool,
}

fn backoff(steps: u32) -> Time {
    (BACKOFF.0 << steps.saturating_sub(1).min(8)).min(BACKOFF.1)
}

#[derive(Debug, Clone, Copy, Default)]
struct Entry {
    request: Option<Request>,
    run: Option<Run>,
    parked: Option<Priority>,
    holds_future: bool,
    group: Option<u8>,
    tenant: Option<u8>,
    /// When a key that a resync brought forward gets its priority back, with a serial.
    promotion: Option<(Time, u64, Priority)>,
    failures: Failures,
    advances: u32,
    /// Somebody awaits its next run.
    is_awaited: bool,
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
    concurrency: usize,
    entries: BTreeMap<Key, Entry>,
    serial: u64,
    last_place: u64,
    order: Order,
    /// The runs that stood aside, and want a worker.
    woken: Vec<Key>,
    /// The runs whose priority has risen. They are woken after the step that raised them.
    risen: VecDeque<Key>,
    /// The line as of the last `refresh`, by key, level and group.
    known_line: Vec<(Key, usize, Option<u8>)>,
    contests: Contests,
    /// The keys that have left by giving up. No test plays enough time for one to be forgotten.
    given_up: BTreeMap<Key, Spacing>,
    pub dependencies: Dependencies,
    /// A key waits for the group of another tenant's run. Whether that run inherits its turn depends on the
    /// tenants' backlogs and shares of time, which this does not predict.
    pub may_have_lent_a_turn: bool,
    has_stepped_aside: bool,
    pub paused: bool,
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
        let request = self.entries.get_mut(&key).unwrap().request.as_mut().unwrap();
        request.timer = (due > now).then_some((due, serial));
        if due <= now {
            self.last_place += u64::from(request.place.is_none());
            request.place.get_or_insert(self.last_place);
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

    /// A key that changes groups leaves the line and joins it again, which can cost its tenant's turn.
    fn label(&mut self, key: Key, group: u8) {
        let (group, tenant) = (self.setup.group(group), self.setup.tenant(key));
        if let Some(spacing) = self.given_up.remove(&key) {
            self.entry(key).failures.spacing = Spacing { is_hurried: true, ..spacing };
        }
        let entry = self.entry(key);
        entry.tenant = tenant;
        if std::mem::replace(&mut entry.group, group) != group {
            let request = entry.request.take();
            self.refresh();
            self.entry(key).request = request;
        }
        self.refresh();
    }

    fn promote_later(&mut self, key: Key, at: Time, to: Priority) {
        self.entry(key).promotion = Some((at, self.serial(), to));
    }

    fn promote(&mut self, key: Key) {
        let entry = self.entry(key);
        let Some((_, _, to)) = entry.promotion.take() else { return };
        match &mut entry.run {
            Some(run) => run.priority = run.priority.max(to),
            None => _ = self.ask(key, to),
        }
    }

    pub fn add(&mut self, key: Key, add: Add, is_awaited: bool) {
        self.label(key, add.group);
        self.entry(key).is_awaited |= is_awaited;
        if add.supersedes() {
            self.supersede(key);
        }
        self.merge_add(key, add, is_awaited);
        self.refresh();
    }

    /// For a notification that the key's run has missed. It keeps its group, since no closure is called.
    pub fn add_missed(&mut self, key: Key) {
        self.merge_add(key, Add::plain(0), false);
        self.refresh();
    }

    fn supersede(&mut self, key: Key) {
        let Entry { run, failures, .. } = self.entry(key);
        failures.spacing.is_hurried |= run.is_none() && failures.count > 0;
        *failures = failures.forgotten();
        run.iter_mut().for_each(|run| run.is_superseded = true);
    }

    pub fn is_superseded(&self, key: Key) -> bool {
        self.entries[&key].run.unwrap().is_superseded
    }

    fn merge_add(&mut self, key: Key, add: Add, is_awaited: bool) {
        let (now, priority) =
            (self.now, if add.is_resync { Priority::Low } else { add.priority.get() });
        if self.entry(key).run.is_some() && add.delay.get() == 0 {
            self.change_standing(key, |run| run.raised = run.raised.map(|it| it.max(priority)));
        }
        let debounced = self.setup.debounced && add.delay.get() == 0;
        let due = now.saturating_add(if debounced { DEBOUNCE.0 } else { add.delay.get() });
        let entry = self.entry(key);
        if let Some(run) = &mut entry.run {
            run.is_resynced = add.is_resync && (run.is_resynced || entry.request.is_none());
        }
        let spaced = if is_awaited { 0 } else { entry.failures.spacing.until };
        let earliest = match &mut entry.run {
            Some(_) if add.respects_backoff => 0,
            Some(run) => {
                run.forced_due = run.forced_due.min(due);
                0
            }
            None if add.respects_backoff => entry.failures.backoff_ends.max(spaced),
            None => {
                entry.failures.spacing.is_hurried |= due < entry.failures.backoff_ends
                    || (entry.parked.is_some() && entry.failures.count > 0);
                entry.failures.not_before.max(spaced)
            }
        };
        let is_resting = entry.run.is_none();
        match &mut entry.request {
            _ if !add.is_resync => self.promote(key),
            Some(Request { timer: Some((at, _)), priority: own, .. })
                if is_resting && due.max(earliest) < *at && *own > priority =>
            {
                let (at, own) = (*at, std::mem::replace(own, priority));
                self.promote_later(key, at, own);
            }
            _ => {}
        }
        if !debounced || earliest > due || self.entry(key).is_due() {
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
        self.label(key, group);
        self.promote(key);
        self.refresh();
        let (now, entry) = (self.now, self.entry(key));
        let due = now.saturating_add(delay).max(entry.failures.not_before);
        entry.run.iter_mut().for_each(|run| (run.forced_due, run.is_resynced) = (due, false));
        match entry.request {
            Some(request) if due <= now => self.merge(key, due, request.priority),
            _ => self.set_back(key, due),
        }
        self.refresh();
    }

    pub fn remove(&mut self, key: Key) -> bool {
        self.given_up.remove(&key);
        let had_dependencies = self.dependencies.remove(key);
        let Some(entry) = self.entries.remove(&key) else { return had_dependencies };
        if let Some(run) = entry.run {
            self.entry(key).run =
                Some(Run { removed: true, forced_due: NEVER, is_resynced: false, ..run });
        }
        self.refresh();
        entry.run.is_none_or(|run| !run.removed || entry.request.is_some())
    }

    pub fn pass_time(&mut self, time: Time) {
        self.now += time;
        let mut events = BTreeMap::new();
        for (&key, entry) in &self.entries {
            let timer = entry.request.and_then(|request| request.timer);
            events.extend(timer.map(|(at, serial)| ((at, false, serial), key)));
            events.extend(entry.promotion.map(|(at, serial, _)| ((at, true, serial), key)));
        }
        events.retain(|event, _| event.0 <= self.now);
        for ((at, is_promotion, _), key) in events {
            if is_promotion {
                self.promote(key)
            } else {
                self.set_time(key, at)
            }
            self.refresh();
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

    fn line(&self) -> Vec<Candidate> {
        let candidate = |(&key, entry): (&Key, &Entry)| {
            let request = entry.request.filter(|request| request.drained || !self.shut_down)?;
            let place = request.place.filter(|_| entry.is_due() && entry.run.is_none())?;
            let Entry { group, tenant, .. } = *entry;
            let running = self.runs().filter(|run| run.group == group).count();
            let has_room = group.is_none() || running < self.setup.group_limit();
            Some(Candidate {
                key,
                level: request.priority as usize,
                place,
                group,
                tenant,
                has_room,
            })
        };
        self.entries.iter().filter_map(candidate).collect()
    }

    fn change_standing(&mut self, key: Key, change: impl FnOnce(&mut Run)) {
        let run = self.entry(key).run.as_mut().unwrap();
        let before = run.standing();
        change(run);
        if before < run.standing() {
            self.risen.push_back(key);
        }
    }

    /// The runs of a group that have stood aside, oldest first.
    fn heirs(&self, group: Option<u8>) -> Vec<Key> {
        let runs = self.entries.iter().filter_map(|(&key, entry)| Some((key, entry.run?)));
        let is_heir = |run: &Run| group.is_some() && run.group == group && run.has_stood_aside;
        let mut heirs = Vec::from_iter(runs.filter(|(_, run)| is_heir(run)));
        heirs.sort_by_key(|(_, run)| run.place);
        heirs.into_iter().map(|(key, _)| key).collect()
    }

    fn lend(&mut self, group: Option<u8>, mut loan: Option<Priority>) {
        for heir in self.heirs(group) {
            self.change_standing(heir, |run| run.loan = loan.take());
        }
    }

    /// Lends the highest priority that waits for room in the group.
    fn renew_loan(&mut self, group: Option<u8>) {
        let mut blocked = self.line();
        blocked.retain(|it| it.group == group && !it.has_room);
        if let Some(heir) = self.heirs(group).first() {
            let own = self.entries[heir].run.unwrap().tenant;
            self.may_have_lent_a_turn |= blocked.iter().any(|it| it.tenant != own);
        }
        self.lend(group, blocked.iter().map(|it| PRIORITIES[it.level]).max());
    }

    pub fn has_risen_runs(&self) -> bool {
        !self.risen.is_empty()
    }

    /// Brings the loans and the order up to date.
    fn refresh(&mut self) {
        let line = Vec::from_iter(self.line().iter().map(|it| (it.key, it.level, it.group)));
        let before = std::mem::replace(&mut self.known_line, line.clone());
        line.iter().filter(|it| !before.contains(it)).for_each(|joined| self.renew_loan(joined.2));

        let entries = || self.entries.values();
        let groups = entries().flat_map(|entry| [entry.group, entry.run.and_then(|run| run.group)]);
        let tenants = Vec::from_iter(
            entries().flat_map(|it| [it.tenant, it.run.and_then(|run| run.tenant)]).flatten(),
        );
        self.order.refresh(
            &self.line(),
            &Vec::from_iter(groups.flatten()),
            &tenants,
            &Vec::from_iter(self.woken_shares()),
        );
    }

    fn woken_shares(&self) -> impl Iterator<Item = (usize, Option<u8>)> {
        let runs = self.woken.iter().filter_map(|key| self.entries[key].run);
        runs.map(|run| (run.level as usize, run.tenant))
    }

    fn woken_levels(&self) -> [bool; 3] {
        [0, 1, 2].map(|level| self.woken_shares().any(|share| share.0 == level))
    }

    /// Ends a step, and wakes the runs that it has raised, each in a step of its own.
    pub fn resume_runs(&mut self, has_getter: bool, resumed: &[Key]) {
        self.give_workers(has_getter, resumed);
        while let Some(key) = self.risen.pop_front() {
            let run = self.entries[&key].run.unwrap();
            if Some(run.level) < run.standing() {
                self.woken.retain(|&other| other != key);
                self.refresh();
            }
            self.wake(key);
            self.give_workers(has_getter, resumed);
        }
    }

    /// Gives free workers to the woken runs. Among tenants it takes the queue's word for which have `resumed`,
    /// and checks only that no worker is left idle.
    fn give_workers(&mut self, has_getter: bool, resumed: &[Key]) {
        while self.has_free_worker() && !self.woken.is_empty() {
            let (new, woken) = (self.new_levels().map(|it| it && has_getter), self.woken_levels());
            let is_next = |key: &Key| match self.setup.fair {
                true => resumed.contains(key),
                false => {
                    let level = self.entries[key].run.unwrap().level as usize;
                    self.contests.next(new, woken) == (level, true)
                }
            };
            let Some(position) = self.woken.iter().position(is_next) else {
                return assert!(new.contains(&true), "a worker idles beside a woken run");
            };
            let key = self.woken.remove(position);
            let run = self.entry(key).run.as_mut().unwrap();
            run.is_aside = false;
            let is_repeat = std::mem::replace(&mut run.has_returned, true);
            let (Run { level, tenant, .. }, setup) = (*run, self.setup);
            self.contests.hand_out(new, woken, is_repeat);
            if let Some(tenant) = tenant {
                // It overtakes every key that its tenant has in line.
                let share = (level as usize, Some(tenant));
                self.last_place += 1;
                self.order.spend_turn(share, self.last_place, setup.weight(tenant));
            }
            self.refresh();
        }
    }

    fn has_free_worker(&self) -> bool {
        self.runs().filter(|run| !run.is_aside).count() < self.concurrency
    }

    pub fn set_concurrency(&mut self, concurrency: usize) {
        self.concurrency = concurrency;
        self.refresh();
    }

    /// From here on the run takes on the priority of an add.
    pub fn link(&mut self, key: Key) {
        let entry = self.entry(key);
        let asked = entry.request.filter(|_| entry.is_due()).map(|request| request.priority);
        let run = entry.run.as_mut().unwrap();
        run.raised.get_or_insert(run.priority.max(asked.unwrap_or(Priority::Low)));
    }

    pub fn step_aside(&mut self, key: Key) {
        self.link(key);
        let run = self.entry(key).run.as_mut().unwrap();
        (run.is_aside, run.has_stood_aside) = (true, true);
        let group = run.group;
        self.has_stepped_aside = true;
        self.renew_loan(group);
    }

    pub fn wake(&mut self, key: Key) {
        let run = self.entries.get_mut(&key).unwrap().run.as_mut().unwrap();
        if run.is_aside && !self.woken.contains(&key) {
            run.level = run.standing().unwrap();
            self.woken.push(key);
            self.refresh();
        }
    }

    pub fn is_aside(&self, key: Key) -> bool {
        self.entries[&key].run.unwrap().is_aside
    }

    /// The levels that have a key which a free worker could take.
    fn new_levels(&self) -> [bool; 3] {
        let recent = self.hand_outs.iter().filter(|&&at| at + WINDOW.1 > self.now).count();
        let hands_out = !(self.closed || self.paused || (self.setup.paced && recent >= WINDOW.0));
        [0, 1, 2]
            .map(|level| hands_out && self.line().iter().any(|it| it.level == level && it.has_room))
    }

    /// Between two steps, a woken run leaves a worker free only for a new key.
    pub fn can_start(&self) -> bool {
        self.has_free_worker() && self.new_levels().contains(&true)
    }

    /// Hands out the next key, with its failure count. Once tenants have had the workers for different times,
    /// any of them may be next, so it follows the queue's `choice` if that is right for some tenant.
    pub fn start(&mut self, choice: Option<Key>) -> Option<(Key, u32)> {
        let (line, setup, now) = (self.can_start().then(|| self.line())?, self.setup, self.now);
        if !self.woken.is_empty() {
            self.contests.hand_out(self.new_levels(), self.woken_levels(), false);
        }
        let is_tied = now == 0 && self.runs().count() == 0 && !self.has_stepped_aside;
        let choice = choice.filter(|_| setup.fair && !is_tied);
        let key = self.order.hand_out(&line, choice, |tenant| setup.weight(tenant))?;
        let priority = self.entries[&key].request?.priority;
        self.hand_outs.push(now);
        self.dependencies.start(key);
        let entry = self.entry(key);
        (entry.parked, entry.is_awaited) = (None, false);
        entry.run = Some(Run {
            priority,
            place: entry.request.take()?.place?,
            group: entry.group,
            forced_due: NEVER,
            began_in_backoff: now < entry.failures.backoff_ends,
            removed: false,
            is_resynced: false,
            is_superseded: false,
            is_aside: false,
            has_stood_aside: false,
            has_returned: false,
            level: priority,
            raised: None,
            loan: None,
            tenant: entry.tenant,
        });
        self.refresh();
        Some((key, self.entries[&key].failures.count))
    }

    pub fn finish(&mut self, key: Key, end: End, priority: Option<Priority>) {
        let run = self.entry(key).run.take().unwrap();
        if run.raised.is_some() {
            self.lend(run.group, None);
        }
        if !run.removed {
            self.apply(key, run, end, priority);
        }
        let Entry { request, failures, .. } = *self.entry(key);
        if matches!(end, End::GiveUp) && !run.removed && request.is_none() {
            self.given_up.insert(key, failures.spacing);
        }
        self.entries.retain(|_, e| e.request.is_some() || e.run.is_some() || e.parked.is_some());
        self.woken.retain(|&other| other != key);
        self.refresh();
    }

    fn apply(&mut self, key: Key, run: Run, end: End, priority: Option<Priority>) {
        let Self { now, shut_down, closed, .. } = *self;
        let entry = self.entry(key);
        let (before, advances) = (entry.failures, entry.advances);
        let promotion = entry.promotion.take();
        (entry.advances, entry.holds_future) = (0, false);
        let steps = before.backoff_steps + u32::from(!run.began_in_backoff);
        let (mut not_before, mut how) = (0, ops::Failures::AsUsual);
        let mut next = match end {
            End::Done | End::GiveUp => None,
            End::Requeue(delay, failures) => {
                how = failures;
                Some((now.saturating_add(delay.get()), Priority::Normal))
            }
            End::Advance(delay, failures) => {
                how = failures;
                entry.advances = if advances < MAX_ADVANCES { advances + 1 } else { 0 };
                Some((now.saturating_add(delay.get()), Priority::High))
            }
            End::Retry(delay) => {
                (how, not_before) = (ops::Failures::Count, now.saturating_add(delay.get()));
                Some((not_before.max(now + backoff(steps)), Priority::Normal))
            }
            End::Wait(failures) => {
                how = if failures == ops::Failures::Count { failures } else { ops::Failures::Keep };
                (entry.holds_future, entry.parked) =
                    (!shut_down, priority.or(Some(Priority::High)));
                None
            }
        };
        self.dependencies.finish(key, how == ops::Failures::Count);
        let entry = self.entry(key);
        entry.failures = match how {
            ops::Failures::AsUsual => Failures::default(),
            ops::Failures::Keep => before,
            ops::Failures::Count => {
                let backoff_ends = next.map_or(0, |(due, _)| due);
                Failures {
                    count: before.count + 1,
                    backoff_steps: steps,
                    backoff_ends,
                    not_before,
                    ..Failures::default()
                }
            }
        };

        if how == ops::Failures::Count || matches!(end, End::GiveUp) {
            let Spacing { streak, is_hurried, .. } = before.spacing;
            let was_reset = before.count == 0 || before.count < streak;
            let is_reset_retry = was_reset && matches!(end, End::Retry(_));
            let (until, streak) = if is_hurried {
                let own = next.map(|(due, _)| due).filter(|_| !is_reset_retry);
                let spaced = now + (10 << streak.min(9));
                (spaced.min(own.unwrap_or(now + backoff(streak + 2))), streak + 1)
            } else {
                (0, if was_reset { streak } else { 0 })
            };
            if let Some((due, _)) = next.as_mut().filter(|_| is_reset_retry) {
                *due = until.max(*due);
                entry.failures.backoff_ends = *due;
            }
            let due = next.map(|(due, _)| due);
            entry.failures.spacing = Spacing {
                until,
                streak,
                is_hurried: due
                    .map_or(entry.request.is_some(), |due| run.forced_due.max(now) < due),
            };
        }

        if run.is_superseded {
            entry.failures = entry.failures.forgotten();
        }

        let Entry { failures, advances, request, is_awaited, .. } = *entry;
        // A shutdown has refused those who await a run that it will not hand out.
        let is_refused = closed || (shut_down && request.is_none_or(|it| !it.drained));
        let spaced = if is_awaited && !is_refused { 0 } else { failures.spacing.until };
        let earliest =
            run.forced_due.min(failures.backoff_ends).max(failures.not_before).max(spaced);
        if request.is_some_and(|request| request.timer.map_or(now, |timer| timer.0) < earliest) {
            self.set_back(key, earliest);
        }
        if let Some((due, highest)) = next {
            let mut wanted = priority.unwrap_or(run.priority.min(highest));
            match promotion.filter(|_| priority.is_none()) {
                Some((at, _, to)) if at <= due => wanted = wanted.max(to.min(highest)),
                Some((at, _, to)) => self.promote_later(key, at, to.min(highest)),
                None => {}
            }
            let resync = self.entry(key).request.filter(|_| run.is_resynced);
            if resync.is_some_and(|it| {
                it.timer.map_or(now, |timer| timer.0) < due && it.priority < wanted
            }) {
                self.promote_later(key, due, wanted);
                wanted = Priority::Low;
            }
            self.merge(key, due, wanted);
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
        self.refresh();
    }

    pub fn holds_future(&self, key: Key) -> bool {
        self.entries.get(&key).is_some_and(|entry| entry.holds_future)
    }

    pub fn unfinished(&self) -> Vec<Key> {
        let owed = self.entries.iter().filter(|(_, e)| e.request.is_some() || e.parked.is_some());
        let dependents = (0..ops::KEYS).map(Key).filter(|key| self.dependencies.count_of(*key) > 0);
        let resting = dependents.filter(|key| !self.entries.contains_key(key));
        let mut keys = Vec::from_iter(owed.map(|(&key, _)| key).chain(resting));
        keys.sort();
        keys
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
