//! A hard cap on operations in flight.

mod demand;
mod gauges;
mod handle;
mod listing;
mod names;
mod permit;
mod report;
mod runs;
mod scheduler;
mod scoped;
mod slots;
mod snapshot;
mod ticket;

pub use self::demand::Demand;
pub use self::handle::ProvisioningLimit;
pub use self::listing::Listing;
pub use self::permit::{AcquirePermit, Permit};
pub use self::report::Holder;
pub use self::snapshot::{LimitSnapshot, WaitingKey};
pub use self::ticket::{Ticket, Turn};
