//! One holder for each key.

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

/// An async mutex for every key: one holder at a time for a key, any number across keys.
///
/// It is exact. Two different keys never wait for each other, whatever their hashes. A key takes
/// memory only while it is held or awaited, so there is nothing to register or to clean up.
///
/// The lock guards no data: it orders work on something outside the program, such as a VM. For a
/// value under each key, there is [`KeyedMap`](crate::KeyedMap). Share it through an [`Arc`] or a
/// `static`. It runs on any executor. It is not reentrant: a task that asks for a key that it holds
/// waits for ever.
///
/// # Fairness
///
/// Each key has a first-in, first-out wait queue, which a future joins at its first poll. A release hands
/// the key straight to the first waiter, so nobody can slip in between.
///
/// It follows that a future which is kept but no longer polled, such as one left in a
/// `FuturesUnordered`, stalls its key when its turn comes. [`lanes`](Self::lanes) shows which key
/// has waiters, and dropping the future ends it.
///
/// On tokio, each lock spends from the task's [cooperative budget](tokio::task::coop). A task that
/// has run out yields once it has the key, and so loses no place. It yields only once, so another
/// executor's `block_on` works inside a tokio task too.
///
/// # Panics
///
/// There is no poisoning: a holder that panics releases its key. If the key's `Hash`, `Eq`, `Clone`
/// or `Drop` panics, the panic reaches the caller and the lock stays usable. `Eq` and `Clone` run
/// under an internal mutex, and must not use the lock themselves.
///
/// # Examples
///
/// ```
/// use keylane::KeyedMutex;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let vms = KeyedMutex::new();
///
/// let guard = vms.lock("vm-1").await;
/// assert!(vms.try_lock("vm-1").is_none());
/// assert!(vms.try_lock("vm-2").is_some());
///
/// drop(guard);
/// assert!(vms.is_empty());
/// # }
/// ```
///
/// A `static` needs a [`LazyLock`](std::sync::LazyLock), because `new` allocates and seeds the
/// hasher. Its guards are `'static`, so they can move to other tasks and threads:
///
/// ```
/// use std::sync::LazyLock;
/// use keylane::KeyedMutex;
///
/// static VMS: LazyLock<KeyedMutex<String>> = LazyLock::new(KeyedMutex::new);
///
/// let guard = VMS.blocking_lock_ref("vm-1");
/// std::thread::spawn(move || drop(guard)).join().unwrap();
/// assert!(VMS.try_lock_ref("vm-1").is_some());
/// ```
pub struct KeyedMutex<K, S = DefaultHashBuilder> {
    table: LaneTable<K, S>,
}

impl<K> KeyedMutex<K> {
    /// Creates a lock with every key free.
    pub fn new() -> Self {
        Self::default()
    }
}

impl<K, S> KeyedMutex<K, S> {
    /// Creates a lock that hashes its keys with `hasher`.
    pub fn with_hasher(hasher: S) -> Self {
        Self { table: LaneTable::new(1, hasher) }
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

impl<K: Hash + Eq, S: BuildHasher> KeyedMutex<K, S> {
    /// Waits until `key` is free, and holds it until the guard is dropped.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses only its place in the wait queue. If it had just been handed the key, the
    /// key passes to the next waiter.
    pub async fn lock(&self, key: K) -> KeyedMutexGuard<'_, K, S> {
        KeyedMutexGuard { claim: Acquire::new(self, ByValue(key), 1).await }
    }

    /// As [`lock`](Self::lock), for a borrowed key, such as a `&str` for `String` keys.
    ///
    /// The key is copied only if nobody holds it. A `String` of up to 128 bytes is usually copied into
    /// the buffer of an earlier key, so it needs no allocation. The lock keeps one such buffer for each
    /// of its shards. A key of any other type is dropped as soon as it is no longer held or awaited.
    pub async fn lock_ref<Q>(&self, key: &Q) -> KeyedMutexGuard<'_, K, S>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        KeyedMutexGuard { claim: Acquire::new(self, ByRef(key), 1).await }
    }

    /// As [`lock`](Self::lock), with a guard that borrows nothing and so can move to another task.
    pub async fn lock_owned(self: Arc<Self>, key: K) -> OwnedKeyedMutexGuard<K, S> {
        OwnedKeyedMutexGuard { claim: Acquire::new(self, ByValue(key), 1).await }
    }

    /// Locks all of `keys`, under one guard. It collects them at the call, and ignores repeats.
    ///
    /// Keys are taken in ascending order, so calls of `lock_all` cannot deadlock with each other,
    /// provided that their callers hold no other key.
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
    /// let vms = keylane::KeyedMutex::new();
    ///
    /// // Moving a disk changes two VMs.
    /// let _both = vms.lock_all(["vm-7", "vm-2"]).await;
    /// assert!(vms.is_locked(&"vm-2") && vms.is_locked(&"vm-7"));
    /// # }
    /// ```
    pub fn lock_all(&self, keys: impl IntoIterator<Item = K>) -> LockAll<'_, K, S>
    where
        K: Ord,
    {
        LockAll(AcquireSorted::one_of_each(self, keys))
    }

