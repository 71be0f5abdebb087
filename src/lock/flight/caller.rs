//! One caller's part in a shared call.
//!
//! The holder of a key's lane is the leader, who makes the call. Followers wait in its line, and
//! share the cell in its parcel. A leader that is dropped hands the lane on to one of them. One
//! that has a result fills the cell and removes the lane in one step. So a follower finds its lane
//! gone exactly if its cell is full, and a later caller never sees an old result.

use std::hash::BuildHasher;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker, ready};

use crate::collections::addressed_map::Address;
use crate::collections::key_arg::KeyArg;
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::context;
use crate::coop::Yield;
use crate::explain::blocker::Blocker;
use crate::lock::lane::{Lane, refresh};
use crate::lock::table::{LaneTable, Slot};

pub(super) type Flights<K, V, S> = LaneTable<K, S, Arc<OnceLock<V>>>;

pub(super) struct Caller<'a, K, V, S> {
    flights: &'a Flights<K, V, S>,
    /// `None` once it has removed the lane.
    lane: Option<Address>,
    /// It has one if it has followed, or is a run's.
    place: Option<WaiterId>,
    /// The cell, until it has seen that it leads.
    following: Option<Arc<OnceLock<V>>>,
    /// It leads because it had waited longest.
    was_oldest: bool,
}

/// Resolves to a caller that leads, or that has a result to share.
pub(super) struct Join<'a, K, V, S, P> {
    flights: &'a Flights<K, V, S>,
    /// Until the first poll.
    key: Option<P>,
    caller: Option<Caller<'a, K, V, S>>,
    budget: Yield,
}

// Nothing in it is ever pinned.
impl<K, V, S, P> Unpin for Join<'_, K, V, S, P> {}

impl<'a, K, V, S, P> Join<'a, K, V, S, P> {
    #[inline(always)]
    pub(super) fn new(flights: &'a Flights<K, V, S>, key: P) -> Self {
        Self { flights, key: Some(key), caller: None, budget: Yield::default() }
    }
}

impl<'a, K, V, S: BuildHasher, P: KeyArg<K>> Future for Join<'a, K, V, S, P> {
    type Output = Caller<'a, K, V, S>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { flights, key, caller, budget } = self.get_mut();
        if let Some(key) = key.take() {
            let follows = caller.insert(Caller::join(flights, key, cx.waker())).following.is_some();
            // In a run the wait needs a waker of its own, which the poll below gives it.
            if follows && !context::is_set() {
                return Poll::Pending;
            }
        }
        let joined = caller.as_mut().expect("polled after completion");
        if joined.following.is_some() {
            let blocker = || Blocker::Primitive("a shared call");
            ready!(context::poll_wait(cx, blocker, |cx| joined.poll(cx.waker())));
        }
        ready!(budget.spend(cx));
        Poll::Ready(caller.take().expect("the caller was just polled"))
    }
}

impl<'a, K, V, S> Caller<'a, K, V, S> {
    #[inline(always)]
    fn join(flights: &'a Flights<K, V, S>, key: impl KeyArg<K>, waker: &Waker) -> Self
    where
        S: BuildHasher,
    {
        let hash = flights.hasher.hash_one(&key);
        let mut shard = flights.shard(hash);
        let Some((address, slot)) = shard.find(hash, |other| key.matches(other)) else {
            let address = shard.insert(hash, key.into_key(), Slot::Busy(Lane::held(0)));
            drop(shard);
            let (lane, place) = (Some(address), flights.note_holder(address));
            return Self { flights, lane, place, following: None, was_oldest: false };
        };
        let place = slot.lane().enqueue(1, waker.clone());
        let cell = Arc::clone(slot.lane().parcel().get_or_insert_default());
        drop(shard);
        // It has to exist before the key's `Drop` can panic, so that its place is given up.
        let (place, following) = (Some(place), Some(cell));
        let caller = Self { flights, lane: Some(address), place, following, was_oldest: false };
        drop(key);
        caller
    }

    /// The result of another caller's call.
    #[inline(always)]
    pub(super) fn shared(&self) -> Option<&V> {
        self.following.as_ref()?.get()
    }

    /// The lane, unless it is known to be gone.
    #[inline(always)]
    fn live_lane(&self) -> Option<Address> {
        self.lane.filter(|_| self.shared().is_none())
    }

    /// Ready once it leads, or has a result to share.
    fn poll(&mut self, waker: &Waker) -> Poll<()> {
        let Some((address, place)) = self.live_lane().zip(self.place) else {
            return Poll::Ready(());
        };
        let (run, mut wakeups) = (context::run_link(), Wakeups::default());
        let mut shard = self.flights.shard(address.hash);
        let Some(slot) = shard.get(address) else { return Poll::Ready(()) };
        if let Some(run) = run {
            slot.lane().note_run(place, run, &mut wakeups);
        }
        let Some(stored) = slot.lane().waker_mut(place) else {
            self.was_oldest = !slot.lane().has_waiter_before(place);
            drop(shard);
            self.following = None;
            return Poll::Ready(());
        };
        let _stale_waker = refresh(stored, waker);
        drop(shard);
        Poll::Pending
    }

    /// Gives a leader's result to all its followers. It is cloned only if there are some.
    #[inline(always)]
    pub(super) fn finish(mut self, result: &V)
    where
        V: Clone,
    {
        let address = self.lane.expect("a leader has its lane");
        let alone = self.flights.shard(address.hash).remove_if(address, Slot::has_one_claim);
        if alone.is_some() {
            self.lane = None;
        } else {
            self.share(address, result.clone());
        }
    }

    fn share(&mut self, address: Address, result: V) {
        let mut wakeups = Wakeups::default();
        let mut shard = self.flights.shard(address.hash);
        let removed = shard.remove_if(address, |_| true);
        let Some((_key, (_, Slot::Busy(mut lane)))) = removed else {
            unreachable!("only its leader removes a lane")
        };
        let cell = lane.take_parcel().expect("the first follower made the cell");
        cell.get_or_init(|| result);
        drop(shard);
        self.lane = None;
        lane.dismiss(&mut wakeups);
    }

    #[inline(never)]
    fn give_up(&self, address: Address) {
        let mut shard = self.flights.shard(address.hash);
        if let Some(_key_and_lane) = shard.remove_if(address, Slot::has_one_claim) {
            drop(shard);
            return;
        }
        let Some(slot) = shard.get(address) else { return };
        let mut wakeups = Wakeups::default();
        // Under equal timeouts the oldest waiter has the least time left, so if it always led, no
        // call might ever end. If the newest always led, impatient callers could starve a patient one.
        let _own_waker = if let Some(place) = self.place.filter(|_| self.was_oldest) {
            slot.lane().leave_to_newest(place, &mut wakeups);
            None
        } else {
            slot.lane().leave(1, self.place, &mut wakeups)
        };
        drop(shard);
    }
}

impl<K, V, S> Drop for Caller<'_, K, V, S> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(address) = self.live_lane() {
            self.give_up(address);
        }
    }
}
