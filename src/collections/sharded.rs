//! State that is split over several mutexes by hash, so that threads seldom contend.

use std::num::NonZeroUsize;
use std::sync::LazyLock;

use crossbeam_utils::CachePadded;

use crate::sync::{BriefMutex, BriefMutexGuard};

/// With every core in a shard, one lock in this many then finds its shard taken.
const SHARDS_PER_CORE: usize = 8;
/// Every table pays for its shards, used or not.
const MOST_SHARDS: usize = 1024;

/// Asking reads several files, so it is done once. A loom model must not depend on the machine.
static SHARDS_FOR_THE_CORES: LazyLock<usize> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    if cfg!(test) { 1 } else { shards_for(cores) }
});

fn shards_for(cores: usize) -> usize {
    cores.saturating_mul(SHARDS_PER_CORE).min(MOST_SHARDS).next_power_of_two()
}

/// Values that are each behind a mutex on cache lines of its own. There are `LEAST` of them, which
/// is a power of two, or more on a machine with many cores.
pub(crate) struct Sharded<T, const LEAST: usize>(Box<[CachePadded<BriefMutex<T>>]>);

impl<T, const LEAST: usize> Sharded<T, LEAST> {
    pub(crate) fn new(shard: impl Fn() -> T) -> Self {
        Self((0..Self::count()).map(|_| CachePadded::new(BriefMutex::new(shard()))).collect())
    }

    #[inline]
    fn count() -> usize {
        const { assert!(LEAST.is_power_of_two()) };
        LEAST.max(*SHARDS_FOR_THE_CORES)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    #[cfg_attr(not(feature = "limit"), allow(dead_code, reason = "only the throttle asks"))]
    pub(crate) fn index_of(hash: u64) -> usize {
        index_among(Self::count(), hash)
    }

    #[inline(always)]
    pub(crate) fn lock(&self, index: usize) -> BriefMutexGuard<'_, T> {
        self.0[index].lock()
    }

    #[inline(always)]
    pub(crate) fn lock_for(&self, hash: u64) -> BriefMutexGuard<'_, T> {
        self.lock(index_among(self.len(), hash))
    }

    /// Locks each shard as the iterator reaches it, in the order of their indices.
    pub(crate) fn lock_each(&self) -> impl Iterator<Item = BriefMutexGuard<'_, T>> {
        self.0.iter().map(|shard| shard.lock())
    }
}

/// Uses the middle of the hash, since a table within the shard uses both ends.
#[inline(always)]
fn index_among(shards: usize, hash: u64) -> usize {
    (hash >> 32) as usize & shards.wrapping_sub(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shards_follow_the_cores_up_to_a_bound() {
        let cores = [1, 8, 12, 64, 192, usize::MAX];
        assert_eq!(cores.map(shards_for), [8, 64, 128, 512, 1024, 1024]);
    }
}
