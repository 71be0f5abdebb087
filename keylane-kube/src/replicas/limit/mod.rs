//! A provisioning limit across the cluster.
//!
//! One Lease holds the ledger of all slots. A `handle` sends its requests to one `writer` task,
//! which plans the next ledger with `protocol::limit` and stores it by compare-and-swap. Waiters
//! are in two queues: the ledger orders the replicas, and `wait_queue` orders the names within this
//! one.
//!
//! # Invariants
//!
//! - Nobody is admitted until a write that shows its slot has succeeded.
//! - Each request has a unique stamp, and a release names the stamp that it was decided on. So a
//!   late or repeated release cannot free a slot that was asked for since.
//! - A slot whose caller never heard of it is given back.

mod handle;
mod holders;
mod listing;
mod name;
mod releases;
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
