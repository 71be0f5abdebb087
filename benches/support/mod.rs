//! What the benchmarks of the locks and the limits share: keys, sampling and Markdown.

#![allow(dead_code, reason = "each benchmark uses its own part")]

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

const SAMPLES: usize = 11;
const SAMPLE_TIME: Duration = Duration::from_millis(25);

pub fn number(index: usize) -> u64 {
    index as u64
}

/// 33 bytes, as Azure names the nodes of a cluster.
pub fn node_name(index: usize) -> String {
    format!("aks-nodepool1-12345678-vmss{index:06x}")
}

/// Draws indexes below `keys`, the n-th of them 1/n times as often as the first.
pub fn zipf(keys: usize) -> impl FnMut() -> usize {
    let mut total = 0.0;
    let running_totals = Vec::from_iter((1..=keys).map(|rank| {
        total += 1.0 / rank as f64;
        total
    }));
    let mut random = fastrand::Rng::with_seed(1);
    move || {
        let drawn = random.f64() * total;
        running_totals.partition_point(|&sum| sum < drawn)
    }
}

/// Works each part on a thread of its own, all from the same moment, and times the slowest.
pub fn time_on_threads<T: Sync>(parts: &[T], work: impl Fn(&T) + Sync) -> Duration {
    let all_ready = Barrier::new(parts.len());
    let time = |part| {
        all_ready.wait();
        let start = Instant::now();
        work(part);
        start.elapsed()
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(parts.iter().map(|part| scope.spawn(move || time(part))));
        threads.into_iter().map(|it| it.join().expect("no panic")).max().unwrap_or_default()
    })
}

/// Times a number of rounds.
pub type Timer<'a> = dyn Fn(u64) -> Duration + 'a;

/// The median nanoseconds for a round of each. They take turns, so that a noisy spell hits them all
/// and leaves the ratios standing.
pub fn time_in_turns<'a>(timers: impl Iterator<Item = &'a Timer<'a>>) -> Vec<f64> {
    let mut samples = Vec::from_iter(timers.map(|timer| (timer, rounds(timer), Vec::new())));
    for _ in 0..SAMPLES {
        for (timer, rounds, times) in &mut samples {
            times.push(timer(*rounds));
        }
    }
    let medians = samples.into_iter().map(|(_, rounds, mut times)| {
        times.sort();
        times[SAMPLES / 2].as_secs_f64() * 1e9 / rounds as f64
    });
    medians.collect()
}

/// How many rounds fill a sample.
fn rounds(timer: &Timer<'_>) -> u64 {
    let mut rounds = 64;
    loop {
        let time = timer(rounds).min(timer(rounds));
        if time >= SAMPLE_TIME / 4 {
            return (rounds as f64 * SAMPLE_TIME.div_duration_f64(time)).max(64.0) as u64;
        }
        rounds *= 4;
    }
}

pub fn print_header(first: &str, others: impl IntoIterator<Item = String>) {
    let others = Vec::from_iter(others);
    let rule = format!("|---|{}", "--:|".repeat(others.len()));
    print_line(first, others);
    println!("{rule}");
}

pub fn print_line(first: &str, others: impl IntoIterator<Item = String>) {
    println!("| {first} | {} |", Vec::from_iter(others).join(" | "));
}
