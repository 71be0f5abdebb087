//! One holder for each key, and a value that it holds.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::acquire::{Acquire, acquire_blocking};
use super::claim::{Handle, LaneClaim};
use super::label::{HolderLabel, guard};
use super::lane::LaneInfo;
use super::table::LaneTable;
use crate::DefaultHashBuilder;
use crate::collections::key_arg::{ByRef, ByValue};

/// A map in which every key has an async mutex, whether it has a value or not.
///
/// A guard dereferences to the key's `Option<V>`, and may be held across an `.await`. A `Some`
/// stays after the unlock, and a `None` leaves nothing behind. Nothing is ever evicted: this is no
/// cache.
///
/// What [`KeyedMutex`](crate::KeyedMutex) says of exactness, fairness, stalls and `static`s holds
/// here. To hold several keys at once without a deadlock, lock them in ascending order.
///
/// Values are stored inline, and move into the guard and back. Box one of more than a few hundred
/// bytes.
///
/// # Cancel safety
///
/// Dropping a future loses only its place in the wait queue, and never a value.
///
/// # Panics
///
/// There is no poisoning. A holder that panics or is cancelled releases its key, and the value stays
/// as it left it, which may be half changed. One that has taken the value out leaves none.
///
/// # Examples
///
/// ```
/// use keylane::KeyedMap;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let disks = KeyedMap::<&str, Vec<&str>>::new();
///
/// disks.lock("vm-1").await.get_or_insert_default().push("data");
/// assert_eq!(*disks.lock("vm-1").await, Some(vec!["data"]));
///
/// // Neither a key that was only looked at nor one that was emptied takes memory.
/// assert!(disks.lock("vm-2").await.is_none());
/// *disks.lock("vm-1").await = None;
/// assert!(disks.is_empty());
/// # }
/// ```
///
/// A value that is made once, by an async call that may fail, while other keys go on. Under the lock alone,
/// each waiter would try in its turn, and fail after the one before. A [`SingleFlight`](crate::SingleFlight) gives them
/// all the first failure, and the next caller tries again:
///
/// ```
/// # use std::{io, sync::Arc, time::Duration};
/// # use keylane::{KeyedMap, SingleFlight};
/// # #[derive(Clone)] struct Client;
/// # async fn connect(_host: &str) -> io::Result<Client> {
/// #     tokio::time::sleep(Duration::from_secs(30)).await;
/// #     Err(io::ErrorKind::TimedOut.into())
/// # }
/// #[derive(Default)]
/// struct Clients {
///     known: KeyedMap<String, Client>,
///     connects: SingleFlight<String, Result<Client, Arc<io::Error>>>,
/// }
///
/// impl Clients {
///     async fn get(&self, host: &str) -> Result<Client, Arc<io::Error>> {
///         let known_or_new = async {
///             let mut client = self.known.lock_ref(host).await;
///             match &*client {
///                 Some(known) => Ok(known.clone()),
///                 None => Ok(client.insert(connect(host).await?).clone()),
///             }
///         };
///         self.connects.run_fallible_ref(host, known_or_new).await
///     }
/// }
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() {
/// # let (clients, start) = (Clients::default(), tokio::time::Instant::now());
/// # let all = futures::future::join_all((0..20).map(|_| clients.get("host-1"))).await;
/// # assert!(all.iter().all(Result::is_err));
/// # assert_eq!(start.elapsed(), Duration::from_secs(30));
/// # }
/// ```
pub struct KeyedMap<K, V, S = DefaultHashBuilder> {
    table: LaneTable<K, S, V>,
}

impl<K, V> KeyedMap<K, V> {
    /// Creates a map with no values, and every key free.
    pub fn new() -> Self {
        Self::default()
    }
}

impl<K, V, S> KeyedMap<K, V, S> {
    /// Creates a map that hashes its keys with `hasher`.
    pub fn with_hasher(hasher: S) -> Self {
        Self { table: LaneTable::new(1, hasher) }
    }

    /// How many keys have a value or are locked. While other threads are at work, this is an estimate.
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Whether no key has a value or is locked.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The keys that have a value or are locked, in no particular order. It waits for no holder.
    ///
    /// # Examples
    ///
    /// A sweep that passes over the keys that are in use, and so needs no `.await`:
    ///
    /// ```
    /// let failures = keylane::KeyedMap::new();
    /// *failures.blocking_lock("vm-1") = Some(0);
    /// let in_use = failures.blocking_lock("vm-2");
    ///
    /// for mut count in failures.keys().into_iter().filter_map(|vm| failures.try_lock(vm)) {
    ///     count.take_if(|count| *count == 0);
    /// }
    /// assert_eq!(failures.keys(), ["vm-2"]);
    /// ```
    pub fn keys(&self) -> Vec<K>
    where
        K: Clone,
    {
        let mut keys = Vec::new();
        (0..self.table.shard_count()).for_each(|shard| self.table.copy_keys(shard, &mut keys));
        keys
    }

    /// Every key that is locked, in no particular order, with how many wait for it and its holder's
    /// [label](crate::KeyedGuard::labelled). It has to look at every value to find them.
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

impl<K: Hash + Eq, V, S: BuildHasher> KeyedMap<K, V, S> {
    /// Waits until `key` is free, and holds it and its value until the guard is dropped.
    pub async fn lock(&self, key: K) -> KeyedMapGuard<'_, K, V, S> {
        KeyedMapGuard(Acquire::new(self, ByValue(key), 1).await)
    }

    /// As [`lock`](Self::lock), for a borrowed key, which is copied only if it is not in the map.
    pub async fn lock_ref<Q>(&self, key: &Q) -> KeyedMapGuard<'_, K, V, S>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        KeyedMapGuard(Acquire::new(self, ByRef(key), 1).await)
    }

    /// As [`lock`](Self::lock), with a guard that borrows nothing and so can move to another task.
    pub async fn lock_owned(self: Arc<Self>, key: K) -> OwnedKeyedMapGuard<K, V, S> {
        OwnedKeyedMapGuard(Acquire::new(self, ByValue(key), 1).await)
    }

    /// Locks `key` if it is free. It never waits, and never overtakes a waiter.
    pub fn try_lock(&self, key: K) -> Option<KeyedMapGuard<'_, K, V, S>> {
        LaneClaim::try_take(self, ByValue(key), 1).map(KeyedMapGuard)
    }

    /// As [`try_lock`](Self::try_lock), for a borrowed key.
    pub fn try_lock_ref<Q>(&self, key: &Q) -> Option<KeyedMapGuard<'_, K, V, S>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        LaneClaim::try_take(self, ByRef(key), 1).map(KeyedMapGuard)
    }

    /// As [`try_lock`](Self::try_lock), with a guard that borrows nothing.
    pub fn try_lock_owned(self: Arc<Self>, key: K) -> Option<OwnedKeyedMapGuard<K, V, S>> {
        LaneClaim::try_take(self, ByValue(key), 1).map(OwnedKeyedMapGuard)
    }

    /// As [`lock`](Self::lock), for a plain thread. Threads and tasks wait in the same queue. In
    /// async code it can stall the runtime.
    #[inline]
    pub fn blocking_lock(&self, key: K) -> KeyedMapGuard<'_, K, V, S> {
        KeyedMapGuard(acquire_blocking(self, ByValue(key), 1))
    }

    /// As [`blocking_lock`](Self::blocking_lock), for a borrowed key.
    #[inline]
    pub fn blocking_lock_ref<Q>(&self, key: &Q) -> KeyedMapGuard<'_, K, V, S>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        KeyedMapGuard(acquire_blocking(self, ByRef(key), 1))
    }

    /// As [`blocking_lock`](Self::blocking_lock), with a guard that borrows nothing.
    pub fn blocking_lock_owned(self: Arc<Self>, key: K) -> OwnedKeyedMapGuard<K, V, S> {
        OwnedKeyedMapGuard(acquire_blocking(self, ByValue(key), 1))
    }

    /// Shows each value to `keep` with its key locked, and removes those for which that is `false`.
    ///
    /// It locks one key at a time, in no particular order, and **waits for each that is held**. So
    /// it never ends if its caller holds a key; [`keys`](Self::keys) shows a sweep that does not
    /// wait. A key that has a value throughout is visited once, and one that comes or goes meanwhile
    /// at most once. `keep` may use the map's other keys.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future, or a panic in `keep`, leaves the values that were not visited as they are.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let states = keylane::KeyedMap::new();
    /// *states.lock("vm-1").await = Some("running");
    /// *states.lock("vm-2").await = Some("deleted");
    ///
    /// states.retain(|_, state| *state != "deleted").await;
    /// assert_eq!(states.keys(), ["vm-1"]);
    /// # }
    /// ```
    pub async fn retain(&self, mut keep: impl FnMut(&K, &mut V) -> bool)
    where
        K: Clone,
    {
        // One shard at a time, so that only a small part of the keys is ever copied.
        let mut keys = Vec::new();
        for shard in 0..self.table.shard_count() {
            self.table.copy_keys(shard, &mut keys);
            for key in keys.drain(..) {
                self.lock_ref(&key).await.take_if(|value| !keep(&key, value));
            }
        }
    }

    /// As [`retain`](Self::retain), and keeps every value.
    pub async fn for_each(&self, mut visit: impl FnMut(&K, &mut V))
    where
        K: Clone,
    {
        let keep = |key: &K, value: &mut V| {
            visit(key, value);
            true
        };
        self.retain(keep).await;
    }

    /// Whether `key` is held at this moment.
    pub fn is_locked<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.table.inspect(key, |_| ()).is_some()
    }

    /// The holder of `key`, if it is [`labelled`](crate::KeyedGuard::labelled).
    pub fn labels<Q>(&self, key: &Q) -> Vec<HolderLabel>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.table.labels(key)
    }
}

