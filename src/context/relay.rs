//! The wakers by which a queue tells a wait from a call.
//!
//! A pending future keeps the waker that it was last polled with. So the queue polls a handler with a fresh
//! one, and each wait on this crate swaps that for one of its own. If anybody has kept the first, the
//! handler is waiting for something else too: a call.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use super::link::RunLink;
use crate::collections::wait_list::WaiterId;

/// What is polled with a relay.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// Code that may make a call. Whoever keeps its waker is taken for one.
    Work,
    Wait {
        is_aside: bool,
        is_for_slot: bool,
    },
    /// A future that is neither work nor a reason to lend the worker, such as `closed`.
    Passive,
}

/// The waker of a combinator between a future and its task, such as that of `FuturesUnordered`. It is in
/// an `Arc` so that passing it on runs no user code.
pub(super) type Parent = Option<Arc<Waker>>;

/// A wait's request that its run keep its worker.
#[derive(Clone, Copy)]
pub(super) struct KeepWorker {
    /// The wait ends at a set time, whatever other runs do.
    pub(super) is_timed: bool,
}

/// Passes a wake-up on to its parent and to its run.
pub(super) struct Relay {
    link: RunLink,
    parent: Parent,
    /// Where its link keeps a wait's parent.
    combinator: Option<WaiterId>,
    role: Role,
    is_counted: AtomicBool,
    keeps_worker: AtomicBool,
    keeps_worker_briefly: AtomicBool,
    was_woken: AtomicBool,
}

impl Relay {
    pub(super) fn new(link: RunLink, parent: Parent, role: Role) -> Arc<Self> {
        let (is_counted, keeps_worker, keeps_worker_briefly, was_woken) = Default::default();
        let combinator = parent.clone().filter(|_| matches!(role, Role::Wait { .. }));
        let combinator = combinator.map(|waker| link.add_combinator(waker));
        Arc::new(Self {
            link,
            parent,
            combinator,
            role,
            is_counted,
            keeps_worker,
            keeps_worker_briefly,
            was_woken,
        })
    }

    /// Whether it can stand in for a new one with this link and parent.
    pub(super) fn leads_to(&self, link: &RunLink, parent: &Parent) -> bool {
        self.link.is(link)
            && match (&self.parent, parent) {
                (Some(own), Some(other)) => own.will_wake(other),
                (own, other) => own.is_none() && other.is_none(),
            }
    }

    /// Whether a future has kept or used this waker. One on another thread wakes before it lets go, so
    /// the count has to be read first.
    pub(super) fn is_kept(self: &mut Arc<Self>) -> bool {
        Arc::get_mut(self).is_none_or(|relay| *relay.was_woken.get_mut())
    }

    /// Counts the relay's future among its run's pending ones, or stops doing so.
    pub(super) fn set_pending(&self, is_pending: bool) {
        self.count(is_pending, false);
    }

    /// Has the run keep its worker until this is woken or dropped. If another thread has just woken it, the
    /// wait's next poll drops it.
    pub(super) fn set_keeps_worker(&self, request: Option<KeepWorker>) {
        let change = |flag: &AtomicBool, is_set: bool| {
            isize::from(is_set) - isize::from(flag.swap(is_set, Ordering::Relaxed))
        };
        let at_all = change(&self.keeps_worker, request.is_some());
        let briefly = change(&self.keeps_worker_briefly, request.is_some_and(|it| it.is_timed));
        if (at_all, briefly) != (0, 0) {
            self.link.count_pending(|counts| {
                counts.keeping_worker += at_all;
                counts.keeping_worker_briefly += briefly;
            });
        }
    }

    fn count(&self, is_pending: bool, has_ended: bool) {
        if !is_pending {
            self.set_keeps_worker(None);
        }
        if self.is_counted.swap(is_pending, Ordering::Relaxed) == is_pending {
            return;
        }
        let change = if is_pending { 1 } else { -1 };
        self.link.count_pending(|counts| match self.role {
            Role::Work => counts.calls += change,
            Role::Wait { is_aside, is_for_slot } => {
                *if is_aside { &mut counts.aside_waits } else { &mut counts.plain_waits } += change;
                counts.ended_waits = counts.ended_waits.wrapping_add(has_ended.into());
                counts.slot_waits += change * isize::from(is_for_slot);
            }
            Role::Passive => {}
        });
    }
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.was_woken.store(true, Ordering::Relaxed);
        // Before the run can be polled, which would otherwise find a wait that is over. A call that is
        // woken is still in flight.
        if self.role != Role::Work {
            self.count(false, true);
        }
        // The parent comes first, so that it knows which future to poll. It need not lead to the run, as
        // when its own future has been dropped.
        self.parent.iter().for_each(|parent| parent.wake_by_ref());
        self.link.wake();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.set_pending(false);
        self.combinator.inspect(|&id| self.link.remove_combinator(id));
    }
}

/// A relay whose future is pending for no longer than this lives, whoever still keeps its waker.
pub(super) struct OwnedRelay(pub(super) Arc<Relay>);

impl Drop for OwnedRelay {
    fn drop(&mut self) {
        self.0.set_pending(false);
    }
}
