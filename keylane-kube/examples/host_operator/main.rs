//! An operator that provisions hosts, at most 20 at a time.
//!
//! `keylane-kube/test-cluster --run-example` runs it against a server of its own. It installs the
//! `Host` resource, creates hosts, and prints their progress until all are ready.

mod host;
mod operator;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Parser;
use keylane_kube::{Handle, ProvisioningLimit};
use kube::api::{Patch, PatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::reflector::Store;
use kube::{Api, Client, Config, ResourceExt};

use host::{Host, HostSpec, Phase};
use operator::{Backend, Context};

#[derive(Parser)]
struct Options {
    /// The cluster to use. There is no default, because this installs a resource and writes to it.
    #[arg(long)]
    kubeconfig: PathBuf,
    /// The namespace for the hosts.
    #[arg(long, default_value = "default")]
    namespace: String,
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
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    tracing_subscriber::fmt::init();
    let client = connect(&options.kubeconfig).await?;
    Host::install(client.clone()).await?;
    let hosts = Api::namespaced(client, &options.namespace);
    create_hosts(&hosts, options.hosts).await?;

    let provisioning_time = Duration::from_secs(options.seconds.into());
    let context = Arc::new(Context {
        backend: Backend { hosts, provisioning_time },
        limit: ProvisioningLimit::new(options.limit),
    });
    let controller = operator::controller(&context)
        .group_by(|host| Some(host.spec.node.clone()), 1)
        .queue(|queue| queue.concurrency(8).timeout(Duration::from_secs(30)))
        .resync_every(Duration::from_secs(600))
        .on_delete(async |host: Arc<Host>| {
            println!("{} was deleted", host.name_any());
            Ok::<_, Infallible>(())
        })
        .shutdown_on_signal()
        .build()?;

    tokio::spawn(print_progress(controller.store(), controller.handle(), options.keep_running));
    Ok(controller.run(operator::reconcile, context).await?)
}

async fn connect(kubeconfig: &Path) -> anyhow::Result<Client> {
    let file = Kubeconfig::read_from(kubeconfig)?;
    let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    // kube would send even a request for loopback to HTTPS_PROXY.
    config.proxy_url.take_if(|_| config.cluster_url.host() == Some("127.0.0.1"));
    Ok(config.try_into()?)
}

async fn create_hosts(hosts: &Api<Host>, count: usize) -> kube::Result<()> {
    for number in 0..count {
        let name = format!("host-{number:04}");
        let spec = HostSpec { node: format!("node-{}", number % 10), image: "v1".into() };
        let host = Patch::Apply(Host::new(&name, spec));
        hosts.patch(&name, &PatchParams::apply("host-operator"), &host).await?;
    }
    Ok(())
}

async fn print_progress(store: Store<Host>, handle: Handle, keep_running: bool) {
    let Ok(()) = store.wait_until_ready().await else { return };
    let started = Instant::now();
    let mut ticks = tokio::time::interval(Duration::from_secs(1));
    loop {
        ticks.tick().await;
        let count = |phase| store.state_filter(|host| host.phase() == phase).len();
        println!(
            "{:>3} s: {:>4} waiting for a slot, {:>3} provisioning, {:>4} ready",
            started.elapsed().as_secs(),
            handle.stats().waiting,
            count(Phase::Provisioning),
            count(Phase::Ready),
        );
        if count(Phase::Ready) == store.len() && !keep_running {
            return handle.shutdown();
        }
    }
}
