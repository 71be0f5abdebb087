//! The real locks and the map behind one interface.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::FutureExt;
use keylane::{
    KeyedGuard, KeyedMap, KeyedMapGuard, KeyedMutex, KeyedRwLock, KeyedRwLockWriteGuard,
    KeyedSemaphore, LaneInfo, OwnedKeyedMapGuard, OwnedKeyedRwLockWriteGuard,
};

use super::Form::{self, ByRef, ByValue, Owned};
use super::Hashing;

/// It is not `Copy`, so the map can only move it.
type Value = Box<u8>;

pub enum Real {
    Mutex(Arc<KeyedMutex<u8, Hashing>>),
    Map(Arc<KeyedMap<u8, Value, Hashing>>),
    RwLock(Arc<KeyedRwLock<u8, Hashing>>),
    Semaphore(Arc<KeyedSemaphore<u8, Hashing>>),
}

pub enum Guard<'a> {
    Write(KeyedRwLockWriteGuard<'a, u8, Hashing>),
    OwnedWrite(OwnedKeyedRwLockWriteGuard<u8, Hashing>),
    Value(KeyedMapGuard<'a, u8, Value, Hashing>),
    OwnedValue(OwnedKeyedMapGuard<u8, Value, Hashing>),
    /// It owns a guard, and labels that when it is called.
    Other(Box<dyn FnOnce(&str) -> Guard<'a> + 'a>),
}

fn other<'a>(guard: impl KeyedGuard + 'a) -> Guard<'a> {
    Guard::Other(Box::new(move |text| other(guard.labelled(text))))
}

impl Guard<'_> {
    /// Leaves any guard but a writer's as it is, and says which it was.
    pub fn downgrade(self) -> (Self, bool) {
        match self {
            Self::Write(guard) => (other(guard.downgrade()), true),
            Self::OwnedWrite(guard) => (other(guard.downgrade()), true),
            _ => (self, false),
        }
    }

    pub fn labelled(self, text: &str) -> Self {
        match self {
            Self::Write(guard) => Self::Write(guard.labelled(text)),
            Self::OwnedWrite(guard) => Self::OwnedWrite(guard.labelled(text)),
            Self::Value(guard) => Self::Value(guard.labelled(text)),
            Self::OwnedValue(guard) => Self::OwnedValue(guard.labelled(text)),
            Self::Other(label) => label(text),
        }
    }

    /// `None` unless it is a map's.
    pub fn value(&mut self) -> Option<&mut Option<Value>> {
        match self {
            Self::Value(guard) => Some(guard),
            Self::OwnedValue(guard) => Some(guard),
            _ => None,
        }
    }
}

