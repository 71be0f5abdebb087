//! The keys that are due, in the order in which they are handed out.

use std::collections::BTreeMap;

use super::entry::{Entry, Id, NO_ID, NO_PLACE, Place, Spot};
use super::groups::{Group, GroupId, Groups};
use super::keys::Keys;
use crate::queue::Priority;

/// The most times in a row that a level is passed over while it has a key that could run.
const PATIENCE: u8 = 9;

/// The keys of one priority that could run now.
struct Level {
    /// The ends of a list linked through the entries. Nearly every key arrives with the newest
    /// place, and is appended here in constant time.
    front: Id,
    back: Id,
    /// The keys that arrived with an older place, and the first key of each group that has room.
    sorted: BTreeMap<Place, Id>,
    passed_over: u8,
}

impl Level {
    const EMPTY: Self = Self { front: NO_ID, back: NO_ID, sorted: BTreeMap::new(), passed_over: 0 };

    #[inline]
    fn is_empty(&self) -> bool {
        self.front == NO_ID && self.sorted.is_empty()
    }

    #[inline]
    fn first<K>(&self, keys: &Keys<K>) -> Id {
        match self.sorted.first_key_value() {
            Some((&place, &id)) if self.front == NO_ID || place < keys[self.front].place => id,
            _ => self.front,
        }
    }

    /// Makes two keys neighbours in the list. `NO_ID` stands for its ends.
    #[inline]
    fn link<K>(&mut self, keys: &mut Keys<K>, previous: Id, next: Id) {
        match previous {
            NO_ID => self.front = next,
            _ => keys[previous].set_next(next),
        }
        match next {
            NO_ID => self.back = previous,
            _ => keys[next].set_previous(previous),
        }
    }
}

/// The keys of a full group are in no level, so a hand-out never has to step over them.
pub(super) struct Lines {
    levels: [Level; 3],
    pub(super) groups: Groups,
    group_limit: usize,
}

impl Lines {
    pub(super) fn new(group_limit: usize) -> Self {
        Self { levels: [Level::EMPTY; 3], groups: Groups::default(), group_limit }
    }

    #[inline]
    pub(super) fn has_runnable(&self) -> bool {
        self.levels.iter().any(|level| !level.is_empty())
    }

    /// The first key of the normal level's list, if every key that could run is in that list.
    #[inline(always)]
    pub(super) fn uncontested(&self) -> Option<Id> {
        let [low, normal, high] = &self.levels;
        let is_alone = low.is_empty() && high.is_empty() && normal.sorted.is_empty();
        Some(normal.front).filter(|&front| front != NO_ID && is_alone)
    }

    /// What `serve` and `remove` come to for the uncontested key.
    #[inline(always)]
    pub(super) fn serve_uncontested<K>(&mut self, keys: &mut Keys<K>) {
        self.levels.iter_mut().for_each(|level| level.passed_over = 0);
        let normal = &mut self.levels[Priority::Normal as usize];
        normal.link(keys, NO_ID, keys[normal.front].neighbours()[1]);
    }

    /// The key to hand out next.
    #[inline]
    pub(super) fn first<K>(&self, keys: &Keys<K>) -> Option<Id> {
        let [low, normal, high] = &self.levels;
        let starved = |level: &Level, patience| level.passed_over >= patience && !level.is_empty();
        let level = if starved(low, PATIENCE) {
            low
        } else if starved(normal, PATIENCE) {
            normal
        } else if starved(normal, PATIENCE - 1) && starved(low, PATIENCE - 1) {
            // Both would run out of patience at the next hand-out, which can serve only one.
            normal
        } else {
            [high, normal, low].into_iter().find(|level| !level.is_empty())?
        };
        Some(level.first(keys))
    }

    /// Notes that a key of this priority is being handed out ahead of the other levels.
    #[inline]
    pub(super) fn serve(&mut self, served: Priority) {
        for (priority, level) in Priority::ALL.into_iter().zip(&mut self.levels) {
            let passed_over = priority != served && !level.is_empty();
            level.passed_over = if passed_over { level.passed_over + 1 } else { 0 };
        }
    }

    /// Puts a key in line by its priority, place and group, which must not change while it is.
    #[inline]
    pub(super) fn insert<K>(&mut self, keys: &mut Keys<K>, id: Id) {
        let (priority, place) = (keys[id].priority, keys[id].place);
        let level = &mut self.levels[priority as usize];
        let spot = if let Some(group) = keys.extra(id).group {
            self.edit_group(group, |group| _ = group.lines[priority as usize].insert(place, id));
            Spot::Grouped
        } else if level.back == NO_ID || keys[level.back].place < place {
            level.link(keys, level.back, id);
            level.link(keys, id, NO_ID);
            Spot::Listed
        } else {
            level.sorted.insert(place, id);
            Spot::Sorted
        };
        keys.set_spot(id, spot);
    }

