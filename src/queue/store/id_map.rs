//! A map from small integers that gives its memory back.

use std::iter::repeat_with;
use std::mem::{replace, take};

use super::split_table::SplitTable;

/// Spreads 32 bits over the 64 that hashbrown reads from both ends.
#[inline]
pub(crate) fn widen(bits: u32) -> u64 {
    u64::from(bits).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// The bounds on the size of a map's array, which is a power of two.
const FEWEST_SLOTS: usize = 8;
const MOST_SLOTS: usize = 4096;

/// Unlike a slab, it shrinks however its survivors are scattered.
///
/// Most maps hold few values, under ids that are close together. So a value goes in the array, at its id
/// modulo the array's size, and in the hash table only if that slot is taken.
pub(crate) struct IdMap<V> {
    slots: Box<[Option<(u32, V)>]>,
    overflow: SplitTable<(u32, V)>,
    len: usize,
    last_id: u32,
}

impl<V> Default for IdMap<V> {
    fn default() -> Self {
        Self { slots: Box::default(), overflow: SplitTable::default(), len: 0, last_id: 0 }
    }
}

impl<V> IdMap<V> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Stores `value` under an `unused_id`.
    pub(crate) fn add(&mut self, lowest: u32, value: V) -> u32 {
        let id = self.unused_id(lowest);
        self.get_or_insert(id, || value);
        id
    }

    /// A free id from `lowest` to 2^31 - 1. An id is used again only after all the others have been.
    pub(crate) fn unused_id(&mut self, lowest: u32) -> u32 {
        loop {
            self.last_id = ((self.last_id + 1) & (u32::MAX >> 1)).max(lowest);
            if self.get(self.last_id).is_none() {
                return self.last_id;
            }
        }
    }

    #[inline]
    pub(crate) fn get_or_insert(&mut self, id: u32, make: impl FnOnce() -> V) -> &mut V {
        if self.get(id).is_some() {
            return &mut self[id];
        }
        let value = make();
        self.len += 1;
        if self.slots.len() < (2 * self.len).min(MOST_SLOTS) {
            self.resize();
        }
        self.place(id, value)
    }

    #[inline(always)]
    fn slot_of(&self, id: u32) -> usize {
        id as usize & self.slots.len().wrapping_sub(1)
    }

    #[inline]
    fn place(&mut self, id: u32, value: V) -> &mut V {
        match &mut self.slots[self.slot_of(id)] {
            slot @ None => &mut slot.insert((id, value)).1,
            _ => &mut self.overflow.find_or_insert(widen(id), |_| false, || (id, value), hash_of).1,
        }
    }

    /// Places all values anew. There are never more than half of `MOST_SLOTS` when it is called.
    #[cold]
    fn resize(&mut self) {
        let size = (2 * self.len).next_power_of_two().clamp(FEWEST_SLOTS, MOST_SLOTS);
        let slots = replace(&mut self.slots, repeat_with(|| None).take(size).collect());
        for (id, value) in slots.into_iter().flatten().chain(take(&mut self.overflow).into_values())
        {
            self.place(id, value);
        }
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: u32) -> Option<&V> {
        match self.slots.get(self.slot_of(id))? {
            Some((own, value)) if *own == id => Some(value),
            _ => find(&self.overflow, id),
        }
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: u32) -> Option<&mut V> {
        match self.slots.get_mut(self.slot_of(id))? {
            Some((own, value)) if *own == id => Some(value),
            _ => find_mut(&mut self.overflow, id),
        }
    }

    #[inline]
    pub(crate) fn remove(&mut self, id: u32) -> Option<V> {
        let in_slot = self.slots.get_mut(self.slot_of(id))?.take_if(|pair| pair.0 == id);
        let (_, value) =
            in_slot.or_else(|| self.overflow.remove(widen(id), |pair| pair.0 == id, hash_of))?;
        self.len -= 1;
        if self.slots.len() > (16 * self.len).max(2 * FEWEST_SLOTS) {
            self.resize();
        }
        Some(value)
    }

    /// Moves the value under `from`, if there is one, to the free id `to`.
    pub(crate) fn rename(&mut self, from: u32, to: u32) {
        if let Some(value) = self.remove(from) {
            self.get_or_insert(to, || value);
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &V)> {
        let pairs = self.slots.iter().flatten().chain(self.overflow.iter());
        pairs.take(self.len).map(|(id, value)| (*id, value))
    }
}

fn hash_of<V>(pair: &(u32, V)) -> u64 {
    widen(pair.0)
}

#[inline(never)]
fn find<V>(table: &SplitTable<(u32, V)>, id: u32) -> Option<&V> {
    table.find(widen(id), |pair| pair.0 == id).map(|pair| &pair.1)
}

#[inline(never)]
fn find_mut<V>(table: &mut SplitTable<(u32, V)>, id: u32) -> Option<&mut V> {
    table.find_mut(widen(id), |pair| pair.0 == id).map(|pair| &mut pair.1)
}

impl<V> std::ops::Index<u32> for IdMap<V> {
    type Output = V;

    #[inline]
    fn index(&self, id: u32) -> &V {
        self.get(id).expect("an id is held only while its value is stored")
    }
}

impl<V> std::ops::IndexMut<u32> for IdMap<V> {
    #[inline]
    fn index_mut(&mut self, id: u32) -> &mut V {
        self.get_mut(id).expect("an id is held only while its value is stored")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn agrees_with_a_tree_while_ids_share_slots() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut map, mut tree) = (IdMap::default(), BTreeMap::new());
        for value in 0..10_000 {
            // It fills and empties again, so that the array takes several sizes.
            let (id, fills) =
                (rng.u32(..20) + rng.u32(..3) * MOST_SLOTS as u32, value / 500 % 2 == 0);
            if fills && rng.bool() {
                assert_eq!(map.get_or_insert(id, || value), tree.entry(id).or_insert(value));
            } else {
                assert_eq!(map.remove(id), tree.remove(&id));
            }
            assert_eq!((map.len(), map.get(id)), (tree.len(), tree.get(&id)));
            assert_eq!(BTreeMap::from_iter(map.iter().map(|(id, &value)| (id, value))), tree);
        }
    }
}
