//! A restart of the API server, with and without the relist that it can force.

use std::collections::BTreeSet;
use std::ops::Range;

use futures::TryStreamExt;
use keylane_kube::{Controller, ObjectKey, ProvisioningLimit, Source};
use kube::runtime::watcher::{self, Event};
use serde_json::json;

use super::{Gate, HOSTS, change_image, delete, write_status};
use crate::log::{Log, succeed};
use crate::support::{Cluster, Host, Namespace, eventually};

/// Deletes the numbered hosts, and creates as many others. Returns the runs that this calls for.
async fn churn(namespace: &Namespace, numbers: Range<usize>) -> BTreeSet<String> {
    let mut expected = BTreeSet::new();
    for n in numbers {
        delete(namespace, &format!("host-{n:04}")).await;
        namespace.create_host(&format!("added-{n}"), "node").await;
        expected.extend([format!("deleted host-{n:04}"), format!("added-{n}")]);
    }
    expected
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn a_restart_and_a_relist_lose_no_host_and_no_delete() {
    let mut cluster = Cluster::private().await;
    let namespace = cluster.namespace("relist").await;
    let hosts = namespace.create_hosts(HOSTS, |_| "node".into()).await;
    let [vanishes, finishes, starts] = [0, 200, 201].map(|n| ObjectKey::of(&hosts[n]));
    for key in [&vanishes, &finishes] {
        write_status(&namespace, key.name(), json!({"phase": "Provisioning"})).await;
    }

    let (log, lists, watch) = (Log::default(), Log::default(), Gate::new(true));
    let (limit, seen_lists) = (ProvisioningLimit::new(20), lists.clone());
    let source = Source::new(namespace.hosts(), watcher::Config::default().page_size(100)).wrap(
        move |events| {
            let lists = seen_lists.clone();
            events.inspect_ok(move |event| {
                if matches!(event, Event::InitDone) {
                    lists.push("list");
                }
            })
        },
    );
    let builder = Controller::for_source(watch.before_watch(source))
        .limit(limit.clone(), Host::is_provisioning)
        .on_delete(log.deletes());
    let running = log.run(builder, succeed);
    eventually("the first list ran", async || log.len() == HOSTS && running.is_quiet()).await;
    assert_eq!(limit.in_use(), 2);
    log.take();

    // The watch stalls. The first restart cuts it off from the changes, and the second makes the
    // server forget them, so that only a relist can show them.
    watch.set_open(false);
    change_image(&namespace, "host-0999").await;
    cluster.restart_api_server().await;
    let mut expected = churn(&namespace, 0..50).await;
    delete(&namespace, "host-0100").await;
    namespace.create_host("host-0100", "node").await;
    expected.extend(["deleted host-0100", "host-0100", "host-0999"].map(String::from));
    write_status(&namespace, finishes.name(), json!({"phase": "Ready"})).await;
    write_status(&namespace, starts.name(), json!({"phase": "Provisioning"})).await;
    cluster.restart_api_server().await;
    watch.set_open(true);

    eventually("the relist ran", async || log.len() >= HOSTS && running.is_quiet()).await;
    assert!(lists.len() >= 2, "the restarts must force a relist");
    let runs = log.take();
    let ran = BTreeSet::from_iter(runs.clone());
    assert!(expected.is_subset(&ran), "lost: {:?}", expected.difference(&ran));
    assert_eq!(runs.iter().filter(|run| run.starts_with("deleted")).count(), 51);
    let position = |entry| runs.iter().position(|run| run == entry);
    assert!(position("deleted host-0100") < position("host-0100"));
    assert_eq!(running.store.len(), HOSTS);
    assert_eq!((limit.in_use(), limit.holds(&starts)), (1, true));

    // This time the controller is awake, and meets a server that is down.
    cluster.restart_api_server().await;
    let expected = churn(&namespace, 300..350).await;
    let all_ran = async || expected.is_subset(&BTreeSet::from_iter(log.entries()));
    eventually("the changes after the restart ran", all_ran).await;
    assert_eq!(log.entries().iter().filter(|run| run.starts_with("deleted")).count(), 50);
}
