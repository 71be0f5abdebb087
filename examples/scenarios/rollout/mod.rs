//! Upgrading a fleet under several caps at once, with plain limits and with demands.

mod controller;
mod vcpus;

use std::time::Duration;

use clap::{Parser, value_parser};
use fastrand::Rng;
use keylane::{Demand, Priority, ProvisioningLimit, Share};

use self::controller::{Job, Limits, Records, run};
use self::vcpus::Sizing;
use crate::Report;
use crate::chart::{BEFORE, CURED, Chart, HALFWAY, Panel, Series};
use crate::flags::{count, time};
use crate::sim::{CHECKED, between, simulate};
use crate::table::{Table, seconds};

const ZONES: usize = 3;
const MINUTE: Duration = Duration::from_secs(60);

/// An upgrade of a fleet in three zones, with repairs, failures and a restart
#[derive(Parser)]
pub struct Flags {
    /// How many nodes are upgraded
    #[arg(long, default_value = "600", value_parser = count)]
    nodes: u32,
    /// The share of them that may be down at once
    #[arg(long, default_value = "10", value_parser = value_parser!(u32).range(1..=100))]
    percent: u32,
    /// An upgrade or a repair takes from this to twice this
    #[arg(long, default_value = "4m", value_parser = time)]
    upgrade_time: Duration,
    /// How many urgent repairs arrive, evenly over the rollout
    #[arg(long, default_value = "10", value_parser = count)]
    repairs: u32,
    /// The failures at which a bad rollout is to stop
    #[arg(long, default_value = "2", value_parser = count)]
    failure_budget: u32,
    /// How many VMs boot under the quotas of vCPUs
    #[arg(long, default_value = "2000", value_parser = count)]
    vms: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Plain,
    Demands,
}

impl Flags {
    fn slots(&self) -> usize {
        Share::percent(self.percent).expect(CHECKED).of(self.nodes as usize)
    }

    fn job(&self, zone: Option<usize>, rng: &mut Rng) -> Job {
        let takes = between(rng, self.upgrade_time, 2 * self.upgrade_time);
        Job { zone, weight: 1, arrives: Duration::ZERO, takes, fails: false }
    }

    /// In the order of a listing that mixes the zones.
    fn upgrades(&self, rng: &mut Rng) -> Vec<Job> {
        (0..self.nodes as usize).map(|node| self.job(Some(node % ZONES), rng)).collect()
    }

    fn one_zone_at_a_time(&self, method: Method) -> Limits {
        let (limit, budget) = (ProvisioningLimit::new(self.slots()), self.failure_budget as usize);
        if method == Method::Plain {
            let asks = Box::new(|_: &Job| vec![(0, Demand::new())]);
            return Limits { limits: vec![limit], asks, halts_by_hand_at: Some(budget) };
        }
        limit.set_active_scopes("zone", 1);
        limit.set_failure_budget(budget);
        Limits { limits: vec![limit], asks: Box::new(by_zone), halts_by_hand_at: None }
    }
}

fn by_zone(job: &Job) -> Vec<(usize, Demand)> {
    let demand = match job.zone {
        Some(zone) => Demand::new().scope("zone", zone.to_string(), 1),
        None => Demand::new().priority(Priority::High),
    };
    vec![(0, demand)]
}

/// With repairs, and a restart halfway.
fn rollout(flags: &Flags, method: Method, seed: u64) -> Records {
    let mut rng = Rng::with_seed(seed);
    let mut jobs = flags.upgrades(&mut rng);
    let lasts = flags.upgrade_time * 3 / 2 * jobs.len().div_ceil(flags.slots()) as u32;
    for repair in 1..=flags.repairs {
        jobs.push(Job {
            arrives: lasts / (flags.repairs + 1) * repair,
            ..flags.job(None, &mut rng)
        });
    }
    simulate(run(&jobs, || flags.one_zone_at_a_time(method), Some(jobs.len() / 2)))
}

fn longest_repair_wait(records: &Records) -> Duration {
    let repairs = records.starts.iter().filter(|start| start.job.zone.is_none());
    repairs.map(|start| start.waited).max().unwrap_or_default()
}

/// One upgrade in 20 fails. Returns how many start after the failure that spends the budget.
fn late_starts(flags: &Flags, method: Method, seed: u64) -> usize {
    let mut jobs = flags.upgrades(&mut Rng::with_seed(seed));
    jobs.iter_mut().step_by(20).for_each(|job| job.fails = true);
    let records = simulate(run(&jobs, || flags.one_zone_at_a_time(method), None));
    records.starts.iter().filter(|start| start.failures >= flags.failure_budget as usize).count()
}

/// All zones at once, each with a third of the slots. The plain limits are asked fleet first.
fn side_by_side(flags: &Flags, method: Method, seed: u64) -> Records {
    let mut jobs = flags.upgrades(&mut Rng::with_seed(seed));
    jobs.sort_by_key(|job| job.zone);
    let limits = || {
        let (fleet, in_zone) =
            (ProvisioningLimit::new(flags.slots()), flags.slots().div_ceil(ZONES));
        if method == Method::Demands {
            fleet.set_scope_limit("zone", in_zone);
            return Limits { limits: vec![fleet], asks: Box::new(by_zone), halts_by_hand_at: None };
        }
        let zones = (0..ZONES).map(|_| ProvisioningLimit::new(in_zone));
        let nested = |job: &Job| {
            let path = [0].into_iter().chain(job.zone.map(|zone| 1 + zone));
            path.map(|limit| (limit, Demand::new())).collect()
        };
        let limits = [fleet].into_iter().chain(zones).collect();
        Limits { limits, asks: Box::new(nested), halts_by_hand_at: None }
    };
    simulate(run(&jobs, limits, None))
}

