//! An operator that keeps pools of hosts, and provisions at most 20 at a time.
//!
//! `keylane-kube/test-cluster --run-example` runs it against a server of its own. It installs its
//! resources, asks for a pool, and prints the hosts' progress until all are ready. `deploy.yaml` runs
//! it in a cluster.
//!
//! | File | Has |
//! |---|---|
//! | `app.rs` | Two controllers under one election, a finalizer, an error policy and Events |
//! | `operator.rs`, `pool.rs` | The reconcilers |
//! | `probes.rs` | `/healthz`, `/readyz`, `/metrics` and `/explain` |

mod app;
mod demo;
mod host;
mod operator;
mod pool;
mod probes;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config, CustomResourceExt};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;

#[derive(Parser)]
struct Options {
    /// The cluster to use. There is no default, because this installs resources and writes to them.
    #[arg(long, required_unless_present_any = ["in_cluster", "print_crds"])]
    kubeconfig: Option<PathBuf>,
    /// Use the cluster that this pod runs in.
    #[arg(long, conflicts_with = "kubeconfig")]
    in_cluster: bool,
    /// The namespace for the hosts, their pools and the election.
    #[arg(long, default_value = "default")]
    namespace: String,
    /// Where to serve the probes, the metrics and the explanations. Port 0 takes a free one.
    #[arg(long, default_value = "127.0.0.1:0")]
    listen: SocketAddr,
    /// How many hosts to create.
    #[arg(long, default_value_t = 100)]
    hosts: usize,
    /// How many may provision at once.
    #[arg(long, default_value_t = 20)]
    limit: usize,
    /// How long provisioning takes, in seconds.
    #[arg(long, default_value_t = 1)]
    seconds: u32,
    /// Go on until Ctrl-C, even when all hosts are ready.
    #[arg(long)]
    keep_running: bool,
    /// Only operate, until Ctrl-C: install nothing, and create no pool.
    #[arg(long)]
    no_demo: bool,
    /// Print the definitions of the resources, and exit.
    #[arg(long)]
    print_crds: bool,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    if options.print_crds {
        let items = [host::Host::crd(), pool::HostPool::crd()];
        println!("{:#}", serde_json::json!({"apiVersion": "v1", "kind": "List", "items": items}));
        return Ok(());
    }
    tracing_subscriber::fmt::init();
    let metrics = install_metrics()?;
    let client: Client = match &options.kubeconfig {
        Some(path) => config_from(path).await?.try_into()?,
        None => Config::incluster()?.try_into()?,
    };

    let settings = app::Settings {
        namespace: options.namespace.clone(),
        identity: std::env::var("HOSTNAME").unwrap_or_else(|_| "host-operator".into()),
        limit: options.limit,
        provisioning_time: Duration::from_secs(options.seconds.into()),
    };
    let (manager, hosts) = app::build(client.clone(), settings)?;
    let listener = TcpListener::bind(options.listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", options.listen))?;
    println!(
        "serving /healthz, /readyz, /metrics and /explain at http://{}",
        listener.local_addr()?
    );
    tokio::spawn(axum::serve(listener, probes::router(manager.handles(), metrics)).into_future());

    if !options.no_demo {
        demo::set_up(client, &options.namespace, options.hosts).await?;
        let stop_at = (!options.keep_running).then_some(options.hosts);
        tokio::spawn(demo::print_progress(hosts, manager.handles().remove(0), stop_at));
    }
    Ok(manager.shutdown_on_signal().run().await?)
}

/// Controllers and limits report to the recorder that is installed when they are built.
fn install_metrics() -> anyhow::Result<PrometheusHandle> {
    // Without buckets the exporter writes summaries. Kubernetes dashboards expect histograms, with these
    // buckets of controller-runtime's.
    let reconcile_time = [
        0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8,
        0.9, 1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 3.5, 4.0, 4.5, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0,
        15.0, 20.0, 25.0, 30.0, 40.0, 50.0, 60.0,
    ];
    let powers_of_ten = Vec::from_iter((-8..=3).map(|power| 10_f64.powi(power)));
    let metrics = PrometheusBuilder::new()
        .set_buckets(&powers_of_ten)?
        .set_buckets_for_metric(Matcher::Prefix("controller_runtime_".into()), &reconcile_time)?
        .install_recorder()?;
    // Samples pile up while nobody scrapes.
    let upkeep = metrics.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(metrics)
}

async fn config_from(kubeconfig: &Path) -> anyhow::Result<Config> {
    let file = Kubeconfig::read_from(kubeconfig)?;
    let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    // kube would send even a request for loopback to HTTPS_PROXY.
    config.proxy_url.take_if(|_| config.cluster_url.host() == Some("127.0.0.1"));
    Ok(config)
}
