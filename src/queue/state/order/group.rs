//! A group's wait queues, and the keys that it serves out of turn so that none starves.

use std::collections::BTreeSet;
use std::iter::successors;

use super::front_map::FrontMap;
use super::rotation::TenantRank;
use crate::Priority;
use crate::pace::priority::PassedOver;
use crate::queue::store::{NO_LABEL, Seq, TenantId, WaitQueueId};

/// A tenant that is busy elsewhere is never at the front when a slow group has room. So at one in
/// this many of its hand-outs, a group visits the next of its own tenants.
const HAND_OUTS_FOR_A_VISIT: u8 = 2;

#[derive(Clone, Copy)]
pub(super) struct GroupQueue {
    pub(super) queue: WaitQueueId,
    pub(super) oldest: Seq,
    /// The newest key that its tenant had been served when this wait queue last was. A visit serves the wait queue only
    /// once the tenant has had a newer one, so visits never outrun the tenant's own turns.
    pub(super) served_after: Seq,
    /// The earliest rank that its tenant could have had when it was blocked.
    pub(super) blocked_at: Option<TenantRank>,
}

#[derive(Default)]
pub(in crate::queue::state) struct Group {
    pub(super) running: usize,
    pub(super) queues: FrontMap<(Priority, TenantId), GroupQueue>,
    pub(super) queues_by_level: [u32; 3],
    pub(super) blocked: BTreeSet<(Priority, TenantRank, TenantId)>,
    /// Counts only this group's hand-outs. Keys elsewhere may take each turn that the queue gives a level, so
    /// the queue's count alone would let a busy group starve its own lower keys.
    pub(super) passed_over: PassedOver,
    /// For each level: the tenant that was visited last, and the hand-outs since.
    visits: [(TenantId, u8); 3],
}

impl Group {
    pub(in crate::queue::state) fn waiting(&self) -> [bool; 3] {
        self.queues_by_level.map(|queues| queues > 0)
    }

    /// The tenants that have queued keys at this priority.
    pub(in crate::queue::state) fn tenants(
        &self,
        level: Priority,
    ) -> impl Iterator<Item = TenantId> {
        let from =
            move |tenant| self.queues.first_from((level, tenant)).filter(|it| it.0.0 == level);
        successors(from(NO_LABEL), move |((_, last), _)| from(last + 1))
            .map(|((_, tenant), _)| tenant)
    }

    pub(super) fn owes_visit(&self, level: Priority) -> bool {
        self.visits[level as usize].1 >= HAND_OUTS_FOR_A_VISIT - 1
    }

    pub(super) fn next_to_visit(&self, level: Priority) -> Option<(TenantId, GroupQueue)> {
        let from = |tenant| self.queues.first_from((level, tenant)).filter(|(at, _)| at.0 == level);
        let next = from(self.visits[level as usize].0 + 1).or_else(|| from(NO_LABEL));
        next.map(|((_, tenant), queue)| (tenant, queue))
    }

    #[inline]
    pub(super) fn start_run(
        &mut self,
        (level, tenant): (Priority, TenantId),
        visited: Option<TenantId>,
        newest_served: Seq,
    ) {
        self.running += 1;
        if let Some(queue) = self.queues.get_mut((level, tenant)) {
            queue.served_after = newest_served;
        }
        self.passed_over.serve(level, self.waiting());
        let visit = &mut self.visits[level as usize];
        *visit = visited.map_or((visit.0, visit.1 + 1), |tenant| (tenant, 0));
    }
}
