//! A slot without a name, and the wait for one.

use std::borrow::Borrow;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::slots::{Answer, SharedSlots};
use super::waiter::Waiter;
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::coop::Yield;

/// A slot of a [`ProvisioningLimit`](crate::ProvisioningLimit), freed when this is dropped.
#[must_use = "the slot is freed at once if the permit is dropped"]
pub struct Permit {
    slots: Arc<SharedSlots>,
}

impl Permit {
    #[inline]
    pub(super) fn try_new(slots: &Arc<SharedSlots>) -> Option<Self> {
        let answer =
            slots.change(&mut Wakeups::default(), |it, wakeups| it.ask(None, || None, wakeups));
        matches!(answer, Answer::Granted(_)).then(|| Self { slots: Arc::clone(slots) })
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        self.slots.change_and_wake(|slots| slots.give_back(None));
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
    /// Yielding comes last, so that it cannot cost the place in line.
    budget: Yield,
}

#[derive(Clone, Copy)]
enum Progress {
    New,
    InLine(WaiterId),
    Granted,
    Resolved,
}

impl<S: Borrow<Arc<SharedSlots>>> WaitForPermit<S> {
    #[inline]
    pub(super) fn new(slots: S) -> Self {
        Self { slots, progress: Progress::New, budget: Yield::default() }
    }

    #[inline]
    fn join(&mut self, cx: &Context<'_>, wakeups: &mut Wakeups) {
        let waiter = || Some(Waiter::Permit(Some(cx.waker().clone())));
        let answer =
            self.slots.borrow().change(wakeups, |it, wakeups| it.ask(None, waiter, wakeups));
        self.progress = match answer {
            Answer::InLine(place) => Progress::InLine(place),
            _ => Progress::Granted,
        };
    }

    /// Claims the slot if one was set aside, and otherwise has `cx` woken when one is.
    fn stay(&mut self, place: WaiterId, cx: &Context<'_>, wakeups: &mut Wakeups) {
        let mut waiter = Waiter::Permit(Some(cx.waker().clone()));
        self.slots.borrow().change(wakeups, |slots, wakeups| {
            // It is refused again if the failure budget was spent after its slot had been set aside.
            if slots.waiter(place).is_none() && slots.ask_again(place, None, wakeups).is_some() {
                self.progress = Progress::Granted;
            } else if let Some(stored) = slots.waiter(place) {
                mem::swap(stored, &mut waiter);
            }
        });
    }
}

impl<S: Borrow<Arc<SharedSlots>> + Unpin> Future for WaitForPermit<S> {
    type Output = Permit;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Permit> {
        match self.progress {
            Progress::New => self.join(cx, &mut Wakeups::default()),
            Progress::InLine(_) | Progress::Granted => {}
            Progress::Resolved => panic!("a permit's future was polled after it had resolved"),
        }
        if let Progress::InLine(place) = self.progress {
            let line = self.slots.borrow().blocker(place, false);
            ready!(crate::context::poll_wait(
                cx,
                || line,
                |cx| {
                    self.stay(place, cx, &mut Wakeups::default());
                    if matches!(self.progress, Progress::Granted) {
                        Poll::Ready(())
                    } else {
                        Poll::Pending
                    }
                }
            ));
        }
        ready!(self.budget.spend(cx));
        self.progress = Progress::Resolved;
        Poll::Ready(Permit { slots: Arc::clone(self.slots.borrow()) })
    }
}

impl<S: Borrow<Arc<SharedSlots>>> Drop for WaitForPermit<S> {
    #[inline]
    fn drop(&mut self) {
        let slots = self.slots.borrow();
        match self.progress {
            Progress::InLine(place) => drop(slots.change_and_wake(|slots| slots.leave(place))),
            Progress::Granted => drop(Permit { slots: Arc::clone(slots) }),
            Progress::New | Progress::Resolved => {}
        }
    }
}
