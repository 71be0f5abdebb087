//! The Lease primitives. Plain `cargo test` runs them on the API server in memory, on a paused
//! clock, and `keylane-kube/test-cluster` also on a real one.

#[path = "../support/mod.rs"]
mod support;

#[macro_use]
mod server;

mod capacity;
mod cluster_slots;
mod contention;
mod digests;
mod election;
mod fixtures;
mod format;
mod lapse;
mod limit;
mod link;
mod lock;
mod lock_turns;
mod members;
#[cfg(feature = "metrics")]
mod metrics;
mod probe;
mod requests;
mod rollouts;
mod send_sync;
mod setup;
mod sharded;
mod shards;
mod watermarks;

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use keylane_kube::replicas::Replica;
use kube::api::ListParams;
use server::{Namespace, namespace};
use support::PATIENCE;

/// The default lease duration.
const LEASE: Duration = Duration::from_secs(15);
/// For a replica whose Leases the test waits to expire.
const SHORT: Duration = Duration::from_secs(4);
/// For all others. It outlasts `PATIENCE`, so no test passes because something expired.
const LONG: Duration = Duration::from_secs(3600);

fn replica(namespace: &Namespace) -> Replica {
    Replica::new(namespace.client.clone(), &namespace.name).lease_duration(LONG)
}

async fn leases(namespace: &Namespace) -> Vec<Lease> {
    namespace.api().list(&ListParams::default()).await.unwrap().items
}

async fn in_time<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it is stuck")
}
