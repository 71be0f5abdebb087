//! Storage under small ids for values of which there are usually few.

use std::ops::{Index, IndexMut};

use super::id_map::IdMap;

const FAST_SLOTS: u32 = u64::BITS;

/// The first values go in an array, which is fast. The rest go in a map, which can shrink.
pub(super) struct Slots<V> {
    fast: Vec<V>,
    /// A bit for each position in `fast` that is in use.
    used: u64,
    rest: IdMap<V>,
    len: usize,
}

impl<V> Default for Slots<V> {
    fn default() -> Self {
        Self { fast: Vec::new(), used: 0, rest: IdMap::default(), len: 0 }
    }
}

impl<V: Copy> Slots<V> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Takes a closure so that the value is written in place. Copying it there from the stack
    /// stalls the processor for as long as the rest of a hand-out takes.
    #[inline(always)]
    pub(super) fn add(&mut self, make: impl Fn() -> V) -> u32 {
        self.len += 1;
        let id = self.used.trailing_ones();
        match self.fast.get_mut(id as usize) {
            Some(slot) => *slot = make(),
            None if id < FAST_SLOTS => self.fast.push(make()),
            None => return self.rest.add(FAST_SLOTS, make()),
        }
        self.used |= 1 << id;
        id
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, id: u32) -> V {
        self.len -= 1;
        match self.fast.get(id as usize) {
            Some(&value) => {
                self.used &= !(1 << id);
                value
            }
            None => self.rest.remove(id).expect("an id is removed once"),
        }
    }

    pub(super) fn ids(&self) -> Vec<u32> {
        let fast = (0..FAST_SLOTS).filter(|id| self.used & (1 << id) != 0);
        fast.chain(self.rest.iter().map(|(id, _)| id)).collect()
    }
}

impl<V> Index<u32> for Slots<V> {
    type Output = V;

    #[inline(always)]
    fn index(&self, id: u32) -> &V {
        self.fast.get(id as usize).unwrap_or_else(|| &self.rest[id])
    }
}

impl<V> IndexMut<u32> for Slots<V> {
    #[inline]
    fn index_mut(&mut self, id: u32) -> &mut V {
        self.fast.get_mut(id as usize).unwrap_or_else(|| &mut self.rest[id])
    }
}
