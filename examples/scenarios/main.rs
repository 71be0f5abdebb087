//! Replays incidents, and their cures, on tokio's paused clock.
//!
//! `docs/scenarios.md` tells the stories. Each scenario takes your own numbers:
//!
//! ```text
//! cargo run --release --example scenarios -- lockstep --hosts 300 --step-time 2s
//! ```

mod attach;
mod capacity;
mod chart;
mod flags;
mod lockstep;
mod resync;
mod rollout;
mod sim;
mod table;
mod tenants;
mod throttle;
mod workers;

use std::error::Error;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, fs};

use clap::{Parser, Subcommand};

use crate::capacity::outage;
use crate::chart::Chart;
use crate::flags::defaults;
use crate::table::Table;

const DEFAULT_SEED: u64 = 1;

/// Simulates an incident and its cure, prints tables and draws charts. With no name, all of them.
#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    scenario: Option<Scenario>,
    /// The folder for the SVG charts [default: `charts`, beside this program]
    #[arg(long, global = true, value_name = "FOLDER")]
    charts: Option<PathBuf>,
    /// The seed of everything random
    #[arg(long, global = true, default_value_t = DEFAULT_SEED)]
    seed: u64,
}

#[derive(Subcommand)]
enum Scenario {
    Attach(attach::Flags),
    Lockstep(lockstep::Flags),
    Resync(resync::Flags),
    Workers(workers::Flags),
    Throttle(throttle::Flags),
    Rollout(rollout::Flags),
    Capacity(capacity::Flags),
    Outage(outage::Flags),
    Tenants(tenants::Flags),
}

/// What a scenario found.
struct Report {
    tables: Vec<Table>,
    charts: Vec<Chart>,
}

impl Scenario {
    fn all() -> Vec<Self> {
        vec![
            Self::Attach(defaults()),
            Self::Lockstep(defaults()),
            Self::Resync(defaults()),
            Self::Workers(defaults()),
            Self::Throttle(defaults()),
            Self::Rollout(defaults()),
            Self::Capacity(defaults()),
            Self::Outage(defaults()),
            Self::Tenants(defaults()),
        ]
    }

    fn replay(&self, seed: u64) -> Report {
        match self {
            Self::Attach(flags) => attach::replay(flags),
            Self::Lockstep(flags) => lockstep::replay(flags, seed),
            Self::Resync(flags) => resync::replay(flags, seed),
            Self::Workers(flags) => workers::replay(flags, seed),
            Self::Throttle(flags) => throttle::replay(flags, seed),
            Self::Rollout(flags) => rollout::replay(flags, seed),
            Self::Capacity(flags) => capacity::replay(flags, seed),
            Self::Outage(flags) => outage::replay(flags, seed),
            Self::Tenants(flags) => tenants::replay(flags, seed),
        }
    }
}

fn main() -> ExitCode {
    if let Err(error) = run(Cli::parse()) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(cli: Cli) -> Result<(), Box<dyn Error>> {
    let folder = match cli.charts {
        Some(folder) => folder,
        None => env::current_exe()?.with_file_name("charts"),
    };
    fs::create_dir_all(&folder)
        .map_err(|error| format!("cannot create {}: {error}", folder.display()))?;

    let mut out = io::stdout();
    for scenario in cli.scenario.map_or_else(Scenario::all, |one| vec![one]) {
        let report = scenario.replay(cli.seed);
        for table in report.tables {
            writeln!(out, "{table}")?;
        }
        for chart in report.charts {
            let path = folder.join(chart.name).with_extension("svg");
            fs::write(&path, chart.to_svg()?)
                .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
            writeln!(out, "Chart: {}\n", path.display())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Cli, clap::Error> {
        Cli::try_parse_from(["scenarios"].into_iter().chain(line.split_whitespace()))
    }

    #[test]
    fn a_bad_value_is_refused_with_its_flag_and_the_reason() {
        for (scenario, flag, value, reason) in [
            ("attach", "--slots", "2,0", "from 1 to"),
            ("attach", "--linger", "soon", "such as"),
            ("lockstep", "--concurrency", "0", "or `unbounded`"),
            ("lockstep", "--jitter-factors", "NaN", "from 0 to"),
            ("lockstep", "--step-time", "1500us", "whole milliseconds"),
            ("resync", "--period", "0s", "longer than zero"),
            ("workers", "--scan-time", "900years", "at most"),
            ("throttle", "--polls", "99999999999", "from 1 to"),
            ("throttle", "--rival-percent", "100", "0..=99"),
            ("rollout", "--percent", "101", "1..=100"),
            ("capacity", "--capacity", "0", "from 1 to"),
            ("capacity", "--clients", "3,0", "from 1 to"),
            ("outage", "--seeds", "0", "from 1 to"),
            ("tenants", "--rate", "0", "from 1 to"),
        ] {
            let error = parse(&format!("{scenario} {flag} {value}")).err().expect(flag).to_string();
            assert!(error.contains(flag) && error.contains(reason), "{error}");
        }
    }

    #[test]
    fn the_smallest_settings_still_give_tables_and_charts() {
        for line in [
            "attach --nodes 1 --crowd 1 --slots 1 --max-batch 1 --linger 0s --call-time 1ms",
            "lockstep --hosts 1 --steps 1 --concurrency unbounded --provision-time 1ms",
            "resync --volumes 1 --workers 1 --duration 1ms",
            "workers --requested 0 --running 0 --stopping 0 --demand 0 --quota 0 --duration 1ms",
            "throttle --polls 1 --deletes 2 --delete-budget 1 --rival-percent 0 --vms 1 --spare 0",
            "rollout --nodes 1 --percent 1 --upgrade-time 1ms --repairs 1 --failure-budget 1 --vms 1",
            "capacity --capacity 1 --refuses --call-time 1ms --max 1 --duration 1ms --shared-duration 1ms",
            "outage --keys 1 --capacity 1 --call-time 1ms --healthy 1ms --outage 1ms",
            "tenants --large 1 --medium 1 --small 1 --slots 1 --rate 1 --operation-time 1ms --restart-at 1ms",
        ] {
            let report = parse(line).unwrap().scenario.unwrap().replay(DEFAULT_SEED);
            for table in &report.tables {
                assert!(table.to_string().lines().count() > 4, "{line}: no rows in {table}");
            }
            for chart in &report.charts {
                assert!(chart.to_svg().unwrap().contains(&chart.panels[0].x_label), "{line}");
            }
        }
    }
}
