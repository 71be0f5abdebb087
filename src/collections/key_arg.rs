//! A key that a call was given, by value or by reference, and which keys may be recycled.

use std::any::type_name;
use std::borrow::Borrow;
use std::hash::{Hash, Hasher};

/// The length in bytes up to which a key's buffer is kept for the next key.
const LONGEST_RECYCLED: usize = 128;

/// Whether a `K` may be kept after its last use, so that the next key can reuse its buffer.
///
/// Only a `String` may. Any other type might own a resource or have a `Drop` that its user waits for.
/// A key need not be `'static`, so it has no `TypeId`, and the names are compared instead. The optimiser
/// makes a constant of that.
#[inline(always)]
pub(crate) fn is_recyclable_type<K>() -> bool {
    type_name::<K>() == type_name::<String>()
}

/// Looks up a `K`, and is turned into one only if it has to be stored.
pub(crate) trait KeyArg<K>: Hash + Sized {
    fn matches(&self, key: &K) -> bool;
    fn into_key(self) -> K;

    /// Whether the stored copy may be kept for its buffer. Ask before taking a mutex.
    #[inline(always)]
    fn is_recyclable(&self) -> bool {
        false
    }

    /// As `into_key`, but into the buffer of a key that is no longer in use.
    #[inline(always)]
    fn overwrite(self, spare: &mut K) {
        *spare = self.into_key();
    }
}

#[derive(Hash)]
pub(crate) struct ByValue<K>(pub(crate) K);

impl<K: Hash + Eq> KeyArg<K> for ByValue<K> {
    #[inline(always)]
    fn matches(&self, key: &K) -> bool {
        self.0 == *key
    }

    #[inline(always)]
    fn into_key(self) -> K {
        self.0
    }
}

/// A borrowed key whose owned form is the stored type itself, which lets it be copied into a spare key.
#[derive(Hash)]
pub(crate) struct ByRef<'a, Q: ?Sized>(pub(crate) &'a Q);

impl<K: Borrow<Q>, Q: Hash + Eq + ToOwned<Owned = K> + ?Sized> KeyArg<K> for ByRef<'_, Q> {
    #[inline(always)]
    fn matches(&self, key: &K) -> bool {
        self.0 == key.borrow()
    }

    #[inline(always)]
    fn into_key(self) -> K {
        self.0.to_owned()
    }

    #[inline(always)]
    fn is_recyclable(&self) -> bool {
        is_recyclable_type::<K>() && ByteCount::of(self.0) <= LONGEST_RECYCLED
    }

    #[inline(always)]
    fn overwrite(self, spare: &mut K) {
        self.0.clone_into(spare);
    }
}

/// Measures a `str` or a `String` through `Hash`, which is the only view of it that generic code has.
struct ByteCount(usize);

impl ByteCount {
    #[inline(always)]
    fn of(key: &(impl Hash + ?Sized)) -> usize {
        let mut count = Self(0);
        key.hash(&mut count);
        count.0
    }
}

impl Hasher for ByteCount {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        self.0 += bytes.len();
    }

    /// The terminator of a string is no part of its length.
    #[inline(always)]
    fn write_u8(&mut self, _: u8) {}

    fn finish(&self) -> u64 {
        self.0 as u64
    }
}

impl<K: Borrow<Q>, Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized> KeyArg<K> for &Q {
    #[inline(always)]
    fn matches(&self, key: &K) -> bool {
        *self == key.borrow()
    }

    #[inline(always)]
    fn into_key(self) -> K {
        self.to_owned().into()
    }
}
