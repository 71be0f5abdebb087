//! Keylane's locks and their peers, behind one interface.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use dashmap::DashMap;
use futures::future::Either;
use keylane::{DefaultHashBuilder, KeyedMutex, KeyedRwLock, KeyedSemaphore};
use tokio::sync::{Mutex, RwLock, Semaphore};

/// How many permits a key of a semaphore has.
pub const PERMITS: usize = 4;

pub trait Key: Hash + Eq + Clone + Send + Sync + 'static {
    fn fnv1a(&self) -> u32;
}

impl Key for u64 {
    fn fnv1a(&self) -> u32 {
        fnv1a(&self.to_le_bytes())
    }
}

impl Key for String {
    fn fnv1a(&self) -> u32 {
        fnv1a(self.as_bytes())
    }
}

fn fnv1a(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0x811c_9dc5, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// One request for a lock. The key is lent, so a lock pays for a copy only if it needs one.
pub struct Request<K> {
    pub key: K,
    /// The key's number, by which [`Bare`] finds its lock without a search.
    pub index: usize,
    /// Only read-write locks tell the difference.
    pub writes: bool,
}

pub trait Lock<K>: Send + Sync + 'static {
    /// A lock for keys whose indexes are below `keys`.
    fn for_keys(keys: usize) -> Self;

    fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Future<Output = impl Send> + Send;
}

impl<K: Key> Lock<K> for KeyedMutex<K> {
    fn for_keys(_: usize) -> Self {
        Self::new()
    }

    fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Future<Output = impl Send> + Send {
        self.lock_ref(&request.key)
    }
}

impl<K: Key> Lock<K> for lockable::LockPool<K> {
    fn for_keys(_: usize) -> Self {
        Self::new()
    }

    fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Future<Output = impl Send> + Send {
        self.async_lock(request.key.clone())
    }
}

impl<K: Key> Lock<K> for keyed_lock::r#async::KeyedLock<K> {
    fn for_keys(_: usize) -> Self {
        Self::new()
    }

    fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Future<Output = impl Send> + Send {
        Self::lock(self, request.key.clone())
    }
}

impl<K: Key> Lock<K> for key_mutex::tokio::KeyMutex<K, ()> {
    fn for_keys(_: usize) -> Self {
        Self::new()
    }

    fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Future<Output = impl Send> + Send {
        Self::lock(self, request.key.clone())
    }
}

/// Its guard cannot cross an await, so this unlocks at once, and is only for work that does too.
impl<K: Key> Lock<K> for lockmap::LockMap<K, ()> {
    fn for_keys(_: usize) -> Self {
        Self::with_capacity_and_shard_amount(0, 64)
    }

    async fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Send {
        std::hint::black_box(&self.entry(request.key.clone()));
    }
}

/// A vacant entry holds the lock of its bucket, which other keys share.
pub type SccBuckets<K> = scc::HashMap<K, (), DefaultHashBuilder>;

impl<K: Key> Lock<K> for SccBuckets<K> {
    fn for_keys(_: usize) -> Self {
        // A bucket has room for 32 entries, so this makes 1024.
        Self::with_capacity_and_hasher(32 * 1024, DefaultHashBuilder::default())
    }

    fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Future<Output = impl Send> + Send {
        self.entry_async(request.key.clone())
    }
}

/// A keymutex at its fastest: 1024 locks of one word each, and keylane's hasher.
pub struct HashedSaa(Box<[saa::Lock; 1024]>, DefaultHashBuilder);

struct SaaGuard<'a>(&'a saa::Lock);

impl Drop for SaaGuard<'_> {
    fn drop(&mut self) {
        self.0.release_lock();
    }
}

impl<K: Key> Lock<K> for HashedSaa {
    fn for_keys(_: usize) -> Self {
        Self(Box::new([const { saa::Lock::new() }; 1024]), DefaultHashBuilder::default())
    }

    async fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Send {
        let slot = &self.0[self.1.hash_one(&request.key) as usize % 1024];
        slot.lock_async().await;
        SaaGuard(slot)
    }
}

/// Kubernetes' keymutex: keys whose hashes are equal modulo `SLOTS` share a mutex.
pub struct Hashed<const SLOTS: usize>(Vec<Mutex<()>>);

