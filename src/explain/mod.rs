//! What the queue and the limit share in saying why a key waits.

pub(crate) mod blocker;
#[cfg(any(feature = "queue", feature = "limit"))]
mod cause;
#[cfg(any(feature = "queue", feature = "limit"))]
mod holdup;
#[cfg(feature = "serde")]
pub(crate) mod seconds;
#[cfg(any(feature = "queue", feature = "limit"))]
pub(crate) mod shortlist;
pub(crate) mod text;

#[cfg(any(feature = "queue", feature = "limit"))]
pub use {cause::Cause, holdup::Holdup, holdup::ScopeUsage};
