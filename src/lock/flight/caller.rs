//! One caller's part in a shared call.
//!
//! The holder of a key's lane is the leader, who makes the call. Followers wait in its line, and
//! share the cell in its parcel. A leader that is dropped hands the lane on to one of them. One
//! that has a result fills the cell and removes the lane in one step. So a follower finds its lane
//! gone exactly if its cell is full, and a later caller never sees an old result.
//!
//! A leader may hand its call to the lane, and join the line itself. That owned call then is the holder.
//! Whichever follower polls it to its end acts for it, and so does the last one to leave. If it ends with no
//! result, the first follower to be polled takes the lane from it.

use std::hash::BuildHasher;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker, ready};

use super::owned::{BoxedCall, OwnedCall, Sharer};
use super::parcel::{Flight, Flights};
use crate::collections::addressed_map::Address;
use crate::collections::key_arg::KeyArg;
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::context;
use crate::coop::Yield;
use crate::explain::blocker::Blocker;
use crate::lock::lane::{Lane, refresh};
use crate::lock::table::Slot;
use crate::sync::reentry::CallId;

pub(super) struct Caller<'a, K, V, S> {
    flights: &'a Flights<K, V, S>,
    /// `None` once it has removed the lane.
    lane: Option<Address>,
    /// It has one if it has followed, or is a run's.
    place: Option<WaiterId>,
    /// The cell, until it has seen that it leads.
    following: Option<Arc<OnceLock<V>>>,
    /// The owned call that it follows.
    sharer: Option<Box<Sharer<V>>>,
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
            let joined = caller.insert(Caller::join(flights, key, cx.waker()));
            // In a run the wait needs a waker of its own, which the poll below gives it.
            if joined.following.is_some() && joined.sharer.is_none() && !context::is_set() {
                return Poll::Pending;
            }
        }
        let joined = caller.as_mut().expect("polled after completion");
        if joined.following.is_some() {
            ready!(joined.poll_follower(cx));
        }
        ready!(budget.spend(cx));
        Poll::Ready(caller.take().expect("the caller was just polled"))
    }
}

