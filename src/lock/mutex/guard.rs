//! What locking a [`KeyedMutex`] returns.

use std::hash::{BuildHasher, Hash};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::KeyedMutex;
use crate::DefaultHashBuilder;
use crate::lock::acquire::AcquireSorted;
use crate::lock::claim::{LaneClaim, LaneClaims};
use crate::lock::label::guard;

/// Holds one key of a [`KeyedMutex`] until it is dropped.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct KeyedMutexGuard<'a, K, S = DefaultHashBuilder> {
    pub(super) claim: LaneClaim<&'a KeyedMutex<K, S>>,
}

/// Holds one key of a [`KeyedMutex`] until it is dropped, and keeps the lock alive.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct OwnedKeyedMutexGuard<K, S = DefaultHashBuilder> {
    pub(super) claim: LaneClaim<Arc<KeyedMutex<K, S>>>,
}

/// Holds all the keys of one [`KeyedMutex::lock_all`] until it is dropped.
#[must_use = "the keys are released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct KeyedMutexMultiGuard<'a, K, S = DefaultHashBuilder>(LaneClaims<&'a KeyedMutex<K, S>>);

/// The future of [`KeyedMutex::lock_all`].
#[must_use = "futures do nothing unless polled"]
pub struct LockAll<'a, K, S = DefaultHashBuilder>(
    pub(super) AcquireSorted<&'a KeyedMutex<K, S>, K>,
);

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
pub struct OwnedLockAll<K, S = DefaultHashBuilder>(
    pub(super) AcquireSorted<Arc<KeyedMutex<K, S>>, K>,
);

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
