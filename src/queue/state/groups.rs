//! The groups that keys belong to, compared exactly and kept only while they have members.

use std::any::Any;
use std::collections::BTreeMap;

use super::entry::{Id, Place};
use super::id_map::IdMap;
use super::split_table::SplitTable;

pub(super) type GroupId = u32;

type Name = Box<dyn Any + Send>;

/// The user's name for a group. Its type is erased, so that it is no parameter of the queue.
pub(in crate::queue) struct GroupName {
    hash: u64,
    name: Name,
    same: fn(&Name, &Name) -> bool,
}

impl GroupName {
    pub(in crate::queue) fn new<G: Eq + Send + 'static>(hash: u64, name: G) -> Self {
        let same = |a: &Name, b: &Name| a.downcast_ref::<G>() == b.downcast_ref::<G>();
        Self { hash, name: Box::new(name), same }
    }
}

pub(super) struct Group {
    hash: u64,
    name: Name,
    /// The entries and the runs that refer to this group.
    pub(super) members: usize,
    pub(super) running: usize,
    /// One for each priority.
    pub(super) lines: [BTreeMap<Place, Id>; 3],
}

impl Group {
    /// The first key in line at each priority, unless `limit` keys already run.
    pub(super) fn heads(&self, limit: usize) -> [Option<(Place, Id)>; 3] {
        self.lines.each_ref().map(|line| {
            let (&place, &id) = line.first_key_value().filter(|_| self.running < limit)?;
            Some((place, id))
        })
    }
}

#[derive(Default)]
pub(super) struct Groups {
    pub(super) by_id: IdMap<Group>,
    by_name: SplitTable<GroupId>,
}

impl Groups {
    pub(super) fn find(&self, wanted: &GroupName) -> Option<GroupId> {
        let same = |&id: &GroupId| (wanted.same)(&self.by_id[id].name, &wanted.name);
        self.by_name.find(wanted.hash, same).copied()
    }

    /// Makes a group with no members yet.
    pub(super) fn create(&mut self, GroupName { hash, name, .. }: GroupName) -> GroupId {
        let group = Group { hash, name, members: 0, running: 0, lines: Default::default() };
        let id = self.by_id.add(0, group);
        *self.by_name.find_or_insert(hash, |_| false, || id, |&id| self.by_id[id].hash)
    }

    pub(super) fn join(&mut self, id: GroupId) {
        self.by_id[id].members += 1;
    }

    /// Returns the name of a group that has lost its last member, for the caller to drop.
    pub(super) fn leave(&mut self, id: GroupId) -> Option<Box<dyn Send>> {
        self.by_id[id].members -= 1;
        if self.by_id[id].members > 0 {
            return None;
        }
        let group = self.by_id.remove(id)?;
        self.by_name.remove(group.hash, |&other| other == id, |&id| self.by_id[id].hash);
        Some(group.name)
    }
}
