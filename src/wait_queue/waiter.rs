//! Who waits in a wait queue, and what it found at its last poll.

use std::task::Waker;

use crate::context::{RunLink, Status};
use crate::pace::rank::{Offer, Rank, Standing};

/// What a request is registered with. It is the same in the wait queues of all its keys.
#[derive(Clone, Copy)]
pub(crate) struct Registration {
    pub(crate) standing: Standing,
    pub(crate) rank: Rank,
    pub(crate) has_several_keys: bool,
}

impl Registration {
    /// Whether an add or a loan has improved its run's standing, so that registering again with
    /// this `offer` moves it up. The request registers anew before it leaves, since the gap that a
    /// lone tenant leaves would put it further back. One that is overdue is ahead already.
    pub(crate) fn can_move_up(&self, standing: Standing, offer: impl FnOnce() -> Offer) -> bool {
        standing.is_better_than(self.standing)
            && offer().rank(standing, self.rank.place) < self.rank
    }
}

/// What a waiter found at its last poll, and so who has to wake it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum WaitState {
    /// It is not next. The wait queue wakes it.
    Behind,
    /// It is next, and has set its alarm. The wait queue wakes it if the budget changes.
    Next,
    /// It cannot go on, so other work queues may pass. Either its work queue holds calls back, or
    /// it is behind others at a later key. Whichever it is will wake it.
    Blocked,
}

/// Waiters that stall together: if the first cannot go on, nor can the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum StallSet {
    /// Callers outside a run, and parked futures. They never stall.
    Outside,
    /// A queue's runs that have not been seen to lend their workers since their last poll.
    WithWorker(u64),
    /// A queue's runs that need a worker to go on.
    Suspended(u64),
    /// Those of them that the queue has polled ahead of another tenant's stalled first.
    Overtaking(u64),
}

impl StallSet {
    /// For a waiter that is being polled.
    pub(super) fn of(run: Option<&RunLink>) -> Self {
        run.map_or(Self::Outside, |run| Self::WithWorker(run.origin().cohort.queue))
    }

    pub(super) fn queue(self) -> Option<u64> {
        match self {
            Self::Outside => None,
            Self::WithWorker(queue) | Self::Suspended(queue) | Self::Overtaking(queue) => {
                Some(queue)
            }
        }
    }
}

pub(super) struct Waiter {
    pub(super) registration: Registration,
    /// What it takes from the budget.
    pub(super) cost: u32,
    pub(super) stall_set: StallSet,
    pub(super) run: Option<RunLink>,
    pub(super) state: WaitState,
    /// Somebody has overtaken it while its run had no worker.
    pub(super) was_overtaken: bool,
    /// Decides its stall set if its run turns out to have lent its worker.
    pub(super) is_overtaking: bool,
    /// This key has room for it, and a later one holds it up.
    pub(super) has_cleared: bool,
    /// `None` from its wake-up to its next poll.
    pub(super) waker: Option<Waker>,
}

impl Waiter {
    /// Whether it would go on if its queue gave it a worker.
    pub(super) fn lacks_worker(&self) -> bool {
        self.state != WaitState::Blocked
            && self
                .run
                .as_ref()
                .is_some_and(|it| it.status() == Status::Stalled && it.is_suspended())
    }

    /// Whether it is blocked, and belongs to this run.
    pub(super) fn is_blocked_in(&self, run: Option<&RunLink>) -> bool {
        self.state == WaitState::Blocked && self.run.as_ref().zip(run).is_some_and(|(a, b)| a.is(b))
    }

    pub(super) fn can_go_on(&self) -> bool {
        self.state != WaitState::Blocked
            && self.run.as_ref().is_none_or(|run| run.status() != Status::Stalled)
    }
}
