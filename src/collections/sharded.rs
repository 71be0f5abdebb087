//! State that is split over several mutexes by hash, so that threads seldom contend.

use crossbeam_utils::CachePadded;

use crate::sync::{BriefMutex, BriefMutexGuard};

/// `N` values, each behind a mutex on cache lines of its own.
pub(crate) struct Sharded<T, const N: usize>(Box<[CachePadded<BriefMutex<T>>; N]>);

impl<T, const N: usize> Sharded<T, N> {
    pub(crate) fn new(shard: impl Fn() -> T) -> Self {
        // One at a time, because `N` shards of a map with large values could overflow the stack.
        let shards: Box<[_]> = (0..N).map(|_| CachePadded::new(BriefMutex::new(shard()))).collect();
        Self(shards.try_into().unwrap_or_else(|_| unreachable!("there are `N`")))
    }

    /// Uses the middle of the hash, since a table within the shard uses both ends.
    #[inline(always)]
    pub(crate) fn index_of(hash: u64) -> usize {
        (hash >> 32) as usize % N
    }

    #[inline(always)]
    pub(crate) fn lock(&self, index: usize) -> BriefMutexGuard<'_, T> {
        self.0[index].lock()
    }

    /// Locks each shard as the iterator reaches it, in the order of their indices.
    pub(crate) fn lock_each(&self) -> impl Iterator<Item = BriefMutexGuard<'_, T>> {
        self.0.iter().map(|shard| shard.lock())
    }
}
