//! The keys that have left the queue and are still remembered.
//!
//! A key is kept while it is among the latest that gave up, for `explain`; for a short time after any
//! give-up, so that adds cannot make it spin; and while it holds a slot, so that its next run goes first.

use std::borrow::Borrow;
use std::collections::VecDeque;
use std::sync::Weak;
use std::time::Duration;

use crate::Priority;
use crate::queue::store::{LONGEST_SPACING, Spacing, SplitTable, widen};
use crate::time::Tick;

const LISTED: usize = 100;
/// Long enough for an add that the key's own run has caused to find it, at the widest spacing too.
const MEMORY: Duration = LONGEST_SPACING.saturating_mul(2);

pub(super) struct Departure<K> {
    pub(super) key: K,
    pub(super) hash: u32,
    pub(super) give_up: Option<GiveUp>,
    pub(super) hold: Option<Weak<()>>,
}

pub(super) struct GiveUp {
    pub(super) at: Tick,
    pub(super) priority: Priority,
    pub(super) failures: u32,
    pub(super) reason: Option<String>,
    pub(super) spacing: Spacing,
}

impl GiveUp {
    pub(super) fn is_recent(&self, now: Tick) -> bool {
        now < self.at.after(MEMORY)
    }
}

/// Names a departure without its key. A later one has a higher name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DepartureId {
    serial: u64,
    hash: u32,
}

struct Record<K> {
    id: DepartureId,
    departure: Departure<K>,
    /// It is in `Departed::reviews`.
    awaits_review: bool,
}

type BoxKey<K> = fn(K) -> Box<dyn Send>;

/// It has no key that is in the queue.
pub(super) struct Departed<K> {
    table: SplitTable<Record<K>>,
    /// The latest give-ups that are still in the table, oldest first.
    listed: VecDeque<DepartureId>,
    /// When to look whether a record is still needed, in order. A record may be gone by then.
    reviews: VecDeque<(Tick, DepartureId)>,
    pub(super) box_key: Option<BoxKey<K>>,
    last_serial: u64,
    give_ups: u64,
}

impl<K> Departed<K> {
    pub(super) fn new() -> Self {
        let (table, listed, reviews) = Default::default();
        Self { table, listed, reviews, box_key: None, last_serial: 0, give_ups: 0 }
    }

    /// Returns a key that has made room.
    pub(super) fn insert(&mut self, departure: Departure<K>, now: Tick) -> Option<K> {
        self.last_serial += 1;
        let id = DepartureId { serial: self.last_serial, hash: departure.hash };
        if departure.give_up.is_some() {
            self.give_ups += 1;
            self.listed.push_back(id);
        }
        self.reviews.push_back((now.after(MEMORY), id));
        let make = || Record { id, departure, awaits_review: true };
        self.table.find_or_insert(widen(id.hash), |_| false, make, |it| widen(it.id.hash));

        let unlisted = (self.listed.len() > LISTED).then(|| self.listed.pop_front())??;
        let record = self.table.find_mut(widen(unlisted.hash), |it| it.id == unlisted)?;
        record.departure.give_up.iter_mut().for_each(|give_up| give_up.reason = None);
        (!record.awaits_review).then(|| self.remove(unlisted))?.map(|departure| departure.key)
    }

    pub(super) fn has_reviews(&self) -> bool {
        !self.reviews.is_empty()
    }

    /// Forgets the keys that are needed no longer.
    pub(super) fn review(&mut self, now: Tick, discards: &mut Vec<Box<dyn Send>>) {
        while let Some(&(_, id)) = self.reviews.front().filter(|&&(at, _)| at <= now) {
            self.reviews.pop_front();
            let Some(record) = self.table.find_mut(widen(id.hash), |it| it.id == id) else {
                continue;
            };
            record.awaits_review = record.departure.hold.as_ref().is_some_and(is_alive);
            if record.awaits_review {
                self.reviews.push_back((now.after(MEMORY), id));
            } else if !self.is_listed(id) {
                let box_key = self.box_key.expect("a key departs only from a finished run");
                discards.extend(self.remove(id).map(|departure| box_key(departure.key)));
            }
        }
        if self.reviews.len() < self.reviews.capacity() / 4 {
            self.reviews.shrink_to(2 * self.reviews.len());
        }
    }

    #[inline(always)]
    pub(super) fn find<Q>(&self, hash: u32, key: &Q) -> Option<(DepartureId, &Departure<K>)>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        if self.table.len() == 0 { None } else { self.search(hash, key) }
    }

    #[inline(never)]
    fn search<Q>(&self, hash: u32, key: &Q) -> Option<(DepartureId, &Departure<K>)>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let is_wanted = |it: &Record<K>| it.id.hash == hash && it.departure.key.borrow() == key;
        self.table.find(widen(hash), is_wanted).map(|record| (record.id, &record.departure))
    }

    pub(super) fn remove(&mut self, id: DepartureId) -> Option<Departure<K>> {
        if let Ok(at) = self.listed.binary_search(&id) {
            self.listed.remove(at);
        }
        Some(self.table.remove(widen(id.hash), |it| it.id == id, |it| widen(it.id.hash))?.departure)
    }

    /// Whether it is among the latest give-ups.
    pub(super) fn is_listed(&self, id: DepartureId) -> bool {
        self.listed.binary_search(&id).is_ok()
    }

    pub(super) fn listed(&self) -> impl Iterator<Item = (DepartureId, &K)> {
        let find = |&id: &DepartureId| self.table.find(widen(id.hash), move |it| it.id == id);
        self.listed.iter().filter_map(find).map(|record| (record.id, &record.departure.key))
    }

    /// How many there have been, those that are forgotten too.
    pub(super) fn give_ups(&self) -> u64 {
        self.give_ups
    }
}

pub(super) fn is_alive(hold: &Weak<()>) -> bool {
    hold.strong_count() > 0
}
