//! The hand-over watermarks in version 1 of the stored format. Running clusters hold them, so no expectation
//! here may change.

use std::convert::Infallible;
use std::future::ready;

use k8s_openapi::api::coordination::v1::Lease;
use keylane_kube::replicas::Election;
use keylane_kube::testing::ApiServer;
use keylane_kube::{ControllerBuilder, Source};
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::advance;

use crate::election::TERM;
use crate::format::{lease, plant};
use crate::probe::{Probe, builder, builder_for};
use crate::server::{Namespace, linked_replica};
use crate::support::{Host, eventually};
use crate::{LEASE, leases, namespace, replica};

on_both_servers! {
    a_terms_watermark_divides_the_deletes_and_is_left_anew,
    so_does_each_named_watermark_and_no_other_is_passed_on,
    so_do_the_watermarks_of_shards,
    a_list_of_namespaces_leaves_a_digest,
    an_owner_with_no_last_runs_passes_no_watermark_on,
    a_controller_that_began_its_term_alone_leaves_no_stale_watermark,
}

const SHARDS: &str = "hosts.shards";
const NO_MEMBERS: &str = r#"{"members":{}}"#;

/// The digest is the start of the SHA-256 of [`NO_MEMBERS`].
fn for_each_shard(watermark: u64) -> Value {
    let watermarks = Value::from_iter((0..256).map(|shard| (shard.to_string(), watermark)));
    json!({"notes": watermarks, "digest": "d8a46f5e5e6892e7"})
}

fn path(namespace: &Namespace) -> String {
    format!("/apis/keylane.example/v1/namespaces/{}/hosts", namespace.name)
}

/// A controller with last runs.
struct Cleaner {
    probe: Probe,
    cleaned: UnboundedReceiver<String>,
}

impl Cleaner {
    fn start(builder: ControllerBuilder<Host>) -> Self {
        let (clean, cleaned) = unbounded_channel();
        let probe = Probe::start(builder.on_delete(move |host| {
            _ = clean.send(host.name_any());
            ready(Ok::<_, Infallible>(()))
        }));
        Self { probe, cleaned }
    }

    /// Returns the last runs that it has made.
    async fn shut_down(mut self) -> Vec<String> {
        self.probe.shut_down().await;
        std::iter::from_fn(|| self.cleaned.try_recv().ok()).collect()
    }
}

/// Deletes `first` and then `second`, and keeps `kept`. Returns a version from before each delete.
async fn delete_two(namespace: &Namespace) -> [u64; 2] {
    let mut versions = Vec::new();
    for name in ["first", "second"] {
        versions.push(version(&namespace.create_host(name, "node").await));
        namespace.hosts().delete(name, &Default::default()).await.unwrap();
    }
    namespace.create_host("kept", "node").await;
    versions.try_into().unwrap()
}

/// Waits until each has taken over, and has seen one more host come. Returns that one's version.
async fn until_at_work(namespace: &Namespace, cleaners: &mut [&mut Cleaner]) -> u64 {
    for cleaner in cleaners.iter_mut() {
        while cleaner.probe.next_run().await.host.name_any() != "kept" {}
    }
    let latest = namespace.create_host("latest", "node").await;
    for cleaner in cleaners {
        while cleaner.probe.next_run().await.host.name_any() != "latest" {}
    }
    version(&latest)
}

fn version(host: &Host) -> u64 {
    host.resource_version().unwrap().parse().unwrap()
}

async fn plant_vacated(namespace: &Namespace, name: &str, data: &str, extra: Value) {
    let mut lease = lease(name, "1", data, json!({}));
    lease["metadata"]["annotations"]["keylane/extra"] = extra.to_string().into();
    plant(namespace, lease).await;
}

