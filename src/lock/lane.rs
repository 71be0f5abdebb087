//! One key's permits and its wait queue. The caller holds the shard's mutex.
//!
//! # Invariants
//!
//! - A lane has at least one holder.
//! - The first waiter needs more permits than are free. Every change that frees permits or removes a waiter
//!   ends in `grant_to_waiters`, which restores this.
//! - While anybody waits, a newcomer takes nothing, so waiters are served in their order of arrival.

use std::mem;
use std::num::NonZeroUsize;
use std::task::Waker;

use super::label::{HolderLabel, Labels};
use crate::collections::wait_list::{WaitList, WaiterId, Wakeups};
use crate::context::{LockClaims, RunLink};

/// One key that is held or awaited, as `lanes` reports it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct LaneInfo<K> {
    /// The key.
    pub key: K,
    /// How many hold the key. A future that was handed the key counts, even before its next poll.
    pub holders: usize,
    /// How many wait for it.
    pub waiters: usize,
    /// The holders that are [`labelled`](crate::KeyedGuard::labelled), the earliest first.
    pub labels: Vec<HolderLabel>,
}

/// A fair semaphore, which exists only while somebody holds it.
///
/// Permits are handed over directly: whoever frees them makes the next waiter a holder and takes it
/// out of the wait queue. So a waiter that is no longer queued knows that it holds its permits.
pub(super) struct Lane<V> {
    free: usize,
    /// Holders and waiters together.
    claims: NonZeroUsize,
    /// Most lanes never need this. Once made it stays, so that no waiter id is reused.
    extra: Option<Box<Extra<V>>>,
}

struct Extra<V> {
    waiters: WaitList<LaneWaiter>,
    /// What a holder leaves for those who wait: a map's value, or the cell for a call's result.
    handoff: Option<V>,
    labels: Labels,
    /// The claims that a queue's runs have made.
    runs: Option<Box<LockClaims>>,
}

struct LaneWaiter {
    permits: usize,
    waker: Waker,
}

impl<V> Lane<V> {
    /// A lane with its first holder, who left `free` permits.
    #[inline]
    pub(super) fn held(free: usize) -> Self {
        Self { free, claims: NonZeroUsize::MIN, extra: None }
    }

    #[inline]
    fn extra(&mut self) -> &mut Extra<V> {
        self.extra.get_or_insert_with(|| {
            let (waiters, labels) = Default::default();
            Box::new(Extra { waiters, handoff: None, labels, runs: None })
        })
    }

    #[inline]
    fn waiter_count(&self) -> usize {
        self.extra.as_ref().map_or(0, |extra| extra.waiters.len())
    }

    /// Whether the lane has one holder and no waiter, and so ends when that holder leaves.
    #[inline]
    pub(super) fn has_one_claim(&self) -> bool {
        self.claims == NonZeroUsize::MIN
    }

    /// The permits that a newcomer could take, or `None` if it has to queue behind waiters.
    #[inline]
    pub(super) fn available(&self) -> Option<usize> {
        (self.waiter_count() == 0).then_some(self.free)
    }

    #[inline]
    pub(super) fn try_take(&mut self, permits: usize) -> bool {
        let Some(free) = self.available().and_then(|free| free.checked_sub(permits)) else {
            return false;
        };
        self.free = free;
        self.claims = self.claims.saturating_add(1);
        true
    }

    #[inline]
    pub(super) fn enqueue(&mut self, permits: usize, waker: Waker) -> WaiterId {
        self.claims = self.claims.saturating_add(1);
        self.extra().waiters.push_back(LaneWaiter { permits, waker })
    }

    /// `None` once the waiter has become a holder.
    #[inline]
    pub(super) fn waker_mut(&mut self, id: WaiterId) -> Option<&mut Waker> {
        Some(&mut self.extra.as_mut()?.waiters.get_mut(id)?.waker)
    }

    /// An id for a holder that has not waited.
    pub(super) fn new_id(&mut self) -> WaiterId {
        self.extra().waiters.skip_id()
    }

    /// Records that a queue's run made the claim `id`, so that a holder can inherit its waiters' priority.
    pub(super) fn register_run(&mut self, id: WaiterId, run: RunLink, wakeups: &mut Wakeups) {
        let is_waiting = self.waker_mut(id).is_some();
        self.extra().runs.get_or_insert_default().note(id, run, is_waiting, wakeups);
    }

    /// Ends a claim that is not the last, whether it still waits or not. A waiter's waker is the
    /// caller's to drop.
    #[inline]
    pub(super) fn leave(
        &mut self,
        permits: usize,
        id: Option<WaiterId>,
        wakeups: &mut Wakeups,
    ) -> Option<Waker> {
        self.end_claim();
        let waiter = id.and_then(|id| self.forget_claim(id));
        // A cancel can race the grant. A claim that is no longer queued has its permits, even if its future
        // never saw that, and has to give them back.
        if waiter.is_none() {
            self.free += permits;
        }
        // A waiter that gives up may have been holding back smaller requests.
        self.grant_to_waiters(wakeups);
        waiter.map(|waiter| waiter.waker)
    }

