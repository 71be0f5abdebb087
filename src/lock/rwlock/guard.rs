//! What locking a [`KeyedRwLock`] returns.

use std::fmt;
use std::sync::Arc;

use super::{KeyedRwLock, READ};
use crate::DefaultHashBuilder;
use crate::lock::claim::Claim;

/// Shares one key of a [`KeyedRwLock`] with other readers until it is dropped.
#[must_use = "the key is released as soon as this is dropped"]
pub struct KeyedRwLockReadGuard<'a, K, S = DefaultHashBuilder> {
    pub(super) _claim: Claim<&'a KeyedRwLock<K, S>>,
}

/// A [`KeyedRwLockReadGuard`] that keeps its lock alive.
#[must_use = "the key is released as soon as this is dropped"]
pub struct OwnedKeyedRwLockReadGuard<K, S = DefaultHashBuilder> {
    pub(super) _claim: Claim<Arc<KeyedRwLock<K, S>>>,
}

/// Holds one key of a [`KeyedRwLock`] alone until it is dropped.
#[must_use = "the key is released as soon as this is dropped"]
pub struct KeyedRwLockWriteGuard<'a, K, S = DefaultHashBuilder> {
    pub(super) claim: Claim<&'a KeyedRwLock<K, S>>,
}

impl<'a, K, S> KeyedRwLockWriteGuard<'a, K, S> {
    /// Becomes a reader, with no moment in which a writer could get in.
    ///
    /// The readers at the front of the line go in too. Those behind a waiting writer stay there.
    pub fn downgrade(self) -> KeyedRwLockReadGuard<'a, K, S> {
        KeyedRwLockReadGuard { _claim: self.claim.downgrade(READ) }
    }
}

/// A [`KeyedRwLockWriteGuard`] that keeps its lock alive.
#[must_use = "the key is released as soon as this is dropped"]
pub struct OwnedKeyedRwLockWriteGuard<K, S = DefaultHashBuilder> {
    pub(super) claim: Claim<Arc<KeyedRwLock<K, S>>>,
}

impl<K, S> OwnedKeyedRwLockWriteGuard<K, S> {
    /// Becomes a reader, as [`KeyedRwLockWriteGuard::downgrade`] does.
    pub fn downgrade(self) -> OwnedKeyedRwLockReadGuard<K, S> {
        OwnedKeyedRwLockReadGuard { _claim: self.claim.downgrade(READ) }
    }
}

impl<K, S> fmt::Debug for KeyedRwLockReadGuard<'_, K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedRwLockReadGuard").finish_non_exhaustive()
    }
}

impl<K, S> fmt::Debug for OwnedKeyedRwLockReadGuard<K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnedKeyedRwLockReadGuard").finish_non_exhaustive()
    }
}

impl<K, S> fmt::Debug for KeyedRwLockWriteGuard<'_, K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedRwLockWriteGuard").finish_non_exhaustive()
    }
}

impl<K, S> fmt::Debug for OwnedKeyedRwLockWriteGuard<K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnedKeyedRwLockWriteGuard").finish_non_exhaustive()
    }
}
