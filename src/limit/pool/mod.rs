//! Capacity by phase, for provisioners of workers.

mod bounds;
mod builder;
mod handle;
mod listing;
mod report;
mod state;

pub use self::builder::PoolBuilder;
pub use self::handle::Pool;
pub use self::listing::PoolListing;
pub use self::report::{Member, Phase, PoolError, PoolStats};
