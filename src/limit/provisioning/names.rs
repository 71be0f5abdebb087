//! The keys that hold a slot, wait for one, or have failed.
//!
//! A key's record and the scheduler change under one hold of the keys' mutex, so they always agree,
//! with one exception: a queue can end a waiter through a waker that cannot reach the keys. Its
//! record then stays until the next release, listing or dropped ticket, and its id finds no waiter
//! meanwhile.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::mem;
use std::sync::Arc;

use super::demand::Demand;
use super::runs::{Runs, Timeline};
use super::scheduler::{Answer, Grant, Handle, Request, Scheduler};
use super::slots::SharedSlots;
use crate::DefaultHashBuilder;
use crate::collections::hashed_map::{HashedMap, Position};
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::context::{self, RunLink};
use crate::limit::registry::{Registry, Stamp};
use crate::sync::Mutex;
use crate::time::{Clock, Tick};

/// The mutex of `keys` is taken before that of `slots`, and a run's link is asked for before either.
///
/// Wakers and removed keys are declared before the guard of `keys`, and so outlive it.
pub(super) struct NamedSlots<K> {
    pub(super) keys: Mutex<KnownKeys<K>>,
    pub(super) slots: Arc<SharedSlots>,
    pub(super) hasher: DefaultHashBuilder,
    pub(super) timeline: Arc<Timeline>,
}

pub(super) struct KnownKeys<K> {
    pub(super) registry: Registry<K, KeyState>,
    pub(super) failed: HashedMap<K, ()>,
}

pub(super) enum KeyState {
    /// Waiting, or with a slot set aside. The waiter may also have been abandoned a moment ago.
    Waiting {
        waiter_id: WaiterId,
        since: Tick,
    },
    Holding {
        since: Tick,
        grant: Grant,
        runs: Option<Box<Runs>>,
    },
}

impl KeyState {
    /// The state of a key that is in flight, whatever the limit says. `before` is left with nothing.
    pub(super) fn adopted(
        before: Option<&mut Self>,
        demand: Option<&Demand>,
        scheduler: &mut Scheduler,
        wakeups: &mut Wakeups,
        now: Tick,
    ) -> Self {
        if let Some(Self::Holding { since, grant, runs }) = before {
            demand.into_iter().for_each(|demand| scheduler.restate(grant, demand));
            return Self::Holding { since: *since, grant: grant.take(), runs: runs.take() };
        }
        let grant = scheduler.adopt(before.and_then(|it| it.waiter_id()), demand, wakeups);
        Self::Holding { since: now, grant, runs: None }
    }

    /// Frees the slot or removes the waiter, and says whether there was one.
    #[inline(always)]
    fn end(&self, scheduler: &mut Scheduler, wakeups: &mut Wakeups) -> bool {
        match self {
            Self::Holding { grant, runs, .. } => {
                scheduler.give_back(grant);
                runs.iter().for_each(|runs| runs.release(scheduler));
                true
            }
            Self::Waiting { waiter_id, .. } => scheduler.dismiss(*waiter_id, wakeups),
        }
    }

    pub(super) fn waiter_id(&self) -> Option<WaiterId> {
        match *self {
            Self::Waiting { waiter_id, .. } => Some(waiter_id),
            Self::Holding { .. } => None,
        }
    }
}

impl<K> KnownKeys<K> {
    #[inline]
    fn waiting_at(&self, hash: u64, waiter_id: WaiterId) -> Option<Position> {
        self.registry
            .members
            .find_by_value(hash, |record| record.value.waiter_id() == Some(waiter_id))
    }

    /// Removes the keys whose waiters had no ticket left, and have gone with their links. A queue
    /// reports that through a waker, which cannot reach keys of a type that may not be `Send`.
    #[inline]
    pub(super) fn forget_abandoned(&mut self, scheduler: &mut Scheduler, removed: &mut Vec<K>) {
        if !scheduler.abandoned.is_empty() {
            self.forget(mem::take(&mut scheduler.abandoned), removed);
        }
    }

