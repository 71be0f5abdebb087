//! Tools for tests and benchmarks that need the API server of `test-cluster`.
//!
//! Mark each such test `#[ignore = "needs test-cluster"]`; the script runs ignored tests.

#![allow(dead_code, unused_imports, reason = "each binary uses a part")]

mod cluster;
#[path = "../../examples/host_operator/host.rs"]
pub mod host;
mod namespace;
mod records;

use std::time::Duration;

pub use cluster::{Cluster, config_from};
pub use host::{Host, HostSpec, HostStatus, Phase};
pub use namespace::{Namespace, Objects};
pub use records::{Request, Revision, peak_provisioning};

/// How long a test waits before it calls something stuck. No test passes by being faster.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// Waits until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(5);
    while !condition().await {
        assert!(tokio::time::Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}
