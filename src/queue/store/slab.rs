//! Storage under small ids for values of which there are usually few.

use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use super::id_map::IdMap;

const FAST_SLOTS: u32 = u64::BITS;

/// Never zero, so that an `Option` of it is as small.
pub(crate) type SlabId = NonZeroU32;

#[inline(always)]
fn fast_position(id: SlabId) -> usize {
    id.get() as usize - 1
}

/// The first values go in an array, which is fast. The rest go in a map, which can shrink.
pub(crate) struct Slab<V> {
    fast: Vec<V>,
    /// A bit for each position in `fast` that is in use.
    used: u64,
    rest: IdMap<V>,
    len: usize,
}

impl<V> Default for Slab<V> {
    fn default() -> Self {
        Self { fast: Vec::new(), used: 0, rest: IdMap::default(), len: 0 }
    }
}

impl<V: Copy> Slab<V> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Takes a closure so that the value is written in place. Copying it there from the stack
    /// stalls the processor for as long as the rest of a hand-out takes.
    #[inline(always)]
    pub(crate) fn add(&mut self, make: impl Fn() -> V) -> SlabId {
        self.len += 1;
        let position = self.used.trailing_ones();
        match self.fast.get_mut(position as usize) {
            Some(slot) => *slot = make(),
            None if position < FAST_SLOTS => self.fast.push(make()),
            None => return SlabId::new(self.rest.add(FAST_SLOTS + 1, make())).expect("over 64"),
        }
        self.used |= 1 << position;
        SlabId::MIN.saturating_add(position)
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, id: SlabId) -> V {
        self.len -= 1;
        match self.fast.get(fast_position(id)) {
            Some(&value) => {
                self.used &= !(1 << fast_position(id));
                value
            }
            None => self.rest.remove(id.get()).expect("an id is removed once"),
        }
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &V> {
        let fast = self.fast.iter().enumerate().filter(|(at, _)| self.used & (1 << at) != 0);
        // Lazily, since most callers look at none.
        let rest = std::iter::once(&self.rest).flat_map(IdMap::iter);
        fast.map(|(_, value)| value).chain(rest.map(|(_, value)| value))
    }

    pub(crate) fn ids(&self) -> Vec<SlabId> {
        let fast = (1..=FAST_SLOTS).filter(|id| self.used & (1 << (id - 1)) != 0);
        fast.chain(self.rest.iter().map(|(id, _)| id)).filter_map(SlabId::new).collect()
    }
}

impl<V> Index<SlabId> for Slab<V> {
    type Output = V;

    #[inline(always)]
    fn index(&self, id: SlabId) -> &V {
        self.fast.get(fast_position(id)).unwrap_or_else(|| &self.rest[id.get()])
    }
}

impl<V> IndexMut<SlabId> for Slab<V> {
    #[inline]
    fn index_mut(&mut self, id: SlabId) -> &mut V {
        self.fast.get_mut(fast_position(id)).unwrap_or_else(|| &mut self.rest[id.get()])
    }
}