    /// As [`lock_all`](Self::lock_all), with a future and a guard that borrow nothing.
    pub fn lock_all_owned(self: Arc<Self>, keys: impl IntoIterator<Item = K>) -> OwnedLockAll<K, S>
    where
        K: Ord,
    {
        OwnedLockAll(AcquireSorted::one_of_each(self, keys))
    }

    /// Locks `key` if it is free. It never waits, and never overtakes a waiter.
    pub fn try_lock(&self, key: K) -> Option<KeyedMutexGuard<'_, K, S>> {
        Some(KeyedMutexGuard { claim: LaneClaim::try_take(self, ByValue(key), 1)? })
    }

    /// As [`try_lock`](Self::try_lock), for a borrowed key.
    pub fn try_lock_ref<Q>(&self, key: &Q) -> Option<KeyedMutexGuard<'_, K, S>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        Some(KeyedMutexGuard { claim: LaneClaim::try_take(self, ByRef(key), 1)? })
    }

    /// As [`try_lock`](Self::try_lock), with a guard that borrows nothing.
    pub fn try_lock_owned(self: Arc<Self>, key: K) -> Option<OwnedKeyedMutexGuard<K, S>> {
        Some(OwnedKeyedMutexGuard { claim: LaneClaim::try_take(self, ByValue(key), 1)? })
    }

    /// As [`lock`](Self::lock), for a plain thread. Threads and tasks wait in the same queue.
    ///
    /// Do not call it from async code. It does not panic there, as tokio's does, but it blocks a
    /// thread that the holder may need, and so can stall the runtime for good.
    pub fn blocking_lock(&self, key: K) -> KeyedMutexGuard<'_, K, S> {
        KeyedMutexGuard { claim: acquire_blocking(self, ByValue(key), 1) }
    }

    /// As [`blocking_lock`](Self::blocking_lock), for a borrowed key.
    pub fn blocking_lock_ref<Q>(&self, key: &Q) -> KeyedMutexGuard<'_, K, S>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        KeyedMutexGuard { claim: acquire_blocking(self, ByRef(key), 1) }
    }

    /// As [`blocking_lock`](Self::blocking_lock), with a guard that borrows nothing.
    pub fn blocking_lock_owned(self: Arc<Self>, key: K) -> OwnedKeyedMutexGuard<K, S> {
        OwnedKeyedMutexGuard { claim: acquire_blocking(self, ByValue(key), 1) }
    }

    /// Whether `key` is held at this moment.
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

impl<K, S: Default> Default for KeyedMutex<K, S> {
    fn default() -> Self {
        Self::with_hasher(S::default())
    }
}

impl<K, S> fmt::Debug for KeyedMutex<K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedMutex").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl<K, S> Handle for KeyedMutex<K, S> {
    type Key = K;
    type Hasher = S;

    #[inline(always)]
    fn table(&self) -> &LaneTable<K, S> {
        &self.table
    }
}

/// Holds one key of a [`KeyedMutex`] until it is dropped.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct KeyedMutexGuard<'a, K, S = DefaultHashBuilder> {
    claim: LaneClaim<&'a KeyedMutex<K, S>>,
}

/// Holds one key of a [`KeyedMutex`] until it is dropped, and keeps the lock alive.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct OwnedKeyedMutexGuard<K, S = DefaultHashBuilder> {
    claim: LaneClaim<Arc<KeyedMutex<K, S>>>,
}

/// Holds all the keys of one [`KeyedMutex::lock_all`] until it is dropped.
#[must_use = "the keys are released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct KeyedMutexMultiGuard<'a, K, S = DefaultHashBuilder>(LaneClaims<&'a KeyedMutex<K, S>>);

/// The future of [`KeyedMutex::lock_all`].
#[must_use = "futures do nothing unless polled"]
pub struct LockAll<'a, K, S = DefaultHashBuilder>(AcquireSorted<&'a KeyedMutex<K, S>, K>);

impl<'a, K: Hash + Ord, S: BuildHasher> Future for LockAll<'a, K, S> {
    type Output = KeyedMutexMultiGuard<'a, K, S>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(cx).map(KeyedMutexMultiGuard)
    }
}

/// A [`KeyedMutexMultiGuard`] that keeps its lock alive.
#[must_use = "the keys are released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct OwnedKeyedMutexMultiGuard<K, S = DefaultHashBuilder>(LaneClaims<Arc<KeyedMutex<K, S>>>);

/// The future of [`KeyedMutex::lock_all_owned`].
#[must_use = "futures do nothing unless polled"]
pub struct OwnedLockAll<K, S = DefaultHashBuilder>(AcquireSorted<Arc<KeyedMutex<K, S>>, K>);

impl<K: Hash + Ord, S: BuildHasher> Future for OwnedLockAll<K, S> {
    type Output = OwnedKeyedMutexMultiGuard<K, S>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(cx).map(OwnedKeyedMutexMultiGuard)
    }
}

guard!(KeyedMutexGuard<'a, K, S>, claim);
guard!(OwnedKeyedMutexGuard<K, S>, claim);
guard!(KeyedMutexMultiGuard<'a, K, S>, 0);
guard!(OwnedKeyedMutexMultiGuard<K, S>, 0);
debug_as_name!(LockAll<'a, K, S>);
debug_as_name!(OwnedLockAll<K, S>);
