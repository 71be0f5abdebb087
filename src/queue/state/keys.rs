//! The entries, stored densely and found by key.

use std::borrow::Borrow;
use std::ops::{Index, IndexMut};

use super::entry::{Activity, Entry, Extra, Id, Spot};
use super::hash_index::HashIndex;
use super::id_map::IdMap;
use super::ring::Ring;

pub(super) struct Keys<K> {
    entries: Ring<Entry<K>>,
    index: HashIndex,
    extras: IdMap<Extra>,
    /// How many entries there are of each activity in each spot.
    census: [[usize; 6]; 3],
}

impl<K> Keys<K> {
    pub(super) fn new() -> Self {
        Self {
            entries: Ring::new(),
            index: HashIndex::new(),
            extras: IdMap::default(),
            census: Default::default(),
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Id, &Entry<K>)> {
        self.entries.iter()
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
        let same = |entry: &Entry<K>| entry.hash == hash && entry.key.borrow() == key;
        self.index.find(hash, |id| self.entries.contains(id) && same(&self[id]))
    }

    /// The entry's key must not be present.
    #[inline(always)]
    pub(super) fn insert(&mut self, entry: Entry<K>) -> Id {
        let Entry { hash, activity, spot, .. } = entry;
        let id = self.entries.push(entry);
        self.index.insert(hash, id, &self.entries);
        self.census[activity as usize][spot as usize] += 1;
        id
    }

    /// Takes out a key to which nothing refers any more. If that moved another entry to `id`,
    /// also returns the id which that entry had.
    #[inline(always)]
    pub(super) fn remove(&mut self, id: Id) -> (K, Option<Id>) {
        let (Entry { key, hash, activity, spot, .. }, moved) = self.entries.remove(id);
        self.census[activity as usize][spot as usize] -= 1;
        if let Some(from) = moved {
            self.index.erase(hash, id);
            self.index.follow(self[id].hash, from, id);
            if self[id].has_extra {
                self.extras.rename(from, id);
            }
        }
        self.index.shrink(&self.entries);
        (key, moved)
    }

    #[inline(always)]
    pub(super) fn set(&mut self, id: Id, activity: Activity, spot: Spot) -> &mut Entry<K> {
        let entry = &mut self.entries[id];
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
            assert_eq!(entry.has_extra, *self.extra(id) != Extra::NONE, "an empty extra is kept");
        }
        assert_eq!(census, self.census);
        self.index.check_invariants(&self.entries);
        assert_eq!(self.iter().filter(|(_, entry)| entry.has_extra).count(), self.extras.len());
    }
}

impl<K> Index<Id> for Keys<K> {
    type Output = Entry<K>;

    #[inline]
    fn index(&self, id: Id) -> &Entry<K> {
        &self.entries[id]
    }
}

impl<K> IndexMut<Id> for Keys<K> {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut Entry<K> {
        &mut self.entries[id]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const KEYS: u32 = 400;

    /// Long enough to take the ids round many times, past records that were left stale.
    fn agrees_with_a_set(hash: fn(u32) -> u32) {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut keys, mut expected) = (Keys::new(), BTreeSet::new());
        for _ in 0..100 {
            let (wanted_len, in_order) = (rng.usize(..KEYS as usize) >> rng.u8(..8), rng.bool());
            for _ in 0..500 {
                let key = match keys.iter().next() {
                    Some((_, oldest)) if in_order && keys.len() > wanted_len => oldest.key,
                    _ => rng.u32(..KEYS),
                };
                let found = keys.find(hash(key), &key);
                assert_eq!(found.is_some(), expected.contains(&key));
                match found {
                    Some(id) => assert_eq!(Some(keys.remove(id).0), expected.take(&key)),
                    None if keys.len() > wanted_len => {}
                    None => {
                        keys.insert(Entry::new(key, hash(key)));
                        expected.insert(key);
                    }
                }
            }
            keys.check_invariants();
            assert_eq!(BTreeSet::from_iter(keys.iter().map(|(_, entry)| entry.key)), expected);
        }
    }

    #[test]
    fn keys_are_found_with_a_good_hash() {
        agrees_with_a_set(|key| key.wrapping_mul(0x9e37_79b9));
    }

    #[test]
    fn keys_are_found_when_many_share_a_hash() {
        agrees_with_a_set(|key| (key % 40) << 24);
        agrees_with_a_set(|_| 0);
    }
}
