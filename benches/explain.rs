//! What asking costs a large queue and a large limit, and what keys that fail leave behind.

use std::alloc::System;
use std::hint::black_box;
use std::time::{Duration, Instant};

use keylane::{Action, Demand, ProvisioningLimit, WorkQueue};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const KEYS: usize = 1_000_000;
const HOUR: Duration = Duration::from_secs(3600);

#[tokio::main(flavor = "current_thread")]
async fn main() {
    println!("| {KEYS} keys | `snapshot` | Longest call beside it | `explain` of the last key |");
    println!("|---|--:|--:|--:|");

    let queue = filled_queue();
    queue_row("Ready", &queue);
    while let Some(item) = queue.try_get() {
        item.finish(Action::retry_after(HOUR).because("quota exceeded"));
    }
    queue_row("In backoff, each with an error", &queue);

    let (queue, limit) = (filled_queue(), ProvisioningLimit::new(0));
    while let Some(item) = queue.try_get() {
        let demand = Demand::new().scope("zone", (item.key().len() % 3).to_string(), 1);
        let ticket = limit.admit_with(item.key().clone(), demand).unwrap_err();
        item.finish(Action::wait_for(ticket));
    }
    // Each ticket is polled by a task of its own.
    while queue.explain(&key(KEYS - 1)).unwrap().holdup.is_none() {
        tokio::task::yield_now().await;
    }
    queue_row("Parked, in line for one limit", &queue);
    let explain = || drop(limit.explain(&key(KEYS - 1)).unwrap());
    row("That limit", || drop(limit.snapshot()), || _ = limit.holds("other"), explain);

    print_heap_of_keys_that_fail_and_leave();
}

fn key(number: usize) -> String {
    format!("default/host-{number}")
}

fn filled_queue() -> WorkQueue<String> {
    let mut queue = WorkQueue::builder().keep_times().build().unwrap();
    queue.extend((0..KEYS).map(key));
    queue
}

fn queue_row(name: &str, queue: &WorkQueue<String>) {
    let explain = || drop(queue.explain(&key(KEYS - 1)).unwrap());
    row(name, || drop(queue.snapshot()), || _ = black_box(queue.len()), explain);
}

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// `call` takes the same mutex as `snapshot`, so its longest time bounds the longest hold.
fn row(name: &str, snapshot: impl FnOnce() + Send, call: impl Fn(), explain: impl Fn()) {
    let (whole, longest_call) = std::thread::scope(|threads| {
        let (asker, mut longest) = (threads.spawn(|| timed(snapshot)), Duration::ZERO);
        while !asker.is_finished() {
            longest = longest.max(timed(&call));
        }
        (asker.join().unwrap(), longest)
    });
    let one = timed(|| (0..100).for_each(|_| explain())) / 100;
    println!("| {name} | {whole:.0?} | {longest_call:.1?} | {one:.1?} |");
}

fn print_heap_of_keys_that_fail_and_leave() {
    let (error, region) = ("x".repeat(2000), Region::new(HEAP));
    let queue = WorkQueue::new();
    println!("\n| Keys that failed with 2 kB errors, and gave up | Heap |\n|--:|--:|");
    for number in 1..=10 * KEYS {
        for action in [Action::retry(), Action::give_up()] {
            queue.add(number);
            queue.try_get().unwrap().finish(action.because(error.clone()));
        }
        if [1000, KEYS, 10 * KEYS].contains(&number) {
            let heap = region.change();
            println!(
                "| {number} | {} kB |",
                (heap.bytes_allocated - heap.bytes_deallocated) / 1000
            );
        }
    }
}
