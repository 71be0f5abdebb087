//! Many replicas on one busy limit.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use keylane_kube::replicas::ClusterLimit;
use keylane_kube::testing::ApiServer;
use keylane_kube::{Action, Controller, ObjectKey};
use kube::ResourceExt;
use kube::api::{ListParams, Patch, PatchParams};
use kube::runtime::watcher;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::limit::{admit, open, refuse, until_slots_are};
use crate::link::Link;
use crate::server::{Namespace, linked_replica};
use crate::support::{Host, PATIENCE, Phase, peak_provisioning};
use crate::{LEASE, namespace};

on_both_servers! {
    ten_replicas_make_at_most_four_lease_requests_for_each_admission,
}

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Keeps `workers` names asking on each replica, and returns how often each replica was admitted.
async fn admissions(round_trips: &[u64], slots: usize, workers: usize, held: Duration) -> Vec<u32> {
    let server = ApiServer::new();
    let run = async |(n, round_trip): (usize, &u64)| {
        let (replica, link) = linked_replica(&server, &format!("pod-{n}"));
        link.set_round_trip(millis(*round_trip));
        let (limit, count) = (open(replica, slots).await, Cell::new(0));
        let work = async |worker| {
            loop {
                let name = format!("{n}-{worker}");
                limit.wait_for_slot(&name).await.unwrap();
                assert!(limit.in_use() <= slots);
                count.set(count.get() + 1);
                sleep(held).await;
                assert!(limit.release(&name).await.unwrap());
            }
        };
        let slowest = *round_trips.iter().max().unwrap();
        _ = timeout(millis(200 * slowest) + 4 * held, join_all((0..workers).map(work))).await;
        count.get()
    };
    join_all(round_trips.iter().enumerate().map(run)).await
}

#[tokio::test(start_paused = true)]
async fn a_replica_ten_times_farther_away_gets_half_an_equal_share() {
    let cases: [(&[u64], _, _); 6] = [
        (&[10, 10, 100], 20, millis(200)),
        (&[10, 10, 100], 20, millis(0)),
        (&[10, 10, 100], 1, millis(50)),
        (&[50, 50, 500], 20, millis(200)),
        (&[10, 100], 20, millis(200)),
        (&[10, 10, 10, 10, 10, 10, 10, 10, 100, 100], 20, millis(200)),
    ];
    for (round_trips, slots, held) in cases {
        let counts = admissions(round_trips, slots, 20, held).await;
        println!("{round_trips:?} ms away, {slots} slots of {held:?}: {counts:?}");
        let equal_share = counts.iter().sum::<u32>() / counts.len() as u32;
        assert!(counts.iter().all(|count| *count > 20 && 2 * count >= equal_share));
    }
}

#[tokio::test(start_paused = true)]
async fn taking_turns_costs_near_replicas_little_throughput() {
    for replicas in [1, 3] {
        // 2.8 seconds, in which a slot can be used 14 times if requests take no time.
        let total: u32 = admissions(&vec![10; replicas], 20, 30, millis(200)).await.iter().sum();
        println!("{replicas} replicas: {total}");
        assert!(total >= 20 * 14 * 3 / 4);
    }
}

#[tokio::test(start_paused = true)]
async fn twenty_replicas_on_a_slow_server_all_get_turns() {
    let counts = admissions(&[500; 20], 20, 2, Duration::from_secs(10)).await;
    println!("{counts:?}");
    assert!(counts.iter().all(|count| *count >= 2));
}

