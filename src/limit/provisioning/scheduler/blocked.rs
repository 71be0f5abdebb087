//! The queues and groups that cannot run a key, and the classes that have left the lines for a group.
//!
//! One key's report blocks all of its queue or group, until that key's status changes. A paused queue's
//! classes stay where they are, since each line can skip its lane. Groups are too many for lanes, and
//! one fills and empties with every run, so neither change may visit all its classes. A class leaves the
//! lines only when it is next looked at, and returns only when it could be next.

use std::collections::BTreeMap;

use super::line::{ClassId, Lane, Line};
use crate::context::Cohort;
use crate::pace::rank::Rank;

#[derive(Default)]
pub(super) struct Blocked {
    /// How many waiters report each queue as paused, and each group as full.
    paused: BTreeMap<Lane, usize>,
    full: BTreeMap<Cohort, usize>,
    classes: BTreeMap<(Cohort, Rank), ClassId>,
    /// Among others, the first class on each level of every group that is no longer full.
    returning: Line,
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

    pub(super) fn is_paused(&self, lane: Lane) -> bool {
        self.paused.contains_key(&lane)
    }

    pub(super) fn is_full(&self, cohort: Cohort) -> bool {
        self.full.contains_key(&cohort)
    }

    /// Says whether that has changed the state of the queue.
    pub(super) fn count_paused(&mut self, lane: Lane, more: bool) -> bool {
        count(&mut self.paused, lane, more)
    }

    pub(super) fn count_full(&mut self, cohort: Cohort, more: bool) {
        if count(&mut self.full, cohort, more) {
            Rank::levels().into_iter().for_each(|level| self.call_first(cohort, level));
        }
    }

    pub(super) fn insert(&mut self, cohort: Cohort, rank: Rank, class: ClassId) {
        self.classes.insert((cohort, rank), class);
    }

    pub(super) fn remove(&mut self, cohort: Cohort, rank: Rank) {
        self.classes.remove(&(cohort, rank));
        self.returning.remove(Lane::of(cohort.queue), rank);
        self.call_first(cohort, rank.start_of_level());
    }

    fn call_first(&mut self, cohort: Cohort, level: Rank) {
        let Some((&(of, rank), &class)) = self.classes.range((cohort, level)..).next() else {
            return;
        };
        if of == cohort && !self.is_full(cohort) {
            self.returning.insert(Lane::of(cohort.queue), rank, class);
        }
    }

    /// A class that may be able to run again, and has nobody of its lane and level ahead of it for the
    /// whole limit. Each level is looked at, so that a low one is there to be counted as passed over.
    #[inline]
    pub(super) fn next_to_return(&mut self, whole: &Line) -> Option<ClassId> {
        if self.returning.is_empty() { None } else { self.take_returning(whole) }
    }

    fn take_returning(&mut self, whole: &Line) -> Option<ClassId> {
        let lanes = self.returning.heads().map(|(lane, _)| lane);
        let mut parts = lanes.flat_map(|lane| Rank::levels().map(|level| (lane, level)));
        let next = parts.find_map(|(lane, level)| {
            let (rank, class) = self.returning.first_on_level(lane, level)?;
            let is_next = whole.first_on_level(lane, level).is_none_or(|(first, _)| first > rank);
            is_next.then_some((lane, rank, class))
        });
        drop(parts);
        let (lane, rank, class) = next?;
        self.returning.remove(lane, rank);
        Some(class)
    }

    pub(super) fn len(&self) -> usize {
        self.classes.len()
    }
}
