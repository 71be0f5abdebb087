//! A fixed concurrency and an adaptive one, on backends whose capacity neither knows.

mod backend;
mod load;
pub mod outage;
mod sharing;

use std::time::Duration;

use clap::Parser;
use keylane::{Adaptive, WorkQueue, WorkQueueBuilder};

use self::backend::{Backend, Excess};
use self::load::{Keys, Log, SECOND, Score, best_fixed, run};
use crate::Report;
use crate::chart::{BEFORE, CURED, Chart, HALFWAY, Panel, Series};
use crate::flags::{count, time};
use crate::sim::simulate;
use crate::table::Table;

/// The backends that are drawn, by their position in the table.
const DRAWN: [usize; 4] = [1, 4, 5, 6];

/// The settings that `capacity` and `outage` share.
#[derive(Parser)]
pub struct Tuning {
    /// The fixed concurrency, which is also where the adaptive one starts
    #[arg(long, default_value = "8", value_parser = count)]
    concurrency: u32,
    /// The most that the adaptive concurrency may reach
    #[arg(long, default_value = "512", value_parser = count)]
    max: u32,
    /// How many seeds to try. The table shows the worst of each figure
    #[arg(long, default_value = "1", value_parser = count)]
    seeds: u32,
}

impl Tuning {
    fn fixed(&self) -> WorkQueueBuilder<u64> {
        WorkQueue::builder().concurrency(self.concurrency as usize)
    }

    fn adaptive(&self) -> WorkQueueBuilder<u64> {
        self.fixed().adaptive(Adaptive::between(1, self.max as usize))
    }

    fn seeds(&self, first: u64) -> impl Iterator<Item = u64> {
        (0..self.seeds.into()).map(move |offset| first.wrapping_add(offset))
    }

    fn panel(&self, backend: &Backend, adaptive: &Log) -> Panel {
        let over_time = |value: &dyn Fn(usize) -> usize| {
            (0..adaptive.0.len()).map(|second| (second as f64, value(second) as f64)).collect()
        };
        let capacity = over_time(&|second| backend.at(second as u64 * SECOND).capacity);
        let lines = vec![
            Series::new("capacity", HALFWAY, capacity),
            Series::new("fixed", BEFORE, over_time(&|_| self.concurrency as usize)),
            Series::new("adaptive", CURED, over_time(&|second| adaptive.0[second].concurrency)),
        ];
        Panel::lines(backend.name.clone(), ["Seconds", "Concurrency"], lines)
    }
}

/// Which concurrency, for backends that queue, refuse, thrash or change
#[derive(Parser)]
pub struct Flags {
    #[command(flatten)]
    tuning: Tuning,
    /// Your own backend, which serves this many calls at once, in place of the eleven
    #[arg(long, value_parser = count)]
    capacity: Option<u32>,
    /// Your backend refuses further calls, and does not queue them
    #[arg(long, requires = "capacity")]
    refuses: bool,
    /// The mean time of a call to your backend
    #[arg(long, default_value = "200ms", value_parser = time, requires = "capacity")]
    call_time: Duration,
    /// How many clients share one backend, which serves 64 calls of 1 s unless it is your own
    #[arg(long, default_value = "2,3,5,10", value_parser = count, value_delimiter = ',')]
    clients: Vec<u32>,
    /// How long the clients share it. The last quarter is measured
    #[arg(long, default_value = "2h", value_parser = time)]
    shared_duration: Duration,
    /// How long each run of one client lasts
    #[arg(long, default_value = "900s", value_parser = time)]
    duration: Duration,
}

