//! Sets of keys, each in the order of their sequence numbers.

use std::collections::BTreeMap;

use super::entry::{Entries, Id, Location, Seq};
use super::id_map::IdMap;
use crate::Priority;

/// Set in a link that names a wait queue and not an entry.
const QUEUE_BIT: u32 = 1 << 31;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WaitQueueId(u32);

impl WaitQueueId {
    /// The wait queue that always exists for each priority.
    #[inline(always)]
    pub(crate) const fn plain(priority: Priority) -> Self {
        Self(priority as u32)
    }

    #[inline(always)]
    const fn link(self) -> u32 {
        self.0 | QUEUE_BIT
    }
}

#[inline(always)]
fn entry_at(link: u32) -> Option<Id> {
    (link & QUEUE_BIT == 0).then_some(link)
}

/// A circular list, linked through the entries and through the wait queue itself. Nearly every key joins
/// with the newest sequence number, and is appended to that. The others are sorted.
struct WaitQueue {
    front: u32,
    back: u32,
    sorted: BTreeMap<Seq, Id>,
}

impl WaitQueue {
    fn empty(id: WaitQueueId) -> Self {
        Self { front: id.link(), back: id.link(), sorted: BTreeMap::new() }
    }

    /// For an entry whose own links are set.
    #[inline(always)]
    fn append_linked<K>(&mut self, entries: &mut Entries<K>, id: Id) {
        match entry_at(std::mem::replace(&mut self.back, id)) {
            Some(previous) => entries[previous].second_link = id,
            None => self.front = id,
        }
    }
}

pub(super) struct WaitQueues {
    plain: [WaitQueue; 3],
    others: IdMap<WaitQueue>,
}

impl WaitQueues {
    pub(super) fn new() -> Self {
        let plain = Priority::ALL.map(|priority| WaitQueue::empty(WaitQueueId::plain(priority)));
        Self { plain, others: IdMap::default() }
    }

    pub(super) fn add(&mut self) -> WaitQueueId {
        let id = self.others.add(self.plain.len() as u32, WaitQueue::empty(WaitQueueId(0)));
        self.others[id] = WaitQueue::empty(WaitQueueId(id));
        WaitQueueId(id)
    }

    pub(super) fn remove_empty(&mut self, queue: WaitQueueId) {
        self.others.remove(queue.0);
    }

    #[inline]
    pub(super) fn first<K>(&self, entries: &Entries<K>, queue: WaitQueueId) -> Option<Id> {
        let queue = self.plain.get(queue.0 as usize).unwrap_or_else(|| &self.others[queue.0]);
        match (entry_at(queue.front), queue.sorted.first_key_value()) {
            (Some(listed), Some((&seq, _))) if entries[listed].seq < seq => Some(listed),
            (listed, sorted) => sorted.map(|(_, &id)| id).or(listed),
        }
    }

    #[inline]
    pub(super) fn insert<K>(
        &mut self,
        entries: &mut Entries<K>,
        queue: WaitQueueId,
        id: Id,
    ) -> Location {
        let (link, queue, seq) = (queue.link(), self.at(queue.link()), entries[id].seq);
        if entry_at(queue.back).is_some_and(|last| seq < entries[last].seq) {
            queue.sorted.insert(seq, id);
            entries[id].first_link = link;
            return Location::Sorted;
        }
        let entry = &mut entries[id];
        (entry.first_link, entry.second_link) = (queue.back, link);
        queue.append_linked(entries, id);
        Location::Listed
    }

    #[inline]
    pub(super) fn remove<K>(&mut self, entries: &mut Entries<K>, id: Id, from: Location) {
        let entry = &entries[id];
        match from {
            Location::Listed => self.join(entries, entry.first_link, entry.second_link),
            _ => _ = self.at(entry.first_link).sorted.remove(&entry.seq),
        }
    }

