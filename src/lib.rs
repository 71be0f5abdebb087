//! Concurrency primitives for controllers: programs that drive thousands of hosts, disks or VMs
//! towards a wanted state through a slow, rate-limited backend.
//!
//! | You need | Take | Feature |
//! |---|---|---|
//! | One task at a time for each key | [`KeyedMutex`] | |
//! | Readers or a writer for each key, or `n` at a time | [`KeyedRwLock`], [`KeyedSemaphore`] | |
//! | A value for each key, locked across an `.await` | [`KeyedMap`] | |
//! | One call for all who ask about a key at once | [`SingleFlight`] | |
//! | To wait for another key's state, or to run again when it changes | [`KeyedNotify`] | |
//! | Many requests for one key in one backend call | [`Batcher`] | `batch` |
//! | To reconcile objects, with merging, priorities and backoff | [`WorkQueue`] | `queue` |
//! | At most `n` long operations, in all and in each zone, also across a restart | [`ProvisioningLimit`] | `limit` |
//! | To know how many workers to start, and which to stop | [`Pool`] | `limit` |
//! | A concurrency that finds the backend's capacity | [`Adaptive`], [`AdaptiveLimit`] | `queue`, `limit` |
//! | To stay within request budgets | [`Throttle`] | `limit` |
//!
//! Those features are on by default. The feature `metrics` makes named queues and limits report
//! through the `metrics` crate, and `serde` serializes explanations and snapshots, with durations as seconds. The [`guide`] shows how the parts make a controller. The modules
//! group the types by primitive, and every type can also be named from the root.
//!
//! ```
//! use keylane::KeyedMutex;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! let vms = KeyedMutex::new();
//! let _attaching = vms.lock("vm-1").await;
//! assert!(vms.try_lock("vm-1").is_none());
//! assert!(vms.try_lock("vm-2").is_some());
//! # }
//! ```
//!
//! # What holds throughout
//!
//! - Two keys never wait for each other because of a hash or a shard.
//! - Cancellation, a panic, a timeout and a shutdown lose no key, permit or wake-up.
//! - Memory follows the live keys, down as well as up.
//! - Time is `tokio::time`, so a test on a paused clock plays hours in milliseconds. No `Duration`
//!   is too large: too far away means never.
//! - Only [`WorkQueue::run`], [`run_owned`](WorkQueue::run_owned), [`Action::wait_for`] and [`Batcher`] spawn tasks.
//! - A key's `Drop`, and a waker, may call back into the primitive. Its `Eq` and `Clone` may not.

#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]
// The overview links to every feature, and the shared modules serve all three.
#![cfg_attr(
    not(all(feature = "queue", feature = "limit", feature = "batch")),
    allow(rustdoc::broken_intra_doc_links, dead_code)
)]
// Only the test hooks call the checks of invariants. A build with every feature finds dead code.
#![cfg_attr(not(feature = "test-hooks"), allow(dead_code))]

#[macro_use]
mod macros;

#[cfg(feature = "batch")]
pub mod batch;
mod collections;
#[cfg_attr(not(any(feature = "queue", feature = "limit")), path = "context/absent.rs")]
mod context;
mod coop;
#[cfg(any(feature = "queue", feature = "limit", feature = "batch"))]
mod error;
mod explain;
mod hash;
#[cfg(feature = "limit")]
pub mod limit;
pub mod lock;
pub mod notify;
#[cfg(any(feature = "queue", feature = "limit"))]
pub mod pace;
#[cfg(feature = "queue")]
pub mod queue;
mod sync;
#[cfg(feature = "limit")]
pub mod throttle;
mod time;
#[cfg(feature = "limit")]
mod wait_queue;

#[cfg(feature = "batch")]
pub use batch::*;
#[cfg(any(feature = "queue", feature = "limit", feature = "batch"))]
pub use error::ConfigError;
pub use hash::{DefaultHashBuilder, DefaultHasher};
#[cfg(feature = "limit")]
pub use limit::*;
pub use lock::*;
pub use notify::*;
#[cfg(any(feature = "queue", feature = "limit"))]
pub use pace::*;
#[cfg(feature = "queue")]
pub use queue::*;
#[cfg(feature = "limit")]
pub use throttle::*;

#[cfg(all(doc, feature = "queue", feature = "limit"))]
#[doc = include_str!("../docs/guide.md")]
pub mod guide {}

/// The code of the other pages runs as doctests too.
#[cfg(all(doctest, feature = "queue", feature = "limit", feature = "batch"))]
mod pages {
    #[doc = include_str!("../README.md")]
    mod readme {}
    #[doc = include_str!("../docs/monitoring.md")]
    mod monitoring {}
    #[doc = include_str!("../docs/scenarios.md")]
    mod scenarios {}
}
