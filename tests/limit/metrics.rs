use keylane::ProvisioningLimit;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

/// Size, holders and waiters.
fn gauges(exporter: &PrometheusHandle) -> [u32; 3] {
    let page = exporter.render();
    ["size", "holders", "waiters"].map(|gauge| {
        let series = format!(r#"keylane_limit_{gauge}{{name="hosts"}} "#);
        page.lines().find_map(|line| line.strip_prefix(&series)).unwrap().parse().unwrap()
    })
}

#[test]
fn a_named_limit_reports_every_change_and_falls_to_zero_when_it_is_gone() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let exporter = &recorder.handle();
    let limit = metrics::with_local_recorder(&recorder, || ProvisioningLimit::named("hosts", 2));
    assert_eq!(gauges(exporter), [2, 0, 0]);

    let permit = limit.try_acquire();
    limit.admit(0).unwrap();
    let (first, second) = (limit.admit(1), limit.admit(2));
    assert_eq!(gauges(exporter), [2, 2, 2]);
    drop(second);
    assert_eq!(gauges(exporter), [2, 2, 1]);
    drop(permit);
    assert_eq!(gauges(exporter), [2, 2, 0]);
    limit.begin_sync().finish([0, 7, 8], std::time::Duration::ZERO);
    limit.set_limit(3);
    assert_eq!(gauges(exporter), [3, 4, 0]);

    drop((first, limit));
    assert_eq!(gauges(exporter), [0, 0, 0]);
}

#[test]
fn a_limit_without_a_name_reports_nothing() {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || ProvisioningLimit::new(2).adopt(0));
    assert_eq!(recorder.handle().render(), "");
}
