//! The example `host_operator`, whole.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use keylane_kube::Handle;
use keylane_kube::testing::{ApiServer, Fault, Verb};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tower::ServiceExt;

use crate::app::{self, Settings};
use crate::host::{Host, Phase, install};
use crate::pool::{HostPool, HostPoolSpec};
use crate::probes;
use crate::support::{Cluster, eventually};

const MINUTE: Duration = Duration::from_secs(60);
const LIMIT: usize = 4;

struct Process {
    handles: Vec<Handle>,
    task: JoinHandle<Result<(), keylane_kube::Error>>,
}

impl Process {
    fn start(client: Client, namespace: &str, identity: &str, provisioning_time: Duration) -> Self {
        let (namespace, identity) = (namespace.into(), identity.into());
        let settings = Settings { namespace, identity, limit: LIMIT, provisioning_time };
        let (manager, _) = app::build(client, settings).unwrap();
        Self { handles: manager.handles(), task: tokio::spawn(manager.run()) }
    }

    async fn shut_down(self) {
        self.handles[0].shutdown();
        self.task.await.unwrap().unwrap();
    }

    async fn get(&self, metrics: &PrometheusHandle, path: &str) -> (u16, String) {
        let request = http::Request::get(path).body(Body::empty()).unwrap();
        let router = probes::router(self.handles.clone(), metrics.clone());
        let (head, body) = router.oneshot(request).await.unwrap().into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap();
        (head.status.as_u16(), String::from_utf8(body.into()).unwrap())
    }
}

fn manifest<K: k8s_openapi::Resource + DeserializeOwned>() -> K {
    let documents = include_str!("../../examples/host_operator/deploy.yaml").split("\n---\n");
    let mut documents = documents.map(|text| serde_saphyr::from_str::<Value>(text).unwrap());
    serde_json::from_value(documents.find(|it| it["kind"] == K::KIND).unwrap()).unwrap()
}

async fn resize(pools: &Api<HostPool>, size: usize) {
    let pool = Patch::Apply(HostPool::new("host", HostPoolSpec { size, image: "v1".into() }));
    pools.patch("host", &PatchParams::apply("test"), &pool).await.unwrap();
}

async fn has_settled_at(client: &Client, namespace: &str, size: usize) -> bool {
    let pool = Api::<HostPool>::namespaced(client.clone(), namespace).get("host").await.unwrap();
    let hosts = Api::<Host>::namespaced(client.clone(), namespace).list(&Default::default()).await;
    pool.status.is_some_and(|status| status.ready == size) && hosts.unwrap().items.len() == size
}

async fn count_events(client: &Client, namespace: &str, reason: &str) -> usize {
    let events =
        Api::<Event>::namespaced(client.clone(), namespace).list(&Default::default()).await;
    events.unwrap().iter().filter(|event| event.reason.as_deref() == Some(reason)).count()
}

#[tokio::test(start_paused = true)]
async fn it_keeps_its_limit_through_hours_of_stale_caches_and_crashes_and_needs_all_of_its_role() {
    let server = ApiServer::new();
    let (admin, pools) = (server.client(), Api::namespaced(server.client(), "lab"));
    let start = |number: usize| {
        let link = server.link("operator");
        link.set_round_trip(Duration::from_millis(20));
        link.set_watch_lag(Duration::from_secs(2));
        let mut writes = 0;
        link.intercept(move |request| {
            writes += usize::from(request.resource == "hosts" && request.verb == Verb::Patch);
            let fails =
                request.resource == "hosts" && request.verb == Verb::Patch && writes % 10 < 2;
            fails.then_some(Fault::Refuse(500))
        });
        (Process::start(link.client(), "lab", &number.to_string(), 10 * MINUTE), link)
    };
    resize(&pools, 40).await;
    let mut leader = start(0);
    for number in 1..=6 {
        sleep(MINUTE).await;
        let standby = start(number);
        sleep(17 * MINUTE).await;
        if number == 3 {
            resize(&pools, 14).await;
        }
        let (process, link) = std::mem::replace(&mut leader, standby);
        if number % 2 == 0 {
            process.shut_down().await;
        } else {
            link.set_cut(true);
            process.task.abort();
        }
    }
    sleep(MINUTE).await;
    assert!(has_settled_at(&admin, "lab", 14).await);
    assert_eq!(count_events(&admin, "lab", "Ready").await, 1);
    assert!(count_events(&admin, "lab", "Released").await >= 26);
    assert!(count_events(&admin, "lab", "Failed").await > 0);

    let (mut provisioning, mut peak) = (BTreeSet::new(), 0);
    for revision in server.history::<Host>() {
        assert!(!(revision.deleted && revision.object.is_provisioning()), "the finalizer waits");
        match revision.object.phase() {
            Phase::Provisioning => provisioning.insert(revision.object.name_any()),
            _ => provisioning.remove(&revision.object.name_any()),
        };
        peak = peak.max(provisioning.len());
    }
    assert_eq!(peak, LIMIT);
    let requests = server.requests();
    let of_hosts = requests.iter().filter(|it| it.request.resource == "hosts");
    assert_eq!(of_hosts.filter(|it| it.request.verb == Verb::Create).count(), 40);

    // Kubernetes lets every user review its own access.
    let ours = requests.iter().filter(|it| &*it.link == "operator").map(|it| &it.request);
    let used = ours.filter(|it| it.resource != "selfsubjectaccessreviews").map(|it| {
        let subresource =
            it.subresource.as_ref().map(|name| format!("/{name}")).unwrap_or_default();
        format!("{:?} {} {}{subresource}", it.verb, it.group, it.resource).to_lowercase()
    });
    let mut granted = BTreeSet::new();
    for rule in manifest::<Role>().rules.unwrap() {
        let group = rule.api_groups.unwrap().concat();
        for resource in rule.resources.unwrap() {
            granted.extend(rule.verbs.iter().map(|verb| format!("{verb} {group} {resource}")));
        }
    }
    assert_eq!(BTreeSet::from_iter(used), granted);
}

