//! Limits: on operations in flight, on the size of a fleet, and on requests over time.

#[cfg(test)]
mod models;
mod pool;
mod provisioning;
mod roster;
mod table;
mod throttle;

pub use pool::{Member, Phase, Pool, PoolBuilder, PoolError, PoolListing, PoolStats};
pub use provisioning::{Holder, Listing, Permit, ProvisioningLimit, Ticket, Turn};
pub use throttle::{AcquireBudgets, Overweight, Throttle, ThrottleError, Throttled};
