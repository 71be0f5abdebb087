//! Who waits in a line, and what it found at its last poll.

use std::task::Waker;

use crate::context::{RunLink, Status};
use crate::pace::rank::{Offer, Rank, Standing};

/// A request's claim on a place. It is the same in the lines of all its keys.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub(crate) standing: Standing,
    pub(crate) rank: Rank,
    pub(crate) has_several_keys: bool,
}

impl Seat {
    /// Whether an add or a loan has improved its run's standing, so that the lines' `offer` for that moves it
    /// up. The request then enters its lines anew, and only then leaves its old seat: a gap that a lone tenant
    /// leaves would put the new one further back. One that is overdue is ahead already.
    pub(crate) fn can_move_up(&self, standing: Standing, offer: impl FnOnce() -> Offer) -> bool {
        standing.is_better_than(self.standing)
            && offer().rank(standing, self.rank.place) < self.rank
    }
}

/// What a waiter found at its last poll, and so who has to wake it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stance {
    /// It is not its turn. The line wakes it.
    Behind,
    /// It is its turn, and it watches the clock. The line wakes it if the budget changes.
    Next,
    /// It cannot use its turn, so other queues may. Its queue holds calls back and will wake it, or it is
    /// behind others at a later key, whose line will.
    Away,
}

/// Waiters that stall together: if the first cannot go on, nor can the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    /// Callers outside a run, and parked futures. They never stall.
    Outside,
    /// A queue's runs that have not been seen to lend their workers since their last poll.
    WithWorker(u64),
    /// A queue's runs that need a worker to go on.
    Suspended(u64),
    /// Those of them that the queue has polled ahead of another tenant's stalled first.
    Overtaking(u64),
}

impl Class {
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
    pub(super) seat: Seat,
    /// What it takes from the budget.
    pub(super) cost: u32,
    pub(super) class: Class,
    pub(super) run: Option<RunLink>,
    pub(super) stance: Stance,
    /// Somebody has taken its turn while its run had no worker.
    pub(super) was_overtaken: bool,
    /// Its class if its run turns out to have lent its worker.
    pub(super) is_overtaking: bool,
    /// `None` from its wake-up to its next poll.
    pub(super) waker: Option<Waker>,
}

impl Waiter {
    /// Whether it would go on if its queue gave it a worker.
    pub(super) fn lacks_worker(&self) -> bool {
        self.stance != Stance::Away
            && self
                .run
                .as_ref()
                .is_some_and(|it| it.status() == Status::Stalled && it.is_suspended())
    }

    pub(super) fn can_go_on(&self) -> bool {
        self.stance != Stance::Away
            && self.run.as_ref().is_none_or(|run| run.status() != Status::Stalled)
    }
}
