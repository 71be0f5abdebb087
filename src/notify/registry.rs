//! The keys that somebody listens to, each with its listeners' wakers.
//!
//! A key is in the table exactly while it has a subscription. A notification wakes the subscribers and
//! leaves them subscribed. Under the mutex keys are only compared and cloned, and wakers only cloned.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::mem;
use std::sync::{Arc, Weak};
use std::task::Waker;

use crate::DefaultHashBuilder;
use crate::collections::addressed_map::{Address, AddressedMap};
use crate::collections::wait_list::{WaitList, WaiterId, Wakeups};
use crate::sync::Mutex;

#[cfg(feature = "queue")]
use super::recent::Recent;

pub(super) struct Registry<K> {
    pub(super) hasher: DefaultHashBuilder,
    pub(super) table: Mutex<Table<K>>,
}

pub(super) struct Table<K> {
    pub(super) keys: AddressedMap<K, Listeners>,
    #[cfg(feature = "queue")]
    pub(super) recent: Recent,
}

#[derive(Default)]
pub(super) struct Listeners {
    pub(super) wakers: WaitList<Waker>,
    /// How often the key has been notified since it entered the table.
    pub(super) notifications: u64,
}

impl<K> Registry<K> {
    pub(super) fn new() -> Self {
        let table = Table {
            keys: AddressedMap::new(),
            #[cfg(feature = "queue")]
            recent: Recent::default(),
        };
        Self { hasher: DefaultHashBuilder::default(), table: Mutex::new(table) }
    }

    pub(super) fn len(&self) -> usize {
        self.table.lock().keys.len()
    }

    pub(super) fn notify<Q: Hash + Eq + ?Sized>(&self, key: &Q)
    where
        K: Borrow<Q>,
    {
        let (hash, mut wakeups) = (self.hasher.hash_one(key), Wakeups::default());
        let table = &mut *self.table.lock();
        #[cfg(feature = "queue")]
        table.recent.record(hash);
        if let Some((_, listeners)) = table.keys.find(hash, |known| known.borrow() == key) {
            listeners.notifications += 1;
            wakeups.extend(listeners.wakers.len(), listeners.wakers.iter().cloned());
        }
    }
}

impl<K: Eq> Table<K> {
    /// Takes the key if it is new. The caller then has to subscribe to it.
    pub(super) fn enter(&mut self, hash: u64, key: &mut Option<K>) -> Address {
        match self.keys.find(hash, |known| key.as_ref() == Some(known)) {
            Some((address, _)) => address,
            None => {
                self.keys.insert(hash, key.take().expect("a key enters once"), Listeners::default())
            }
        }
    }
}

/// One listener's entry in the registry. It does not keep the notifier alive.
pub(super) struct Subscription<K> {
    pub(super) registry: Weak<Registry<K>>,
    pub(super) address: Address,
    pub(super) id: WaiterId,
}

impl<K: Hash + Eq> Subscription<K> {
    /// Subscribes with a waker that does nothing. A key that was not stored is returned, for the caller to drop
    /// once it owns the subscription. A panic in the key's `Drop` then cannot leak the subscription.
    pub(super) fn new(registry: &Arc<Registry<K>>, key: K) -> (Self, Option<K>) {
        let (hash, mut key) = (registry.hasher.hash_one(&key), Some(key));
        let mut table = registry.table.lock();
        let address = table.enter(hash, &mut key);
        let id = table.keys[address].wakers.push_back(Waker::noop().clone());
        drop(table);
        (Self { registry: Arc::downgrade(registry), address, id }, key)
    }
}

impl<K> Subscription<K> {
    pub(super) fn set_waker(&self, waker: &Waker) {
        let Some(registry) = self.registry.upgrade() else { return };
        let mut waker = waker.clone();
        let mut table = registry.table.lock();
        let stored = table.keys[self.address].wakers.get_mut(self.id);
        mem::swap(stored.expect("a subscriber stays in its list"), &mut waker);
    }
}

impl<K> Drop for Subscription<K> {
    fn drop(&mut self) {
        let Some(registry) = self.registry.upgrade() else { return };
        let (_waker, _key);
        let keys = &mut registry.table.lock().keys;
        _waker = keys[self.address].wakers.remove(self.id);
        _key = keys.remove_if(self.address, |listeners| listeners.wakers.is_empty());
    }
}
