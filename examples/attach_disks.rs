//! Attaches disks to VMs, first with a lock for each VM and then in batches.
//!
//! The simulated cloud takes as long to attach many disks to a VM as to attach one, and refuses an
//! update of a VM that is already being updated.
//!
//! Run it with `cargo run --example attach_disks`.

use std::collections::HashSet;
use std::error::Error;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use keylane::{Batcher, KeyedMutex};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

type Vm = &'static str;
type Disk = &'static str;
/// What became of one disk.
type Outcome = Result<(), String>;

const UPDATE_TIME: Duration = Duration::from_millis(300);
const LINGER: Duration = Duration::from_millis(20);
const MOST_DISKS_PER_UPDATE: usize = 8;
const DELETED_DISK: Disk = "scratch";

const REQUESTS: [(Vm, Disk); 8] = [
    ("db", "data-0"),
    ("db", "data-1"),
    ("db", DELETED_DISK),
    ("db", "wal"),
    ("db", "backup"),
    ("web", "assets"),
    ("web", "logs"),
    ("ci", "cache"),
];

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    println!("With a lock for each VM, the disks of one VM take turns:");
    let cloud = Arc::new(Cloud::default());
    let vms = Arc::new(KeyedMutex::new());
    attach_all(&cloud, |vm, disk| {
        let (cloud, vms) = (cloud.clone(), vms.clone());
        async move {
            let _guard = vms.lock(vm).await;
            cloud.update(vm, vec![disk]).await.remove(0)
        }
    })
    .await?;

    println!("\nIn batches they share an update, and the deleted disk still fails alone:");
    let cloud = Arc::new(Cloud::default());
    let batcher = Batcher::with_linger(MOST_DISKS_PER_UPDATE, LINGER, {
        let cloud = cloud.clone();
        move |vm, disks| {
            let cloud = cloud.clone();
            async move { cloud.update(vm, disks).await }
        }
    })?;
    attach_all(&cloud, |vm, disk| {
        let batcher = batcher.clone();
        // The outer error is the whole batch's, and the inner one is this disk's.
        async move { batcher.submit(vm, disk).await.map_err(|error| error.to_string())? }
    })
    .await
}

/// Makes every request at once, each from its own task, and prints the outcomes as they come.
async fn attach_all<F>(cloud: &Cloud, attach: impl Fn(Vm, Disk) -> F) -> Result<(), Box<dyn Error>>
where
    F: Future<Output = Outcome> + Send + 'static,
{
    let start = Instant::now();
    let mut tasks = JoinSet::new();
    for (vm, disk) in REQUESTS {
        let attaching = attach(vm, disk);
        tasks.spawn(async move { (vm, disk, attaching.await) });
    }
    while let Some(finished) = tasks.join_next().await {
        let (vm, disk, outcome) = finished?;
        let outcome = outcome.map_or_else(|why| format!("failed: {why}"), |()| "attached".into());
        println!("  {:>4.1} s  {vm:<3}  {disk:<7}  {outcome}", start.elapsed().as_secs_f64());
    }
    let updates = cloud.updates.load(Ordering::Relaxed);
    println!("  {updates} updates in {:.1} s", start.elapsed().as_secs_f64());
    match cloud.conflicts.load(Ordering::Relaxed) {
        0 => Ok(()),
        conflicts => Err(format!("{conflicts} updates ran into another of the same VM").into()),
    }
}

#[derive(Default)]
struct Cloud {
    updating: Mutex<HashSet<Vm>>,
    updates: AtomicUsize,
    conflicts: AtomicUsize,
}

impl Cloud {
    /// Attaches `disks` in one update of `vm`, and returns the outcome of each.
    async fn update(&self, vm: Vm, disks: Vec<Disk>) -> Vec<Outcome> {
        if !self.updating.lock().unwrap().insert(vm) {
            self.conflicts.fetch_add(1, Ordering::Relaxed);
            return vec![Err(format!("{vm} is already being updated")); disks.len()];
        }
        self.updates.fetch_add(1, Ordering::Relaxed);
        sleep(UPDATE_TIME).await;
        self.updating.lock().unwrap().remove(vm);

        let outcome = |disk| if disk == DELETED_DISK { Err("no such disk".into()) } else { Ok(()) };
        disks.into_iter().map(outcome).collect()
    }
}