#[tokio::test(start_paused = true)]
async fn it_serves_its_health_its_metrics_and_its_explanations() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let (server, metrics) = (ApiServer::new(), recorder.handle());
    resize(&Api::namespaced(server.client(), "lab"), LIMIT + 1).await;
    let link = server.link("operator");
    let process = Process::start(link.client(), "lab", "a", 60 * MINUTE);
    let get = async |path| process.get(&metrics, path).await;
    assert_eq!((get("/healthz").await.0, get("/readyz").await.0), (200, 503));

    sleep(MINUTE).await;
    assert_eq!(
        get("/readyz").await,
        (200, "hosts: synced, leading\npools: synced, leading\n".into())
    );
    let waiter = get("/explain/hosts/lab/host-0004").await.1;
    assert!(waiter.contains("in line for the limit \"provisioning\""), "{waiter}");
    assert!(get("/explain").await.1.contains("Host lab/host-0004"));
    assert_eq!(get("/explain/hosts/lab/unknown").await.0, 404);
    let text = get("/metrics").await.1;
    assert!(text.contains("leader_election_master_status{name=\"host-operator\"} 1\n"), "{text}");
    assert!(text.contains("controller_runtime_reconcile_errors_total{controller=\"pools\"} 0\n"));

    link.intercept(|it| (it.resource == "hostpools").then_some(Fault::Refuse(403)));
    link.break_watches();
    sleep(MINUTE).await;
    assert_eq!((get("/healthz").await.0, get("/readyz").await.0), (200, 503));
    sleep(10 * MINUTE).await;
    assert_eq!(get("/healthz").await.0, 503);
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn it_works_under_exactly_its_role() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.namespace("example").await;
    let (admin, name, post) = (&namespace.client, &namespace.name, PostParams::default());
    install::<HostPool>(admin.clone()).await.unwrap();
    namespace.api::<ServiceAccount>().create(&post, &manifest()).await.unwrap();
    namespace.api::<Role>().create(&post, &manifest()).await.unwrap();
    namespace.api::<RoleBinding>().create(&post, &manifest()).await.unwrap();
    let deployment = namespace.api::<Deployment>().create(&post, &manifest()).await.unwrap();
    let account = deployment.spec.unwrap().template.spec.unwrap().service_account_name.unwrap();

    let mut config = cluster.config().await;
    config.auth_info.impersonate = Some(format!("system:serviceaccount:{name}:{account}"));
    let client = Client::try_from(config).unwrap();
    let pools = Api::<HostPool>::namespaced(client.clone(), name);
    eventually("the Role is in force", async || pools.list(&Default::default()).await.is_ok())
        .await;
    assert!(pools.get_opt("host").await.is_err(), "it may do no more");

    let first = Process::start(client.clone(), name, "first", Duration::from_millis(100));
    resize(&namespace.api(), 12).await;
    eventually("the pool has grown", async || has_settled_at(admin, name, 12).await).await;
    let second = Process::start(client, name, "second", Duration::ZERO);
    first.shut_down().await;
    resize(&namespace.api(), 5).await;
    eventually("the pool has shrunk", async || has_settled_at(admin, name, 5).await).await;
    assert!(second.handles.iter().all(|it| it.health().is_ready()));
    second.shut_down().await;
    assert_eq!(count_events(admin, name, "Ready").await, 2);
    assert_eq!(count_events(admin, name, "Released").await, 7);
}
