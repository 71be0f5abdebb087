//! A provisioner that takes stopping workers for capacity, and is slow to be rid of them.

mod fleet;

use std::time::Duration;

use clap::Parser;
use keylane::{Phase, Pool};

use self::fleet::Teardown;
use crate::Report;
use crate::chart::{BEFORE, CURED, Chart, Panel, Series};
use crate::flags::{count, count_or_zero, time};
use crate::sim::{CHECKED, simulate};
use crate::table::{Table, seconds_or_never};

const HOUR: Duration = Duration::from_secs(60 * 60);

/// Tasks that pile up while stopping workers are counted as capacity
#[derive(Clone, Parser)]
pub struct Flags {
    /// Workers that are booting at the start
    #[arg(long, default_value = "37", value_parser = count_or_zero)]
    requested: u32,
    /// Workers that are running at the start
    #[arg(long, default_value = "490", value_parser = count_or_zero)]
    running: u32,
    /// Workers that are stopping at the start
    #[arg(long, default_value = "77", value_parser = count_or_zero)]
    stopping: u32,
    /// Tasks at the start, running or pending
    #[arg(long, default_value = "1000", value_parser = count_or_zero)]
    demand: u32,
    /// The most workers that are wanted
    #[arg(long, default_value = "600", value_parser = count)]
    max: u32,
    /// The most workers that the cloud has room for
    #[arg(long, default_value = "1200", value_parser = count_or_zero)]
    quota: u32,
    /// How many resources a worker has, which are deleted one after another
    #[arg(long, default_value = "4", value_parser = count)]
    resources: u32,
    /// How long it takes to delete a resource
    #[arg(long, default_value = "30s", value_parser = time)]
    delete_time: Duration,
    /// How long the scanner takes to visit every worker
    #[arg(long, default_value = "1h", value_parser = time)]
    scan_time: Duration,
    /// How long a worker takes to boot
    #[arg(long, default_value = "5m", value_parser = time)]
    boot_time: Duration,
    /// How long a worker takes tasks before it stops
    #[arg(long, default_value = "24h", value_parser = time)]
    lifetime: Duration,
    /// The time between two new tasks
    #[arg(long, default_value = "3250ms", value_parser = time)]
    task_every: Duration,
    /// How long a task takes on average
    #[arg(long, default_value = "30m", value_parser = time)]
    task_time: Duration,
    /// How long to simulate
    #[arg(long, default_value = "12h", value_parser = time)]
    duration: Duration,
}

/// How the provisioner decides how many workers to start.
#[derive(Clone, Copy)]
enum Books {
    /// Every worker that exists is capacity.
    OneCount,
    /// `Pool::shortfall`.
    ByPhase { quota: u32 },
}

impl Books {
    fn label(self) -> String {
        match self {
            Self::OneCount => "One count".to_owned(),
            Self::ByPhase { quota } => format!("Pool, quota {quota}"),
        }
    }

    /// The workers at the start. With one count, the pool is only their register.
    fn open(self, flags: &Flags) -> Pool<usize> {
        let mut pool = Pool::builder(flags.max.into());
        if let Self::ByPhase { quota } = self {
            pool = pool.quota(quota.into());
        }
        let pool = pool.build().expect(CHECKED);
        for (worker, phase) in first_phases(flags).enumerate() {
            pool.adopt(worker, 1, phase);
        }
        pool
    }

    fn serving(self, pool: &Pool<usize>) -> u64 {
        match self {
            Self::OneCount => pool.stats().total(),
            Self::ByPhase { .. } => pool.stats().running,
        }
    }

    fn to_start(self, pool: &Pool<usize>, demand: u64) -> u64 {
        match self {
            Self::OneCount => demand.min(pool.stats().max).saturating_sub(self.serving(pool)),
            Self::ByPhase { .. } => pool.shortfall(demand),
        }
    }
}

fn first_phases(flags: &Flags) -> impl Iterator<Item = Phase> {
    let counts = [
        (Phase::Running, flags.running),
        (Phase::Requested, flags.requested),
        (Phase::Stopping, flags.stopping),
    ];
    counts.into_iter().flat_map(|(phase, count)| std::iter::repeat_n(phase, count as usize))
}

