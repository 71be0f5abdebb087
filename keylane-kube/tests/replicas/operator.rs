//! What each replica process runs: a host operator that signs its writes, and obeys its parent.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use keylane_kube::replicas::{ClusterLimit, Fence, Replica};
use keylane_kube::{Action, Controller, ObjectKey, ProvisioningLimit};
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio_util::sync::CancellationToken;

use crate::support::{Host, Phase, config_from};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Mode {
    /// No Leases, and a local limit.
    Alone,
    /// Leader election, and a local limit.
    Leader,
    /// Shards, and a limit across the cluster.
    Sharded,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Settings {
    pub kubeconfig: PathBuf,
    pub namespace: String,
    pub mode: Mode,
    pub limit: usize,
    pub lease_duration: Duration,
    /// How long a host provisions, without a worker.
    pub provisioning_time: Duration,
    /// How long a worker waits for the backend before each write.
    pub call_time: Duration,
}

/// One line of a replica's standard input.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Order {
    /// Until this comes, no host finishes provisioning.
    Finish,
    /// Stall between the next admission and its write, and report the host.
    Stall,
    /// Make that write, with nothing but its fencing token to stop it, and report the status code.
    Resume,
    ShutDown,
}

/// Precedes each report on standard output, which the test harness shares.
pub const REPORT: &str = "report: ";

enum Limit {
    Local(ProvisioningLimit<ObjectKey>),
    Cluster(ClusterLimit),
}

struct Operator {
    name: String,
    settings: Settings,
    hosts: Api<Host>,
    limit: Limit,
    finish: CancellationToken,
    stall: AtomicBool,
    resume: CancellationToken,
}

pub async fn operate(name: String, settings: Settings) {
    let filter = std::env::var("RUST_LOG").unwrap_or_else(|_| "off".into());
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();
    let mut config = config_from(&settings.kubeconfig).await;
    config.headers.push((http::header::USER_AGENT, format!("replica-{name}").parse().unwrap()));
    let client = Client::try_from(config).unwrap();
    let hosts = Api::<Host>::namespaced(client.clone(), &settings.namespace);
    let replica = Replica::new(client, &settings.namespace)
        .identity(&name)
        .lease_duration(settings.lease_duration);

    let builder = Controller::builder(hosts.clone(), watcher::Config::default());
    let builder = match settings.mode {
        Mode::Alone => builder,
        Mode::Leader => builder.leader_election(&replica, "hosts"),
        Mode::Sharded => builder.sharded(&replica, "hosts"),
    };
    let (builder, limit) = if settings.mode == Mode::Sharded {
        let limit = ClusterLimit::open(&replica, "hosts", settings.limit).await.unwrap();
        (builder.cluster_limit(limit.clone(), Host::is_provisioning), Limit::Cluster(limit))
    } else {
        let limit = ProvisioningLimit::new(settings.limit);
        (builder.limit(limit.clone(), Host::is_provisioning), Limit::Local(limit))
    };

    let (finish, stall, resume) = Default::default();
    let operator = Arc::new(Operator { name, settings, hosts, limit, finish, stall, resume });
    let controller = builder.graceful_shutdown_on(operator.clone().obey()).build().unwrap();
    controller.run(reconcile, operator).await.unwrap();
}

async fn reconcile(host: Arc<Host>, operator: Arc<Operator>) -> anyhow::Result<Action> {
    let token = Fence::current().map(|fence| fence.token());
    let signed = |phase| json!({"phase": phase, "writer": operator.name, "fencingToken": token});
    match host.phase() {
        Phase::New => {
            let key = ObjectKey::of(&*host);
            let admitted = match &operator.limit {
                Limit::Local(limit) => limit.admit(key).map_err(Action::wait_for),
                Limit::Cluster(limit) => limit.admit(&key).await?.map_err(Action::wait_for),
            };
            if let Err(wait) = admitted {
                return Ok(wait);
            }
            let mut status = signed(Phase::Provisioning);
            if operator.stall.swap(false, Ordering::Relaxed) {
                // A task, like a request that is already on its way, outlives its reconcile.
                tokio::spawn(operator.clone().write_late(host.name_any(), status)).await?;
            } else {
                status["readyAt"] =
                    json!((now() + operator.settings.provisioning_time).as_millis());
                operator.write(&host, status).await?;
            }
        }
        Phase::Provisioning if !operator.finish.is_cancelled() => {
            return Ok(Action::wait_for(operator.finish.clone().cancelled_owned()));
        }
        Phase::Provisioning => {
            let ready_at = host.status.as_ref().and_then(|status| status.ready_at).unwrap_or(0);
            match Duration::from_millis(ready_at).checked_sub(now()) {
                Some(time_left) => return Ok(Action::advance_after(time_left)),
                None => operator.write(&host, signed(Phase::Ready)).await?,
            }
        }
        Phase::Ready => {}
    }
    Ok(Action::done())
}

impl Operator {
    /// Ends at the order to shut down, or when the parent is gone.
    async fn obey(self: Arc<Self>) {
        let mut orders = BufReader::new(tokio::io::stdin()).lines();
        while let Ok(Some(order)) = orders.next_line().await {
            match serde_json::from_str(&order).unwrap() {
                Order::Finish => self.finish.cancel(),
                Order::Stall => self.stall.store(true, Ordering::Relaxed),
                Order::Resume => self.resume.cancel(),
                Order::ShutDown => return,
            }
            println!("{REPORT}done");
        }
        std::process::exit(1);
    }

    async fn write(&self, host: &Host, status: Value) -> kube::Result<()> {
        tokio::time::sleep(self.settings.call_time).await;
        let metadata = json!({"resourceVersion": host.resource_version()});
        self.patch(&host.name_any(), json!({"metadata": metadata, "status": status})).await
    }

    async fn write_late(self: Arc<Self>, host: String, status: Value) {
        println!("{REPORT}stalled {host}");
        self.resume.cancelled().await;
        let code = match self.patch(&host, json!({"status": status})).await {
            Ok(()) => 200,
            Err(kube::Error::Api(refusal)) => refusal.code,
            Err(error) => panic!("the late write got no answer: {error}"),
        };
        println!("{REPORT}answered {code}");
    }

    async fn patch(&self, host: &str, patch: Value) -> kube::Result<()> {
        self.hosts.patch_status(host, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}
