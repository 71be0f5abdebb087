//! The keys that have left the queue and are still remembered.
//!
//! A key is kept while it is among the latest that gave up, for `explain`; for a short time after any
//! give-up, so that adds cannot make it spin; while it holds a slot, so that its next run goes first; and while
//! it depends on something.

use std::borrow::Borrow;
use std::collections::VecDeque;
use std::sync::Weak;
use std::time::Duration;

use super::discards::Discards;
use crate::Priority;
use crate::queue::store::{DependentId, LONGEST_SPACING, Spacing, SplitTable, widen};
use crate::time::Tick;

const LISTED: usize = 100;
/// Long enough for an add that the key's own run has caused to find it, at the widest spacing too.
const MEMORY: Duration = LONGEST_SPACING.saturating_mul(2);

pub(super) struct Tombstone<K> {
    pub(super) key: K,
    pub(super) hash: u32,
    pub(super) memory: Memory,
}

/// The reasons to remember a key.
pub(super) struct Memory {
    pub(super) give_up: Option<GiveUp>,
    pub(super) hold: Option<Weak<()>>,
    pub(super) dependent: Option<DependentId>,
    /// When a dependent's last run ended, and why, unless that gave up.
    pub(super) done: Option<(Tick, Option<String>)>,
}

pub(super) struct GiveUp {
    pub(super) at: Tick,
    pub(super) priority: Priority,
    pub(super) failures: u32,
    pub(super) reason: Option<String>,
    pub(super) spacing: Spacing,
    /// It is among the latest give-ups.
    pub(super) is_listed: bool,
}

impl GiveUp {
    pub(super) fn is_recent(&self, now: Tick) -> bool {
        now < self.at.after(MEMORY)
    }
}

/// Names a tombstone without its key. A later one has a higher name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TombstoneId {
    serial: u64,
    hash: u32,
}

struct Record<K> {
    id: TombstoneId,
    tombstone: Tombstone<K>,
    /// It is in `Tombstones::reviews`.
    awaits_review: bool,
}

type BoxKey<K> = fn(K) -> Box<dyn Send>;

/// It has no key that is in the queue.
pub(super) struct Tombstones<K> {
    table: SplitTable<Record<K>>,
    /// The latest give-ups that are still in the table, oldest first.
    listed: VecDeque<TombstoneId>,
    /// When to look whether a record is still needed, in order. A record may be gone by then.
    reviews: VecDeque<(Tick, TombstoneId)>,
    pub(super) box_key: Option<BoxKey<K>>,
    last_serial: u64,
    give_ups: u64,
}

impl<K> Tombstones<K> {
    pub(super) fn new() -> Self {
        let (table, listed, reviews) = Default::default();
        Self { table, listed, reviews, box_key: None, last_serial: 0, give_ups: 0 }
    }

    /// Returns its name, and a key that has made room.
    pub(super) fn insert(
        &mut self,
        tombstone: Tombstone<K>,
        now: Tick,
    ) -> (TombstoneId, Option<K>) {
        self.last_serial += 1;
        let id = TombstoneId { serial: self.last_serial, hash: tombstone.hash };
        let Memory { give_up, hold, .. } = &tombstone.memory;
        if give_up.is_some() {
            self.give_ups += 1;
            self.listed.push_back(id);
        }
        let awaits_review = give_up.is_some() || hold.is_some();
        self.reviews.extend(awaits_review.then(|| (now.after(MEMORY), id)));
        let make = || Record { id, tombstone, awaits_review };
        self.table.find_or_insert(widen(id.hash), |_| false, make, |it| widen(it.id.hash));
        (id, (self.listed.len() > LISTED).then(|| self.unlist_oldest()).flatten())
    }

    fn unlist_oldest(&mut self) -> Option<K> {
        let id = self.listed.pop_front()?;
        let give_up = self.record_mut(id)?.tombstone.memory.give_up.as_mut()?;
        (give_up.reason, give_up.is_listed) = (None, false);
        self.remove_unless_needed(id)
    }

    fn record_mut(&mut self, id: TombstoneId) -> Option<&mut Record<K>> {
        self.table.find_mut(widen(id.hash), |it| it.id == id)
    }

    fn remove_unless_needed(&mut self, id: TombstoneId) -> Option<K> {
        let record = self.record_mut(id)?;
        let Memory { give_up, dependent, .. } = &record.tombstone.memory;
        let is_listed = give_up.as_ref().is_some_and(|give_up| give_up.is_listed);
        let is_needed = record.awaits_review || is_listed || dependent.is_some();
        if is_needed { None } else { Some(self.remove(id)?.key) }
    }

    fn discard_unless_needed(&mut self, id: TombstoneId, discards: &mut Discards) {
        let box_key = self.box_key.expect("a key departs only from a finished run");
        discards.extend(self.remove_unless_needed(id).map(box_key));
    }

    pub(super) fn end_dependence(&mut self, id: TombstoneId, discards: &mut Discards) {
        if let Some(record) = self.record_mut(id) {
            (record.tombstone.memory.dependent, record.tombstone.memory.done) = (None, None);
            self.discard_unless_needed(id, discards);
        }
    }

    pub(super) fn has_reviews(&self) -> bool {
        !self.reviews.is_empty()
    }

    /// Forgets the keys that are needed no longer.
    pub(super) fn review(&mut self, now: Tick, discards: &mut Discards) {
        while let Some(&(_, id)) = self.reviews.front().filter(|&&(at, _)| at <= now) {
            self.reviews.pop_front();
            let Some(record) = self.record_mut(id) else { continue };
            record.awaits_review = record.tombstone.memory.hold.as_ref().is_some_and(is_alive);
            if record.awaits_review {
                self.reviews.push_back((now.after(MEMORY), id));
            } else {
                self.discard_unless_needed(id, discards);
            }
        }
        if self.reviews.len() < self.reviews.capacity() / 4 {
            self.reviews.shrink_to(2 * self.reviews.len());
        }
    }

    #[inline(always)]
    pub(super) fn find<Q>(&self, hash: u32, key: &Q) -> Option<(TombstoneId, &Tombstone<K>)>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        if self.table.len() == 0 { None } else { self.search(hash, key) }
    }

    #[inline(never)]
    fn search<Q>(&self, hash: u32, key: &Q) -> Option<(TombstoneId, &Tombstone<K>)>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let is_wanted = |it: &Record<K>| it.id.hash == hash && it.tombstone.key.borrow() == key;
        self.table.find(widen(hash), is_wanted).map(|record| (record.id, &record.tombstone))
    }

    pub(super) fn get(&self, id: TombstoneId) -> Option<&Tombstone<K>> {
        Some(&self.table.find(widen(id.hash), |it| it.id == id)?.tombstone)
    }

    pub(super) fn remove(&mut self, id: TombstoneId) -> Option<Tombstone<K>> {
        if let Ok(at) = self.listed.binary_search(&id) {
            self.listed.remove(at);
        }
        Some(self.table.remove(widen(id.hash), |it| it.id == id, |it| widen(it.id.hash))?.tombstone)
    }

    pub(super) fn listed(&self) -> impl Iterator<Item = (TombstoneId, &K)> {
        self.listed.iter().filter_map(|&id| Some((id, &self.get(id)?.key)))
    }

    /// How many there have been, those that are forgotten too.
    pub(super) fn give_ups(&self) -> u64 {
        self.give_ups
    }
}

pub(super) fn is_alive(hold: &Weak<()>) -> bool {
    hold.strong_count() > 0
}
