//! Async locks by key, such as one for each VM or account.
//!
//! | Each key has | Type |
//! |---|---|
//! | One holder | [`KeyedMutex`] |
//! | Many readers or one writer | [`KeyedRwLock`] |
//! | Up to `n` holders | [`KeyedSemaphore`] |
//! | One holder, and a value | [`KeyedMap`] |
//! | One call, whose result all its callers share | [`SingleFlight`] |
//!
//! Two different keys never wait for each other, and there are no keys to register or clean up. These types
//! work on any executor.
//!
//! ```
//! use keylane::KeyedMutex;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! let vms = KeyedMutex::<String>::new();
//!
//! let attaching = vms.lock_ref("vm-1").await;
//! assert!(vms.try_lock_ref("vm-1").is_none());
//! assert!(vms.try_lock_ref("vm-2").is_some());
//!
//! drop(attaching);
//! assert!(vms.is_empty());
//! # }
//! ```

// All five are one algorithm: a fair semaphore for each key that is in use. The three locks only choose
// how many permits a key has and a caller takes. A map passes a value from holder to holder along with
// the permit. In a `SingleFlight`, the holder ends the wait of all the others at once.
//
// Each row imports only from the rows below it, and reading from the bottom up works well.
//
// | Module                                          | Job                                               |
// |-------------------------------------------------|---------------------------------------------------|
// | `mutex`, `rwlock`, `semaphore`, `map`, `flight` | The public types and their guards                 |
// | `acquire`                                       | Waits until a claim holds its permits             |
// | `claim`                                         | One caller's wait or permits, given up on drop    |
// | `table`                                         | Finds a key's lane, under the mutex of its shard  |
// | `lane`                                          | One key's free permits and its wait queue         |
// | `label`                                         | What a holder says about itself                   |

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
