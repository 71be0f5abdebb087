//! The lanes of one lock, spread over shards that each have a mutex.
//!
//! Every change to a lane is one step under its shard's mutex, which is never held across an `.await`.
//!
//! # Invariants
//!
//! - A key has at most one lane. `join` looks for it and inserts it under one hold of the mutex, so two first
//!   callers cannot both become its holder.
//! - A lane exists exactly while somebody holds or awaits its key. The last claim to leave removes it under
//!   the same hold in which it finds that it is the last, so a newcomer joins the old lane or makes a new one.
//! - A claim finds its lane by [`Address`]. So a guard needs no copy of its key, and an unlock runs neither
//!   `Hash` nor `Eq`.
//!
//! # User code
//!
//! Under a mutex, values are only moved, and keys and wakers are only compared and cloned. That happens before
//! anything changes, so a panic leaves the lanes whole. Wakers are woken, and keys and wakers dropped, after the
//! mutex is released, so they may call back. A binding such as `_stale_waker` exists to delay such a drop.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::task::{Poll, Waker};
use std::{mem, ptr};

use super::label::{HolderLabel, Label};
use super::lane::{Lane, LaneInfo, refresh};
use crate::collections::addressed_map::{Address, AddressedMap};
use crate::collections::key_arg::KeyArg;
use crate::collections::sharded::Sharded;
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::context::{self, RunLink, Successor};
use crate::sync::BriefMutexGuard;

#[cfg(not(test))]
const LEAST_SHARDS: usize = 64;
// Each mutex that a model touches multiplies its interleavings.
#[cfg(test)]
const LEAST_SHARDS: usize = 2;

/// The value type of the plain locks. It is uninhabited, so the code and the bytes that would handle
/// a value are compiled away.
pub(super) enum NoValue {}

/// What the table has for a key. A value is in one place at a time: here, with the key's holder, or
/// in the lane's hand-off slot on its way from one holder to the next.
pub(super) enum Slot<V> {
    Idle(V),
    Busy(Lane<V>),
}

impl<V> Slot<V> {
    #[inline(always)]
    pub(super) fn as_lane(&self) -> Option<&Lane<V>> {
        match self {
            Self::Idle(_) => None,
            Self::Busy(lane) => Some(lane),
        }
    }

    /// For a caller that has a claim on it.
    #[inline(always)]
    pub(super) fn lane(&mut self) -> &mut Lane<V> {
        match self {
            Self::Idle(_) => unreachable!("a lane lives as long as anybody has a claim on it"),
            Self::Busy(lane) => lane,
        }
    }

    #[inline(always)]
    pub(super) fn has_one_claim(&self) -> bool {
        self.as_lane().is_some_and(Lane::has_one_claim)
    }
}

type Shard<K, V> = AddressedMap<K, Slot<V>>;

pub(super) struct LaneTable<K, S, V = NoValue> {
    shards: Sharded<Shard<K, V>, LEAST_SHARDS>,
    permits_per_key: usize,
    pub(super) hasher: S,
}

/// Identifies one holder or waiter to the table. A lane lives while anybody has a claim on it.
pub(super) struct ClaimState<V> {
    pub(super) lane: Address,
    pub(super) permits: usize,
    /// Only a claim that has waited, has a label, or was made by a queue's run needs an id.
    pub(super) id: Option<WaiterId>,
    /// The key's value, once the claim has seen that it holds the key.
    pub(super) value: Option<V>,
}

impl<K, S, V> LaneTable<K, S, V> {
    pub(super) fn new(permits_per_key: usize, hasher: S) -> Self {
        Self { shards: Sharded::new(AddressedMap::new), permits_per_key, hasher }
    }

    pub(super) fn permits_per_key(&self) -> usize {
        self.permits_per_key
    }

