//! `KeyedMap` and its peers, behind one interface. Every value is a counter.

use std::hash::Hash;

use keylane::KeyedMap;
use lockable::{AsyncLimit, LockableHashMap, SyncLimit};
use lockmap::LockMap;

/// Keys are lent, so a contender pays for a copy only if it needs one.
pub trait Key: Hash + Eq + Clone + Send + Sync + 'static {
    /// Its `entry_by_ref` does not take a `u64`, and its `entry` would copy a `String`.
    fn in_lockmap<'a>(&self, map: &'a LockMap<Self, u64>) -> lockmap::Entry<'a, Self, u64>;
}

impl Key for u64 {
    #[inline]
    fn in_lockmap<'a>(&self, map: &'a LockMap<Self, u64>) -> lockmap::Entry<'a, Self, u64> {
        map.entry(*self)
    }
}

impl Key for String {
    #[inline]
    fn in_lockmap<'a>(&self, map: &'a LockMap<Self, u64>) -> lockmap::Entry<'a, Self, u64> {
        map.entry_by_ref(self.as_str())
    }
}

pub trait Map<K>: Send + Sync + 'static {
    /// Locks the key, adds one to its value or makes that, and unlocks.
    fn blocking_add_one(&self, key: &K);

    #[allow(dead_code, reason = "only `lock_memory` removes values")]
    fn remove(&self, key: &K);
}

pub trait AsyncMap<K>: Map<K> {
    fn add_one(&self, key: &K) -> impl Future<Output = ()> + Send;
}

impl<K: Key> Map<K> for KeyedMap<K, u64> {
    #[inline]
    fn blocking_add_one(&self, key: &K) {
        *self.blocking_lock_ref(key).get_or_insert(0) += 1;
    }

    fn remove(&self, key: &K) {
        *self.blocking_lock_ref(key) = None;
    }
}

impl<K: Key> AsyncMap<K> for KeyedMap<K, u64> {
    async fn add_one(&self, key: &K) {
        *self.lock_ref(key).await.get_or_insert(0) += 1;
    }
}

impl<K: Key> Map<K> for LockableHashMap<K, u64> {
    fn blocking_add_one(&self, key: &K) {
        let Ok(mut guard) = self.blocking_lock(key.clone(), SyncLimit::no_limit());
        *guard.value_or_insert(0) += 1;
    }

    fn remove(&self, key: &K) {
        let Ok(mut guard) = self.blocking_lock(key.clone(), SyncLimit::no_limit());
        guard.remove();
    }
}

impl<K: Key> AsyncMap<K> for LockableHashMap<K, u64> {
    async fn add_one(&self, key: &K) {
        let Ok(mut guard) = self.async_lock(key.clone(), AsyncLimit::no_limit()).await;
        *guard.value_or_insert(0) += 1;
    }
}

impl<K: Key> Map<K> for LockMap<K, u64> {
    #[inline]
    fn blocking_add_one(&self, key: &K) {
        *key.in_lockmap(self).get_mut().get_or_insert(0) += 1;
    }

    fn remove(&self, key: &K) {
        key.in_lockmap(self).remove();
    }
}
