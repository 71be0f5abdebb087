//! The keyed locks beside their peers.
//!
//! `cargo bench --bench locks` runs the rows under criterion. This prints the tables of
//! `docs/performance.md` and redraws its chart:
//!
//! ```text
//! cargo bench --bench locks --bench lock_memory -- --report
//! ```
//!
//! Text after `--report` picks the rows whose names contain it, or one part: `KeyedMutex` with the
//! chart, `KeyedRwLock`, `KeyedSemaphore`, `exactness`, `crowding` or `busy_core`. The tables compare
//! keylane with the fastest peer of each kind, and `--every-peer` prints the time of every lock instead.

mod busy_core;
mod chart;
mod contenders;
mod crowding;
mod exactness;
mod report;
mod rows;
#[path = "../support/mod.rs"]
mod support;
mod work;

use std::error::Error;
use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput};

use crate::contenders::Key;

fn main() -> Result<(), Box<dyn Error>> {
    let test_vectors = [("", 0x811c_9dc5), ("a", 0xe40c_292c), ("foobar", 0xbf9c_f968)];
    for (text, hash) in test_vectors {
        assert_eq!(text.to_owned().fnv1a(), hash, "the hashed lock does not use FNV-1a");
    }

    let mut from_report = std::env::args().skip_while(|argument| argument != "--report");
    let every_peer = std::env::args().any(|argument| argument == "--every-peer");
    match from_report.next() {
        Some(_) => {
            report::print(from_report.find(|argument| !argument.starts_with('-')), every_peer)?
        }
        None => run_criterion(),
    }
    Ok(())
}

fn run_criterion() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .sample_size(20)
        .configure_from_args();
    for (lock, rows) in rows::tables() {
        for row in rows {
            let mut group = criterion.benchmark_group(format!("{lock}: {}", row.name));
            group.throughput(Throughput::Elements(row.locks_per_round));
            // Short samples would mostly time the starting of tasks.
            group.sampling_mode(SamplingMode::Flat);
            for cell in &row.cells {
                group.bench_function(cell.name, |bencher| bencher.iter_custom(&cell.time));
            }
            group.finish();
        }
    }
    criterion.final_summary();
}