    #[cold]
    fn forget(&mut self, waiter_ids: Vec<(u64, WaiterId)>, removed: &mut Vec<K>) {
        for (hash, waiter_id) in waiter_ids {
            if let Some(member) = self.waiting_at(hash, waiter_id) {
                removed.push(self.registry.members.remove(member).0);
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum IfFull {
    Join,
    GiveUp,
}

/// Keeps a key's waiter, or the slot that was set aside for it.
///
/// Ids are never reused, so a reservation that outlives its waiter affects nothing.
pub(super) struct Reservation<K> {
    pub(super) names: Arc<NamedSlots<K>>,
    pub(super) waiter_id: WaiterId,
    pub(super) handle: Handle,
    hash: u64,
}

impl<K> Drop for Reservation<K> {
    fn drop(&mut self) {
        let (mut wakeups, mut removed, mut waker);
        let mut keys = self.names.keys.lock();
        let Some(member) = keys.waiting_at(self.hash, self.waiter_id) else { return };
        (wakeups, removed, waker) = (Wakeups::default(), Vec::new(), None);
        self.names.slots.change(&mut wakeups, |scheduler, _| {
            if scheduler.drop_handle(self.waiter_id, self.handle, &mut waker) {
                removed.push(keys.registry.members.remove(member).0);
            }
            keys.forget_abandoned(scheduler, &mut removed);
        });
    }
}

impl<K> NamedSlots<K> {
    pub(super) fn new(name: Option<&str>, limit: usize) -> Self {
        let keys = KnownKeys { registry: Registry::default(), failed: HashedMap::default() };
        let timeline = Timeline { clock: Clock::new(), latest_listing: Mutex::new(Stamp::START) };
        Self {
            keys: Mutex::new(keys),
            slots: Arc::new(SharedSlots::new(name, limit)),
            hasher: DefaultHashBuilder::default(),
            timeline: Arc::new(timeline),
        }
    }

    #[inline]
    pub(super) fn now(&self) -> Tick {
        self.timeline.clock.now()
    }

    #[cfg(feature = "test-hooks")]
    pub(super) fn check_invariants(&self) {
        let keys = self.keys.lock();
        keys.registry.check_invariants();
        let (mut waiter_ids, mut grants) = (Vec::new(), Vec::new());
        for (_, record) in keys.registry.members.iter() {
            match &record.value {
                KeyState::Waiting { waiter_id, .. } => waiter_ids.push(*waiter_id),
                KeyState::Holding { grant, .. } => grants.push(grant),
            }
        }
        waiter_ids.sort_unstable();
        self.slots.read(|scheduler| {
            let mut known = scheduler.check_invariants(&grants);
            let abandoned = scheduler.abandoned.iter().map(|&(_, waiter_id)| waiter_id);
            known.extend(abandoned.filter(|waiter_id| waiter_ids.binary_search(waiter_id).is_ok()));
            known.sort_unstable();
            assert_eq!(known, waiter_ids, "the wait queue and the registry name different keys");
            assert_eq!(scheduler.failures().0, keys.failed.len(), "the failures are miscounted");
        });
    }

    /// The state that a key has after asking, or `None` if it is refused and does not wait.
    #[inline(never)]
    fn ask_scheduler(
        &self,
        scheduler: &mut Scheduler,
        before: Option<(WaiterId, Tick)>,
        request: &Request<'_>,
        now: Tick,
        wakeups: &mut Wakeups,
    ) -> Option<KeyState> {
        let again = before.and_then(|(waiter_id, since)| {
            Some((scheduler.ask_again(waiter_id, request, wakeups)?, since))
        });
        match again.unwrap_or_else(|| (scheduler.ask(request, wakeups), now)) {
            (Answer::Granted(grant), _) => {
                Some(KeyState::Holding { since: now, grant, runs: None })
            }
            (Answer::Queued(waiter_id), since) => {
                request.run.into_iter().for_each(|run| self.slots.link(scheduler, waiter_id, run));
                Some(KeyState::Waiting { waiter_id, since })
            }
            (Answer::Refused, _) => None,
        }
    }

    /// Ties a holder to the run that has asked. For a key that waits, it returns the id of its
    /// waiter.
    #[inline(always)]
    fn note_run(
        &self,
        state: &mut KeyState,
        run: Option<&RunLink>,
        wakeups: &mut Wakeups,
    ) -> Option<WaiterId> {
        if let (KeyState::Holding { runs, .. }, Some(run)) = (&mut *state, run) {
            runs.get_or_insert_default().admit(run, &self.timeline, &self.slots, wakeups);
        }
        state.waiter_id()
    }

    #[inline]
    fn reserve(
        self: &Arc<Self>,
        hash: u64,
        waiter_id: Option<WaiterId>,
        waits: bool,
    ) -> Result<(), Option<Reservation<K>>> {
        let (Some(waiter_id), handle) = (waiter_id, Handle::Pending(None)) else { return Ok(()) };
        Err(waits.then(|| Reservation { names: Arc::clone(self), waiter_id, handle, hash }))
    }
}

impl<K: Hash + Eq> NamedSlots<K> {
    /// `Ok` if the key now holds a slot. A refusal has a reservation if the key was to join the
    /// wait queue.
    #[inline]
    pub(super) fn ask(
        self: &Arc<Self>,
        key: K,
        demand: Option<&Demand>,
        if_full: IfFull,
    ) -> Result<(), Option<Reservation<K>>> {
        let hash = self.hasher.hash_one(&key);
        let run = context::run_link();
        let (run, waits) = (run.as_ref(), if_full == IfFull::Join);
        let request = || Request {
            demand: demand.unwrap_or(Demand::PLAIN),
            run,
            key_hash: Some(hash),
            waits,
        };
        let mut wakeups = Wakeups::default();
        let mut keys = self.keys.lock();
        let registry = &mut keys.registry;
        let now = self.now();
        let Some(member) = registry.members.find(hash, &key) else {
            let state = self.slots.change(&mut wakeups, |scheduler, wakeups| {
                if demand.is_none() && scheduler.try_take() {
                    Some(KeyState::Holding { since: now, grant: None, runs: None })
                } else {
                    self.ask_scheduler(scheduler, None, &request(), now, wakeups)
                }
            });
            let mut state = state.ok_or(None)?;
            let waiter_id = self.note_run(&mut state, run, &mut wakeups);
            registry.insert(hash, key, state, now);
            drop(keys);
            let reservation = self.reserve(hash, waiter_id, waits);
            drop(wakeups);
            return reservation;
        };
        let known = registry.touch(member, now);
        match (&mut *known, demand) {
            (KeyState::Holding { .. }, None) => {}
            (KeyState::Holding { grant, .. }, Some(demand)) => {
                self.slots.change(&mut wakeups, |scheduler, _| scheduler.restate(grant, demand));
            }
            (&mut KeyState::Waiting { waiter_id, since }, _) => {
                let state = self.slots.change(&mut wakeups, |scheduler, wakeups| {
                    self.ask_scheduler(
                        scheduler,
                        Some((waiter_id, since)),
                        &request(),
                        now,
                        wakeups,
                    )
                });
                let Some(state) = state else {
                    let _removed = registry.members.remove(member);
                    drop(keys);
                    return Err(None);
                };
                *known = state;
            }
        }
        let waiter_id = self.note_run(known, run, &mut wakeups);
        drop(keys);
        let reservation = self.reserve(hash, waiter_id, waits);
        // A panic in a drop after the return would leak the return value, and so the waiter.
        drop(wakeups);
        drop(key);
        reservation
    }

    pub(super) fn holds<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let (hash, run) = (self.hasher.hash_one(key), context::run_link());
        let members = &mut self.keys.lock().registry.members;
        let Some(member) = members.find(hash, key) else { return false };
        let KeyState::Holding { runs, .. } = &mut members[member].value else { return false };
        run.iter().for_each(|run| runs.get_or_insert_default().look(run));
        true
    }

    pub(super) fn adopt(&self, key: K, demand: Option<&Demand>) {
        let hash = self.hasher.hash_one(&key);
        let run = context::run_link();
        let mut wakeups = Wakeups::default();
        let registry = &mut self.keys.lock().registry;
        let now = self.now();
        let member = registry.members.find(hash, &key);
        let before = member.map(|member| &mut registry.members[member].value);
        let mut state = self.slots.change(&mut wakeups, |scheduler, wakeups| {
            KeyState::adopted(before, demand, scheduler, wakeups, now)
        });
        self.note_run(&mut state, run.as_ref(), &mut wakeups);
        match member {
            Some(member) => *registry.touch(member, now) = state,
            None => registry.insert(hash, key, state, now),
        }
    }

    pub(super) fn release<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let hash = self.hasher.hash_one(key);
        let mut wakeups = Wakeups::default();
        let (member, cleared);
        let mut removed = Vec::new();
        let keys = &mut *self.keys.lock();
        let failure = if keys.failed.len() == 0 { None } else { keys.failed.find(hash, key) };
        member = keys.registry.release(hash, key, &self.timeline.clock, &mut removed);
        cleared = failure.map(|failure| keys.failed.remove(failure));
        if member.is_none() && cleared.is_none() {
            return false;
        }
        self.slots.change(&mut wakeups, |scheduler, wakeups| {
            if cleared.is_some() {
                scheduler.set_failures(keys.failed.len());
            }
            keys.forget_abandoned(scheduler, &mut removed);
            member.as_ref().is_some_and(|(_, state)| state.end(scheduler, wakeups))
        })
    }

    pub(super) fn fail(&self, key: K)
    where
        K: Clone,
    {
        let hash = self.hasher.hash_one(&key);
        let mut wakeups = Wakeups::default();
        let member;
        let mut removed = Vec::new();
        let keys = &mut *self.keys.lock();
        let is_new = keys.failed.find(hash, &key).is_none();
        member = keys.registry.release(hash, &key, &self.timeline.clock, &mut removed);
        if is_new {
            keys.failed.insert(hash, key, ());
        }
        self.slots.change(&mut wakeups, |scheduler, wakeups| {
            // In the same step as the release, or a waiter could get the slot of the failure that
            // halts.
            scheduler.set_failures(keys.failed.len());
            if let Some((_, state)) = &member {
                state.end(scheduler, wakeups);
            }
        });
    }
}
