//! Making the named holders match the backend.

use std::fmt;
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::demand::Demand;
use super::names::{KeyState, NamedSlots};
use crate::collections::wait_list::Wakeups;
use crate::limit::registry::{Listed, Stamp};

/// A sync in progress, to be finished with the backend's list. It comes from
/// [`ProvisioningLimit::begin_sync`](crate::ProvisioningLimit::begin_sync).
///
/// Drop it if the backend fails to answer: nothing changes. While it lives, the limit remembers
/// each key that is released.
#[must_use = "a listing changes nothing until it is finished"]
pub struct Listing<K> {
    names: Arc<NamedSlots<K>>,
    began: Stamp,
}

impl<K> Listing<K> {
    pub(super) fn begin(names: &Arc<NamedSlots<K>>) -> Self {
        let mut keys = names.keys.lock();
        let began = keys.registry.open_listing(names.now());
        *names.timeline.latest_listing.lock() = began;
        Self { names: Arc::clone(names), began }
    }
}

impl<K: Hash + Eq> Listing<K> {
    /// Makes the named holders match `in_flight`, in one step.
    ///
    /// - A listed key is adopted, even past the limit, unless it was released less than `grace`
    ///   before `begin_sync`, or since. Releases are remembered for the `grace` of the last
    ///   listing, and an hour at most. Until the first listing, the limit remembers the last 256
    ///   holders and waiters that it released.
    /// - A holder that is not listed is freed, if it last asked at least `grace` before
    ///   `begin_sync`. Each `admit`, `try_admit` and `adopt` counts as asking. One in a queue's handler
    ///   counts until that run ends, however long it waits before it calls the backend. Set `grace` to
    ///   the longest that a started operation may take to show up in the backend's answer, or a
    ///   finished one to leave it.
    /// - A listed key that was waiting counts with the demand that it waited with. Any other counts in
    ///   its scopes once it states them, as in [`admit_with`](crate::ProvisioningLimit::admit_with).
    /// - Permits, and waiting keys that are not listed, stay as they are.
    ///
    /// It does nothing if a listing that began later has already finished.
    pub fn finish(self, in_flight: impl IntoIterator<Item = K>, grace: Duration) {
        self.apply(in_flight.into_iter().map(|key| (key, ())), grace, |()| None);
    }

    /// As [`finish`](Self::finish), for a limit with scopes or weights. Each item of `in_flight` is a key
    /// and the demand that it was admitted with, as in [`adopt_with`](crate::ProvisioningLimit::adopt_with).
    pub fn finish_with(self, in_flight: impl IntoIterator<Item = (K, Demand)>, grace: Duration) {
        self.apply(in_flight, grace, Demand::unless_plain);
    }

    fn apply<T>(
        &self,
        in_flight: impl IntoIterator<Item = (K, T)>,
        grace: Duration,
        demand_of: impl Fn(&T) -> Option<&Demand>,
    ) {
        let NamedSlots { keys, slots, hasher, .. } = &*self.names;
        let mut listed: Vec<_> =
            in_flight.into_iter().map(|(key, report)| Listed::new(hasher, key, report)).collect();
        let mut removed = Vec::new();
        let mut wakeups = Wakeups::default();
        let mut keys = keys.lock();
        if !keys.registry.is_open(self.began) {
            return;
        }
        let now = self.names.now();
        slots
            // Adoptions and evictions are one step, or a newcomer could take a slot in between.
            .change(&mut wakeups, |scheduler, wakeups| {
                // A key's `Eq` may panic part of the way through, and must leave no waiter stranded.
                let adopted = catch_unwind(AssertUnwindSafe(|| {
                    keys.registry.adopt_listed(
                        self.began,
                        grace,
                        now,
                        &mut listed,
                        &mut removed,
                        |known, report| {
                            let before = known.map(|record| &mut record.value);
                            KeyState::adopted(before, demand_of(report), scheduler, wakeups, now)
                        },
                    );
                }));
                adopted?;
                keys.registry.evict_unlisted(self.began, grace, now, &mut removed, |state| {
                    let KeyState::Holding { grant, runs, .. } = state else { return false };
                    let is_over = runs.as_ref().is_none_or(|it| it.ended_before(self.began, grace));
                    if is_over {
                        scheduler.give_back(grant);
                    }
                    is_over
                });
                keys.forget_abandoned(scheduler, &mut removed);
                Ok(())
            })
            .unwrap_or_else(|panic| resume_unwind(panic));
    }
}

impl<K> Drop for Listing<K> {
    fn drop(&mut self) {
        let mut removed = Vec::new();
        self.names.keys.lock().registry.abandon(self.began, self.names.now(), &mut removed);
    }
}

impl<K> fmt::Debug for Listing<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let age = self.names.now().since(self.began.at);
        f.debug_struct("Listing").field("age", &age).finish_non_exhaustive()
    }
}
