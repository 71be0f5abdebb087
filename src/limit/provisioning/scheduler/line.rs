//! The classes that wait at one gate, in the order of their ranks.
//!
//! Each queue's classes are in a lane of their own, so that a paused queue is skipped without a visit
//! to any of them. An operation takes logarithmic time for each lane, and queues are few.

use std::collections::BTreeMap;
use std::iter::successors;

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
    classes: BTreeMap<(Lane, Rank), ClassId>,
    pub(super) passed_over: PassedOver,
}

impl Line {
    pub(super) fn len(&self) -> usize {
        self.classes.len()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.classes.is_empty()
    }

    pub(super) fn insert(&mut self, lane: Lane, rank: Rank, class: ClassId) {
        self.classes.insert((lane, rank), class);
    }

    pub(super) fn remove(&mut self, lane: Lane, rank: Rank) {
        self.classes.remove(&(lane, rank));
    }

    /// The first class of each lane.
    pub(super) fn heads(&self) -> impl Iterator<Item = (Lane, Ranked)> {
        let last = self.classes.last_key_value().map_or(Lane::NONE, |(key, _)| key.0);
        successors(self.classes.first_key_value(), move |&(&(lane, _), _)| {
            (lane < last).then(|| self.classes.range((Lane(lane.0 + 1), Rank::MIN)..).next())?
        })
        .map(|(&(lane, rank), &class)| (lane, (rank, class)))
    }

    pub(super) fn has_several_lanes(&self) -> bool {
        self.heads().nth(1).is_some()
    }

    /// The first class in the lanes that count.
    pub(super) fn first(&self, counts: impl Fn(Lane) -> bool) -> Option<Ranked> {
        self.heads().filter(|&(lane, _)| counts(lane)).map(|(_, head)| head).min()
    }

    pub(super) fn has_ahead(&self, rank: Rank, counts: impl Fn(Lane) -> bool) -> bool {
        self.heads().any(|(lane, (head, _))| head < rank && counts(lane))
    }

    /// The first class of a lane on the level that begins at `start`.
    pub(super) fn first_on_level(&self, lane: Lane, start: Rank) -> Option<Ranked> {
        let (&(found, rank), &class) = self.classes.range((lane, start)..).next()?;
        (found == lane && rank.start_of_level() == start).then_some((rank, class))
    }

    /// The first class of this priority that is not overdue, in the lanes that count.
    pub(super) fn first_with(
        &self,
        priority: Priority,
        counts: impl Fn(Lane) -> bool,
    ) -> Option<Ranked> {
        let lanes = self.heads().map(|(lane, _)| lane).filter(|&lane| counts(lane));
        lanes.filter_map(|lane| self.first_on_level(lane, Rank::first_of(priority))).min()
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
        let firsts = Priority::ALL.map(|priority| self.first_with(priority, &counts));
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
