//! One caller's wait for a key, or the permits that it holds. Either is given up on drop.

use std::hash::BuildHasher;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use super::label::{Label, Text};
use super::table::{ClaimState, LaneTable, NoValue};
use crate::collections::addressed_map::Address;
use crate::collections::key_arg::KeyArg;
use crate::collections::wait_list::WaiterId;
use crate::context;

/// A lock, or a reference or an `Arc` that leads to one.
///
/// `V` is a parameter, since a guard with a field of an associated type would not be covariant.
pub(super) trait Handle<V = NoValue> {
    type Key;
    type Hasher;

    fn table(&self) -> &LaneTable<Self::Key, Self::Hasher, V>;
}

impl<L: Handle<V>, V> Handle<V> for &L {
    type Key = L::Key;
    type Hasher = L::Hasher;

    #[inline(always)]
    fn table(&self) -> &LaneTable<L::Key, L::Hasher, V> {
        L::table(self)
    }
}

impl<L: Handle<V>, V> Handle<V> for Arc<L> {
    type Key = L::Key;
    type Hasher = L::Hasher;

    #[inline(always)]
    fn table(&self) -> &LaneTable<L::Key, L::Hasher, V> {
        L::table(self)
    }
}

/// Starts as a waiter and becomes a holder. Every future and every guard wraps one.
///
/// Cancelling and releasing are the same drop, so no moment between the two can lose a permit or a
/// value.
pub(super) struct LaneClaim<H: Handle<V>, V = NoValue> {
    lock: H,
    state: ClaimState<V>,
}

impl<H: Handle<V, Hasher: BuildHasher>, V> LaneClaim<H, V> {
    /// Takes the permits if they are free and nobody waits.
    #[inline(always)]
    pub(super) fn try_take(lock: H, key: impl KeyArg<H::Key>, permits: usize) -> Option<Self> {
        let (state, unused_key) = lock.table().join(key, permits, None);
        let Some(state) = state else {
            let (lane, id, value) = Self::try_take_over(&lock, unused_key?, permits)?;
            return Some(Self { lock, state: ClaimState { lane, permits, id, value } });
        };
        let mut claim = Self { lock, state };
        drop(unused_key);
        claim.register_holder();
        Some(claim)
    }

    /// After a try has failed. The holder may be the future that the caller's own key was parked on. Only a waiter
    /// can find that out and be handed the permits, so this joins the wait queue for a moment. It returns the state
    /// in pieces, so that a claim that got its permits at the first try can stay in registers.
    #[cold]
    #[inline(never)]
    fn try_take_over(
        lock: &H,
        key: impl KeyArg<H::Key>,
        permits: usize,
    ) -> Option<(Address, Option<WaiterId>, Option<V>)> {
        if !context::follows_parked_future() {
            return None;
        }
        let mut claim = LaneClaim::join(lock, key, permits, Waker::noop());
        if !claim.has_id() {
            claim.register_holder();
        }
        claim.poll_granted(Waker::noop(), false).is_ready().then(|| {
            let ClaimState { lane, id, ref mut value, .. } = ManuallyDrop::new(claim).state;
            (lane, id, value.take())
        })
    }

    /// Takes the permits, or else joins the wait queue.
    #[inline(always)]
    pub(super) fn join(lock: H, key: impl KeyArg<H::Key>, permits: usize, waker: &Waker) -> Self {
        let (state, unused_key) = lock.table().join(key, permits, Some(waker));
        let claim = Self { lock, state: state.expect("a caller with a waker is never refused") };
        drop(unused_key);
        claim
    }
}

impl<H: Handle<V>, V> LaneClaim<H, V> {
    pub(super) fn permits(&self) -> usize {
        self.state.permits
    }

    #[inline(always)]
    pub(super) fn value(&self) -> &Option<V> {
        &self.state.value
    }

    #[inline(always)]
    pub(super) fn value_mut(&mut self) -> &mut Option<V> {
        &mut self.state.value
    }

    /// Right after `join`, this says whether the claim waits. Later, only `poll_granted` can tell.
    #[inline(always)]
    pub(super) fn has_id(&self) -> bool {
        self.state.id.is_some()
    }

    /// For a claim that did not wait. Lets the run that holds it inherit the priority of later waiters.
    #[inline(always)]
    pub(super) fn register_holder(&mut self) {
        self.state.id = self.lock.table().register_holder(self.state.lane);
    }

    /// It may be polled again once it is ready. A caller that only tries does not say that it `will_wait`.
    #[inline(always)]
    pub(super) fn poll_granted(&mut self, waker: &Waker, will_wait: bool) -> Poll<()> {
        let ClaimState { lane, permits, id, ref mut value } = self.state;
        if let Some(id) = id {
            let table = self.lock.table();
            let handed = ready!(table.poll_in_context(lane, id, permits, waker, will_wait));
            *value = value.take().or(handed);
        }
        Poll::Ready(())
    }

    /// If the claim waits, this calls `wait`, which returns the key's value once the claim holds the key.
    /// `wait` gets the state in pieces, so that the claim can stay in registers.
    #[inline(always)]
    pub(super) fn wait_with(
        &mut self,
        wait: impl FnOnce(&LaneTable<H::Key, H::Hasher, V>, Address, WaiterId) -> Option<V>,
    ) {
        if let Some(id) = self.state.id {
            self.state.value = wait(self.lock.table(), self.state.lane, id);
            self.state.id = None;
        }
    }

    pub(super) fn downgrade(mut self, keep: usize) -> Self {
        self.lock.table().downgrade(&mut self.state, keep);
        self
    }

    /// The claim must hold its permits.
    pub(super) fn set_label(&mut self, text: Text<'_>) {
        self.lock.table().set_label(&mut self.state, Label::new(text));
    }
}

impl<H: Handle<V>, V> Drop for LaneClaim<H, V> {
    #[inline(always)]
    fn drop(&mut self) {
        let ClaimState { lane, permits, id, ref mut value } = self.state;
        self.lock.table().leave(lane, permits, id, value.take());
    }
}

/// The claims of a guard of several keys.
pub(super) struct LaneClaims<H: Handle>(pub(super) Vec<LaneClaim<H>>);

impl<H: Handle> LaneClaims<H> {
    pub(super) fn set_label(&mut self, text: Text<'_>) {
        self.0.iter_mut().for_each(|claim| claim.set_label(text));
    }
}
