//! Reads the replicas' state from the server, going by the documented format alone.

use std::collections::BTreeMap;

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::Value;

use crate::support::{Host, Namespace, eventually};

pub fn data(lease: &Lease) -> Value {
    serde_json::from_str(&lease.annotations()["keylane/data"]).unwrap()
}

/// The replica's name, without the random suffix.
pub fn replica_of(holder: &str) -> String {
    holder.split_once('/').unwrap().0.to_owned()
}

/// Each replica's shards.
pub fn roster(lease: &Lease) -> BTreeMap<String, Vec<u8>> {
    let shards = |member: &Value| serde_json::from_value(member["shards"].clone()).unwrap();
    let data = data(lease);
    let members = data["members"].as_object().unwrap();
    members.iter().map(|(id, member)| (replica_of(id), shards(member))).collect()
}

/// Waits until just these replicas divide all the shards, none with less than half its share.
pub async fn until_divided_among(namespace: &Namespace, replicas: &[&str]) {
    eventually(&format!("{replicas:?} divide the shards"), async || {
        let Ok(lease) = namespace.api::<Lease>().get("hosts.shards").await else { return false };
        let roster = roster(&lease);
        let has_share =
            |name: &&str| roster.get(*name).is_some_and(|it| it.len() > 128 / roster.len());
        roster.len() == replicas.len()
            && replicas.iter().all(has_share)
            && roster.values().map(Vec::len).sum::<usize>() == 256
    })
    .await;
}

pub fn writer(host: &Host) -> Option<&str> {
    host.status.as_ref()?.writer.as_deref()
}

/// Waits until `count` hosts are provisioning, and returns one of them.
pub async fn one_of_provisioning(namespace: &Namespace, count: usize) -> Host {
    namespace.wait_for_hosts(count, Host::is_provisioning).await;
    let hosts = namespace.hosts().list(&ListParams::default()).await.unwrap();
    hosts.into_iter().find(Host::is_provisioning).unwrap()
}
