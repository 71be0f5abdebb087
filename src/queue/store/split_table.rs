//! A hash table that never pauses for long, and gives its memory back.

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use crate::collections::shrink::smaller_capacity;

const PARTS: usize = 64;

/// Far enough apart that a table of a steady size keeps its form.
const SPLIT_AT: usize = 4096;
const JOIN_AT: usize = SPLIT_AT / 8;

/// One table while it is small. When large it is in parts, each of which grows and shrinks alone.
///
/// `hash_of` must give the hash under which a value was stored.
pub(crate) struct SplitTable<T> {
    /// None before the first value, then one or `PARTS`.
    parts: Vec<HashTable<T>>,
    len: usize,
}

impl<T> Default for SplitTable<T> {
    fn default() -> Self {
        Self { parts: Vec::new(), len: 0 }
    }
}

impl<T> SplitTable<T> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn find(&self, hash: u64, is_wanted: impl Fn(&T) -> bool) -> Option<&T> {
        self.parts.get(self.part_of(hash))?.find(hash, is_wanted)
    }

    #[inline]
    pub(crate) fn find_mut(&mut self, hash: u64, is_wanted: impl Fn(&T) -> bool) -> Option<&mut T> {
        let part = self.part_of(hash);
        self.parts.get_mut(part)?.find_mut(hash, is_wanted)
    }

    pub(crate) fn find_or_insert(
        &mut self,
        hash: u64,
        is_wanted: impl Fn(&T) -> bool,
        make: impl FnOnce() -> T,
        hash_of: impl Fn(&T) -> u64,
    ) -> &mut T {
        match self.parts.len() {
            0 => self.divide(1, &hash_of),
            1 if self.len >= SPLIT_AT => self.divide(PARTS, &hash_of),
            _ => {}
        }
        let part = self.part_of(hash);
        let entry = self.parts[part].entry(hash, is_wanted, hash_of);
        self.len += usize::from(matches!(entry, Entry::Vacant(_)));
        entry.or_insert_with(make).into_mut()
    }

    pub(crate) fn remove(
        &mut self,
        hash: u64,
        is_wanted: impl Fn(&T) -> bool,
        hash_of: impl Fn(&T) -> u64,
    ) -> Option<T> {
        let part = self.part_of(hash);
        let part = self.parts.get_mut(part)?;
        let (value, _) = part.find_entry(hash, is_wanted).ok()?.remove();
        self.len -= 1;
        if let Some(capacity) = smaller_capacity(part.len(), part.num_buckets()) {
            part.shrink_to(capacity, &hash_of);
        }
        if self.parts.len() > 1 && self.len <= JOIN_AT {
            self.divide(1, hash_of);
        }
        Some(value)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.parts.iter().flatten()
    }

    pub(crate) fn into_values(self) -> impl Iterator<Item = T> {
        self.parts.into_iter().flatten()
    }

    /// From the middle of the hash, because hashbrown reads both of its ends.
    #[inline]
    fn part_of(&self, hash: u64) -> usize {
        (hash >> 32) as usize & self.parts.len().saturating_sub(1)
    }

    #[cold]
    fn divide(&mut self, parts: usize, hash_of: impl Fn(&T) -> u64) {
        let empty = (0..parts).map(|_| HashTable::with_capacity(self.len / parts)).collect();
        for value in std::mem::replace(&mut self.parts, empty).into_iter().flatten() {
            let hash = hash_of(&value);
            let part = self.part_of(hash);
            self.parts[part].insert_unique(hash, value, &hash_of);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::super::id_map::widen;
    use super::*;

    #[test]
    fn no_call_rehashes_more_than_a_fraction_of_a_large_table() {
        const LEN: u32 = 100_000;
        let rehashed = Cell::new(0);
        let hash_of = |&value: &u32| {
            rehashed.set(rehashed.get() + 1);
            widen(value)
        };
        let mut table = SplitTable::default();
        for value in 0..LEN {
            table.find_or_insert(widen(value), |&other| other == value, || value, hash_of);
            assert!(rehashed.take() <= 2 * SPLIT_AT);
        }
        assert_eq!((table.len(), table.iter().count()), (LEN as usize, LEN as usize));
        for value in 0..LEN {
            let is_wanted = |&other: &u32| other == value;
            assert_eq!(table.find(widen(value), is_wanted), Some(&value));
            assert_eq!(table.remove(widen(value), is_wanted, hash_of), Some(value));
            assert!(rehashed.take() <= 2 * JOIN_AT);
        }
        assert_eq!((table.len(), table.parts.len()), (0, 1));
    }
}
