//! The controller's behaviour. The tests in `server` need `keylane-kube/test-cluster`; those in
//! `scripted` play watch events by hand on a paused clock, and those in `in_memory` run on the
//! API server in memory. Those in `both`, `example` and `servers_agree` run on both servers.

/// Makes two tests of each case, which takes a client and a namespace. In memory, its watches lag.
macro_rules! on_both {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            #[tokio::test(start_paused = true)]
            async fn in_memory() {
                let link = keylane_kube::testing::ApiServer::new().link("");
                link.set_watch_lag(std::time::Duration::from_millis(50));
                super::$case(link.client(), "lab").await;
            }

            #[tokio::test]
            #[ignore = "needs test-cluster"]
            async fn real() {
                let namespace = crate::support::Cluster::shared().await.namespace("both").await;
                super::$case(namespace.client.clone(), &namespace.name).await;
            }
        }
    )*};
}

#[path = "../../examples/host_operator/app.rs"]
mod app;
#[path = "../../examples/host_operator/operator.rs"]
mod operator;
#[path = "../../examples/host_operator/pool.rs"]
mod pool;
#[path = "../../examples/host_operator/probes.rs"]
mod probes;
#[path = "../support/mod.rs"]
mod support;
#[path = "../../examples/node_upgrade/upgrade/mod.rs"]
mod upgrade;

mod both;
mod child;
mod example;
mod explored;
mod in_memory;
mod log;
mod scripted;
mod server;
mod servers_agree;

use support::host;
