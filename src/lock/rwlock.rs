//! Many readers or one writer for each key.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::acquire::{Acquire, AcquireSorted, acquire_blocking};
use super::claim::{Handle, LaneClaim, LaneClaims};
use super::label::{HolderLabel, guard};
use super::lane::LaneInfo;
use super::table::LaneTable;
use crate::DefaultHashBuilder;
use crate::collections::key_arg::{ByRef, ByValue};

/// A reader takes one of a key's permits, and a writer takes them all.
const READ: usize = 1;
const WRITE: usize = usize::MAX;

/// An async read-write lock for every key: a key has any number of readers, or one writer.
///
/// What [`KeyedMutex`](crate::KeyedMutex) says of exactness, memory, stalls and panics holds here.
///
/// # Fairness
///
/// The readers and writers of a key share one first-in, first-out wait queue. A reader waits behind a
/// waiting writer, so writers are not starved, and readers that are next to each other in it go
/// in together. So a task that reads a key twice deadlocks if a writer arrives in between.
///
/// # Cancel safety
///
/// Dropping a future loses only its place in the wait queue. Those behind it move up at once.
///
/// # Examples
///
/// ```
/// use keylane::KeyedRwLock;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let images = KeyedRwLock::new();
///
/// // Nobody boots from an image while it is being downloaded.
/// let download = images.write("debian").await;
/// assert!(images.try_read("debian").is_none());
///
/// // Any number of hosts boot from it at once, and meanwhile nobody replaces it.
/// let _first_boot = download.downgrade();
/// let _second_boot = images.read("debian").await;
/// assert!(images.try_write("debian").is_none());
/// # }
/// ```
pub struct KeyedRwLock<K, S = DefaultHashBuilder> {
    table: LaneTable<K, S>,
}

impl<K> KeyedRwLock<K> {
    /// Creates a lock with every key free.
    pub fn new() -> Self {
        Self::default()
    }
}

impl<K, S> KeyedRwLock<K, S> {
    /// Creates a lock that hashes its keys with `hasher`.
    pub fn with_hasher(hasher: S) -> Self {
        Self { table: LaneTable::new(WRITE, hasher) }
    }

    /// How many keys are held or awaited. While other threads are at work, this is an estimate.
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Whether no key is held or awaited.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Every key that is held or awaited, in no particular order, with how many hold it, how many
    /// wait, and the holders' [labels](crate::KeyedGuard::labelled).
    pub fn lanes(&self) -> Vec<LaneInfo<K>>
    where
        K: Clone,
    {
        self.table.lanes()
    }

    #[cfg(feature = "test-hooks")]
    #[doc(hidden)]
    pub fn check_invariants(&self)
    where
        K: Eq,
    {
        self.table.check_invariants();
    }
}

