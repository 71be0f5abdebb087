//! Limits: on operations in flight, on the size of a fleet, and on requests over time.

mod provisioning;
mod roster;
mod table;

pub use provisioning::{Holder, Listing, Permit, ProvisioningLimit, Ticket, Turn};
