//! The two ways to name a key: by giving it away, or by lending it.

use std::borrow::Borrow;
use std::hash::Hash;

/// Finds the lane of a `K`, and becomes its key if there is none.
pub(super) trait Probe<K>: Hash {
    fn matches(&self, key: &K) -> bool;
    fn into_key(self) -> K;
}

#[derive(Hash)]
pub(super) struct ByValue<K>(pub(super) K);

impl<K: Hash + Eq> Probe<K> for ByValue<K> {
    #[inline(always)]
    fn matches(&self, key: &K) -> bool {
        self.0 == *key
    }

    #[inline(always)]
    fn into_key(self) -> K {
        self.0
    }
}

impl<K: Borrow<Q>, Q: Hash + Eq + ToOwned<Owned = K> + ?Sized> Probe<K> for &Q {
    #[inline(always)]
    fn matches(&self, key: &K) -> bool {
        *self == key.borrow()
    }

    #[inline(always)]
    fn into_key(self) -> K {
        self.to_owned()
    }
}
