//! The classes that wait at one gate, in the order of their ranks.
//!
//! Each queue's classes are in a lane of their own, so that a paused queue is skipped without a visit
//! to any of them. An operation takes logarithmic time for each lane, and queues are few.

use super::sorted::SortedSet;
use crate::Priority;
use crate::collections::addressed_map::Address;
use crate::pace::priority::PassedOver;
use crate::pace::rank::Rank;

pub(super) type ClassId = Address;

/// The queue in which a waiter's key is parked, if there is one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lane(u64);

impl Lane {
    pub(super) const NONE: Self = Self(0);

    pub(super) fn of(queue: u64) -> Self {
        Self(queue + 1)
    }
}

/// A class, by the rank of its first waiter.
pub(super) type Ranked = (Rank, ClassId);

#[derive(Default)]
pub(super) struct Line {
    /// In no order, and none is empty.
    lanes: Vec<(Lane, SortedSet<Ranked>)>,
    pub(super) passed_over: PassedOver,
}

/// The first class on the level that begins at `start`.
#[inline]
fn first_on_level(classes: &SortedSet<Ranked>, start: Rank) -> Option<Ranked> {
    classes.first_from(|&(rank, _)| rank < start).filter(|(rank, _)| rank.start_of_level() == start)
}

impl Line {
    pub(super) fn len(&self) -> usize {
        self.lanes.iter().map(|(_, classes)| classes.len()).sum()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub(super) fn insert(&mut self, lane: Lane, rank: Rank, class: ClassId) {
        let at = self.position(lane).unwrap_or_else(|| {
            // Each scope has a line, and most have one lane.
            self.lanes.reserve_exact(1);
            self.lanes.push((lane, SortedSet::default()));
            self.lanes.len() - 1
        });
        self.lanes[at].1.insert((rank, class));
    }

    pub(super) fn remove(&mut self, lane: Lane, rank: Rank) {
        let Some(at) = self.position(lane) else { return };
        let classes = &mut self.lanes[at].1;
        if classes.remove_by_key(rank, |&(rank, _)| rank) && classes.is_empty() {
            self.lanes.swap_remove(at);
        }
    }

    fn position(&self, lane: Lane) -> Option<usize> {
        self.lanes.iter().position(|&(other, _)| other == lane)
    }

    /// The first class of each lane.
    pub(super) fn heads(&self) -> impl Iterator<Item = (Lane, Ranked)> {
        self.lanes.iter().filter_map(|(lane, classes)| Some((*lane, classes.first()?)))
    }

    pub(super) fn has_several_lanes(&self) -> bool {
        self.lanes.len() > 1
    }

    /// The best class that `pick` finds in the lanes that count.
    #[inline]
    fn best(
        &self,
        counts: impl Fn(Lane) -> bool,
        pick: impl Fn(&SortedSet<Ranked>) -> Option<Ranked>,
    ) -> Option<Ranked> {
        let mut best: Option<Ranked> = None;
        for (lane, classes) in &self.lanes {
            let Some(class) = pick(classes) else { continue };
            if best.is_none_or(|best| class.0 < best.0) && counts(*lane) {
                best = Some(class);
            }
        }
        best
    }

    /// The first class in the lanes that count.
    #[inline]
    pub(super) fn first(&self, counts: impl Fn(Lane) -> bool) -> Option<Ranked> {
        self.best(counts, SortedSet::first)
    }

    pub(super) fn has_ahead(&self, rank: Rank, counts: impl Fn(Lane) -> bool) -> bool {
        self.heads().any(|(lane, (head, _))| head < rank && counts(lane))
    }

    /// The first class of a lane on the level that begins at `start`.
    pub(super) fn first_on_level(&self, lane: Lane, start: Rank) -> Option<Ranked> {
        first_on_level(&self.lanes[self.position(lane)?].1, start)
    }

    /// The first class of this priority that is not overdue, in the lanes that count.
    pub(super) fn first_with(
        &self,
        priority: Priority,
        counts: impl Fn(Lane) -> bool,
    ) -> Option<Ranked> {
        self.best(counts, |classes| first_on_level(classes, Rank::first_of(priority)))
    }

    /// Notes that a class in this line passes, and returns the one that this makes overdue.
    pub(super) fn serve(
        &mut self,
        served: Priority,
        counts: impl Fn(Lane) -> bool,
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
