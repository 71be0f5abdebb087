//! A map that is given each key's hash, and whose memory follows its length.

use std::borrow::Borrow;

use hashbrown::HashTable;

use crate::collections::shrink::smaller_capacity;

/// With this many buckets each, the 64 tables of a lock take more than a megabyte.
const LARGE: usize = 512;

/// Hashes are stored, so only a look-up by key runs user code: its `Eq`. Removed keys are handed
/// back, to be dropped once the caller has left its mutex.
pub(crate) struct HashedMap<K, V> {
    entries: HashTable<Entry<K, V>>,
}

pub(crate) struct Entry<K, V> {
    pub(crate) hash: u64,
    pub(crate) key: K,
    pub(crate) value: V,
}

/// Where an entry is, until the next insertion or removal.
#[derive(Clone, Copy)]
pub(crate) struct Position(usize);

impl<K, V> Default for HashedMap<K, V> {
    fn default() -> Self {
        Self { entries: HashTable::new() }
    }
}

impl<K, V> HashedMap<K, V> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.entries.iter().map(|entry| (&entry.key, &entry.value))
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &Entry<K, V>> {
        self.entries.iter()
    }

    /// The entries in `count` buckets from `first` on, or `None` past the end. A scan that goes by
    /// this misses or repeats entries if the table is resized meanwhile.
    pub(crate) fn part(
        &self,
        first: usize,
        count: usize,
    ) -> Option<impl Iterator<Item = (&K, &V)>> {
        let entries = (first..first + count).filter_map(|at| self.entries.get_bucket(at));
        (first < self.entries.num_buckets()).then(|| entries.map(|it| (&it.key, &it.value)))
    }

    #[inline]
    pub(crate) fn entry(&self, at: Position) -> &Entry<K, V> {
        self.entries.get_bucket(at.0).unwrap_or_else(|| stale_position())
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.entries.iter_mut().map(|entry| &mut entry.value)
    }

    #[inline]
    pub(crate) fn find<Q: Eq + ?Sized>(&self, hash: u64, key: &Q) -> Option<Position>
    where
        K: Borrow<Q>,
    {
        self.find_by(hash, |entry| entry.key.borrow() == key)
    }

    #[inline(always)]
    pub(crate) fn find_by(
        &self,
        hash: u64,
        wanted: impl Fn(&Entry<K, V>) -> bool,
    ) -> Option<Position> {
        self.entries.find_bucket_index(hash, wanted).map(Position)
    }

    /// As `find_by` and then an index, without the way from an address to a position and back.
    #[inline(always)]
    pub(crate) fn value_by(
        &mut self,
        hash: u64,
        wanted: impl Fn(&Entry<K, V>) -> bool,
    ) -> Option<&mut V> {
        Some(&mut self.entries.find_mut(hash, wanted)?.value)
    }

    /// In a large table, the entry at which a look-up of `hash` will most likely end, or end next to.
    #[inline(always)]
    pub(crate) fn likely_entry(&self, hash: u64) -> Option<&Entry<K, V>> {
        let buckets = Some(self.entries.num_buckets()).filter(|&buckets| buckets >= LARGE)?;
        self.entries.get_bucket(hash as usize & (buckets - 1))
    }

    /// Finds an entry by its hash and value, for a caller that has no key.
    pub(crate) fn find_by_value(&self, hash: u64, wanted: impl Fn(&V) -> bool) -> Option<Position> {
        self.find_by(hash, |entry| entry.hash == hash && wanted(&entry.value))
    }

    /// The key must not be in the table.
    #[inline(always)]
    pub(crate) fn insert(&mut self, hash: u64, key: K, value: V) -> Position {
        let entry = Entry { hash, key, value };
        Position(self.entries.insert_unique(hash, entry, |entry| entry.hash).bucket_index())
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, at: Position) -> (K, V) {
        let Ok(occupied) = self.entries.get_bucket_entry(at.0) else { stale_position() };
        let (entry, _) = occupied.remove();
        self.shrink();
        (entry.key, entry.value)
    }

    /// Moves the keys of the unwanted entries to `removed`.
    pub(crate) fn remove_if(
        &mut self,
        removed: &mut Vec<K>,
        mut unwanted: impl FnMut(&mut V) -> bool,
    ) {
        let entries = self.entries.extract_if(|entry| unwanted(&mut entry.value));
        removed.extend(entries.map(|entry| entry.key));
        self.shrink();
    }

    #[inline]
    fn shrink(&mut self) {
        // `capacity` leaves out the tombstones of removed entries, which take memory all the same.
        if let Some(capacity) = smaller_capacity(self.len(), self.entries.num_buckets()) {
            self.shrink_to(capacity);
        }
    }

    #[cold]
    fn shrink_to(&mut self, capacity: usize) {
        self.entries.shrink_to(capacity, |entry| entry.hash);
    }
}

impl<K, V> std::ops::Index<Position> for HashedMap<K, V> {
    type Output = V;

    #[inline]
    fn index(&self, at: Position) -> &V {
        &self.entry(at).value
    }
}

impl<K, V> std::ops::IndexMut<Position> for HashedMap<K, V> {
    #[inline]
    fn index_mut(&mut self, at: Position) -> &mut V {
        &mut self.entries.get_bucket_mut(at.0).unwrap_or_else(|| stale_position()).value
    }
}

#[cold]
fn stale_position() -> ! {
    unreachable!("a position was kept across an insertion or a removal")
}
