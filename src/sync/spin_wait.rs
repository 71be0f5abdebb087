//! Short pauses, for a wait that will probably be over before a sleeping thread could be woken.
//!
//! A waiter spins first, and then yields, so that the thread it waits for can have its core. But if
//! a busy thread shares the core, a yield gives that one a whole time slice, and nothing can wake
//! the waiter early as it could a sleeper. So one slow yield suspends yielding in the process.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{hint, thread};

use crate::time::nanos;

/// The first pauses are spins that double.
const SPINS: u32 = 5;
/// About as long as it takes to put a thread to sleep and wake it.
const LONGEST_SPIN: Duration = Duration::from_micros(50);
/// A yield that takes this long has given away a time slice.
const SLOW_YIELD: Duration = Duration::from_micros(500);
/// Yields are suspended for this many times as long as a slow one took, which bounds their cost.
const SUSPENSION_FACTOR: u32 = 64;
const LONGEST_SUSPENSION: Duration = Duration::from_secs(1);

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
static YIELDS: Yields = Yields::new();

/// The pauses of one wait.
#[derive(Default)]
pub(crate) struct SpinWait {
    spins: u32,
    /// The end of the spins, so that the shortest waits read no clock.
    since: Option<Duration>,
}

impl SpinWait {
    /// Pauses, or returns `false` once it is time to sleep.
    pub(crate) fn pause(&mut self) -> bool {
        if self.spins < SPINS {
            (0..2 << self.spins).for_each(|_| hint::spin_loop());
            self.spins += 1;
            return true;
        }
        let now = EPOCH.elapsed();
        if self.waited_until(now) >= LONGEST_SPIN || YIELDS.are_suspended(now) {
            return false;
        }
        thread::yield_now();
        YIELDS.record(now, EPOCH.elapsed());
        true
    }

    /// Whether threads compete for the cores. Spinning then only delays the thread that is waited for.
    pub(crate) fn are_cores_busy() -> bool {
        YIELDS.are_suspended(EPOCH.elapsed())
    }

    pub(super) fn waited(&mut self) -> Duration {
        self.waited_until(EPOCH.elapsed())
    }

    fn waited_until(&mut self, now: Duration) -> Duration {
        now.saturating_sub(*self.since.get_or_insert(now))
    }
}

/// Whether yielding pays. It is only a hint, so it orders no memory. Times are since `EPOCH`.
struct Yields {
    resume_at: AtomicU64,
}

impl Yields {
    const fn new() -> Self {
        Self { resume_at: AtomicU64::new(0) }
    }

    fn are_suspended(&self, now: Duration) -> bool {
        nanos(now) < self.resume_at.load(Relaxed)
    }

    fn record(&self, began: Duration, ended: Duration) {
        let took = ended.saturating_sub(began);
        if took >= SLOW_YIELD {
            let suspension = took.saturating_mul(SUSPENSION_FACTOR).min(LONGEST_SUSPENSION);
            self.resume_at.fetch_max(nanos(ended + suspension), Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of 10 s that a thread loses to yields that each take so long, and how many it makes.
    fn play(yield_time: Duration) -> (f64, u32) {
        let (yields, mut now, mut count) = (Yields::new(), Duration::ZERO, 0);
        while now < Duration::from_secs(10) {
            if !yields.are_suspended(now) {
                yields.record(now, now + yield_time);
                (now, count) = (now + yield_time, count + 1);
            }
            now += Duration::from_micros(100);
        }
        ((yield_time * count).div_duration_f64(now), count)
    }

    #[test]
    fn yields_that_give_away_a_time_slice_cost_little_and_are_tried_again() {
        for slice in [1, 3, 12].map(Duration::from_millis) {
            let (lost, count) = play(slice);
            assert!(lost < 0.02 && count >= 10, "{slice:?}: {lost} in {count} yields");
        }
    }

    #[test]
    fn quick_yields_are_never_suspended() {
        assert_eq!(play(Duration::from_micros(25)).1, 80_000);
    }
}
