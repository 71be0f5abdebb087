//! What an operator builds on, each case on the real server and on the one in memory.

mod deletion;
mod faults;
mod own_writes;
mod sources;
mod stale_caches;
mod steering;
mod together;

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use keylane_kube::{Action, Controller, ControllerBuilder, ObjectKey, Source};
use kube::api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::runtime::watcher::Config;
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};

use crate::log::{Log, Running, succeed};
use crate::support::{Host, HostSpec, eventually};

const HOUR: Duration = Duration::from_secs(3600);

async fn with_hosts(client: &Client, namespace: &str, count: usize) -> Api<Host> {
    let hosts = Api::namespaced(client.clone(), namespace);
    let create = async |number| create(&hosts, &format!("host-{number}")).await;
    stream::iter(0..count).map(create).buffered(16).count().await;
    hosts
}

async fn create(hosts: &Api<Host>, name: &str) -> Host {
    hosts.create(&PostParams::default(), &Host::new(name, HostSpec::default())).await.unwrap()
}

async fn patch(hosts: &Api<Host>, name: &str, patch: Value) -> Host {
    hosts.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.unwrap()
}

async fn delete(hosts: &Api<Host>, name: &str) {
    hosts.delete(name, &DeleteParams::default()).await.unwrap();
}

/// These cases use the status's `failures` as a plain counter.
fn count_of(host: &Host) -> u32 {
    host.status.as_ref().map_or(0, |status| status.failures)
}

async fn count_up(hosts: &Api<Host>, host: &Host) -> kube::Result<Host> {
    let status = Patch::Merge(json!({"status": {"failures": count_of(host) + 1}}));
    hosts.patch_status(&host.name_any(), &PatchParams::default(), &status).await
}

fn child_of(host: &Host) -> ConfigMap {
    let owner_references = Some(Vec::from_iter(host.controller_owner_ref(&())));
    let metadata =
        ObjectMeta { name: Some(host.name_any()), owner_references, ..Default::default() };
    ConfigMap { metadata, ..Default::default() }
}

fn controller(hosts: &Api<Host>) -> ControllerBuilder<Host> {
    Controller::builder(hosts.clone(), Config::default())
}

/// A controller whose objects wait an hour after their first failure.
fn slow_to_retry(builder: ControllerBuilder<Host>) -> ControllerBuilder<Host> {
    builder.queue(|queue| queue.backoff(keylane::Backoff::exponential(HOUR, HOUR)))
}

impl Running {
    /// Waits until the controller has dealt with every write to a host so far. A watch keeps their
    /// order, so it is enough that the store has a later one.
    async fn catch_up(&self, hosts: &Api<Host>, marker: &str) {
        let key = ObjectKey::of(&create(hosts, marker).await);
        let is_stored = || self.handle.find(key.namespace(), marker).is_some();
        eventually("the controller has caught up", async || is_stored() && self.is_quiet()).await;
    }
}
