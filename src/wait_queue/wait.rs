//! The poll of a waiter: all that happens around its tries for the budget, under no mutex.

use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use super::waiter::WaitState;
use crate::context::{self, CallGate, RunLink};
use crate::explain::blocker::Blocker;
use crate::pace::rank::Standing;
use crate::time::{Alarm, Clock, Tick};

/// Whether the caller's queue lets it make a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Permission {
    Granted,
    /// The queue is paused or in an outage. It is asked only once the budget is there, since a yes may
    /// spend the outage's next probe.
    Unasked,
    Denied,
}

impl Permission {
    /// The state of a waiter that is next and has its budget, and still waits.
    pub(crate) fn wait_state(self) -> WaitState {
        if self == Self::Denied { WaitState::Blocked } else { WaitState::Next }
    }
}

/// Who tries for the budget.
pub(crate) struct Attempt<'a> {
    pub(crate) waker: &'a Waker,
    pub(crate) standing: Standing,
    /// `None` for a parked future too, which needs no worker.
    pub(crate) run: Option<&'a RunLink>,
    pub(crate) permission: Permission,
}

/// What came of an [`Attempt`].
pub(crate) enum Step<T> {
    Done(T),
    /// It would have passed if its queue permitted calls.
    NeedsPermission,
    /// When to try again, unless it is woken.
    WaitUntil {
        due: Tick,
        /// It is next, and has been overtaken for want of a worker. If it lent its worker again, a
        /// busy work queue would lose every token to an idle one.
        keeps_worker: bool,
    },
}

impl<T> Step<T> {
    pub(crate) fn map<U>(self, map: impl FnOnce(T) -> U) -> Step<U> {
        match self {
            Self::Done(outcome) => Step::Done(map(outcome)),
            Self::NeedsPermission => Step::NeedsPermission,
            Self::WaitUntil { due, keeps_worker } => Step::WaitUntil { due, keeps_worker },
        }
    }
}

#[derive(Default)]
pub(crate) struct Wait {
    alarm: Alarm,
    gate: CallGate,
}

impl Wait {
    /// Makes attempts until one is done or has to wait. Each leaves its waker in the wait queue.
    pub(crate) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        (kind, name): (&'static str, &Option<Arc<str>>),
        clock: &Clock,
        mut attempt: impl FnMut(&Attempt<'_>) -> Step<T>,
    ) -> Poll<T> {
        let link = context::run_link();
        let standing = link.as_ref().map_or_else(Standing::default, RunLink::standing);
        let run = link.as_ref().filter(|link| !link.status().has_run_ended());
        let poll = |cx: &mut Context<'_>| {
            self.gate = CallGate::default();
            let mut permission =
                if CallGate::is_open() { Permission::Granted } else { Permission::Unasked };
            loop {
                match attempt(&Attempt { waker: cx.waker(), standing, run, permission }) {
                    Step::Done(outcome) => return Poll::Ready(outcome),
                    Step::NeedsPermission if permission == Permission::Unasked => {
                        let is_open = self.gate.poll_open(cx).is_ready();
                        permission = if is_open { Permission::Granted } else { Permission::Denied };
                    }
                    Step::NeedsPermission => {
                        self.alarm = Alarm::default();
                        return Poll::Pending;
                    }
                    Step::WaitUntil { due, keeps_worker } => {
                        if keeps_worker {
                            context::keep_worker(due != Tick::NEVER);
                        }
                        ready!(self.alarm.poll_until(clock, due, cx));
                    }
                }
            }
        };
        context::poll_wait(cx, || Blocker::Budget(kind, name.clone()), poll)
    }
}
