//! Each Lease primitive, against a real API server. Run with `keylane-kube/test-cluster`.

#[path = "../support/mod.rs"]
mod support;

mod cluster_slots;
mod election;
mod format;
mod limit;
mod link;
mod lock;
mod probe;
mod send_sync;
mod setup;
mod sharded;
mod shards;

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use keylane_kube::replicas::Replica;
use kube::api::ListParams;
use support::{Cluster, Namespace, PATIENCE};

/// For a replica whose Leases the test waits to expire.
const SHORT: Duration = Duration::from_secs(4);
/// For all others. It outlasts `PATIENCE`, so no test passes because something expired.
const LONG: Duration = Duration::from_secs(3600);

async fn namespace() -> Namespace {
    Cluster::shared().await.namespace("leases").await
}

fn replica(namespace: &Namespace) -> Replica {
    Replica::new(namespace.client.clone(), &namespace.name).lease_duration(LONG)
}

async fn leases(namespace: &Namespace) -> Vec<Lease> {
    namespace.api().list(&ListParams::default()).await.unwrap().items
}

async fn in_time<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it is stuck")
}