pub fn replay(flags: &Flags, seed: u64) -> Report {
    let (over_time, chart) = compare_over_time(flags, seed);
    Report { tables: vec![compare_at_the_start(flags), over_time], charts: vec![chart] }
}

fn compare_at_the_start(flags: &Flags) -> Table {
    let Flags { requested, running, stopping, demand, max, quota, .. } = *flags;
    let mut table = Table::new(
        format!(
            "workers: {requested} requested, {running} running and {stopping} stopping, \
             with a max of {max} and a demand of {demand}"
        ),
        &["Books", "Taken to serve", "Starts"],
    );
    for books in [Books::OneCount, Books::ByPhase { quota: max }, Books::ByPhase { quota }] {
        let pool = books.open(flags);
        table.row(&[&books.label(), &books.serving(&pool), &books.to_start(&pool, demand.into())]);
    }
    table
}

fn compare_over_time(flags: &Flags, seed: u64) -> (Table, Chart) {
    let mut table = Table::new(
        format!("workers: the next {}", humantime::format_duration(flags.duration)),
        &["Books", "Teardown", "Fastest stop", "Slowest stop", "Pending tasks at the end"],
    );
    let by_phase = Books::ByPhase { quota: flags.quota };
    let (mut pending, mut stopping) = (Vec::new(), Vec::new());
    for (books, teardown, line) in [
        (Books::OneCount, Teardown::Scanner, Some(("One count, scanner", BEFORE))),
        (Books::OneCount, Teardown::Queue, None),
        (by_phase, Teardown::Scanner, None),
        (by_phase, Teardown::Queue, Some(("Pool, queue", CURED))),
    ] {
        let log = simulate(fleet::operate(flags, books, teardown, seed));
        let [fastest, slowest] = [log.stops.iter().min(), log.stops.iter().max()]
            .map(|stop| seconds_or_never(stop.copied()));
        let teardown = format!("{teardown:?}");
        table.row(&[&books.label(), &teardown, &fastest, &slowest, &log.pending.latest()]);
        if let Some((label, color)) = line {
            pending.push(Series::new(label, color, log.pending.staircase(HOUR)));
            stopping.push(Series::new(label, color, log.stopping.staircase(HOUR)));
        }
    }
    let panels = vec![
        Panel::lines("The backlog".to_owned(), ["Time (h)", "Pending tasks"], pending),
        Panel::lines("The teardown".to_owned(), ["Time (h)", "Stopping workers"], stopping),
    ];
    (table, Chart { name: "workers", panels })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DEFAULT_SEED;
    use crate::flags::defaults;

    #[test]
    fn only_running_workers_serve_and_only_the_quota_counts_stopping_ones() {
        let decide = |books: Books| {
            let pool = books.open(&defaults());
            (books.serving(&pool), books.to_start(&pool, 1000))
        };
        assert_eq!(decide(Books::OneCount), (604, 0));
        assert_eq!(decide(Books::ByPhase { quota: 600 }), (490, 0));
        assert_eq!(decide(Books::ByPhase { quota: 1200 }), (490, 73));
    }

    #[test]
    fn a_scanner_takes_four_hours_to_stop_a_worker_and_tasks_pile_up() {
        let flags = defaults();
        let log =
            simulate(fleet::operate(&flags, Books::OneCount, Teardown::Scanner, DEFAULT_SEED));
        assert_eq!(log.stops[..77], [4 * HOUR; 77]);
        // A worker that stops during a scan first waits for the next.
        assert!(log.stops.iter().all(|stop| (4 * HOUR..=5 * HOUR).contains(stop)));
        assert!(log.pending.latest() > 1000, "{} pending", log.pending.latest());
    }

    #[test]
    fn a_queue_takes_two_minutes_to_stop_a_worker_and_the_backlog_clears() {
        let books = Books::ByPhase { quota: 1200 };
        let log = simulate(fleet::operate(&defaults(), books, Teardown::Queue, DEFAULT_SEED));
        assert!(log.stops.len() > 77);
        assert!(log.stops.iter().all(|&stop| stop == Duration::from_secs(120)));
        assert!(log.pending.latest() < 20, "{} pending", log.pending.latest());
    }
}
