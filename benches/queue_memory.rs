//! The heap of `WorkQueue` beside that of kube-runtime's scheduler. Prints a Markdown table.

use std::alloc::System;
use std::pin::pin;
use std::time::Duration;

use futures::{StreamExt, poll, stream};
use keylane::{Action, WorkQueue};
use kube::runtime::scheduler::{ScheduleRequest, scheduler};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tokio::time::{Instant, advance};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const SURVIVORS: u64 = 100;
const HOUR: Duration = Duration::from_secs(3600);

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() {
    println!(
        "| Delayed `u64` keys | keylane | kube-runtime | With {SURVIVORS} left: keylane | kube-runtime |"
    );
    println!("|--:|--:|--:|--:|--:|");
    // The scheduler doubles its storage between these two.
    for keys in [1_000_000, 1_100_000] {
        let (ours, theirs) = (keylane(keys).await, kube_runtime(keys).await);
        let [a, b] = [ours.0, theirs.0].map(|bytes| bytes as f64 / keys as f64);
        let [c, d] = [ours.1, theirs.1].map(|bytes| bytes / 1000);
        println!("| {keys} | {a:.0} B each | {b:.0} B each | {c} kB | {d} kB |");
    }
}

/// The keys that outlive the burst are scattered through it.
fn delay(key: u64, keys: u64) -> Duration {
    if key.is_multiple_of(keys / SURVIVORS) { 2 * HOUR } else { HOUR }
}

fn in_use(region: &Region<'_, System>) -> usize {
    let change = region.change();
    change.bytes_allocated - change.bytes_deallocated
}

async fn keylane(keys: u64) -> (usize, usize) {
    let region = Region::new(HEAP);
    let queue = WorkQueue::new();
    (0..keys).for_each(|key| queue.add_after(key, delay(key, keys)));
    let full = in_use(&region);
    advance(HOUR).await;
    while let Some(item) = queue.try_get() {
        item.finish(Action::done());
    }
    assert_eq!(queue.len() as u64, SURVIVORS);
    (full, in_use(&region))
}

async fn kube_runtime(keys: u64) -> (usize, usize) {
    let (region, now) = (Region::new(HEAP), Instant::now());
    let request = |message| ScheduleRequest { message, run_at: now + delay(message, keys) };
    let mut scheduler =
        pin!(scheduler(stream::iter(0..keys).map(request).chain(stream::pending())));
    assert!(poll!(scheduler.next()).is_pending());
    let full = in_use(&region);
    for _ in SURVIVORS..keys {
        scheduler.next().await.unwrap();
    }
    (full, in_use(&region))
}
