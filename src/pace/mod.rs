//! Plain values that say how fast to go: rates, backoff, jitter and the bounds of a concurrency.
//!
//! ```
//! # #[cfg(feature = "queue")] {
//! use std::time::Duration;
//! use keylane::{Backoff, Jitter, Rate, WorkQueue};
//!
//! let second = Duration::from_secs(1);
//! let queue = WorkQueue::<u32>::builder()
//!     .rate(Rate::bucket(10, second, 50)) // 10 runs a second, in bursts of 50.
//!     .backoff(Backoff::exponential(second, 300 * second))
//!     .jitter(Jitter::fraction(0.2))
//!     .build()?;
//! # }
//! # Ok::<(), keylane::ConfigError>(())
//! ```

pub(crate) mod adaptive;
#[cfg(feature = "queue")]
mod backoff;
#[cfg(feature = "queue")]
pub(crate) mod jitter;
pub(crate) mod priority;
pub(crate) mod rank;
pub(crate) mod rate;

pub use adaptive::Adaptive;
#[cfg(feature = "queue")]
pub use backoff::Backoff;
#[cfg(feature = "queue")]
pub use jitter::Jitter;
pub use priority::Priority;
pub use rate::Rate;
