//! Limits, where the server has a say.

use k8s_openapi::api::core::v1::ConfigMap;
use keylane_kube::replicas::ClusterLimit;
use keylane_kube::{Error, ObjectKey, ProvisioningLimit};

use super::*;

const GRACE: Duration = Duration::from_secs(10);

async fn cluster_limit(link: &Link) -> ClusterLimit {
    ClusterLimit::open(&replica(link), "slots", 2).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_read_that_is_never_answered_does_not_stop_the_audit() {
    let lab = Lab::with_hosts(0).await;
    let (link, key) = (lab.link("a"), ObjectKey::of(&lab.create("unused").await));
    let (local, cluster) = (ProvisioningLimit::new(1), cluster_limit(&link).await);
    let builder = alone(&link)
        .limit(local.clone(), Host::is_provisioning)
        .cluster_limit(cluster.clone(), Host::is_provisioning);
    let _running = Log::default().run(builder, succeed);
    sleep(SECOND).await;

    fail_next(&link, Verb::List, Fault::HangReply);
    assert!(local.try_admit(key.clone()));
    within(30 * SECOND + 4 * GRACE, "the local slot is free", || local.in_use() == 0).await;
    fail_next(&link, Verb::List, Fault::HangReply);
    cluster.wait_for_slot(&key).await.unwrap();
    within(30 * SECOND + 4 * GRACE, "the cluster's slot is free", || cluster.in_use() == 0).await;
}

#[tokio::test(start_paused = true)]
async fn a_slot_that_a_lagging_replica_adopted_lets_no_new_operation_past_the_limit() {
    let lab = Lab::with_hosts(2).await;
    let start = async |link: &Link| {
        let limit = ClusterLimit::open(&replica(link), "slots", 1).await.unwrap();
        let builder = alone(link).cluster_limit(limit.clone(), Host::is_provisioning);
        (limit, Log::default().run(builder, succeed))
    };
    let landed =
        ObjectKey::of(&set_phase(&lab.hosts, &name(0), Phase::Provisioning).await.unwrap());
    let (limit, _running) = start(&lab.link("a")).await;
    let link = lab.link("lagging");
    link.intercept(|it| match (&*it.resource, it.verb) {
        ("hosts", Verb::List) => Some(Fault::DelayReply(3 * SECOND)),
        ("hosts", _) => Some(Fault::Hang),
        _ => None,
    });
    let (lagging, _lagging) = start(&link).await;
    sleep(SECOND).await;
    set_phase(&lab.hosts, &name(0), Phase::Ready).await.unwrap();
    limit.wait_for_slot(&ObjectKey::of(&lab.hosts.get(&name(1)).await.unwrap())).await.unwrap();
    set_phase(&lab.hosts, &name(1), Phase::Provisioning).await.unwrap();
    within(3 * SECOND, "the old list is adopted", || limit.in_use() == 2).await;

    assert!(lagging.admit(&landed).await.unwrap().is_ok(), "to that replica it is in flight");
    let ticket = limit.admit(&landed).await.unwrap().unwrap_err();
    assert_eq!(limit.in_use(), 1);
    set_phase(&lab.hosts, &name(1), Phase::Ready).await.unwrap();
    let _turn = tokio::time::timeout(SECOND, ticket).await.unwrap();
    assert!(limit.admit(&landed).await.unwrap().is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_lagging_replica_that_asked_again_frees_no_slot_of_a_later_operation() {
    let lab = Lab::with_hosts(1).await;
    let key = ObjectKey::of(&set_phase(&lab.hosts, &name(0), Phase::Provisioning).await.unwrap());
    let start = async |link: &Link| {
        let limit = cluster_limit(link).await;
        let builder = alone(link).cluster_limit(limit.clone(), Host::is_provisioning);
        let running = Log::default().run(builder, succeed);
        sleep(SECOND).await;
        (limit, running)
    };
    let (limit, first_owner) = start(&lab.link("a")).await;
    let link = lab.link("lagging");
    let (lagging, _running) = start(&link).await;
    link.set_watch_lag(4 * SECOND);
    set_phase(&lab.hosts, &name(0), Phase::Ready).await.unwrap();
    sleep(2 * SECOND).await;
    limit.wait_for_slot(&key).await.unwrap();
    set_phase(&lab.hosts, &name(0), Phase::Provisioning).await.unwrap();
    shut_down(first_owner).await;

    lagging.wait_for_slot(&key).await.unwrap();
    for _ in 0..100 {
        sleep(SECOND / 10).await;
        assert!(limit.holds(&key));
    }
    set_phase(&lab.hosts, &name(0), Phase::Ready).await.unwrap();
    within(5 * SECOND, "the slot is free", || limit.in_use() == 0).await;
}

fn config_maps(link: &Link, limit: ClusterLimit) -> ControllerBuilder<ConfigMap> {
    Controller::builder(Api::all(link.client()), Default::default()).cluster_limit(limit, |_| true)
}

#[tokio::test(start_paused = true)]
async fn a_cluster_limit_refuses_a_second_kind_in_this_process_or_another() {
    let lab = Lab::with_hosts(1).await;
    set_phase(&lab.hosts, &name(0), Phase::Provisioning).await.unwrap();
    let link = lab.link("a");
    let limit = cluster_limit(&link).await;
    let for_hosts = || alone(&link).cluster_limit(limit.clone(), Host::is_provisioning);
    let _running = Log::default().run(for_hosts(), succeed);
    assert!(for_hosts().build().is_ok(), "the same kind may share it");

    let error = config_maps(&link, limit.clone()).build().unwrap_err();
    assert!(matches!(error, Error::ClusterLimitShared { .. }));
    assert!(
        ["configmaps", "hosts.keylane.example"].iter().all(|it| error.to_string().contains(it))
    );
    sleep(SECOND).await;
    assert!(config_maps(&link, cluster_limit(&lab.link("b")).await).build().is_err());
}

#[tokio::test(start_paused = true)]
async fn two_kinds_that_start_on_a_cluster_limit_at_once_do_not_free_each_others_slots() {
    let lab = Lab::with_hosts(1).await;
    set_phase(&lab.hosts, &name(0), Phase::Provisioning).await.unwrap();
    let [a, b] = ["a", "b"].map(|name| lab.link(name));
    let (ours, theirs) = (cluster_limit(&a).await, cluster_limit(&b).await);
    let other_kind = config_maps(&b, theirs).build().unwrap();
    let _running =
        Log::default().run(alone(&a).cluster_limit(ours.clone(), Host::is_provisioning), succeed);
    tokio::spawn(other_kind.run(async |_, _| anyhow::Ok(Action::done()), Arc::new(())));
    sleep(SECOND).await;
    let writes = lab.server.history::<k8s_openapi::api::coordination::v1::Lease>().len();
    sleep(10 * GRACE).await;
    assert_eq!(ours.in_use(), 1);
    assert_eq!(lab.server.history::<k8s_openapi::api::coordination::v1::Lease>().len(), writes);
}

#[tokio::test(start_paused = true)]
async fn an_object_that_leaves_the_selector_keeps_its_slots_while_it_is_in_flight() {
    let (lab, log) = (Lab::with_hosts(2).await, Log::default());
    let link = lab.link("a");
    let (local, cluster) = (ProvisioningLimit::new(2), cluster_limit(&link).await);
    let builder =
        Controller::builder(hosts(&link), watcher::Config::default().labels("watched=yes"))
            .limit(local.clone(), Host::is_provisioning)
            .cluster_limit(cluster.clone(), Host::is_provisioning)
            .on_delete(log.deletes());
    let _running = log.run(builder, succeed);
    for number in 0..2 {
        set_phase(&lab.hosts, &name(number), Phase::Provisioning).await.unwrap();
    }
    sleep(SECOND).await;
    let in_use = || (local.in_use(), cluster.in_use());
    assert_eq!(in_use(), (2, 2));

    lab.patch(&name(0), json!({"metadata": {"labels": null}})).await;
    lab.delete(&name(1)).await;
    within(SECOND, "only the deleted host's slots are free", || in_use() == (1, 1)).await;
    sleep(10 * GRACE).await;
    assert_eq!((in_use(), log.count("deleted host-000")), ((1, 1), 0));
    set_phase(&lab.hosts, &name(0), Phase::Ready).await.unwrap();
    within(GRACE + SECOND, "the other's are free", || in_use() == (0, 0)).await;
}

#[test]
fn adoptions_do_not_pile_up_while_the_server_is_away() {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let _kept = runtime.block_on(async {
        let lab = Lab::with_hosts(100).await;
        for number in 0..100 {
            set_phase(&lab.hosts, &name(number), Phase::Provisioning).await.unwrap();
        }
        let leases = lab.link("leases");
        let limit = cluster_limit(&leases).await;
        leases.set_cut(true);
        let builder = alone(&lab.link("a")).cluster_limit(limit, Host::is_provisioning);
        let running = Log::default().run(builder, succeed);
        sleep(10 * GRACE).await;
        running
    });
    // 360 audits, each of which finds 100 hosts in flight with no slot.
    let hour = allocation_counter::measure(|| runtime.block_on(async { sleep(HOUR).await }));
    assert!(hour.bytes_current < 200_000, "it grew by {} bytes", hour.bytes_current);
}
