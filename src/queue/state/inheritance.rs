//! A key that waits for room in its group lends its priority to a run of that group.

use super::State;
use crate::Priority;
use crate::collections::wait_list::Wakeups;
use crate::queue::store::{GroupId, Id, NO_LABEL, RunId};

impl<K> State<K> {
    /// Puts a key in line.
    #[inline(always)]
    pub(super) fn join_line(&mut self, id: Id) {
        self.order.join(&mut self.keys, id);
        if !self.heirs.is_empty() {
            self.lend_to_group(self.keys.labels(id).group);
        }
    }

    /// For a run that waits. Its priority decides when it gets a budget, and when a worker again.
    pub(super) fn add_heir(&mut self, run_id: RunId) {
        let (run, link) = (self.keys.run(run_id).1, &self.links[run_id.get()].link);
        if run.group != NO_LABEL {
            self.heirs.entry(run.group).or_default().add_holder(run.place, link.clone());
            self.lend_to_group(run.group);
        }
    }

    pub(super) fn remove_heir(&mut self, run_id: RunId) {
        let run = self.keys.run(run_id).1;
        let Some(heirs) = self.heirs.get_mut(&run.group) else { return };
        heirs.remove_holder(run.place);
        // The group has room now, so nobody waits for its other runs.
        heirs.lend(None, &mut Wakeups::default());
        if !heirs.has_holders() {
            self.heirs.remove(&run.group);
        }
    }

    #[inline(never)]
    fn lend_to_group(&mut self, group: GroupId) {
        let Some(heirs) = self.heirs.get_mut(&group) else { return };
        let highest = Priority::highest(self.order.groups[group].waiting());
        let mut wakeups = Wakeups::default();
        heirs.lend(highest.filter(|_| self.order.is_full(group)), &mut wakeups);
        self.wake_later(|later| *later = wakeups);
    }
}
