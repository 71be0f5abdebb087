//! What locking a [`KeyedMap`] returns.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::KeyedMap;
use crate::DefaultHashBuilder;
use crate::lock::claim::LaneClaim;
use crate::lock::label::guard;

/// Holds one key of a [`KeyedMap`], and dereferences to its `Option<V>`. Whatever that is when the
/// guard is dropped stays in the map.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct KeyedMapGuard<'a, K, V, S = DefaultHashBuilder>(
    pub(super) LaneClaim<&'a KeyedMap<K, V, S>, V>,
);

/// A [`KeyedMapGuard`] that keeps its map alive.
#[must_use = "the key is released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct OwnedKeyedMapGuard<K, V, S = DefaultHashBuilder>(
    pub(super) LaneClaim<Arc<KeyedMap<K, V, S>>, V>,
);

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
