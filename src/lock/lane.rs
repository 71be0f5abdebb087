//! One key's permits, and the line of those who wait for them.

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
    /// How many wait in line for it.
    pub waiters: usize,
    /// The holders that are [`labelled`](crate::KeyedGuard::labelled), the earliest first.
    pub labels: Vec<HolderLabel>,
}

/// A fair semaphore, which exists only while somebody holds it.
///
/// Permits are handed over directly: whoever frees them makes the next waiter a holder and takes it
/// out of the line. So a waiter that is no longer in line knows that it holds its permits.
pub(super) struct Lane<V> {
    free: usize,
    /// Holders and waiters together.
    claims: NonZeroUsize,
    /// Most lanes never need this. Once made it stays, so that no place is reused.
    extra: Option<Box<Extra<V>>>,
}

struct Extra<V> {
    line: WaitList<LaneWaiter>,
    /// What a holder leaves for those who wait: a map's value, or the cell for a call's result.
    parcel: Option<V>,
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
            let (line, labels) = Default::default();
            Box::new(Extra { line, parcel: None, labels, runs: None })
        })
    }

    #[inline]
    fn waiters(&self) -> usize {
        self.extra.as_ref().map_or(0, |extra| extra.line.len())
    }

    /// Whether the lane has one holder and no waiter, and so ends when that holder leaves.
    #[inline]
    pub(super) fn has_one_claim(&self) -> bool {
        self.claims == NonZeroUsize::MIN
    }

    /// The permits that a newcomer could take, or `None` if it has to queue behind waiters.
    #[inline]
    pub(super) fn available(&self) -> Option<usize> {
        (self.waiters() == 0).then_some(self.free)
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
        self.extra().line.push_back(LaneWaiter { permits, waker })
    }

    /// `None` once the waiter has become a holder.
    #[inline]
    pub(super) fn waker_mut(&mut self, place: WaiterId) -> Option<&mut Waker> {
        Some(&mut self.extra.as_mut()?.line.get_mut(place)?.waker)
    }

    /// A place for a holder that has not waited.
    pub(super) fn new_place(&mut self) -> WaiterId {
        self.extra().line.skip_id()
    }

    /// Notes that the claim at `place` is a run's, and whether it still waits.
    pub(super) fn note_run(&mut self, place: WaiterId, run: RunLink, wakeups: &mut Wakeups) {
        let is_waiting = self.waker_mut(place).is_some();
        self.extra().runs.get_or_insert_default().note(place, run, is_waiting, wakeups);
    }

    /// Ends a claim that is not the last, whether it still waits or not. A waiter's waker is the
    /// caller's to drop.
    #[inline]
    pub(super) fn leave(
        &mut self,
        permits: usize,
        place: Option<WaiterId>,
        wakeups: &mut Wakeups,
    ) -> Option<Waker> {
        self.end_claim();
        let waiter = place.and_then(|place| self.vacate(place));
        if waiter.is_none() {
            self.free += permits;
        }
        // A waiter that gives up may have been holding back smaller requests.
        self.hand_over(wakeups);
        waiter.map(|waiter| waiter.waker)
    }

    /// Forgets all that the lane keeps under `place`. It is in the line unless it has been handed its permits.
    fn vacate(&mut self, place: WaiterId) -> Option<LaneWaiter> {
        let extra = self.extra.as_mut()?;
        extra.labels.remove(place);
        if let Some(runs) = &mut extra.runs {
            runs.end(place);
        }
        extra.line.remove(place)
    }

    /// Takes back some permits from a holder that stays.
    pub(super) fn give_back(&mut self, permits: usize, wakeups: &mut Wakeups) {
        self.free += permits;
        self.hand_over(wakeups);
    }

    #[inline]
    fn hand_over(&mut self, wakeups: &mut Wakeups) {
        let Some(extra) = &mut self.extra else { return };
        while let Some((place, _)) = extra.line.front().filter(|it| it.1.permits <= self.free) {
            let next = extra.line.pop_front().expect("the line has a front");
            self.free -= next.permits;
            wakeups.push(next.waker);
            extra.runs.iter_mut().for_each(|runs| runs.grant(place));
        }
        extra.runs.iter_mut().for_each(|runs| runs.pass_on(wakeups));
    }

    /// Whether anybody who came before `place` still waits.
    pub(super) fn has_waiter_before(&self, place: WaiterId) -> bool {
        self.extra.as_ref().and_then(|it| it.line.front()).is_some_and(|(first, _)| first < place)
    }

    /// Ends the claim of a holder that is not the last, and gives its permits to the newest waiter.
    /// Every claim must be for all of the lane's permits.
    pub(super) fn leave_to_newest(&mut self, place: WaiterId, wakeups: &mut Wakeups) {
        let (newest, waiter) = self.extra().line.pop_back().expect("another claim waits");
        wakeups.push(waiter.waker);
        self.replace_holder(Some(place), newest, wakeups);
    }

    /// As `leave_to_newest`, for the waiter at `successor`. It is not woken: its waker is the caller's to drop.
    pub(super) fn leave_to(
        &mut self,
        place: Option<WaiterId>,
        successor: WaiterId,
        wakeups: &mut Wakeups,
    ) -> Waker {
        let waiter = self.extra().line.remove(successor).expect("the successor waits");
        self.replace_holder(place, successor, wakeups);
        waiter.waker
    }

    fn replace_holder(&mut self, old: Option<WaiterId>, new: WaiterId, wakeups: &mut Wakeups) {
        self.end_claim();
        old.and_then(|place| self.vacate(place));
        if let Some(runs) = &mut self.extra().runs {
            runs.grant(new);
            runs.pass_on(wakeups);
        }
    }

    #[inline]
    fn end_claim(&mut self) {
        self.claims = NonZeroUsize::new(self.claims.get() - 1).expect("another claim stays");
    }

    /// Has the waiters polled again. They stay in line.
    pub(super) fn wake_waiters(&mut self, wakeups: &mut Wakeups) {
        self.extra().line.iter().for_each(|waiter| wakeups.push(waiter.waker.clone()));
    }

    /// Ends the lane, with all who wait in it.
    pub(super) fn dismiss(self, wakeups: &mut Wakeups) {
        if let Some(extra) = self.extra {
            wakeups.extend(extra.line.len(), extra.line.into_waiters().map(|waiter| waiter.waker));
        }
    }

    #[inline]
    pub(super) fn parcel(&mut self) -> &mut Option<V> {
        &mut self.extra().parcel
    }

    #[inline]
    pub(super) fn take_parcel(&mut self) -> Option<V> {
        self.extra.as_mut()?.parcel.take()
    }

    pub(super) fn labels_mut(&mut self) -> &mut Labels {
        &mut self.extra().labels
    }

    pub(super) fn labels(&self) -> Vec<HolderLabel> {
        self.extra.as_ref().map_or_else(Vec::new, |extra| extra.labels.report())
    }

    pub(super) fn info<K>(&self, key: K) -> LaneInfo<K> {
        let waiters = self.waiters();
        LaneInfo { key, holders: self.claims.get() - waiters, waiters, labels: self.labels() }
    }

    pub(super) fn check_invariants(&self, permits_per_key: usize) {
        assert!(self.claims.get() > self.waiters(), "a lane outlived its last holder");
        assert!(self.free <= permits_per_key, "a lane has more permits than it began with");
        assert!(self.labels().len() <= self.info(()).holders, "a label outlived its holder");
        let Some(Extra { line, .. }) = self.extra.as_deref() else { return };
        assert_eq!(line.iter().count(), line.len(), "a line has lost count of its waiters");
        if let Some(next) = line.iter().next() {
            assert!(next.permits > self.free, "the first waiter could go on, but still waits");
        }
    }
}

/// Makes `stored` wake the same task as `current`, and returns the waker that this displaced.
pub(super) fn refresh(stored: &mut Waker, current: &Waker) -> Option<Waker> {
    (!stored.will_wake(current)).then(|| mem::replace(stored, current.clone()))
}
