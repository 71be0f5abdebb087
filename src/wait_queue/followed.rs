//! The runs whose workers a wait queue follows.
//!
//! A waiter is filed by whether its run has a worker, and its next poll files it anew. Two kinds of waiter
//! need more than that. One inside a combinator is not polled when its run gets a worker back, and may have no
//! alarm. One that is blocked is never the leader, so nothing else would show that its run has lent
//! its worker.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;

use crate::collections::wait_list::WaiterId;
use crate::context::{RunLink, Subscription};

/// By the address of each run's link. A fan-out has one subscription, however many its waiters.
#[derive(Default)]
pub(super) struct Followed(BTreeMap<usize, (BTreeSet<WaiterId>, Subscription)>);

impl Followed {
    pub(super) fn insert(&mut self, run: &RunLink, id: WaiterId, waker: impl FnOnce() -> Waker) {
        let new = || (BTreeSet::new(), run.watch_worker(waker()));
        self.0.entry(run.address()).or_insert_with(new).0.insert(id);
    }

    pub(super) fn remove(&mut self, address: usize, id: WaiterId) {
        if self.0.get_mut(&address).is_some_and(|(ids, _)| ids.remove(&id) && ids.is_empty()) {
            self.0.remove(&address);
        }
    }

    /// The oldest waiter of the run, if that has a worker.
    pub(super) fn oldest_with_worker(&self, address: usize) -> Option<WaiterId> {
        let (ids, subscription) = self.0.get(&address)?;
        ids.first().copied().filter(|_| !subscription.link().is_suspended())
    }
}
