//! One caller's part in a shared call.
//!
//! The holder of a key's lane is the *leader*, who makes the call. The *followers* are the lane's waiters. They
//! share one cell for the result, which the lane keeps in its [`Flight`].
//!
//! # Invariants
//!
//! - A lane has one call at a time. A leader that is dropped drops its call first, and then hands the lane to a
//!   follower, who makes its own.
//! - A leader that has a result fills the cell and removes the lane under one hold of the mutex. So a follower
//!   finds its lane gone exactly if its cell is full, and a later caller never sees an old result.
//! - `forget` hides a lane from new callers. Those who have joined still reach it by its address.
//!
//! # Owned calls
//!
//! A leader may detach its call and become a follower itself. The [`OwnedCall`] is then the lane's holder. The
//! follower that polls it to its end shares the result, and the last follower to leave cancels it. If it ends with
//! no result, the first follower to be polled takes the lane from it.

use std::hash::BuildHasher;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker, ready};

use super::owned::{BoxedCall, OwnedCall, Participant};
use super::shared::{Flight, Flights};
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
    /// Only a caller that has followed, or that is in a queue's run, needs an id.
    id: Option<WaiterId>,
    /// Where a follower will find the result. It is `None` for a caller that knows that it leads.
    shared_result: Option<Arc<OnceLock<V>>>,
    /// Its part in the owned call that it follows, if there is one.
    participant: Option<Box<Participant<V>>>,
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
            // In a queue's run, the wait has to store the waker that `poll_wait` makes, so it is polled again.
            if joined.shared_result.is_some() && joined.participant.is_none() && !context::is_set()
            {
                return Poll::Pending;
            }
        }
        let joined = caller.as_mut().expect("polled after completion");
        if joined.shared_result.is_some() {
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
            return Self::holder(flights, address, flights.register_holder(address));
        };
        let id = slot.lane().enqueue(1, waker.clone());
        let flight = Flight::of(slot.lane());
        let (result, owned) = (flight.result.clone(), flight.owned.clone());
        drop(shard);
        // The caller has to exist before anything below can panic, so that its drop leaves the wait queue.
        let (shared_result, participant) =
            (Some(result), owned.map(|call| Participant::new(call, id, false)));
        let (lane, id) = (Some(address), Some(id));
        let caller = Self { flights, lane, id, shared_result, participant, was_oldest: false };
        drop(key);
        assert!(
            !CallId::new(flights, address).is_entered(),
            "a `SingleFlight` call asked for its own key, and would wait for itself for ever"
        );
        caller
    }

    /// Identifies a leader's call.
    #[inline(always)]
    pub(super) fn call_id(&self) -> CallId {
        CallId::new(self.flights, self.lane.expect("a leader has its lane"))
    }

    /// A caller that holds the lane, and hands it on when it is dropped.
    #[inline(always)]
    fn holder(flights: &'a Flights<K, V, S>, address: Address, id: Option<WaiterId>) -> Self {
        Self {
            flights,
            lane: Some(address),
            id,
            shared_result: None,
            participant: None,
            was_oldest: false,
        }
    }

    /// Makes a leader's call the lane's own, and the leader one of its followers.
    pub(super) fn detach_call(&mut self, call: BoxedCall<V>) {
        let address = self.lane.expect("a leader has its lane");
        let (call, mut wakeups) =
            (OwnedCall::new(call, self.call_id(), self.id), Wakeups::default());
        let mut shard = self.flights.shard(address.hash);
        let lane = shard[address].lane();
        // The present waiters have to learn that there is a call for them to poll.
        lane.wake_waiters(&mut wakeups);
        let (id, flight) = (lane.enqueue(1, Waker::noop().clone()), Flight::of(lane));
        flight.owned = Some(call.clone());
        (self.id, self.shared_result) = (Some(id), Some(flight.result.clone()));
        (self.participant, self.was_oldest) = (Some(Participant::new(call, id, true)), false);
    }

    /// The result of another caller's call.
    #[inline(always)]
    pub(super) fn shared(&self) -> Option<&V> {
        self.shared_result.as_ref()?.get()
    }

    /// The lane, unless it is known to be gone.
    #[inline(always)]
    fn live_lane(&self) -> Option<Address> {
        self.lane.filter(|_| self.shared().is_none())
    }

    /// Ready once it leads, or has a result to share.
    pub(super) fn poll_follower(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.shared_result.is_none() {
            return Poll::Ready(());
        }
        loop {
            let (mut participant, mut owned) = (self.participant.take(), None);
            let mut poll_lane = |cx: &mut Context<'_>| self.poll_lane(cx.waker(), &mut owned);
            let polled = match &mut participant {
                None => context::poll_wait(cx, blocker, poll_lane),
                Some(participant) => match participant.poll(cx, blocker, &mut poll_lane) {
                    (polled, Poll::Pending) => polled,
                    (_, Poll::Ready(result)) => {
                        self.share(self.lane.expect("an owned call has its lane"), result);
                        Poll::Ready(())
                    }
                },
            };
            // The participant listens by now, so a call that is abandoned after this look wakes it.
            if let Some(participant) =
                participant.as_ref().filter(|participant| participant.call.is_abandoned())
            {
                if let Some(panic) = participant.own_panic() {
                    resume_unwind(panic);
                }
                if polled.is_pending() {
                    self.take_over(&participant.call);
                    continue;
                }
            }
            // The lane may have got an owned call, or another one, since this follower last looked. Its waker is
            // then not registered with that call, so it goes round again.
            let known = participant.as_ref().map(|participant| Arc::as_ptr(&participant.call));
            let is_same = known == owned.as_ref().map(Arc::as_ptr);
            if polled.is_pending() && is_same {
                self.participant = participant;
            } else if polled.is_pending() {
                self.participant =
                    owned.zip(self.id).map(|(call, id)| Participant::new(call, id, false));
                continue;
            }
            return polled;
        }
    }

    /// As `poll_follower`, but only for what its lane says. It sets `owned` to the lane's owned call.
    fn poll_lane(&mut self, waker: &Waker, owned: &mut Option<Arc<OwnedCall<V>>>) -> Poll<()> {
        let Some((address, id)) = self.live_lane().zip(self.id) else {
            return Poll::Ready(());
        };
        let (run, mut wakeups) = (context::run_link(), Wakeups::default());
        let mut shard = self.flights.shard(address.hash);
        let Some(slot) = shard.get(address) else { return Poll::Ready(()) };
        if let Some(run) = run {
            slot.lane().register_run(id, run, &mut wakeups);
        }
        *owned = Flight::of(slot.lane()).owned.clone();
        let Some(stored) = slot.lane().waker_mut(id) else {
            self.was_oldest = !slot.lane().has_waiter_before(id);
            drop(shard);
            self.shared_result = None;
            return Poll::Ready(());
        };
        let _stale_waker = refresh(stored, waker);
        drop(shard);
        Poll::Pending
    }

    /// Takes the lane from an abandoned call, unless another follower has come first.
    fn take_over(&self, call: &Arc<OwnedCall<V>>) {
        let Some((address, id)) = self.live_lane().zip(self.id) else { return };
        let mut wakeups = Wakeups::default();
        let mut shard = self.flights.shard(address.hash);
        let Some(lane) = shard.get(address).map(Slot::lane) else { return };
        if Flight::of(lane).owned.take_if(|holder| Arc::ptr_eq(holder, call)).is_some() {
            let _own_waker = lane.leave_to(call.holder, id, &mut wakeups);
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

    /// Publishes the result, removes the lane and wakes the followers.
    fn share(&mut self, address: Address, result: V) {
        let mut wakeups = Wakeups::default();
        let mut shard = self.flights.shard(address.hash);
        let removed = shard.remove_if(address, |_| true);
        let Some((_key, (_, Slot::Busy(mut lane)))) = removed else {
            unreachable!("only its holder removes a lane")
        };
        let flight = lane.take_handoff().expect("the first follower made the cell");
        flight.result.get_or_init(|| result);
        drop(shard);
        self.lane = None;
        lane.wake_all(&mut wakeups);
    }

    /// Leaves the lane without a result, as its leader or as a follower.
    #[inline(never)]
    fn give_up(&self, address: Address) {
        let timed_out =
            self.participant.as_ref().and_then(|participant| participant.take_if_timed_out());
        let mut shard = self.flights.shard(address.hash);
        if let Some(_key_and_lane) = shard.remove_if(address, Slot::has_one_claim) {
            drop(shard);
            return;
        }
        let Some(slot) = shard.get(address) else { return };
        let mut wakeups = Wakeups::default();
        // Under equal timeouts the oldest waiter has the least time left, so if it always led, no
        // call might ever end. If the newest always led, impatient callers could starve a patient one.
        let _own_waker = if let Some(id) = self.id.filter(|_| self.was_oldest) {
            slot.lane().leave_to_newest(id, &mut wakeups);
            None
        } else {
            slot.lane().leave(1, self.id, &mut wakeups)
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
