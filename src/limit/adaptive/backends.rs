//! Each backend's limit and line. The caller holds the mutex, and wakes and drops after it.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::mem;
use std::task::Waker;
use std::time::Duration;

use super::series::{Figures, Gauges};
use super::status::BackendStatus;
use crate::collections::addressed_map::{Address, AddressedMap};
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::context::{Heirs, RunLink};
use crate::pace::adaptive::{Adaptive, Answer, Call, Tuner};
use crate::time::Tick;
use crate::wait_queue::{self, Attempt, Permission, Registration, Step, WaitQueue, WaitState};

/// Where a backend's limit starts, within the bounds. It is the queue's default too.
const START: usize = 8;
/// How long an idle backend keeps what it has learnt.
const MEMORY: Duration = Duration::from_secs(600);
/// So many overdue permits may be dropped between two successes, as slow calls that end in a `?` are.
const DROPS_FORGIVEN: u8 = 8;

struct Backend {
    tuner: Tuner,
    /// Those in line, and those that are about to join it.
    waiters: usize,
    /// There is one only while somebody is in it.
    line: Option<WaitQueue>,
    /// The runs that hold a permit, by the serials of their calls.
    heirs: Heirs,
    overdue_drops: u8,
    reported: Figures,
    leaves_at: Option<Tick>,
}

impl Backend {
    /// When the next call may begin, unless one ends before.
    fn ready_at(&self) -> Tick {
        if self.tuner.has_room() { self.tuner.next_start() } else { Tick::NEVER }
    }
}

fn begin(tuner: &mut Tuner, heirs: &mut Heirs, run: Option<&RunLink>, now: Tick) -> Call {
    let call = tuner.begin(now);
    run.into_iter().for_each(|run| heirs.insert(call.serial(), run.clone()));
    call
}

/// What has to wait until the mutex is released.
pub(super) struct Leftovers<K> {
    line: wait_queue::Deferred,
    raised: Wakeups,
    keys: Vec<K>,
}

impl<K> Default for Leftovers<K> {
    fn default() -> Self {
        Self { line: wait_queue::Deferred::default(), raised: Wakeups::default(), keys: Vec::new() }
    }
}

pub(super) struct Backends<K> {
    bounds: Adaptive,
    by_key: AddressedMap<K, Box<Backend>>,
    /// The idle ones, by the time at which they leave.
    idle: BTreeSet<(Tick, Address)>,
    next_place: WaiterId,
    /// Until a caller has reported a success, a dropped permit may just as well be one.
    hears_of_successes: bool,
    /// They change under the mutex, so that each backend takes away exactly what it has added.
    gauges: Option<Gauges>,
}

