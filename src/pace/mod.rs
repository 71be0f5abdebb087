//! Plain values that say how fast to go: rates, backoff, jitter and the bounds of a concurrency.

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
