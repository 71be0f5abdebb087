//! Takes hosts from new to ready under a hard provisioning limit, and is restarted halfway.
//!
//! ```text
//! cargo run --release --example provision -- --hosts 1000 --limit 20
//! ```
//!
//! `controller.rs` is the part to copy. `backend.rs` stands in for the hardware.

mod backend;
mod controller;

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use keylane::{Adaptive, ConfigError};
use tokio::time::{Instant, interval, sleep};

use crate::backend::Backend;
use crate::controller::{Controller, Settings};

/// Takes hosts from new to ready under a hard provisioning limit, and is restarted halfway.
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
struct Flags {
    /// How many hosts to provision
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    hosts: u32,
    /// How many hosts are reconciled at once
    #[arg(long, default_value_t = 16)]
    concurrency: usize,
    /// Let the concurrency find itself, from 1 to 512, starting at --concurrency
    #[arg(long)]
    adaptive: bool,
    /// How many hosts may provision at once
    #[arg(long, default_value = "20")]
    limit: NonZeroUsize,
    /// The largest fraction by which a poll or a retry is put off
    #[arg(long, default_value_t = 0.1)]
    jitter: f64,
}

#[tokio::main]
async fn main() -> ExitCode {
    provision(Flags::parse()).await.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::from(2)
    })
}

async fn provision(flags: Flags) -> Result<ExitCode, ConfigError> {
    let Flags { hosts, concurrency, adaptive, limit, jitter } = flags;
    let adaptive = adaptive.then_some(Adaptive::between(1, 512));
    let settings = Settings { concurrency, adaptive, limit: limit.get(), jitter };
    let backend = Arc::new(Backend::new(hosts, limit.get()));
    let (start, hosts) = (Instant::now(), hosts as usize);

    let first = Controller::start(backend.clone(), settings).await?;
    let halfway = async {
        while backend.ready() < hosts / 2 {
            sleep(Duration::from_millis(10)).await;
        }
    };
    run_until(&first, halfway, &backend, start).await;
    drop(first);

    let second = Controller::start(backend.clone(), settings).await?;
    println!("restarted: the new controller recovered {} slots", second.slots.in_use());
    run_until(&second, second.queue.idle(), &backend, start).await;

    let mut tally = backend.tally();
    println!();
    for (label, count) in [("first", hosts.min(100)), ("all", hosts)] {
        match backend.time_of(count) {
            Some(time) => println!("{label} {count} ready after {:.1?}", time - start),
            None => tally.violations.push(format!("fewer than {count} hosts became ready")),
        }
    }
    println!("peak in flight: {} of {limit}", tally.peak_in_flight);
    println!("retries after a failed call: {}", tally.failed_calls);
    tally.violations.iter().for_each(|violation| eprintln!("violation: {violation}"));
    Ok(if tally.violations.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs the controller and shows its progress, then stops it in the middle of whatever it does.
async fn run_until(
    controller: &Controller,
    stop: impl Future<Output = ()>,
    backend: &Backend,
    start: Instant,
) {
    let show_progress = async {
        let mut ticks = interval(Duration::from_secs(2));
        loop {
            ticks.tick().await;
            let (stats, slots) = (controller.queue.stats(), &controller.slots);
            println!(
                "{:5.1} s  ready {:5}  slots in use {:3}  waiting for a slot {:5}  due {:5}  concurrency {:3}",
                start.elapsed().as_secs_f64(),
                backend.ready(),
                slots.in_use(),
                slots.waiting(),
                stats.ready,
                stats.concurrency,
            );
        }
    };
    tokio::select! {
        () = controller.run() => {}
        () = show_progress => {}
        () = stop => {}
    }
    // A process that dies takes its handlers with it. Here we have to wait until they are gone.
    controller.queue.abort().await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn every_host_becomes_ready_with_no_violation() {
        for flags in
            ["", "--adaptive", "--hosts 1", "--hosts 50 --limit 1 --concurrency 1000 --jitter 0"]
        {
            let flags =
                Flags::parse_from(["provision"].into_iter().chain(flags.split_whitespace()));
            assert_eq!(provision(flags).await, Ok(ExitCode::SUCCESS));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_host_that_never_starts_backs_off_and_leaves_its_slot_to_the_others() {
        let backend = Arc::new(Backend::new(40, 2));
        let broken = Vec::from_iter(backend.hosts().take(4));
        broken.iter().for_each(|&host| backend.break_host(host));
        let settings = Settings { concurrency: 16, adaptive: None, limit: 2, jitter: 0.1 };
        let controller = Controller::start(backend.clone(), settings).await.unwrap();
        _ = tokio::time::timeout(Duration::from_secs(600), controller.run()).await;

        assert_eq!((backend.ready(), backend.tally().violations), (36, vec![]));
        for host in broken {
            let failures = controller.queue.status(&host).unwrap().failures;
            assert!((5..30).contains(&failures), "{failures} failures");
        }
    }
}
