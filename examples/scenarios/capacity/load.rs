//! Works a real queue against a simulated backend, and counts what happens in each second.
//!
//! It takes items by hand and moves the paused clock itself, which spares a task for each call. The
//! benchmark `adaptive` includes this file and `backend.rs`, so they use nothing else of the example.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

use keylane::{Action, Item, WorkQueue, WorkQueueBuilder};

use super::backend::{Backend, End, Server};

pub const SECOND: u64 = 1000;
/// How often the queue is asked for work when no call ends, so that its timers are seen.
pub const TICK: u64 = 10;

/// A limit from another crate, in front of the queue. `()` is none.
pub trait Gate {
    type Permit;

    async fn try_enter(&mut self) -> Option<Self::Permit>;
    async fn leave(&mut self, permit: Self::Permit, latency: Duration, was_refused: bool);
}

impl Gate for () {
    type Permit = ();

    async fn try_enter(&mut self) -> Option<()> {
        Some(())
    }

    async fn leave(&mut self, (): (), _: Duration, _: bool) {}
}

#[derive(Clone, Copy)]
pub enum Keys {
    /// A new key follows each new one that starts, so there is always work.
    Endless,
    /// Each of these runs again as soon as it has been served.
    Active(u64),
}

#[derive(Clone, Copy, Default)]
pub struct Second {
    pub started: u64,
    pub served: u64,
    pub refused: u64,
    /// Summed over its milliseconds.
    inside: u64,
    capacity: u64,
    pub concurrency: usize,
    /// When its first call that began in the present phase was served.
    first_served: Option<u64>,
}

pub struct Log(pub Vec<Second>);

pub async fn run(
    backend: &Backend,
    queue: WorkQueueBuilder<u64>,
    mut gate: impl Gate,
    keys: Keys,
    (seconds, seed): (u64, u64),
) -> Log {
    let queue: WorkQueue<u64> = queue.seed(seed).build().expect("the settings are valid");
    let mut next_key = if let Keys::Active(keys) = keys { keys } else { 1 };
    (0..next_key).for_each(|key| queue.add(key));
    let mut server = Server::new(backend, seed);
    let (mut log, mut now) = (Vec::new(), 0);
    while now < seconds * SECOND {
        if now % SECOND == 0 {
            log.push(Second { concurrency: queue.stats().concurrency, ..Second::default() });
        }
        let second = log.last_mut().expect("it was just pushed");
        while let Some(((item, permit, began), end)) = server.take_ended(now) {
            gate.leave(permit, Duration::from_millis(now - began), end == End::Refused).await;
            second.refused += u64::from(end == End::Refused);
            second.served += u64::from(end == End::Served);
            if end == End::Served && began >= backend.at(now).from {
                second.first_served.get_or_insert(now);
            }
            let action = match (end, keys) {
                (End::Refused, _) => Action::overloaded(),
                (_, Keys::Endless) => Action::done(),
                (_, Keys::Active(_)) => Action::requeue(),
            };
            Item::finish(item, action);
        }
        while let Some(permit) = gate.try_enter().await {
            let Some(item) = queue.try_get() else { break };
            if matches!(keys, Keys::Endless) && *item.key() == next_key - 1 {
                queue.add(next_key);
                next_key += 1;
            }
            second.started += 1;
            server.call((item, permit, now), now);
        }
        let next = server.next_end().unwrap_or(u64::MAX).min((now / TICK + 1) * TICK);
        second.inside += server.inside() as u64 * (next - now);
        second.capacity += backend.at(now).capacity as u64 * (next - now);
        advance(next - now);
        now = next;
    }
    Log(log)
}

/// Moves the paused clock by so many milliseconds.
pub fn advance(time: u64) {
    // The first poll moves the clock. The rest would only yield to tasks.
    let advance = pin!(tokio::time::advance(Duration::from_millis(time)));
    let _ = advance.poll(&mut Context::from_waker(Waker::noop()));
}

/// How a run did, as shares and ratios.
#[derive(Clone, Copy, Debug)]
pub struct Score {
    /// Against the best fixed concurrency.
    pub throughput: f64,
    pub refused: f64,
    /// The calls inside the backend, against the least that gives full throughput.
    pub inside: f64,
}

impl Score {
    /// Whether it is within the bounds that `docs/scenarios.md` states.
    #[allow(dead_code, reason = "the tests and the benchmark use it")]
    pub fn suits(&self, backend: &Backend) -> bool {
        let least = if backend.no_ops > 0.0 { 0.8 } else { 0.85 };
        self.throughput >= least && self.refused <= 0.05 && self.inside <= 2.0
    }
}

/// The calls made during an outage, and the seconds from its end to a served call and to 85% of the
/// earlier throughput.
#[derive(Clone, Copy)]
pub struct Recovery {
    pub calls: u64,
    pub first_success: f64,
    pub back_to_speed: f64,
}

impl Log {
    pub fn sum(&self, of: impl Fn(&Second) -> u64) -> f64 {
        self.0.iter().map(of).sum::<u64>() as f64
    }

    pub fn score(&self, best_served: f64) -> Score {
        let (served, refused) = (self.sum(|it| it.served), self.sum(|it| it.refused));
        Score {
            throughput: served / best_served.max(1.0),
            refused: refused / (served + refused).max(1.0),
            inside: self.sum(|it| it.inside) / self.sum(|it| it.capacity),
        }
    }

    /// For an outage between these seconds. What never happens takes an infinite time.
    pub fn recovery(&self, from: usize, until: usize) -> Recovery {
        const SPAN: usize = 5;
        let rate = |span: &[Second]| {
            span.iter().map(|it| it.served).sum::<u64>() as f64 / span.len() as f64
        };
        let (earlier, after) = (rate(&self.0[from / 2..from]), &self.0[until..]);
        let first = after.iter().find_map(|second| second.first_served);
        let back = after.windows(SPAN).position(|span| rate(span) >= 0.85 * earlier);
        Recovery {
            calls: self.0[from..until].iter().map(|it| it.started).sum(),
            first_success: first
                .map_or(f64::INFINITY, |at| at as f64 / SECOND as f64 - until as f64),
            back_to_speed: back.map_or(f64::INFINITY, |start| (start + SPAN) as f64),
        }
    }
}

/// The most calls that a fixed concurrency gets served. Somewhat over the capacity keeps a backend
/// busy between calls, so that is tried too.
pub async fn best_fixed(backend: &Backend, most: usize, (seconds, seed): (u64, u64)) -> f64 {
    let (capacity, mut best) = (backend.at(0).capacity, 0.0);
    for concurrency in [capacity, capacity + capacity.div_ceil(4)].map(|it| it.min(most)) {
        let (queue, keys) = (WorkQueue::builder().concurrency(concurrency), Keys::Endless);
        best = run(backend, queue, (), keys, (seconds, seed)).await.sum(|it| it.served).max(best);
    }
    best
}
