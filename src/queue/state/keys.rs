//! The entries, stored densely and found by key.

use std::borrow::Borrow;
use std::ops::{Index, IndexMut};

use hashbrown::HashTable;

use super::entry::{Activity, Entry, Extra, Id, NO_ID, Spot};
use super::id_map::{IdMap, widen};
use crate::shrink::smaller_capacity;

/// The index is split in parts, so that growing or shrinking rehashes a fraction of the keys.
const PART_BITS: u32 = 6;
const PARTS: usize = 1 << PART_BITS;

/// The last entry fills the gap that a key leaves, so memory follows the live keys without a
/// pass to compact it.
pub(super) struct Keys<K> {
    entries: Vec<Entry<K>>,
    index: Box<[HashTable<Id>; PARTS]>,
    extras: IdMap<Extra>,
    /// How many entries there are of each activity in each spot.
    census: [[usize; 6]; 3],
}

/// A large array grows by a quarter, since doubling could leave half of the queue's heap unused.
#[inline(always)]
pub(super) fn push_sparingly<T>(array: &mut Vec<T>, value: T) {
    const LARGE: usize = 1 << 17;
    if array.len() == array.capacity() && array.len() >= LARGE {
        array.reserve_exact(array.len() / 4);
    }
    array.push(value);
}

#[inline]
fn part(hash: u32) -> usize {
    (hash >> (u32::BITS - PART_BITS)) as usize
}

impl<K> Keys<K> {
    pub(super) fn new() -> Self {
        Self {
            entries: Vec::new(),
            index: Box::new([const { HashTable::new() }; PARTS]),
            extras: IdMap::default(),
            census: Default::default(),
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Id, &Entry<K>)> {
        (0..).zip(&self.entries)
    }

    pub(super) fn count(&self, activity: Activity, spots: &[Spot]) -> usize {
        spots.iter().map(|&spot| self.census[activity as usize][spot as usize]).sum()
    }

    #[inline]
    pub(super) fn find<Q>(&self, hash: u32, key: &Q) -> Option<Id>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let same = |&id: &Id| self[id].hash == hash && self[id].key.borrow() == key;
        self.index[part(hash)].find(widen(hash), same).copied()
    }

    /// The entry's key must not be present.
    #[inline(always)]
    pub(super) fn insert(&mut self, entry: Entry<K>) -> Id {
        assert!(self.len() < NO_ID as usize, "a work queue holds fewer than 2^32 keys");
        let id = self.len() as Id;
        let Entry { hash, activity, spot, .. } = entry;
        self.census[activity as usize][spot as usize] += 1;
        let entries = &mut self.entries;
        push_sparingly(entries, entry);
        self.index[part(hash)]
            .insert_unique(widen(hash), id, |&id| widen(entries[id as usize].hash));
        id
    }

    /// Takes out a key to which nothing refers any more. If that moved another entry to `id`,
    /// also returns the id which that entry had.
    #[inline(always)]
    pub(super) fn remove(&mut self, id: Id) -> (K, Option<Id>) {
        let Entry { key, hash, activity, spot, .. } = self.entries.swap_remove(id as usize);
        self.census[activity as usize][spot as usize] -= 1;
        if let Ok(indexed) = self.index[part(hash)].find_entry(widen(hash), |&other| other == id) {
            indexed.remove();
        }

        let last = self.len() as Id;
        let moved = self.entries.get(id as usize).map(|moved| {
            let index = &mut self.index[part(moved.hash)];
            *index.find_mut(widen(moved.hash), |&other| other == last).expect("indexed") = id;
            if moved.has_extra {
                self.extras.rename(last, id);
            }
            last
        });

        let index = &mut self.index[part(hash)];
        if let Some(capacity) = smaller_capacity(index.len(), index.num_buckets()) {
            index.shrink_to(capacity, |&id| widen(self.entries[id as usize].hash));
        }
        if let Some(capacity) = smaller_capacity(self.entries.len(), self.entries.capacity()) {
            self.entries.shrink_to(capacity);
        }
        (key, moved)
    }

    #[inline(always)]
    pub(super) fn set(&mut self, id: Id, activity: Activity, spot: Spot) -> &mut Entry<K> {
        let entry = &mut self.entries[id as usize];
        self.census[entry.activity as usize][entry.spot as usize] -= 1;
        self.census[activity as usize][spot as usize] += 1;
        (entry.activity, entry.spot) = (activity, spot);
        entry
    }

    #[inline(always)]
    pub(super) fn set_spot(&mut self, id: Id, spot: Spot) {
        self.set(id, self[id].activity, spot);
    }

    pub(super) fn set_activity(&mut self, id: Id, activity: Activity) {
        self.set(id, activity, self[id].spot);
    }

    #[inline]
    pub(super) fn extra(&self, id: Id) -> &Extra {
        if self[id].has_extra { &self.extras[id] } else { &Extra::NONE }
    }

    /// Stores the extra only for as long as it says something.
    pub(super) fn edit_extra<R>(&mut self, id: Id, edit: impl FnOnce(&mut Extra) -> R) -> R {
        let extra = self.extras.get_or_insert(id, || Extra::NONE);
        let result = edit(extra);
        let has_extra = *extra != Extra::NONE;
        if !has_extra {
            self.extras.remove(id);
        }
        self[id].has_extra = has_extra;
        result
    }

    pub(super) fn check_invariants(&self) {
        let mut census = [[0; 6]; 3];
        for (id, entry) in self.iter() {
            census[entry.activity as usize][entry.spot as usize] += 1;
            let indexed = self.index[part(entry.hash)].find(widen(entry.hash), |&at| at == id);
            assert!(indexed.is_some(), "an entry is missing from the index");
            assert_eq!(entry.has_extra, *self.extra(id) != Extra::NONE, "an empty extra is kept");
        }
        assert_eq!(census, self.census);
        assert_eq!(self.index.iter().map(HashTable::len).sum::<usize>(), self.len());
        assert_eq!(self.iter().filter(|(_, entry)| entry.has_extra).count(), self.extras.len());
    }
}

impl<K> Index<Id> for Keys<K> {
    type Output = Entry<K>;

    #[inline]
    fn index(&self, id: Id) -> &Entry<K> {
        &self.entries[id as usize]
    }
}

impl<K> IndexMut<Id> for Keys<K> {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut Entry<K> {
        &mut self.entries[id as usize]
    }
}
