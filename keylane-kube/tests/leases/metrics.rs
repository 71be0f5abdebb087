//! What the replicas report, as Prometheus would read it.

use std::time::Duration;

use keylane_kube::testing::ApiServer;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::sleep;

use crate::election::candidate;
use crate::server::{Namespace, linked_replica};
use crate::{LEASE, limit, shards};

/// The series that the alert rules for replicas read.
fn series_in_alerts() -> Vec<String> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../monitoring/alerts.yml");
    let file = std::fs::read_to_string(path).unwrap();
    let group = file.split("- name: ").find(|it| it.starts_with("keylane-replicas")).unwrap();
    let words = group.split(|it: char| !it.is_ascii_lowercase() && it != '_');
    let series: Vec<_> = words.filter(|word| word.contains('_')).map(str::to_owned).collect();
    assert!(!series.is_empty());
    series
}

#[tokio::test(start_paused = true)]
async fn leadership_shards_and_limits_are_reported_until_they_are_lost_or_dropped() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let read = |series: &str| -> u64 {
        let text = recorder.handle().render();
        let value = text.lines().find_map(|line| line.strip_prefix(series));
        value.unwrap_or_else(|| panic!("no {series} in {text}")).trim().parse().unwrap()
    };
    let ownership = [
        r#"leader_election_master_status{name="hosts"}"#,
        r#"keylane_shards_owned{name="racks"}"#,
        r#"keylane_shards_members{name="racks"}"#,
        r#"keylane_lease_losses_total{name="hosts",kind="term"}"#,
        r#"keylane_lease_losses_total{name="racks",kind="shards"}"#,
    ];
    let slots = || {
        ["size", "holders", "waiters"]
            .map(|it| read(&format!(r#"keylane_cluster_limit_{it}{{name="provisioning"}}"#)))
    };
    let requests = |result| {
        read(&format!(
            r#"keylane_lease_requests_total{{name="racks",kind="shards",result="{result}"}}"#
        ))
    };

    let server = ApiServer::new();
    let (replica, link) = linked_replica(&server, "pod");
    let leader = candidate(&Namespace::on(&server), replica.clone());
    let shards = shards::join(replica.clone()).await;
    let old = limit::open(replica.clone(), 5).await;
    let limit = limit::open(replica, 1).await;
    drop(old);
    limit::admit(&limit, "a").await;
    let tickets = [limit::refuse(&limit, "b").await, limit::refuse(&limit, "c").await];
    sleep(Duration::from_secs(1)).await;
    assert_eq!((ownership.map(read), slots()), ([1, 256, 1, 0, 0], [1, 1, 2]));
    // A list, a create and a watch.
    assert_eq!(["ok", "conflict", "error", "timeout"].map(requests), [3, 0, 0, 0]);

    for series in series_in_alerts() {
        assert!(recorder.handle().render().contains(&format!("{series}{{")), "no {series}");
    }

    link.set_cut(true);
    sleep(LEASE).await;
    assert_eq!((ownership.map(read), requests("timeout")), ([0, 0, 1, 1, 1], 2));
    link.set_cut(false);
    sleep(2 * LEASE).await;
    assert_eq!(ownership.map(read), [1, 256, 1, 1, 1]);

    leader.shut_down().await;
    drop((shards, limit, tickets));
    sleep(Duration::from_secs(1)).await;
    assert_eq!((ownership.map(read), slots()), ([0, 0, 0, 1, 1], [0, 0, 0]));
}
