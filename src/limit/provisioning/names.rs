//! The keys that hold a slot, wait for one, or have failed.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::mem;
use std::sync::Arc;

use super::Demand;
use super::slots::{Answer, Grant, SharedSlots, SlotCounts};
use super::waiter::Waiter;
use crate::DefaultHashBuilder;
use crate::collections::hashed_map::{HashedMap, Position};
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::context::RunLink;
use crate::limit::registry::Registry;
use crate::sync::Mutex;
use crate::time::{Clock, Tick};

/// The mutex of `keys` is taken before that of `slots`.
///
/// Wakers and removed keys are declared before the guard of `keys`, and so outlive it.
pub(super) struct Names<K> {
    pub(super) keys: Mutex<KnownKeys<K>>,
    pub(super) slots: Arc<SharedSlots>,
    pub(super) hasher: DefaultHashBuilder,
    pub(super) clock: Clock,
}

pub(super) struct KnownKeys<K> {
    pub(super) registry: Registry<K, Standing>,
    pub(super) failed: HashedMap<K, ()>,
}

#[derive(Clone, Copy)]
pub(super) enum Standing {
    /// In line, or with a slot set aside. `reservations` counts its tickets and turns, and is 0
    /// only if a queue has kept its place.
    Waiting {
        place: WaiterId,
        reservations: u32,
        since: Tick,
    },
    Holding {
        since: Tick,
        grant: Grant,
    },
}

impl Standing {
    /// The standing of a newcomer, or `None` if it is refused and does not join the line.
    #[inline(always)]
    fn ask(
        demand: Option<&Demand>,
        joins: bool,
        slots: &mut SlotCounts,
        wakeups: &mut Wakeups,
        now: Tick,
    ) -> Option<Self> {
        match slots.ask(demand, || joins.then(Waiter::key), wakeups) {
            Answer::Granted(grant) => Some(Self::Holding { since: now, grant }),
            Answer::InLine(place) => Some(Self::Waiting { place, reservations: 1, since: now }),
            Answer::Refused => None,
        }
    }

    /// The standing of a key that is in flight, whatever the limit says.
    pub(super) fn adopted(
        before: Option<Self>,
        demand: Option<&Demand>,
        slots: &mut SlotCounts,
        wakeups: &mut Wakeups,
        now: Tick,
    ) -> Self {
        match before {
            Some(holding @ Self::Holding { .. }) => return holding,
            Some(Self::Waiting { place, .. }) => slots.dismiss(place, wakeups),
            None => {}
        }
        Self::Holding { since: now, grant: slots.adopt(demand) }
    }

    /// Gives up the slot or the place, and says whether there was one.
    #[inline(always)]
    fn end(self, slots: &mut SlotCounts, wakeups: &mut Wakeups) -> bool {
        match self {
            Self::Holding { grant, .. } => {
                slots.give_back(grant);
                true
            }
            Self::Waiting { place, .. } => {
                let waited = !slots.is_abandoned(place);
                slots.dismiss(place, wakeups);
                waited
            }
        }
    }

    pub(super) fn place(&self) -> Option<WaiterId> {
        match *self {
            Self::Waiting { place, .. } => Some(place),
            Self::Holding { .. } => None,
        }
    }
}

impl<K> KnownKeys<K> {
    #[inline]
    fn waiting_at(&self, hash: u64, place: WaiterId) -> Option<Position> {
        self.registry.members.find_by_value(hash, |record| record.value.place() == Some(place))
    }

