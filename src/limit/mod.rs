//! Limits on operations in flight, [`ProvisioningLimit`] and [`AdaptiveLimit`], and
//! on the size of a fleet, [`Pool`].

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