    /// Forgets all that the lane keeps under `id`. Returns the waiter, unless it has been granted its permits.
    fn forget_claim(&mut self, id: WaiterId) -> Option<LaneWaiter> {
        let extra = self.extra.as_mut()?;
        extra.labels.remove(id);
        if let Some(runs) = &mut extra.runs {
            runs.end(id);
        }
        extra.waiters.remove(id)
    }

    /// Takes back some permits from a holder that stays.
    pub(super) fn release_some(&mut self, permits: usize, wakeups: &mut Wakeups) {
        self.free += permits;
        self.grant_to_waiters(wakeups);
    }

    #[inline]
    fn grant_to_waiters(&mut self, wakeups: &mut Wakeups) {
        let Some(extra) = &mut self.extra else { return };
        while let Some((id, _)) = extra.waiters.front().filter(|it| it.1.permits <= self.free) {
            let next = extra.waiters.pop_front().expect("the queue has a front");
            self.free -= next.permits;
            wakeups.push(next.waker);
            extra.runs.iter_mut().for_each(|runs| runs.grant(id));
        }
        extra.runs.iter_mut().for_each(|runs| runs.pass_on(wakeups));
    }

    /// Whether anybody who came before `id` still waits.
    pub(super) fn has_waiter_before(&self, id: WaiterId) -> bool {
        self.extra.as_ref().and_then(|it| it.waiters.front()).is_some_and(|(first, _)| first < id)
    }

    /// Ends the claim of a holder that is not the last, and gives its permits to the newest waiter.
    /// Every claim must be for all of the lane's permits.
    pub(super) fn leave_to_newest(&mut self, id: WaiterId, wakeups: &mut Wakeups) {
        let (newest, waiter) = self.extra().waiters.pop_back().expect("another claim waits");
        wakeups.push(waiter.waker);
        self.replace_holder(Some(id), newest, wakeups);
    }

    /// As `leave_to_newest`, for the waiter at `successor`. It is not woken: its waker is the caller's to drop.
    pub(super) fn leave_to(
        &mut self,
        id: Option<WaiterId>,
        successor: WaiterId,
        wakeups: &mut Wakeups,
    ) -> Waker {
        let waiter = self.extra().waiters.remove(successor).expect("the successor waits");
        self.replace_holder(id, successor, wakeups);
        waiter.waker
    }

    fn replace_holder(&mut self, old: Option<WaiterId>, new: WaiterId, wakeups: &mut Wakeups) {
        self.end_claim();
        old.and_then(|id| self.forget_claim(id));
        if let Some(runs) = &mut self.extra().runs {
            runs.grant(new);
            runs.pass_on(wakeups);
        }
    }

    #[inline]
    fn end_claim(&mut self) {
        self.claims = NonZeroUsize::new(self.claims.get() - 1).expect("another claim stays");
    }

    /// Wakes the waiters, who stay in the queue.
    pub(super) fn wake_waiters(&mut self, wakeups: &mut Wakeups) {
        self.extra().waiters.iter().for_each(|waiter| wakeups.push(waiter.waker.clone()));
    }

    /// Ends the lane, and wakes all who wait in it.
    pub(super) fn wake_all(self, wakeups: &mut Wakeups) {
        if let Some(extra) = self.extra {
            wakeups.extend(
                extra.waiters.len(),
                extra.waiters.into_waiters().map(|waiter| waiter.waker),
            );
        }
    }

    #[inline]
    pub(super) fn handoff(&mut self) -> &mut Option<V> {
        &mut self.extra().handoff
    }

    #[inline]
    pub(super) fn take_handoff(&mut self) -> Option<V> {
        self.extra.as_mut()?.handoff.take()
    }

    pub(super) fn labels_mut(&mut self) -> &mut Labels {
        &mut self.extra().labels
    }

    pub(super) fn labels(&self) -> Vec<HolderLabel> {
        self.extra.as_ref().map_or_else(Vec::new, |extra| extra.labels.report())
    }

    pub(super) fn info<K>(&self, key: K) -> LaneInfo<K> {
        let waiters = self.waiter_count();
        LaneInfo { key, holders: self.claims.get() - waiters, waiters, labels: self.labels() }
    }

    pub(super) fn check_invariants(&self, permits_per_key: usize) {
        assert!(self.claims.get() > self.waiter_count(), "a lane outlived its last holder");
        assert!(self.free <= permits_per_key, "a lane has more permits than it began with");
        assert!(self.labels().len() <= self.info(()).holders, "a label outlived its holder");
        let Some(Extra { waiters, .. }) = self.extra.as_deref() else { return };
        assert_eq!(waiters.iter().count(), waiters.len(), "a lane has lost count of its waiters");
        if let Some(next) = waiters.iter().next() {
            assert!(next.permits > self.free, "the first waiter could go on, but still waits");
        }
    }
}

/// Makes `stored` wake the same task as `current`, and returns the waker that this displaced.
pub(super) fn refresh(stored: &mut Waker, current: &Waker) -> Option<Waker> {
    (!stored.will_wake(current)).then(|| mem::replace(stored, current.clone()))
}
