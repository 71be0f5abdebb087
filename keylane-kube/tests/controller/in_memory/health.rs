//! What probes and dashboards see.

use std::future::pending;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ConfigMap;
use keylane_kube::replicas::ClusterLimit;
use keylane_kube::testing::Request;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_watch_that_fails_shows_at_once_and_ends_readiness_after_thirty_seconds() {
    for (resource, fault) in [("hosts", Fault::Refuse(403)), ("configmaps", Fault::Reset)] {
        let lab = Lab::with_hosts(0).await;
        let link = lab.link("a");
        let builder = alone(&link).owns(Api::<ConfigMap>::all(link.client()), Default::default());
        let running = Log::default().run(builder, succeed);
        let health = || running.handle.health();
        assert_eq!(health().to_string(), "not synced, leading");
        within(SECOND, "it is ready", || health().is_ready()).await;

        sleep(SECOND).await;
        link.intercept(move |it| (it.resource == resource).then_some(fault));
        link.break_watches();
        sleep(29 * SECOND).await;
        let [failing] = &health().failing_requests[..] else { panic!("{}", health()) };
        assert!(failing.path.ends_with(resource) && health().is_ready());
        within(2 * SECOND, "it is not ready", || !health().is_ready()).await;

        // No event comes, and none is needed.
        link.intercept(|_| None);
        within(62 * SECOND, "it works again", || health().failing_requests.is_empty()).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_relist_after_a_compaction_is_no_failure() {
    for (refused_page, mut first_watch) in
        [None, Some(20)].into_iter().flat_map(|page| [(page, None), (page, Some(Fault::Reset))])
    {
        let lab = Lab::with_hosts(40).await;
        let link = lab.link("a");
        let builder = Controller::builder(hosts(&link), watcher::Config::default().page_size(1));
        let running = Log::default().run(Role::Election.on(builder, &link), succeed);
        sleep(LEASE).await;
        let mut pages = 0;
        link.intercept(move |it| match (it.verb, &*it.resource) {
            (Verb::Watch, "hosts") => first_watch.take(),
            (Verb::List, "hosts") => {
                pages += 1;
                let is_refused = Some(pages) == refused_page;
                Some(if is_refused { Fault::Refuse(500) } else { Fault::Delay(SECOND) })
            }
            _ => None,
        });
        link.set_watch_lag(SECOND / 2);
        lab.add_two_and_compact().await;
        link.break_watches();

        within(LEASE, "it is told to list", || {
            running.handle.health().to_string().contains("too old")
        })
        .await;
        for _ in 0..100 {
            sleep(SECOND).await;
            let health = running.handle.health();
            assert!(health.leading && (health.is_ready() || refused_page.is_some()), "{health}");
        }
        assert_eq!(running.handle.health().to_string(), "synced, leading");
    }
}

#[tokio::test(start_paused = true)]
async fn being_told_to_list_after_an_outage_does_not_make_it_ready() {
    let lab = Lab::with_hosts(1).await;
    let link = lab.link("a");
    let running = Log::default().run(alone(&link), succeed);
    sleep(SECOND).await;
    fail_all(&link, Verb::Watch, Fault::Refuse(500));
    link.break_watches();
    sleep(600 * SECOND).await;
    lab.add_two_and_compact().await;

    link.intercept(|_| None);
    within(150 * SECOND, "it is ready", || running.handle.health().is_ready()).await;
    assert_eq!(running.store.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_streaming_list_ends_the_failure_of_a_watch() {
    let lab = Lab::with_hosts(3).await;
    let link = lab.link("a");
    fail_next(&link, Verb::Watch, Fault::Refuse(500));
    let builder = Controller::builder(hosts(&link), watcher::Config::default().streaming_lists());
    let running = Log::default().run(builder, succeed);
    sleep(60 * SECOND).await;
    let health = running.handle.health();
    assert!(health.is_ready(), "{health}");
}

#[tokio::test(start_paused = true)]
async fn a_namespace_that_has_listed_is_not_blamed_while_another_cannot() {
    let link = Lab::with_hosts(0).await.link("a");
    let mut once = Some(Fault::Refuse(500));
    link.intercept(move |it| match it.namespace.as_deref() {
        Some("closed") => Some(Fault::Refuse(403)),
        _ => once.take(),
    });
    let source =
        keylane_kube::Source::in_namespaces(hosts(&link), Default::default(), ["lab", "closed"]);
    let running = Log::default().run(Controller::for_source(source.unwrap()), succeed);
    sleep(LEASE).await;
    let health = running.handle.health();
    assert!(matches!(&health.failing_requests[..], [it] if it.path.contains("closed")), "{health}");
}

#[tokio::test(start_paused = true)]
async fn requests_for_leases_that_fail_show_and_end_readiness_until_they_work() {
    let kinds: [fn(&Request) -> bool; 3] =
        [|_| true, Request::is_write, |it| it.verb == Verb::Watch];
    for (role, is_denied) in ROLES.into_iter().flat_map(|role| kinds.map(|it| (role, it))) {
        for fault in [Fault::Refuse(403), Fault::Refuse(500), Fault::Hang] {
            let lab = Lab::with_hosts(0).await;
            let link = lab.link("a");
            let running = Log::default().run(role.builder(&link), succeed);
            let health = || running.handle.health();
            sleep(LEASE).await;
            link.intercept(move |it| (it.resource == "leases" && is_denied(it)).then_some(fault));
            link.break_watches();
            within(LEASE, "it shows", || health().to_string().contains("lab/leases")).await;
            assert!(health().is_ready());
            within(5 * LEASE, "it is not ready", || !health().is_ready()).await;
            for _ in 0..300 {
                sleep(SECOND).await;
                assert!(!health().is_ready(), "{role:?} {fault:?}");
            }

            link.intercept(|_| None);
            within(3 * LEASE, "it is well", || health().to_string() == "synced, leading").await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_in_an_unknown_format_ends_readiness() {
    for role in ROLES {
        let lab = Lab::with_hosts(0).await;
        let running = Log::default().run(role.builder(&lab.link("a")), succeed);
        sleep(LEASE).await;
        let leases = Api::<Lease>::namespaced(lab.server.client(), "lab");
        let newer = Patch::Merge(json!({"metadata": {"annotations": {"keylane/format": "2"}}}));
        for lease in leases.list(&Default::default()).await.unwrap() {
            leases.patch(&lease.name_any(), &PatchParams::default(), &newer).await.unwrap();
        }
        within(8 * LEASE, "it is not ready", || !running.handle.health().is_ready()).await;
        assert!(running.handle.health().to_string().contains("upgrade this replica"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_cluster_limit_that_fails_shows_only_in_the_health_of_its_own_controller() {
    let lab = Lab::with_hosts(0).await;
    let link = lab.link("a");
    let replica = replica(&link);
    let limit = ClusterLimit::open(&replica, "slots", 1).await.unwrap();
    let limited = alone(&link).cluster_limit(limit.clone(), Host::is_provisioning);
    let [limited, other] = [limited, alone(&link).sharded(&replica, "hosts")]
        .map(|builder| Log::default().run(builder, succeed));
    sleep(SECOND).await;
    let is_of_limit = |it: &Request| it.name.as_deref() == Some("slots.limit");
    link.intercept(move |it| is_of_limit(it).then_some(Fault::Refuse(403)));
    assert!(limit.release("a").await.is_err());
    let failing = |running: &Running| running.handle.health().failing_requests.len();
    assert_eq!((failing(&limited), failing(&other)), (1, 0));

    // Nothing tries again, so this one failure must neither end readiness nor stay.
    sleep(3 * LEASE - SECOND).await;
    assert!(limited.handle.health().is_ready());
    within(2 * SECOND, "it is forgotten", || failing(&limited) == 0).await;
}

#[tokio::test(start_paused = true)]
async fn a_member_leads_while_it_holds_shards() {
    let lab = Lab::with_hosts(0).await;
    let link = lab.link("a");
    let running = Log::default().run(Role::Shards.builder(&link), succeed);
    assert!(!running.handle.health().leading);
    within(LEASE, "it holds shards", || running.handle.health().leading).await;
    link.set_cut(true);
    within(LEASE, "they have run out", || !running.handle.health().leading).await;
}

#[tokio::test(start_paused = true)]
async fn the_series_of_controller_runtime_count_as_they_do_there() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let lab = Lab::with_hosts(0).await;
    let once = keylane::Backoff::exponential(HOUR, HOUR);
    let builder =
        alone(&lab.link("a")).queue(|queue| queue.name("lab").timeout(LEASE).backoff(once));
    let _running = Log::default().run(builder, async |host| match &*host.name_any() {
        "later" => Ok(Action::requeue_after(HOUR)),
        "waits" => Ok(Action::wait_for(pending::<()>())),
        "gives-up" => Ok(Action::give_up()),
        "fails" => anyhow::bail!("a failure that the test asked for"),
        "panics" => panic!("a panic that the test asked for"),
        "hangs" => pending().await,
        _ => Ok(Action::done()),
    });
    let value = |series: &str| {
        let text = recorder.handle().render().replace("controller=\"lab\"", "");
        let prefix = format!("controller_runtime_{series} ");
        let line = text.lines().find_map(|line| line.strip_prefix(&prefix));
        line.unwrap_or_else(|| panic!("no {series} in {text}")).parse::<u32>().unwrap()
    };
    let expected = [
        ("reconcile_total{,result=\"success\"}", 1),
        ("reconcile_total{,result=\"requeue_after\"}", 1),
        ("reconcile_total{,result=\"requeue\"}", 1),
        ("reconcile_total{,result=\"error\"}", 4),
        ("reconcile_errors_total{}", 4),
        ("terminal_reconcile_errors_total{}", 1),
        ("reconcile_panics_total{}", 1),
        ("reconcile_timeouts_total{}", 1),
        ("reconcile_time_seconds_count{}", 7),
        ("reconcile_time_seconds_sum{}", 15),
        ("active_workers{}", 0),
    ];
    assert!(expected.iter().all(|(series, _)| value(series) == 0), "each starts at zero");

    for name in ["succeeds", "later", "waits", "gives-up", "fails", "panics", "hangs"] {
        lab.create(name).await;
    }
    sleep(5 * SECOND).await;
    assert_eq!((value("active_workers{}"), value("max_concurrent_reconciles{}")), (1, 8));
    lab.delete("succeeds").await;
    sleep(LEASE).await;
    assert_eq!(expected.map(|(series, _)| (series, value(series))), expected);
}
