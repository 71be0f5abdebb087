//! Against a real API server.

mod limit;
mod memory;
mod records;
mod relist;
mod rollout;
mod scheduling;
mod triggers;

use futures::StreamExt;
use keylane_kube::{Controller, ControllerBuilder, Source};
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::runtime::watcher;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::support::{Cluster, Host, Namespace};

const HOSTS: usize = 1000;

async fn namespace_with_hosts(prefix: &str, count: usize) -> Namespace {
    let namespace = Cluster::shared().await.namespace(prefix).await;
    namespace.create_hosts(count, |_| "node".into()).await;
    namespace
}

fn controller(namespace: &Namespace) -> ControllerBuilder<Host> {
    Controller::builder(namespace.hosts(), watcher::Config::default())
}

async fn write_status(namespace: &Namespace, name: &str, status: Value) {
    let patch = Patch::Merge(json!({"status": status}));
    namespace.hosts().patch_status(name, &PatchParams::default(), &patch).await.unwrap();
}

async fn change_image(namespace: &Namespace, name: &str) {
    let patch = Patch::Merge(json!({"spec": {"image": "v2"}}));
    namespace.hosts().patch(name, &PatchParams::default(), &patch).await.unwrap();
}

async fn delete(namespace: &Namespace, name: &str) {
    namespace.hosts().delete(name, &DeleteParams::default()).await.unwrap();
}

/// Holds up a reconcile or a watch for as long as a test says.
#[derive(Clone)]
struct Gate(watch::Sender<bool>);

impl Gate {
    fn new(open: bool) -> Self {
        Self(watch::Sender::new(open))
    }

    fn set_open(&self, open: bool) {
        self.0.send_replace(open);
    }

    async fn pass(self) {
        self.0.subscribe().wait_for(|open| *open).await.unwrap();
    }

    /// While the gate is shut, the watch stalls at its next event, as in a paused process.
    fn before_watch(&self, source: Source<Host>) -> Source<Host> {
        let gate = self.clone();
        source.wrap(move |events| {
            let gate = gate.clone();
            events.then(move |event| {
                let gate = gate.clone();
                async move {
                    gate.pass().await;
                    event
                }
            })
        })
    }
}
