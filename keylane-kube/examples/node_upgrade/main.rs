//! An operator that upgrades nodes zone by zone, and stops after two failures.
//!
//! It registers a pool of nodes that have no machines, and prints their progress until all are
//! upgraded or the rollout has halted. This runs it against a server of its own:
//!
//! ```sh
//! keylane-kube/test-cluster --run sh -c \
//!   'cargo run -p keylane-kube --example node_upgrade -- --kubeconfig "$KUBECONFIG" --broken 4,22'
//! ```

mod upgrade;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use k8s_openapi::api::core::v1::Node;
use keylane_kube::Handle;
use kube::config::Kubeconfig;
use kube::runtime::reflector::Store;
use kube::{Api, Config};

use upgrade::Context;
use upgrade::backend::Backend;
use upgrade::node::{NodeExt, Phase};

const POOL_NAME: &str = "example";
const ZONES: [&str; 3] = ["zone-a", "zone-b", "zone-c"];

#[derive(Parser)]
struct Options {
    /// The cluster to use. There is no default, because this adds nodes to it.
    #[arg(long)]
    kubeconfig: PathBuf,
    /// How many nodes to register.
    #[arg(long, default_value_t = 60)]
    nodes: usize,
    /// The numbers of the nodes whose upgrade fails, such as 4,22.
    #[arg(long, value_delimiter = ',')]
    broken: Vec<usize>,
    /// The version to upgrade to.
    #[arg(long, default_value = "v2")]
    to: String,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Options { kubeconfig, nodes, broken, to: version } = Options::parse();
    tracing_subscriber::fmt::init();
    let kubeconfig = Kubeconfig::read_from(kubeconfig)?;
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await?;
    // kube would send even a request for loopback to HTTPS_PROXY.
    config.proxy_url.take_if(|_| config.cluster_url.host() == Some("127.0.0.1"));

    let upgrade_time = Duration::from_secs(1);
    let client = keylane_kube::track_writes(config.try_into()?);
    let backend = Backend { nodes: Api::all(client), version, upgrade_time };
    for (number, zone) in (0..nodes).zip(ZONES.iter().cycle()) {
        let name = format!("example-node-{number:03}");
        backend.add_node(&name, POOL_NAME, zone, broken.contains(&number)).await?;
    }

    let context = Context::new(backend);
    let controller = upgrade::controller(&context, POOL_NAME)?.shutdown_on_signal().build()?;
    tokio::spawn(print_progress(controller.store(), controller.handle(), context.clone()));
    Ok(controller.run(upgrade::reconcile, context).await?)
}

async fn print_progress(store: Store<Node>, handle: Handle, context: Arc<Context>) {
    if store.wait_until_ready().await.is_err() {
        return;
    }
    loop {
        tokio::time::sleep(context.backend.upgrade_time).await;
        let (nodes, version) = (store.state(), &context.backend.version);
        let in_phase = |phase| nodes.iter().filter(move |node| node.phase(version) == phase);
        let zones: BTreeSet<_> = in_phase(Phase::Upgrading).map(|node| node.zone()).collect();
        let [outdated, upgrading, current, failed] =
            [Phase::Outdated, Phase::Upgrading, Phase::Current, Phase::Failed]
                .map(|phase| in_phase(phase).count());
        println!(
            "{outdated:>3} outdated, {current:>3} upgraded, {failed} failed, \
             {upgrading} upgrading in {zones:?}"
        );
        if upgrading == 0 && (outdated == 0 || context.limit.is_halted()) {
            println!("{}", if outdated == 0 { "finished" } else { "halted: too many failures" });
            return handle.shutdown();
        }
    }
}
