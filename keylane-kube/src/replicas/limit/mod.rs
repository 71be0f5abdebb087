//! A provisioning limit across the cluster.

mod handle;
mod holders;
mod listing;
mod name;
mod requests;
mod shared;
mod ticket;
mod upkeep;
mod wait_queue;
mod writer;

pub use self::handle::ClusterLimit;
pub use self::holders::ClusterHolder;
pub use self::listing::ClusterListing;
pub use self::name::SlotName;
pub(crate) use self::shared::IdleCheck;
pub use self::ticket::{ClusterTicket, ClusterTurn};