impl<K: Hash + Eq, S: BuildHasher> KeyedRwLock<K, S> {
    /// Waits for the writers of `key` that came earlier, then shares it with other readers.
    pub async fn read(&self, key: K) -> KeyedRwLockReadGuard<'_, K, S> {
        KeyedRwLockReadGuard { claim: Acquire::new(self, ByValue(key), READ).await }
    }

    /// As [`read`](Self::read), for a borrowed key, which is copied only if nobody holds it.
    pub async fn read_ref<Q>(&self, key: &Q) -> KeyedRwLockReadGuard<'_, K, S>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        KeyedRwLockReadGuard { claim: Acquire::new(self, ByRef(key), READ).await }
    }

    /// As [`read`](Self::read), with a guard that borrows nothing.
    pub async fn read_owned(self: Arc<Self>, key: K) -> OwnedKeyedRwLockReadGuard<K, S> {
        OwnedKeyedRwLockReadGuard { claim: Acquire::new(self, ByValue(key), READ).await }
    }

    /// Reads `key` if no writer holds it or waits for it.
    pub fn try_read(&self, key: K) -> Option<KeyedRwLockReadGuard<'_, K, S>> {
        Some(KeyedRwLockReadGuard { claim: LaneClaim::try_take(self, ByValue(key), READ)? })
    }

    /// As [`try_read`](Self::try_read), for a borrowed key.
    pub fn try_read_ref<Q>(&self, key: &Q) -> Option<KeyedRwLockReadGuard<'_, K, S>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        Some(KeyedRwLockReadGuard { claim: LaneClaim::try_take(self, ByRef(key), READ)? })
    }

    /// As [`try_read`](Self::try_read), with a guard that borrows nothing.
    pub fn try_read_owned(self: Arc<Self>, key: K) -> Option<OwnedKeyedRwLockReadGuard<K, S>> {
        Some(OwnedKeyedRwLockReadGuard { claim: LaneClaim::try_take(self, ByValue(key), READ)? })
    }

    /// As [`read`](Self::read), for a plain thread. In async code it can stall the runtime.
    pub fn blocking_read(&self, key: K) -> KeyedRwLockReadGuard<'_, K, S> {
        KeyedRwLockReadGuard { claim: acquire_blocking(self, ByValue(key), READ) }
    }

    /// As [`blocking_read`](Self::blocking_read), for a borrowed key.
    pub fn blocking_read_ref<Q>(&self, key: &Q) -> KeyedRwLockReadGuard<'_, K, S>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        KeyedRwLockReadGuard { claim: acquire_blocking(self, ByRef(key), READ) }
    }

    /// Waits for everybody who came to `key` earlier, then holds it alone.
    pub async fn write(&self, key: K) -> KeyedRwLockWriteGuard<'_, K, S> {
        KeyedRwLockWriteGuard { claim: Acquire::new(self, ByValue(key), WRITE).await }
    }

    /// As [`write`](Self::write), for a borrowed key, which is copied only if nobody holds it.
    pub async fn write_ref<Q>(&self, key: &Q) -> KeyedRwLockWriteGuard<'_, K, S>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        KeyedRwLockWriteGuard { claim: Acquire::new(self, ByRef(key), WRITE).await }
    }

    /// As [`write`](Self::write), with a guard that borrows nothing.
    pub async fn write_owned(self: Arc<Self>, key: K) -> OwnedKeyedRwLockWriteGuard<K, S> {
        OwnedKeyedRwLockWriteGuard { claim: Acquire::new(self, ByValue(key), WRITE).await }
    }

    /// Writes `key` if nobody holds it.
    pub fn try_write(&self, key: K) -> Option<KeyedRwLockWriteGuard<'_, K, S>> {
        Some(KeyedRwLockWriteGuard { claim: LaneClaim::try_take(self, ByValue(key), WRITE)? })
    }

    /// As [`try_write`](Self::try_write), for a borrowed key.
    pub fn try_write_ref<Q>(&self, key: &Q) -> Option<KeyedRwLockWriteGuard<'_, K, S>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        Some(KeyedRwLockWriteGuard { claim: LaneClaim::try_take(self, ByRef(key), WRITE)? })
    }

    /// As [`try_write`](Self::try_write), with a guard that borrows nothing.
    pub fn try_write_owned(self: Arc<Self>, key: K) -> Option<OwnedKeyedRwLockWriteGuard<K, S>> {
        Some(OwnedKeyedRwLockWriteGuard { claim: LaneClaim::try_take(self, ByValue(key), WRITE)? })
    }

    /// As [`write`](Self::write), for a plain thread. In async code it can stall the runtime.
    pub fn blocking_write(&self, key: K) -> KeyedRwLockWriteGuard<'_, K, S> {
        KeyedRwLockWriteGuard { claim: acquire_blocking(self, ByValue(key), WRITE) }
    }

    /// As [`blocking_write`](Self::blocking_write), for a borrowed key.
    pub fn blocking_write_ref<Q>(&self, key: &Q) -> KeyedRwLockWriteGuard<'_, K, S>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        KeyedRwLockWriteGuard { claim: acquire_blocking(self, ByRef(key), WRITE) }
    }

    /// Whether a reader or a writer holds `key` at this moment.
    pub fn is_locked<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.table.inspect(key, |_| ()).is_some()
    }

    /// The holders of `key` that are [`labelled`](crate::KeyedGuard::labelled), the earliest first.
    pub fn labels<Q>(&self, key: &Q) -> Vec<HolderLabel>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.table.labels(key)
    }
}

impl<K: Hash + Ord, S: BuildHasher> KeyedRwLock<K, S> {
    /// Reads all of `reads` and writes all of `writes`, under one guard. It collects them at the
    /// call, and ignores repeats. A key that is in both is written.
    ///
    /// Keys are taken in ascending order, so these calls cannot deadlock with each other, provided
    /// that their callers hold no other key. A `read_all` followed by a `write_all` can.
    ///
    /// # Fairness
    ///
    /// It waits for one key at a time, and **holds the earlier keys while it waits for a later one**.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future releases the keys that it had taken.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let images = keylane::KeyedRwLock::new();
    ///
    /// let _copying = images.read_write_all(["debian"], ["debian-copy"]).await;
    /// assert!(images.try_read("debian").is_some() && images.try_read("debian-copy").is_none());
    /// # }
    /// ```
    pub fn read_write_all(
        &self,
        reads: impl IntoIterator<Item = K>,
        writes: impl IntoIterator<Item = K>,
    ) -> ReadWriteAll<'_, K, S> {
        ReadWriteAll(AcquireSorted::new(self, requests(reads, writes)))
    }

    /// As [`read_write_all`](Self::read_write_all), with a future and a guard that borrow nothing.
    pub fn read_write_all_owned(
        self: Arc<Self>,
        reads: impl IntoIterator<Item = K>,
        writes: impl IntoIterator<Item = K>,
    ) -> OwnedReadWriteAll<K, S> {
        OwnedReadWriteAll(AcquireSorted::new(self, requests(reads, writes)))
    }

    /// [`read_write_all`](Self::read_write_all) with only reads.
    pub fn read_all(&self, keys: impl IntoIterator<Item = K>) -> ReadWriteAll<'_, K, S> {
        self.read_write_all(keys, [])
    }

    /// [`read_write_all`](Self::read_write_all) with only writes.
    pub fn write_all(&self, keys: impl IntoIterator<Item = K>) -> ReadWriteAll<'_, K, S> {
        self.read_write_all([], keys)
    }
}