    /// Points the wait queue of an entry that has moved at its new `id`.
    #[inline(always)]
    pub(super) fn renumber<K>(&mut self, entries: &mut Entries<K>, id: Id) {
        let (before, after) = (entries[id].first_link, entries[id].second_link);
        if entries[id].location == Location::Listed {
            self.join(entries, before, id);
            self.join(entries, id, after);
        } else {
            self.at(before).sorted.insert(entries[id].seq, id);
        }
    }

    #[inline]
    pub(super) fn plain_in_use(&self) -> [bool; 3] {
        self.plain
            .each_ref()
            .map(|queue| entry_at(queue.front).is_some() || !queue.sorted.is_empty())
    }

    #[inline(always)]
    pub(super) fn uncontested(&self) -> Option<Id> {
        let [low, normal, high] = &self.plain;
        let unsorted = self.plain.iter().all(|queue| queue.sorted.is_empty());
        let is_alone = entry_at(low.front & high.front).is_none() && self.others.is_empty();
        entry_at(normal.front).filter(|_| is_alone && unsorted)
    }

    /// Takes the first key out of a plain wait queue's list. `next` was its second link.
    #[inline(always)]
    pub(super) fn pop_listed<K>(&mut self, entries: &mut Entries<K>, level: Priority, next: u32) {
        let queue = &mut self.plain[level as usize];
        queue.front = next;
        match entry_at(queue.front) {
            Some(next) => entries[next].first_link = WaitQueueId::plain(level).link(),
            None => queue.back = queue.front,
        }
    }

    /// The links for an entry that is about to go to `append_linked`.
    #[inline(always)]
    pub(super) fn links_at_back(&self, priority: Priority) -> (u32, u32) {
        (self.plain[priority as usize].back, WaitQueueId::plain(priority).link())
    }

    #[inline(always)]
    pub(super) fn append_linked<K>(&mut self, entries: &mut Entries<K>, level: Priority, id: Id) {
        self.plain[level as usize].append_linked(entries, id);
    }

    #[inline]
    fn at(&mut self, link: u32) -> &mut WaitQueue {
        let id = link & !QUEUE_BIT;
        self.plain.get_mut(id as usize).unwrap_or_else(|| &mut self.others[id])
    }

    /// Makes two links neighbours.
    #[inline(always)]
    fn join<K>(&mut self, entries: &mut Entries<K>, before: u32, after: u32) {
        match entry_at(before) {
            Some(id) => entries[id].second_link = after,
            None => self.at(before).front = after,
        }
        match entry_at(after) {
            Some(id) => entries[id].first_link = before,
            None => self.at(after).back = before,
        }
    }

    pub(super) fn check_invariants<K>(&self, entries: &Entries<K>) -> Vec<(WaitQueueId, Vec<Id>)> {
        let queues = (0..).zip(&self.plain).chain(self.others.iter());
        let queues = Vec::from_iter(queues.map(|(id, queue)| {
            let (end, mut keys) = (WaitQueueId(id).link(), Vec::new());
            let (mut before, mut link) = (end, queue.front);
            while let Some(id) = entry_at(link) {
                let entry = &entries[id];
                assert_eq!((entry.location, entry.first_link), (Location::Listed, before));
                keys.push(id);
                (before, link) = (id, entry.second_link);
            }
            assert_eq!((queue.back, link), (before, end));
            assert!(keys.is_sorted_by_key(|&id| entries[id].seq), "a list is out of order");
            for (&seq, &id) in &queue.sorted {
                let entry = &entries[id];
                assert_eq!(entry.location, Location::Sorted);
                assert_eq!((entry.seq, entry.first_link), (seq, end));
                keys.push(id);
            }
            (WaitQueueId(id), keys)
        }));
        let is_queued = entries.iter().filter(|(_, e)| Location::QUEUED.contains(&e.location));
        assert_eq!(is_queued.count(), queues.iter().map(|(_, keys)| keys.len()).sum::<usize>());
        queues
    }
}
