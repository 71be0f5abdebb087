//! The work queues that are paused and the groups that are full, whose keys cannot use a slot.
//!
//! One key's report blocks all of its queue or group, until that key's status changes. A paused queue's
//! classes stay where they are, since each wait queue can skip their partition. Groups are too many for
//! partitions, and one fills and empties with every run, so neither change may visit all its classes. A
//! class of a full group leaves the wait queues only when it is next looked at, and returns only
//! when it could be served next.

use std::collections::BTreeMap;

use super::class_queue::{ClassId, ClassQueue, Partition};
use crate::context::Cohort;
use crate::pace::rank::Rank;

#[derive(Default)]
pub(super) struct Blocked {
    /// How many waiters report each queue as paused, and each group as full.
    paused: BTreeMap<Partition, usize>,
    full: BTreeMap<Cohort, usize>,
    classes: BTreeMap<(Cohort, Rank), ClassId>,
    /// Among others, the first class on each level of every group that is no longer full.
    returning: ClassQueue,
}

/// Counts one report more or fewer, and says whether it is the first or was the last.
fn count<T: Ord + Copy>(reports: &mut BTreeMap<T, usize>, of: T, more: bool) -> bool {
    let count = reports.entry(of).or_default();
    *count = if more { *count + 1 } else { *count - 1 };
    if more { *count == 1 } else { *count == 0 && reports.remove(&of).is_some() }
}

impl Blocked {
    pub(super) fn blocks_nobody(&self) -> bool {
        self.paused.is_empty() && self.full.is_empty()
    }

    pub(super) fn is_paused(&self, partition: Partition) -> bool {
        self.paused.contains_key(&partition)
    }

    pub(super) fn is_full(&self, cohort: Cohort) -> bool {
        self.full.contains_key(&cohort)
    }

    /// Says whether that has changed the state of the queue.
    pub(super) fn count_paused(&mut self, partition: Partition, more: bool) -> bool {
        count(&mut self.paused, partition, more)
    }

    pub(super) fn count_full(&mut self, cohort: Cohort, more: bool) {
        if count(&mut self.full, cohort, more) {
            Rank::levels().into_iter().for_each(|level| self.schedule_return(cohort, level));
        }
    }

    pub(super) fn insert(&mut self, cohort: Cohort, rank: Rank, class: ClassId) {
        self.classes.insert((cohort, rank), class);
    }

    pub(super) fn remove(&mut self, cohort: Cohort, rank: Rank) {
        self.classes.remove(&(cohort, rank));
        self.returning.remove(Partition::of(cohort.queue), rank);
        self.schedule_return(cohort, rank.start_of_level());
    }

    fn schedule_return(&mut self, cohort: Cohort, level: Rank) {
        let Some((&(of, rank), &class)) = self.classes.range((cohort, level)..).next() else {
            return;
        };
        if of == cohort && !self.is_full(cohort) {
            self.returning.insert(Partition::of(cohort.queue), rank, class);
        }
    }

    /// A class whose group has room again, and that would be first of its partition and level for
    /// the whole limit. Every level is looked at, so that a low one is present to be counted as
    /// passed over.
    #[inline]
    pub(super) fn next_to_return(&mut self, whole: &ClassQueue) -> Option<ClassId> {
        if self.returning.is_empty() { None } else { self.take_returning(whole) }
    }

    fn take_returning(&mut self, whole: &ClassQueue) -> Option<ClassId> {
        let partitions = self.returning.heads().map(|(partition, _)| partition);
        let mut parts =
            partitions.flat_map(|partition| Rank::levels().map(|level| (partition, level)));
        let next = parts.find_map(|(partition, level)| {
            let (rank, class) = self.returning.first_on_level(partition, level)?;
            let is_next =
                whole.first_on_level(partition, level).is_none_or(|(first, _)| first > rank);
            is_next.then_some((partition, rank, class))
        });
        drop(parts);
        let (partition, rank, class) = next?;
        self.returning.remove(partition, rank);
        Some(class)
    }

    pub(super) fn len(&self) -> usize {
        self.classes.len()
    }
}
