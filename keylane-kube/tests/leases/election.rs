//! A controller with leader election.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::{StreamExt, future, stream};
use k8s_openapi::api::coordination::v1::Lease;
use keylane_kube::replicas::{self, Replica};
use keylane_kube::{Error, ObjectKey, ProvisioningLimit};
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::time::Instant;

use crate::format::{lease, plant, written};
use crate::link::Link;
use crate::probe::{Probe, builder, builder_for, set_phase, source};
use crate::server::Namespace;
use crate::support::{Host, Phase, eventually};
use crate::{SHORT, in_time, leases, namespace, replica};

on_both_servers! {
    a_leader_that_shuts_down_hands_over_as_soon_as_its_reconciles_end,
    a_leader_that_is_cut_off_has_stopped_before_the_next_one_starts,
    nobody_leads_while_the_last_term_lasts,
    a_leader_whose_lease_is_taken_stops_its_reconciles,
    a_dead_leader_whose_clock_ran_ahead_is_still_replaced,
    a_new_leader_counts_what_its_stale_store_never_saw_and_forgets_old_promises,
    an_election_is_one_lease_whose_holder_is_the_leader,
    a_controller_that_cannot_stand_says_why_and_reconciles_nothing,
}

/// The end is the SHA-256 of `leader`.
pub const TERM: &str =
    "hosts.term.4d5b660943625c0af95e935e7bb6fcbb803a79eaff63cd5c0a62d6627cc06733";

pub fn candidate(namespace: &Namespace, replica: Replica) -> Probe {
    Probe::start(builder(namespace).leader_election(&replica, "hosts"))
}

async fn a_leader_that_shuts_down_hands_over_as_soon_as_its_reconciles_end() {
    let namespace = namespace().await;
    namespace.create_host("host", "node").await;
    let replica = replica(&namespace);
    let mut leader = candidate(&namespace, replica.clone());
    let run = leader.next_run().await;
    let mut standby = candidate(&namespace, replica);

    leader.handle.shutdown();
    standby.until_store_has(1, Phase::New).await;
    assert!(standby.runs.is_empty() && !run.was_cancelled());
    let (token, fence) = (run.token(), run.fence.clone().unwrap());
    drop(run);
    assert!(standby.next_run().await.token() > token);
    assert!(!fence.is_held());
    leader.shut_down().await;
}

async fn a_leader_that_is_cut_off_has_stopped_before_the_next_one_starts() {
    let namespace = namespace().await;
    namespace.create_host("host", "node").await;
    let link = Link::new(&namespace);
    let mut leader = candidate(&namespace, link.replica().lease_duration(SHORT));
    let old = leader.next_run().await;
    link.set_cut(true);

    let mut standby = candidate(&namespace, replica(&namespace));
    let new = standby.next_run().await;
    assert!(old.was_cancelled());
    assert!(new.token() > old.token());
}

async fn nobody_leads_while_the_last_term_lasts() {
    let namespace = namespace().await;
    namespace.create_host("host", "node").await;
    let holder = json!({"holderIdentity": "old/1", "leaseDurationSeconds": SHORT.as_secs()});
    let start = Instant::now();
    plant(&namespace, lease(TERM, "1", r#"{"key":"leader"}"#, holder)).await;
    candidate(&namespace, replica(&namespace)).next_run().await;
    assert!(start.elapsed() >= SHORT);
}

async fn a_leader_whose_lease_is_taken_stops_its_reconciles() {
    let namespace = namespace().await;
    namespace.create_host("host", "node").await;
    let mut leader = candidate(&namespace, replica(&namespace).lease_duration(SHORT));
    let run = leader.next_run().await;
    let rival = Patch::Merge(json!({"spec": {"holderIdentity": "rival/1"}}));
    namespace.api::<Lease>().patch(TERM, &PatchParams::default(), &rival).await.unwrap();
    eventually("the reconcile is cancelled", async || run.was_cancelled()).await;
}

async fn a_dead_leader_whose_clock_ran_ahead_is_still_replaced() {
    let namespace = namespace().await;
    namespace.create_host("host", "node").await;
    let spec = json!({
        "holderIdentity": "dead/1",
        "leaseDurationSeconds": 2,
        "renewTime": "2999-01-01T00:00:00.000000Z",
    });
    plant(&namespace, lease(TERM, "1", r#"{"key":"leader"}"#, spec)).await;
    candidate(&namespace, replica(&namespace)).next_run().await;
}

async fn a_new_leader_counts_what_its_stale_store_never_saw_and_forgets_old_promises() {
    let namespace = namespace().await;
    let started = ObjectKey::of(&namespace.create_host("started", "node").await);
    let promised = ObjectKey::of(&namespace.create_host("promised", "node").await);
    let mut leader = candidate(&namespace, replica(&namespace));
    leader.next_run().await;

    let limit = ProvisioningLimit::new(1);
    let is_first_watch = AtomicBool::new(true);
    let stale = source(&namespace).wrap(move |events| {
        // `Init`, two hosts and `InitDone`, and then nothing.
        let count = if is_first_watch.swap(false, Ordering::Relaxed) { 4 } else { usize::MAX };
        events.take(count).chain(stream::once(future::pending()))
    });
    let standby = builder_for(stale)
        .leader_election(&replica(&namespace), "hosts")
        .limit(limit.clone(), Host::is_provisioning);
    let mut standby = Probe::start(standby);
    standby.until_store_has(2, Phase::New).await;
    assert!(limit.try_admit(promised.clone()));
    set_phase(&namespace, "started", Phase::Provisioning).await;

    leader.shut_down().await;
    let _first_of_the_term = standby.next_run().await;
    assert!(limit.holds(&started));
    assert!(!limit.try_admit(promised));
}

async fn an_election_is_one_lease_whose_holder_is_the_leader() {
    let namespace = namespace().await;
    namespace.create_host("host", "node").await;
    let _run = candidate(&namespace, replica(&namespace).identity("pod")).next_run().await;

    let holder = json!({"holderIdentity": "pod/0000000000000000", "leaseDurationSeconds": 3600});
    let expected = [lease(TERM, "1", r#"{"key":"leader"}"#, holder)];
    assert_eq!(leases(&namespace).await.iter().map(written).collect::<Vec<_>>(), expected);
}

async fn a_controller_that_cannot_stand_says_why_and_reconciles_nothing() {
    let namespace = namespace().await;
    namespace.create_host("host", "node").await;
    let planted = plant(&namespace, lease(TERM, "2", "{}", json!({}))).await;
    let failure = async |replica| {
        let probe = candidate(&namespace, replica);
        let error = in_time(probe.stopped).await.unwrap().unwrap_err();
        assert!(probe.runs.is_empty());
        let Error::Replicas(error) = error else { panic!("{error:?}") };
        error
    };

    let error = failure(replica(&namespace)).await;
    assert!(matches!(error, replicas::Error::UnknownVersion { .. }), "{error:?}");
    let error = failure(replica(&namespace).lease_duration(Duration::ZERO)).await;
    assert!(matches!(error, replicas::Error::Invalid { .. }), "{error:?}");
    assert_eq!(leases(&namespace).await[0].resource_version(), planted.resource_version());
}
