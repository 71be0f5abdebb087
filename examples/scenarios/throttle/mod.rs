//! A thousand VMs through an API with budgets, and the few that boot very slowly.

mod boot;
mod calls;
mod server;

use std::time::Duration;

use clap::{Parser, value_parser};

use crate::Report;
use crate::chart::Chart;
use crate::flags::{count, count_or_zero, time, time_or_zero};

/// Calls that overrun an API's budgets, and VMs that boot far slower than the rest
#[derive(Parser)]
pub struct Flags {
    /// How many status polls are due at once
    #[arg(long, default_value = "37352", value_parser = count)]
    polls: u32,
    /// How many polls the server accepts in any window
    #[arg(long, default_value = "30000", value_parser = count)]
    poll_budget: u32,
    /// How many deletes are due at once
    #[arg(long, default_value = "5446", value_parser = count)]
    deletes: u32,
    /// How many deletes the server accepts in any window
    #[arg(long, default_value = "3014", value_parser = count)]
    delete_budget: u32,
    /// The length of the server's sliding window
    #[arg(long, default_value = "30m", value_parser = time)]
    window: Duration,
    /// How much of the delete budget a second, unthrottled client uses
    #[arg(long, default_value = "30", value_parser = value_parser!(u32).range(0..=99))]
    rival_percent: u32,
    /// How many VMs must serve
    #[arg(long, default_value = "1000", value_parser = count)]
    vms: u32,
    /// How many more to start
    #[arg(long, default_value = "2", value_parser = count_or_zero)]
    spare: u32,
    /// The shortest usual boot
    #[arg(long, default_value = "180s", value_parser = time)]
    boot_time: Duration,
    /// A usual boot takes up to this much longer
    #[arg(long, default_value = "120s", value_parser = time_or_zero)]
    boot_spread: Duration,
    /// How many VMs boot slowly
    #[arg(long, default_value = "2", value_parser = count_or_zero)]
    stragglers: u32,
    /// How long those take
    #[arg(long, default_value = "2400s", value_parser = time)]
    straggler_boot: Duration,
}

pub fn replay(flags: &Flags, seed: u64) -> Report {
    let (budgets, budgets_panel) = calls::compare_alone(flags);
    let (boots, boots_panel) = boot::compare(flags, seed);
    Report {
        tables: vec![budgets, calls::compare_beside_a_rival(flags), boots],
        charts: vec![Chart { name: "throttle", panels: vec![budgets_panel, boots_panel] }],
    }
}
