//! The mutexes and tasks of this crate: real ones in a build, and loom's in the unit tests.
//!
//! Every mutex comes from here, so the loom models check the code that ships. `Arc` is always std's.
//! Tests of behaviour live in `tests/`, where the crate is built without `cfg(test)`.

#[cfg(not(test))]
mod brief;
#[cfg(test)]
mod model;
pub(crate) mod reentry;
pub(crate) mod signal;
#[cfg_attr(test, allow(dead_code, reason = "the models have a stand-in"))]
mod spin_wait;

#[cfg(not(test))]
pub(crate) use brief::{BriefMutex, BriefMutexGuard};
#[cfg(test)]
pub(crate) use model::*;
#[cfg(not(test))]
pub(crate) use parking_lot::Mutex;
#[cfg(all(not(test), any(feature = "queue", feature = "limit")))]
pub(crate) use parking_lot::MutexGuard;
#[cfg(not(test))]
pub(crate) use spin_wait::SpinWait;
#[cfg(not(test))]
pub(crate) use std::sync::atomic::AtomicUsize;
#[cfg(all(not(test), feature = "queue"))]
pub(crate) use tokio::{spawn, task::JoinHandle};

/// How many tasks the present runtime can poll at once.
#[cfg(all(not(test), feature = "queue"))]
pub(crate) fn runtime_threads() -> usize {
    tokio::runtime::Handle::current().metrics().num_workers()
}