async fn plant_term(namespace: &Namespace, extra: Value) {
    plant_vacated(namespace, TERM, r#"{"key":"leader"}"#, extra).await;
}

async fn extra(namespace: &Namespace, name: &str) -> Value {
    let lease: Lease = namespace.api().get(name).await.unwrap();
    assert_eq!(lease.annotations()["keylane/format"], "1");
    lease.annotations()["keylane/extra"].parse().unwrap()
}

async fn a_terms_watermark_divides_the_deletes_and_is_left_anew() {
    let namespace = namespace().await;
    let [_, before_second] = delete_two(&namespace).await;
    plant_term(&namespace, json!({"note": before_second})).await;
    let mut leader =
        Cleaner::start(builder(&namespace).leader_election(&replica(&namespace), "hosts"));
    let latest = until_at_work(&namespace, &mut [&mut leader]).await;
    assert_eq!(leader.shut_down().await, ["second"]);
    assert_eq!(extra(&namespace, TERM).await, json!({"note": latest}));
}

async fn so_does_each_named_watermark_and_no_other_is_passed_on() {
    let namespace = namespace().await;
    let [before_first, before_second] = delete_two(&namespace).await;
    let path = path(&namespace);
    let selected = format!("{path} !ignored metadata.name!=ignored");
    let watermarks = json!({&path: before_first, &selected: before_second, "/api/v1/pods": 1});
    plant_term(&namespace, json!({"note": 1, "notes": watermarks})).await;

    let election = Election::new(&replica(&namespace), "hosts");
    let selectors = Config::default().labels("!ignored").fields("metadata.name!=ignored");
    let [mut all, mut some] = [Config::default(), selectors].map(|config| {
        Cleaner::start(builder_for(Source::new(namespace.hosts(), config)).elected_by(&election))
    });
    let latest = until_at_work(&namespace, &mut [&mut all, &mut some]).await;
    let mut cleaned = all.shut_down().await;
    cleaned.sort();
    assert_eq!(cleaned, ["first", "second"]);
    assert_eq!(some.shut_down().await, ["second"]);
    assert_eq!(extra(&namespace, TERM).await, json!({"notes": {path: latest, selected: latest}}));
}

async fn so_do_the_watermarks_of_shards() {
    let namespace = namespace().await;
    let [_, before_second] = delete_two(&namespace).await;
    plant_vacated(&namespace, SHARDS, NO_MEMBERS, for_each_shard(before_second)).await;
    let mut member = Cleaner::start(builder(&namespace).sharded(&replica(&namespace), "hosts"));
    let latest = until_at_work(&namespace, &mut [&mut member]).await;
    assert_eq!(member.shut_down().await, ["second"]);
    assert_eq!(extra(&namespace, SHARDS).await, for_each_shard(latest));
}

async fn a_list_of_namespaces_leaves_a_digest() {
    let namespace = namespace().await;
    let names = [&namespace.name, "empty"];
    let source = Source::in_namespaces(namespace.hosts(), Config::default(), names).unwrap();
    // It follows the objects for a third of its lease duration before it stands.
    let replica = replica(&namespace).lease_duration(LEASE);
    let mut leader = Cleaner::start(builder_for(source).leader_election(&replica, "hosts"));
    delete_two(&namespace).await;
    until_at_work(&namespace, &mut [&mut leader]).await;
    leader.shut_down().await;

    let hashes = namespace.hosts().list(&Default::default()).await.unwrap().into_iter().map(|it| {
        let name = format!("{}/{}/{}", namespace.name, it.name_any(), it.uid().unwrap());
        u64::from_be_bytes(Sha256::digest(name)[..8].try_into().unwrap()) % (1 << 62)
    });
    let digest = hashes.fold(0, |digest, hash| digest ^ hash);
    assert_eq!(extra(&namespace, TERM).await, json!({"note": (1 << 62) + digest}));
}

/// It may build the successor of a deleted object, after which that one must have no last run.
async fn an_owner_with_no_last_runs_passes_no_watermark_on() {
    let namespace = namespace().await;
    let ([watermark, _], replica) = (delete_two(&namespace).await, replica(&namespace));
    plant_term(&namespace, json!({"note": watermark})).await;
    plant_vacated(&namespace, SHARDS, NO_MEMBERS, for_each_shard(watermark)).await;
    let elected = builder(&namespace).leader_election(&replica, "hosts");
    for builder in [elected, builder(&namespace).sharded(&replica, "hosts")] {
        let mut owner = Probe::start(builder);
        owner.next_run().await;
        owner.shut_down().await;
    }
    for lease in leases(&namespace).await {
        assert_eq!(lease.annotations().get("keylane/extra"), None, "{}", lease.name_any());
    }
}

async fn a_controller_that_began_its_term_alone_leaves_no_stale_watermark() {
    let namespace = namespace().await;
    let [watermark, _] = delete_two(&namespace).await;
    plant_term(&namespace, json!({"notes": {path(&namespace): watermark}})).await;
    let election = Election::new(&replica(&namespace), "hosts");
    let mut early = Cleaner::start(builder(&namespace).elected_by(&election));
    early.probe.next_run().await;

    let source = Source::new(namespace.hosts(), Config::default().labels("!ignored"));
    let mut late = Cleaner::start(builder_for(source).elected_by(&election));
    let latest = until_at_work(&namespace, &mut [&mut late]).await;
    early.shut_down().await;
    late.shut_down().await;
    let watermarks = json!({format!("{} !ignored", path(&namespace)): latest});
    assert_eq!(extra(&namespace, TERM).await, json!({"notes": watermarks}));
}

#[tokio::test(start_paused = true)]
async fn a_watermark_outlasts_a_lease_that_runs_out_during_the_take_over_and_comes_back() {
    for is_sharded in [false, true] {
        let server = ApiServer::new();
        let namespace = Namespace::on(&server);
        let [_, watermark] = delete_two(&namespace).await;
        plant_term(&namespace, json!({"note": watermark})).await;
        plant_vacated(&namespace, SHARDS, NO_MEMBERS, for_each_shard(watermark)).await;
        let planted = leases(&namespace).await;

        let (replica, far) = (linked_replica(&server, "pod").0, server.link("far"));
        far.set_round_trip(LEASE / 15);
        let hosts = Api::namespaced(far.client(), &namespace.name);
        let builder = builder_for(Source::new(hosts, Config::default()));
        let mut owner = Cleaner::start(if is_sharded {
            builder.sharded(&replica, "hosts")
        } else {
            builder.leader_election(&replica, "hosts")
        });
        eventually("it has the Lease", async || leases(&namespace).await != planted).await;
        assert!(owner.probe.runs.is_empty());
        advance(LEASE).await;
        until_at_work(&namespace, &mut [&mut owner]).await;
        assert_eq!(owner.shut_down().await, ["second"], "sharded: {is_sharded}");
    }
}