    #[inline(always)]
    pub(super) fn shard(&self, hash: u64) -> BriefMutexGuard<'_, Shard<K, V>> {
        self.shards.lock_for(hash)
    }

    /// Takes `permits` of a key, or else joins its wait queue if there is a `waker`.
    ///
    /// A key that was not stored is returned. The caller drops it only once a claim owns the state,
    /// so that a panic in the key's `Drop` cannot leak the permits.
    #[inline(always)]
    pub(super) fn join<P: KeyArg<K>>(
        &self,
        key: P,
        permits: usize,
        waker: Option<&Waker>,
    ) -> (Option<ClaimState<V>>, Option<P>)
    where
        S: BuildHasher,
    {
        let (hash, is_recyclable) = (self.hasher.hash_one(&key), key.is_recyclable());
        let mut shard = self.shard(hash);
        let new_lane = || Slot::Busy(Lane::held(self.permits_per_key - permits));
        let state = |lane, id, value| ClaimState { lane, permits, id, value };
        let Some((address, slot)) = shard.find(hash, |other| key.matches(other)) else {
            let address = shard.insert_recycling(hash, key, is_recyclable, new_lane());
            return (Some(state(address, None, None)), None);
        };
        let Slot::Busy(lane) = slot else {
            let Slot::Idle(value) = mem::replace(slot, new_lane()) else { unreachable!() };
            return (Some(state(address, None, Some(value))), Some(key));
        };
        if lane.try_take(permits) {
            return (Some(state(address, None, None)), Some(key));
        }
        let id = waker.map(|waker| lane.enqueue(permits, waker.clone()));
        (id.map(|id| state(address, Some(id), None)), Some(key))
    }

    /// Ready with the key's value, once the waiter at `id` has been handed its permits.
    pub(super) fn poll_granted(
        &self,
        address: Address,
        id: WaiterId,
        waker: &Waker,
        run: Option<RunLink>,
    ) -> Poll<Option<V>> {
        let mut wakeups = Wakeups::default();
        let mut shard = self.shard(address.hash);
        let lane = lane_at(&mut shard, address);
        if let Some(run) = run {
            lane.register_run(id, run, &mut wakeups);
        }
        // A release takes the waiter out of the queue and wakes its stored waker, under this mutex. So either
        // this poll finds the waiter gone, or the release finds the new waker.
        let Some(stored) = lane.waker_mut(id) else {
            return Poll::Ready(lane.take_handoff());
        };
        let _stale_waker = refresh(stored, waker);
        drop(shard);
        Poll::Pending
    }

    /// As `poll_granted`, for whichever run is polling. That takes the key over from its own parked future.
    pub(super) fn poll_in_context(
        &self,
        address: Address,
        waiter: WaiterId,
        permits: usize,
        waker: &Waker,
        will_wait: bool,
    ) -> Poll<Option<V>> {
        let successor = || Successor { lane: self.identify(address), waiter, permits };
        loop {
            let run = context::run_link();
            let is_in_run = run.is_some();
            let polled = self.poll_granted(address, waiter, waker, run);
            if polled.is_ready() || !is_in_run || !context::take_over(successor(), will_wait) {
                return polled;
            }
        }
    }

    /// Tells a lane from those of every other lock.
    fn identify(&self, address: Address) -> (usize, Address) {
        (ptr::from_ref(self).addr(), address)
    }

    /// Records the run, if any, that is polling a holder which has not waited. Returns the holder's new id.
    #[inline(always)]
    pub(super) fn register_holder(&self, address: Address) -> Option<WaiterId> {
        if context::is_set() { self.register_holders_run(address) } else { None }
    }

    #[cold]
    fn register_holders_run(&self, address: Address) -> Option<WaiterId> {
        let (run, mut wakeups) = (context::run_link()?, Wakeups::default());
        let mut shard = self.shard(address.hash);
        let lane = lane_at(&mut shard, address);
        let id = lane.new_id();
        lane.register_run(id, run, &mut wakeups);
        Some(id)
    }

    /// Releases a holder's permits or cancels a waiter, whichever the claim has become.
    ///
    /// It takes a [`ClaimState`] in pieces and is not inlined, so that a guard can live in registers.
    #[inline(never)]
    pub(super) fn leave(
        &self,
        address: Address,
        permits: usize,
        id: Option<WaiterId>,
        value: Option<V>,
    ) {
        let mut shard = self.shard(address.hash);
        // A waiter that was handed the key and is dropped before its next poll has no value yet.
        let value = value.or_else(|| id.and_then(|_| shard.get(address)?.lane().take_handoff()));
        if value.is_none() {
            if let Some(_lane) = shard.recycle_if(address, Slot::has_one_claim) {
                drop(shard);
                return;
            }
            if let Some(_key_and_lane) = shard.remove_if(address, Slot::has_one_claim) {
                drop(shard);
                return;
            }
        }
        let slot = slot_at(&mut shard, address);
        if let Some(value) = value {
            if slot.has_one_claim() {
                *slot = Slot::Idle(value);
                return;
            }
            *slot.lane().handoff() = Some(value);
        }
        let mut wakeups = Wakeups::default();
        let lane = slot.lane();
        let successor = id.and_then(|id| self.successor_of(lane, address, id, permits));
        let _stale_waker = match successor {
            // It is polled again in a moment, so it need not be woken.
            Some(next) => {
                let waker = lane.leave_to(id, next.waiter, &mut wakeups);
                lane.release_some(permits - next.permits, &mut wakeups);
                Some(waker)
            }
            None => lane.leave(permits, id, &mut wakeups),
        };
        drop(shard);
    }

    /// The run that is dropping the holder `id` to take its place, if that frees all the permits that it waits for.
    #[inline]
    fn successor_of(
        &self,
        lane: &mut Lane<V>,
        address: Address,
        id: WaiterId,
        permits: usize,
    ) -> Option<Successor> {
        context::successor().filter(|next| {
            next.lane == self.identify(address)
                && next.permits <= permits
                && lane.waker_mut(id).is_none()
                && lane.waker_mut(next.waiter).is_some()
        })
    }

    /// Lowers a holder's permits to `keep`.
    pub(super) fn downgrade(&self, state: &mut ClaimState<V>, keep: usize) {
        let mut wakeups = Wakeups::default();
        let mut shard = self.shard(state.lane.hash);
        lane_at(&mut shard, state.lane).release_some(state.permits - keep, &mut wakeups);
        state.permits = keep;
    }

    pub(super) fn set_label(&self, holder: &mut ClaimState<V>, label: Label) {
        let mut shard = self.shard(holder.lane.hash);
        let lane = lane_at(&mut shard, holder.lane);
        let id = *holder.id.get_or_insert_with(|| lane.new_id());
        lane.labels_mut().set(id, label);
    }

    /// Looks at the lane of `key`, if it has one.
    pub(super) fn inspect<Q, T>(&self, key: &Q, look: impl FnOnce(&Lane<V>) -> T) -> Option<T>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
        S: BuildHasher,
    {
        let hash = self.hasher.hash_one(key);
        self.shard(hash).find(hash, |other| other.borrow() == key)?.1.as_lane().map(look)
    }

    pub(super) fn labels<Q>(&self, key: &Q) -> Vec<HolderLabel>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
        S: BuildHasher,
    {
        self.inspect(key, Lane::labels).unwrap_or_default()
    }

    pub(super) fn len(&self) -> usize {
        self.shards.lock_each().map(|shard| shard.len()).sum()
    }

    pub(super) fn shard_count(&self) -> usize {
        self.shards.len()
    }

    /// Adds copies of the keys of one shard.
    pub(super) fn copy_keys(&self, shard: usize, keys: &mut Vec<K>)
    where
        K: Clone,
    {
        keys.extend(self.shards.lock(shard).iter().map(|(key, _)| key.clone()));
    }

    pub(super) fn lanes(&self) -> Vec<LaneInfo<K>>
    where
        K: Clone,
    {
        let mut lanes = Vec::new();
        for shard in self.shards.lock_each() {
            let info = |(key, slot): (&K, &Slot<V>)| Some(slot.as_lane()?.info(key.clone()));
            lanes.extend(shard.iter().filter_map(info));
        }
        lanes
    }

    pub(super) fn check_invariants(&self)
    where
        K: Eq,
    {
        for shard in self.shards.lock_each() {
            for (position, (address, key, slot)) in shard.entries().enumerate() {
                slot.as_lane().inspect(|lane| lane.check_invariants(self.permits_per_key));
                // A forgotten call's lane is hidden under another hash, and does not count.
                let mut earlier = shard.entries().take(position);
                let is_repeat = earlier.any(|it| it.0.hash == address.hash && it.1 == key);
                assert!(!is_repeat, "a key has two lanes");
            }
        }
    }
}

#[inline(always)]
fn slot_at<K, V>(shard: &mut Shard<K, V>, address: Address) -> &mut Slot<V> {
    shard.get(address).expect("a lane lives as long as anybody has a claim on it")
}

#[inline(always)]
fn lane_at<K, V>(shard: &mut Shard<K, V>, address: Address) -> &mut Lane<V> {
    slot_at(shard, address).lane()
}
