//! What to write next, given what is stored and the time.
//!
//! Nothing here does I/O, reads a clock or draws a random number. The tasks of the lock, the limit
//! and the shards feed it from the store, and carry out what it answers.

pub mod hash;
pub mod ledger;
pub mod limit;
pub mod lock;
pub mod pacing;
pub mod roster;
pub mod shards;

use tokio::time::Instant;

/// What one replica has written in its side Lease.
pub struct Post<T> {
    pub by: String,
    pub revision: u64,
    /// When this replica first saw it.
    pub seen: Instant,
    pub body: T,
}
