//! Runs that had to give up their worker, and whose waits have not moved since.
//!
//! Such a run waits on this crate beside something that the queue cannot see into, such as a heartbeat. That
//! may wake it every few seconds, and it then keeps its next worker until its wait times out again. A crowd
//! of them would hold up every run that has something to do. So of those that nothing but such a wake-up has
//! reached, one at a time competes for a worker.

use super::State;
use super::records::Worker;
use crate::queue::store::RunId;

impl<K> State<K> {
    /// For a suspended run that is woken. Says whether it is dormant, and so waits behind the others that are.
    pub(super) fn stays_dormant(&mut self, run: RunId) -> bool {
        let linked = &mut self.links[run.get()];
        let is_dormant = linked.timed_out_after.is_some_and(|ended| linked.link.doze(ended));
        if is_dormant {
            linked.dormant.get_or_insert_with(|| self.dormant.push_back(run));
        } else {
            self.forget_dormant(run);
        }
        is_dormant
    }

    pub(super) fn forget_dormant(&mut self, run: RunId) {
        if let Some(waiter) = self.links[run.get()].dormant.take() {
            self.dormant.remove(waiter);
        }
    }

    /// Puts the first of them among the woken runs, unless it is there.
    pub(super) fn rouse_dormant(&mut self) {
        let Some((_, &run)) = self.dormant.front() else { return };
        if let Worker::Suspended { woken: None, .. } = self.links[run.get()].worker {
            self.rank_woken(run);
        }
    }
}