impl<K: Key, const SLOTS: usize> Lock<K> for Hashed<SLOTS> {
    fn for_keys(_: usize) -> Self {
        Self((0..SLOTS).map(|_| Mutex::new(())).collect())
    }

    fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Future<Output = impl Send> + Send {
        self.0[request.key.fnv1a() as usize % SLOTS].lock()
    }
}

/// The map of locks that people write by hand, at its best: with keylane's hasher, and with a guard
/// that borrows the key.
pub struct ByHand<K, L>(DashMap<K, Arc<L>, DefaultHashBuilder>);

impl<K: Key, L> ByHand<K, L> {
    fn enter<'a>(&'a self, key: &'a K, make: fn() -> L) -> (Arc<L>, CleanUp<'a, K, L>) {
        let lock = self.0.entry(key.clone()).or_insert_with(|| Arc::new(make())).clone();
        (lock, CleanUp { map: self, key })
    }
}

/// Removes the key's lock if nobody else uses it. It goes last in a tuple, to be dropped last.
struct CleanUp<'a, K: Key, L> {
    map: &'a ByHand<K, L>,
    key: &'a K,
}

impl<K: Key, L> Drop for CleanUp<'_, K, L> {
    fn drop(&mut self) {
        self.map.0.remove_if(self.key, |_, lock| Arc::strong_count(lock) == 1);
    }
}

impl<K: Key> Lock<K> for ByHand<K, Mutex<()>> {
    fn for_keys(_: usize) -> Self {
        Self(DashMap::default())
    }

    async fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Send {
        let (mutex, clean_up) = self.enter(&request.key, Mutex::default);
        (mutex.lock_owned().await, clean_up)
    }
}

/// One of tokio's locks for each key, made beforehand: what a lock costs without the keying.
pub struct Bare<L>(Vec<L>);

impl<K: Key> Lock<K> for Bare<Mutex<()>> {
    fn for_keys(keys: usize) -> Self {
        Self((0..keys).map(|_| Mutex::new(())).collect())
    }

    fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Future<Output = impl Send> + Send {
        self.0[request.index].lock()
    }
}

impl<K: Key> Lock<K> for KeyedRwLock<K> {
    fn for_keys(_: usize) -> Self {
        Self::new()
    }

    async fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Send {
        match request.writes {
            true => Either::Left(self.write_ref(&request.key).await),
            false => Either::Right(self.read_ref(&request.key).await),
        }
    }
}

impl<K: Key> Lock<K> for key_mutex::tokio::KeyRwLock<K, ()> {
    fn for_keys(_: usize) -> Self {
        Self::new()
    }

    async fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Send {
        match request.writes {
            true => Either::Left(self.write(request.key.clone()).await),
            false => Either::Right(self.read(request.key.clone()).await),
        }
    }
}

impl<K: Key> Lock<K> for Bare<RwLock<()>> {
    fn for_keys(keys: usize) -> Self {
        Self((0..keys).map(|_| RwLock::new(())).collect())
    }

    async fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Send {
        match request.writes {
            true => Either::Left(self.0[request.index].write().await),
            false => Either::Right(self.0[request.index].read().await),
        }
    }
}

impl<K: Key> Lock<K> for KeyedSemaphore<K> {
    fn for_keys(_: usize) -> Self {
        Self::new(PERMITS)
    }

    fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Future<Output = impl Send> + Send {
        self.acquire_ref(&request.key)
    }
}

impl<K: Key> Lock<K> for ByHand<K, Semaphore> {
    fn for_keys(_: usize) -> Self {
        Self(DashMap::default())
    }

    async fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Send {
        let (semaphore, clean_up) = self.enter(&request.key, || Semaphore::new(PERMITS));
        (semaphore.acquire_owned().await, clean_up)
    }
}

impl<K: Key> Lock<K> for Bare<Semaphore> {
    fn for_keys(keys: usize) -> Self {
        Self((0..keys).map(|_| Semaphore::new(PERMITS)).collect())
    }

    fn lock<'a>(&'a self, request: &'a Request<K>) -> impl Future<Output = impl Send> + Send {
        self.0[request.index].acquire()
    }
}
