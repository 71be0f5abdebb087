//! On the API server in memory and a paused clock, with faults that each test sets up.

mod bad_objects;
mod dependencies;
mod failures;
mod finalizers;
mod health;
mod last_runs;
mod limits;
mod long_runs;
mod mappers;
mod news;
mod out_of_reach;
mod own_writes;
mod replies;
mod rollout;
mod sources;
mod stale_caches;
mod stepping_down;
mod superseding;
mod taking_over;
mod throttling;
mod together;
mod watches;

use std::sync::Arc;
use std::time::Duration;

use keylane_kube::replicas::Replica;
use keylane_kube::testing::{ApiServer, Fault, Link, Verb};
use keylane_kube::{Action, Controller, ControllerBuilder, Source};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::log::{Log, Running, succeed};
use crate::support::{Host, HostSpec, Phase};

const SECOND: Duration = Duration::from_secs(1);
const LEASE: Duration = Duration::from_secs(15);
const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug)]
enum Role {
    Election,
    Shards,
}

const ROLES: [Role; 2] = [Role::Election, Role::Shards];

struct Lab {
    server: ApiServer,
    hosts: Api<Host>,
}

impl Lab {
    async fn with_hosts(count: usize) -> Self {
        let server = ApiServer::new();
        let lab = Self { hosts: Api::namespaced(server.client(), "lab"), server };
        for number in 0..count {
            lab.create(&name(number)).await;
        }
        lab
    }

    async fn create(&self, name: &str) -> Host {
        let mut host = Host::new(name, HostSpec::default());
        host.labels_mut().insert("watched".into(), "yes".into());
        self.hosts.create(&PostParams::default(), &host).await.unwrap()
    }

    async fn delete(&self, name: &str) {
        self.hosts.delete(name, &DeleteParams::default()).await.unwrap();
    }

    async fn patch(&self, name: &str, patch: Value) {
        self.hosts.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.unwrap();
    }

    /// A watch that has missed these two hosts gets a 410 when it resumes.
    async fn add_two_and_compact(&self) {
        self.create("unseen").await;
        self.create("unseen-too").await;
        self.server.compact();
    }

    /// A replica's connection, with a round trip of 20 ms.
    fn link(&self, name: &str) -> Link {
        let link = self.server.link(name);
        link.set_round_trip(Duration::from_millis(20));
        link
    }
}

fn name(number: usize) -> String {
    format!("host-{number:03}")
}

fn config_map(name: &str) -> k8s_openapi::api::core::v1::ConfigMap {
    let metadata = kube::api::ObjectMeta { name: Some(name.into()), ..Default::default() };
    k8s_openapi::api::core::v1::ConfigMap { metadata, ..Default::default() }
}

fn hosts(link: &Link) -> Api<Host> {
    Api::namespaced(link.client(), "lab")
}

fn replica(link: &Link) -> Replica {
    Replica::new(link.client(), "lab").lease_duration(LEASE)
}

fn source(link: &Link) -> Source<Host> {
    Source::new(hosts(link), watcher::Config::default())
}

fn alone(link: &Link) -> ControllerBuilder<Host> {
    Controller::for_source(source(link))
}

impl Role {
    fn on(self, builder: ControllerBuilder<Host>, link: &Link) -> ControllerBuilder<Host> {
        match self {
            Self::Election => builder.leader_election(&replica(link), "hosts"),
            Self::Shards => builder.sharded(&replica(link), "hosts"),
        }
    }

    fn builder(self, link: &Link) -> ControllerBuilder<Host> {
        self.on(alone(link), link)
    }
}

async fn set_phase(hosts: &Api<Host>, name: &str, phase: Phase) -> kube::Result<Host> {
    let status = Patch::Merge(json!({"status": {"phase": phase}}));
    hosts.patch_status(name, &PatchParams::default(), &status).await
}

/// Gives every request for hosts with this verb the fault.
fn fail_all(link: &Link, verb: Verb, fault: Fault) {
    link.intercept(move |it| (it.verb == verb && it.resource == "hosts").then_some(fault));
}

/// Gives the next such request the fault.
fn fail_next(link: &Link, verb: Verb, fault: Fault) {
    let mut fault = Some(fault);
    link.intercept(move |it| fault.take_if(|_| it.verb == verb && it.resource == "hosts"));
}

async fn within(bound: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + bound;
    while !condition() {
        assert!(Instant::now() < deadline, "not within {bound:?}: {what}");
        sleep(SECOND / 20).await;
    }
}

async fn shut_down(mut running: Running) {
    running.handle.shutdown();
    tokio::time::timeout(HOUR, &mut running.task).await.expect("it stops").unwrap().unwrap();
}
