//! One form of one algorithm, on every backend and in the outage.

use std::time::Duration;

use keylane::{Adaptive, WorkQueue, WorkQueueBuilder};
use tokio::runtime::Builder;

use crate::backend::Backend;
use crate::load::{Gate, Keys, Log, Recovery, SECOND, Score, best_fixed, run};

pub const START: usize = 8;
pub const MOST: usize = 512;
/// A run ends after this many refusals. Some forms would go on to 46 million.
pub const FLOOD: u64 = 100_000;
const SEED: u64 = 1;
const SECONDS: u64 = 900;

/// `None` stands for a run that flooded its backend.
pub struct Trial {
    pub form: String,
    pub scores: Vec<Option<Score>>,
    pub outage: Option<Recovery>,
}

/// For each backend, the calls that the best fixed concurrency gets served.
pub fn best_served() -> Vec<f64> {
    Backend::all().iter().map(|it| simulate(best_fixed(it, MOST, (SECONDS, SEED)))).collect()
}

impl Trial {
    pub fn of_keylane(best: &[f64]) -> Self {
        let queue = || WorkQueue::builder().concurrency(START).adaptive(Adaptive::between(1, MOST));
        Self::play(format!("1 to {MOST}"), best, queue, || ())
    }

    /// A peer limits a queue of unbounded concurrency, so all have the same keys and backoff.
    pub fn of_peer<G: Gate>(form: String, best: &[f64], gate: impl Fn() -> G) -> Self {
        Self::play(form, best, || WorkQueue::builder().concurrency(usize::MAX), gate)
    }

    fn play<G: Gate>(
        form: String,
        best: &[f64],
        queue: fn() -> WorkQueueBuilder<u64>,
        gate: impl Fn() -> G,
    ) -> Self {
        let log = |backend: &Backend, keys, seconds| -> Option<Log> {
            let log = simulate(async {
                let fuse = Fuse { gate: gate(), refusals: 0 };
                run(backend, queue(), fuse, keys, (seconds, SEED)).await
            });
            (log.sum(|second| second.refused) < FLOOD as f64).then_some(log)
        };
        let score = |(backend, &best)| Some(log(&backend, Keys::Endless, SECONDS)?.score(best));
        let scores = Backend::all().into_iter().zip(best).map(score).collect();
        let outage = Backend::with_outage(64, 200, 300 * SECOND, 900 * SECOND);
        let outage = log(&outage, Keys::Active(2000), 1500).map(|log| log.recovery(300, 900));
        Self { form, scores, outage }
    }

    pub fn backends_suited(&self) -> usize {
        let scores = self.scores.iter().zip(Backend::all());
        scores.filter(|(score, backend)| score.is_some_and(|it| it.suits(backend))).count()
    }

    /// The backends that it suits, and then its throughput over all.
    pub fn merit(&self) -> (usize, u64) {
        let throughput = self.scores.iter().flatten().map(|it| (it.throughput * 1000.0) as u64);
        (self.backends_suited(), throughput.sum())
    }
}

/// Lets nothing more in after a flood of refusals.
struct Fuse<G> {
    gate: G,
    refusals: u64,
}

impl<G: Gate> Gate for Fuse<G> {
    type Permit = G::Permit;

    async fn try_enter(&mut self) -> Option<G::Permit> {
        if self.refusals < FLOOD { self.gate.try_enter().await } else { None }
    }

    async fn leave(&mut self, permit: G::Permit, latency: Duration, was_refused: bool) {
        self.refusals += u64::from(was_refused);
        self.gate.leave(permit, latency, was_refused).await;
    }
}

fn simulate<T>(work: impl Future<Output = T>) -> T {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime").block_on(work)
}
