//! The heap of a throttle with 1,000,000 keys, and after they have gone idle while one stays in use.

use std::alloc::System;
use std::time::{Duration, Instant};

use governor::clock::FakeRelativeClock;
use governor::{Quota, RateLimiter};
use keylane::{Rate, Throttle};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const KEYS: u64 = 1_000_000;
const PERIOD: Duration = Duration::from_secs(15);
const QUIET_SPELL: Duration = Duration::from_secs(60);
const LATER_CALLS: usize = 32;

fn heap() -> usize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated - stats.bytes_deallocated
}

/// Uses every key once, lets the quiet spell pass, calls for one key, and prints a row.
async fn measure(name: &str, ask: impl Fn(u64) -> bool, wait: impl AsyncFnOnce(), baseline: usize) {
    assert!((0..KEYS).all(&ask), "a new key was refused");
    let peak = heap() - baseline;
    wait().await;
    let time_call = |_| {
        let start = Instant::now();
        ask(0);
        start.elapsed()
    };
    let slowest = (0..LATER_CALLS).map(time_call).max().unwrap_or_default();
    let (per_key, left) = (peak as f64 / KEYS as f64, heap() - baseline);
    println!("| {name} | {per_key:.0} | {left} | {slowest:.1?} |");
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() {
    println!("| Limiter | Bytes per key | Bytes left after {LATER_CALLS} calls | Slowest call |");
    println!("|---|--:|--:|--:|");

    for (name, rate) in [
        ("keylane, bucket", Rate::bucket(1, PERIOD, 12)),
        ("keylane, window", Rate::window(12, PERIOD)),
    ] {
        let baseline = heap();
        let throttle = Throttle::new(rate).unwrap();
        let ask = |key| throttle.try_acquire(key).is_ok();
        measure(name, ask, async || tokio::time::advance(QUIET_SPELL).await, baseline).await;
    }

    for (name, cleans_up) in [("governor", false), ("governor, cleaned up by its user", true)] {
        let baseline = heap();
        let clock = FakeRelativeClock::default();
        let quota = Quota::with_period(PERIOD).unwrap();
        let limiter = RateLimiter::dashmap_with_clock(quota, clock.clone());
        let wait = async || {
            clock.advance(QUIET_SPELL);
            if cleans_up {
                limiter.retain_recent();
                limiter.shrink_to_fit();
            }
        };
        measure(name, |key| limiter.check_key(&key).is_ok(), wait, baseline).await;
    }
}
