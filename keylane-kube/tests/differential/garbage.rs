//! Deletes from the same graphs of owners on both servers, and compares what is left. On the real
//! one, kube-controller-manager's garbage collector does the work.

use std::path::PathBuf;
use std::process::Stdio;

use fastrand::Rng;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use keylane_kube::testing::ApiServer;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, Resource, ResourceExt};
use serde_json::{from_value, json};
use tokio::process::{Child, Command};

use crate::support::{Cluster, PATIENCE};

const OBJECTS: usize = 8;
const FINALIZER: &str = "keylane.example/held";

/// From where `test-cluster` takes kube-apiserver. It serves no port.
fn start_collector(cluster: &Cluster) -> Child {
    let folder = |name| std::env::var_os(name).map(PathBuf::from);
    let cache = folder("XDG_CACHE_HOME").or(folder("HOME").map(|home| home.join(".cache")));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = folder("KUBEBUILDER_ASSETS").into_iter().chain(std::env::split_paths(&path));
    let mut folders = folders.chain(cache.map(|it| it.join("keylane/kubernetes-1.34/bin")));
    let program =
        folders.find_map(|it| Some(it.join("kube-controller-manager")).filter(|it| it.exists()));
    Command::new(program.expect("kube-controller-manager, beside kube-apiserver or on the PATH"))
        .arg("--kubeconfig")
        .arg(cluster.kubeconfig())
        .args(["--controllers=garbage-collector-controller", "--leader-elect=false"])
        .args(["--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=500"])
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

/// A tree, in which some objects have a finalizer, and some a second owner that is never deleted.
///
/// The real collector works on many objects at once. The outcome would depend on their order if an
/// object had two owners that go, or had dependents and did not block its owner.
async fn create_graph(maps: &Api<ConfigMap>, mut rng: Rng) {
    let create = async |metadata| {
        let map = from_value(json!({"metadata": metadata})).unwrap();
        maps.create(&PostParams::default(), &map).await.unwrap().owner_ref(&()).unwrap()
    };
    let (anchor, mut parents) = (create(json!({"name": "anchor"})).await, Vec::new());
    for number in 0..OBJECTS {
        let is_leaf = number >= OBJECTS / 2;
        let block_owner_deletion = Some(!is_leaf || rng.bool());
        let parent =
            rng.choice(&parents).cloned().map(|it| OwnerReference { block_owner_deletion, ..it });
        let owners =
            Vec::from_iter(parent.into_iter().chain((rng.u8(..6) == 0).then(|| anchor.clone())));
        let finalizers = Vec::from_iter((rng.u8(..4) == 0).then_some(FINALIZER));
        let name = format!("m{number}");
        let created =
            create(json!({"name": name, "ownerReferences": owners, "finalizers": finalizers}))
                .await;
        parents.extend((!is_leaf).then_some(created));
    }
}

/// The first steps delete, and the last ones let go of all that is held.
async fn step(maps: &Api<ConfigMap>, number: usize, mut rng: Rng) {
    if let Some(held) = number.checked_sub(2) {
        let remove = json!([
            {"op": "test", "path": "/metadata/finalizers/0", "value": FINALIZER},
            {"op": "remove", "path": "/metadata/finalizers/0"},
        ]);
        let patch = Patch::<()>::Json(from_value(remove).unwrap());
        _ = maps.patch(&format!("m{held}"), &PatchParams::default(), &patch).await;
    } else {
        let policies =
            [DeleteParams::background(), DeleteParams::foreground(), DeleteParams::orphan()];
        _ = maps.delete(&format!("m{}", rng.usize(..3)), &policies[rng.usize(..3)]).await;
    }
}

async fn summary(maps: &Api<ConfigMap>) -> Vec<String> {
    let describe = |map: &ConfigMap| {
        let owners = Vec::from_iter(map.owner_references().iter().map(|it| &it.name));
        let state = if map.metadata.deletion_timestamp.is_some() { "terminating" } else { "alive" };
        format!("{} is {state}, of {owners:?}, held by {:?}", map.name_any(), map.finalizers())
    };
    maps.list(&ListParams::default()).await.unwrap().iter().map(describe).collect()
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn the_same_objects_are_collected() {
    let cluster = Cluster::private().await;
    let _collector = start_collector(&cluster);
    let trial = async |seed| {
        let (server, mut rng) = (ApiServer::new(), Rng::with_seed(seed));
        server.set_garbage_collection(true);
        let ours = Api::namespaced(server.client(), "lab");
        let theirs = cluster.namespace("garbage").await.api();
        let graph = rng.fork();
        tokio::join!(create_graph(&ours, graph.clone()), create_graph(&theirs, graph));
        // The real collector has to have seen the graph, or it takes an owner to have no dependents.
        wait_for_collector(&theirs).await;
        for number in 0..2 + OBJECTS {
            let (before, rng) = (summary(&ours).await, rng.fork());
            tokio::join!(step(&ours, number, rng.clone()), step(&theirs, number, rng));
            let (expected, deadline) =
                (summary(&ours).await, tokio::time::Instant::now() + PATIENCE);
            loop {
                wait_for_collector(&theirs).await;
                let found = summary(&theirs).await;
                if found == expected {
                    break;
                }
                let is_late = tokio::time::Instant::now() > deadline;
                assert!(
                    !is_late,
                    "seed {seed}, step {number} from {before:#?}\nin memory {expected:#?}\nreally {found:#?}"
                );
            }
        }
    };
    stream::iter(crate::seeds::chosen().unwrap_or(0..24)).for_each_concurrent(4, trial).await;
}

/// It follows one watch, so it has seen all earlier writes once it deletes a new orphan.
async fn wait_for_collector(maps: &Api<ConfigMap>) {
    let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "gone", "uid": "gone"});
    let orphan = json!({"metadata": {"name": "orphan", "ownerReferences": [owner]}});
    maps.create(&PostParams::default(), &from_value(orphan).unwrap()).await.unwrap();
    let is_gone = async || maps.get_opt("orphan").await.unwrap().is_none();
    crate::support::eventually("the garbage collector has caught up", is_gone).await;
}