fn requests<K>(
    reads: impl IntoIterator<Item = K>,
    writes: impl IntoIterator<Item = K>,
) -> impl Iterator<Item = (K, usize)> {
    reads.into_iter().map(|key| (key, READ)).chain(writes.into_iter().map(|key| (key, WRITE)))
}

impl<K, S: Default> Default for KeyedRwLock<K, S> {
    fn default() -> Self {
        Self::with_hasher(S::default())
    }
}

impl<K, S> fmt::Debug for KeyedRwLock<K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedRwLock").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl<K, S> Handle for KeyedRwLock<K, S> {
    type Key = K;
    type Hasher = S;

    #[inline(always)]
    fn table(&self) -> &LaneTable<K, S> {
        &self.table
    }
}

/// Shares one key of a [`KeyedRwLock`] with other readers until it is dropped.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct KeyedRwLockReadGuard<'a, K, S = DefaultHashBuilder> {
    claim: LaneClaim<&'a KeyedRwLock<K, S>>,
}

/// A [`KeyedRwLockReadGuard`] that keeps its lock alive.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct OwnedKeyedRwLockReadGuard<K, S = DefaultHashBuilder> {
    claim: LaneClaim<Arc<KeyedRwLock<K, S>>>,
}

/// Holds one key of a [`KeyedRwLock`] alone until it is dropped.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct KeyedRwLockWriteGuard<'a, K, S = DefaultHashBuilder> {
    claim: LaneClaim<&'a KeyedRwLock<K, S>>,
}

impl<'a, K, S> KeyedRwLockWriteGuard<'a, K, S> {
    /// Becomes a reader, with no moment in which a writer could get in.
    ///
    /// The readers at the front of the wait queue go in too. Those behind a waiting writer stay there.
    pub fn downgrade(self) -> KeyedRwLockReadGuard<'a, K, S> {
        KeyedRwLockReadGuard { claim: self.claim.downgrade(READ) }
    }
}

/// A [`KeyedRwLockWriteGuard`] that keeps its lock alive.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct OwnedKeyedRwLockWriteGuard<K, S = DefaultHashBuilder> {
    claim: LaneClaim<Arc<KeyedRwLock<K, S>>>,
}

impl<K, S> OwnedKeyedRwLockWriteGuard<K, S> {
    /// Becomes a reader, as [`KeyedRwLockWriteGuard::downgrade`] does.
    pub fn downgrade(self) -> OwnedKeyedRwLockReadGuard<K, S> {
        OwnedKeyedRwLockReadGuard { claim: self.claim.downgrade(READ) }
    }
}

/// Holds all the keys of one [`KeyedRwLock::read_write_all`] until it is dropped.
#[must_use = "the keys are released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct KeyedRwLockMultiGuard<'a, K, S = DefaultHashBuilder>(LaneClaims<&'a KeyedRwLock<K, S>>);

/// The future of [`KeyedRwLock::read_write_all`].
#[must_use = "futures do nothing unless polled"]
pub struct ReadWriteAll<'a, K, S = DefaultHashBuilder>(AcquireSorted<&'a KeyedRwLock<K, S>, K>);

impl<'a, K: Hash + Ord, S: BuildHasher> Future for ReadWriteAll<'a, K, S> {
    type Output = KeyedRwLockMultiGuard<'a, K, S>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(cx).map(KeyedRwLockMultiGuard)
    }
}

/// A [`KeyedRwLockMultiGuard`] that keeps its lock alive.
#[must_use = "the keys are released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct OwnedKeyedRwLockMultiGuard<K, S = DefaultHashBuilder>(
    LaneClaims<Arc<KeyedRwLock<K, S>>>,
);

/// The future of [`KeyedRwLock::read_write_all_owned`].
#[must_use = "futures do nothing unless polled"]
pub struct OwnedReadWriteAll<K, S = DefaultHashBuilder>(AcquireSorted<Arc<KeyedRwLock<K, S>>, K>);

impl<K: Hash + Ord, S: BuildHasher> Future for OwnedReadWriteAll<K, S> {
    type Output = OwnedKeyedRwLockMultiGuard<K, S>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(cx).map(OwnedKeyedRwLockMultiGuard)
    }
}

guard!(KeyedRwLockReadGuard<'a, K, S>, claim);
guard!(OwnedKeyedRwLockReadGuard<K, S>, claim);
guard!(KeyedRwLockWriteGuard<'a, K, S>, claim);
guard!(OwnedKeyedRwLockWriteGuard<K, S>, claim);
guard!(KeyedRwLockMultiGuard<'a, K, S>, 0);
guard!(OwnedKeyedRwLockMultiGuard<K, S>, 0);
debug_as_name!(ReadWriteAll<'a, K, S>);
debug_as_name!(OwnedReadWriteAll<K, S>);
