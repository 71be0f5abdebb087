//! Three tenants behind one throttle and one limit, through a 429 and a restart.

mod cloud;
mod controller;

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use keylane::{Rate, WorkQueue};
use tokio::time::{sleep, sleep_until};

use self::cloud::{Cloud, Host, Records, State, Tenant, Times};
use crate::Report;
use crate::chart::{BEFORE, CURED, Chart, HALFWAY, Panel, Series};
use crate::flags::{count, time};
use crate::sim::{CHECKED, simulate};
use crate::table::{Table, seconds};

const MINUTE: Duration = Duration::from_secs(60);
const SECOND: Duration = Duration::from_secs(1);
/// How many moments a line of the chart shows.
const SAMPLES: u32 = 360;

/// A large tenant's backlog, and smaller tenants behind it
#[derive(Parser)]
pub struct Flags {
    /// The hosts that the large tenant asks for at the start
    #[arg(long, default_value = "2000", value_parser = count)]
    large: u32,
    /// The hosts that the medium tenant asks for, all at once
    #[arg(long, default_value = "300", value_parser = count)]
    medium: u32,
    /// When it does
    #[arg(long, default_value = "10m", value_parser = time)]
    medium_at: Duration,
    /// The hosts that the small tenant asks for, one at a time
    #[arg(long, default_value = "30", value_parser = count)]
    small: u32,
    /// The time between them
    #[arg(long, default_value = "2m", value_parser = time)]
    small_every: Duration,
    /// The most operations in flight
    #[arg(long, default_value = "200", value_parser = count)]
    slots: u32,
    /// The calls that the backend allows in any second
    #[arg(long, default_value = "5", value_parser = count)]
    rate: u32,
    /// An operation takes from half of this to all of it
    #[arg(long, default_value = "8m", value_parser = time)]
    operation_time: Duration,
    /// When the backend begins to answer 429
    #[arg(long, default_value = "25m", value_parser = time)]
    busy_at: Duration,
    /// For how long
    #[arg(long, default_value = "2m", value_parser = time)]
    retry_after: Duration,
    /// When the controller is stopped
    #[arg(long, default_value = "45m", value_parser = time)]
    restart_at: Duration,
    /// How long it takes to start again
    #[arg(long, default_value = "1m", value_parser = time)]
    downtime: Duration,
}

const TENANTS: [(Tenant, &str); 3] =
    [(Tenant::Large, "large"), (Tenant::Medium, "medium"), (Tenant::Small, "small")];

pub fn replay(flags: &Flags, seed: u64) -> Report {
    let mut table = Table::new(
        "tenants: each tenant's longest wait for an operation to start, and what the backend saw"
            .to_owned(),
        &[
            "Queue",
            "Large",
            "Medium",
            "Small",
            "Most in flight",
            "Most calls in 1 s",
            "429s",
            "All done",
        ],
    );
    let [plain, fair] = [false, true].map(|is_fair| simulate(fleet(flags, is_fair, seed)));
    let mut panels = Vec::new();
    for (name, records) in [("default", &plain), ("fair_by", &fair)] {
        let [large, medium, small] =
            TENANTS.map(|(tenant, _)| seconds(records.longest_wait(tenant)));
        let (in_flight, calls) = (records.most_in_flight(), records.most_calls_in_a_second());
        table.row(&[
            &name,
            &large,
            &medium,
            &small,
            &in_flight,
            &calls,
            &records.refused,
            &seconds(records.end()),
        ]);

        let lines =
            TENANTS.into_iter().zip([BEFORE, HALFWAY, CURED]).map(|((tenant, name), color)| {
                let minutes = |at| records.oldest_waiting(tenant, at).div_duration_f64(MINUTE);
                // The legend guesses the width of a word, and these have wide letters.
                Series::new(format!("{name} "), color, records.sample(minutes))
            });
        let title = format!("Each tenant's wait: {name}");
        panels.push(Panel::lines(
            title,
            ["Time (min)", "Oldest waiting host (min)"],
            lines.collect(),
        ));
    }
    let against = |cap: u32, name, value: &dyn Fn(Duration) -> f64| {
        let cap = Series::new(format!("cap of {cap}"), BEFORE, fair.sample(|_| cap.into()));
        vec![cap, Series::new(name, CURED, fair.sample(value))]
    };
    let operations = against(flags.slots, "in flight", &|at| fair.in_flight(at) as f64);
    let calls = against(flags.rate, "made", &|at| fair.calls_within(at, 10 * SECOND) as f64 / 10.0);
    panels.push(Panel::lines(
        "Operations: fair_by".to_owned(),
        ["Time (min)", "Operations"],
        operations,
    ));
    panels.push(Panel::lines(
        "Calls: fair_by".to_owned(),
        ["Time (min)", "Calls a second, over 10 s"],
        calls,
    ));
    Report { tables: vec![table], charts: vec![Chart { name: "tenants", panels }] }
}

