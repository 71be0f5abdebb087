//! When a collection gives memory back.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::Hash;

pub(crate) trait Shrink {
    /// Shrinks a collection that is less than one eighth full. It leaves room to double, so a
    /// collection that hovers around one size never reallocates.
    fn shrink_if_sparse(&mut self);
}

macro_rules! impl_shrink {
    ($([$($generics:tt)*] $collection:ty),*) => {$(
        impl<$($generics)*> Shrink for $collection {
            fn shrink_if_sparse(&mut self) {
                if self.len() < self.capacity() / 8 {
                    self.shrink_to(self.len() * 2);
                }
            }
        }
    )*};
}

impl_shrink!([K: Hash + Eq, V] HashMap<K, V>, [T: Hash + Eq] HashSet<T>, [T] VecDeque<T>);
