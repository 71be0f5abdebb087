use std::pin::pin;
use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::coordination::v1::Lease;
use keylane_kube::replicas::{ClusterLock, Error, Replica};
use kube::ResourceExt;
use kube::api::{DeleteParams, Patch, PatchParams};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use crate::link::Link;
use crate::server::Namespace;
use crate::support::eventually;
use crate::{SHORT, in_time, leases, namespace, replica};

on_both_servers! {
    racing_replicas_hold_a_key_one_at_a_time_with_growing_tokens,
    any_bytes_are_a_key_and_no_two_share_a_lock,
    a_guard_outlasts_its_lease_duration_and_a_waiter_does_not_poll,
    a_holder_that_is_cut_off_knows_before_another_takes_over,
    a_holder_s_wall_clock_neither_shortens_nor_lengthens_its_lease,
    the_lease_of_a_dead_holder_is_cleaned_up_though_nobody_wants_it,
    a_lease_that_is_deleted_under_its_holder_is_not_revived,
    lost_and_repeated_replies_strand_no_lock,
    an_unlock_that_arrives_late_spares_the_next_holder,
    a_caller_that_goes_away_during_the_write_leaves_no_lock,
    a_server_that_stays_away_is_an_error_that_names_the_request,
}

async fn open(replica: Replica) -> ClusterLock {
    ClusterLock::open(&replica, "vms").await.unwrap()
}

