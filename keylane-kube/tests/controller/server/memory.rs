//! The heap of a standby that takes over. The server is another process, so all that counts is ours.

use std::time::Duration;

use futures::stream;
use keylane_kube::replicas::Replica;
use kube::api::PostParams;

use super::*;
use crate::log::{Log, succeed};
use crate::support::{HostSpec, eventually};

const COUNT: usize = 3000;

#[test]
#[ignore = "needs test-cluster"]
fn a_standby_that_takes_over_needs_under_a_quarter_more_memory() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let namespace = runtime.block_on(async {
        let namespace = Cluster::shared().await.namespace("memory").await;
        let create = async |number| {
            let spec = HostSpec { node: "node".into(), image: "x".repeat(8000) };
            let host = Host::new(&format!("host-{number:04}"), spec);
            namespace.hosts().create(&PostParams::default(), &host).await.unwrap();
        };
        stream::iter(0..COUNT).map(create).buffered(16).count().await;
        namespace
    });
    let elected = |builder: ControllerBuilder<Host>| {
        let replica = Replica::new(namespace.client.clone(), &namespace.name);
        builder.leader_election(&replica.lease_duration(Duration::from_secs(600)), "hosts")
    };
    let (log, mut standby) = (Log::default(), None);
    let mut leader = runtime.block_on(async {
        let none =
            Controller::builder(namespace.hosts(), watcher::Config::default().labels("none"));
        let leader = Log::default().run(elected(none), succeed);
        eventually("it leads", async || leader.handle.health().leading).await;
        leader
    });

    let standing_by = allocation_counter::measure(|| {
        runtime.block_on(async {
            let standby = standby.insert(log.run(elected(controller(&namespace)), succeed));
            eventually("it has listed", async || standby.store.len() == COUNT).await;
        })
    });
    let taking_over = allocation_counter::measure(|| {
        runtime.block_on(async {
            leader.handle.shutdown();
            (&mut leader.task).await.unwrap().unwrap();
            eventually("all have run", async || log.len() >= COUNT).await;
        })
    });
    let (base, more) = (standing_by.bytes_current as u64, taking_over.bytes_max);
    println!("{base} bytes as a standby, and at most {more} more");
    assert!(more < base / 4, "{more} bytes on top of {base}");
}
