//! What it costs to parse a list of 10,000 Pods one by one, against kube's watcher, which parses each page
//! whole.
//!
//! Each contender takes the same 20 pages from memory to a filled store. `cargo bench --bench listing`
//! counts instructions with callgrind, so it needs valgrind.

use std::convert::Infallible;
use std::future::ready;
use std::process::Command;
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use keylane_kube::{Action, Controller, Source, track_writes};
use kube::client::Body;
use kube::runtime::{reflector, watcher};
use kube::{Api, Client};
use serde_json::{Value, json};

const PAGES: usize = 20;
const PAGE_SIZE: usize = 500;

const CONTENDERS: [&str; 4] = [
    "kube's watcher and reflector",
    "a Source, tracked",
    "a Source, untracked",
    "a Source, untracked, with a bad Pod on each page",
];

/// As a Deployment's Pod is once it runs.
fn pod(is_bad: bool) -> Value {
    let time = "2026-01-01T00:00:00Z";
    let condition = |it| json!({"type": it, "status": "True", "lastProbeTime": null, "lastTransitionTime": time});
    let managed = json!({"f:metadata": {"f:generateName": {}, "f:labels": {".": {}, "f:app": {}}}, "f:spec": {
        "f:containers": {"k:{\"name\":\"web\"}": {".": {}, "f:env": {}, "f:image": {}, "f:name": {}, "f:ports": {}}},
        "f:dnsPolicy": {}, "f:restartPolicy": {}, "f:schedulerName": {}, "f:securityContext": {}}});
    let manager = |it| json!({"manager": it, "operation": "Update", "apiVersion": "v1", "time": time, "fieldsType": "FieldsV1", "fieldsV1": managed});
    let env =
        Vec::from_iter((0..5).map(|it| json!({"name": format!("SETTING_{it}"), "value": "on"})));
    let conditions = ["Initialized", "Ready", "ContainersReady", "PodScheduled"].map(condition);
    json!({
        "metadata": {
            "name": "web-NUMBER", "namespace": "shop", "uid": "0b5c1f0e-6d0a-4c57-NUMBER", "resourceVersion": "1NUMBER",
            "creationTimestamp": time, "labels": {"app": "web", "pod-template-hash": "7d9c8b6f5"},
            "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "1", "controller": true}],
            "managedFields": [manager("kube-controller-manager"), manager("kubelet")],
        },
        "spec": {
            "containers": [{
                "name": "web", "image": "registry.example/shop/web:1.2.3", "env": env,
                "ports": [{"containerPort": if is_bad { 1_u64 << 40 } else { 8080 }, "protocol": "TCP"}],
                "resources": {"limits": {"memory": "256Mi"}, "requests": {"cpu": "100m", "memory": "128Mi"}},
                "volumeMounts": [{"name": "settings", "readOnly": true, "mountPath": "/etc/web"}],
                "terminationMessagePath": "/dev/termination-log", "imagePullPolicy": "IfNotPresent",
            }],
            "volumes": [{"name": "settings", "configMap": {"name": "web", "defaultMode": 420}}],
            "restartPolicy": "Always", "dnsPolicy": "ClusterFirst", "nodeName": "node-17", "securityContext": {},
            "tolerations": [{"key": "node.kubernetes.io/not-ready", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}],
        },
        "status": {
            "phase": "Running", "conditions": conditions, "hostIP": "10.0.0.17", "podIP": "10.1.2.3", "startTime": time,
            "containerStatuses": [{
                "name": "web", "state": {"running": {"startedAt": time}}, "ready": true, "restartCount": 0,
                "image": "registry.example/shop/web:1.2.3", "imageID": "a".repeat(90), "containerID": "b".repeat(77),
            }],
        },
    })
}

fn pages(has_bad_pods: bool) -> Vec<String> {
    let [good, bad] = [false, has_bad_pods].map(|is_bad| pod(is_bad).to_string());
    let page = |page: usize| {
        let pod = |it: usize| {
            let text = if it == 0 { &bad } else { &good };
            text.replace("NUMBER", &(page * PAGE_SIZE + it).to_string())
        };
        let items = Vec::from_iter((0..PAGE_SIZE).map(pod)).join(",");
        let next = if page + 1 < PAGES { (page + 1).to_string() } else { String::new() };
        let metadata = json!({"resourceVersion": "999999", "continue": next});
        format!(r#"{{"kind":"PodList","apiVersion":"v1","metadata":{metadata},"items":[{items}]}}"#)
    };
    (0..PAGES).map(page).collect()
}

/// Answers the lists of Pods, and nothing else.
fn client(pages: Vec<String>) -> Client {
    let mut pages = pages.into_iter();
    let serve = move |request: http::Request<Body>| {
        let page = request.uri().path().ends_with("pods").then(|| pages.next()).flatten();
        async {
            let Some(page) = page else { return std::future::pending().await };
            Ok::<_, Infallible>(http::Response::new(Body::from(page.into_bytes())))
        }
    };
    Client::new(tower::service_fn(serve), "shop")
}

/// Callgrind counts only what happens within this.
#[inline(never)]
fn fill_store(contender: usize, pages: Vec<String>) -> usize {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let store = runtime.block_on(async {
        let client = if contender == 1 { track_writes(client(pages)) } else { client(pages) };
        let (pods, config) = (Api::<Pod>::all(client.clone()), watcher::Config::default);
        let store = if contender == 0 {
            let (store, writer) = reflector::store();
            tokio::spawn(reflector(writer, watcher(pods, config())).for_each(|_| ready(())));
            store
        } else {
            // As a related source, so that no reconciles are counted.
            let source = Source::new(pods, config());
            let store = source.store();
            let builder = Controller::builder(Api::<ConfigMap>::all(client), config());
            let controller = builder.watches_source(source, |_| None).build().unwrap();
            tokio::spawn(controller.run(async |_, _| anyhow::Ok(Action::done()), Arc::new(())));
            store
        };
        store.wait_until_ready().await.unwrap();
        store
    });
    // Dropping the store is no part of a list.
    let pods = store.len();
    std::mem::forget((runtime, store));
    pods
}

fn instructions(contender: usize) -> u64 {
    let output = Command::new("valgrind")
        .args([
            "--tool=callgrind",
            "--callgrind-out-file=/dev/null",
            "--toggle-collect=listing::fill_store",
        ])
        .arg(std::env::current_exe().unwrap())
        .arg(contender.to_string())
        .output()
        .expect("valgrind is installed");
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{log}");
    let count = log.lines().find_map(|line| line.split_once("Collected : ")).expect("a count").1;
    count.trim().parse().unwrap()
}

fn main() {
    if let Some(contender) = std::env::args().nth(1).and_then(|it| it.parse().ok()) {
        let bad_pods = if contender == 3 { PAGES } else { 0 };
        assert_eq!(fill_store(contender, pages(bad_pods > 0)), PAGES * PAGE_SIZE - bad_pods);
        return;
    }
    println!("{} Pods of {} bytes each\n", PAGES * PAGE_SIZE, pod(false).to_string().len());
    println!("| From the pages to the store | Instructions | Against kube |\n|---|---|---|");
    let counts = [0, 1, 2, 3].map(instructions);
    for (name, count) in CONTENDERS.iter().zip(counts) {
        let change = 100.0 * (count as f64 / counts[0] as f64 - 1.0);
        println!("| {name} | {} M | {change:+.1}% |", count / 1_000_000);
    }
}
