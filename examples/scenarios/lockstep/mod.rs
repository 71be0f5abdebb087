//! A thousand new hosts at once: first their steps, and then the limit on provisioning.

mod provisioning;
mod steps;

use std::time::Duration;

use clap::Parser;
use keylane::{Jitter, WorkQueue};

use crate::Report;
use crate::flags::{Concurrency, concurrency, count, count_or_zero, factor, time, time_or_zero};
use crate::sim::CHECKED;

/// New hosts that take turns at every step, so that none is ready until nearly all are
#[derive(Parser)]
pub struct Flags {
    /// How many hosts arrive at once
    #[arg(long, default_value = "1000", value_parser = count)]
    hosts: u32,
    /// How many reconciles a host needs before it can be provisioned
    #[arg(long, default_value = "20", value_parser = count)]
    steps: u32,
    /// How long a reconcile takes
    #[arg(long, default_value = "100ms", value_parser = time)]
    step_time: Duration,
    /// The concurrencies to try for the steps; jitter is swept at the first
    #[arg(long, default_value = "3,8", value_delimiter = ',', value_parser = concurrency)]
    concurrency: Vec<Concurrency>,
    /// The jitters to sweep, in multiples of hosts × step time / concurrency
    #[arg(long, default_value = "1,1.5,1.9,2.3,3", value_delimiter = ',', value_parser = factor)]
    jitter_factors: Vec<f64>,
    /// How many advances in a row keep a host's place in line
    #[arg(long, default_value = "32", value_parser = count_or_zero)]
    max_advances: u32,
    /// How many hosts may be provisioning at once
    #[arg(long, default_value = "20", value_parser = count)]
    limit: u32,
    /// The concurrencies to try for provisioning
    #[arg(long, default_value = "8,64,unbounded", value_delimiter = ',', value_parser = concurrency)]
    provision_concurrency: Vec<Concurrency>,
    /// How long provisioning takes
    #[arg(long, default_value = "600s", value_parser = time)]
    provision_time: Duration,
    /// How often a provisioning host is checked
    #[arg(long, default_value = "10s", value_parser = time)]
    check_every: Duration,
    /// A refused host that polls asks again after once to twice this time
    #[arg(long, default_value = "60s", value_parser = time)]
    ask_again: Duration,
    /// How stale the count is that a soft limit reads
    #[arg(long, default_value = "5s", value_parser = time_or_zero)]
    lag: Duration,
}

pub fn replay(flags: &Flags, seed: u64) -> Report {
    let (steps, steps_chart) = steps::compare(flags, seed);
    let (limits, limits_chart) = provisioning::compare(flags, seed);
    Report {
        tables: vec![steps, steps::sweep_jitter(flags, seed), limits],
        charts: vec![steps_chart, limits_chart],
    }
}

fn queue_of_hosts(
    flags: &Flags,
    concurrency: Concurrency,
    jitter: Jitter,
    seed: u64,
) -> WorkQueue<usize> {
    let queue = WorkQueue::builder()
        .concurrency(concurrency.0)
        .max_advances(flags.max_advances)
        .jitter(jitter)
        .seed(seed)
        .build()
        .expect(CHECKED);
    (0..flags.hosts as usize).for_each(|host| queue.add(host));
    queue
}