    /// Removes the keys whose queues have let go of them. A queue reports that through a waker,
    /// which cannot reach keys of a type that may not be `Send`, so the next caller does it.
    #[inline(never)]
    pub(super) fn forget_abandoned(&mut self, slots: &mut SlotCounts, removed: &mut Vec<K>) {
        let Some(scheduler) = &mut slots.scheduler else { return };
        for (hash, place) in mem::take(&mut scheduler.abandoned) {
            if let Some(member) = self.waiting_at(hash, place) {
                removed.push(self.registry.members.remove(member).0);
                slots.leave(place);
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum IfFull {
    Join,
    GiveUp,
}

/// Keeps a key's place in line, or the slot that was set aside for it.
///
/// Places are never reused, so a reservation that outlives its place affects nothing.
pub(super) struct Reservation<K> {
    pub(super) names: Arc<Names<K>>,
    pub(super) place: WaiterId,
    hash: u64,
}

impl<K> Reservation<K> {
    /// Ties the place to the queue that is polling its ticket.
    #[inline(never)]
    pub(super) fn park(&self, link: RunLink) {
        let mut wakeups = Wakeups::default();
        let keys = self.names.keys.lock();
        if keys.waiting_at(self.hash, self.place).is_some() {
            self.names.slots.park(self.place, self.hash, link, &mut wakeups);
        }
    }

    #[inline(never)]
    fn end_last(
        &self,
        keys: &mut KnownKeys<K>,
        member: Position,
        removed: &mut Vec<K>,
        wakeups: &mut Wakeups,
    ) {
        self.names.slots.change(wakeups, |slots, wakeups| {
            if !slots.scheduler.as_mut().is_some_and(|scheduler| scheduler.orphan(self.place)) {
                removed.push(keys.registry.members.remove(member).0);
                slots.dismiss(self.place, wakeups);
            }
            keys.forget_abandoned(slots, removed);
        });
    }
}

impl<K> Drop for Reservation<K> {
    fn drop(&mut self) {
        let (mut wakeups, mut removed);
        let mut keys = self.names.keys.lock();
        let Some(member) = keys.waiting_at(self.hash, self.place) else { return };
        if let Standing::Waiting { reservations, .. } = &mut keys.registry.members[member].value {
            *reservations -= 1;
            if *reservations == 0 {
                (wakeups, removed) = (Wakeups::default(), Vec::new());
                self.end_last(&mut keys, member, &mut removed, &mut wakeups);
            }
        }
    }
}

impl<K> Names<K> {
    pub(super) fn new(name: Option<&str>, limit: usize) -> Self {
        Self {
            keys: Mutex::new(KnownKeys {
                registry: Registry::default(),
                failed: HashedMap::default(),
            }),
            slots: Arc::new(SharedSlots::new(name, limit)),
            hasher: DefaultHashBuilder::default(),
            clock: Clock::new(),
        }
    }

    pub(super) fn check_invariants(&self) {
        let keys = self.keys.lock();
        keys.registry.check_invariants();
        let mut slots = self.slots.lock();
        let (mut in_line, mut plain) = (0, 0);
        for (_, record) in keys.registry.members.iter() {
            match record.value {
                Standing::Waiting { place, reservations, .. } => {
                    assert!(reservations > 0 || slots.scheduler.is_some(), "a key has no ticket");
                    in_line += usize::from(slots.waiter(place).is_some());
                }
                Standing::Holding { grant, .. } => plain += u128::from(grant.is_none()),
            }
        }
        let (waiting_keys, plain_in_use) = slots.check_invariants();
        assert_eq!(waiting_keys, in_line, "the line and the registry name different keys");
        assert!(plain <= plain_in_use, "a key's slot is not counted");
        let failures = slots.scheduler.as_ref().map_or(0, |scheduler| scheduler.failures);
        assert_eq!(failures, keys.failed.len(), "the failures are miscounted");
    }
}

impl<K: Hash + Eq> Names<K> {
    /// `Ok` if the key now holds a slot. A refusal has a reservation if the key was to join the line.
    #[inline]
    pub(super) fn ask(
        self: &Arc<Self>,
        key: K,
        demand: Option<&Demand>,
        if_full: IfFull,
    ) -> Result<(), Option<Reservation<K>>> {
        let hash = self.hasher.hash_one(&key);
        let joins = if_full == IfFull::Join;
        let mut wakeups = Wakeups::default();
        let mut keys = self.keys.lock();
        let registry = &mut keys.registry;
        let now = self.clock.now();
        let Some(member) = registry.members.find(hash, &key) else {
            let ask =
                |slots: &mut _, wakeups: &mut _| Standing::ask(demand, joins, slots, wakeups, now);
            let standing = self.slots.change(&mut wakeups, ask).ok_or(None)?;
            registry.insert(hash, key, standing, now);
            drop(keys);
            let reservation = self.reserve(hash, standing, joins);
            drop(wakeups);
            return reservation;
        };
        let known = registry.touch(member, now);
        let Standing::Waiting { place, reservations, since } = *known else { return Ok(()) };
        let standing = self.slots.change(&mut wakeups, |slots, wakeups| {
            if reservations == 0 && !slots.reclaim(place, joins) {
                return Standing::ask(demand, joins, slots, wakeups, now);
            }
            Some(match slots.ask_again(place, demand, wakeups) {
                Some(grant) => Standing::Holding { since: now, grant },
                None => Standing::Waiting {
                    place,
                    reservations: reservations + u32::from(joins),
                    since,
                },
            })
        });
        let Some(standing) = standing else {
            let _removed = registry.members.remove(member);
            drop(keys);
            return Err(None);
        };
        *known = standing;
        drop(keys);
        let reservation = self.reserve(hash, standing, joins);
        // A panic in a drop after the return would leak the return value, and so the place.
        drop(wakeups);
        drop(key);
        reservation
    }

    #[inline]
    fn reserve(
        self: &Arc<Self>,
        hash: u64,
        standing: Standing,
        joins: bool,
    ) -> Result<(), Option<Reservation<K>>> {
        let Some(place) = standing.place() else { return Ok(()) };
        Err(joins.then(|| Reservation { names: Arc::clone(self), place, hash }))
    }

    pub(super) fn adopt(&self, key: K, demand: Option<&Demand>) {
        let hash = self.hasher.hash_one(&key);
        let mut wakeups = Wakeups::default();
        let registry = &mut self.keys.lock().registry;
        let now = self.clock.now();
        let member = registry.members.find(hash, &key);
        let before = member.map(|member| registry.members[member].value);
        let standing = self.slots.change(&mut wakeups, |slots, wakeups| {
            Standing::adopted(before, demand, slots, wakeups, now)
        });
        match member {
            Some(member) => *registry.touch(member, now) = standing,
            None => registry.insert(hash, key, standing, now),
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
        member = keys.registry.release(hash, key, &self.clock, &mut removed);
        cleared = failure.map(|failure| keys.failed.remove(failure));
        if member.is_none() && cleared.is_none() {
            return false;
        }
        self.slots.change(&mut wakeups, |slots, wakeups| {
            let had_either = member.as_ref().is_some_and(|(_, it)| it.end(slots, wakeups));
            if let Some(scheduler) = &mut slots.scheduler {
                scheduler.failures = keys.failed.len();
                if !scheduler.abandoned.is_empty() {
                    keys.forget_abandoned(slots, &mut removed);
                }
            }
            had_either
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
        member = keys.registry.release(hash, &key, &self.clock, &mut removed);
        if is_new {
            keys.failed.insert(hash, key, ());
        }
        self.slots.change(&mut wakeups, |slots, wakeups| {
            slots.schedule().0.failures = keys.failed.len();
            if let Some((_, standing)) = &member {
                standing.end(slots, wakeups);
            }
        });
    }
}
