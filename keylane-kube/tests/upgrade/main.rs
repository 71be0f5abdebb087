//! A rolling update from the last release to today's code and back, with real processes of both on a real
//! API server. Run with `keylane-kube/test-cluster --test upgrade`.

#![cfg(unix)]

mod release;
mod replica;
#[path = "../support/mod.rs"]
mod support;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, PostParams};
use serde_json::json;
use tokio::process::{Child, Command};

use self::replica::{ENDLESS, LIMIT, ROLE, Settings, become_replica_if_spawned};
use self::support::{Cluster, Host, HostSpec, Namespace, PATIENCE, eventually, peak_provisioning};

const TERM: &str = "hosts.term.4d5b660943625c0af95e935e7bb6fcbb803a79eaff63cd5c0a62d6627cc06733";

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn an_election_is_handed_from_the_last_release() {
    roll(false, Way::Forward).await;
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn shards_and_a_cluster_limit_are_handed_from_the_last_release() {
    roll(true, Way::Forward).await;
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn an_election_is_handed_back() {
    roll(false, Way::Back).await;
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn shards_and_a_cluster_limit_are_handed_back() {
    roll(true, Way::Back).await;
}

/// The release knows neither digests nor named watermarks.
#[tokio::test]
#[ignore = "needs test-cluster"]
async fn the_release_leads_after_watermarks_that_it_does_not_know() {
    let cluster = Cluster::shared().await;
    for extra in [r#"{"note":7223648363770455471}"#, r#"{"notes":{"/api/v1/pods":1}}"#] {
        let namespace = cluster.namespace("upgrade").await;
        let annotations = json!({
            "keylane/format": "1",
            "keylane/data": r#"{"key":"leader"}"#,
            "keylane/extra": extra,
        });
        let labels = json!({"keylane/name": "hosts", "keylane/kind": "term"});
        let term =
            json!({"metadata": {"name": TERM, "labels": labels, "annotations": annotations}});
        let (leases, term) = (namespace.api::<Lease>(), serde_json::from_value(term).unwrap());
        leases.create(&PostParams::default(), &term).await.unwrap();

        let journal = Journal::create(cluster.kubeconfig().with_file_name(&namespace.name));
        let settings = Settings {
            name: "old".into(),
            kubeconfig: cluster.kubeconfig(),
            namespace: namespace.name.clone(),
            journal: journal.0.clone(),
            is_sharded: false,
            is_tracked: true,
        };
        let old = spawn(&release::PROGRAM, &settings);
        namespace.create_host("host", "node").await;
        journal.until("old", "end", 1).await;
        namespace.hosts().delete("host", &DeleteParams::default()).await.unwrap();
        journal.until("old", "cleaned", 1).await;
        stop(old).await;

        // What it leaves is a version of its own, with nothing of what it found.
        let left = &leases.get(TERM).await.unwrap();
        let version: u64 = left.resource_version().unwrap().parse().unwrap();
        let left: BTreeMap<String, u64> =
            serde_json::from_str(&left.annotations()["keylane/extra"]).unwrap();
        assert!(left.len() == 1 && left["note"] < version, "{left:?}");
    }
}

enum Way {
    Forward,
    Back,
}

async fn roll(is_sharded: bool, way: Way) {
    become_replica_if_spawned().await;
    let (released, today) = (&*release::PROGRAM, &std::env::current_exe().unwrap());
    let (old, new) = match way {
        Way::Forward => (released, today),
        Way::Back => (today, released),
    };
    let cluster = Cluster::shared().await;
    let namespace = cluster.namespace("upgrade").await;
    let journal = Journal::create(cluster.kubeconfig().with_file_name(&namespace.name));
    let start = async |program: &Path, name: &str| {
        let settings = Settings {
            name: name.to_owned(),
            kubeconfig: cluster.kubeconfig(),
            namespace: namespace.name.clone(),
            journal: journal.0.clone(),
            is_sharded,
            is_tracked: name.ends_with('a'),
        };
        let process = spawn(program, &settings);
        journal.until(name, "ready", 1).await;
        process
    };

    // Half of the slots are held through the whole update, and the user keeps the others busy.
    let (old_a, old_b) = (start(old, "old-a").await, start(old, "old-b").await);
    hold_slots(&namespace, "kept", LIMIT / 2).await;
    let is_done = Cell::new(false);
    let update = async {
        journal.until("old", "cleaned", 20).await;
        let new_a = start(new, "new-a").await;
        if is_sharded {
            journal.until("new-a", "cleaned", 5).await;
            journal.until("new-a", "lock", 10).await;
            journal.until("old", "lock", 10 + journal.count("old", "lock")).await;
        }
        stop(old_a).await;
        journal.until("", "cleaned", 20 + journal.count("", "cleaned")).await;
        let new_b = start(new, "new-b").await;
        stop(old_b).await;
        journal.until("new", "cleaned", 20 + journal.count("new", "cleaned")).await;
        is_done.set(true);
        (new_a, new_b)
    };
    let ((new_a, new_b), deleted) = tokio::join!(update, churn(&namespace, &journal, &is_done));

    // No slot has leaked if all of them can be had again.
    eventually("each deleted host has had its last run", async || {
        journal.count("", "cleaned") >= deleted.len()
    })
    .await;
    hold_slots(&namespace, "last", LIMIT - LIMIT / 2).await;
    tokio::join!(stop(new_a), stop(new_b));
    assert_eq!(peak_provisioning(&namespace.history().await), LIMIT, "the most hosts at once");
    journal.assert_one_run_at_a_time();
    journal.assert_one_last_run_each(&deleted);
    let [by_old, by_new] = ["old", "new"].map(|release| journal.count(release, "cleaned"));
    println!("{} deletes: {by_old} last runs by the old code, {by_new} by the new", deleted.len());
}

fn spawn(program: &Path, settings: &Settings) -> Child {
    // The harness names each thread after its test. The released replica ignores the arguments.
    let test = std::thread::current().name().unwrap().to_owned();
    Command::new(program)
        .args([&test, "--exact", "--include-ignored", "--nocapture"])
        .env(ROLE, serde_json::to_string(settings).unwrap())
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

/// Waiting for a process closes its input, which shuts it down.
async fn stop(mut process: Child) {
    let exit = tokio::time::timeout(PATIENCE, process.wait()).await;
    assert!(exit.expect("the replica exits").unwrap().success());
}

async fn hold_slots(namespace: &Namespace, prefix: &str, count: usize) {
    let hosts = namespace.hosts();
    for number in 0..count {
        let spec = HostSpec { image: ENDLESS.into(), ..Default::default() };
        let name = format!("{prefix}-{number}");
        hosts.create(&PostParams::default(), &Host::new(&name, spec)).await.unwrap();
        eventually(&format!("{name} has a slot"), async || {
            hosts.get(&name).await.unwrap().is_provisioning()
        })
        .await;
    }
}

/// Keeps a few dozen hosts in being, and deletes one every 50 ms, in whatever phase it is. A host
/// that was never reconciled is owed no last run, so those are spared. Returns the deleted ones.
async fn churn(namespace: &Namespace, journal: &Journal, is_done: &Cell<bool>) -> BTreeSet<String> {
    let (hosts, mut created, mut deleted) = (namespace.hosts(), 0, BTreeSet::new());
    while !is_done.get() {
        let living = hosts.list_metadata(&ListParams::default()).await.unwrap().items;
        if living.len() < 60 {
            for _ in 0..2 {
                namespace.create_host(&format!("host-{created}"), "node").await;
                created += 1;
            }
        }
        let steps = journal.steps();
        let reconciled = BTreeSet::from_iter(steps.iter().map(|step| &step.host));
        let names = living.iter().map(ResourceExt::name_any);
        let candidates =
            Vec::from_iter(names.filter(|it| it.starts_with("host") && reconciled.contains(it)));
        if let Some(name) = fastrand::choice(candidates) {
            hosts.delete(&name, &DeleteParams::default()).await.unwrap();
            deleted.insert(name);
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    deleted
}

/// What all replicas have done, in order.
struct Journal(PathBuf);

#[derive(Debug)]
struct Step {
    replica: String,
    what: String,
    host: String,
}

impl Journal {
    fn create(path: PathBuf) -> Self {
        std::fs::write(&path, "").unwrap();
        Self(path)
    }

    fn steps(&self) -> Vec<Step> {
        let parse = |line: &str| {
            let mut words = line.strip_suffix('\n')?.split(' ').map(str::to_owned);
            Some(Step { replica: words.next()?, what: words.next()?, host: words.next()? })
        };
        std::fs::read_to_string(&self.0).unwrap().split_inclusive('\n').filter_map(parse).collect()
    }

    /// Of the replicas whose names begin with `prefix`.
    fn count(&self, prefix: &str, what: &str) -> usize {
        self.steps().iter().filter(|it| it.replica.starts_with(prefix) && it.what == what).count()
    }

    async fn until(&self, prefix: &str, what: &str, count: usize) {
        let goal = format!("{prefix}* has noted {what} {count} times");
        eventually(&goal, async || self.count(prefix, what) >= count).await;
    }

    fn assert_one_run_at_a_time(&self) {
        let mut running = BTreeMap::new();
        for step in self.steps() {
            match &*step.what {
                "reconcile" | "last-run" | "lock" => {
                    let rival = running.insert(step.host.clone(), step.replica.clone());
                    assert_eq!(rival, None, "{step:?} began beside another run");
                }
                "end" => assert_eq!(running.remove(&step.host), Some(step.replica)),
                _ => {}
            }
        }
    }

    fn assert_one_last_run_each(&self, deleted: &BTreeSet<String>) {
        let (mut begun, mut cleaned) = (BTreeSet::new(), BTreeSet::new());
        for step in self.steps() {
            match &*step.what {
                "reconcile" => assert!(!begun.contains(&step.host), "{step:?} after the last run"),
                "last-run" => assert!(begun.insert(step.host.clone()), "a second {step:?}"),
                "cleaned" => _ = cleaned.insert(step.host),
                _ => {}
            }
        }
        assert_eq!(cleaned, *deleted);
    }
}
