//! The keyed locks. All three are one algorithm: a semaphore for each key that is in use.
//!
//! From the bottom up: a `lane` is one key's permits and waiters, a `shard` finds lanes by key, the
//! `table` puts shards behind mutexes, and a `claim` is one caller's stake in a lane, which
//! `acquire` waits on. The public types only choose how many permits a key has and a caller takes.

mod acquire;
#[cfg(feature = "batch")]
mod batch;
mod claim;
mod lane;
#[cfg(test)]
mod models;
mod mutex;
mod probe;
mod rwlock;
mod semaphore;
mod shard;
mod table;

#[cfg(feature = "batch")]
pub use batch::{BatchError, Batcher};
pub use lane::LaneInfo;
pub use mutex::{KeyedMutex, KeyedMutexGuard, KeyedMutexMultiGuard, LockAll, OwnedKeyedMutexGuard};
pub use rwlock::{
    KeyedRwLock, KeyedRwLockReadGuard, KeyedRwLockWriteGuard, OwnedKeyedRwLockReadGuard,
    OwnedKeyedRwLockWriteGuard,
};
pub use semaphore::{
    AcquireAll, KeyedSemaphore, KeyedSemaphoreMultiPermit, KeyedSemaphorePermit,
    OwnedKeyedSemaphorePermit, TooManyPermits,
};
