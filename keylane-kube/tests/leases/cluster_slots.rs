//! A controller that keeps a limit across the cluster in step with its objects.

use std::time::Duration;

use futures::{StreamExt, future, stream};
use keylane_kube::replicas::{ClusterLimit, SlotName};
use keylane_kube::{ControllerBuilder, ObjectKey, Source};
use kube::ResourceExt;
use kube::api::DeleteParams;
use serde_json::json;

use crate::format::annotate;
use crate::limit::{open, slots, until_slots_are};
use crate::probe::{Probe, builder_for, set_phase, source};
use crate::server::Namespace;
use crate::support::{Host, Phase, eventually};
use crate::{LONG, namespace, replica};

on_both_servers! {
    a_limit_serves_another_kind_once_its_extra_is_removed,
    what_is_in_flight_counts_before_the_first_reconcile_and_until_it_ends,
    a_slot_of_a_dead_replica_is_freed_when_its_flight_ends_with_no_grace,
    unused_slots_are_freed_but_none_on_the_word_of_a_stale_store,
    a_reconcile_that_is_slow_to_write_keeps_its_slot,
}

async fn keeper(namespace: &Namespace, limit: usize) -> (ControllerBuilder<Host>, ClusterLimit) {
    keeper_of(source(namespace), namespace, limit).await
}

async fn keeper_of(
    source: Source<Host>,
    namespace: &Namespace,
    limit: usize,
) -> (ControllerBuilder<Host>, ClusterLimit) {
    let limit = open(replica(namespace), limit).await;
    let builder = builder_for(source)
        .sharded(&replica(namespace), "hosts")
        .cluster_limit(limit.clone(), Host::is_provisioning)
        .slot_grace(LONG);
    (builder, limit)
}

/// Creates a host, and returns the name of its slot.
async fn host(namespace: &Namespace, name: &str, phase: Phase) -> String {
    let host = namespace.create_host(name, "node").await;
    set_phase(namespace, name, phase).await;
    let slot = format!("{}/{name}/{}", namespace.name, host.uid().unwrap());
    assert_eq!(ObjectKey::of(&host).slot_name(), slot, "part of the stored format");
    slot
}

async fn what_is_in_flight_counts_before_the_first_reconcile_and_until_it_ends() {
    let namespace = namespace().await;
    let flying = host(&namespace, "flying", Phase::Provisioning).await;
    let (builder, limit) = keeper(&namespace, 1).await;
    let mut probe = Probe::start(builder);
    drop(probe.next_run().await);
    assert!(limit.admit("newcomer").await.unwrap().is_err());
    probe.runs.close();

    let late = host(&namespace, "late", Phase::Provisioning).await;
    until_slots_are(&namespace, &[&flying, &late]).await;
    set_phase(&namespace, "flying", Phase::Ready).await;
    until_slots_are(&namespace, &[&late]).await;
    namespace.hosts().delete("late", &DeleteParams::default()).await.unwrap();
    until_slots_are(&namespace, &[]).await;
}

async fn a_slot_of_a_dead_replica_is_freed_when_its_flight_ends_with_no_grace() {
    let namespace = namespace().await;
    let slot = host(&namespace, "host", Phase::Provisioning).await;
    open(replica(&namespace), 1).await.wait_for_slot(&slot).await.unwrap();
    let probe = Probe::start_idle(keeper(&namespace, 1).await.0);
    probe.until_store_has(1, Phase::Provisioning).await;

    set_phase(&namespace, "host", Phase::Ready).await;
    until_slots_are(&namespace, &[]).await;
}

async fn unused_slots_are_freed_but_none_on_the_word_of_a_stale_store() {
    let namespace = namespace().await;
    let started = host(&namespace, "started", Phase::New).await;
    let unused = host(&namespace, "unused", Phase::New).await;
    // `Init`, two hosts and `InitDone`, and then nothing.
    let stale =
        source(&namespace).wrap(|events| events.take(4).chain(stream::once(future::pending())));
    let (stale, _limit) = keeper_of(stale, &namespace, 9).await;
    let probe = Probe::start_idle(stale.slot_grace(Duration::ZERO));
    probe.until_store_has(2, Phase::New).await;

    set_phase(&namespace, "started", Phase::Provisioning).await;
    let unseen = host(&namespace, "unseen", Phase::Provisioning).await;
    let deleted = format!("{}/deleted/uid", namespace.name);
    let mut kept = [&*started, &unseen, "a job", "other-namespace/host/uid"];
    kept.sort_unstable();
    let dead = open(replica(&namespace), 9).await;
    for slot in kept {
        dead.adopt(slot).await.unwrap();
    }
    // The second of these is freed by a later audit than the one that first saw the others.
    for slot in [unused, deleted] {
        dead.adopt(&slot).await.unwrap();
        until_slots_are(&namespace, &kept).await;
    }
}

async fn a_reconcile_that_is_slow_to_write_keeps_its_slot() {
    let namespace = namespace().await;
    let slot = host(&namespace, "host", Phase::New).await;
    let (builder, limit) = keeper(&namespace, 9).await;
    let mut probe = Probe::start(builder.slot_grace(Duration::ZERO));
    let run = probe.next_run().await;
    limit.admit(&ObjectKey::of(&*run.host)).await.unwrap().unwrap();

    for audit in 0..2 {
        let witness = format!("{}/deleted/{audit}", namespace.name);
        limit.adopt(&witness).await.unwrap();
        let is_freed = async || !slots(&namespace).await.contains(&witness);
        eventually("an audit has passed", is_freed).await;
    }
    assert_eq!(slots(&namespace).await, [slot]);
    drop(run);
    until_slots_are(&namespace, &[]).await;
}

async fn a_limit_serves_another_kind_once_its_extra_is_removed() {
    let namespace = namespace().await;
    let old_slot = format!("{}/machine/uid", namespace.name);
    open(replica(&namespace), 1).await.adopt(&old_slot).await.unwrap();
    let set_extra = async |extra: Option<&str>| {
        annotate(&namespace, "provisioning.limit", json!({"keylane/extra": extra})).await
    };
    set_extra(Some(r#"{"kinds":["Machine"]}"#)).await;
    assert!(keeper(&namespace, 1).await.0.build().is_err());

    set_extra(None).await;
    let _probe = Probe::start_idle(keeper(&namespace, 1).await.0.slot_grace(Duration::ZERO));
    until_slots_are(&namespace, &[]).await;
}
