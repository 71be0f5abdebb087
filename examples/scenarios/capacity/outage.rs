//! What a controller sends into an outage, and how soon it is back.

use std::time::Duration;

use clap::Parser;
use keylane::WorkQueueBuilder;

use super::backend::Backend;
use super::load::{Keys, Log, Recovery, SECOND, run};
use super::{Tuning, whole_seconds};
use crate::Report;
use crate::chart::Chart;
use crate::flags::{count, time};
use crate::sim::simulate;
use crate::table::Table;

/// A backend that refuses everything for a while
#[derive(Parser)]
pub struct Flags {
    #[command(flatten)]
    tuning: Tuning,
    /// How many keys are active
    #[arg(long, default_value = "2000", value_parser = count)]
    keys: u32,
    /// How many calls the backend serves at once. It queues the rest
    #[arg(long, default_value = "64", value_parser = count)]
    capacity: u32,
    /// The mean time of a call
    #[arg(long, default_value = "200ms", value_parser = time)]
    call_time: Duration,
    /// How long the backend is well, before the outage and twice that after it
    #[arg(long, default_value = "5m", value_parser = time)]
    healthy: Duration,
    /// How long the outage lasts
    #[arg(long, default_value = "10m", value_parser = time)]
    outage: Duration,
}

impl Flags {
    /// The seconds at which the outage begins and ends.
    fn span(&self) -> (u64, u64) {
        let from = whole_seconds(self.healthy);
        (from, from + whole_seconds(self.outage))
    }

    fn backend(&self) -> Backend {
        let ((from, until), call_time) = (self.span(), self.call_time.as_millis() as u64);
        Backend::with_outage(self.capacity as usize, call_time, from * SECOND, until * SECOND)
    }

    fn play(&self, queue: WorkQueueBuilder<u64>, seed: u64) -> (Log, Recovery) {
        let ((from, until), keys) = (self.span(), Keys::Active(self.keys.into()));
        let log = simulate(run(&self.backend(), queue, (), keys, (until + 2 * from, seed)));
        let recovery = log.recovery(from as usize, until as usize);
        (log, recovery)
    }
}

pub fn replay(flags: &Flags, seed: u64) -> Report {
    let mut table = Table::new(
        format!("outage: {} keys, and a backend that refuses them all", flags.keys),
        &["Concurrency", "Calls during it", "First success after it", "Back at 85%"],
    );
    let tuning = &flags.tuning;
    let time = |seconds: f64| {
        if seconds.is_finite() { format!("{seconds:.1} s") } else { "never".to_owned() }
    };
    for (name, queue) in [("fixed", Tuning::fixed as fn(&_) -> _), ("adaptive", Tuning::adaptive)] {
        let worst =
            tuning.seeds(seed).map(|seed| flags.play(queue(tuning), seed).1).reduce(|a, b| {
                Recovery {
                    calls: a.calls.max(b.calls),
                    first_success: a.first_success.max(b.first_success),
                    back_to_speed: a.back_to_speed.max(b.back_to_speed),
                }
            });
        let Recovery { calls, first_success, back_to_speed } = worst.expect("there is a seed");
        table.row(&[&name, &calls, &time(first_success), &time(back_to_speed)]);
    }
    let panel = tuning.panel(&flags.backend(), &flags.play(tuning.adaptive(), seed).0);
    Report { tables: vec![table], charts: vec![Chart { name: "outage", panels: vec![panel] }] }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DEFAULT_SEED;
    use crate::capacity::tests::SEEDS;
    use crate::flags::defaults;

    fn assert_probes_and_is_soon_back(seed: u64) {
        let flags: Flags = defaults();
        let Recovery { calls, first_success, back_to_speed } =
            flags.play(flags.tuning.adaptive(), seed).1;
        let is_good = calls <= 300 && first_success <= 10.0 && back_to_speed <= 90.0;
        assert!(is_good, "seed {seed}: {calls} calls, {first_success} s, {back_to_speed} s");
    }

    #[test]
    fn a_fixed_queue_floods_an_outage() {
        let flags: Flags = defaults();
        let calls = flags.play(flags.tuning.fixed(), DEFAULT_SEED).1.calls;
        assert!(calls > 20_000, "{calls}");
    }

    #[test]
    fn an_adaptive_queue_only_probes_an_outage_and_is_soon_back() {
        assert_probes_and_is_soon_back(DEFAULT_SEED);
    }

    #[test]
    #[ignore = "it plays 3 million calls: run it with --release"]
    fn it_only_probes_an_outage_on_ten_seeds() {
        SEEDS.for_each(assert_probes_and_is_soon_back);
    }
}
