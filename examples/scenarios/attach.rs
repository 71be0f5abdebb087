//! Disk attaches behind a hashed mutex, behind a lock for each VM, and in batches.

use std::fmt;
use std::time::Duration;

use clap::Parser;
use futures::future::join_all;
use keylane::{Batcher, KeyedMutex};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::Report;
use crate::chart::{BEFORE, CURED, Chart, Panel, Series};
use crate::flags::{count, time, time_or_zero};
use crate::sim::{CHECKED, simulate};
use crate::table::{Table, rounded, seconds};

/// Disk attaches that wait for each other because their VMs hash to one lock
#[derive(Parser)]
pub struct Flags {
    /// First workload: this many nodes get one disk each
    #[arg(long, default_value = "50", value_parser = count)]
    nodes: u32,
    /// Second workload: one node gets this many disks, and as many others get one
    #[arg(long, default_value = "5", value_parser = count)]
    crowd: u32,
    /// How long one update of a VM takes
    #[arg(long, default_value = "120s", value_parser = time)]
    call_time: Duration,
    /// The sizes of hashed mutex to try
    #[arg(long, default_value = "2,8", value_delimiter = ',', value_parser = count)]
    slots: Vec<u32>,
    /// How long a batch waits for more disks
    #[arg(long, default_value = "1s", value_parser = time_or_zero)]
    linger: Duration,
    /// The most disks in one update
    #[arg(long, default_value = "64", value_parser = count)]
    max_batch: u32,
}

#[derive(Clone, Copy)]
enum Guard {
    Hashed { slots: u32 },
    Keyed,
    Batched,
}

impl fmt::Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hashed { slots } => write!(f, "Hashed, {slots} slots"),
            Self::Keyed => f.write_str("KeyedMutex"),
            Self::Batched => f.write_str("Batcher"),
        }
    }
}

pub fn replay(flags: &Flags) -> Report {
    let title = format!("attach: {} for each update of a VM", seconds(flags.call_time));
    let mut table = Table::new(title, &["Work", "Guard", "All attached"]);
    let mut panels = Vec::new();
    for (work, disks) in workloads(flags) {
        let mut bars = Vec::new();
        for guard in guards(flags) {
            let took = simulate(attach_all(flags, guard, &disks));
            let color = if matches!(guard, Guard::Hashed { .. }) { BEFORE } else { CURED };
            table.row(&[&work, &guard, &seconds(took)]);
            bars.push(Series::new(guard, color, rounded(took)));
        }
        panels.push(Panel::bars(work, "Time to attach all (s)", bars));
    }
    Report { tables: vec![table], charts: vec![Chart { name: "attach", panels }] }
}

fn guards(flags: &Flags) -> impl Iterator<Item = Guard> {
    flags.slots.iter().map(|&slots| Guard::Hashed { slots }).chain([Guard::Keyed, Guard::Batched])
}

/// The name of each workload, and the node of each of its disks.
fn workloads(&Flags { nodes, crowd, .. }: &Flags) -> [(String, Vec<String>); 2] {
    let name = |node: u32| format!("aks-nodepool1-12345678-vmss{node:06x}");
    let crowded = (0..crowd).map(|_| 0).chain(1..=crowd);
    [
        (format!("{nodes} disks on {nodes} nodes"), (0..nodes).map(name).collect()),
        (format!("{} disks, {crowd} on one node", 2 * crowd), crowded.map(name).collect()),
    ]
}

/// Asks for every disk at once, and times the last.
async fn attach_all(flags: &Flags, guard: Guard, disks: &[String]) -> Duration {
    let start = Instant::now();
    let call_time = flags.call_time;
    match guard {
        Guard::Hashed { slots } => {
            let locks: Vec<_> = (0..slots).map(|_| Mutex::new(())).collect();
            let attach = async |node: &String| {
                let _slot = locks[(fnv1a(node) % slots) as usize].lock().await;
                sleep(call_time).await;
            };
            join_all(disks.iter().map(attach)).await;
        }
        Guard::Keyed => {
            let locks = KeyedMutex::new();
            let attach = async |node: String| {
                let _vm = locks.lock(node).await;
                sleep(call_time).await;
            };
            join_all(disks.iter().map(|node| attach(node.clone()))).await;
        }
        Guard::Batched => {
            let update = move |_node: String, batch: Vec<()>| async move {
                sleep(call_time).await;
                batch
            };
            let batcher = Batcher::with_linger(flags.max_batch as usize, flags.linger, update)
                .expect(CHECKED);
            for result in join_all(disks.iter().map(|node| batcher.submit(node.clone(), ()))).await
            {
                result.expect("the update answers for every disk");
            }
        }
    }
    start.elapsed()
}

/// The 32-bit FNV-1a hash, by which Kubernetes' `keymutex` picks a slot.
fn fnv1a(key: &str) -> u32 {
    key.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flags::defaults;

    fn times(workload: usize) -> Vec<Duration> {
        let flags = defaults();
        let (_, disks) = &workloads(&flags)[workload];
        guards(&flags).map(|guard| simulate(attach_all(&flags, guard, disks))).collect()
    }

    #[test]
    fn the_hash_matches_the_known_vectors() {
        assert_eq!(["", "a", "foobar"].map(fnv1a), [0x811c_9dc5, 0xe40c_292c, 0xbf9c_f968]);
    }

    #[test]
    fn disks_on_different_nodes_wait_only_behind_a_hashed_mutex() {
        assert_eq!(times(0), [3000, 960, 120, 121].map(Duration::from_secs));
    }

    #[test]
    fn disks_on_one_node_need_a_batch() {
        assert_eq!(times(1), [840, 600, 600, 121].map(Duration::from_secs));
    }
}
