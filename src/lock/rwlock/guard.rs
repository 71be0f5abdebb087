//! What locking a [`KeyedRwLock`] returns.

use std::hash::{BuildHasher, Hash};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::{KeyedRwLock, READ};
use crate::DefaultHashBuilder;
use crate::lock::acquire::AcquireSorted;
use crate::lock::claim::{LaneClaim, LaneClaims};
use crate::lock::label::guard;

/// Shares one key of a [`KeyedRwLock`] with other readers until it is dropped.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct KeyedRwLockReadGuard<'a, K, S = DefaultHashBuilder> {
    pub(super) claim: LaneClaim<&'a KeyedRwLock<K, S>>,
}

/// A [`KeyedRwLockReadGuard`] that keeps its lock alive.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct OwnedKeyedRwLockReadGuard<K, S = DefaultHashBuilder> {
    pub(super) claim: LaneClaim<Arc<KeyedRwLock<K, S>>>,
}

/// Holds one key of a [`KeyedRwLock`] alone until it is dropped.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct KeyedRwLockWriteGuard<'a, K, S = DefaultHashBuilder> {
    pub(super) claim: LaneClaim<&'a KeyedRwLock<K, S>>,
}

impl<'a, K, S> KeyedRwLockWriteGuard<'a, K, S> {
    /// Becomes a reader, with no moment in which a writer could get in.
    ///
    /// The readers at the front of the line go in too. Those behind a waiting writer stay there.
    pub fn downgrade(self) -> KeyedRwLockReadGuard<'a, K, S> {
        KeyedRwLockReadGuard { claim: self.claim.downgrade(READ) }
    }
}

/// A [`KeyedRwLockWriteGuard`] that keeps its lock alive.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct OwnedKeyedRwLockWriteGuard<K, S = DefaultHashBuilder> {
    pub(super) claim: LaneClaim<Arc<KeyedRwLock<K, S>>>,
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
pub struct ReadWriteAll<'a, K, S = DefaultHashBuilder>(
    pub(super) AcquireSorted<&'a KeyedRwLock<K, S>, K>,
);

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
pub struct OwnedReadWriteAll<K, S = DefaultHashBuilder>(
    pub(super) AcquireSorted<Arc<KeyedRwLock<K, S>>, K>,
);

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
