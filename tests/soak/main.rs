//! Every primitive on real threads, with aborts, panics, timeouts and live changes.
//!
//! ```text
//! cargo test --release --test soak -- --seconds 600
//! ```
//!
//! The primitives live through the whole soak. After each round of a second their clients stop,
//! and nothing may be left: no key, no slot, and no more heap than after the first rounds.

mod controllers;
mod limits;
mod locks;
mod queue;
mod shapes;
mod watch;

use std::alloc::System;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use clap::Parser;
use futures::FutureExt;
use futures::future::BoxFuture;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};

use crate::watch::ensure;

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const ROUND: Duration = Duration::from_secs(1);
const CLIENTS_PER_KIND: usize = 8;
/// The small tables that the primitives keep when empty fill up during these.
const WARM_UP_ROUNDS: u64 = 3;
const HEAP_TOLERANCE: usize = 128 * 1024;
/// Whatever has not settled after this long is stuck.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Parser)]
struct Flags {
    /// How many rounds of a second to run
    #[arg(long, default_value_t = 600)]
    seconds: u64,
}

#[derive(Default)]
struct World {
    locks: locks::Locks,
    queue: queue::Queue,
    limits: limits::Limits,
    controllers: Arc<controllers::Shared>,
    operations: AtomicU64,
}

type Client = fn(&World) -> BoxFuture<'_, ()>;

const CLIENTS: [Client; 10] = [
    |world| world.locks.use_mutex().boxed(),
    |world| world.locks.use_rwlock().boxed(),
    |world| world.locks.use_semaphore().boxed(),
    |world| world.locks.use_map().boxed(),
    |world| world.locks.use_single_flight().boxed(),
    |world| world.locks.use_batcher().boxed(),
    |world| world.queue.produce().boxed(),
    |world| world.limits.use_pool().boxed(),
    |world| world.limits.use_throttle().boxed(),
    |world| world.limits.use_scopes().boxed(),
];

#[tokio::main(worker_threads = 4)]
async fn main() {
    let (rounds, world) = (Flags::parse().seconds, Arc::new(World::default()));
    let (start, mut warm_heap, mut largest_heap) = (Instant::now(), 0, 0);
    for round in 1..=rounds {
        play_round(&world).await;
        let stats = HEAP.stats();
        let heap = stats.bytes_allocated - stats.bytes_deallocated;
        if round <= WARM_UP_ROUNDS {
            warm_heap = heap.max(warm_heap);
        }
        largest_heap = heap.max(largest_heap);
        ensure(heap <= warm_heap + HEAP_TOLERANCE, "the heap stays flat");
        if round % 60 == 0 || round == rounds {
            println!(
                "{:4.0?}: {} operations, {} queue runs; heap {heap} B, at most {largest_heap} B, \
                 {warm_heap} B once warm",
                start.elapsed(),
                world.operations.load(Ordering::Relaxed),
                world.queue.runs() + world.controllers.runs(),
            );
        }
    }
}

/// Starts the task for a position: the queue's `run` first, and then the kinds of client in turn.
fn start(world: &Arc<World>, position: usize) -> JoinHandle<()> {
    let world = world.clone();
    tokio::spawn(async move {
        if position == 0 {
            return world.queue.run().await;
        }
        loop {
            let operation = CLIENTS[position % CLIENTS.len()](&world);
            match fastrand::u8(..16) {
                // Gives up at the first wait, or in the middle of a later one.
                0 => _ = operation.now_or_never(),
                1 => _ = timeout(Duration::from_millis(1), operation).await,
                _ => operation.await,
            }
            world.operations.fetch_add(1, Ordering::Relaxed);
            tokio::task::consume_budget().await;
        }
    })
}

async fn stop(task: JoinHandle<()>) {
    task.abort();
    if let Err(error) = task.await {
        ensure(error.try_into_panic().map_or(true, watch::is_planned), "nothing else panics");
    }
}

async fn play_round(world: &Arc<World>) {
    let positions = 0..=CLIENTS.len() * CLIENTS_PER_KIND;
    let mut tasks = Vec::from_iter(positions.clone().map(|position| start(world, position)));
    let end = Instant::now() + ROUND;
    let plain_thread = tokio::task::spawn_blocking({
        let world = world.clone();
        move || {
            while Instant::now() < end {
                world.locks.use_mutex_blocking();
                world.operations.fetch_add(1, Ordering::Relaxed);
            }
        }
    });
    let controllers = JoinSet::from_iter((0..controllers::CONTROLLERS).map(|index| {
        let shared = world.controllers.clone();
        async move {
            while Instant::now() < end {
                controllers::play(&shared, index).await;
            }
        }
    }));

    while Instant::now() < end {
        let victim = fastrand::usize(positions.clone());
        for position in positions.clone() {
            if position == victim || tasks[position].is_finished() {
                stop(std::mem::replace(&mut tasks[position], start(world, position))).await;
            }
        }
        world.queue.change_live();
        world.limits.change_live();
        world.controllers.sync();
        sleep(Duration::from_millis(1)).await;
    }

    let settled = async {
        // The clients are still at work, and no abort comes to mend a lost wake-up.
        ensure(plain_thread.await.is_ok(), "the plain thread does not panic");
        world.locks.take_every_key().await;
        for task in tasks.drain(1..) {
            stop(task).await;
        }
        controllers.join_all().await;
        world.controllers.settle().await;
        world.queue.settle().await;
        stop(tasks.remove(0)).await;
        world.locks.settle().await;
        world.limits.settle();
    };
    ensure(timeout(PATIENCE, settled).await.is_ok(), "everything settles");
}
