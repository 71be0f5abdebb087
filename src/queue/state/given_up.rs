//! The latest keys that gave up. They are all that is kept of keys that have left.

use std::borrow::Borrow;

use crate::Priority;
use crate::queue::store::{SplitTable, widen};
use crate::time::Tick;

const REMEMBERED: usize = 100;

pub(super) struct Surrender<K> {
    pub(super) key: K,
    pub(super) hash: u32,
    pub(super) at: Tick,
    pub(super) priority: Priority,
    pub(super) failures: u32,
    pub(super) reason: Option<String>,
}

/// Names a surrender without its key. A later one has a higher name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SurrenderId {
    serial: u64,
    hash: u32,
}

/// It has no key that is in the queue.
pub(super) struct GivenUp<K> {
    table: SplitTable<(SurrenderId, Surrender<K>)>,
    last_serial: u64,
}

impl<K> GivenUp<K> {
    pub(super) fn new() -> Self {
        Self { table: SplitTable::default(), last_serial: 0 }
    }

    /// Returns the key that has made room.
    pub(super) fn insert(&mut self, surrender: Surrender<K>) -> Option<K> {
        self.last_serial += 1;
        let id = SurrenderId { serial: self.last_serial, hash: surrender.hash };
        let make = || (id, surrender);
        self.table.find_or_insert(widen(id.hash), |_| false, make, |(id, _)| widen(id.hash));
        let oldest = self.iter().map(|(id, _)| id).min().filter(|_| self.table.len() > REMEMBERED);
        Some(self.remove(oldest?)?.key)
    }

    #[inline(always)]
    pub(super) fn find<Q: Eq + ?Sized>(
        &self,
        hash: u32,
        key: &Q,
    ) -> Option<&(SurrenderId, Surrender<K>)>
    where
        K: Borrow<Q>,
    {
        if self.table.len() == 0 { None } else { self.search(hash, key) }
    }

    #[inline(never)]
    fn search<Q: Eq + ?Sized>(&self, hash: u32, key: &Q) -> Option<&(SurrenderId, Surrender<K>)>
    where
        K: Borrow<Q>,
    {
        self.table.find(widen(hash), |(id, it)| id.hash == hash && it.key.borrow() == key)
    }

    pub(super) fn remove(&mut self, id: SurrenderId) -> Option<Surrender<K>> {
        Some(self.table.remove(widen(id.hash), |it| it.0 == id, |(id, _)| widen(id.hash))?.1)
    }

    /// How many there have been, those that are forgotten too.
    pub(super) fn ever(&self) -> u64 {
        self.last_serial
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (SurrenderId, &K)> {
        self.table.iter().map(|(id, surrender)| (*id, &surrender.key))
    }
}
