//! Real processes on a real API server, killed, paused and added while they work. Run with
//! `keylane-kube/test-cluster --test replicas`; `RUST_LOG=warn` shows what the replicas log.

#![cfg(unix)]

#[path = "replicas/audit.rs"]
mod audit;
#[path = "replicas/operator.rs"]
mod operator;
#[path = "replicas/process.rs"]
mod process;
#[path = "replicas/state.rs"]
mod state;
mod support;

use std::ops::Range;
use std::time::Duration;

use audit::Records;
use futures::{StreamExt, stream};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Patch, PatchParams};
use kube::{Api, CustomResourceExt, ResourceExt};
use operator::{Mode, Order, Settings};
use process::{Process, become_replica_if_spawned, order_all, take};
use serde_json::json;
use state::{data, one_of_provisioning, until_divided_among, writer};
use support::{Cluster, Host, Namespace, eventually};

const LIMIT: usize = 20;

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn shards_and_the_limit_hold_through_a_kill_a_join_a_pause_and_a_server_restart() {
    become_replica_if_spawned().await;
    let mut cluster = Cluster::private().await;
    let (namespace, settings) = prepare(&cluster, Mode::Sharded).await;
    let mut fleet = Vec::from(["a", "b", "c"].map(|name| Process::spawn(name, &settings)));
    until_divided_among(&namespace, &["a", "b", "c"]).await;

    // Hosts come in waves, so that every fault meets work, however fast or slow the machine is.
    create_hosts(&namespace, 0..300).await;
    let orphan = one_of_provisioning(&namespace, LIMIT).await;
    let killed = take(&mut fleet, writer(&orphan).unwrap());
    killed.signal("KILL").await;
    order_all(&mut fleet, Order::Finish).await;
    until_divided_among(&namespace, &names(&fleet)).await;

    create_hosts(&namespace, 300..400).await;
    fleet.push(Process::spawn("d", &settings));
    fleet[2].order(Order::Finish).await;
    until_divided_among(&namespace, &names(&fleet)).await;
    create_hosts(&namespace, 400..550).await;

    let mut paused = fleet.remove(0);
    let stalled = pause_before_a_write(&mut paused, &namespace, 550..700).await;
    until_divided_among(&namespace, &names(&fleet)).await;
    resume_once_replaced(&mut paused, &namespace, 700).await;
    let paused_name = paused.name.clone();
    fleet.push(paused);
    until_divided_among(&namespace, &names(&fleet)).await;

    create_hosts(&namespace, 700..950).await;
    cluster.stop_api_server().await;
    // Long enough for every replica to lose its shards.
    tokio::time::sleep(settings.lease_duration).await;
    cluster.start_api_server().await;
    create_hosts(&namespace, 950..1000).await;
    namespace.wait_until_ready(1000).await;
    until_divided_among(&namespace, &names(&fleet)).await;
    eventually("no slot is left in use", async || {
        data(&namespace.api::<Lease>().get("hosts.limit").await.unwrap())["slots"] == json!({})
    })
    .await;
    order_all(&mut fleet, Order::ShutDown).await;

    let records = Records::read(&namespace).await;
    records.assert_fenced_off(&paused_name, &stalled);
    records.assert_peak_provisioning_is(LIMIT);
    records.assert_only_shard_owners_wrote();
    records.assert_all_ended_ready(1000);
    assert_eq!(records.writers(), ["a", "b", "c", "d"].into());
    let writers = records.writers_of(&orphan.name_any());
    assert!(writers[0] == killed.name && writers[1] != killed.name, "{writers:?}");
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn one_leader_keeps_the_limit_through_a_kill_a_pause_and_a_hand_over() {
    become_replica_if_spawned().await;
    let cluster = Cluster::shared().await;
    let (namespace, settings) = prepare(&cluster, Mode::Leader).await;
    let mut fleet = Vec::from(["a", "b", "c"].map(|name| Process::spawn(name, &settings)));

    create_hosts(&namespace, 0..100).await;
    let orphan = one_of_provisioning(&namespace, LIMIT).await;
    let killed = take(&mut fleet, writer(&orphan).unwrap());
    killed.signal("KILL").await;
    order_all(&mut fleet, Order::Finish).await;
    namespace.wait_until_ready(100).await;

    let adopted = namespace.hosts().get(&orphan.name_any()).await.unwrap();
    let mut paused = take(&mut fleet, writer(&adopted).unwrap());
    let stalled = pause_before_a_write(&mut paused, &namespace, 100..150).await;
    resume_once_replaced(&mut paused, &namespace, 150).await;

    // The paused one stood by again, and now is the only one left to lead.
    create_hosts(&namespace, 150..200).await;
    order_all(&mut fleet, Order::ShutDown).await;
    create_hosts(&namespace, 200..250).await;
    namespace.wait_until_ready(250).await;

    let records = Records::read(&namespace).await;
    records.assert_fenced_off(&paused.name, &stalled);
    records.assert_peak_provisioning_is(LIMIT);
    records.assert_only_leaders_wrote();
    records.assert_all_ended_ready(250);
    assert_eq!(records.writers_of("host-0249"), [&paused.name; 2]);
}

async fn prepare(cluster: &Cluster, mode: Mode) -> (Namespace, Settings) {
    refuse_older_tokens(cluster).await;
    let namespace = cluster.namespace("replicas").await;
    let settings = Settings {
        kubeconfig: cluster.kubeconfig(),
        namespace: namespace.name.clone(),
        mode,
        limit: LIMIT,
        lease_duration: Duration::from_secs(10),
        provisioning_time: Duration::from_millis(200),
        call_time: Duration::ZERO,
    };
    (namespace, settings)
}

/// Gives `Host` the validation rule that the guide shows, and waits until it is in force.
async fn refuse_older_tokens(cluster: &Cluster) {
    let rule = "!has(oldSelf.fencingToken) || \
                (has(self.fencingToken) && self.fencingToken >= oldSelf.fencingToken)";
    let mut definition = serde_json::to_value(Host::crd()).unwrap();
    let schema = &mut definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    schema["properties"]["status"]["x-kubernetes-validations"] = json!([{"rule": rule}]);
    let (probes, params) = (cluster.namespace("probe").await, PatchParams::default());
    let definitions = Api::<CustomResourceDefinition>::all(probes.client.clone());
    definitions.patch(Host::crd_name(), &params, &Patch::Merge(definition)).await.unwrap();

    probes.create_host("probe", "node").await;
    let sign = async |token: u64| {
        let status = Patch::Merge(json!({"status": {"fencingToken": token}}));
        probes.hosts().patch_status("probe", &params, &status).await
    };
    eventually("an older token is refused", async || {
        sign(2).await.is_ok()
            && matches!(sign(1).await, Err(kube::Error::Api(refusal)) if refusal.code == 422)
    })
    .await;
}

async fn create_hosts(namespace: &Namespace, numbers: Range<usize>) {
    let create = async |n| drop(namespace.create_host(&format!("host-{n:04}"), "node").await);
    stream::iter(numbers).for_each_concurrent(8, create).await;
}

/// Pauses `replica` when it has admitted a host and is about to write. Returns that host.
async fn pause_before_a_write(
    replica: &mut Process,
    namespace: &Namespace,
    new_hosts: Range<usize>,
) -> String {
    replica.order(Order::Stall).await;
    let pause = async {
        let host = replica.report("stalled").await;
        replica.signal("STOP").await;
        host
    };
    tokio::join!(pause, create_hosts(namespace, new_hosts)).0
}

/// A fence stops a write only after a newer one. So this waits for the others to do all the work.
async fn resume_once_replaced(replica: &mut Process, namespace: &Namespace, hosts: usize) {
    namespace.wait_until_ready(hosts).await;
    replica.signal("CONT").await;
    replica.order(Order::Resume).await;
    replica.report("answered").await;
}

fn names(fleet: &[Process]) -> Vec<&str> {
    fleet.iter().map(|process| &*process.name).collect()
}
