//! The patterns of use that are timed.

use std::hint::black_box;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};
use tokio::task::{JoinSet, yield_now};

use crate::contenders::{Key, Lock, Request};
use crate::support::{time_on_threads, zipf};

pub const THREADS: usize = 2;

/// It has no timer, whose upkeep would add the same to every lock's time.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(THREADS).build().expect("a runtime")
});

/// Who locks what. Each script is a list of requests, which one thread or task goes round.
pub struct Work<K> {
    scripts: Vec<Arc<[Request<K>]>>,
    keys: usize,
    runner: Runner,
}

#[derive(Clone, Copy)]
enum Runner {
    /// A thread with a runtime of its own, which unlocks at once.
    Thread,
    /// A task on the shared runtime, which unlocks at once.
    Task,
    /// A task on the shared runtime, which holds each key across a `yield_now`.
    YieldingTask,
}

impl<K: Key> Work<K> {
    /// Each thread goes round `keys_each` keys of its own.
    pub fn threads(threads: usize, keys_each: usize, key: fn(usize) -> K) -> Self {
        Self::new(Runner::Thread, threads, keys_each, key, |thread, step| thread * keys_each + step)
    }

    pub fn tasks_on_one_key(tasks: usize, key: fn(usize) -> K) -> Self {
        Self::new(Runner::Task, tasks, 10, key, |_, _| 0)
    }

    /// Makes tasks hold each key across an await.
    pub fn held(self) -> Self {
        Self { runner: Runner::YieldingTask, ..self }
    }

    pub fn is_held(&self) -> bool {
        matches!(self.runner, Runner::YieldingTask)
    }

    pub fn tasks_on_own_keys(tasks: usize, key: fn(usize) -> K) -> Self {
        Self::new(Runner::Task, tasks, 1, key, |task, _| task)
    }

    pub fn tasks_on_zipf_keys(tasks: usize, keys: usize, key: fn(usize) -> K) -> Self {
        let mut draw = zipf(keys);
        Self::new(Runner::Task, tasks, 64, key, |_, _| draw())
    }

    /// One request in ten is a write.
    fn new(
        runner: Runner,
        scripts: usize,
        steps: usize,
        key: fn(usize) -> K,
        mut index_at: impl FnMut(usize, usize) -> usize,
    ) -> Self {
        let mut keys = 0;
        let mut request = |script, step| {
            let index = index_at(script, step);
            keys = keys.max(index + 1);
            Request { key: key(index), index, writes: (script + step) % 10 == 0 }
        };
        let scripts = (0..scripts)
            .map(|script| (0..steps).map(|step| request(script, step)).collect())
            .collect();
        Self { scripts, keys, runner }
    }

    /// How many locks and unlocks make up a round, in which each script takes one step.
    pub fn locks_per_round(&self) -> u64 {
        self.scripts.len() as u64
    }

    pub fn time<L: Lock<K>>(&self, rounds: u64) -> Duration {
        let lock = Arc::new(L::for_keys(self.keys));
        let rounds = usize::try_from(rounds).expect("a number of rounds that fits");
        match self.runner {
            Runner::Thread => self.time_threads(&*lock, rounds),
            Runner::Task | Runner::YieldingTask => RUNTIME.block_on(self.time_tasks(lock, rounds)),
        }
    }

    fn time_threads(&self, lock: &impl Lock<K>, rounds: usize) -> Duration {
        time_on_threads(&self.scripts, |script| {
            Builder::new_current_thread().build().expect("a runtime").block_on(async {
                for request in script.iter().cycle().take(rounds) {
                    let guard = lock.lock(request).await;
                    black_box(&guard);
                }
            });
        })
    }

    async fn time_tasks(&self, lock: Arc<impl Lock<K>>, rounds: usize) -> Duration {
        let yields = self.is_held();
        let start = Instant::now();
        let tasks = JoinSet::from_iter(self.scripts.iter().map(|script| {
            let (lock, script) = (Arc::clone(&lock), Arc::clone(script));
            async move {
                for request in script.iter().cycle().take(rounds) {
                    let _guard = lock.lock(request).await;
                    if yields {
                        yield_now().await;
                    }
                }
            }
        }));
        tasks.join_all().await;
        start.elapsed()
    }
}
