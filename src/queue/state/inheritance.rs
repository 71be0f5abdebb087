//! A key that waits for room in its group lends its standing to a run of that group.

use super::State;
use crate::Priority;
use crate::collections::wait_list::Wakeups;
use crate::pace::rank::Lenders;
use crate::queue::store::{GroupId, Id, LabelIds, NO_LABEL, RunId, TenantId};

/// How many of a group's waiting tenants are looked at, beside the one that has just joined. It bounds the
/// cost of a join where thousands share a group.
const TENANTS_COMPARED: usize = 8;

impl<K> State<K> {
    /// Puts a queued key.
    #[inline(always)]
    pub(super) fn enqueue(&mut self, id: Id) {
        self.order.join(&mut self.keys, id);
        if !self.heirs.is_empty() {
            let LabelIds { group, tenant } = self.keys.labels(id);
            self.lend_to_group(group, Some((self.keys[id].priority, tenant)));
        }
    }

    /// For a run that waits. Its standing decides when it gets a budget, and when a worker again.
    pub(super) fn add_heir(&mut self, run_id: RunId) {
        let (run, link) = (self.keys.run(run_id).1, &self.links[run_id.get()].link);
        if run.group != NO_LABEL {
            self.heirs.entry(run.group).or_default().insert(run.seq, link.clone());
            self.lend_to_group(run.group, None);
        }
    }

    pub(super) fn remove_heir(&mut self, run_id: RunId) {
        let run = self.keys.run(run_id).1;
        let Some(heirs) = self.heirs.get_mut(&run.group) else { return };
        heirs.remove(run.seq);
        // The group has room now, so nobody waits for its other runs.
        heirs.end_loan();
        if heirs.is_empty() {
            self.heirs.remove(&run.group);
        }
    }

    #[inline(never)]
    fn lend_to_group(&mut self, id: GroupId, newcomer: Option<(Priority, TenantId)>) {
        if !self.heirs.contains_key(&id) {
            return;
        }
        let (group, mut lenders) = (&self.order.groups[id], Lenders::default());
        if let Some(level) = Priority::highest(group.waiting()).filter(|_| self.order.is_full(id)) {
            let waiting = group.tenants(level).take(TENANTS_COMPARED).map(|tenant| (level, tenant));
            for (priority, tenant) in waiting.chain(newcomer) {
                lenders.insert(self.standing(priority, tenant));
            }
        }
        let mut wakeups = Wakeups::default();
        self.heirs.entry(id).and_modify(|heirs| heirs.lend(&lenders, &mut wakeups));
        self.discards.wake(|later| *later = wakeups);
    }
}
