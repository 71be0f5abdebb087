//! A queue's order, pauses and workers, at a throttle and at an adaptive limit.

mod any_load;
mod inheritance;
mod lenders;
mod order;
mod outages;
mod several_keys;
mod stalls;
mod time_shares;
mod weights;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use keylane::{Action, Adaptive, AdaptiveLimit, AddOptions, Priority, Rate, Throttle};
use keylane::{WorkQueue, WorkQueueBuilder, step_aside};
use tokio::time::{Instant, sleep, timeout};

use crate::support::{millis, secs};

/// The time between two calls that a [`Budget`] allows.
const TURN: Duration = millis(100);
const TEN_A_SECOND: Rate = Rate::bucket(10, secs(1), 1);

/// A tenant and a number.
type Key = (char, u32);

/// Who made each call, and when.
#[derive(Clone)]
struct Calls(Instant, Arc<Mutex<Vec<(Key, Duration)>>>);

impl Calls {
    fn new() -> Self {
        Self(Instant::now(), Arc::default())
    }

    fn note(&self, key: Key) {
        self.1.lock().unwrap().push((key, self.0.elapsed()));
    }

    fn all(&self) -> Vec<(Key, Duration)> {
        self.1.lock().unwrap().clone()
    }

    fn len(&self) -> usize {
        self.1.lock().unwrap().len()
    }

    /// The tenant of each call.
    fn tenants(&self) -> String {
        self.all().iter().map(|(key, _)| key.0).collect()
    }

    fn of(&self, tenant: char) -> usize {
        self.tenants().matches(tenant).count()
    }
}

#[derive(Clone, Debug)]
enum Budget {
    Throttle(Throttle<()>),
    Limit(AdaptiveLimit<()>),
}

impl Budget {
    fn both() -> [Self; 2] {
        let limit = AdaptiveLimit::new(Adaptive::between(1, 1)).unwrap();
        [Self::Throttle(Throttle::new(TEN_A_SECOND).unwrap()), Self::Limit(limit)]
    }

    /// Waits for a turn. The limit's permit ends by itself, so that both leave the run free at once.
    async fn turn(&self) {
        match self {
            Self::Throttle(throttle) => throttle.acquire(()).await,
            Self::Limit(limit) => {
                let permit = limit.acquire(()).await;
                tokio::spawn(async move {
                    sleep(TURN).await;
                    permit.succeeded();
                });
            }
        }
    }

    fn try_turn(&self) -> bool {
        match self {
            Self::Throttle(throttle) => throttle.try_acquire(()).is_ok(),
            Self::Limit(limit) => limit.try_acquire(()).is_some(),
        }
    }

    fn waiting(&self) -> usize {
        match self {
            Self::Throttle(throttle) => throttle.explain(&()).waiting,
            Self::Limit(limit) => limit.explain(&()).waiting,
        }
    }

    /// Runs a queue whose handlers step aside for a turn. Those of the tenant `w` only work, for as many
    /// milliseconds as their number says.
    fn serve(&self, queue: WorkQueueBuilder<Key>, calls: &Calls) -> WorkQueue<Key> {
        let (budget, calls) = (self.clone(), calls.clone());
        serve(queue, move |key| {
            let (budget, calls) = (budget.clone(), calls.clone());
            async move {
                if key.0 == 'w' {
                    sleep(millis(key.1.into())).await;
                } else {
                    step_aside(budget.turn()).await;
                    calls.note(key);
                }
                Action::done()
            }
        })
    }
}

fn serve<Fut: Future<Output = Action> + Send + 'static>(
    queue: WorkQueueBuilder<Key>,
    handler: impl FnMut(Key) -> Fut + Send + 'static,
) -> WorkQueue<Key> {
    let queue = queue.seed(1).build().unwrap();
    let running = queue.clone();
    tokio::spawn(async move { running.run(handler).await });
    queue
}

fn fair() -> WorkQueueBuilder<Key> {
    WorkQueue::builder().fair_by(|key: &Key| key.0)
}

fn workers(count: usize) -> WorkQueueBuilder<Key> {
    WorkQueue::builder().concurrency(count)
}

fn add(queue: &WorkQueue<Key>, tenant: char, keys: u32, priority: Priority) {
    (0..keys).for_each(|n| queue.add_with((tenant, n), AddOptions::new().priority(priority)));
}

/// Lets so many turns pass, from half-way between two.
async fn turns(count: u32) {
    sleep(TURN * count).await;
}

/// Lets the keys that are due join the line, and the first of them pass.
async fn line_up() {
    sleep(TURN / 2).await;
}
