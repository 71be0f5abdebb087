//! A slot without a name, and the wait for one.

use std::borrow::Borrow;
use std::cell::Cell;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::demand::Demand;
use super::scheduler::{Answer, Handle, HeirId, Request, Scheduler};
use super::slots::SharedSlots;
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::context;
use crate::coop::Yield;

/// A slot of a [`ProvisioningLimit`](crate::ProvisioningLimit), freed when this is dropped.
#[must_use = "the slot is freed at once if the permit is dropped"]
pub struct Permit {
    slots: Arc<SharedSlots>,
    /// It has one if it was taken in a run.
    heir: Option<HeirId>,
}

impl Permit {
    /// For a slot that has been taken.
    #[inline]
    fn new(slots: &Arc<SharedSlots>) -> Self {
        let mut permit = Self { slots: Arc::clone(slots), heir: None };
        if context::is_set() {
            permit.note_run();
        }
        permit
    }

    #[inline(never)]
    fn note_run(&mut self) {
        let run = context::run_link();
        let add = |scheduler: &mut Scheduler| self.heir = run.map(|run| scheduler.add_heir(run));
        self.slots.change_heirs(&mut Wakeups::default(), add);
        context::note_permit(Arc::as_ptr(&self.slots).addr());
    }

    /// The slot that the caller's key was parked on, which would otherwise stay taken until the run has ended.
    #[inline(never)]
    fn take_over(slots: &Arc<SharedSlots>) -> Option<Self> {
        let mut permit: Self = context::take_permit_over(Arc::as_ptr(slots).addr())?;
        permit.note_run();
        Some(permit)
    }

    /// Frees a slot that was taken in a run or by a parked future, unless a run is taking it over.
    #[inline(never)]
    fn leave_as(&self, heir: HeirId) {
        let new_permit = || Self { slots: Arc::clone(&self.slots), heir: None };
        let is_handed_over = context::hand_over(Arc::as_ptr(&self.slots).addr(), new_permit);
        self.slots.change_and_wake(|scheduler| {
            if !is_handed_over {
                scheduler.give_back_permit();
            }
            scheduler.remove_heir(heir);
        });
    }

    #[inline]
    pub(super) fn try_new(slots: &Arc<SharedSlots>) -> Option<Self> {
        // Nobody is woken before the permit exists, since a waker may panic.
        let mut wakeups = Wakeups::default();
        let is_taken = slots.change_and_wake(Scheduler::try_take_permit)
            || matches!(ask(slots, false, &mut wakeups), Answer::Granted(_));
        let permit = if is_taken { Some(Self::new(slots)) } else { Self::take_over(slots) };
        drop(wakeups);
        permit
    }
}

/// Asks again after a first try has failed. A slot may have been released since, or the caller may
/// rank ahead of those who wait. The check and the joining are one step, so no release is missed.
#[inline(never)]
fn ask(slots: &SharedSlots, waits: bool, wakeups: &mut Wakeups) -> Answer {
    let run = context::run_link();
    let request = Request { demand: Demand::PLAIN, run: run.as_ref(), key_hash: None, waits };
    slots.change(wakeups, |scheduler, wakeups| scheduler.ask(&request, wakeups))
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        match self.heir {
            Some(heir) => self.leave_as(heir),
            None => self.slots.change_and_wake(Scheduler::give_back_permit),
        }
    }
}

/// The future of [`acquire_owned`](crate::ProvisioningLimit::acquire_owned).
///
/// # Panics
///
/// Polling it after it has resolved panics.
#[must_use = "futures do nothing unless polled"]
pub struct AcquirePermit(pub(super) WaitForPermit<Arc<SharedSlots>>);

impl Future for AcquirePermit {
    type Output = Permit;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Permit> {
        Pin::new(&mut self.0).poll(cx)
    }
}

debug_as_name!(Permit);
debug_as_name!(AcquirePermit);