impl<'a, K, V, S> Caller<'a, K, V, S> {
    #[inline(always)]
    pub(super) fn join(flights: &'a Flights<K, V, S>, key: impl KeyArg<K>, waker: &Waker) -> Self
    where
        S: BuildHasher,
    {
        let hash = flights.hasher.hash_one(&key);
        let mut shard = flights.shard(hash);
        let Some((address, slot)) = shard.find(hash, |it| key.matches(it)) else {
            let address = shard.insert(hash, key.into_key(), Slot::Busy(Lane::held(0)));
            drop(shard);
            return Self::holder(flights, address, flights.note_holder(address));
        };
        let place = slot.lane().enqueue(1, waker.clone());
        let flight = Flight::of(slot.lane());
        let (cell, owned) = (flight.cell.clone(), flight.owned.clone());
        drop(shard);
        // It has to exist before the key's `Drop` can panic, so that its place is given up.
        let (following, sharer) = (Some(cell), owned.map(|call| Sharer::new(call, place, false)));
        let (lane, place) = (Some(address), Some(place));
        let caller = Self { flights, lane, place, following, sharer, was_oldest: false };
        drop(key);
        assert!(
            !CallId::new(flights, address).is_entered(),
            "a `SingleFlight` call asked for its own key, and would wait for itself for ever"
        );
        caller
    }

    /// For a leader.
    #[inline(always)]
    pub(super) fn call_id(&self) -> CallId {
        CallId::new(self.flights, self.lane.expect("a leader has its lane"))
    }

    /// Dropping it hands the lane on.
    #[inline(always)]
    fn holder(flights: &'a Flights<K, V, S>, address: Address, place: Option<WaiterId>) -> Self {
        Self {
            flights,
            lane: Some(address),
            place,
            following: None,
            sharer: None,
            was_oldest: false,
        }
    }

    /// Makes a leader's call the lane's own, and the leader one of its followers.
    pub(super) fn hand_over(&mut self, call: BoxedCall<V>) {
        let address = self.lane.expect("a leader has its lane");
        let (call, mut wakeups) =
            (OwnedCall::new(call, self.call_id(), self.place), Wakeups::default());
        let mut shard = self.flights.shard(address.hash);
        let lane = shard[address].lane();
        // Those who are in line have yet to hear that there is a call for them to poll.
        lane.wake_waiters(&mut wakeups);
        let (place, flight) = (lane.enqueue(1, Waker::noop().clone()), Flight::of(lane));
        flight.owned = Some(call.clone());
        (self.place, self.following) = (Some(place), Some(flight.cell.clone()));
        (self.sharer, self.was_oldest) = (Some(Sharer::new(call, place, true)), false);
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
    pub(super) fn poll_follower(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.following.is_none() {
            return Poll::Ready(());
        }
        loop {
            let (mut sharer, mut owned) = (self.sharer.take(), None);
            let mut poll_lane = |cx: &mut Context<'_>| self.poll_lane(cx.waker(), &mut owned);
            let polled = match &mut sharer {
                None => context::poll_wait(cx, blocker, poll_lane),
                Some(sharer) => match sharer.poll(cx, blocker, &mut poll_lane) {
                    (polled, Poll::Pending) => polled,
                    (_, Poll::Ready(result)) => {
                        self.share(self.lane.expect("an owned call has its lane"), result);
                        Poll::Ready(())
                    }
                },
            };
            // The sharer listens by now, so a call that is abandoned after this look wakes it.
            if let Some(sharer) = sharer.as_ref().filter(|sharer| sharer.call.is_abandoned()) {
                if let Some(panic) = sharer.own_panic() {
                    resume_unwind(panic);
                }
                if polled.is_pending() {
                    self.take_over(&sharer.call);
                    continue;
                }
            }
            let known = sharer.as_ref().map(|sharer| Arc::as_ptr(&sharer.call));
            let is_same = known == owned.as_ref().map(Arc::as_ptr);
            if polled.is_pending() && is_same {
                self.sharer = sharer;
            } else if polled.is_pending() {
                self.sharer =
                    owned.zip(self.place).map(|(call, place)| Sharer::new(call, place, false));
                continue;
            }
            return polled;
        }
    }

    /// As `poll_follower`, but only for what its lane says. It sets `owned` to the lane's owned call.
    fn poll_lane(&mut self, waker: &Waker, owned: &mut Option<Arc<OwnedCall<V>>>) -> Poll<()> {
        let Some((address, place)) = self.live_lane().zip(self.place) else {
            return Poll::Ready(());
        };
        let (run, mut wakeups) = (context::run_link(), Wakeups::default());
        let mut shard = self.flights.shard(address.hash);
        let Some(slot) = shard.get(address) else { return Poll::Ready(()) };
        if let Some(run) = run {
            slot.lane().note_run(place, run, &mut wakeups);
        }
        *owned = Flight::of(slot.lane()).owned.clone();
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

    /// Takes the lane from an abandoned call, unless another follower has come first.
    fn take_over(&self, call: &Arc<OwnedCall<V>>) {
        let Some((address, place)) = self.live_lane().zip(self.place) else { return };
        let mut wakeups = Wakeups::default();
        let mut shard = self.flights.shard(address.hash);
        let Some(lane) = shard.get(address).map(Slot::lane) else { return };
        if Flight::of(lane).owned.take_if(|holder| Arc::ptr_eq(holder, call)).is_some() {
            let _own_waker = lane.leave_to(call.holder, place, &mut wakeups);
            drop(shard);
        }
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
            unreachable!("only its holder removes a lane")
        };
        let flight = lane.take_parcel().expect("the first follower made the cell");
        flight.cell.get_or_init(|| result);
        drop(shard);
        self.lane = None;
        lane.dismiss(&mut wakeups);
    }

    #[inline(never)]
    fn give_up(&self, address: Address) {
        let timed_out = self.sharer.as_ref().and_then(|sharer| sharer.take_if_timed_out());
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
        let ends_call = slot.has_one_claim() || timed_out.is_some();
        let orphan = Flight::of(slot.lane()).owned.clone().filter(|_| ends_call);
        drop(shard);
        if let Some(call) = orphan {
            let future = timed_out.or_else(|| call.cancel());
            let has_future = future.is_some();
            // The call keeps the lane until its future has been dropped, so a key never has two calls at once.
            let _end = CancelledCall { flights: self.flights, address, call, has_future };
            drop(future);
        }
    }
}

/// Ends the cancellation of an owned call when it is dropped, even if the `Drop` of the call's future panics.
struct CancelledCall<'a, K, V, S> {
    flights: &'a Flights<K, V, S>,
    address: Address,
    call: Arc<OwnedCall<V>>,
    /// If not, the future is gone already, or another caller has it: a newcomer that polls it, or an earlier
    /// leaver that is still dropping it.
    has_future: bool,
}

impl<K, V, S> Drop for CancelledCall<'_, K, V, S> {
    fn drop(&mut self) {
        let mut wakeups = Wakeups::default();
        if self.has_future {
            self.call.abandon(&mut wakeups);
        } else if !self.call.is_abandoned() {
            // Whoever has the future will look at the lane later, and find that this caller has left.
            return;
        }
        // Callers may have joined meanwhile. One of them takes over, or the last of them to leave comes here.
        let mut shard = self.flights.shard(self.address.hash);
        let Some(lane) = shard.get(self.address).map(Slot::lane) else { return };
        if Flight::of(lane).owned.as_ref().is_some_and(|holder| Arc::ptr_eq(holder, &self.call)) {
            let _key_and_lane = shard.remove_if(self.address, Slot::has_one_claim);
            drop(shard);
        }
    }
}

fn blocker() -> Blocker {
    Blocker::Primitive("a shared call")
}

impl<K, V, S> Drop for Caller<'_, K, V, S> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(address) = self.live_lane() {
            self.give_up(address);
        }
    }
}
