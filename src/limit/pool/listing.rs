//! Making the members match the backend.

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use super::report::Phase;
use super::state::{PoolState, SharedPool};
use crate::limit::registry::{Listed, Stamp};

/// A sync in progress, from [`Pool::begin_sync`](crate::Pool::begin_sync). Finish it with the
/// backend's list.
///
/// Drop it if the backend fails to answer: nothing changes. While it lives, the pool remembers
/// each key that is released.
#[must_use = "a listing changes nothing until it is finished"]
pub struct PoolListing<K> {
    pool: Arc<SharedPool<K>>,
    began: Stamp,
}

impl<K> PoolListing<K> {
    pub(super) fn begin(pool: &Arc<SharedPool<K>>) -> Self {
        let began = pool.state.lock().registry.open_listing(pool.clock.now());
        Self { pool: Arc::clone(pool), began }
    }
}

impl<K: Hash + Eq> PoolListing<K> {
    /// Makes the pool match `members`, each a key with its weight and phase, in one step.
    ///
    /// `grace` is the longest that a change may take to show up in the backend's answer. A member
    /// is *reported* by each `request`, `set_phase` and `adopt`.
    ///
    /// - A listed key that is no member is adopted, even past the bounds, unless it was released
    ///   less than `grace` before `begin_sync`, or since. Releases are remembered for the `grace` of
    ///   the last listing, and an hour at most. Until the first listing, the pool remembers the last
    ///   256 members that it released.
    /// - A listed member takes the listed weight and phase, unless it was reported after
    ///   `begin_sync`.
    /// - A member goes back to an earlier phase, or is removed for not being listed, only if it was
    ///   last reported at least `grace` before `begin_sync`.
    ///
    /// It does nothing if a listing that began later has already finished.
    pub fn finish(self, members: impl IntoIterator<Item = (K, u32, Phase)>, grace: Duration) {
        let SharedPool { state, hasher, clock } = &*self.pool;
        let mut listed: Vec<_> = members
            .into_iter()
            .map(|(key, weight, phase)| Listed::new(hasher, key, (weight, phase)))
            .collect();
        let mut removed = Vec::new();
        let mut state = state.lock();
        let PoolState { registry, tally, .. } = &mut *state;
        if !registry.is_open(self.began) {
            return;
        }
        let now = clock.now();
        registry.adopt_listed(
            self.began,
            grace,
            now,
            &mut listed,
            &mut removed,
            |known, &(weight, phase)| {
                let Some(known) = known else { return tally.record(None, weight, phase, now) };
                // A backend that lags can show only an earlier phase, never a later one.
                let lag = if phase < known.value.phase { grace } else { Duration::ZERO };
                if known.asked.precedes(self.began, lag) {
                    tally.record(Some(known.value), weight, phase, now)
                } else {
                    known.value
                }
            },
        );
        registry.evict_unlisted(self.began, grace, now, &mut removed, |status| {
            tally.remove(status);
            true
        });
    }
}

impl<K> Drop for PoolListing<K> {
    fn drop(&mut self) {
        let mut removed = Vec::new();
        self.pool.state.lock().registry.abandon(self.began, self.pool.clock.now(), &mut removed);
    }
}

impl<K> fmt::Debug for PoolListing<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let age = self.pool.clock.now().since(self.began.at);
        f.debug_struct("PoolListing").field("age", &age).finish_non_exhaustive()
    }
}
