//! Lists and watches that fail, hang or are stale.

use k8s_openapi::api::core::v1::ConfigMap;
use keylane_kube::ProvisioningLimit;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_list_that_always_fails_is_tried_about_as_often_as_by_kube_runtime() {
    let lab = Lab::with_hosts(0).await;
    let links = ["alone", "leader", "owns", "watches", "kube-runtime"].map(|name| lab.link(name));
    for link in &links {
        link.intercept(|it| {
            (it.verb == Verb::List && it.resource != "leases").then_some(Fault::Refuse(500))
        });
    }
    let config = watcher::Config::default;
    let related = alone(&lab.link("healthy")).owns(hosts(&links[2]), config()).watches(
        Api::<ConfigMap>::all(links[3].client()),
        config(),
        |_| None,
    );
    let builders = [alone(&links[0]), Role::Election.builder(&links[1]), related];
    let _running = builders.map(|builder| Log::default().run(builder, succeed));
    let theirs = kube::runtime::Controller::new(hosts(&links[4]), config()).run(
        async |_, _| Ok::<_, kube::Error>(kube::runtime::controller::Action::await_change()),
        |_, _, _| kube::runtime::controller::Action::await_change(),
        Arc::new(()),
    );
    _ = tokio::time::timeout(HOUR, futures::StreamExt::count(theirs)).await;

    let requests = lab.server.requests();
    let tries = |link| requests.iter().filter(|it| &*it.link == link && it.code == 500).count();
    let theirs = tries("kube-runtime");
    for link in ["alone", "leader", "owns", "watches"] {
        assert!(tries(link).abs_diff(theirs) < theirs / 3, "{link}: {} to {theirs}", tries(link));
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_that_is_never_answered_is_made_again() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let [own, related] = ["own", "related"].map(|name| lab.link(name));
    fail_next(&own, Verb::List, Fault::Hang);
    fail_next(&related, Verb::List, Fault::Hang);
    let _running = log.run(alone(&own).owns(hosts(&related), Default::default()), succeed);
    let is_watching = || lab.server.requests().iter().any(|it| &*it.link == "related");
    within(70 * SECOND, "both have listed", || log.len() > 0 && is_watching()).await;
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_is_dead_but_open_is_replaced_within_a_minute_and_without_a_list() {
    let (lab, log) = (Lab::with_hosts(0).await, Log::default());
    let link = lab.link("a");
    let _running = log.run(alone(&link), succeed);
    sleep(2 * SECOND).await;
    // The open watch is stuck behind this event, and a new one would not be.
    link.set_watch_lag(HOUR);
    lab.create("new").await;
    sleep(SECOND).await;
    link.set_watch_lag(Duration::ZERO);
    within(59 * SECOND, "the host runs", || log.len() == 1).await;
    assert_eq!(lab.server.requests().iter().filter(|it| it.request.verb == Verb::List).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_controller_with_a_limit_never_starts_from_a_stale_list() {
    let configs =
        [watcher::Config::default().streaming_lists(), watcher::Config::default().any_semantic()];
    for config in configs {
        for role in [None, Some(Role::Election)] {
            let (lab, in_use) = (Lab::with_hosts(2).await, Log::default());
            sleep(2 * HOUR).await;
            set_phase(&lab.hosts, &name(1), Phase::Provisioning).await.unwrap();
            let (link, limit, seen) = (lab.link("a"), ProvisioningLimit::new(1), in_use.clone());
            link.intercept(|_| Some(Fault::Stale(HOUR)));
            let builder = Controller::builder(hosts(&link), config.clone())
                .limit(limit.clone(), Host::is_provisioning);
            let builder = role.into_iter().fold(builder, |builder, role| role.on(builder, &link));
            let _running = Log::default().run(builder, move |host| {
                seen.push(limit.in_use().to_string());
                succeed(host)
            });
            sleep(SECOND).await;
            assert_eq!(in_use.take(), ["1", "1"]);
            let requests = lab.server.requests();
            assert!(requests.iter().all(|it| it.request.param("resourceVersion") != Some("0")));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_controller_that_a_stale_list_cannot_harm_lists_as_it_was_told_to() {
    let (lab, log) = (Lab::with_hosts(2).await, Log::default());
    let config = watcher::Config::default().streaming_lists();
    let _running = log.run(Controller::builder(hosts(&lab.link("a")), config), succeed);
    sleep(SECOND).await;
    assert_eq!(log.take(), ["host-000", "host-001"]);
    assert!(lab.server.requests().iter().all(|it| it.request.verb != Verb::List));
}

#[cfg(feature = "metrics")]
#[tokio::test(start_paused = true)]
async fn watch_errors_are_counted_from_zero() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let lab = Lab::with_hosts(0).await;
    let link = lab.link("a");
    fail_next(&link, Verb::List, Fault::Refuse(403));
    let builder = alone(&link).owns(hosts(&lab.link("related")), Default::default());
    let _running = Log::default().run(builder, succeed);
    sleep(LEASE).await;
    let text = recorder.handle().render();
    assert!(text.contains("keylane_watch_errors_total{kind=\"Host\",watch=\"own\"} 1\n"), "{text}");
    assert!(text.contains("keylane_watch_errors_total{kind=\"Host\",watch=\"related\"} 0\n"));
}
