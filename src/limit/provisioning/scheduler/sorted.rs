//! An ordered set that is cheap to use as a queue.
//!
//! Nearly every waiter joins at the back and leaves at the front, and many sets hold one item. A B-tree
//! searches from its root for each of those, and allocates for the one item. Here the least item is
//! inline, and the others are in blocks. A change at either end takes constant time. Any other
//! takes two binary searches, and moves at most half a block.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::mem;

/// The most items in a block. Counting the items before another takes a step for each block.
const BLOCK: usize = 128;

pub(super) struct SortedSet<T> {
    /// `None` only if the set is empty.
    first: Option<T>,
    /// No block is empty, unless it is the only one.
    rest: VecDeque<VecDeque<T>>,
    len: usize,
}

impl<T> Default for SortedSet<T> {
    fn default() -> Self {
        Self { first: None, rest: VecDeque::new(), len: 0 }
    }
}

/// Sooner than a table does, since blocks are not merged, and each may be left with one item.
#[inline]
fn shrink<T>(list: &mut VecDeque<T>) {
    if list.capacity() > 4 && list.len() < list.capacity() / 4 {
        list.shrink_to(2 * list.len());
    }
}

/// An `is_before` must be true of the items up to some point, and false from there on.
impl<T: Ord + Copy> SortedSet<T> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn first(&self) -> Option<T> {
        self.first
    }

    pub(super) fn last(&self) -> Option<T> {
        self.rest.back().and_then(VecDeque::back).copied().or(self.first)
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = T> {
        self.first.into_iter().chain(self.rest.iter().flatten().copied())
    }

    pub(super) fn contains(&self, item: T) -> bool {
        self.first_from(|other| *other < item) == Some(item)
    }

    /// The first item that is not before.
    #[inline]
    pub(super) fn first_from(&self, is_before: impl Fn(&T) -> bool) -> Option<T> {
        if !is_before(self.first.as_ref()?) {
            return self.first;
        }
        self.locate(is_before).map(|(block, index)| self.rest[block][index])
    }

    /// The items that are not before.
    pub(super) fn iter_from(&self, is_before: impl Fn(&T) -> bool) -> impl Iterator<Item = T> {
        let (block, index) = self.locate(&is_before).unwrap_or((self.rest.len(), 0));
        let rest = self.rest.range(block..).flatten().skip(index).copied();
        self.first.filter(|first| !is_before(first)).into_iter().chain(rest)
    }

    /// The last item that is before, and the first that is not.
    #[inline]
    pub(super) fn around(&self, is_before: impl Fn(&T) -> bool) -> (Option<T>, Option<T>) {
        if !self.first.as_ref().is_some_and(&is_before) {
            return (None, self.first);
        }
        let Some((block, index)) = self.locate(is_before) else { return (self.last(), None) };
        let before = match (block, index) {
            (0, 0) => self.first,
            (_, 0) => self.rest[block - 1].back().copied(),
            _ => Some(self.rest[block][index - 1]),
        };
        (before, Some(self.rest[block][index]))
    }

    pub(super) fn count_before(&self, is_before: impl Fn(&T) -> bool) -> usize {
        let first = usize::from(self.first.as_ref().is_some_and(&is_before));
        let (block, index) = self.locate(is_before).unwrap_or((self.rest.len(), 0));
        first + self.rest.range(..block).map(VecDeque::len).sum::<usize>() + index
    }

    #[inline]
    pub(super) fn insert(&mut self, item: T) {
        let Some(first) = &mut self.first else {
            (self.first, self.len) = (Some(item), 1);
            return;
        };
        let item = match item.cmp(first) {
            Ordering::Less => mem::replace(first, item),
            Ordering::Equal => return,
            Ordering::Greater => item,
        };
        self.insert_in_rest(item);
    }

    fn insert_in_rest(&mut self, item: T) {
        match self.locate(|other| *other < item) {
            Some((block, index)) if self.rest[block][index] == item => return,
            Some((block, index)) if self.rest[block].len() == BLOCK => {
                let later = self.rest[block].split_off(BLOCK / 2);
                self.rest.insert(block + 1, later);
                self.rest[block + index / (BLOCK / 2)].insert(index % (BLOCK / 2), item);
            }
            Some((block, index)) => self.rest[block].insert(index, item),
            None => match self.rest.back_mut().filter(|block| block.len() < BLOCK) {
                Some(block) => block.push_back(item),
                None => self.rest.push_back([item].into()),
            },
        }
        self.len += 1;
    }

    /// Says whether the item was there.
    #[inline]
    pub(super) fn remove(&mut self, item: T) -> bool {
        self.remove_by_key(item, |other| *other)
    }

    /// As [`remove`](Self::remove), by a key that sorts the items as they sort themselves.
    #[inline]
    pub(super) fn remove_by_key<U: Ord>(&mut self, key: U, key_of: impl Fn(&T) -> U) -> bool {
        if self.first.as_ref().is_some_and(|first| key_of(first) == key) {
            self.first = if self.len == 1 { None } else { self.take(0, 0) };
        } else {
            let at = self.locate(|other| key_of(other) < key);
            let at = at.filter(|&(block, index)| key_of(&self.rest[block][index]) == key);
            let Some((block, index)) = at else { return false };
            self.take(block, index);
        }
        self.len -= 1;
        true
    }

    fn take(&mut self, at: usize, index: usize) -> Option<T> {
        let block = &mut self.rest[at];
        let item = if index == 0 { block.pop_front() } else { block.remove(index) };
        shrink(block);
        if block.is_empty() && self.rest.len() > 1 {
            self.rest.remove(at);
            shrink(&mut self.rest);
        }
        item
    }

    /// The block and the index of the first item in `rest` that is not before.
    #[inline]
    fn locate(&self, is_before: impl Fn(&T) -> bool) -> Option<(usize, usize)> {
        if is_before(self.rest.back()?.back()?) {
            return None;
        }
        if !is_before(&self.rest[0][0]) {
            return Some((0, 0));
        }
        let block = self.rest.partition_point(|block| block.back().is_some_and(&is_before));
        Some((block, self.rest[block].partition_point(is_before)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_btree_as_it_grows_over_many_blocks_and_empties() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut set, mut expected) = (SortedSet::default(), BTreeSet::new());
        for (range, insertions) in [(4, 50), (2000, 80), (2000, 30), (2000, 0)].repeat(2) {
            for _ in 0..3000 {
                let item = match random.u8(..4) {
                    0 => expected.first().copied().unwrap_or_default(),
                    1 => expected.last().map_or(0, |last| last + random.u32(..2)),
                    _ => random.u32(..range),
                };
                if random.u8(..100) < insertions {
                    set.insert(item);
                    expected.insert(item);
                } else {
                    assert_eq!(set.remove(item), expected.remove(&item));
                }
                let probe = random.u32(..range);
                let is_before = |other: &u32| *other < probe;
                let (before, from) = (expected.range(..probe), expected.range(probe..).copied());
                assert_eq!(set.count_before(is_before), before.clone().count());
                assert_eq!(set.first_from(is_before), from.clone().next());
                assert_eq!(set.around(is_before), (before.last().copied(), from.clone().next()));
                assert!(set.iter_from(is_before).take(3).eq(from.take(3)));
                assert_eq!((set.len(), set.last()), (expected.len(), expected.last().copied()));
                assert!(set.rest.iter().all(|block| block.len() <= BLOCK));
            }
            assert!(set.iter().eq(expected.iter().copied()));
        }
        assert!(set.is_empty() && set.rest.iter().all(|block| block.capacity() <= 4));
    }
}
