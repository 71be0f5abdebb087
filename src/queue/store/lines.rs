//! Sets of keys, each in the order of their places.

use std::collections::BTreeMap;

use super::entry::{Entries, Id, Location, Place};
use super::id_map::IdMap;
use crate::Priority;

/// Set in a link that names a line and not an entry.
const LINE_BIT: u32 = 1 << 31;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LineId(u32);

impl LineId {
    /// The line that always exists for each priority.
    #[inline(always)]
    pub(crate) const fn plain(priority: Priority) -> Self {
        Self(priority as u32)
    }

    #[inline(always)]
    const fn link(self) -> u32 {
        self.0 | LINE_BIT
    }
}

#[inline(always)]
fn entry_at(link: u32) -> Option<Id> {
    (link & LINE_BIT == 0).then_some(link)
}

/// A circular list, linked through the entries and through the line itself. Nearly every key joins
/// with the newest place, and is appended to that. The others are sorted.
struct Line {
    front: u32,
    back: u32,
    sorted: BTreeMap<Place, Id>,
}

impl Line {
    fn empty(id: LineId) -> Self {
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

pub(super) struct Lines {
    plain: [Line; 3],
    others: IdMap<Line>,
}

impl Lines {
    pub(super) fn new() -> Self {
        let plain = Priority::ALL.map(|priority| Line::empty(LineId::plain(priority)));
        Self { plain, others: IdMap::default() }
    }

    pub(super) fn add(&mut self) -> LineId {
        let id = self.others.add(self.plain.len() as u32, Line::empty(LineId(0)));
        self.others[id] = Line::empty(LineId(id));
        LineId(id)
    }

    pub(super) fn remove_empty(&mut self, line: LineId) {
        self.others.remove(line.0);
    }

    #[inline]
    pub(super) fn first<K>(&self, entries: &Entries<K>, line: LineId) -> Option<Id> {
        let line = self.plain.get(line.0 as usize).unwrap_or_else(|| &self.others[line.0]);
        match (entry_at(line.front), line.sorted.first_key_value()) {
            (Some(listed), Some((&place, _))) if entries[listed].place < place => Some(listed),
            (listed, sorted) => sorted.map(|(_, &id)| id).or(listed),
        }
    }

    #[inline]
    pub(super) fn insert<K>(&mut self, entries: &mut Entries<K>, line: LineId, id: Id) -> Location {
        let (link, line, place) = (line.link(), self.at(line.link()), entries[id].place);
        if entry_at(line.back).is_some_and(|last| place < entries[last].place) {
            line.sorted.insert(place, id);
            entries[id].first_link = link;
            return Location::Sorted;
        }
        let entry = &mut entries[id];
        (entry.first_link, entry.second_link) = (line.back, link);
        line.append_linked(entries, id);
        Location::Listed
    }

    #[inline]
    pub(super) fn remove<K>(&mut self, entries: &mut Entries<K>, id: Id, from: Location) {
        let entry = &entries[id];
        match from {
            Location::Listed => self.join(entries, entry.first_link, entry.second_link),
            _ => _ = self.at(entry.first_link).sorted.remove(&entry.place),
        }
    }

    /// Points the line of an entry that has moved at its new `id`.
    #[inline(always)]
    pub(super) fn renumber<K>(&mut self, entries: &mut Entries<K>, id: Id) {
        let (before, after) = (entries[id].first_link, entries[id].second_link);
        if entries[id].location == Location::Listed {
            self.join(entries, before, id);
            self.join(entries, id, after);
        } else {
            self.at(before).sorted.insert(entries[id].place, id);
        }
    }

    #[inline]
    pub(super) fn plain_in_use(&self) -> [bool; 3] {
        self.plain.each_ref().map(|line| entry_at(line.front).is_some() || !line.sorted.is_empty())
    }

    #[inline(always)]
    pub(super) fn uncontested(&self) -> Option<Id> {
        let [low, normal, high] = &self.plain;
        let unsorted = self.plain.iter().all(|line| line.sorted.is_empty());
        let is_alone = entry_at(low.front & high.front).is_none() && self.others.is_empty();
        entry_at(normal.front).filter(|_| is_alone && unsorted)
    }

    /// Takes the first key out of a plain line's list. `next` was its second link.
    #[inline(always)]
    pub(super) fn pop_listed<K>(&mut self, entries: &mut Entries<K>, level: Priority, next: u32) {
        let line = &mut self.plain[level as usize];
        line.front = next;
        match entry_at(line.front) {
            Some(next) => entries[next].first_link = LineId::plain(level).link(),
            None => line.back = line.front,
        }
    }

    /// The links for an entry that is about to go to `append_linked`.
    #[inline(always)]
    pub(super) fn links_at_back(&self, priority: Priority) -> (u32, u32) {
        (self.plain[priority as usize].back, LineId::plain(priority).link())
    }

    #[inline(always)]
    pub(super) fn append_linked<K>(&mut self, entries: &mut Entries<K>, level: Priority, id: Id) {
        self.plain[level as usize].append_linked(entries, id);
    }

    #[inline]
    fn at(&mut self, link: u32) -> &mut Line {
        let id = link & !LINE_BIT;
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

    pub(super) fn check_invariants<K>(&self, entries: &Entries<K>) -> Vec<(LineId, Vec<Id>)> {
        let lines = (0..).zip(&self.plain).chain(self.others.iter());
        let lines = Vec::from_iter(lines.map(|(id, line)| {
            let (end, mut keys) = (LineId(id).link(), Vec::new());
            let (mut before, mut link) = (end, line.front);
            while let Some(id) = entry_at(link) {
                let entry = &entries[id];
                assert_eq!((entry.location, entry.first_link), (Location::Listed, before));
                keys.push(id);
                (before, link) = (id, entry.second_link);
            }
            assert_eq!((line.back, link), (before, end));
            assert!(keys.is_sorted_by_key(|&id| entries[id].place), "a list is out of order");
            for (&place, &id) in &line.sorted {
                let entry = &entries[id];
                assert_eq!(entry.location, Location::Sorted);
                assert_eq!((entry.place, entry.first_link), (place, end));
                keys.push(id);
            }
            (LineId(id), keys)
        }));
        let in_line = entries.iter().filter(|(_, e)| Location::IN_LINE.contains(&e.location));
        assert_eq!(in_line.count(), lines.iter().map(|(_, keys)| keys.len()).sum::<usize>());
        lines
    }
}
