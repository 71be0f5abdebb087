//! The three real locks behind one interface.

use std::fmt::Debug;
use std::sync::Arc;

use keylane::{
    KeyedMutex, KeyedRwLock, KeyedRwLockWriteGuard, KeyedSemaphore, LaneInfo,
    OwnedKeyedRwLockWriteGuard,
};

use super::{Form, Hashing};

pub enum Real {
    Mutex(Arc<KeyedMutex<u8, Hashing>>),
    RwLock(Arc<KeyedRwLock<u8, Hashing>>),
    Semaphore(Arc<KeyedSemaphore<u8, Hashing>>),
}

pub enum Guard<'a> {
    Write(KeyedRwLockWriteGuard<'a, u8, Hashing>),
    OwnedWrite(OwnedKeyedRwLockWriteGuard<u8, Hashing>),
    Other { _guard: Box<dyn Debug + 'a> },
}

fn other<'a>(guard: impl Debug + 'a) -> Guard<'a> {
    Guard::Other { _guard: Box::new(guard) }
}

impl Guard<'_> {
    /// Leaves any guard but a writer's as it is, and says which it was.
    pub fn downgrade(self) -> (Self, bool) {
        match self {
            Self::Write(guard) => (other(guard.downgrade()), true),
            Self::OwnedWrite(guard) => (other(guard.downgrade()), true),
            Self::Other { .. } => (self, false),
        }
    }
}

impl Real {
    /// On a read-write lock, one permit is a read and more are a write.
    pub async fn take(&self, key: u8, permits: usize, form: Form) -> Guard<'_> {
        use Form::{ByRef, ByValue, Owned};
        match (self, form, permits) {
            (Self::Mutex(it), ByValue, _) => other(it.lock(key).await),
            (Self::Mutex(it), ByRef, _) => other(it.lock_ref(&key).await),
            (Self::Mutex(it), Owned, _) => other(it.clone().lock_owned(key).await),
            (Self::RwLock(it), ByValue, 1) => other(it.read(key).await),
            (Self::RwLock(it), ByRef, 1) => other(it.read_ref(&key).await),
            (Self::RwLock(it), Owned, 1) => other(it.clone().read_owned(key).await),
            (Self::RwLock(it), ByValue, _) => Guard::Write(it.write(key).await),
            (Self::RwLock(it), ByRef, _) => Guard::Write(it.write_ref(&key).await),
            (Self::RwLock(it), Owned, _) => Guard::OwnedWrite(it.clone().write_owned(key).await),
            (Self::Semaphore(it), ByValue, 1) => other(it.acquire(key).await),
            (Self::Semaphore(it), ByRef, 1) => other(it.acquire_ref(&key).await),
            (Self::Semaphore(it), Owned, 1) => other(it.clone().acquire_owned(key).await),
            (Self::Semaphore(it), ByValue, n) => other(it.acquire_many(key, n).await),
            (Self::Semaphore(it), ByRef, n) => other(it.acquire_many_ref(&key, n).await),
            (Self::Semaphore(it), Owned, n) => other(it.clone().acquire_many_owned(key, n).await),
        }
    }

    pub fn try_take(&self, key: u8, permits: usize, owned: bool) -> Option<Guard<'_>> {
        match (self, owned, permits) {
            (Self::Mutex(it), false, _) => it.try_lock(key).map(other),
            (Self::Mutex(it), true, _) => it.clone().try_lock_owned(key).map(other),
            (Self::RwLock(it), false, 1) => it.try_read(key).map(other),
            (Self::RwLock(it), true, 1) => it.clone().try_read_owned(key).map(other),
            (Self::RwLock(it), false, _) => it.try_write(key).map(Guard::Write),
            (Self::RwLock(it), true, _) => it.clone().try_write_owned(key).map(Guard::OwnedWrite),
            (Self::Semaphore(it), false, 1) => it.try_acquire(key).map(other),
            (Self::Semaphore(it), true, 1) => it.clone().try_acquire_owned(key).map(other),
            (Self::Semaphore(it), false, n) => it.try_acquire_many(key, n).unwrap().map(other),
            (Self::Semaphore(it), true, n) => {
                it.clone().try_acquire_many_owned(key, n).unwrap().map(other)
            }
        }
    }

    pub async fn take_all(&self, keys: Vec<u8>) -> Guard<'_> {
        match self {
            Self::Mutex(it) => other(it.lock_all(keys).await),
            Self::Semaphore(it) => other(it.acquire_all(keys).await),
            Self::RwLock(_) => unreachable!("a read-write lock takes one key at a time"),
        }
    }

    /// Checks the lock's invariants, and returns its `len` and its `lanes`.
    pub fn inspect(&self) -> (usize, Vec<LaneInfo<u8>>) {
        let ((), len, lanes) = match self {
            Self::Mutex(it) => (it.check_invariants(), it.len(), it.lanes()),
            Self::RwLock(it) => (it.check_invariants(), it.len(), it.lanes()),
            Self::Semaphore(it) => (it.check_invariants(), it.len(), it.lanes()),
        };
        (len, lanes)
    }
}
