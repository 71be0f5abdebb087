//! An adaptive concurrency under handlers that do more than make one call.

mod cures;
mod faults;

use std::collections::HashSet;
use std::future::pending;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use keylane::{Action, Adaptive, AdaptiveLimit, AdaptivePermit, Batcher, Rate, Throttle};
use keylane::{WorkQueue, WorkQueueBuilder, step_aside};
use tokio::time::{Instant, sleep, timeout};

use crate::support::{millis, secs};

const BOUNDS: Adaptive = Adaptive::between(1, 512);
const REFUSAL: Duration = Duration::from_millis(10);
/// What a capacity of 64 serves in a second.
const FULL_RATE: usize = 320;

/// Serves its capacity of calls, of 100 to 300 ms each, and refuses the rest.
struct Backend {
    capacity: AtomicUsize,
    inside: AtomicUsize,
    served: AtomicUsize,
    refused: AtomicUsize,
    rng: Mutex<Rng>,
    /// For the handlers that want one in front of it.
    limit: AdaptiveLimit<()>,
}

impl Backend {
    fn new(capacity: usize) -> Arc<Self> {
        let (inside, served, refused) = Default::default();
        let (rng, limit) = (Rng::with_seed(1).into(), AdaptiveLimit::new(BOUNDS).unwrap());
        Arc::new(Self { capacity: capacity.into(), inside, served, refused, rng, limit })
    }

    fn draw(&self, below: u64) -> u64 {
        self.rng.lock().unwrap().u64(..below)
    }

    async fn call(&self) -> bool {
        if self.inside.load(Relaxed) >= self.capacity.load(Relaxed) {
            self.refused.fetch_add(1, Relaxed);
            sleep(REFUSAL).await;
            return false;
        }
        self.inside.fetch_add(1, Relaxed);
        sleep(millis(100 + self.draw(200))).await;
        self.inside.fetch_sub(1, Relaxed);
        self.served.fetch_add(1, Relaxed);
        true
    }

    async fn call_then(&self, action: Action) -> Action {
        if self.call().await { action } else { Action::overloaded() }
    }

    async fn call_within_limit(&self, is_broken: bool) -> bool {
        let permit = step_aside(self.limit.acquire(())).await;
        if is_broken {
            sleep(REFUSAL).await;
        } else if self.call().await {
            permit.succeeded();
            return true;
        }
        permit.overloaded();
        false
    }

    /// The calls that it serves and refuses, at this capacity, in the next so many seconds.
    async fn play(&self, capacity: usize, seconds: u64) -> (usize, usize) {
        self.capacity.store(capacity, Relaxed);
        let before = (self.served.load(Relaxed), self.refused.load(Relaxed));
        sleep(secs(seconds)).await;
        (self.served.load(Relaxed) - before.0, self.refused.load(Relaxed) - before.1)
    }

    /// Runs the queue in the background, with these keys.
    fn serve<Fut: Future<Output = Action> + Send + 'static>(
        self: &Arc<Self>,
        queue: WorkQueueBuilder<u32>,
        keys: u32,
        mut handler: impl FnMut(Arc<Self>, u32) -> Fut + Send + 'static,
    ) -> WorkQueue<u32> {
        let (mut queue, backend) = (queue.seed(1).build().unwrap(), self.clone());
        queue.extend(0..keys);
        let running = queue.clone();
        tokio::spawn(async move { running.run(|key| handler(backend.clone(), key)).await });
        queue
    }

    /// Ten minutes of it get at most `most` calls, and 85% of `rate` is back within 20 s.
    async fn assert_outage_is_probed(&self, most: usize, rate: usize, case: &str) {
        self.play(64, 10).await;
        let (_, calls) = self.play(0, 600).await;
        self.play(64, 15).await;
        let (served, refused) = self.play(64, 5).await;
        assert!(refused <= served / 12, "{case}: {refused} refused");
        assert!(calls <= most && served >= rate * 5 * 85 / 100, "{case}: {calls}, then {served}");
    }
}

fn adaptive() -> WorkQueueBuilder<u32> {
    WorkQueue::builder().adaptive(BOUNDS)
}

async fn refuse() -> Action {
    sleep(REFUSAL).await;
    Action::overloaded()
}
