//! What probes and dashboards see.

use std::future::pending;

use k8s_openapi::api::core::v1::ConfigMap;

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
        let [failing] = &health().failing_watches[..] else { panic!("{}", health()) };
        assert!(failing.path.ends_with(resource) && health().is_ready());
        within(2 * SECOND, "it is not ready", || !health().is_ready()).await;

        // No event comes, and none is needed.
        link.intercept(|_| None);
        within(62 * SECOND, "it works again", || health().failing_watches.is_empty()).await;
    }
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
