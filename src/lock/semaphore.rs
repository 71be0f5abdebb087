//! A fixed number of permits for each key.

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

/// An async semaphore for every key, each with the same number of permits.
///
/// What [`KeyedMutex`](crate::KeyedMutex) says of exactness, memory, stalls and panics holds here.
///
/// # Fairness
///
/// Each key has a first-in, first-out wait queue. A large request at its front holds back smaller ones
/// that would fit, and so is never starved.
///
/// # Cancel safety
///
/// Dropping a future loses only its place in the wait queue. Permits that it had been handed pass on.
///
/// # Examples
///
/// ```
/// use keylane::KeyedSemaphore;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), keylane::TooManyPermits> {
/// // A rack can power on three hosts at a time.
/// let racks = KeyedSemaphore::new(3);
///
/// let _one = racks.acquire("rack-1").await;
/// let _two = racks.acquire_many("rack-1", 2).await?;
/// assert!(racks.try_acquire("rack-1").is_none());
/// assert_eq!(racks.available_permits(&"rack-2"), 3);
/// # Ok(())
/// # }
/// ```
pub struct KeyedSemaphore<K, S = DefaultHashBuilder> {
    table: LaneTable<K, S>,
}

impl<K> KeyedSemaphore<K> {
    /// Creates a semaphore in which every key has `permits_per_key` permits.
    ///
    /// # Panics
    ///
    /// Panics if `permits_per_key` is 0.
    #[track_caller]
    pub fn new(permits_per_key: usize) -> Self {
        Self::with_hasher(permits_per_key, DefaultHashBuilder::default())
    }
}

impl<K, S> KeyedSemaphore<K, S> {
    /// Creates a semaphore that hashes its keys with `hasher`.
    ///
    /// # Panics
    ///
    /// Panics if `permits_per_key` is 0.
    #[track_caller]
    pub fn with_hasher(permits_per_key: usize, hasher: S) -> Self {
        assert!(permits_per_key > 0, "invalid permits_per_key 0: it must be at least 1");
        Self { table: LaneTable::new(permits_per_key, hasher) }
    }

    /// How many permits each key has.
    pub fn permits_per_key(&self) -> usize {
        self.table.permits_per_key()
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

impl<K: Hash + Eq, S: BuildHasher> KeyedSemaphore<K, S> {
    /// Waits for one permit of `key`.
    pub async fn acquire(&self, key: K) -> KeyedSemaphorePermit<'_, K, S> {
        KeyedSemaphorePermit(Acquire::new(self, ByValue(key), 1).await)
    }

    /// As [`acquire`](Self::acquire), for a borrowed key, which is copied only if nobody holds it.
    pub async fn acquire_ref<Q>(&self, key: &Q) -> KeyedSemaphorePermit<'_, K, S>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        KeyedSemaphorePermit(Acquire::new(self, ByRef(key), 1).await)
    }

    /// As [`acquire`](Self::acquire), with a permit that borrows nothing.
    pub async fn acquire_owned(self: Arc<Self>, key: K) -> OwnedKeyedSemaphorePermit<K, S> {
        OwnedKeyedSemaphorePermit(Acquire::new(self, ByValue(key), 1).await)
    }

