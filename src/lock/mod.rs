//! Locks by key: [`KeyedMutex`], [`KeyedRwLock`], [`KeyedSemaphore`], a [`KeyedMap`] whose keys hold
//! values, and a [`SingleFlight`] whose callers share one call.

// All are one algorithm: a semaphore for each key that is in use. A `lane` is one key's permits and
// waiters, the `table` finds lanes by key, and a `claim` is one caller's place in line or permits,
// which `acquire` waits on. The three locks only choose how many permits a key has and a caller
// takes. In a map a value goes from holder to holder with the permit, and in a flight the holder
// ends the whole line at once.

mod acquire;
mod claim;
mod flight;
mod label;
mod lane;
mod map;
#[cfg(test)]
mod models;
mod mutex;
mod rwlock;
mod semaphore;
mod table;

pub use flight::SingleFlight;
pub use label::{HolderLabel, KeyedGuard};
pub use lane::LaneInfo;
pub use map::{KeyedMap, KeyedMapGuard, OwnedKeyedMapGuard};
pub use mutex::{
    KeyedMutex, KeyedMutexGuard, KeyedMutexMultiGuard, LockAll, OwnedKeyedMutexGuard,
    OwnedKeyedMutexMultiGuard, OwnedLockAll,
};
pub use rwlock::{
    KeyedRwLock, KeyedRwLockMultiGuard, KeyedRwLockReadGuard, KeyedRwLockWriteGuard,
    OwnedKeyedRwLockMultiGuard, OwnedKeyedRwLockReadGuard, OwnedKeyedRwLockWriteGuard,
    OwnedReadWriteAll, ReadWriteAll,
};
pub use semaphore::{
    AcquireAll, KeyedSemaphore, KeyedSemaphoreMultiPermit, KeyedSemaphorePermit, OwnedAcquireAll,
    OwnedKeyedSemaphoreMultiPermit, OwnedKeyedSemaphorePermit, TooManyPermits,
};
