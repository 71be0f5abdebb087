//! Runs that had to give up their worker, and whose waits have not moved since.
//!
//! Such a run waits on this crate beside something that the queue cannot see into, such as a heartbeat. That
//! may wake it every few seconds, and it then keeps its next worker until its wait times out again. A crowd
//! of them would hold up everybody who has something to do. So those that nothing but such a wake-up has
//! reached come last, and compete for a worker one at a time.

use super::State;
use super::records::Worker;
use crate::collections::wait_list::WaitList;
use crate::queue::store::RunId;

/// How many workers may go to others before a dormant run competes for one.
const PATIENCE: u8 = 9;

/// The dormant runs that have been woken, oldest first. At most the first is among the woken runs.
#[derive(Default)]
pub(super) struct Dormant {
    pub(super) runs: WaitList<RunId>,
    passed_over: u8,
}

impl Dormant {
    pub(super) fn pass_over(&mut self) {
        self.passed_over = self.passed_over.saturating_add(1);
    }
}

impl<K> State<K> {
    /// For a suspended run that is woken. Says whether it is dormant, and so waits behind the others that are.
    pub(super) fn stays_dormant(&mut self, run: RunId) -> bool {
        let linked = &mut self.links[run.get()];
        let is_dormant = linked.timed_out_after.is_some_and(|ended| linked.link.doze(ended));
        if is_dormant {
            linked.dormant.get_or_insert_with(|| self.dormant.runs.push_back(run));
        } else {
            self.forget_dormant(run);
        }
        is_dormant
    }

    pub(super) fn forget_dormant(&mut self, run: RunId) {
        if let Some(waiter) = self.links[run.get()].dormant.take() {
            self.dormant.runs.remove(waiter);
        }
    }

    /// Puts the first of them among the woken runs, if its turn has come. `could_start` is for a new key.
    pub(super) fn rouse_dormant(&mut self, could_start: bool) {
        let Some((_, &run)) = self.dormant.runs.front() else { return };
        let Worker::Suspended { woken: None, .. } = self.links[run.get()].worker else { return };
        let has_rival =
            self.order.rotation.has_woken() || (could_start && self.order.has_runnable(&self.keys));
        if !has_rival || self.dormant.passed_over > PATIENCE {
            self.dormant.passed_over = 0;
            self.rank_woken(run);
        }
    }
}
