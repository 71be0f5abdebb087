//! The one shim: parking_lot in builds, loom in this crate's unit tests.
//!
//! Everything that synchronizes goes through here, so the models check the code that ships. Tests
//! of behaviour live in `tests/`, where the crate is built without `cfg(test)`.

#[cfg(test)]
mod model;

#[cfg(test)]
pub(crate) use model::*;
#[cfg(not(test))]
pub(crate) use parking_lot::{Mutex, MutexGuard};
#[cfg(all(not(test), feature = "queue"))]
pub(crate) use {std::sync::atomic::AtomicUsize, tokio::spawn, tokio::task::JoinHandle};
