//! How long a user's event waits behind a periodic resync.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use clap::Parser;
use fastrand::Rng;
use keylane::{Action, WorkQueue};
use tokio::time::{Instant, interval, sleep, sleep_until};

use crate::Report;
use crate::chart::{BEFORE, CURED, Chart, Panel, Series};
use crate::flags::{count, time};
use crate::sim::{CHECKED, between, simulate};
use crate::table::{Table, rounded, seconds};

/// Events that wait behind a resync of every volume
#[derive(Parser)]
pub struct Flags {
    /// The numbers of volumes to try
    #[arg(long, default_value = "100,500,5000", value_delimiter = ',', value_parser = count)]
    volumes: Vec<u32>,
    /// How many reconciles run at once
    #[arg(long, default_value = "5", value_parser = count)]
    workers: u32,
    /// How long a reconcile takes
    #[arg(long, default_value = "300ms", value_parser = time)]
    reconcile_time: Duration,
    /// How often every volume is resynced
    #[arg(long, default_value = "30s", value_parser = time)]
    period: Duration,
    /// One event comes in each span of this length, at a random time and for a random volume
    #[arg(long, default_value = "1s", value_parser = time)]
    event_every: Duration,
    /// How long events keep coming
    #[arg(long, default_value = "15m", value_parser = time)]
    duration: Duration,
}

#[derive(Clone, Copy)]
enum Resync {
    AtOnce,
    Spread,
}

pub fn replay(flags: &Flags, seed: u64) -> Report {
    let mut table = Table::new(
        "resync: from an event to the start of its reconcile, 99th percentile".to_owned(),
        &["Volumes", "add", "add_spread"],
    );
    let mut bars = Vec::new();
    for &volumes in &flags.volumes {
        let [at_once, spread] = [Resync::AtOnce, Resync::Spread]
            .map(|resync| p99(simulate(waits(flags, volumes, resync, seed))));
        table.row(&[&volumes, &seconds(at_once), &seconds(spread)]);
        for (method, color, wait) in [("add", BEFORE, at_once), ("add_spread", CURED, spread)] {
            bars.push(Series::new(format!("{volumes} volumes, {method}"), color, rounded(wait)));
        }
    }
    let title = format!("Events during a resync every {}", seconds(flags.period));
    let panel = Panel::bars(title, "From an event to its reconcile, 99th percentile (s)", bars);
    Report { tables: vec![table], charts: vec![Chart { name: "resync", panels: vec![panel] }] }
}

/// How long each event waited for a reconcile to start. Resyncs go on until the last one has.
async fn waits(flags: &Flags, volumes: u32, resync: Resync, seed: u64) -> Vec<Duration> {
    let &Flags { workers, reconcile_time, period, event_every, duration, .. } = flags;
    let mut rng = Rng::with_seed(seed);
    let queue = WorkQueue::builder().concurrency(workers as usize).seed(rng.u64(..));
    let queue = queue.build().expect(CHECKED);
    let start = Instant::now();
    let unserved = RefCell::new(HashMap::<u32, Vec<Instant>>::new());
    let mut waits = Vec::new();

    let resyncs = async {
        let mut periods = interval(period);
        loop {
            periods.tick().await;
            match resync {
                Resync::AtOnce => (0..volumes).for_each(|volume| queue.add(volume)),
                Resync::Spread => queue.add_spread(0..volumes, period),
            }
        }
    };
    let user = async {
        let mut span = Duration::ZERO;
        while span < duration {
            sleep_until(start + between(&mut rng, span, span + event_every)).await;
            let volume = rng.u32(..volumes);
            unserved.borrow_mut().entry(volume).or_default().push(Instant::now());
            queue.add(volume);
            span += event_every;
        }
        while !unserved.borrow().is_empty() {
            sleep(period).await;
        }
    };
    let reconciles = queue.run(|volume| {
        let events = unserved.borrow_mut().remove(&volume).unwrap_or_default();
        waits.extend(events.iter().map(Instant::elapsed));
        async move {
            sleep(reconcile_time).await;
            Action::done()
        }
    });
    tokio::select! {
        biased;
        () = resyncs => {}
        () = user => {}
        () = reconciles => {}
    }
    waits
}

fn p99(mut waits: Vec<Duration>) -> Duration {
    waits.sort_unstable();
    waits[(waits.len() * 99).div_ceil(100) - 1]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DEFAULT_SEED;
    use crate::flags::defaults;
    use crate::sim::assert_within;

    fn p99_of(volumes: u32, resync: Resync) -> Duration {
        let waits = simulate(waits(&defaults(), volumes, resync, DEFAULT_SEED));
        assert_eq!(waits.len(), 900);
        p99(waits)
    }

    #[test]
    fn behind_a_resync_at_once_the_wait_grows_with_the_volumes() {
        assert_eq!(p99_of(100, Resync::AtOnce).as_secs(), 4);
        assert_within(5.0, p99_of(500, Resync::AtOnce), 26.0);
        assert_within(5.0, p99_of(5000, Resync::AtOnce), 290.0);
    }

    #[test]
    fn a_spread_resync_holds_up_no_event() {
        for volumes in [100, 500, 5000] {
            let wait = p99_of(volumes, Resync::Spread);
            assert!(wait < Duration::from_millis(600), "{wait:?} at {volumes} volumes");
        }
    }
}
