//! Gives the operator something to do, and shows how it gets on.

use std::time::{Duration, Instant};

use keylane_kube::Handle;
use kube::api::{Patch, PatchParams};
use kube::runtime::reflector::Store;
use kube::{Api, Client};

use super::host::{Host, Phase, install};
use super::pool::{HostPool, HostPoolSpec};

/// Installs both resources, and asks for `size` hosts.
pub async fn set_up(client: Client, namespace: &str, size: usize) -> anyhow::Result<()> {
    install::<Host>(client.clone()).await?;
    install::<HostPool>(client.clone()).await?;
    let pool = Patch::Apply(HostPool::new("host", HostPoolSpec { size, image: "v1".into() }));
    let pools = Api::<HostPool>::namespaced(client, namespace);
    pools.patch("host", &PatchParams::apply("host-operator"), &pool).await?;
    Ok(())
}

/// With `stop_at`, it shuts the operator down once that many hosts are ready.
pub async fn print_progress(store: Store<Host>, hosts: Handle, stop_at: Option<usize>) {
    let Ok(()) = store.wait_until_ready().await else { return };
    let started = Instant::now();
    let mut ticks = tokio::time::interval(Duration::from_secs(1));
    loop {
        ticks.tick().await;
        let count = |phase| store.state_filter(|host| host.phase() == phase).len();
        println!(
            "{:>3} s: {:>4} waiting for a slot, {:>3} provisioning, {:>4} ready",
            started.elapsed().as_secs(),
            hosts.stats().waiting,
            count(Phase::Provisioning),
            count(Phase::Ready),
        );
        if stop_at.is_some_and(|size| count(Phase::Ready) == store.len().max(size)) {
            return hosts.shutdown();
        }
    }
}
