//! The series of a named throttle and a named adaptive limit.

use keylane::{Adaptive, AdaptiveLimit, Rate, Throttle};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tokio::time::advance;
use tokio_test::task::spawn;
use tokio_test::{assert_pending, assert_ready};

use crate::support::secs;

/// All but the quantiles, without the prefix and the name that they share.
fn series(recorder: &PrometheusRecorder, prefix: &str) -> Vec<String> {
    let page = recorder.handle().render();
    let lines =
        page.lines().filter(|line| line.starts_with("keylane") && !line.contains("quantile"));
    let short = |line: &str| line.strip_prefix(prefix).unwrap().replace(r#"name="arm""#, "");
    let mut series = Vec::from_iter(lines.map(short));
    series.sort_unstable();
    series
}

#[tokio::test(start_paused = true)]
async fn a_throttle_counts_each_request_once_and_names_no_key() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let named = || Throttle::named("arm", Rate::window(2, secs(10))).unwrap();
    let throttle = metrics::with_local_recorder(&recorder, named);
    throttle.acquire("vm-1").await;
    throttle.acquire_all([("vm-1", 1), ("vm-2", 1)]).await.unwrap();
    throttle.try_acquire("vm-3").unwrap();
    throttle.try_acquire("vm-1").unwrap_err();
    throttle.try_acquire_many("vm-1", 2).unwrap_err();
    throttle.try_acquire_all([("vm-1", 1)]).unwrap_err();
    throttle.pause("vm-2", secs(1));
    throttle.pause_without_burst("vm-3", secs(1));
    let mut waiters = [(); 3].map(|()| spawn(throttle.acquire("vm-1")));
    waiters.iter_mut().for_each(|waiter| assert_pending!(waiter.poll()));
    let [mut served, cancelled, _waiting] = waiters;
    advance(secs(10)).await;
    assert_ready!(served.poll());
    drop(cancelled);
    assert_eq!(
        series(&recorder, "keylane_throttle_"),
        [
            "pauses_total{} 2",
            r#"requests_total{,result="passed"} 4"#,
            r#"requests_total{,result="refused"} 3"#,
            "wait_seconds_count{} 2",
            "wait_seconds_sum{} 20",
            "waiters{} 1",
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn an_adaptive_limit_sums_its_backends_and_falls_to_zero_when_it_is_gone() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let named = || AdaptiveLimit::named("arm", Adaptive::between(1, 2)).unwrap();
    let limit = metrics::with_local_recorder(&recorder, named);
    (0..8).for_each(|_| limit.try_acquire("west").unwrap().overloaded());
    limit.try_acquire("north").unwrap().succeeded();
    drop(limit.try_acquire("north"));
    let permits = [(); 2].map(|()| limit.try_acquire("east").unwrap());
    let mut waiter = spawn(limit.acquire("east"));
    assert_pending!(waiter.poll());
    assert_eq!(
        series(&recorder, "keylane_adaptive_"),
        [
            r#"calls_total{,result="failed"} 1"#,
            r#"calls_total{,result="overloaded"} 8"#,
            r#"calls_total{,result="succeeded"} 1"#,
            "in_flight{} 2",
            "limit{} 3",
            "outages{} 1",
            "wait_seconds_count{} 0",
            "wait_seconds_sum{} 0",
            "waiters{} 1",
        ]
    );

    drop((waiter, permits));
    drop(limit);
    let left = series(&recorder, "keylane_adaptive_");
    for gauge in ["in_flight", "limit", "outages", "waiters"] {
        assert!(left.contains(&format!("{gauge}{{}} 0")), "{left:?}");
    }
}

#[test]
fn without_a_name_they_report_nothing() {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        Throttle::new(Rate::window(1, secs(1))).unwrap().try_acquire(0).unwrap();
        AdaptiveLimit::new(Adaptive::between(1, 2)).unwrap().try_acquire(0).unwrap().succeeded();
    });
    assert_eq!(recorder.handle().render(), "");
}