/// Plays until every host is ready.
async fn fleet(flags: &Flags, is_fair: bool, seed: u64) -> Records {
    let busy = (flags.busy_at, flags.busy_at + flags.retry_after);
    let cloud = Arc::new(Cloud::new(flags.operation_time, busy, seed));
    let new_queue = || {
        let queue = WorkQueue::builder().seed(seed);
        let queue = if is_fair { queue.fair_by(|host: &Host| host.tenant) } else { queue };
        queue.build().expect(CHECKED)
    };
    let current = RefCell::new(new_queue());

    let ask = async |tenant, hosts, first: Duration, gap: Duration| {
        for number in 0..hosts {
            sleep_until(cloud.start + first + gap * number).await;
            cloud.ask_for(Host { tenant, number });
            current.borrow().add(Host { tenant, number });
        }
    };
    let tenants = async {
        tokio::join!(
            ask(Tenant::Large, flags.large, Duration::ZERO, Duration::ZERO),
            ask(Tenant::Medium, flags.medium, flags.medium_at, Duration::ZERO),
            ask(Tenant::Small, flags.small, flags.small_every, flags.small_every),
        );
        while !cloud.list(State::Wanted).is_empty() {
            sleep(MINUTE).await;
        }
        sleep(flags.operation_time).await;
    };
    let processes = async {
        let (slots, rate) = (flags.slots as usize, Rate::window(flags.rate, SECOND));
        let first = current.borrow().clone();
        let stop = async {
            sleep(flags.restart_at).await;
            first.close();
        };
        tokio::join!(controller::run(&cloud, &first, slots, rate), stop);
        sleep(flags.downtime).await;
        let second = new_queue();
        current.replace(second.clone());
        controller::run(&cloud, &second, slots, rate).await;
    };
    tokio::select! {
        biased;
        () = tenants => {}
        () = processes => {}
    }
    std::mem::take(&mut cloud.records.lock().unwrap())
}

impl Records {
    fn of(&self, tenant: Tenant) -> impl Iterator<Item = &Times> {
        self.hosts.iter().filter(move |(host, _)| host.tenant == tenant).map(|(_, times)| times)
    }

    fn operations(&self) -> impl Iterator<Item = (Duration, Duration)> {
        self.hosts.values().filter_map(|times| times.operation)
    }

    fn longest_wait(&self, tenant: Tenant) -> Duration {
        let waits = self.of(tenant).filter_map(|times| Some(times.operation?.0 - times.asked));
        waits.max().unwrap_or_default()
    }

    fn oldest_waiting(&self, tenant: Tenant, at: Duration) -> Duration {
        let waiting = self.of(tenant).filter(|times| times.state(at) == State::Wanted);
        waiting.map(|times| at.saturating_sub(times.asked)).max().unwrap_or_default()
    }

    fn in_flight(&self, at: Duration) -> usize {
        self.hosts.values().filter(|times| times.state(at) == State::Provisioning).count()
    }

    fn most_in_flight(&self) -> i64 {
        let mut changes =
            Vec::from_iter(self.operations().flat_map(|(start, end)| [(start, 1), (end, -1)]));
        changes.sort_unstable();
        let counts = changes.iter().scan(0, |count, (_, change)| {
            *count += change;
            Some(*count)
        });
        counts.max().unwrap_or(0)
    }

    fn calls_within(&self, from: Duration, span: Duration) -> usize {
        let before = |time| self.calls.partition_point(|&call| call < time);
        before(from + span) - before(from)
    }

    fn most_calls_in_a_second(&self) -> usize {
        self.calls.iter().map(|&call| self.calls_within(call, SECOND)).max().unwrap_or(0)
    }

    fn end(&self) -> Duration {
        self.operations().map(|(_, end)| end).max().unwrap_or_default()
    }

    fn sample(&self, value: impl Fn(Duration) -> f64) -> Vec<(f64, f64)> {
        let end = self.end();
        let moments = (0..=SAMPLES).map(|sample| end * sample / SAMPLES);
        moments.map(|at| (at.div_duration_f64(MINUTE), value(at))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DEFAULT_SEED;
    use crate::flags::defaults;

    #[test]
    fn the_caps_hold_and_the_small_tenant_waits_one_round() {
        let flags: Flags = defaults();
        let [plain, fair] =
            [false, true].map(|is_fair| simulate(fleet(&flags, is_fair, DEFAULT_SEED)));
        for records in [&plain, &fair] {
            assert_eq!(records.operations().count(), 2330);
            assert_eq!((records.most_in_flight(), records.most_calls_in_a_second()), (200, 5));
            // Only the calls that were on their way when the first was refused.
            assert!((1..=5).contains(&records.refused), "{} refused", records.refused);
        }

        // A slot comes free at least once in the shortest operation's time, or in the 429's, which is
        // shorter. It shows at its holder's next poll, which may wait behind those of all the others.
        let polls = controller::POLL + SECOND * flags.slots / flags.rate;
        let round = flags.operation_time / 2 + polls;
        let small = fair.longest_wait(Tenant::Small);
        assert!(small <= round, "{small:?}");
        assert!(plain.longest_wait(Tenant::Small) > 10 * round);
        assert!(fair.end() <= plain.end().mul_f64(1.05), "fairness costs throughput");
    }
}
