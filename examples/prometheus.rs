//! Serves the metrics of a busy queue, its limits and its throttle to Prometheus, on loopback.
//!
//! ```text
//! cargo run --example prometheus --features metrics
//! curl http://127.0.0.1:9184/metrics
//! ```

use std::error::Error;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use clap::Parser;
use keylane::{Action, Adaptive, AdaptiveLimit, Demand, ProvisioningLimit, Rate, Throttle};
use keylane::{WorkQueue, step_aside};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder};
use tokio::time::sleep;

/// Serves the metrics of a busy queue, its limits and its throttle to Prometheus, until Ctrl-C.
#[derive(Parser)]
struct Flags {
    /// The port on 127.0.0.1
    #[arg(long, default_value_t = 9184)]
    port: u16,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, Flags::parse().port));

    // Without buckets the exporter writes summaries, and Kubernetes dashboards expect histograms.
    let buckets = Vec::from_iter((-8..=3).map(|power| 10_f64.powi(power)));
    // The recorder has to be installed before the queue and the limits are made.
    PrometheusBuilder::new()
        .with_http_listener(address)
        .set_buckets_for_metric(Matcher::Prefix("workqueue_".into()), &buckets)?
        .set_buckets_for_metric(Matcher::Suffix("_wait_seconds".into()), &buckets)?
        .install()?;

    let queue = WorkQueue::builder().name("hosts").build()?;
    let limit = ProvisioningLimit::named("provisioning", 5);
    limit.set_scope_limit("rack", 2);
    limit.set_failure_budget(10);
    let calls = Throttle::named("calls", Rate::bucket(10, Duration::from_secs(1), 1))?;
    let regions = AdaptiveLimit::named("regions", Adaptive::between(1, 2))?;
    let backend = Backend { limit, calls, regions };
    queue.add_spread(0..100, Duration::from_secs(2));
    println!("serving http://{address}/metrics until Ctrl-C");

    tokio::select! {
        () = queue.run(|host| reconcile(host, backend.clone())) => {}
        interrupted = tokio::signal::ctrl_c() => interrupted?,
    }
    println!("stopped at {:?}", queue.stats());
    Ok(())
}

/// What a host has to pass before its call.
#[derive(Clone)]
struct Backend {
    limit: ProvisioningLimit<u32>,
    calls: Throttle<&'static str>,
    regions: AdaptiveLimit<u32>,
}

async fn reconcile(host: u32, backend: Backend) -> Result<Action, &'static str> {
    let Backend { limit, calls, regions } = backend;
    let rack = Demand::new().scope("rack", (host / 10).to_string(), 1);
    if let Err(ticket) = limit.admit_with(host, rack) {
        return Ok(Action::wait_for(ticket));
    }
    step_aside(calls.acquire("writes")).await;
    let permit = step_aside(regions.acquire(host % 2)).await;
    sleep(Duration::from_millis(fastrand::u64(50..500))).await;
    if fastrand::f64() < 0.1 {
        permit.overloaded();
        calls.pause("writes", Duration::from_millis(200));
        return Err("the backend is busy");
    }
    permit.succeeded();
    limit.release(&host);
    Ok(Action::requeue_after(Duration::from_secs(5)))
}
