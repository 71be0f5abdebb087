//! The groups or the tenants that keys belong to, compared exactly and kept only while in use.

use std::any::Any;
use std::ops::{Index, IndexMut};

use crate::queue::store::{IdMap, LabelId, NO_LABEL, SplitTable};

type Name = Box<dyn Any + Send>;

/// The user's name for a group or a tenant. Its type is erased, so that it is no parameter of the
/// queue.
pub(crate) struct Label {
    hash: u64,
    name: Name,
    same: fn(&Name, &Name) -> bool,
}

impl Label {
    pub(crate) fn new<T: Eq + Send + 'static>(hash: u64, name: T) -> Self {
        let same = |a: &Name, b: &Name| a.downcast_ref::<T>() == b.downcast_ref::<T>();
        Self { hash, name: Box::new(name), same }
    }
}

/// What a queue that has groups or tenants is told with each key.
pub(crate) struct Labels {
    pub(crate) group: Option<Label>,
    pub(crate) tenant: Option<Label>,
    pub(crate) weight: u32,
}

struct Record<V> {
    hash: u64,
    name: Name,
    /// The entries and the runs that refer to it.
    members: usize,
    value: V,
}

/// A value for each label that is in use, and one under [`NO_LABEL`] for the keys that have none.
#[derive(Default)]
pub(super) struct Labelled<V> {
    unlabelled: V,
    by_id: IdMap<Record<V>>,
    by_name: SplitTable<LabelId>,
}

impl<V: Default> Labelled<V> {
    /// `None` if the label needs a new record.
    #[inline]
    pub(super) fn find(&self, label: Option<&Label>) -> Option<LabelId> {
        let Some(label) = label else { return Some(NO_LABEL) };
        let same = |&id: &LabelId| (label.same)(&self.by_id[id].name, &label.name);
        self.by_name.find(label.hash, same).copied()
    }

    /// Takes the label, and makes it a record with no members yet.
    pub(super) fn create(&mut self, label: &mut Option<Label>) -> LabelId {
        let Some(Label { hash, name, .. }) = label.take() else { return NO_LABEL };
        let record = Record { hash, name, members: 0, value: V::default() };
        let id = self.by_id.add(NO_LABEL + 1, record);
        *self.by_name.find_or_insert(hash, |_| false, || id, |&id| self.by_id[id].hash)
    }

    #[inline(always)]
    pub(super) fn join(&mut self, id: LabelId) -> &mut V {
        if id == NO_LABEL {
            return &mut self.unlabelled;
        }
        let record = &mut self.by_id[id];
        record.members += 1;
        &mut record.value
    }

    /// Returns the name of a record that has lost its last member, for the caller to drop.
    #[inline(always)]
    pub(super) fn leave(&mut self, id: LabelId) -> Option<Box<dyn Send>> {
        let record = (id != NO_LABEL).then(|| &mut self.by_id[id])?;
        record.members -= 1;
        if record.members > 0 { None } else { self.remove(id) }
    }

    #[inline(never)]
    fn remove(&mut self, id: LabelId) -> Option<Box<dyn Send>> {
        let record = self.by_id.remove(id)?;
        self.by_name.remove(record.hash, |&other| other == id, |&id| self.by_id[id].hash);
        Some(record.name)
    }

    pub(super) fn contains(&self, id: LabelId) -> bool {
        self.by_id.get(id).is_some()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (LabelId, &V)> {
        let labelled = self.by_id.iter().map(|(id, record)| (id, &record.value));
        labelled.chain([(NO_LABEL, &self.unlabelled)])
    }

    pub(super) fn check_members(&self, members: impl Iterator<Item = LabelId>) {
        let mut counts = std::collections::BTreeMap::new();
        members.filter(|&id| id != NO_LABEL).for_each(|id| *counts.entry(id).or_insert(0) += 1);
        assert_eq!(counts, self.by_id.iter().map(|(id, record)| (id, record.members)).collect());
    }
}

impl<V> Index<LabelId> for Labelled<V> {
    type Output = V;

    #[inline]
    fn index(&self, id: LabelId) -> &V {
        if id == NO_LABEL { &self.unlabelled } else { &self.by_id[id].value }
    }
}

impl<V> IndexMut<LabelId> for Labelled<V> {
    #[inline]
    fn index_mut(&mut self, id: LabelId) -> &mut V {
        if id == NO_LABEL { &mut self.unlabelled } else { &mut self.by_id[id].value }
    }
}
