//! Replicas of a real controller on the API server in memory, under faults drawn from a seed.
//!
//! `KEYLANE_SEEDS=0..1000` picks the seeds, and `KEYLANE_SEEDS=17` just one. With one, `RUST_LOG`
//! shows what each replica logged, and at `simulation=debug` every fault and run.

mod audit;
mod backend;
mod faults;
mod gadgets;
mod job;
mod log;
mod operator;
mod process;
#[path = "../../src/testing/explore/process.rs"]
#[expect(dead_code, reason = "the explorer uses more of it")]
mod program;
mod referee;
mod scenario;
#[path = "../support/seeds.rs"]
mod seeds;
mod tenants;
mod world;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use scenario::{Mode, Scenario};
use world::{Report, World};

fn simulate(seed: u64) -> Report {
    World::new(Scenario::from_seed(seed)).run()
}

/// Runs the seeds on all cores, and starts no more once a few have failed.
fn simulate_all(seeds: Range<u64>) -> Vec<Report> {
    let (next, failures) = (AtomicU64::new(seeds.start), AtomicU64::new(0));
    let work = || {
        let mut reports = Vec::new();
        loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= seeds.end {
                return reports;
            }
            let report = Report { trace: Vec::new(), ..simulate(seed) };
            if !report.violations.is_empty() && failures.fetch_add(1, Ordering::Relaxed) >= 9 {
                next.store(seeds.end, Ordering::Relaxed);
            }
            reports.push(report);
        }
    };
    thread::scope(|scope| {
        let cores = thread::available_parallelism().unwrap().get();
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn seeds_are_safe_and_settle() {
    log::install();
    let reports = simulate_all(seeds::chosen().unwrap_or(0..300));
    let mut counts = BTreeMap::<&str, u64>::new();
    let mut failures = Vec::new();
    for Report { scenario, violations, counts: own, .. } in &reports {
        if !violations.is_empty() {
            failures.push(format!("{scenario:?}\n{}", violations.join("\n")));
        }
        own.iter().for_each(|(what, count)| *counts.entry(what).or_default() += count);
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    let share = |it: &Report| it.settled_after.div_duration_f64(it.scenario.settling_bound());
    let slowest = reports.iter().max_by(|a, b| share(a).total_cmp(&share(b))).expect("a seed");
    println!("{} seeds passed: {counts:#?}", reports.len());
    let (seed, percent) = (slowest.scenario.seed, 100.0 * share(slowest));
    println!("seed {seed} was the slowest to settle, in {percent:.0}% of its bound");

    if seeds::chosen().is_none() {
        for what in faults::NAMES.iter().chain(&gadgets::NAMES).chain(&[
            "reconcile",
            "last run",
            "lock",
            "create",
            "machine",
            "cleanup",
        ]) {
            assert!(counts.contains_key(what), "no seed had any {what}");
        }
        for mode in [Mode::Alone, Mode::Elected, Mode::Sharded] {
            let scenarios = reports.iter().map(|it| it.scenario).filter(|it| it.mode == mode);
            let drawn = BTreeSet::from_iter(scenarios.flat_map(|scenario| scenario.facilities()));
            for (facility, _) in &drawn {
                assert!(drawn.contains(&(facility, true)), "no seed had {mode:?} with {facility}");
            }
        }
        let sizes = || reports.iter().map(|report| report.scenario.replicas);
        assert_eq!((sizes().min(), sizes().max()), (Some(1), Some(50)));
    }
}

#[test]
fn a_leak_is_found() {
    log::install();
    let is_small = |it: &Scenario| it.has_tenants && it.is_calm && it.replicas <= 2;
    let scenario = (0..).map(Scenario::from_seed).find(is_small).unwrap();
    let run =
        |forgets_machines| World::new(Scenario { forgets_machines, ..scenario }).run().violations;
    assert_eq!(run(false), [""; 0]);
    let violations = run(true);
    assert!(violations.iter().any(|it| it.contains("has leaked")), "{violations:?}");
}

#[test]
fn a_seed_replays_exactly() {
    log::install();
    let managed = (6..).filter(|seed| Scenario::from_seed(*seed).has_tenants).take(2);
    for seed in (0..6).chain(managed) {
        // Another thread has other keys for its hash tables.
        let (first, again) = (simulate(seed).trace, thread::spawn(move || simulate(seed).trace));
        let again = again.join().unwrap();
        let difference = first.iter().zip(&again).find(|(first, again)| first != again);
        assert_eq!(difference, None, "seed {seed}");
        assert!(first.len() == again.len() && first.len() > 50, "seed {seed}");
    }
}