pub fn replay(flags: &Flags, seed: u64) -> Report {
    let mut zones = Table::new(
        format!("rollout: {} nodes, at most {} at once", flags.nodes, flags.slots()),
        &[
            "Limit",
            "Takes",
            "Most at once",
            "Most zones at once",
            "Longest wait of a repair",
            "Starts after the halt",
        ],
    );
    let mut nested = Table::new(
        "rollout: a cap for each zone under a cap for the fleet".to_owned(),
        &["Limits", "Takes", "Most at once"],
    );
    let (mut panels, mut progress) = (Vec::new(), Vec::new());
    for (method, name, nesting, color) in [
        (Method::Plain, "plain", "nested, fleet first", BEFORE),
        (Method::Demands, "with demands", "one, with scopes", CURED),
    ] {
        let records = rollout(flags, method, seed);
        zones.row(&[
            &name,
            &seconds(records.ended.last_change()),
            &records.in_flight.peak(),
            &records.zones_in_use.peak(),
            &seconds(longest_repair_wait(&records)),
            &late_starts(flags, method, seed),
        ]);
        let lines = records.by_zone.iter().zip([
            ("zone a", BEFORE),
            ("zone b", HALFWAY),
            ("zone c", CURED),
        ]);
        let lines =
            lines.map(|(zone, (name, color))| Series::new(name, color, zone.staircase(MINUTE)));
        panels.push(Panel::lines(
            format!("One limit, {name}"),
            ["Minutes", "Nodes down"],
            lines.collect(),
        ));

        let records = side_by_side(flags, method, seed);
        nested.row(&[&nesting, &seconds(records.ended.last_change()), &records.in_flight.peak()]);
        progress.push(Series::new(nesting, color, records.ended.staircase(MINUTE)));
    }
    panels.push(Panel::lines(
        "A cap for each zone".to_owned(),
        ["Minutes", "Nodes upgraded"],
        progress,
    ));

    let mut quotas = Table::new(
        format!("rollout: {} VMs under quotas of vCPUs", flags.vms),
        &["Slots", "Takes", "Boots over a quota"],
    );
    let mut bars = Vec::new();
    for (sizing, name, color) in [
        (Sizing::ForLargest, "for the largest", BEFORE),
        (Sizing::ForMean, "for the mean", HALFWAY),
        (Sizing::Weighted, "weighted", CURED),
    ] {
        let records = vcpus::boot(flags.vms, sizing, seed);
        let (takes, over) = (records.ended.last_change(), vcpus::over_quota(&records));
        quotas.row(&[&name, &seconds(takes), &over]);
        let label = format!("{name}, {over} over");
        bars.push(Series::new(label, color, takes.div_duration_f64(MINUTE).round()));
    }
    panels.push(Panel::bars("Slots under quotas of vCPUs".to_owned(), "Minutes to boot all", bars));
    Report { tables: vec![zones, nested, quotas], charts: vec![Chart { name: "rollout", panels }] }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DEFAULT_SEED;
    use crate::flags::defaults;
    use crate::sim::assert_within;

    const BOTH: [Method; 2] = [Method::Plain, Method::Demands];

    #[test]
    fn across_a_restart_one_zone_is_down_at_a_time_and_repairs_go_first() {
        let [plain, demands] = BOTH.map(|method| rollout(&defaults(), method, DEFAULT_SEED));
        assert_eq!(
            [&plain, &demands].map(|it| (it.ended.latest(), it.in_flight.peak())),
            [(610, 60); 2]
        );
        assert_eq!([&plain, &demands].map(|it| it.zones_in_use.peak()), [3, 1]);
        let mut zones = Vec::from_iter(demands.starts.iter().filter_map(|start| start.job.zone));
        zones.dedup();
        assert_eq!(zones, [0, 1, 2]);
        assert_within(5.0, demands.ended.last_change(), 4342.0);
        assert!(
            longest_repair_wait(&plain) > 40 * MINUTE && longest_repair_wait(&demands) < 4 * MINUTE
        );
    }

    #[test]
    fn no_upgrade_starts_after_either_halt() {
        assert_eq!(BOTH.map(|method| late_starts(&defaults(), method, DEFAULT_SEED)), [0, 0]);
    }

    #[test]
    fn nested_limits_in_the_wrong_order_take_over_twice_as_long() {
        let [nested, scopes] = BOTH.map(|method| side_by_side(&defaults(), method, DEFAULT_SEED));
        assert_within(5.0, nested.ended.last_change(), 9480.0);
        assert_within(5.0, scopes.ended.last_change(), 3795.0);
        assert!(scopes.by_zone.iter().all(|zone| zone.peak() == 20));
    }

    #[test]
    fn only_weights_are_both_fast_and_within_the_quotas() {
        let [largest, mean, weighted] = [Sizing::ForLargest, Sizing::ForMean, Sizing::Weighted]
            .map(|sizing| vcpus::boot(2000, sizing, DEFAULT_SEED));
        assert_eq!([&largest, &weighted].map(vcpus::over_quota), [0, 0]);
        assert!(vcpus::over_quota(&mean) > 500);
        assert_within(5.0, largest.ended.last_change(), 60_763.0);
        assert_within(5.0, weighted.ended.last_change(), 23_975.0);
    }
}
