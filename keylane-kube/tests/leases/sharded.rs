//! A controller with sharding.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use keylane_kube::replicas::Replica;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::link::Link;
use crate::probe::{Probe, builder};
use crate::server::Namespace;
use crate::support::{Host, Phase, eventually};
use crate::{SHORT, leases, namespace, replica};

on_both_servers! {
    a_replica_that_shuts_down_keeps_only_the_shard_that_it_is_still_working_in,
    a_reconcile_that_is_cut_off_is_cancelled_and_made_again,
    each_deleted_object_gets_its_last_run_on_one_replica,
}

fn member(namespace: &Namespace, replica: Replica) -> Probe {
    Probe::start(builder(namespace).sharded(&replica, "hosts"))
}

/// How many shards each member has.
async fn shares(namespace: &Namespace) -> Vec<usize> {
    let leases = leases(namespace).await;
    let Some(roster) = leases.iter().find(|lease| lease.name_any() == "hosts.shards") else {
        return Vec::new();
    };
    let data: serde_json::Value = roster.annotations()["keylane/data"].parse().unwrap();
    let members = data["members"].as_object().unwrap().values();
    members.map(|member| member["shards"].as_array().unwrap().len()).collect()
}

async fn until_divided_among(namespace: &Namespace, members: usize) {
    eventually("the shards are divided", async || {
        let shares = shares(namespace).await;
        shares.len() == members && !shares.contains(&0) && shares.iter().sum::<usize>() == 256
    })
    .await;
}

async fn a_replica_that_shuts_down_keeps_only_the_shard_that_it_is_still_working_in() {
    let namespace = namespace().await;
    namespace.create_hosts(40, |_| "node".into()).await;
    let mut old = member(&namespace, replica(&namespace));
    let slow = old.next_run().await;
    old.runs.close();
    while old.runs.try_recv().is_ok() {}
    let mut new = member(&namespace, replica(&namespace));
    old.handle.shutdown();

    // This also pins the key that decides an object's shard.
    let shard = |host: &Host| Sha256::digest(format!("{}/{}", namespace.name, host.name_any()))[0];
    let hosts = namespace.hosts().list(&ListParams::default()).await.unwrap();
    let elsewhere = hosts.iter().filter(|host| shard(host) != shard(&slow.host)).count();
    for _ in 0..elsewhere {
        assert_ne!(shard(&new.next_run().await.host), shard(&slow.host));
    }
    eventually("one shard is left", async || shares(&namespace).await.contains(&1)).await;
    assert!(new.runs.is_empty() && !slow.was_cancelled());

    let (kept, token) = (shard(&slow.host), slow.token());
    drop(slow);
    let moved = new.next_run().await;
    assert!(shard(&moved.host) == kept && moved.token() > token);
    old.shut_down().await;
    assert_eq!(shares(&namespace).await, [256]);
}

async fn a_reconcile_that_is_cut_off_is_cancelled_and_made_again() {
    let namespace = namespace().await;
    namespace.create_host("host", "node").await;
    let link = Link::new(&namespace);
    let mut only = member(&namespace, link.replica().lease_duration(SHORT));
    let first = only.next_run().await;
    link.set_cut(true);
    eventually("the reconcile is cancelled", async || first.was_cancelled()).await;
    link.set_cut(false);
    assert!(only.next_run().await.token() > first.token());
}

async fn each_deleted_object_gets_its_last_run_on_one_replica() {
    let namespace = namespace().await;
    let last_runs = Arc::new(Mutex::new(BTreeMap::<String, u32>::new()));
    let probes = [(); 2].map(|()| {
        let last_runs = last_runs.clone();
        let count = move |host: Arc<Host>| {
            *last_runs.lock().entry(host.name_any()).or_default() += 1;
            std::future::ready(Ok::<_, Infallible>(()))
        };
        Probe::start_idle(
            builder(&namespace).sharded(&replica(&namespace), "hosts").on_delete(count),
        )
    });
    until_divided_among(&namespace, 2).await;
    namespace.create_hosts(30, |_| "node".into()).await;
    for probe in &probes {
        probe.until_store_has(30, Phase::New).await;
    }

    let (params, all) = (DeleteParams::default(), ListParams::default());
    namespace.hosts().delete_collection(&params, &all).await.unwrap();
    for probe in &probes {
        probe.until_store_has(0, Phase::New).await;
        let is_idle = || probe.handle.stats().ready + probe.handle.stats().running == 0;
        eventually("the last runs are over", async || is_idle()).await;
    }
    assert_eq!(last_runs.lock().values().copied().collect::<Vec<_>>(), [1; 30]);
}
