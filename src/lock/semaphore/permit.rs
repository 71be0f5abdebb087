//! What acquiring from a [`KeyedSemaphore`] returns.

use std::hash::{BuildHasher, Hash};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::KeyedSemaphore;
use crate::DefaultHashBuilder;
use crate::lock::acquire::AcquireSorted;
use crate::lock::claim::{LaneClaim, LaneClaims};
use crate::lock::label::guard;

/// Holds permits of one key of a [`KeyedSemaphore`] until it is dropped.
#[must_use = "the permits are released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct KeyedSemaphorePermit<'a, K, S = DefaultHashBuilder>(
    pub(super) LaneClaim<&'a KeyedSemaphore<K, S>>,
);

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
    pub(super) LaneClaim<Arc<KeyedSemaphore<K, S>>>,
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
pub struct AcquireAll<'a, K, S = DefaultHashBuilder>(
    pub(super) AcquireSorted<&'a KeyedSemaphore<K, S>, K>,
);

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
pub struct OwnedAcquireAll<K, S = DefaultHashBuilder>(
    pub(super) AcquireSorted<Arc<KeyedSemaphore<K, S>>, K>,
);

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