impl<K> Backends<K> {
    pub(super) fn new(bounds: Adaptive, name: Option<&str>) -> Self {
        Self {
            bounds,
            by_key: AddressedMap::new(),
            idle: BTreeSet::new(),
            next_place: WaiterId::MIN,
            hears_of_successes: false,
            gauges: name.map(Gauges::new),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.by_key.len()
    }

    /// All but the limit's name.
    pub(super) fn status<Q: Eq + ?Sized>(&mut self, hash: u64, key: &Q, now: Tick) -> BackendStatus
    where
        K: Borrow<Q>,
    {
        let status = |tuner: &Tuner, line: Option<&WaitQueue>| BackendStatus {
            limit_name: None,
            limit: tuner.limit(),
            in_flight: tuner.in_flight(),
            waiting: line.map_or(0, |line| line.lock().len()),
            is_overloaded: tuner.is_held_back(),
            is_in_outage: tuner.is_in_outage(),
            paused_for: (tuner.next_start() > now).then(|| tuner.next_start().since(now)),
        };
        match self.by_key.find(hash, |known| known.borrow() == key) {
            Some((_, backend)) => status(&backend.tuner, backend.line.as_ref()),
            None => status(&Tuner::new(self.bounds, START), None),
        }
    }

    /// Takes the key if it is new. The caller has to `settle` the backend.
    pub(super) fn enter(&mut self, hash: u64, key: &mut Option<K>) -> Address
    where
        K: Eq,
    {
        let known = self.by_key.find(hash, |known| key.as_ref() == Some(known));
        if let Some((address, _)) = known {
            return address;
        }
        let (tuner, reported) = (Tuner::new(self.bounds, START), Figures::default());
        let backend = Backend {
            tuner,
            waiters: 0,
            line: None,
            heirs: Heirs::default(),
            overdue_drops: 0,
            reported,
            leaves_at: None,
        };
        self.by_key.insert(hash, key.take().expect("a key enters once"), Box::new(backend))
    }

    /// Begins a call if there is room, and no waiter that could use it.
    pub(super) fn try_begin(
        &mut self,
        address: Address,
        run: Option<&RunLink>,
        now: Tick,
    ) -> Option<Call> {
        let backend = &mut *self.by_key[address];
        let line = backend.line.as_ref().map(WaitQueue::lock);
        if now < backend.ready_at() || line.as_ref().is_some_and(|line| line.backlog().is_some()) {
            return None;
        }
        let call = begin(&mut backend.tuner, &mut backend.heirs, run, now);
        if let Some(mut line) = line {
            line.overtake(None);
            line.set_full(!backend.tuner.has_room());
        }
        Some(call)
    }

    /// Keeps the backend for a caller, until that is served or cancels.
    pub(super) fn add_waiter(&mut self, address: Address) {
        self.by_key[address].waiters += 1;
    }

    /// Begins a waiter's call if it is its turn, and otherwise keeps it in line. It has a seat meanwhile.
    pub(super) fn begin_or_stand(
        &mut self,
        address: Address,
        seat: &mut Option<Registration>,
        (attempt, waker): (&Attempt<'_>, &mut Option<Waker>),
        now: Tick,
        leftovers: &mut Leftovers<K>,
    ) -> Step<Call> {
        let backend = &mut *self.by_key[address];
        let ready_at = backend.ready_at();
        let mut line = backend.line.get_or_insert_default().lock();
        seat.iter_mut().for_each(|seat| line.update(seat));
        let standing = attempt.standing;
        let old = seat.take_if(|it| it.can_move_up(standing, || line.offer(standing)));
        let own = seat.get_or_insert_with(|| {
            let place = self.next_place;
            self.next_place = place.next();
            let seat = Registration {
                standing,
                rank: line.offer(standing).rank(standing, place),
                has_several_keys: false,
            };
            line.register(&seat);
            seat
        });
        old.iter().for_each(|old| line.leave(old, &mut leftovers.line));
        let (stance, step) = if !line.is_next(own, attempt.run) {
            (WaitState::Behind, Step::WaitUntil { due: Tick::NEVER, keeps_worker: false })
        } else if ready_at > now {
            let keeps_worker = line.was_overtaken(own) && !backend.tuner.is_in_outage();
            (WaitState::Next, Step::WaitUntil { due: ready_at, keeps_worker })
        } else if attempt.permission == Permission::Granted {
            (
                WaitState::Next,
                Step::Done(begin(&mut backend.tuner, &mut backend.heirs, attempt.run, now)),
            )
        } else {
            (attempt.permission.wait_state(), Step::NeedsPermission)
        };
        line.set_full(!backend.tuner.has_room());
        if matches!(step, Step::Done(_)) {
            line.serve(own, &mut leftovers.line);
            backend.waiters -= 1;
        } else {
            let waker = waker.take().expect("each attempt brings a waker");
            line.enqueue(own, 1, stance, (waker, attempt.run), &mut leftovers.line);
        }
        drop(line);
        self.settle(address, now, leftovers);
        step
    }

    pub(super) fn cancel(
        &mut self,
        address: Address,
        seat: Option<&Registration>,
        now: Tick,
        leftovers: &mut Leftovers<K>,
    ) {
        let backend = &mut self.by_key[address];
        backend.waiters -= 1;
        if let Some((line, seat)) = backend.line.as_ref().zip(seat) {
            line.lock().leave(seat, &mut leftovers.line);
        }
        self.settle(address, now, leftovers);
    }

    /// Returns the answer that was counted, for a permit that was dropped with none too.
    pub(super) fn end(
        &mut self,
        address: Address,
        (call, answer): (Call, Option<Answer>),
        now: Tick,
        leftovers: &mut Leftovers<K>,
    ) -> Answer {
        let backend = &mut *self.by_key[address];
        if answer == Some(Answer::Served) {
            (self.hears_of_successes, backend.overdue_drops) = (true, 0);
        }
        let answer = answer.unwrap_or_else(|| {
            let is_overdue = self.hears_of_successes && backend.tuner.is_overdue(call, now);
            backend.overdue_drops = backend.overdue_drops.saturating_add(is_overdue.into());
            let is_timeout = is_overdue && backend.overdue_drops > DROPS_FORGIVEN;
            if is_timeout { Answer::Overloaded } else { Answer::Failed }
        });
        backend.tuner.end(call, answer, now);
        backend.heirs.remove(call.serial());
        if let Some(mut line) = backend.line.as_ref().map(WaitQueue::lock) {
            // In an outage the leader may then find that it has to wait for a probe, and sets its alarm.
            line.set_full(!backend.tuner.has_room());
            line.budget_changed(&mut leftovers.line);
        }
        self.settle(address, now, leftovers);
        answer
    }

    /// Reports a change, and starts or stops the wait of an idle backend. One that has learnt nothing
    /// goes at once.
    pub(super) fn settle(&mut self, address: Address, now: Tick, leftovers: &mut Leftovers<K>) {
        let backend = &mut self.by_key[address];
        if let Some(gauges) = &self.gauges {
            let figures = Figures::of(&backend.tuner);
            gauges.change(mem::replace(&mut backend.reported, figures), figures);
        }
        if let Some(time) = backend.leaves_at.take() {
            self.idle.remove(&(time, address));
        }
        backend.line.take_if(|line| !line.lock().is_in_use());
        match backend.line.as_ref().filter(|_| !backend.heirs.is_empty()) {
            Some(line) => backend.heirs.lend(line.lock().lenders(), &mut leftovers.raised),
            None => backend.heirs.end_loan(),
        }
        if backend.tuner.in_flight() > 0 || backend.waiters > 0 {
            return;
        }
        if backend.tuner.has_learnt() || backend.overdue_drops > 0 {
            self.idle.insert((*backend.leaves_at.insert(now.after(MEMORY)), address));
        } else {
            self.remove(address, leftovers);
        }
    }

    pub(super) fn forget_idle(&mut self, now: Tick, leftovers: &mut Leftovers<K>) {
        while let Some(&(_, address)) = self.idle.first().filter(|&&(time, _)| time <= now) {
            self.idle.pop_first();
            self.remove(address, leftovers);
        }
    }

    fn remove(&mut self, address: Address, leftovers: &mut Leftovers<K>) {
        let Some((key, (_, backend))) = self.by_key.remove_if(address, |_| true) else { return };
        leftovers.keys.push(key);
        self.withdraw(&backend);
    }

    fn withdraw(&self, backend: &Backend) {
        if let Some(gauges) = &self.gauges {
            gauges.change(backend.reported, Figures::default());
        }
    }
}

impl<K> Drop for Backends<K> {
    fn drop(&mut self) {
        self.by_key.iter().for_each(|(_, backend)| self.withdraw(backend));
    }
}
