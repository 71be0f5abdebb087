//! Tracks which work queues are paused and which groups are full. Their keys could not run, so the
//! scheduler must not offer them a slot.
//!
//! The scheduler learns this from the status of its waiters. One waiter that reports `Paused` or
//! `GroupFull` blocks its whole work queue or group, until that waiter's status changes.
//!
//! Waiters are queued in *classes* of equal waiters. A group can fill and empty with every run, so
//! blocking and unblocking must not visit every class that they affect:
//!
//! - **A paused work queue's** classes stay in the wait queues. Each wait queue keeps them in a
//!   [`Partition`] of their own, and skips that.
//! - **A full group's** classes are moved lazily, since groups are too many to have a partition
//!   each. A class moves from the wait queues to here when the scheduler next looks at it. Once the
//!   group has room, the class moves back only when it could be served next.

use std::collections::BTreeMap;

use super::class_queue::{ClassId, ClassQueue, Partition};
use crate::context::Cohort;
use crate::pace::rank::Rank;

#[derive(Default)]
pub(super) struct Blocked {
    /// How many waiters report each queue as paused, and each group as full.
    paused: BTreeMap<Partition, usize>,
    full: BTreeMap<Cohort, usize>,
    /// The classes that have left the wait queues because their group was full.
    classes: BTreeMap<(Cohort, Rank), ClassId>,
    /// The candidates to move back. For every group that has room again, it has at least the first
    /// class of each priority level.
    returning: ClassQueue,
}

/// Adds a report if `more`, and otherwise removes one. Returns whether the count has left or
/// reached zero.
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

    /// Adds or removes a report. Returns whether that has blocked or unblocked the work queue.
    pub(super) fn count_paused(&mut self, partition: Partition, more: bool) -> bool {
        count(&mut self.paused, partition, more)
    }

    /// Adds or removes a report. When the last one goes, the first classes of the group become
    /// candidates to move back.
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

    /// Makes the group's first class from `level` on a candidate, unless the group is full.
    fn schedule_return(&mut self, cohort: Cohort, level: Rank) {
        let Some((&(of, rank), &class)) = self.classes.range((cohort, level)..).next() else {
            return;
        };
        if of == cohort && !self.is_full(cohort) {
            self.returning.insert(Partition::of(cohort.queue), rank, class);
        }
    }

    /// Takes a candidate that outranks every class of its partition and level in `whole`, the wait
    /// queue of the whole limit. Low levels are checked too: a class has to be in the wait queue to
    /// be counted as passed over, which is what keeps it from starving.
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
