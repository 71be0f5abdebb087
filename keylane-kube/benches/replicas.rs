//! What replicas cost and gain: time to fail over, Lease requests per admission, and throughput.
//!
//! `keylane-kube/test-cluster --run-bench replicas [failover|limit-bound|worker-bound]`

#![allow(dead_code, reason = "the replicas test uses more of the modules that it shares")]

#[path = "../tests/replicas/operator.rs"]
mod operator;
#[path = "../tests/replicas/process.rs"]
mod process;
#[path = "../tests/replicas/state.rs"]
mod state;
#[path = "../tests/support/mod.rs"]
mod support;

use std::num::NonZero;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use kube::ResourceExt;
use operator::{Mode, Order, Settings};
use process::{Process, become_replica_if_spawned, order_all, take};
use state::{one_of_provisioning, until_divided_among, writer};
use support::{Cluster, Namespace, Phase, peak_provisioning};

const NAMES: [&str; 3] = ["a", "b", "c"];

#[derive(Parser)]
struct Options {
    /// What to measure; everything unless given.
    parts: Vec<Part>,
    /// Hosts in each throughput run.
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(100..))]
    hosts: u16,
    /// Runs of each failover.
    #[arg(long, default_value = "5")]
    runs: NonZero<usize>,
    /// Cargo passes this to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Failover,
    /// 20 slots, each held for 200 ms: at most 100 hosts a second, whatever the replicas.
    LimitBound,
    /// Two calls of 100 ms per host and 8 workers: at most 40 hosts a second for each replica.
    WorkerBound,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    become_replica_if_spawned().await;
    let Options { parts, hosts, runs, .. } = Options::parse();
    let cluster = Cluster::shared().await;
    let base = Settings {
        kubeconfig: cluster.kubeconfig(),
        namespace: String::new(),
        mode: Mode::Sharded,
        limit: 20,
        lease_duration: Duration::from_secs(15),
        provisioning_time: Duration::ZERO,
        call_time: Duration::ZERO,
    };
    for part in if parts.is_empty() { Part::value_variants() } else { &parts } {
        match part {
            Part::Failover => report_failover(&cluster, &base, runs.get()).await,
            Part::LimitBound => {
                let provisioning_time = Duration::from_millis(200);
                let settings = Settings { provisioning_time, ..base.clone() };
                report_throughput("Bound by the limit", &cluster, settings, hosts.into()).await;
            }
            Part::WorkerBound => {
                let call_time = Duration::from_millis(100);
                let settings = Settings { limit: 60, call_time, ..base.clone() };
                report_throughput("Bound by the workers", &cluster, settings, hosts.into()).await;
            }
        }
    }
}

/// Starts the replicas in a new namespace. Returns once the limit is full, and nothing can finish.
async fn start(
    cluster: &Cluster,
    settings: Settings,
    replicas: usize,
    hosts: usize,
) -> (Namespace, Vec<Process>) {
    let namespace = cluster.namespace("bench").await;
    let settings = Settings { namespace: namespace.name.clone(), ..settings };
    let fleet = NAMES[..replicas].iter().map(|name| Process::spawn(name, &settings)).collect();
    if settings.mode == Mode::Sharded {
        until_divided_among(&namespace, &NAMES[..replicas]).await;
    }
    namespace.create_hosts(hosts, |_| "node".into()).await;
    one_of_provisioning(&namespace, settings.limit).await;
    (namespace, fleet)
}

async fn report_failover(cluster: &Cluster, base: &Settings, runs: usize) {
    println!("\nFailover among 3 replicas, with Leases of {:?}\n", base.lease_duration);
    println!("| Mode | The owner | Fastest | Median | Slowest |\n|---|---|--:|--:|--:|");
    for mode in [Mode::Leader, Mode::Sharded] {
        for (fate, kill) in [("shuts down", false), ("is killed", true)] {
            let mut times = Vec::new();
            for run in 0..runs {
                // The last renewal starts the clock, so spread the runs over a renewal period.
                let delay = (base.lease_duration / 5).mul_f64(run as f64 / runs as f64);
                let settings = Settings { mode, ..base.clone() };
                times.push(fail_over(cluster, settings, delay, kill).await.as_secs_f64());
            }
            times.sort_by(f64::total_cmp);
            let [fastest, median, slowest] = [0, runs / 2, runs - 1].map(|rank| times[rank]);
            println!("| {mode:?} | {fate} | {fastest:.2} s | {median:.2} s | {slowest:.2} s |");
        }
    }
}

/// The time from the end of a host's owner until another replica has written to that host.
async fn fail_over(cluster: &Cluster, settings: Settings, delay: Duration, kill: bool) -> Duration {
    let hosts = settings.limit;
    let (namespace, mut fleet) = start(cluster, settings, 3, hosts).await;
    let orphan = one_of_provisioning(&namespace, hosts).await;
    let mut owner = take(&mut fleet, writer(&orphan).unwrap());
    order_all(&mut fleet, Order::Finish).await;
    tokio::time::sleep(delay).await;

    let began = Instant::now();
    let end = async {
        if kill { owner.signal("KILL").await } else { owner.order(Order::ShutDown).await }
    };
    let is_taken_over =
        |host: &support::Host| host.uid() == orphan.uid() && host.phase() == Phase::Ready;
    tokio::join!(end, namespace.wait_for_hosts(1, is_taken_over));
    began.elapsed()
}

async fn report_throughput(title: &str, cluster: &Cluster, settings: Settings, hosts: usize) {
    println!("\n{title}: {hosts} hosts, {} slots\n", settings.limit);
    println!(
        "| Replicas | Hosts/s | Against no Leases | Lease requests per admission | Of them conflicts | Peak |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    let mut baseline = None;
    for (mode, replicas) in
        [(Mode::Alone, 1), (Mode::Sharded, 1), (Mode::Sharded, 2), (Mode::Sharded, 3)]
    {
        let settings = Settings { mode, ..settings.clone() };
        let (namespace, mut fleet) = start(cluster, settings, replicas, hosts).await;
        let began = Instant::now();
        order_all(&mut fleet, Order::Finish).await;
        namespace.wait_until_ready(hosts).await;
        let rate = hosts as f64 / began.elapsed().as_secs_f64();
        order_all(&mut fleet, Order::ShutDown).await;

        // From start-up to shutdown, with heartbeats, watches and the releases.
        let mut requests = namespace.requests();
        requests.retain(|it| it.resource == "leases" && it.user_agent.starts_with("replica-"));
        let conflicts = requests.iter().filter(|it| it.code == 409).count();
        let [all, conflicts] = [requests.len(), conflicts].map(|count| count as f64 / hosts as f64);
        let peak = peak_provisioning(&namespace.history().await);
        let ratio = rate / *baseline.get_or_insert(rate);
        let label = if mode == Mode::Alone { "1, no Leases".into() } else { replicas.to_string() };
        println!("| {label} | {rate:.0} | {ratio:.2}× | {all:.2} | {conflicts:.2} | {peak} |");
    }
}
