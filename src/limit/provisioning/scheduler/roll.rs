//! Who waits, in an order that gives each a number without a visit to those ahead.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::Priority;
use crate::collections::wait_list::WaiterId;

type Block = (Reverse<Priority>, u64);

/// A bit for each waiter, by priority and then age. Places are consecutive, so a word holds up to 64.
#[derive(Default)]
pub(crate) struct Roll {
    words: BTreeMap<Block, u64>,
    len: usize,
}

fn locate(priority: Priority, place: WaiterId) -> (Block, u64) {
    ((Reverse(priority), place.get() / 64), 1 << (place.get() % 64))
}

impl Roll {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn insert(&mut self, priority: Priority, place: WaiterId) {
        let (block, bit) = locate(priority, place);
        *self.words.entry(block).or_default() |= bit;
        self.len += 1;
    }

    pub(super) fn remove(&mut self, priority: Priority, place: WaiterId) {
        let (block, bit) = locate(priority, place);
        match self.words.entry(block) {
            Entry::Occupied(word) if *word.get() == bit => _ = word.remove(),
            word => *word.or_default() &= !bit,
        }
        self.len -= 1;
    }

    pub(super) fn ahead_of(&self, priority: Priority, place: WaiterId) -> usize {
        let (block, bit) = locate(priority, place);
        let earlier = self.words.range(..block).map(|(_, &word)| word);
        let own = self.words.get(&block).map(|word| word & (bit - 1));
        earlier.chain(own).map(|word| word.count_ones() as usize).sum()
    }

    pub(super) fn check_invariants(&self, waiters: &[(Priority, WaiterId)]) {
        assert_eq!(waiters.len(), self.len, "the waiters are miscounted");
        let mut expected = Self::default();
        waiters.iter().for_each(|&(priority, place)| expected.insert(priority, place));
        assert_eq!(self.words, expected.words, "the roll names others than wait");
    }
}
