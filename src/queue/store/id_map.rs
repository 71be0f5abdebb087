//! A map from small integers that gives its memory back.

use super::split_table::SplitTable;

/// Spreads 32 bits over the 64 that hashbrown reads from both ends.
#[inline]
pub(crate) fn widen(bits: u32) -> u64 {
    u64::from(bits).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Unlike a slab, it shrinks however its survivors are scattered.
pub(crate) struct IdMap<V> {
    table: SplitTable<(u32, V)>,
    last_id: u32,
}

impl<V> Default for IdMap<V> {
    fn default() -> Self {
        Self { table: SplitTable::default(), last_id: 0 }
    }
}

impl<V> IdMap<V> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.table.len()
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
        let make = || (id, make());
        &mut self.table.find_or_insert(widen(id), |pair| pair.0 == id, make, |p| widen(p.0)).1
    }

    #[inline]
    pub(crate) fn get(&self, id: u32) -> Option<&V> {
        self.table.find(widen(id), |pair| pair.0 == id).map(|pair| &pair.1)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, id: u32) -> Option<&mut V> {
        self.table.find_mut(widen(id), |pair| pair.0 == id).map(|pair| &mut pair.1)
    }

    pub(crate) fn remove(&mut self, id: u32) -> Option<V> {
        self.table.remove(widen(id), |pair| pair.0 == id, |pair| widen(pair.0)).map(|pair| pair.1)
    }

    /// Moves the value under `from`, if there is one, to the free id `to`.
    pub(crate) fn rename(&mut self, from: u32, to: u32) {
        if let Some(value) = self.remove(from) {
            self.get_or_insert(to, || value);
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &V)> {
        self.table.iter().map(|(id, value)| (*id, value))
    }
}

impl<V> std::ops::Index<u32> for IdMap<V> {
    type Output = V;

    #[inline(never)]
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
