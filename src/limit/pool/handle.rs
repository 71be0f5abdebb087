//! [`Pool`] and its methods.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use super::bounds::Bounds;
use super::listing::PoolListing;
use super::report::{Member, Phase, PoolError, PoolStats};
use super::state::{PoolState, SharedPool, Status, Tally};
use crate::limit::registry::Registry;
use crate::sync::Mutex;
use crate::time::{Clock, Tick};
use crate::{ConfigError, DefaultHashBuilder};

/// Tracks worker capacity by phase: what serves, what is starting, and how much more to start.
///
/// Each member has a weight, such as the tasks that it runs at once, and a [`Phase`]. A provisioner
/// that lumps the phases together takes stopping workers for capacity, and starts none while work
/// piles up. A pool keeps them apart:
///
/// | Phase | Serves the demand | Counts against `max` | Counts against `quota` |
/// |---|---|---|---|
/// | `Requested` | no | yes | yes |
/// | `Running` | yes | yes | yes |
/// | `Stopping` | no | no | yes |
///
/// It starts and stops nothing itself, never waits, and needs no runtime. Clones share it. After a
/// restart, [sync](Self::begin_sync) it before the first request.
///
/// ```
/// use keylane::{Phase, Pool};
///
/// let pool = Pool::builder(100).quota(150).spare(1).build()?;
/// let demand = 2;
/// for vm in 0..pool.shortfall(demand) {
///     pool.request(vm, 1)?; // Then ask the cloud for it.
/// }
/// pool.set_phase(&0, Phase::Running);
/// pool.set_phase(&2, Phase::Running);
///
/// // The spare came up before VM 1, which is no longer needed.
/// let straggler = pool.surplus(demand)[0].key;
/// assert_eq!(straggler, 1);
/// pool.set_phase(&straggler, Phase::Stopping);
/// pool.release(&straggler); // Once the cloud has deleted it.
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Pool<K> {
    shared: Arc<SharedPool<K>>,
}

impl<K> Pool<K> {
    /// An empty pool with this `max`, the same `quota`, and no `min` or `spare`.
    pub fn new(max: u64) -> Self {
        Self::with_bounds(Bounds::up_to(max))
    }

    pub(super) fn with_bounds(bounds: Bounds) -> Self {
        let state = Mutex::new(PoolState {
            registry: Registry::default(),
            tally: Tally::default(),
            bounds,
        });
        let shared =
            SharedPool { state, hasher: DefaultHashBuilder::default(), clock: Clock::new() };
        Self { shared: Arc::new(shared) }
    }

    /// How much weight to start for this demand, as far as `max` and `quota` allow.
    ///
    /// It is 0 once the running members cover both the demand and `min`. Until then, it is what the
    /// supply lacks of the larger of the two, plus `spare`. It reserves nothing:
    /// [`request`](Self::request) does.
    pub fn shortfall(&self, demand: u64) -> u64 {
        self.shared.state.lock().shortfall(demand)
    }

    /// The weight in each phase and the settings, all at one moment.
    pub fn stats(&self) -> PoolStats {
        self.shared.state.lock().stats()
    }

    /// Call this before asking the backend which members exist, and finish it with the answer.
    pub fn begin_sync(&self) -> PoolListing<K> {
        PoolListing::begin(&self.shared)
    }

    /// Changes [`min`](crate::PoolBuilder::min).
    ///
    /// # Errors
    ///
    /// If it would be above `max`.
    pub fn set_min(&self, min: u64) -> Result<(), ConfigError> {
        let bounds = &mut self.shared.state.lock().bounds;
        bounds.check_min(min).map(|()| bounds.min = min)
    }

    /// Changes `max`, and with it a quota that was never set. It removes no member.
    ///
    /// # Errors
    ///
    /// If it would be below `min`.
    pub fn set_max(&self, max: u64) -> Result<(), ConfigError> {
        let bounds = &mut self.shared.state.lock().bounds;
        bounds.check_max(max).map(|()| bounds.max = max)
    }

    /// Changes [`quota`](crate::PoolBuilder::quota). It removes no member, and 0 admits none.
    pub fn set_quota(&self, quota: u64) {
        self.shared.state.lock().bounds.quota = Some(quota);
    }

    /// Changes [`spare`](crate::PoolBuilder::spare).
    pub fn set_spare(&self, spare: u64) {
        self.shared.state.lock().bounds.spare = spare;
    }

    /// Panics if an internal invariant is broken.
    #[cfg(feature = "test-hooks")]
    #[doc(hidden)]
    pub fn check_invariants(&self) {
        self.shared.state.lock().check_invariants();
    }
}

