//! What each replica runs. This one file is compiled against the last release and against today's
//! code, so it uses only what both have.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use keylane_kube::replicas::{ClusterLimit, ClusterLock, Replica};
use keylane_kube::{Action, Controller, ObjectKey, ProvisioningLimit, track_writes};
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::support::{Host, Phase, config_from};

/// The variable that holds a replica's [`Settings`].
pub const ROLE: &str = "KEYLANE_TEST_REPLICA";
pub const LIMIT: usize = 4;
/// A host with this image provisions until it is deleted.
pub const ENDLESS: &str = "endless";

#[derive(Clone, Deserialize, Serialize)]
pub struct Settings {
    pub name: String,
    pub kubeconfig: PathBuf,
    pub namespace: String,
    /// All replicas append to it, so its lines are in the true order of their steps.
    pub journal: PathBuf,
    /// Shards, a cluster limit and a cluster lock, or else an election and a local limit.
    pub is_sharded: bool,
    pub is_tracked: bool,
}

enum Limit {
    Local(ProvisioningLimit<ObjectKey>),
    Cluster(ClusterLimit),
}

struct Operator {
    name: String,
    journal: File,
    hosts: Api<Host>,
    limit: Limit,
}

/// In a replica's process, runs the replica until its input ends, and exits. Elsewhere it does
/// nothing.
pub async fn become_replica_if_spawned() {
    let Ok(settings) = std::env::var(ROLE) else { return };
    let Settings { name, kubeconfig, namespace, journal, is_sharded, is_tracked } =
        serde_json::from_str(&settings).unwrap();
    let filter = std::env::var("RUST_LOG").unwrap_or_else(|_| "error".into());
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();
    let client = Client::try_from(config_from(&kubeconfig).await).unwrap();
    let client = if is_tracked { track_writes(client) } else { client };
    let hosts = Api::<Host>::namespaced(client.clone(), &namespace);
    let replica = Replica::new(client, &namespace).identity(&name);

    let builder = Controller::builder(hosts.clone(), watcher::Config::default());
    let (builder, limit) = if is_sharded {
        let limit = ClusterLimit::open(&replica, "hosts", LIMIT).await.unwrap();
        let builder = builder.sharded(&replica, "hosts");
        (builder.cluster_limit(limit.clone(), Host::is_provisioning), Limit::Cluster(limit))
    } else {
        let limit = ProvisioningLimit::new(LIMIT);
        let builder = builder.leader_election(&replica, "hosts");
        (builder.limit(limit.clone(), Host::is_provisioning), Limit::Local(limit))
    };
    let journal = File::options().append(true).open(journal).unwrap();
    let operator = Arc::new(Operator { name, journal, hosts, limit });
    let cleaner = operator.clone();
    let controller = builder
        .on_delete(move |host| last_run(host, cleaner.clone()))
        .graceful_shutdown_on(async { _ = tokio::io::stdin().read_u8().await })
        .build()
        .unwrap();

    let (handle, reporter) = (controller.handle(), operator.clone());
    tokio::spawn(async move {
        while !handle.health().is_ready() {
            sleep(Duration::from_millis(20)).await;
        }
        reporter.record("ready", "-");
    });
    let has_ended = CancellationToken::new();
    let contender =
        is_sharded.then(|| tokio::spawn(contend(replica, operator.clone(), has_ended.clone())));
    controller.run(reconcile, operator).await.unwrap();
    has_ended.cancel();
    if let Some(contender) = contender {
        contender.await.unwrap();
    }
    std::process::exit(0);
}

/// Takes one key again and again, as all the other replicas do.
async fn contend(replica: Replica, operator: Arc<Operator>, has_ended: CancellationToken) {
    let lock = ClusterLock::open(&replica, "hosts").await.unwrap();
    while !has_ended.is_cancelled() {
        let guard = lock.lock("key").await.unwrap();
        operator.record("lock", "key");
        sleep(Duration::from_millis(50)).await;
        operator.record("end", "key");
        guard.unlock().await.unwrap();
        sleep(Duration::from_millis(10)).await;
    }
}

async fn reconcile(host: Arc<Host>, operator: Arc<Operator>) -> anyhow::Result<Action> {
    let _run = operator.begin("reconcile", &host);
    let next = match host.phase() {
        Phase::New => {
            let key = ObjectKey::of(&*host);
            let admitted = match &operator.limit {
                Limit::Local(limit) => limit.admit(key).map_err(Action::wait_for),
                Limit::Cluster(limit) => limit.admit(&key).await?.map_err(Action::wait_for),
            };
            match admitted {
                Ok(_) => Phase::Provisioning,
                Err(wait) => return Ok(wait),
            }
        }
        Phase::Provisioning if host.spec.image != ENDLESS => Phase::Ready,
        _ => return Ok(Action::done()),
    };
    sleep(Duration::from_millis(20)).await;
    let metadata = json!({"resourceVersion": host.resource_version()});
    let patch = Patch::Merge(json!({"metadata": metadata, "status": {"phase": next}}));
    operator.hosts.patch_status(&host.name_any(), &PatchParams::default(), &patch).await?;
    Ok(Action::done())
}

async fn last_run(host: Arc<Host>, operator: Arc<Operator>) -> anyhow::Result<()> {
    let _run = operator.begin("last-run", &host);
    sleep(Duration::from_millis(50)).await;
    operator.record("cleaned", &host.name_any());
    Ok(())
}

/// Records the end of a run, also of one that is cancelled.
struct Run<'a>(&'a Operator, String);

impl Drop for Run<'_> {
    fn drop(&mut self) {
        self.0.record("end", &self.1);
    }
}

impl Operator {
    fn begin(&self, what: &str, host: &Host) -> Run<'_> {
        self.record(what, &host.name_any());
        Run(self, host.name_any())
    }

    fn record(&self, what: &str, host: &str) {
        (&self.journal).write_all(format!("{} {what} {host}\n", self.name).as_bytes()).unwrap();
    }
}
