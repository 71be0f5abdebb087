//! The members of a pool, and the arithmetic on their weights.

use std::collections::{BTreeMap, BinaryHeap};

use super::bounds::Bounds;
use super::report::{Phase, PoolError, PoolStats};
use crate::DefaultHashBuilder;
use crate::limit::registry::Registry;
use crate::sync::Mutex;
use crate::time::{Clock, Tick};

pub(super) struct SharedPool<K> {
    pub(super) state: Mutex<PoolState<K>>,
    pub(super) hasher: DefaultHashBuilder,
    pub(super) clock: Clock,
}

pub(super) struct PoolState<K> {
    pub(super) registry: Registry<K, Status>,
    pub(super) tally: Tally,
    pub(super) bounds: Bounds,
}

#[derive(Clone, Copy)]
pub(super) struct Status {
    pub(super) weight: u32,
    pub(super) phase: Phase,
    /// When the member entered its phase.
    pub(super) since: Tick,
}

/// Sums over the members, so that most questions need no look at them.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Tally {
    /// The total weight in each phase.
    weights: [u64; 3],
    /// How many members are requested. Their weight does not tell, since it may be zero.
    requested: usize,
    /// How many running members there are of each weight.
    running: BTreeMap<u32, usize>,
}

impl Tally {
    /// Counts a member anew, in place of what it was `before`, and returns its status.
    pub(super) fn record(
        &mut self,
        before: Option<Status>,
        weight: u32,
        phase: Phase,
        now: Tick,
    ) -> Status {
        if let Some(before) = &before {
            self.remove(before);
        }
        self.weights[phase as usize] += u64::from(weight);
        match phase {
            Phase::Requested => self.requested += 1,
            Phase::Running => *self.running.entry(weight).or_default() += 1,
            Phase::Stopping => {}
        }
        let since = before.filter(|before| before.phase == phase).map_or(now, |same| same.since);
        Status { weight, phase, since }
    }

    pub(super) fn remove(&mut self, status: &Status) {
        self.weights[status.phase as usize] -= u64::from(status.weight);
        match status.phase {
            Phase::Requested => self.requested -= 1,
            Phase::Running => {
                let count = self.running.get_mut(&status.weight).expect("it was recorded");
                *count -= 1;
                if *count == 0 {
                    self.running.remove(&status.weight);
                }
            }
            Phase::Stopping => {}
        }
    }

    fn has_running_member_within(&self, weight: u64) -> bool {
        self.running.first_key_value().is_some_and(|(&lightest, _)| u64::from(lightest) <= weight)
    }
}

impl<K> PoolState<K> {
    pub(super) fn stats(&self) -> PoolStats {
        let [requested, running, stopping] = self.tally.weights;
        let Bounds { min, max, spare, .. } = self.bounds;
        PoolStats { requested, running, stopping, min, max, quota: self.bounds.quota(), spare }
    }

    pub(super) fn check_room(&self, weight: u32) -> Result<(), PoolError> {
        let stats @ PoolStats { max, quota, .. } = self.stats();
        if stats.supply() + u64::from(weight) > max {
            return Err(PoolError::OverMax { weight, max });
        }
        if stats.total() + u64::from(weight) > quota {
            return Err(PoolError::OverQuota { weight, quota });
        }
        Ok(())
    }

    pub(super) fn shortfall(&self, demand: u64) -> u64 {
        let stats = self.stats();
        let wanted = demand.max(stats.min);
        if stats.running >= wanted {
            return 0;
        }
        let target = wanted.saturating_add(stats.spare).min(stats.max);
        target.saturating_sub(stats.supply()).min(stats.quota.saturating_sub(stats.total()))
    }

    /// The members that the demand can do without, in no order.
    pub(super) fn surplus(&self, demand: u64) -> Vec<(&K, Status)> {
        let stats = self.stats();
        let Some(mut excess) = stats.running.checked_sub(demand.max(stats.min)) else {
            return Vec::new();
        };
        let mut surplus = Vec::new();
        if self.tally.requested > 0 {
            surplus.extend(self.members().filter(|(_, status)| status.phase == Phase::Requested));
        }
        if !self.tally.has_running_member_within(excess) {
            return surplus;
        }
        // A heap is built in linear time, and orders only the members that are taken from it.
        let running = Vec::from_iter(self.members().filter(|it| it.1.phase == Phase::Running));
        let mut newest: BinaryHeap<_> = running.iter().map(|it| it.1.since).zip(0..).collect();
        while self.tally.has_running_member_within(excess) {
            let Some((_, index)) = newest.pop() else { break };
            let member @ (_, Status { weight, .. }) = running[index];
            if let Some(left) = excess.checked_sub(weight.into()) {
                excess = left;
                surplus.push(member);
            }
        }
        surplus
    }

    pub(super) fn members(&self) -> impl Iterator<Item = (&K, Status)> {
        self.registry.members.iter().map(|(key, record)| (key, record.value))
    }

    pub(super) fn check_invariants(&self) {
        self.registry.check_invariants();
        assert!(self.bounds.min <= self.bounds.max, "min is above max");
        let mut recount = Tally::default();
        for (_, status) in self.members() {
            recount.record(None, status.weight, status.phase, status.since);
        }
        assert_eq!(self.tally, recount, "the tally differs from the members");
    }
}
