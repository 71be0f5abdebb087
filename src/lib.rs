//! Concurrency primitives for controllers: programs that drive thousands of hosts, disks or VMs
//! towards a wanted state through a slow, rate-limited backend.

#![forbid(unsafe_code)]

#[cfg(any(feature = "queue", feature = "limit", feature = "batch"))]
mod error;
mod hash;
#[cfg(feature = "limit")]
mod limit;
mod lock;
#[cfg(any(feature = "queue", feature = "limit"))]
mod pace;
#[cfg(feature = "queue")]
mod queue;
mod shrink;
mod sync;
#[cfg(any(feature = "queue", feature = "limit", feature = "batch"))]
mod time;
mod wait_list;

#[cfg(any(feature = "queue", feature = "limit", feature = "batch"))]
pub use error::ConfigError;
pub use hash::{DefaultHashBuilder, DefaultHasher};
#[cfg(feature = "limit")]
pub use limit::*;
pub use lock::*;
#[cfg(any(feature = "queue", feature = "limit"))]
pub use pace::*;
#[cfg(feature = "queue")]
pub use queue::*;
