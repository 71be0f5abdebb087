//! Limits on operations in flight, and on the size of a fleet.
//!
//! | To | Use |
//! |---|---|
//! | Cap operations that span many reconciles, in all and by zone | [`ProvisioningLimit`] |
//! | Find how many calls each backend can take at once | [`AdaptiveLimit`] |
//! | Decide how many workers to start or to stop | [`Pool`] |
//! | Size any of these as a percentage of a fleet | [`Share`] |
//!
//! This upgrades at most two hosts at once, and at most one in each zone:
//!
//! ```
//! use keylane::{Demand, ProvisioningLimit};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() {
//! let limit = ProvisioningLimit::new(2);
//! limit.set_scope_limit("zone", 1);
//! let zone = |name| Demand::new().scope("zone", name, 1);
//!
//! assert!(limit.admit_with("host-1", zone("a")).is_ok());
//! let ticket = limit.admit_with("host-2", zone("a")).unwrap_err(); // Zone a is full.
//! assert!(limit.admit_with("host-3", zone("b")).is_ok());
//!
//! limit.release(&"host-1");
//! let _turn = ticket.await; // A queue's handler returns `Action::wait_for(ticket)` instead.
//! assert!(limit.admit_with("host-2", zone("a")).is_ok());
//! # }
//! ```

mod adaptive;
#[cfg(test)]
mod models;
mod pool;
mod provisioning;
mod registry;
mod share;

pub use adaptive::{AdaptiveLimit, AdaptivePermit, BackendStatus};
pub use pool::{Member, Phase, Pool, PoolBuilder, PoolError, PoolListing, PoolStats};
pub use provisioning::{
    AcquirePermit, Demand, Holder, LimitSnapshot, Listing, Permit, ProvisioningLimit, Ticket, Turn,
    WaitingKey,
};
pub use share::Share;

pub use crate::explain::{Cause, Holdup, ScopeUsage};
