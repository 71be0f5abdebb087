//! Failover, sharding, locks and limits across several replicas, on Kubernetes Leases.
//!
#![doc = include_str!("../../docs/replicas.md")]

mod election;
mod error;
mod failures;
mod fence;
mod limit;
mod lock;
mod metrics;
mod protocol;
mod replica;
mod shards;
mod store;
mod task;
mod timing;

pub use election::Election;
pub(crate) use election::{Candidacy, Participation};
pub use error::Error;
pub(crate) use failures::{LeaseFailures, LeaseUse};
pub use fence::Fence;
pub(crate) use limit::IdleCheck;
pub use limit::{
    ClusterHolder, ClusterLimit, ClusterListing, ClusterTicket, ClusterTurn, SlotName,
};
pub use lock::{ClusterLock, ClusterLockGuard};
pub(crate) use protocol::hash::shard_of;
pub use replica::Replica;
pub(crate) use replica::{DNS_LABEL, is_dns_label};
pub use shards::{Claim, Gained, Shards};