    /// Takes one permit of `key`, if one is free and nobody waits.
    pub fn try_acquire(&self, key: K) -> Option<KeyedSemaphorePermit<'_, K, S>> {
        LaneClaim::try_take(self, ByValue(key), 1).map(KeyedSemaphorePermit)
    }

    /// As [`try_acquire`](Self::try_acquire), for a borrowed key.
    pub fn try_acquire_ref<Q>(&self, key: &Q) -> Option<KeyedSemaphorePermit<'_, K, S>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        LaneClaim::try_take(self, ByRef(key), 1).map(KeyedSemaphorePermit)
    }

    /// As [`try_acquire`](Self::try_acquire), with a permit that borrows nothing.
    pub fn try_acquire_owned(self: Arc<Self>, key: K) -> Option<OwnedKeyedSemaphorePermit<K, S>> {
        LaneClaim::try_take(self, ByValue(key), 1).map(OwnedKeyedSemaphorePermit)
    }

    /// As [`acquire`](Self::acquire), for a plain thread. In async code it can stall the runtime.
    pub fn blocking_acquire(&self, key: K) -> KeyedSemaphorePermit<'_, K, S> {
        KeyedSemaphorePermit(acquire_blocking(self, ByValue(key), 1))
    }

    /// As [`blocking_acquire`](Self::blocking_acquire), for a borrowed key.
    pub fn blocking_acquire_ref<Q>(&self, key: &Q) -> KeyedSemaphorePermit<'_, K, S>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        KeyedSemaphorePermit(acquire_blocking(self, ByRef(key), 1))
    }

    /// Waits for `permits` permits of `key`, and takes them together.
    ///
    /// A request for none takes none, but waits for its turn like any other.
    ///
    /// # Errors
    ///
    /// Fails at once if `permits` is more than a key has.
    pub async fn acquire_many(
        &self,
        key: K,
        permits: usize,
    ) -> Result<KeyedSemaphorePermit<'_, K, S>, TooManyPermits> {
        TooManyPermits::check(permits, self.permits_per_key())?;
        Ok(KeyedSemaphorePermit(Acquire::new(self, ByValue(key), permits).await))
    }

    /// As [`acquire_many`](Self::acquire_many), for a borrowed key.
    ///
    /// # Errors
    ///
    /// Fails at once if `permits` is more than a key has.
    pub async fn acquire_many_ref<Q>(
        &self,
        key: &Q,
        permits: usize,
    ) -> Result<KeyedSemaphorePermit<'_, K, S>, TooManyPermits>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        TooManyPermits::check(permits, self.permits_per_key())?;
        Ok(KeyedSemaphorePermit(Acquire::new(self, ByRef(key), permits).await))
    }

    /// As [`acquire_many`](Self::acquire_many), with a permit that borrows nothing.
    ///
    /// # Errors
    ///
    /// Fails at once if `permits` is more than a key has.
    pub async fn acquire_many_owned(
        self: Arc<Self>,
        key: K,
        permits: usize,
    ) -> Result<OwnedKeyedSemaphorePermit<K, S>, TooManyPermits> {
        TooManyPermits::check(permits, self.permits_per_key())?;
        Ok(OwnedKeyedSemaphorePermit(Acquire::new(self, ByValue(key), permits).await))
    }

    /// Takes `permits` permits of `key`, if that many are free and nobody waits.
    ///
    /// # Errors
    ///
    /// Fails at once if `permits` is more than a key has.
    pub fn try_acquire_many(
        &self,
        key: K,
        permits: usize,
    ) -> Result<Option<KeyedSemaphorePermit<'_, K, S>>, TooManyPermits> {
        TooManyPermits::check(permits, self.permits_per_key())?;
        Ok(LaneClaim::try_take(self, ByValue(key), permits).map(KeyedSemaphorePermit))
    }

    /// As [`try_acquire_many`](Self::try_acquire_many), for a borrowed key.
    ///
    /// # Errors
    ///
    /// Fails at once if `permits` is more than a key has.
    pub fn try_acquire_many_ref<Q>(
        &self,
        key: &Q,
        permits: usize,
    ) -> Result<Option<KeyedSemaphorePermit<'_, K, S>>, TooManyPermits>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        TooManyPermits::check(permits, self.permits_per_key())?;
        Ok(LaneClaim::try_take(self, ByRef(key), permits).map(KeyedSemaphorePermit))
    }

    /// As [`try_acquire_many`](Self::try_acquire_many), with a permit that borrows nothing.
    ///
    /// # Errors
    ///
    /// Fails at once if `permits` is more than a key has.
    pub fn try_acquire_many_owned(
        self: Arc<Self>,
        key: K,
        permits: usize,
    ) -> Result<Option<OwnedKeyedSemaphorePermit<K, S>>, TooManyPermits> {
        TooManyPermits::check(permits, self.permits_per_key())?;
        Ok(LaneClaim::try_take(self, ByValue(key), permits).map(OwnedKeyedSemaphorePermit))
    }

    /// Takes one permit of each of `keys`. It collects them at the call, and ignores repeats.
    ///
    /// As in [`KeyedMutex::lock_all`](crate::KeyedMutex::lock_all), keys are taken in ascending
    /// order, so that two calls cannot deadlock.
    ///
    /// # Fairness
    ///
    /// It **holds the permits of the earlier keys while it waits for a later one**.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future releases the permits that it had taken.
    pub fn acquire_all(&self, keys: impl IntoIterator<Item = K>) -> AcquireAll<'_, K, S>
    where
        K: Ord,
    {
        AcquireAll(AcquireSorted::one_of_each(self, keys))
    }

    /// As [`acquire_all`](Self::acquire_all), with a future and a permit that borrow nothing.
    pub fn acquire_all_owned(
        self: Arc<Self>,
        keys: impl IntoIterator<Item = K>,
    ) -> OwnedAcquireAll<K, S>
    where
        K: Ord,
    {
        OwnedAcquireAll(AcquireSorted::one_of_each(self, keys))
    }

    /// How many permits of `key` could be taken at this moment: none while anybody waits.
    pub fn available_permits<Q>(&self, key: &Q) -> usize
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let in_lane = self.table.inspect(key, |lane| lane.available().unwrap_or(0));
        in_lane.unwrap_or(self.permits_per_key())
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