#[tokio::test(start_paused = true)]
async fn a_far_replica_gets_its_writes_in_though_nobody_waits_for_a_slot() {
    let counts = admissions(&[10, 10, 100], 1000, 5, millis(20)).await;
    assert!(counts[2] >= 40, "{counts:?}");
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_lost_a_race_waits_until_the_replica_is_in_line() {
    let server = ApiServer::new();
    let (replica, link) = linked_replica(&server, "late");
    link.set_round_trip(millis(100));
    link.set_watch_lag(millis(50));
    let (late, other) = (open(replica, 1).await, open(linked_replica(&server, "other").0, 1).await);
    admit(&other, "holder").await;
    let _place = refuse(&late, "first").await;
    other.release("holder").await.unwrap();
    drop(refuse(&other, "second").await);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_cannot_run_lets_the_next_go_ahead_and_keeps_its_place() {
    let limit = open(linked_replica(&ApiServer::new(), "pod").0, 0).await;
    let _never_polled = refuse(&limit, "blocked").await;
    let (second, _third) = (refuse(&limit, "second").await, refuse(&limit, "third").await);
    let start = Instant::now();
    limit.set_limit(1);
    let _turn = timeout(LEASE, second).await.unwrap();
    assert_eq!(start.elapsed(), LEASE / 5);
    admit(&limit, "second").await;

    limit.release("second").await.unwrap();
    admit(&limit, "blocked").await;
    assert_eq!(limit.waiting(), 1);
}

#[tokio::test(start_paused = true)]
async fn any_number_of_dead_replicas_in_line_cost_two_fifths_of_a_lease_duration() {
    for (dead, slots, tries_only) in [(1, 1, false), (20, 1, false), (20, 20, false), (20, 1, true)]
    {
        let server = ApiServer::new();
        let limit = open(linked_replica(&server, "live").0, 1).await;
        admit(&limit, "holder").await;
        let mut tickets = Vec::new();
        for n in 0..dead {
            let (replica, link) = linked_replica(&server, &format!("dead-{n}"));
            tickets.push(refuse(&open(replica, 1).await, "never").await);
            link.set_cut(true);
        }
        let start = Instant::now();
        limit.set_limit(slots);
        limit.release("holder").await.unwrap();
        while tries_only && !limit.try_admit("next").await.unwrap() && start.elapsed() < LEASE {
            sleep(millis(10)).await;
        }
        limit.wait_for_slot("next").await.unwrap();
        assert!((LEASE / 5..2 * LEASE / 5).contains(&start.elapsed()), "{:?}", start.elapsed());
    }
}

/// Takes a slot, is in flight for 2 seconds, and is ready.
async fn provision(
    host: Arc<Host>,
    context: Arc<(Namespace, ClusterLimit)>,
) -> anyhow::Result<Action> {
    let (namespace, limit) = &*context;
    let phase = match host.phase() {
        Phase::New => match limit.admit(&ObjectKey::of(&*host)).await? {
            Ok(()) => Phase::Provisioning,
            Err(ticket) => return Ok(Action::wait_for(ticket)),
        },
        Phase::Provisioning => {
            sleep(Duration::from_secs(2)).await;
            Phase::Ready
        }
        Phase::Ready => return Ok(Action::done()),
    };
    let metadata = json!({"resourceVersion": host.resource_version()});
    let patch = Patch::Merge(json!({"metadata": metadata, "status": {"phase": phase}}));
    namespace.hosts().patch_status(&host.name_any(), &PatchParams::default(), &patch).await?;
    Ok(Action::done())
}

async fn ten_replicas_make_at_most_four_lease_requests_for_each_admission() {
    let namespace = namespace().await;
    // Every request for a Lease counts, from the start: heartbeats and conflicts too.
    let link = Link::new(&namespace);
    link.set_delay(millis(2));
    let start = async |_| {
        let replica = link.replica().lease_duration(LEASE);
        let limit = open(replica.clone(), 20).await;
        let controller = Controller::builder(namespace.hosts(), watcher::Config::default())
            .sharded(&replica, "hosts")
            .cluster_limit(limit.clone(), Host::is_provisioning)
            .queue(|queue| queue.concurrency(64))
            .build();
        tokio::spawn(controller.unwrap().run(provision, Arc::new((namespace.clone(), limit))));
    };
    join_all((0..10).map(start)).await;
    namespace.create_hosts(300, |_| "node".into()).await;
    let (hosts, began) = (namespace.hosts(), Instant::now());
    while hosts
        .list(&ListParams::default())
        .await
        .unwrap()
        .iter()
        .any(|it| it.phase() != Phase::Ready)
    {
        assert!(began.elapsed() < PATIENCE);
        sleep(Duration::from_secs(2)).await;
    }
    let per_admission = link.lease_requests() as f64 / 300.0;
    println!("{per_admission:.2} Lease requests for each admission, in {:?}", began.elapsed());
    until_slots_are(&namespace, &[]).await;
    assert_eq!(peak_provisioning(&namespace.history().await), 20);
    assert!(per_admission <= 4.0);
}
