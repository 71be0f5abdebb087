//! One caller's place in line or permits, given up on drop.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use super::label::{Label, Text};
use super::table::{LaneTable, NoValue, Stake};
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

/// Starts as a place in line and becomes held permits. Every future and every guard wraps one.
///
/// Cancelling and releasing are the same drop, so no moment between the two can lose a permit or a
/// value.
pub(super) struct LaneClaim<H: Handle<V>, V = NoValue> {
    lock: H,
    stake: Stake<V>,
}

impl<H: Handle<V, Hasher: BuildHasher>, V> LaneClaim<H, V> {
    /// Takes the permits if they are free and nobody waits.
    #[inline(always)]
    pub(super) fn try_take(lock: H, key: impl KeyArg<H::Key>, permits: usize) -> Option<Self> {
        let mut claim = Self::new(lock, key, permits, None)?;
        claim.note_holder();
        Some(claim)
    }

    /// Takes the permits, or else a place in line.
    #[inline(always)]
    pub(super) fn join(lock: H, key: impl KeyArg<H::Key>, permits: usize, waker: &Waker) -> Self {
        Self::new(lock, key, permits, Some(waker)).expect("a caller with a waker is never refused")
    }

    #[inline(always)]
    fn new(
        lock: H,
        key: impl KeyArg<H::Key>,
        permits: usize,
        waker: Option<&Waker>,
    ) -> Option<Self> {
        let (stake, spare_key) = lock.table().join(key, permits, waker);
        let claim = stake.map(|stake| Self { lock, stake });
        drop(spare_key);
        claim
    }
}

impl<H: Handle<V>, V> LaneClaim<H, V> {
    pub(super) fn permits(&self) -> usize {
        self.stake.permits
    }

    #[inline(always)]
    pub(super) fn value(&self) -> &Option<V> {
        &self.stake.value
    }

    #[inline(always)]
    pub(super) fn value_mut(&mut self) -> &mut Option<V> {
        &mut self.stake.value
    }

    /// Right after `join`, whether it is in line. Later, only `poll_turn` can tell for a claim that has a place.
    #[inline(always)]
    pub(super) fn has_place(&self) -> bool {
        self.stake.place.is_some()
    }

    /// For a claim that has no place. Lets the run that holds it inherit its waiters' priority.
    #[inline(always)]
    pub(super) fn note_holder(&mut self) {
        self.stake.place = self.lock.table().note_holder(self.stake.lane);
    }

    /// It may be polled again once it is ready.
    #[inline(always)]
    pub(super) fn poll_turn(&mut self, waker: &Waker) -> Poll<()> {
        let Stake { lane, place, ref mut value, .. } = self.stake;
        if let Some(place) = place {
            let handed =
                ready!(self.lock.table().poll_turn(lane, place, waker, context::run_link()));
            *value = value.take().or(handed);
        }
        Poll::Ready(())
    }

    /// If it is in line, calls `wait`, which returns the key's value once the claim holds the key.
    /// That gets the stake in pieces, so that the claim can stay in registers.
    #[inline(always)]
    pub(super) fn wait_with(
        &mut self,
        wait: impl FnOnce(&LaneTable<H::Key, H::Hasher, V>, Address, WaiterId) -> Option<V>,
    ) {
        if let Some(place) = self.stake.place {
            self.stake.value = wait(self.lock.table(), self.stake.lane, place);
            self.stake.place = None;
        }
    }

    pub(super) fn downgrade(mut self, keep: usize) -> Self {
        self.lock.table().downgrade(&mut self.stake, keep);
        self
    }

    /// The claim must hold its permits.
    pub(super) fn set_label(&mut self, text: Text<'_>) {
        self.lock.table().set_label(&mut self.stake, Label::new(text));
    }
}

impl<H: Handle<V>, V> Drop for LaneClaim<H, V> {
    #[inline(always)]
    fn drop(&mut self) {
        let Stake { lane, permits, place, ref mut value } = self.stake;
        self.lock.table().leave(lane, permits, place, value.take());
    }
}

/// The claims of a guard of several keys.
pub(super) struct LaneClaims<H: Handle>(pub(super) Vec<LaneClaim<H>>);

impl<H: Handle> LaneClaims<H> {
    pub(super) fn set_label(&mut self, text: Text<'_>) {
        self.0.iter_mut().for_each(|claim| claim.set_label(text));
    }
}
