//! The classes that have stepped out of the lines because their cohort cannot run.
//!
//! A group of a queue fills and empties with every run, so neither may visit all its classes. A
//! class steps out only when it is next looked at, and returns only when it could be next.

use std::collections::BTreeMap;

use super::gate::{ClassId, GateLine, Rank};
use crate::context::Cohort;

#[derive(Default)]
pub(super) struct Sidelined {
    /// How many waiters report each cohort as blocked.
    blocked: BTreeMap<Cohort, usize>,
    classes: BTreeMap<(Cohort, Rank), ClassId>,
    /// Among others, the first class at each level of every cohort that is no longer blocked.
    returning: BTreeMap<Rank, Cohort>,
}

impl Sidelined {
    pub(super) fn is_blocked(&self, cohort: Cohort) -> bool {
        self.blocked.contains_key(&cohort)
    }

    /// Counts one waiter more, or one fewer, that reports its cohort as blocked.
    pub(super) fn count_blocked(&mut self, cohort: Cohort, more: bool) {
        let reports = self.blocked.entry(cohort).or_default();
        *reports = if more { *reports + 1 } else { *reports - 1 };
        if *reports == 0 {
            self.blocked.remove(&cohort);
            Rank::levels().into_iter().for_each(|level| self.call_first(cohort, level));
        }
    }

    pub(super) fn insert(&mut self, cohort: Cohort, rank: Rank, class: ClassId) {
        self.classes.insert((cohort, rank), class);
    }

    pub(super) fn remove(&mut self, cohort: Cohort, rank: Rank) {
        self.classes.remove(&(cohort, rank));
        self.returning.remove(&rank);
        self.call_first(cohort, rank.start_of_level());
    }

    fn call_first(&mut self, cohort: Cohort, level: Rank) {
        let first = self.classes.range((cohort, level)..).next().map(|(&key, _)| key);
        if let Some((_, rank)) = first.filter(|first| first.0 == cohort && !self.is_blocked(cohort))
        {
            self.returning.insert(rank, cohort);
        }
    }

    /// A class that can run again, and has nobody of its level ahead of it for the whole limit.
    /// Each level is looked at, so that a low one is there to be counted as passed over.
    pub(super) fn next_to_return(&mut self, whole_line: &GateLine) -> Option<ClassId> {
        while !self.returning.is_empty() {
            let (rank, cohort) = Rank::levels().into_iter().find_map(|level| {
                let (&rank, &cohort) = self.returning.range(level..).next()?;
                let ahead = whole_line.standing.range(rank.start_of_level()..rank).next();
                ahead.is_none().then_some((rank, cohort))
            })?;
            self.returning.remove(&rank);
            if !self.is_blocked(cohort) {
                return Some(self.classes[&(cohort, rank)]);
            }
        }
        None
    }

    pub(super) fn len(&self) -> usize {
        self.classes.len()
    }
}
