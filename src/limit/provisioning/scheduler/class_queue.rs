//! The classes that wait at one constraint, in the order of their ranks.
//!
//! The classes of each work queue are in a partition of their own, so that a paused queue is skipped
//! without a visit to any of them. An operation visits each partition, and work queues are few.

use super::sorted::SortedSet;
use crate::Priority;
use crate::collections::addressed_map::Address;
use crate::pace::priority::PassedOver;
use crate::pace::rank::Rank;

pub(super) type ClassId = Address;

/// The queue in which a waiter's key is parked, if there is one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Partition(u64);

impl Partition {
    pub(super) const NONE: Self = Self(0);

    pub(super) fn of(queue: u64) -> Self {
        Self(queue + 1)
    }
}

/// A class, by the rank of its first waiter.
pub(super) type Ranked = (Rank, ClassId);

#[derive(Default)]
pub(super) struct ClassQueue {
    /// In no order, and none is empty.
    partitions: Vec<(Partition, SortedSet<Ranked>)>,
    pub(super) passed_over: PassedOver,
}

/// The first class on the level that begins at `start`.
#[inline]
fn first_on_level(classes: &SortedSet<Ranked>, start: Rank) -> Option<Ranked> {
    classes.first_from(|&(rank, _)| rank < start).filter(|(rank, _)| rank.start_of_level() == start)
}

impl ClassQueue {
    pub(super) fn len(&self) -> usize {
        self.partitions.iter().map(|(_, classes)| classes.len()).sum()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.partitions.is_empty()
    }

    pub(super) fn insert(&mut self, partition: Partition, rank: Rank, class: ClassId) {
        let at = self.position(partition).unwrap_or_else(|| {
            // Each scope has a wait queue, and most have one partition.
            self.partitions.reserve_exact(1);
            self.partitions.push((partition, SortedSet::default()));
            self.partitions.len() - 1
        });
        self.partitions[at].1.insert((rank, class));
    }

    pub(super) fn remove(&mut self, partition: Partition, rank: Rank) {
        let Some(at) = self.position(partition) else { return };
        let classes = &mut self.partitions[at].1;
        if classes.remove_by_key(rank, |&(rank, _)| rank) && classes.is_empty() {
            self.partitions.swap_remove(at);
        }
    }

    fn position(&self, partition: Partition) -> Option<usize> {
        self.partitions.iter().position(|&(other, _)| other == partition)
    }

    /// The first class of each partition.
    pub(super) fn heads(&self) -> impl Iterator<Item = (Partition, Ranked)> {
        self.partitions
            .iter()
            .filter_map(|(partition, classes)| Some((*partition, classes.first()?)))
    }

    pub(super) fn has_several_partitions(&self) -> bool {
        self.partitions.len() > 1
    }

    /// The best class that `pick` finds in the partitions that count.
    #[inline]
    fn best(
        &self,
        counts: impl Fn(Partition) -> bool,
        pick: impl Fn(&SortedSet<Ranked>) -> Option<Ranked>,
    ) -> Option<Ranked> {
        let mut best: Option<Ranked> = None;
        for (partition, classes) in &self.partitions {
            let Some(class) = pick(classes) else { continue };
            if best.is_none_or(|best| class.0 < best.0) && counts(*partition) {
                best = Some(class);
            }
        }
        best
    }

    /// The first class in the partitions that count.
    #[inline]
    pub(super) fn first(&self, counts: impl Fn(Partition) -> bool) -> Option<Ranked> {
        self.best(counts, SortedSet::first)
    }

    pub(super) fn has_ahead(&self, rank: Rank, counts: impl Fn(Partition) -> bool) -> bool {
        self.heads().any(|(partition, (head, _))| head < rank && counts(partition))
    }

    /// The first class of a partition on the level that begins at `start`.
    pub(super) fn first_on_level(&self, partition: Partition, start: Rank) -> Option<Ranked> {
        first_on_level(&self.partitions[self.position(partition)?].1, start)
    }

    /// The first class of this priority that is not overdue, in the partitions that count.
    pub(super) fn first_with(
        &self,
        priority: Priority,
        counts: impl Fn(Partition) -> bool,
    ) -> Option<Ranked> {
        self.best(counts, |classes| first_on_level(classes, Rank::first_of(priority)))
    }

    /// Counts the levels that a served class passes over, and returns the class that this makes
    /// overdue.
    pub(super) fn serve(
        &mut self,
        served: Priority,
        counts: impl Fn(Partition) -> bool,
    ) -> Option<Ranked> {
        if self.len() == 1 {
            self.passed_over = PassedOver::default();
            return None;
        }
        // The count of the level that is served starts again, whoever else is on it.
        let first_with = |level| (level != served).then(|| self.first_with(level, &counts))?;
        let firsts = Priority::ALL.map(first_with);
        let mut waiting = firsts.map(|first| first.is_some());
        let mut counted = self.passed_over;
        counted.serve(served, waiting);
        let overdue = counted.overdue(waiting).map(|priority| priority as usize);
        // The overdue waiter leaves its level, whose count starts again.
        if let Some(level) = overdue {
            waiting[level] = false;
        }
        self.passed_over.serve(served, waiting);
        firsts[overdue?]
    }
}