/// Side Leases are left out. They stay, to be used again.
fn is_of_a_key(lease: &Lease) -> bool {
    lease.annotations()["keylane/data"].starts_with(r#"{"key":"#)
}

async fn until_no_lease_is_left(namespace: &Namespace) {
    eventually("no Lease is left", async || leases(namespace).await.is_empty()).await;
}

async fn racing_replicas_hold_a_key_one_at_a_time_with_growing_tokens() {
    let namespace = namespace().await;
    let locks = join_all([(); 3].map(|()| open(replica(&namespace)))).await;
    let tokens = Mutex::new(Vec::new());
    let contend = async |lock: &ClusterLock| {
        for _ in 0..4 {
            let guard = lock.lock("vm").await.unwrap();
            tokens.lock().push(guard.token());
            let on_server = leases(&namespace).await.into_iter().find(is_of_a_key).unwrap();
            assert_eq!(on_server.resource_version().unwrap(), guard.token().to_string());
            assert_eq!(tokens.lock().last(), Some(&guard.token()), "another holder came in");
            guard.unlock().await.unwrap();
        }
    };
    in_time(join_all(locks.iter().chain(&locks).map(contend))).await;

    let tokens = tokens.into_inner();
    assert_eq!(tokens.len(), 24);
    assert!(tokens.is_sorted_by(|earlier, later| earlier < later), "{tokens:?}");
    // Each token came from a Lease that was made anew.
    let history = namespace.history::<Lease>().await;
    assert_eq!(history.iter().filter(|write| write.deleted).count(), 24);
    assert!(!leases(&namespace).await.iter().any(is_of_a_key));
}

async fn any_bytes_are_a_key_and_no_two_share_a_lock() {
    let namespace = namespace().await;
    let (lock, other) = (open(replica(&namespace)).await, open(replica(&namespace)).await);
    let long = "é".repeat(500_000);
    let longer = long.clone() + "x";
    let keys: [&[u8]; 9] =
        [b"", b"a", b"A", b"a/b", b"a-b", b"../?#", b"\xff\0", long.as_bytes(), longer.as_bytes()];
    let mut guards = Vec::new();
    for key in keys {
        guards.push(lock.try_lock(key).await.unwrap().expect("the key is free"));
        assert!(lock.try_lock(key).await.unwrap().is_none());
        assert!(other.try_lock(key).await.unwrap().is_none());
    }
    let same_key = ClusterLock::open(&replica(&namespace), "disks").await.unwrap();
    guards.push(same_key.try_lock("a").await.unwrap().expect("another name is another lock"));

    let fence = guards[0].fence().clone();
    drop(guards);
    assert!(!fence.is_held());
    until_no_lease_is_left(&namespace).await;
}

async fn a_guard_outlasts_its_lease_duration_and_a_waiter_does_not_poll() {
    let namespace = namespace().await;
    let holder = Link::new(&namespace);
    let lock = open(holder.replica().lease_duration(Duration::from_secs(10))).await;
    let guard = lock.lock("vm").await.unwrap();
    holder.lose_next_reply();

    let link = Link::new(&namespace);
    let waiter = open(link.replica()).await;
    let before = link.requests();
    let mut waiting = pin!(waiter.lock("vm"));
    let renewed = async || namespace.history::<Lease>().await.len() > 8;
    tokio::select! {
        _ = &mut waiting => panic!("a renewed lock was taken over"),
        () = guard.lost() => panic!("a renewed lock was lost"),
        () = eventually("the Lease has outlived its duration", renewed) => {}
    }
    assert!(holder.faults_are_spent());
    assert_eq!(link.requests() - before, 2, "one create, and one look at the holder");

    drop(guard);
    drop(in_time(waiting).await.unwrap());
}

async fn a_holder_that_is_cut_off_knows_before_another_takes_over() {
    let namespace = namespace().await;
    let link = Link::new(&namespace);
    let old = open(link.replica().lease_duration(SHORT)).await.lock("vm").await.unwrap();
    link.set_cut(true);

    let lock = open(replica(&namespace)).await;
    let new = in_time(lock.lock("vm")).await.unwrap();
    assert!(!old.fence().is_held());
    assert!(futures::poll!(pin!(old.lost())).is_ready());
    assert!(new.token() > old.token());

    link.set_cut(false);
    _ = old.unlock().await;
    let on_server = leases(&namespace).await;
    assert_eq!(on_server[0].resource_version().unwrap(), new.token().to_string());
}

async fn a_holder_s_wall_clock_neither_shortens_nor_lengthens_its_lease() {
    let namespace = namespace().await;
    let link = Link::new(&namespace);
    let holder = open(link.replica()).await;
    let _guards = (holder.lock("behind").await, holder.lock("ahead").await);
    link.set_cut(true);

    let start = Instant::now();
    for lease in leases(&namespace).await {
        let year = if lease.annotations()["keylane/data"].contains("behind") { 1999 } else { 2999 };
        let spec = json!({"spec": {
            "renewTime": format!("{year}-01-01T00:00:00.000000Z"),
            "leaseDurationSeconds": SHORT.as_secs(),
        }});
        let (api, params) = (namespace.api::<Lease>(), PatchParams::default());
        api.patch(&lease.name_any(), &params, &Patch::Merge(spec)).await.unwrap();
    }
    let lock = open(replica(&namespace)).await;
    let take = async |key| {
        drop(in_time(lock.lock(key)).await.unwrap());
        assert!(start.elapsed() >= SHORT, "{key} was taken early");
    };
    tokio::join!(take("behind"), take("ahead"));
}

async fn the_lease_of_a_dead_holder_is_cleaned_up_though_nobody_wants_it() {
    let namespace = namespace().await;
    let link = Link::new(&namespace);
    let _guard = open(link.replica().lease_duration(SHORT)).await.lock("vm").await.unwrap();
    link.set_cut(true);
    assert_eq!(leases(&namespace).await.len(), 1);

    let _survivor = open(replica(&namespace).lease_duration(SHORT)).await;
    until_no_lease_is_left(&namespace).await;
}

async fn a_lease_that_is_deleted_under_its_holder_is_not_revived() {
    let namespace = namespace().await;
    let guard = open(replica(&namespace).lease_duration(SHORT)).await.lock("vm").await.unwrap();
    let name = leases(&namespace).await[0].name_any();
    namespace.api::<Lease>().delete(&name, &DeleteParams::default()).await.unwrap();

    in_time(guard.lost()).await;
    let history = namespace.history::<Lease>().await;
    assert_eq!(history.iter().position(|write| write.deleted), Some(history.len() - 1));
}

async fn lost_and_repeated_replies_strand_no_lock() {
    let namespace = namespace().await;
    let link = Link::new(&namespace);
    let lock = open(link.replica()).await;
    for fault in [Link::lose_next_reply, Link::repeat_next_write] {
        fault(&link);
        let guard = lock.try_lock("vm").await.unwrap().expect("the Lease is its own");
        fault(&link);
        guard.unlock().await.unwrap();
        assert!(link.faults_are_spent());
        assert!(leases(&namespace).await.is_empty());
    }
}

async fn an_unlock_that_arrives_late_spares_the_next_holder() {
    let namespace = namespace().await;
    let link = Link::new(&namespace);
    let lock = open(link.replica()).await;
    let guard = lock.lock("vm").await.unwrap();
    let late = link.divert_next_write();
    guard.unlock().await.unwrap();

    let _next = lock.lock("vm").await.unwrap();
    assert_eq!(namespace.client.send(late.await.unwrap()).await.unwrap().status(), 409);
    assert_eq!(leases(&namespace).await.len(), 1);
}

async fn a_caller_that_goes_away_during_the_write_leaves_no_lock() {
    let namespace = namespace().await;
    let link = Link::new(&namespace);
    let lock = open(link.replica()).await;
    let written = link.hold_next_reply();
    let reply = tokio::select! {
        _ = lock.lock("vm") => unreachable!("the reply is held"),
        reply = written => reply.unwrap(),
    };
    assert_eq!(leases(&namespace).await.len(), 1);
    reply.send(true).unwrap();
    until_no_lease_is_left(&namespace).await;
}

async fn a_server_that_stays_away_is_an_error_that_names_the_request() {
    let namespace = namespace().await;
    let link = Link::new(&namespace);
    let lock = open(link.replica().lease_duration(SHORT)).await;
    link.set_cut(true);
    let error = in_time(lock.lock("vm")).await.unwrap_err();
    assert!(matches!(error, Error::Request { verb: "create", .. }), "{error:?}");
    assert!(error.to_string().starts_with("could not create leases.coordination.k8s.io"));
}

#[tokio::test(start_paused = true)]
async fn a_run_gets_the_key_that_it_was_parked_on() {
    let namespace = Namespace::on(&keylane_kube::testing::ApiServer::new());
    let lock = ClusterLock::open(&replica(&namespace), "vms").await.unwrap();
    let (queue, parked) = (keylane::WorkQueue::new(), lock.clone());
    queue.add("vm");
    let wait = keylane::Action::wait_for(async move { parked.lock("vm").await.unwrap() });
    queue.try_get().unwrap().finish(wait);
    let mut item = queue.get().await.unwrap();
    let taken = tokio::time::timeout(SHORT, item.step_aside(lock.lock("vm"))).await;
    taken.expect("it waits for its own guard").unwrap().unlock().await.unwrap();
}