fn whole_seconds(time: Duration) -> u64 {
    (time.as_millis() as u64).div_ceil(SECOND)
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub fn replay(flags: &Flags, seed: u64) -> Report {
    let (tuning, seconds) = (&flags.tuning, whole_seconds(flags.duration));
    let backends = flags.capacity.map_or_else(Backend::all, |capacity| {
        let excess = if flags.refuses { Excess::Refused } else { Excess::Queued };
        let call_time = flags.call_time.as_millis() as u64;
        vec![Backend::steady("Your backend", excess, capacity as usize, call_time)]
    });
    let mut table = Table::new(
        "capacity: throughput against the best fixed concurrency".to_owned(),
        &["Backend", "Fixed", "Refused", "Adaptive", "Refused", "Inside the backend"],
    );
    let mut panels = Vec::new();
    for (row, backend) in backends.iter().enumerate() {
        let log = |queue, seed| simulate(run(backend, queue, (), Keys::Endless, (seconds, seed)));
        let best = simulate(best_fixed(backend, tuning.max as usize, (seconds, seed)));
        let fixed = log(tuning.fixed(), seed).score(best);
        let logs = Vec::from_iter(tuning.seeds(seed).map(|seed| log(tuning.adaptive(), seed)));
        let worst = logs.iter().map(|log| log.score(best)).reduce(|a, b| Score {
            throughput: a.throughput.min(b.throughput),
            refused: a.refused.max(b.refused),
            inside: a.inside.max(b.inside),
        });
        let worst = worst.expect("there is a seed");
        table.row(&[
            &backend.name,
            &percent(fixed.throughput),
            &percent(fixed.refused),
            &percent(worst.throughput),
            &percent(worst.refused),
            &format!("{:.2} times", worst.inside),
        ]);
        if backends.len() == 1 || DRAWN.contains(&row) {
            panels.push(tuning.panel(backend, &logs[0]));
        }
    }

    let shared = match flags.capacity {
        Some(_) => backends[0].clone(),
        None => sharing::default_backend(),
    };
    let seconds = whole_seconds(flags.shared_duration);
    let (shares, shared_panels) = sharing::replay(&shared, &flags.clients, tuning, (seconds, seed));
    panels.extend(shared_panels);
    Report { tables: vec![table, shares], charts: vec![Chart { name: "capacity", panels }] }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DEFAULT_SEED;
    use crate::flags::defaults;

    /// Those of the published tables.
    pub const SEEDS: std::ops::Range<u64> = DEFAULT_SEED..DEFAULT_SEED + 10;

    /// What the backend would serve in 900 s if it were never idle, which no fixed value beats.
    fn ideal(backend: &Backend) -> f64 {
        let rates = (0..900).map(|second| backend.at(second * SECOND));
        let calls: f64 = rates.map(|it| it.capacity as f64 * 1000.0 / it.call_time as f64).sum();
        if backend.excess == Excess::Thrashes { calls / 2.0 } else { calls }
    }

    fn score(backend: &Backend, queue: WorkQueueBuilder<u64>, seed: u64) -> Score {
        simulate(run(backend, queue, (), Keys::Endless, (900, seed))).score(ideal(backend))
    }

    fn assert_suits(backend: &Backend, seed: u64) {
        let score = score(backend, defaults::<Tuning>().adaptive(), seed);
        assert!(score.suits(backend), "{}, seed {seed}: {score:?}", backend.name);
    }

    #[test]
    fn one_adaptive_setting_suits_every_backend() {
        Backend::all().iter().zip(SEEDS.cycle()).for_each(|(it, seed)| assert_suits(it, seed));
    }

    /// Its throughput is the nearest to its bound.
    #[test]
    fn it_suits_the_backend_with_no_ops_on_ten_seeds() {
        let backend = Backend::all().into_iter().find(|it| it.no_ops > 0.0).unwrap();
        SEEDS.for_each(|seed| assert_suits(&backend, seed));
    }

    #[test]
    #[ignore = "it plays over 20 million calls: run it with --release"]
    fn it_suits_every_backend_on_ten_seeds() {
        for backend in Backend::all() {
            SEEDS.for_each(|seed| assert_suits(&backend, seed));
        }
    }

    #[test]
    fn a_fixed_eight_is_too_few_for_one_backend_and_too_many_for_another() {
        let [large, small] = [1, 2]
            .map(|row| score(&Backend::all()[row], defaults::<Tuning>().fixed(), DEFAULT_SEED));
        assert!((0.12..0.13).contains(&large.throughput) && small.refused > 0.9);
    }
}
