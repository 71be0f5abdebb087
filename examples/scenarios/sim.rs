//! The paused clock, and the instruments that the scenarios share.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use keylane::{Action, WorkQueue};
use tokio::runtime::Builder;
use tokio::time::{Instant, timeout_at};

/// Why keylane cannot refuse a setting here.
pub const CHECKED: &str = "the flags were checked as they were parsed";

/// Runs `scenario` on a clock that jumps to the next timer whenever every task waits.
pub fn simulate<T>(scenario: impl Future<Output = T>) -> T {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime without I/O needs nothing from the system").block_on(scenario)
}

/// Works the queue until it is empty. A reconcile takes `step_time`, and ends by calling `step`.
///
/// Reconciles of equal length end in order, so this spares the task that `run` gives to each.
pub async fn reconcile_all(
    queue: &WorkQueue<usize>,
    step_time: Duration,
    mut step: impl FnMut(usize) -> Action,
) {
    let mut running = VecDeque::new();
    loop {
        let item = match running.front() {
            Some(&(end, _)) if end <= Instant::now() => None,
            Some(&(end, _)) => timeout_at(end, queue.get()).await.ok().flatten(),
            None if queue.is_empty() => return,
            None => queue.get().await,
        };
        if let Some(item) = item {
            running.push_back((Instant::now() + step_time, item));
        } else if let Some((_, item)) = running.pop_front() {
            let action = step(*item.key());
            item.finish(action);
        }
    }
}

/// Uniform between two times, in whole milliseconds.
pub fn between(rng: &mut Rng, least: Duration, most: Duration) -> Duration {
    let millis = |time: Duration| time.as_millis() as u64;
    Duration::from_millis(rng.u64(millis(least)..=millis(most)))
}

/// A count over time, from zero at the moment when the trace is made.
#[derive(Clone)]
pub struct Trace {
    start: Instant,
    changes: Vec<(Duration, usize)>,
}

impl Trace {
    pub fn start() -> Self {
        Self { start: Instant::now(), changes: vec![(Duration::ZERO, 0)] }
    }

    pub fn set(&mut self, count: usize) {
        self.changes.push((self.start.elapsed(), count));
    }

    pub fn add(&mut self, change: isize) {
        self.set(self.latest().checked_add_signed(change).expect("a count is never negative"));
    }

    pub fn latest(&self) -> usize {
        self.changes[self.changes.len() - 1].1
    }

    /// The count as a reader sees it who is `lag` behind.
    pub fn ago(&self, lag: Duration) -> usize {
        let Some(then) = self.start.elapsed().checked_sub(lag) else { return 0 };
        self.changes[self.changes.partition_point(|&(at, _)| at <= then) - 1].1
    }

    pub fn peak(&self) -> usize {
        self.changes.iter().map(|&(_, count)| count).max().unwrap_or(0)
    }

    /// When the count first reached `level`.
    pub fn reached(&self, level: usize) -> Option<Duration> {
        self.changes.iter().find(|&&(_, count)| count >= level).map(|&(at, _)| at)
    }

    pub fn last_change(&self) -> Duration {
        self.changes[self.changes.len() - 1].0
    }

    /// The corners of the trace as a staircase, with time in multiples of `unit`.
    pub fn staircase(&self, unit: Duration) -> Vec<(f64, f64)> {
        let corners = self.changes.windows(2).flat_map(|pair| [(pair[1].0, pair[0].1), pair[1]]);
        let points = [self.changes[0]].into_iter().chain(corners);
        points.map(|(at, count)| (at.div_duration_f64(unit), count as f64)).collect()
    }
}

#[cfg(test)]
#[track_caller]
pub fn assert_within(percent: f64, actual: Duration, expected_secs: f64) {
    let off = (actual.as_secs_f64() / expected_secs - 1.0) * 100.0;
    assert!(off.abs() <= percent, "{actual:?} is {off:+.1}% from {expected_secs} s");
}
