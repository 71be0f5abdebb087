//! A namespace for one test, and the hosts in it.

use std::ops::Deref;
use std::path::PathBuf;
use std::pin::pin;

use futures::{StreamExt, stream};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1;
use kube::api::{ObjectMeta, PostParams};
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, Client, Resource, ResourceExt};

use super::{Host, HostSpec, PATIENCE, Phase};

/// A fresh namespace. It goes when its cluster does.
#[derive(Clone)]
pub struct Namespace {
    objects: Objects,
    pub(super) cluster_folder: PathBuf,
    pub(super) created_at_revision: u64,
}

impl Namespace {
    pub(super) async fn create(client: Client, cluster_folder: PathBuf, prefix: &str) -> Self {
        let metadata =
            ObjectMeta { generate_name: Some(format!("{prefix}-")), ..Default::default() };
        let wanted = v1::Namespace { metadata, ..Default::default() };
        let made = Api::all(client.clone()).create(&PostParams::default(), &wanted).await.unwrap();
        let created_at_revision = made.resource_version().unwrap().parse().unwrap();
        let objects = Objects { name: made.name_any(), client };
        Self { objects, cluster_folder, created_at_revision }
    }
}

impl Deref for Namespace {
    type Target = Objects;

    fn deref(&self) -> &Objects {
        &self.objects
    }
}

/// The objects of a namespace, on any server.
#[derive(Clone)]
pub struct Objects {
    pub name: String,
    pub client: Client,
}

impl Objects {
    /// The objects of one kind in this namespace.
    pub fn api<K>(&self) -> Api<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.client.clone(), &self.name)
    }

    /// The hosts in this namespace.
    pub fn hosts(&self) -> Api<Host> {
        self.api()
    }

    /// Creates one host.
    pub async fn create_host(&self, name: &str, node: &str) -> Host {
        let host = Host::new(name, HostSpec { node: node.into(), image: "v1".into() });
        self.hosts().create(&PostParams::default(), &host).await.unwrap()
    }

    /// Creates `host-0000`, `host-0001` and so on, each on the node that `node_of` its number names.
    pub async fn create_hosts(&self, count: usize, node_of: impl Fn(usize) -> String) -> Vec<Host> {
        let create = async |n| self.create_host(&format!("host-{n:04}"), &node_of(n)).await;
        stream::iter(0..count).map(create).buffered(16).collect().await
    }

    /// Watches the hosts until `count` of them are ready.
    pub async fn wait_until_ready(&self, count: usize) {
        self.wait_for_hosts(count, |host| host.phase() == Phase::Ready).await;
    }

    /// Watches the hosts until at least `count` of them satisfy `condition`.
    pub async fn wait_for_hosts(&self, count: usize, condition: impl Fn(&Host) -> bool) {
        let (store, writer) = reflector::store();
        let events = watcher(self.hosts(), watcher::Config::default()).default_backoff();
        let mut events = pin!(events.reflect(writer).ready_chunks(256));
        let matching = || store.state_filter(&condition).len();
        let enough = async {
            while matching() < count {
                events.next().await;
            }
        };
        let waited = tokio::time::timeout(PATIENCE, enough).await;
        assert!(waited.is_ok(), "only {} of {count} hosts got there", matching());
    }
}
