//! What the queue's tests have in common.

use std::collections::HashMap;
use std::fmt::Debug;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use keylane::{Action, Backoff, IntoAction, Item, Jitter, WorkQueue, WorkQueueBuilder};
use tokio::time::Instant;

pub use crate::support::{millis, secs};

pub trait Key: Hash + Eq + Clone + Debug + Send + Sync + 'static {}
impl<K: Hash + Eq + Clone + Debug + Send + Sync + 'static> Key for K {}

/// Concurrency 1, no jitter, and a backoff from 1 s to 60 s.
pub fn builder<K>() -> WorkQueueBuilder<K> {
    let backoff = Backoff::exponential(secs(1), secs(60));
    WorkQueue::builder().concurrency(1).jitter(Jitter::none()).backoff(backoff)
}

pub fn queue<K>() -> WorkQueue<K> {
    builder().build().unwrap()
}

/// Takes the next item, which must be for `key`.
#[track_caller]
pub fn take<K: Key>(queue: &WorkQueue<K>, key: K) -> Item<K> {
    queue.check_invariants();
    let item = queue.try_get().unwrap_or_else(|| panic!("nothing to take, expected {key:?}"));
    assert_eq!(*item.key(), key);
    item
}

/// Finishes every key that can run now, and lists them in order.
pub fn finish_all<K: Key>(queue: &WorkQueue<K>) -> Vec<K> {
    let items = std::iter::from_fn(|| queue.try_get());
    let finish = |item: Item<K>| {
        let key = item.key().clone();
        item.finish(Action::done());
        key
    };
    items.map(finish).collect()
}

#[track_caller]
pub fn due_in<K: Key>(queue: &WorkQueue<K>, key: K) -> Duration {
    queue.status(&key).expect("an unknown key").due_in.expect("a key with no time")
}

pub fn sorted<K: Ord>(mut keys: Vec<K>) -> Vec<K> {
    keys.sort();
    keys
}

/// When each run began, counted from the call of [`serve`].
pub struct Runs<K>(Arc<Mutex<Vec<(K, Duration)>>>);

impl<K: Key> Runs<K> {
    pub fn all(&self) -> Vec<(K, Duration)> {
        self.0.lock().unwrap().clone()
    }

    pub fn of(&self, key: K) -> Vec<Duration> {
        self.all().into_iter().filter(|run| run.0 == key).map(|run| run.1).collect()
    }
}

/// Runs the queue in the background. The handler is also told how often its key has run before.
pub fn serve<K: Key, Fut>(
    queue: &WorkQueue<K>,
    handler: impl FnMut(K, usize) -> Fut + Send + 'static,
) -> Runs<K>
where
    Fut: Future<Output: IntoAction> + Send + 'static,
{
    let (queue, (runs, handler)) = (queue.clone(), logged(handler));
    tokio::spawn(async move { queue.run(handler).await });
    runs
}

/// As [`serve`], through `run_owned`.
pub fn serve_owned<K: Key, Fut>(
    queue: &WorkQueue<K>,
    handler: impl FnMut(K, usize) -> Fut + Send + 'static,
) -> Runs<K>
where
    Fut: Future<Output: IntoAction> + Send + 'static,
{
    let (runs, handler) = logged(handler);
    let handler = Mutex::new(handler);
    tokio::spawn(
        queue.run_owned(move |key| handler.lock().unwrap_or_else(PoisonError::into_inner)(key)),
    );
    runs
}

fn logged<K: Key, Fut>(
    mut handler: impl FnMut(K, usize) -> Fut,
) -> (Runs<K>, impl FnMut(K) -> Fut) {
    let runs = Runs(Arc::default());
    let (log, start, mut counts) = (runs.0.clone(), Instant::now(), HashMap::new());
    let logged = move |key: K| {
        log.lock().unwrap().push((key.clone(), start.elapsed()));
        let count = counts.entry(key.clone()).or_insert(0);
        *count += 1;
        handler(key, *count - 1)
    };
    (runs, logged)
}

/// A handler's work: takes `time`, then yields `action`.
pub async fn work(time: Duration, action: Action) -> Action {
    tokio::time::sleep(time).await;
    action
}
