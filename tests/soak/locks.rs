//! Clients of the keyed locks and the batcher.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use keylane::{
    BatchError, Batcher, KeyedGuard, KeyedMap, KeyedMutex, KeyedRwLock, KeyedSemaphore,
    SingleFlight,
};

use crate::watch::{Room, ensure, work};

const KEYS: usize = 8;
const PERMITS: usize = 3;
/// A writer fills a room that this many readers could share.
const READERS: usize = 1000;

type Rooms = [Room; KEYS];

pub struct Locks {
    mutex: (KeyedMutex<usize>, Rooms),
    rwlock: (KeyedRwLock<usize>, Rooms),
    semaphore: (KeyedSemaphore<usize>, Rooms),
    /// With a copy of every key's value, in which 0 stands for none.
    map: (KeyedMap<usize, u64>, [AtomicU64; KEYS]),
    /// A call returns its key, and how many calls that key has had.
    flights: (SingleFlight<usize, (usize, u64)>, Rooms, [AtomicU64; KEYS]),
    batcher: Batcher<usize, u32, u32>,
}

fn key() -> usize {
    fastrand::usize(..KEYS)
}

impl Default for Locks {
    fn default() -> Self {
        let calls = Arc::new(Rooms::default());
        let negate = move |key: usize, items: Vec<u32>| {
            let calls = calls.clone();
            async move {
                let _call = calls[key].enter(1, 1, "a key has one batch at a time");
                work().await;
                items.into_iter().map(|item| !item).collect()
            }
        };
        Self {
            mutex: Default::default(),
            rwlock: Default::default(),
            semaphore: (KeyedSemaphore::new(PERMITS), Rooms::default()),
            map: Default::default(),
            flights: Default::default(),
            batcher: Batcher::new(4, negate).unwrap(),
        }
    }
}

impl Locks {
    pub async fn use_mutex(&self) {
        let ((mutex, rooms), [a, b]) = (&self.mutex, [key(), key()]);
        let (_one, _both);
        match fastrand::u8(..4) {
            0 => _both = mutex.lock_all([b, a]).await,
            1 => match mutex.try_lock(a) {
                Some(guard) => _one = guard,
                None => return,
            },
            _ => _one = mutex.lock(a).await,
        }
        let _inside = rooms[a].enter(1, 1, "a key has one holder");
        work().await;
    }

    pub fn use_mutex_blocking(&self) {
        let ((mutex, rooms), key) = (&self.mutex, key());
        let _guard = mutex.blocking_lock(key);
        drop(rooms[key].enter(1, 1, "a key has one holder"));
    }

    pub async fn use_rwlock(&self) {
        let ((lock, rooms), key) = (&self.rwlock, key());
        let _reader = if fastrand::bool() {
            lock.read(key).await
        } else {
            let writer = lock.write(key).await;
            let inside = rooms[key].enter(READERS, READERS, "a writer is alone");
            work().await;
            drop(inside);
            writer.downgrade()
        };
        let _inside = rooms[key].enter(1, READERS, "a reader meets no writer");
        work().await;
    }

    pub async fn use_semaphore(&self) {
        let ((semaphore, rooms), key) = (&self.semaphore, key());
        let permits = fastrand::usize(1..=PERMITS);
        let _permit = semaphore.acquire_many(key, permits).await.unwrap();
        let _inside = rooms[key].enter(permits, PERMITS, "a key has no more than its permits");
        work().await;
    }

    pub async fn use_map(&self) {
        let ((map, copies), key) = (&self.map, key());
        let mut value = map.lock(key).await;
        if fastrand::bool() {
            value = value.labelled("soak");
        }
        let next = fastrand::u64(..4);
        let copy = copies[key].swap(next, Ordering::Relaxed);
        ensure(value.unwrap_or(0) == copy, "a holder finds what the last one left");
        *value = Some(next).filter(|&next| next > 0);
        work().await;
    }

    pub async fn use_single_flight(&self) {
        let ((flights, rooms, calls), key) = (&self.flights, key());
        let call = async {
            let _inside = rooms[key].enter(1, 1, "a key has one call at a time");
            let number = calls[key].fetch_add(1, Ordering::Relaxed) + 1;
            work().await;
            (key, number)
        };
        let latest = calls[key].load(Ordering::Relaxed);
        let (for_key, number) = flights.run(key, call).await;
        ensure(for_key == key && number >= latest, "a result is of its key's present call");
    }

    pub async fn use_batcher(&self) {
        let item = fastrand::u32(..);
        match self.batcher.submit(key(), item).await {
            Ok(result) => ensure(result == !item, "a caller gets its own result"),
            Err(error) => ensure(matches!(error, BatchError::Panicked { .. }), "a call is made"),
        }
    }

    /// Never ends if a lane has stalled.
    pub async fn take_every_key(&self) {
        for key in 0..KEYS {
            drop(self.mutex.0.lock(key).await);
            drop(self.rwlock.0.write(key).await);
            drop(self.semaphore.0.acquire_many(key, PERMITS).await);
            drop(self.map.0.lock(key).await);
            self.flights.0.run(key, async { (key, u64::MAX) }).await;
        }
    }

    pub async fn settle(&self) {
        let lanes = self.mutex.0.len() + self.rwlock.0.len() + self.semaphore.0.len();
        let lanes = lanes + self.map.0.lanes().len() + self.flights.0.len();
        ensure(lanes == 0, "no lane is left");
        while !self.batcher.is_empty() {
            tokio::task::yield_now().await;
        }
    }
}
