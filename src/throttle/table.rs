//! The budgets of all keys, spread over mutexes, and how idle ones leave.
//!
//! No task cleans up. A call that finds its own shard due for a sweep also sweeps the others that
//! are due, so the calls for one key are enough to free all the rest.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use super::budget::Budget;
use super::series::Series;
use crate::collections::hashed_map::{HashedMap, Position};
use crate::collections::key_arg::KeyArg;
use crate::collections::sharded::Sharded;
use crate::collections::wait_list::WaiterId;
use crate::sync::{BriefMutexGuard, Mutex};
use crate::time::{Clock, Tick};
use crate::wait_queue::Deferred;
use crate::{DefaultHashBuilder, Rate};

// Loom explores every order of taking them, and two are enough for an order to matter.
const LEAST_SHARDS: usize = if cfg!(test) { 2 } else { 32 };

/// The shortest time between two sweeps of a shard.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// The next sweep comes one interval later for every this many keys that survive a sweep. That
/// keeps sweeping to a fixed share of the time, however many keys are live.
const KEYS_PER_INTERVAL: usize = 4096;
/// A call starts on no further shard once it has swept this many keys. The next call goes on.
const KEYS_PER_CALL: usize = 4096;

/// Several shards are locked in the order of their indices, and `next_waiter_id` or a wait queue
/// after them.
pub(super) struct BudgetTable<K> {
    shards: Sharded<BudgetShard<K>, LEAST_SHARDS>,
    next_waiter_id: Mutex<WaiterId>,
    pub(super) hasher: DefaultHashBuilder,
    /// Read under a shard's mutex, so that no budget sees time go back.
    pub(super) clock: Clock,
    pub(super) name: Option<Arc<str>>,
    pub(super) series: Series,
}

pub(super) struct BudgetShard<K> {
    pub(super) budgets: HashedMap<K, Budget>,
    pub(super) default: Rate,
    pub(super) sweep_at: Tick,
}

impl<K> BudgetShard<K> {
    /// Adds a full budget. No caller can tell it from an absent one, so a later panic does no harm.
    #[cold]
    pub(super) fn insert(&mut self, hash: u64, key: K) -> Position {
        self.budgets.insert(hash, key, Budget::new(&self.default))
    }

    fn sweep(&mut self, now: Tick, removed: &mut Vec<K>) {
        self.budgets.remove_if(removed, |budget| budget.tidy(&self.default, now));
        let intervals = u32::try_from(1 + self.budgets.len() / KEYS_PER_INTERVAL);
        self.sweep_at = now.after(SWEEP_INTERVAL * intervals.unwrap_or(u32::MAX));
    }
}

#[inline]
pub(super) fn shard_of(hash: u64) -> usize {
    Sharded::<(), LEAST_SHARDS>::index_of(hash)
}

impl<K> BudgetTable<K> {
    pub(super) fn new(name: Option<&str>, default: Rate) -> Self {
        let sweep_at = Tick::START.after(SWEEP_INTERVAL);
        let shard = || BudgetShard { budgets: HashedMap::default(), default, sweep_at };
        Self {
            shards: Sharded::new(shard),
            next_waiter_id: Mutex::new(WaiterId::MIN),
            hasher: DefaultHashBuilder::default(),
            clock: Clock::new(),
            name: name.map(Arc::from),
            series: Series::new(name),
        }
    }

    #[inline]
    pub(super) fn lock(&self, shard: usize) -> BriefMutexGuard<'_, BudgetShard<K>> {
        self.shards.lock(shard)
    }

    /// The order of arrival, counted across all keys.
    pub(super) fn next_waiter_id(&self) -> WaiterId {
        let mut next = self.next_waiter_id.lock();
        let waiter_id = *next;
        *next = waiter_id.next();
        waiter_id
    }

    /// Runs `visit` on one key's budget, with the default rate and the time.
    #[inline]
    pub(super) fn with_budget<R>(
        &self,
        key: impl KeyArg<K>,
        visit: impl FnOnce(&mut Budget, &Rate, Tick) -> R,
    ) -> R {
        let hash = self.hasher.hash_one(&key);
        let mut guard = self.shards.lock_for(hash);
        let shard = &mut *guard;
        let now = self.clock.now();
        let budget = match shard.budgets.value_by(hash, |entry| key.matches(&entry.key)) {
            Some(budget) => budget,
            None => {
                let position = shard.insert(hash, key.into_key());
                &mut shard.budgets[position]
            }
        };
        let result = visit(budget, &shard.default, now);
        let sweep_is_due = now >= shard.sweep_at;
        drop(guard);
        if sweep_is_due {
            self.sweep_due(shard_of(hash), now);
        }
        result
    }

    /// Sweeps the shards that are due, the caller's own last. If the work is cut short, the
    /// caller's shard is still due, and so its next call continues.
    #[cold]
    pub(super) fn sweep_due(&self, own: usize, now: Tick) {
        let mut due = Vec::from_iter(self.shards.lock_each().map(|shard| shard.sweep_at).zip(0..));
        due.sort_unstable_by_key(|&(sweep_at, shard)| (shard == own, sweep_at));
        let mut swept = 0;
        for (_, shard) in due.into_iter().filter(|&(sweep_at, _)| sweep_at <= now) {
            let mut removed = Vec::new();
            let mut shard = self.lock(shard);
            // Another caller may have got here first.
            if shard.sweep_at <= now {
                swept += shard.budgets.len();
                shard.sweep(self.clock.now(), &mut removed);
            }
            if swept >= KEYS_PER_CALL {
                break;
            }
        }
    }

    /// Sweeps every shard, and counts the keys that are not idle.
    pub(super) fn sweep_all(&self) -> usize {
        let sweep = |shard| {
            let mut removed = Vec::new();
            let mut shard = self.lock(shard);
            let now = self.clock.now();
            shard.sweep(now, &mut removed);
            shard.budgets.iter().filter(|(_, budget)| !budget.is_idle(&shard.default, now)).count()
        };
        (0..self.shards.len()).map(sweep).sum()
    }

    pub(super) fn set_default(&self, rate: Rate) {
        let mut deferred = Deferred::default();
        // All at once, or two calls could leave the shards with different defaults.
        let mut shards = Vec::from_iter(self.shards.lock_each());
        let now = self.clock.now();
        for shard in &mut shards {
            let old = std::mem::replace(&mut shard.default, rate);
            for budget in shard.budgets.values_mut() {
                budget.follow_default(&old, &rate, now, &mut deferred);
            }
        }
    }

    pub(super) fn check_invariants(&self) {
        let shards = Vec::from_iter(self.shards.lock_each());
        for shard in &shards {
            assert_eq!(shard.default, shards[0].default, "the shards have different defaults");
            let wait_queues = shard.budgets.iter().filter_map(|(_, budget)| budget.wait_queue());
            wait_queues.for_each(|wait_queue| wait_queue.lock().check_invariants());
        }
    }
}
