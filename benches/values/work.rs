//! The patterns of use that are timed.

use std::cell::Cell;
use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use tokio::runtime::Builder;
use tokio::task::{JoinSet, yield_now};

use crate::flights::Flight;
use crate::maps::{AsyncMap, Key, Map};
use crate::support::{Timer, time_on_threads};

/// In a round, each caller uses one key.
pub struct Work<K> {
    callers: usize,
    threads: usize,
    /// Each caller goes round these, from a place of its own.
    keys: Arc<[K]>,
}

impl<K: Key> Work<K> {
    pub fn new(callers: usize, threads: usize, keys: &Arc<[K]>) -> Self {
        Self { callers, threads, keys: keys.clone() }
    }

    pub fn callers(&self) -> usize {
        self.callers
    }

    /// Gives each caller's first position for some rounds. A sample goes on where the last one
    /// stopped, so that it does not find its few keys in the processor's cache.
    fn starts(&self) -> impl Fn(u64) -> Vec<usize> {
        let done = Cell::new(0);
        move |rounds| {
            let (done, keys) = (done.replace(done.get() + rounds as usize), self.keys.len());
            (0..self.callers).map(|caller| (caller * keys / self.callers + done) % keys).collect()
        }
    }

    pub fn on_threads(&self, map: &Arc<impl Map<K>>) -> Box<Timer<'_>> {
        let (map, starts) = (map.clone(), self.starts());
        Box::new(move |rounds| {
            let keys = &self.keys;
            time_on_threads(&starts(rounds), |&start| {
                going_round(keys, start, rounds).for_each(|key| map.blocking_add_one(key));
            })
        })
    }

    pub fn in_tasks(&self, map: &Arc<impl AsyncMap<K>>) -> Box<Timer<'_>> {
        self.spawning(map.clone(), |map, keys, start, rounds| async move {
            for key in going_round(&keys, start, rounds) {
                map.add_one(key).await;
            }
        })
    }

    /// With more than one caller, a call yields once, so that others can join it.
    pub fn sharing(&self, flight: impl Flight<K>) -> Box<Timer<'_>> {
        let yields = self.callers > 1;
        self.spawning(Arc::new(flight), move |flight, keys, start, rounds| async move {
            for key in going_round(&keys, start, rounds) {
                let call = async move {
                    if yields {
                        yield_now().await;
                    }
                    1
                };
                black_box(flight.share(key, call).await);
            }
        })
    }

    fn spawning<T: 'static, F: Future<Output = ()> + Send + 'static>(
        &self,
        contender: Arc<T>,
        task: impl Fn(Arc<T>, Arc<[K]>, usize, u64) -> F + 'static,
    ) -> Box<Timer<'_>> {
        let runtime = match self.threads {
            1 => Builder::new_current_thread().build(),
            threads => Builder::new_multi_thread().worker_threads(threads).build(),
        };
        let (runtime, starts) = (runtime.expect("a runtime"), self.starts());
        Box::new(move |rounds| {
            let task = |start| task(contender.clone(), self.keys.clone(), start, rounds);
            let (tasks, began) = (starts(rounds).into_iter().map(task), Instant::now());
            runtime.block_on(async { JoinSet::from_iter(tasks).join_all().await });
            began.elapsed()
        })
    }
}

fn going_round<K>(keys: &[K], start: usize, rounds: u64) -> impl Iterator<Item = &K> {
    keys[start..].iter().chain(keys.iter().cycle()).take(rounds as usize)
}
