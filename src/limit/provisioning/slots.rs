//! The scheduler behind its mutex. It knows no keys, so a permit needs no key type.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use super::gauges::Gauges;
use super::scheduler::Scheduler;
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::context::RunLink;
use crate::explain::blocker::{Blocker, Line};
use crate::explain::{Cause, Holdup};
use crate::sync::Mutex;

pub(super) struct SharedSlots {
    pub(super) name: Option<Box<str>>,
    state: Mutex<(Scheduler, Option<Box<Gauges>>)>,
}

impl SharedSlots {
    pub(super) fn new(name: Option<&str>, limit: usize) -> Self {
        let (scheduler, mut gauges) = (Scheduler::new(limit), Gauges::new(name));
        gauges.iter_mut().for_each(|gauges| gauges.publish(&scheduler));
        Self { name: name.map(Box::from), state: Mutex::new((scheduler, gauges)) }
    }

    /// For whatever changes no count and moves no waiter.
    #[inline]
    pub(super) fn read<R>(&self, read: impl FnOnce(&mut Scheduler) -> R) -> R {
        read(&mut self.state.lock().0)
    }

    /// Makes a change, and then offers whatever is free to the waiters.
    #[inline(always)]
    pub(super) fn change<R>(
        &self,
        wakeups: &mut Wakeups,
        change: impl FnOnce(&mut Scheduler, &mut Wakeups) -> R,
    ) -> R {
        let (scheduler, gauges) = &mut *self.state.lock();
        let result = change(scheduler, wakeups);
        if !scheduler.is_idle() {
            scheduler.dispatch(wakeups);
        }
        if scheduler.has_heirs() {
            scheduler.lend_to_heir(wakeups);
        }
        // Under the mutex, or a slower thread could overwrite these figures with older ones.
        if let Some(gauges) = gauges {
            gauges.publish(scheduler);
        }
        result
    }

    /// A change of the runs that hold a slot, which moves no waiter and changes no count.
    pub(super) fn change_heirs<R>(
        &self,
        wakeups: &mut Wakeups,
        change: impl FnOnce(&mut Scheduler) -> R,
    ) -> R {
        let (scheduler, _) = &mut *self.state.lock();
        let result = change(scheduler);
        if scheduler.has_heirs() {
            scheduler.lend_to_heir(wakeups);
        }
        result
    }

    /// A change by a caller that holds no other mutex, so that waiters can be woken at once.
    #[inline]
    pub(super) fn change_and_wake<R>(&self, change: impl FnOnce(&mut Scheduler) -> R) -> R {
        self.change(&mut Wakeups::default(), |scheduler, _| change(scheduler))
    }

    /// Has a waiter follow what a queue says of its key. Call it within a change.
    pub(super) fn link(
        self: &Arc<Self>,
        scheduler: &mut Scheduler,
        waiter_id: WaiterId,
        run: &RunLink,
    ) {
        let on_change = || Waker::from(Arc::new(FollowLink(Arc::downgrade(self), waiter_id)));
        scheduler.link(waiter_id, run, on_change);
    }

    /// Moves a waiter up if the standing of its run has improved.
    pub(super) fn follow_standing(&self, waiter_id: WaiterId, run: &RunLink) {
        if run.standing() != run.origin().standing {
            self.change_and_wake(|scheduler| scheduler.follow_standing(waiter_id, run));
        }
    }

    /// What the future of this waiter tells its queue.
    pub(super) fn blocker(self: &Arc<Self>, waiter_id: WaiterId, needs_a_run: bool) -> Blocker {
        Blocker::Line { line: Arc::<Self>::downgrade(self), place: waiter_id, needs_a_run }
    }
}

impl Line for SharedSlots {
    fn holdup(&self, waiter_id: WaiterId) -> Option<Holdup> {
        let ((reason, ahead), waiting) =
            self.read(|it| Some((it.explain(waiter_id)?, it.waiting())))?;
        Some(reason.into_holdup(self.name.as_deref(), ahead + 1, waiting))
    }

    fn cause(&self, waiter_id: WaiterId) -> Option<Cause> {
        Some(self.read(|scheduler| scheduler.cause(waiter_id))?.0)
    }
}

struct FollowLink(Weak<SharedSlots>, WaiterId);

impl Wake for FollowLink {
    fn wake(self: Arc<Self>) {
        if let Some(slots) = self.0.upgrade() {
            slots.change_and_wake(|scheduler| scheduler.follow_link(self.1));
        }
    }
}