pub(super) struct WaitForPermit<S: Borrow<Arc<SharedSlots>>> {
    slots: S,
    progress: Progress,
    /// Yielding comes last, so that it cannot cost the place in the wait queue.
    budget: Yield,
}

#[derive(Clone, Copy)]
enum Progress {
    New,
    Queued(WaiterId, Handle),
    Granted,
    Resolved,
}

impl<S: Borrow<Arc<SharedSlots>>> WaitForPermit<S> {
    #[inline]
    pub(super) fn new(slots: S) -> Self {
        Self { slots, progress: Progress::New, budget: Yield::default() }
    }

    fn join(&mut self, wakeups: &mut Wakeups) {
        self.progress = match ask(self.slots.borrow(), true, wakeups) {
            Answer::Queued(waiter_id) => Progress::Queued(waiter_id, Handle::Pending(None)),
            _ => Progress::Granted,
        };
    }

    /// For a waiter that has just been polled in vain.
    #[inline(never)]
    fn take_over(&mut self) -> Poll<Permit> {
        let Some(permit) = Permit::take_over(self.slots.borrow()) else { return Poll::Pending };
        self.give_up();
        Poll::Ready(permit)
    }

    /// Leaves the wait queue, and frees a slot that has not become a permit.
    #[inline]
    fn give_up(&mut self) {
        let slots = self.slots.borrow();
        match mem::replace(&mut self.progress, Progress::Resolved) {
            Progress::Queued(waiter_id, handle) => {
                let mut waker = None;
                slots.change_and_wake(|it| it.drop_handle(waiter_id, handle, &mut waker));
            }
            Progress::Granted => drop(Permit { slots: Arc::clone(slots), heir: None }),
            Progress::New | Progress::Resolved => {}
        }
    }

    /// Claims the slot if one was set aside, and otherwise has `cx` woken when one is.
    #[inline(never)]
    fn stay(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Progress::Queued(waiter_id, mut handle) = self.progress else { return Poll::Ready(()) };
        let (slots, progress) = (self.slots.borrow(), &mut self.progress);
        context::run_link().inspect(|run| slots.follow_standing(waiter_id, run));
        // A run that is told that it needs no other run is woken if that stops being so.
        let awaits_permit = Cell::new(false);
        let blocker = || {
            awaits_permit.set(!slots.read(|scheduler| scheduler.needs_a_run()));
            slots.blocker(waiter_id, !awaits_permit.get())
        };
        context::poll_wait(cx, blocker, |cx| {
            let mut waker = Some(cx.waker().clone());
            slots.change(&mut Wakeups::default(), |scheduler, wakeups| {
                if scheduler.poll_permit(
                    waiter_id,
                    &mut handle,
                    &mut waker,
                    awaits_permit.get(),
                    wakeups,
                ) {
                    *progress = Progress::Granted;
                    Poll::Ready(())
                } else {
                    *progress = Progress::Queued(waiter_id, handle);
                    Poll::Pending
                }
            })
        })
    }
}

impl<S: Borrow<Arc<SharedSlots>> + Unpin> Future for WaitForPermit<S> {
    type Output = Permit;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Permit> {
        match self.progress {
            Progress::New if self.slots.borrow().change_and_wake(Scheduler::try_take_permit) => {
                self.progress = Progress::Granted;
            }
            Progress::New => {
                self.join(&mut Wakeups::default());
                if self.stay(cx).is_pending() {
                    return self.take_over();
                }
            }
            Progress::Queued(..) => {
                if self.stay(cx).is_pending() {
                    return self.take_over();
                }
            }
            Progress::Granted => {}
            Progress::Resolved => panic!("a permit's future was polled after it had resolved"),
        }
        ready!(self.budget.spend(cx));
        self.progress = Progress::Resolved;
        Poll::Ready(Permit::new(self.slots.borrow()))
    }
}

impl<S: Borrow<Arc<SharedSlots>>> Drop for WaitForPermit<S> {
    #[inline]
    fn drop(&mut self) {
        self.give_up();
    }
}