    /// Stores a new entry that has the newest place and no group, and puts it in line.
    #[inline(always)]
    pub(super) fn insert_new<K>(&mut self, keys: &mut Keys<K>, mut entry: Entry<K>) {
        let level = &mut self.levels[entry.priority as usize];
        entry.spot = Spot::Listed;
        entry.set_previous(level.back);
        let id = keys.insert(entry);
        match std::mem::replace(&mut level.back, id) {
            NO_ID => level.front = id,
            previous => keys[previous].set_next(id),
        }
    }

    /// Takes a key out of line, and leaves its new spot to the caller.
    #[inline]
    pub(super) fn remove<K>(&mut self, keys: &mut Keys<K>, id: Id) {
        let (priority, place) = (keys[id].priority, keys[id].place);
        let level = &mut self.levels[priority as usize];
        if keys[id].spot == Spot::Listed {
            let [previous, next] = keys[id].neighbours();
            level.link(keys, previous, next);
        } else if let Some(group) = keys.extra(id).group {
            self.edit_group(group, |group| _ = group.lines[priority as usize].remove(&place));
        } else {
            level.sorted.remove(&place);
        }
    }

    /// Follows an entry in line that has moved to `id`.
    #[inline(always)]
    pub(super) fn follow<K>(&mut self, keys: &mut Keys<K>, id: Id) {
        let (priority, place) = (keys[id].priority, keys[id].place);
        let level = &mut self.levels[priority as usize];
        if keys[id].spot == Spot::Listed {
            let [previous, next] = keys[id].neighbours();
            level.link(keys, previous, id);
            level.link(keys, id, next);
            return;
        }
        if let Some(sorted) = level.sorted.get_mut(&place) {
            *sorted = id;
        }
        if let Some(group) = keys.extra(id).group {
            self.groups.by_id[group].lines[priority as usize].insert(place, id);
        }
    }

    pub(super) fn start_in_group(&mut self, group: GroupId) {
        self.edit_group(group, |group| group.running += 1);
    }

    pub(super) fn end_in_group(&mut self, group: GroupId) {
        self.edit_group(group, |group| group.running -= 1);
    }

    /// Keeps the levels in step with a change to a group's line or to its room.
    fn edit_group(&mut self, id: GroupId, edit: impl FnOnce(&mut Group)) {
        let group = &mut self.groups.by_id[id];
        let before = group.heads(self.group_limit);
        edit(group);
        let heads = before.into_iter().zip(group.heads(self.group_limit));
        for (level, (old, new)) in self.levels.iter_mut().zip(heads) {
            if old != new {
                if let Some((place, _)) = old {
                    level.sorted.remove(&place);
                }
                level.sorted.extend(new);
            }
        }
    }

    pub(super) fn check_invariants<K>(&self, keys: &Keys<K>) {
        let mut expected = [const { BTreeMap::new() }; 3];
        let mut grouped = 0;
        for (group_id, group) in self.groups.by_id.iter() {
            assert!(group.running <= self.group_limit, "a group runs over its limit");
            for (priority, line) in Priority::ALL.into_iter().zip(&group.lines) {
                for (&place, &id) in line {
                    let entry = &keys[id];
                    assert_eq!((entry.spot, entry.priority), (Spot::Grouped, priority));
                    assert_eq!((entry.place, keys.extra(id).group), (place, Some(group_id)));
                }
                grouped += line.len();
            }
            for (sorted, head) in expected.iter_mut().zip(group.heads(self.group_limit)) {
                sorted.extend(head);
            }
        }
        let in_spot = |spot| keys.iter().filter(move |(_, entry)| entry.spot == spot);
        assert_eq!(in_spot(Spot::Grouped).count(), grouped);
        for (id, entry) in in_spot(Spot::Sorted) {
            expected[entry.priority as usize].insert(entry.place, id);
        }

        let mut listed = 0;
        for (priority, level) in Priority::ALL.into_iter().zip(&self.levels) {
            assert_eq!(level.sorted, expected[priority as usize]);
            assert!(level.passed_over <= PATIENCE, "a level starves");
            let (mut previous, mut id, mut last_place) = (NO_ID, level.front, NO_PLACE);
            while id != NO_ID {
                let entry = &keys[id];
                assert_eq!((entry.spot, entry.priority), (Spot::Listed, priority));
                assert_eq!(entry.neighbours()[0], previous);
                assert!(entry.place > last_place, "a list is out of order");
                (previous, id, last_place) = (id, entry.neighbours()[1], entry.place);
                listed += 1;
            }
            assert_eq!(level.back, previous);
        }
        assert_eq!(in_spot(Spot::Listed).count(), listed);
    }
}
