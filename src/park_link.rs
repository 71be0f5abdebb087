//! What a parked future can learn about its key from the queue that polls it.
//!
//! A limit uses this so that it keeps no slot for a key that cannot run. The queue and the limit
//! know nothing else of each other.

use std::cell::RefCell;
use std::sync::Arc;
use std::task::Waker;

#[cfg(test)]
use loom::thread_local;

use crate::collections::wait_list::Wakeups;
use crate::explain::blocker::Blocker;
use crate::sync::Mutex;

thread_local! {
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro has no const form")]
    static CURRENT: RefCell<Option<ParkLink>> = RefCell::new(None);
}

/// The keys of one queue and group. Whatever blocks one of them blocks all.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Cohort {
    pub(crate) queue: u64,
    pub(crate) group: u32,
}

/// Whether a key could use what its future gives it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readiness {
    CanRun,
    /// The key is due, and has found its group full or its queue paused. The rest of its cohort
    /// would find the same.
    CohortBlocked,
    /// This key alone cannot run yet, most often because its last run failed.
    BackingOff,
    /// The queue has let go of the wait. This is final. Until then the key is to keep its place in
    /// line, even if its future has been dropped.
    Gone,
}

/// One wait of one key. Its mutex is held for no other code, so it may be taken under any other.
#[derive(Debug, Clone)]
pub(crate) struct ParkLink(Arc<(Cohort, Mutex<Shared>)>);

#[derive(Debug)]
struct Shared {
    readiness: Readiness,
    subscribers: Vec<Waker>,
    /// What the future said that it waits for, at its last poll.
    blocker: Option<Blocker>,
}

impl ParkLink {
    pub(crate) fn new(cohort: Cohort) -> Self {
        let shared =
            Shared { readiness: Readiness::CanRun, subscribers: Vec::new(), blocker: None };
        Self(Arc::new((cohort, Mutex::new(shared))))
    }

    /// The link of the parked future that this thread is polling, if there is one.
    pub(crate) fn current() -> Option<Self> {
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }

    /// Makes this the current link during `poll`, which must not unwind.
    pub(crate) fn enter<R>(&self, poll: impl FnOnce() -> R) -> R {
        let outer = CURRENT.with(|current| current.replace(Some(self.clone())));
        let result = poll();
        CURRENT.with(|current| current.replace(outer));
        result
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn cohort(&self) -> Cohort {
        self.0.0
    }

    pub(crate) fn readiness(&self) -> Readiness {
        self.0.1.lock().readiness
    }

    pub(crate) fn blocker(&self) -> Option<Blocker> {
        self.0.1.lock().blocker.clone()
    }

    pub(crate) fn set_blocker(&self, blocker: Option<Blocker>) {
        self.0.1.lock().blocker = blocker;
    }

    /// Has `waker` woken after each later change, outside the queue's mutex. It must be one of this
    /// crate's own, since it is cloned under a mutex.
    pub(crate) fn subscribe(&self, waker: Waker) {
        let mut shared = self.0.1.lock();
        if shared.readiness != Readiness::Gone {
            shared.subscribers.push(waker);
        }
    }

    pub(crate) fn has_subscribers(&self) -> bool {
        !self.0.1.lock().subscribers.is_empty()
    }

    /// Returns the subscribers to wake, if this is a change and there are any.
    pub(crate) fn set(&self, readiness: Readiness) -> Option<Wakeups> {
        let mut shared = self.0.1.lock();
        let changed = std::mem::replace(&mut shared.readiness, readiness) != readiness;
        if !changed || shared.subscribers.is_empty() {
            return None;
        }
        let mut wakeups = Wakeups::default();
        if readiness == Readiness::Gone {
            // A subscriber may hold this link, and would keep it alive.
            shared.subscribers.drain(..).for_each(|waker| wakeups.push(waker));
        } else {
            shared.subscribers.iter().for_each(|waker| wakeups.push(waker.clone()));
        }
        Some(wakeups)
    }
}