impl<K: Hash + Eq> Pool<K> {
    /// Adds a member as [`Phase::Requested`] if it fits. The check and the entry are one step.
    ///
    /// A member that is already requested or running succeeds, and stays as it is. If the backend
    /// then refuses to start the member, [release](Self::release) it.
    ///
    /// # Errors
    ///
    /// If it would pass `max` or `quota`, or a member with this key is still stopping.
    pub fn request(&self, key: K, weight: u32) -> Result<(), PoolError> {
        let hash = self.shared.hasher.hash_one(&key);
        let state = &mut *self.shared.state.lock();
        let now = self.shared.clock.now();
        if let Some(member) = state.registry.members.find(hash, &key) {
            // Don't refresh a stopping member: a sync must be able to evict it.
            if state.registry.members[member].value.phase == Phase::Stopping {
                return Err(PoolError::StillStopping);
            }
            state.registry.touch(member, now);
            return Ok(());
        }
        state.check_room(weight)?;
        let status = state.tally.record(None, weight, Phase::Requested, now);
        state.registry.insert(hash, key, status, now);
        Ok(())
    }

    /// Records a member that already exists, even past the bounds, or corrects a known one.
    pub fn adopt(&self, key: K, weight: u32, phase: Phase) {
        let hash = self.shared.hasher.hash_one(&key);
        let PoolState { registry, tally, .. } = &mut *self.shared.state.lock();
        let now = self.shared.clock.now();
        if let Some(member) = registry.members.find(hash, &key) {
            let status = registry.touch(member, now);
            *status = tally.record(Some(*status), weight, phase, now);
        } else {
            registry.insert(hash, key, tally.record(None, weight, phase, now), now);
        }
    }

    /// Records a member's phase, and says whether the key is a member.
    ///
    /// Any change is taken as a fact, so bringing a stopping member back can pass `max`. Setting
    /// the phase that it already has does not reset its age.
    pub fn set_phase<Q>(&self, key: &Q, phase: Phase) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.shared.hasher.hash_one(key);
        let PoolState { registry, tally, .. } = &mut *self.shared.state.lock();
        let Some(member) = registry.members.find(hash, key) else { return false };
        let now = self.shared.clock.now();
        let status = registry.touch(member, now);
        *status = tally.record(Some(*status), status.weight, phase, now);
        true
    }

    /// Removes a member that is gone from the backend, and says whether there was one.
    ///
    /// A [`PoolListing`] that has already begun, or begins within its grace, will not adopt the key,
    /// even if it was no member. The key is copied only to remember that.
    pub fn release<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let hash = self.shared.hasher.hash_one(key);
        let member;
        let mut forgotten = Vec::new();
        let mut state = self.shared.state.lock();
        member = state.registry.release(hash, key, &self.shared.clock, &mut forgotten);
        member.as_ref().inspect(|(_, status)| state.tally.remove(status)).is_some()
    }

    /// The phase of a member, or `None` if the key is none.
    pub fn phase<Q>(&self, key: &Q) -> Option<Phase>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.shared.hasher.hash_one(key);
        let members = &self.shared.state.lock().registry.members;
        members.find(hash, key).map(|member| members[member].value.phase)
    }
}

impl<K: Clone> Pool<K> {
    /// Every member, longest in its phase first.
    pub fn members(&self) -> Vec<Member<K>> {
        oldest_first(self.report(|state, _| state.members().collect()))
    }

    /// The members that have been in `phase` for at least `limit`, longest first.
    pub fn overdue(&self, phase: Phase, limit: Duration) -> Vec<Member<K>> {
        oldest_first(self.report(|state, now| {
            let is_late =
                |status: &Status| status.phase == phase && now.since(status.since) >= limit;
            state.members().filter(|(_, status)| is_late(status)).collect()
        }))
    }

    /// The members that can all be stopped, with the demand and `min` still served.
    ///
    /// It is empty until the running members cover both. Then it is every requested member,
    /// followed by the running ones that can be spared, newest first. The pool cannot know which
    /// members are busy: drain one before you stop it.
    ///
    /// With none to spare it looks at no member, so it is cheap to ask in every reconcile.
    pub fn surplus(&self, demand: u64) -> Vec<Member<K>> {
        let mut members = self.report(|state, _| state.surplus(demand));
        members.sort_unstable_by_key(|member| (member.phase, member.age));
        members
    }

    fn report(
        &self,
        choose: impl FnOnce(&PoolState<K>, Tick) -> Vec<(&K, Status)>,
    ) -> Vec<Member<K>> {
        // Declared before the guard: if a clone panics, the earlier ones are dropped outside it.
        let mut members = Vec::new();
        let state = self.shared.state.lock();
        let now = self.shared.clock.now();
        for (key, Status { weight, phase, since }) in choose(&state, now) {
            members.push(Member { key: key.clone(), weight, phase, age: now.since(since) });
        }
        members
    }
}

fn oldest_first<K>(mut members: Vec<Member<K>>) -> Vec<Member<K>> {
    members.sort_unstable_by_key(|member| Reverse(member.age));
    members
}

impl<K> Clone for Pool<K> {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared) }
    }
}

impl<K> fmt::Debug for Pool<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.stats()).finish()
    }
}