impl Real {
    /// On a read-write lock, one permit is a read and more are a write.
    pub async fn take(&self, key: u8, permits: usize, form: Form) -> Guard<'_> {
        match (self, form, permits) {
            (Self::Mutex(it), ByValue, _) => other(it.lock(key).await),
            (Self::Mutex(it), ByRef, _) => other(it.lock_ref(&key).await),
            (Self::Mutex(it), Owned, _) => other(it.clone().lock_owned(key).await),
            (Self::Map(it), ByValue, _) => Guard::Value(it.lock(key).await),
            (Self::Map(it), ByRef, _) => Guard::Value(it.lock_ref(&key).await),
            (Self::Map(it), Owned, _) => Guard::OwnedValue(it.clone().lock_owned(key).await),
            (Self::RwLock(it), ByValue, 1) => other(it.read(key).await),
            (Self::RwLock(it), ByRef, 1) => other(it.read_ref(&key).await),
            (Self::RwLock(it), Owned, 1) => other(it.clone().read_owned(key).await),
            (Self::RwLock(it), ByValue, _) => Guard::Write(it.write(key).await),
            (Self::RwLock(it), ByRef, _) => Guard::Write(it.write_ref(&key).await),
            (Self::RwLock(it), Owned, _) => Guard::OwnedWrite(it.clone().write_owned(key).await),
            (Self::Semaphore(it), ByValue, 1) => other(it.acquire(key).await),
            (Self::Semaphore(it), ByRef, 1) => other(it.acquire_ref(&key).await),
            (Self::Semaphore(it), Owned, 1) => other(it.clone().acquire_owned(key).await),
            (Self::Semaphore(it), ByValue, n) => other(it.acquire_many(key, n).await.unwrap()),
            (Self::Semaphore(it), ByRef, n) => other(it.acquire_many_ref(&key, n).await.unwrap()),
            (Self::Semaphore(it), Owned, n) => {
                other(it.clone().acquire_many_owned(key, n).await.unwrap())
            }
        }
    }

    pub fn try_take(&self, key: u8, permits: usize, form: Form) -> Option<Guard<'_>> {
        match (self, form, permits) {
            (Self::Mutex(it), ByValue, _) => it.try_lock(key).map(other),
            (Self::Mutex(it), ByRef, _) => it.try_lock_ref(&key).map(other),
            (Self::Mutex(it), Owned, _) => it.clone().try_lock_owned(key).map(other),
            (Self::Map(it), ByValue, _) => it.try_lock(key).map(Guard::Value),
            (Self::Map(it), ByRef, _) => it.try_lock_ref(&key).map(Guard::Value),
            (Self::Map(it), Owned, _) => it.clone().try_lock_owned(key).map(Guard::OwnedValue),
            (Self::RwLock(it), ByValue, 1) => it.try_read(key).map(other),
            (Self::RwLock(it), ByRef, 1) => it.try_read_ref(&key).map(other),
            (Self::RwLock(it), Owned, 1) => it.clone().try_read_owned(key).map(other),
            (Self::RwLock(it), ByValue, _) => it.try_write(key).map(Guard::Write),
            (Self::RwLock(it), ByRef, _) => it.try_write_ref(&key).map(Guard::Write),
            (Self::RwLock(it), Owned, _) => it.clone().try_write_owned(key).map(Guard::OwnedWrite),
            (Self::Semaphore(it), ByValue, 1) => it.try_acquire(key).map(other),
            (Self::Semaphore(it), ByRef, 1) => it.try_acquire_ref(&key).map(other),
            (Self::Semaphore(it), Owned, 1) => it.clone().try_acquire_owned(key).map(other),
            (Self::Semaphore(it), ByValue, n) => it.try_acquire_many(key, n).unwrap().map(other),
            (Self::Semaphore(it), ByRef, n) => it.try_acquire_many_ref(&key, n).unwrap().map(other),
            (Self::Semaphore(it), Owned, n) => {
                it.clone().try_acquire_many_owned(key, n).unwrap().map(other)
            }
        }
    }

    /// Each request is a key and its permits, which only a read-write lock looks at.
    pub async fn take_all(&self, requests: Vec<(u8, usize)>, owned: bool) -> Guard<'_> {
        let keys = requests.iter().map(|&(key, _)| key);
        let (reads, writes) = requests.iter().partition::<Vec<_>, _>(|request| request.1 == 1);
        let [reads, writes] = [reads, writes].map(|it| it.into_iter().map(|&(key, _)| key));
        match (self, owned) {
            (Self::Mutex(it), false) => other(it.lock_all(keys).await),
            (Self::Mutex(it), true) => other(it.clone().lock_all_owned(keys).await),
            (Self::RwLock(it), false) => other(it.read_write_all(reads, writes).await),
            (Self::RwLock(it), true) => other(it.clone().read_write_all_owned(reads, writes).await),
            (Self::Semaphore(it), false) => other(it.acquire_all(keys).await),
            (Self::Semaphore(it), true) => other(it.clone().acquire_all_owned(keys).await),
            (Self::Map(_), _) => unreachable!("a map takes one key at a time"),
        }
    }

    /// Checks the lock's invariants, and returns its `len` and its `lanes`.
    pub fn inspect(&self) -> (usize, Vec<LaneInfo<u8>>) {
        let ((), len, lanes) = match self {
            Self::Mutex(it) => (it.check_invariants(), it.len(), it.lanes()),
            Self::Map(it) => (it.check_invariants(), it.len(), it.lanes()),
            Self::RwLock(it) => (it.check_invariants(), it.len(), it.lanes()),
            Self::Semaphore(it) => (it.check_invariants(), it.len(), it.lanes()),
        };
        (len, lanes)
    }

    /// No key may be held.
    pub fn values(&self) -> BTreeMap<u8, u8> {
        let mut values = BTreeMap::new();
        if let Self::Map(map) = self {
            let visit = map.for_each(|&key, value| assert_eq!(values.insert(key, **value), None));
            visit.now_or_never().expect("no key is held");
        }
        values
    }
}
