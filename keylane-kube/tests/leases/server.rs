//! A namespace on either API server, so that one case runs on both.

use std::ops::Deref;

use keylane_kube::replicas::Replica;
use keylane_kube::testing::{ApiServer, Link};
use kube::Resource;
use serde::de::DeserializeOwned;

use crate::support::{self, Cluster, Objects, Revision};

tokio::task_local! {
    /// The server of the present test, unless that is the real one.
    pub static IN_MEMORY: ();
}

/// Makes two tests of each function: `in_memory::NAME` on a paused clock, and `real::NAME`.
macro_rules! on_both_servers {
    ($($case:ident,)*) => {
        mod in_memory {
            $(
                #[tokio::test(start_paused = true)]
                async fn $case() {
                    crate::server::IN_MEMORY.scope((), super::$case()).await;
                }
            )*
        }
        mod real {
            $(
                #[tokio::test]
                #[ignore = "needs test-cluster"]
                async fn $case() {
                    super::$case().await;
                }
            )*
        }
    };
}

#[derive(Clone)]
pub struct Namespace {
    objects: Objects,
    server: Server,
}

impl Deref for Namespace {
    type Target = Objects;

    fn deref(&self) -> &Objects {
        &self.objects
    }
}

#[derive(Clone)]
enum Server {
    InMemory(ApiServer),
    Real(support::Namespace),
}

/// A fresh namespace on the server of the present test.
pub async fn namespace() -> Namespace {
    if IN_MEMORY.try_get().is_ok() {
        return Namespace::on(&ApiServer::new());
    }
    let real = Cluster::shared().await.namespace("leases").await;
    Namespace { objects: Objects::clone(&real), server: Server::Real(real) }
}

/// A replica with the default settings, on a link of its own to the server in memory.
pub fn linked_replica(server: &ApiServer, name: &str) -> (Replica, Link) {
    // With its jitter and its IDs seeded, a test on the paused clock has only one outcome.
    fastrand::seed(0);
    let link = server.link(name);
    (Replica::new(link.client(), "leases").identity(name).seed_for_simulation(0), link)
}

impl Namespace {
    pub fn on(server: &ApiServer) -> Self {
        let objects = Objects { name: "leases".into(), client: server.client() };
        Self { objects, server: Server::InMemory(server.clone()) }
    }

    /// Every write so far to an object of kind `K`, in the order of commit.
    pub async fn history<K>(&self) -> Vec<Revision<K>>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned,
    {
        match &self.server {
            Server::Real(namespace) => namespace.history().await,
            Server::InMemory(server) => {
                let writes = server.history().into_iter();
                writes
                    .map(|it| Revision {
                        number: it.number,
                        object: it.object,
                        deleted: it.deleted,
                    })
                    .collect()
            }
        }
    }
}
