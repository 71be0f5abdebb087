//! How the cost of an operation grows with keys, producers and blocked keys.

use std::time::{Duration, Instant};

use keylane::{Action, WorkQueue};

use crate::{finish_all, median};

const HOUR: Duration = Duration::from_secs(3600);

pub fn report() {
    let columns = ["Add, get, finish", "Timer set, then removed", "In groups of 100"];
    println!("\n| Keys | {} | Longest call |", columns.join(" | Longest call | "));
    println!("|--:|--:|--:|--:|--:|--:|--:|");
    for keys in [1000, 10_000, 100_000, 1_000_000, 10_000_000] {
        print!("| {keys} ");
        for workload in [ready_keys, timers, grouped_keys] {
            let rounds = (2_000_000 / keys).clamp(3, 101);
            let each = median((0..rounds).map(|_| time(|| workload(keys, &mut None))).collect());
            // Timing each call slows it, so the pause has rounds of its own.
            let pauses = (0..3).map(|_| {
                let mut longest = Some(Duration::ZERO);
                workload(keys, &mut longest);
                longest.unwrap()
            });
            print!("| {:.1?} | {:.1?} ", each / keys as u32, median(pauses.collect()));
        }
        println!("|");
    }

    println!("\n| Producers, and one consumer | Per key |\n|--:|--:|");
    for threads in [1, 2, 4, 8] {
        println!("| {threads} | {:?} |", median((0..5).map(|_| producers(threads)).collect()));
    }

    println!("\n| Keys blocked in one full group | Add, get, finish in another |\n|--:|--:|");
    for blocked in [0, 1000, 100_000] {
        println!("| {blocked} | {:?} |", median((0..5).map(|_| beside(blocked)).collect()));
    }
}

pub fn report_timers() {
    println!(
        "\n| Timers that ran out together | Longest hold of the mutex | Until all are in line |"
    );
    println!("|---|--:|--:|");
    for keys in [100_000, 1_000_000] {
        for (times, spread) in [("one time", Duration::ZERO), ("scattered times", HOUR)] {
            let (longest, in_all) = (0..3).map(|_| avalanche(keys, spread)).unzip();
            let (longest, in_all) = (median::<Duration>(longest), median::<Duration>(in_all));
            println!("| {keys}, set for {times} | {longest:.1?} | {in_all:.1?} |");
        }
    }
}

fn time(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

fn call(longest: &mut Option<Duration>, call: impl FnOnce()) {
    match longest {
        Some(longest) => *longest = time(call).max(*longest),
        None => call(),
    }
}

fn ready_keys(keys: u64, longest: &mut Option<Duration>) {
    work_off(&WorkQueue::new(), keys, longest);
}

fn grouped_keys(keys: u64, longest: &mut Option<Duration>) {
    let queue = WorkQueue::builder().group_by(|key: &u64| Some(key / 100), 1).build().unwrap();
    work_off(&queue, keys, longest);
}

fn work_off(queue: &WorkQueue<u64>, keys: u64, longest: &mut Option<Duration>) {
    (0..keys).for_each(|key| call(longest, || queue.add(key)));
    (0..keys).for_each(|_| call(longest, || queue.try_get().unwrap().finish(Action::done())));
}

fn timers(keys: u64, longest: &mut Option<Duration>) {
    let queue = WorkQueue::new();
    let options = keylane::AddOptions::new().after(HOUR).spread(HOUR);
    (0..keys).for_each(|key| call(longest, || queue.add_with(key, options)));
    (0..keys).for_each(|key| call(longest, || assert!(queue.remove(&key))));
}

fn producers(threads: usize) -> Duration {
    const KEYS: usize = 400_000;
    let queue = WorkQueue::new();
    let total = time(|| {
        std::thread::scope(|scope| {
            for first in 0..threads {
                let queue = &queue;
                scope.spawn(move || (first..KEYS).step_by(threads).for_each(|key| queue.add(key)));
            }
            futures::executor::block_on(async {
                for _ in 0..KEYS {
                    queue.get().await.unwrap().finish(Action::done());
                }
            });
        });
    });
    total / KEYS as u32
}

fn beside(blocked: u32) -> Duration {
    const KEYS: u32 = 100_000;
    let queue = WorkQueue::builder().group_by(|key: &(bool, u32)| Some(key.0), 1).build().unwrap();
    (0..=blocked).for_each(|n| queue.add((false, n)));
    let _fills_its_group = queue.try_get().unwrap();
    let total = time(|| {
        for n in 0..KEYS {
            queue.add((true, n));
            assert_eq!(finish_all(&queue), 1);
        }
    });
    total / KEYS
}

/// An add holds the mutex once, and puts some hundreds of timers in line. Returns the longest, and their sum.
fn avalanche(keys: usize, spread: Duration) -> (Duration, Duration) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        let queue = WorkQueue::new();
        let options = keylane::AddOptions::new().after(HOUR).spread(spread);
        (0..keys).for_each(|key| queue.add_with(key, options));
        tokio::time::advance(2 * HOUR).await;
        let mut longest = Some(Duration::ZERO);
        let in_all = time(|| {
            (0..keys / 100).for_each(|_| call(&mut longest, || queue.add(0)));
            // It would wait for any that are left.
            call(&mut longest, || assert_eq!(queue.stats().ready, keys));
        });
        (longest.unwrap(), in_all)
    })
}