impl<K, S> fmt::Debug for KeyedSemaphore<K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedSemaphore")
            .field("permits_per_key", &self.permits_per_key())
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}

impl<K, S> Handle for KeyedSemaphore<K, S> {
    type Key = K;
    type Hasher = S;

    #[inline(always)]
    fn table(&self) -> &LaneTable<K, S> {
        &self.table
    }
}

/// Holds permits of one key of a [`KeyedSemaphore`] until it is dropped.
#[must_use = "the permits are released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct KeyedSemaphorePermit<'a, K, S = DefaultHashBuilder>(LaneClaim<&'a KeyedSemaphore<K, S>>);

impl<K, S> KeyedSemaphorePermit<'_, K, S> {
    /// How many permits this holds.
    pub fn num_permits(&self) -> usize {
        self.0.permits()
    }
}

/// A [`KeyedSemaphorePermit`] that keeps its semaphore alive.
#[must_use = "the permits are released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct OwnedKeyedSemaphorePermit<K, S = DefaultHashBuilder>(
    LaneClaim<Arc<KeyedSemaphore<K, S>>>,
);

impl<K, S> OwnedKeyedSemaphorePermit<K, S> {
    /// How many permits this holds.
    pub fn num_permits(&self) -> usize {
        self.0.permits()
    }
}

/// Holds a permit of each key of one [`KeyedSemaphore::acquire_all`] until it is dropped.
#[must_use = "the permits are released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct KeyedSemaphoreMultiPermit<'a, K, S = DefaultHashBuilder>(
    LaneClaims<&'a KeyedSemaphore<K, S>>,
);

/// The future of [`KeyedSemaphore::acquire_all`].
#[must_use = "futures do nothing unless polled"]
pub struct AcquireAll<'a, K, S = DefaultHashBuilder>(AcquireSorted<&'a KeyedSemaphore<K, S>, K>);

impl<'a, K: Hash + Ord, S: BuildHasher> Future for AcquireAll<'a, K, S> {
    type Output = KeyedSemaphoreMultiPermit<'a, K, S>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(cx).map(KeyedSemaphoreMultiPermit)
    }
}

/// A [`KeyedSemaphoreMultiPermit`] that keeps its semaphore alive.
#[must_use = "the permits are released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct OwnedKeyedSemaphoreMultiPermit<K, S = DefaultHashBuilder>(
    LaneClaims<Arc<KeyedSemaphore<K, S>>>,
);

/// The future of [`KeyedSemaphore::acquire_all_owned`].
#[must_use = "futures do nothing unless polled"]
pub struct OwnedAcquireAll<K, S = DefaultHashBuilder>(AcquireSorted<Arc<KeyedSemaphore<K, S>>, K>);

impl<K: Hash + Ord, S: BuildHasher> Future for OwnedAcquireAll<K, S> {
    type Output = OwnedKeyedSemaphoreMultiPermit<K, S>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(cx).map(OwnedKeyedSemaphoreMultiPermit)
    }
}

guard!(KeyedSemaphorePermit<'a, K, S>, 0);
guard!(OwnedKeyedSemaphorePermit<K, S>, 0);
guard!(KeyedSemaphoreMultiPermit<'a, K, S>, 0);
guard!(OwnedKeyedSemaphoreMultiPermit<K, S>, 0);
debug_as_name!(AcquireAll<'a, K, S>);
debug_as_name!(OwnedAcquireAll<K, S>);

/// A request for more permits than a key of a [`KeyedSemaphore`] has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct TooManyPermits {
    /// How many permits were asked for.
    pub requested: usize,
    /// How many each key has.
    pub permits_per_key: usize,
}

impl TooManyPermits {
    #[inline]
    fn check(requested: usize, permits_per_key: usize) -> Result<(), Self> {
        if requested > permits_per_key { Err(Self { requested, permits_per_key }) } else { Ok(()) }
    }
}

impl fmt::Display for TooManyPermits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { requested, permits_per_key } = self;
        write!(f, "cannot acquire {requested} permits: permits_per_key is {permits_per_key}")
    }
}

impl std::error::Error for TooManyPermits {}
