//! How soon hosts get through their steps, with `requeue`, with jitter and with `advance`.

use std::time::Duration;

use keylane::{Action, Jitter};

use super::{Flags, queue_of_hosts};
use crate::chart::{BEFORE, CURED, Chart, HALFWAY, Panel, Series};
use crate::flags::Concurrency;
use crate::sim::{Trace, reconcile_all, simulate};
use crate::table::{Table, seconds, seconds_or_never};

#[derive(Clone, Copy)]
enum Stepping {
    Requeue(Jitter),
    Advance,
}

/// How many hosts are through, over time.
fn hosts_through(flags: &Flags, concurrency: Concurrency, stepping: Stepping, seed: u64) -> Trace {
    let jitter = if let Stepping::Requeue(jitter) = stepping { jitter } else { Jitter::none() };
    simulate(async {
        let queue = queue_of_hosts(flags, concurrency, jitter, seed);
        let mut steps_left = vec![flags.steps; flags.hosts as usize];
        let mut through = Trace::start();
        let step = |host: usize| {
            steps_left[host] -= 1;
            match (steps_left[host], stepping) {
                (0, _) => {
                    through.add(1);
                    Action::done()
                }
                (_, Stepping::Requeue(_)) => Action::requeue(),
                (_, Stepping::Advance) => Action::advance(),
            }
        };
        reconcile_all(&queue, flags.step_time, step).await;
        through
    })
}

/// The first tenth of the hosts, and all of them.
fn milestones(flags: &Flags) -> [(String, usize); 2] {
    let all = flags.hosts as usize;
    let tenth = all.div_ceil(10);
    [(format!("first {tenth}"), tenth), (format!("all {all}"), all)]
}

fn jitter_for_load(flags: &Flags, concurrency: Concurrency) -> Stepping {
    Stepping::Requeue(Jitter::for_load(flags.hosts as usize, flags.step_time, concurrency.0))
}

fn jitter_by_factor(flags: &Flags, concurrency: Concurrency, factor: f64) -> Stepping {
    let rounds = factor * f64::from(flags.hosts) / concurrency.0 as f64;
    Stepping::Requeue(Jitter::up_to(flags.step_time.mul_f64(rounds)))
}

/// The work of this many hosts, shared evenly among the workers that they can use.
fn lower_bound(flags: &Flags, concurrency: Concurrency, hosts: usize) -> Duration {
    flags.step_time * flags.steps * hosts as u32 / concurrency.0.min(hosts) as u32
}

pub fn compare(flags: &Flags, seed: u64) -> (Table, Chart) {
    let Flags { hosts, steps, step_time, .. } = *flags;
    let mut table = Table::new(
        format!("lockstep: {hosts} hosts, {steps} steps of {} each", seconds(step_time)),
        &["Concurrency", "Hosts", "requeue()", "with jitter", "advance()", "Lower bound (formula)"],
    );
    let mut panels = Vec::new();
    for &concurrency in &flags.concurrency {
        let ways = [
            ("requeue()", BEFORE, Stepping::Requeue(Jitter::none())),
            ("with jitter", HALFWAY, jitter_for_load(flags, concurrency)),
            ("advance()", CURED, Stepping::Advance),
        ];
        let traces = ways.map(|(.., stepping)| hosts_through(flags, concurrency, stepping, seed));
        for (milestone, hosts) in milestones(flags) {
            let [requeue, jitter, advance] =
                traces.each_ref().map(|trace| seconds_or_never(trace.reached(hosts)));
            let bound = seconds(lower_bound(flags, concurrency, hosts));
            table.row(&[&concurrency, &milestone, &requeue, &jitter, &advance, &bound]);
        }
        let lines = ways.iter().zip(&traces).map(|(&(label, color, _), trace)| {
            Series::new(label, color, trace.staircase(Duration::from_secs(1)))
        });
        let title = format!("{hosts} new hosts, concurrency {concurrency}");
        panels.push(Panel::lines(title, ["Time (s)", "Hosts through all steps"], lines.collect()));
    }
    (table, Chart { name: "lockstep", panels })
}

pub fn sweep_jitter(flags: &Flags, seed: u64) -> Table {
    let concurrency = flags.concurrency[0];
    let milestones = milestones(flags);
    let mut table = Table::new(
        format!("lockstep: jitter up to factor × hosts × step time / concurrency ({concurrency})"),
        &["Factor", &milestones[0].0, &milestones[1].0],
    );
    for &factor in &flags.jitter_factors {
        let stepping = jitter_by_factor(flags, concurrency, factor);
        let trace = hosts_through(flags, concurrency, stepping, seed);
        let [first, all] = milestones.each_ref().map(|&(_, hosts)| trace.reached(hosts));
        table.row(&[&factor, &seconds_or_never(first), &seconds_or_never(all)]);
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DEFAULT_SEED;
    use crate::flags::defaults;
    use crate::sim::assert_within;

    /// When the first 100 hosts are through, and when all are.
    fn times(concurrency: usize, stepping: Stepping) -> [Duration; 2] {
        let trace = hosts_through(&defaults(), Concurrency(concurrency), stepping, DEFAULT_SEED);
        [100, 1000].map(|hosts| trace.reached(hosts).unwrap())
    }

    #[test]
    fn with_requeue_no_host_is_through_until_the_last_round() {
        let requeue = Stepping::Requeue(Jitter::none());
        assert_eq!(times(3, requeue), [636_700, 666_700].map(Duration::from_millis));
        assert_eq!(times(8, requeue), [238_800, 250_000].map(Duration::from_millis));
    }

    #[test]
    fn with_advance_hosts_are_through_one_after_another() {
        assert_eq!(times(3, Stepping::Advance), [68, 668].map(Duration::from_secs));
        assert_eq!(times(8, Stepping::Advance), [26, 250].map(Duration::from_secs));
    }

    #[test]
    fn jitter_helps_the_first_hosts_and_makes_the_last_a_third_later() {
        for (concurrency, first_100, all) in [(3, 550.0, 904.0), (8, 207.0, 337.0)] {
            let times = times(concurrency, jitter_for_load(&defaults(), Concurrency(concurrency)));
            assert_within(2.0, times[0], first_100);
            assert_within(5.0, times[1], all);
        }
    }

    #[test]
    fn jitter_helps_most_at_a_factor_of_1_9() {
        for (factor, first_100) in
            [(1.0, 596.0), (1.5, 571.0), (1.9, 551.0), (2.3, 629.0), (3.0, 806.0)]
        {
            let stepping = jitter_by_factor(&defaults(), Concurrency(3), factor);
            assert_within(2.0, times(3, stepping)[0], first_100);
        }
    }

    #[test]
    fn the_lower_bound_shares_the_work_among_the_workers() {
        let bound = |concurrency, hosts| seconds(lower_bound(&defaults(), concurrency, hosts));
        assert_eq!([100, 1000].map(|hosts| bound(Concurrency(3), hosts)), ["66.7 s", "666.7 s"]);
        assert_eq!([100, 1000].map(|hosts| bound(Concurrency(8), hosts)), ["25 s", "250 s"]);
        assert_eq!(bound(Concurrency::UNBOUNDED, 1000), "2 s");
    }
}