impl<K, V, S: Default> Default for KeyedMap<K, V, S> {
    fn default() -> Self {
        Self::with_hasher(S::default())
    }
}

impl<K, V, S> fmt::Debug for KeyedMap<K, V, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedMap").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl<K, V, S> Handle<V> for KeyedMap<K, V, S> {
    type Key = K;
    type Hasher = S;

    #[inline(always)]
    fn table(&self) -> &LaneTable<K, S, V> {
        &self.table
    }
}

/// Holds one key of a [`KeyedMap`], and dereferences to its `Option<V>`. Whatever that is when the
/// guard is dropped stays in the map.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct KeyedMapGuard<'a, K, V, S = DefaultHashBuilder>(LaneClaim<&'a KeyedMap<K, V, S>, V>);

/// A [`KeyedMapGuard`] that keeps its map alive.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct OwnedKeyedMapGuard<K, V, S = DefaultHashBuilder>(LaneClaim<Arc<KeyedMap<K, V, S>>, V>);

macro_rules! map_guard {
    ($name:ident <$($parameter:tt),+>) => {
        guard!(without Debug: $name<$($parameter),+>, 0);

        impl<$($parameter),+> Deref for $name<$($parameter),+> {
            type Target = Option<V>;

            #[inline]
            fn deref(&self) -> &Option<V> {
                self.0.value()
            }
        }

        impl<$($parameter),+> DerefMut for $name<$($parameter),+> {
            #[inline]
            fn deref_mut(&mut self) -> &mut Option<V> {
                self.0.value_mut()
            }
        }

        impl<$($parameter),+> fmt::Debug for $name<$($parameter),+>
        where
            V: fmt::Debug,
        {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.value().fmt(f)
            }
        }

        // The value moves with the guard, and is never pinned.
        impl<$($parameter),+> Unpin for $name<$($parameter),+> {}
    };
}

map_guard!(KeyedMapGuard<'a, K, V, S>);
map_guard!(OwnedKeyedMapGuard<K, V, S>);
