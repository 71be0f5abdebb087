//! How a run ended, and what that asks of the queue.

use std::time::Duration;

use crate::Priority;

/// How a run ended. In lower case, these are the label `outcome` of the metrics.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Outcome {
    /// [`Action::done`](crate::Action::done).
    Done,
    /// [`Action::give_up`](crate::Action::give_up).
    GiveUp,
    /// [`Action::requeue`](crate::Action::requeue), with or without a delay.
    Requeue,
    /// [`Action::advance`](crate::Action::advance), with or without a delay.
    Advance,
    /// [`Action::wait_for`](crate::Action::wait_for).
    Wait,
    /// [`Action::retry`](crate::Action::retry), with or without a delay.
    Retry,
    /// The handler returned an `Err`, or an action [`after_error`](crate::Action::after_error).
    Error,
    /// The handler panicked.
    Panic,
    /// The handler ran past the queue's [`timeout`](crate::WorkQueueBuilder::timeout).
    Timeout,
    /// The handler or the [`Item`](crate::Item) was dropped before it had finished.
    Cancelled,
    /// [`Action::overloaded`](crate::Action::overloaded), with or without a delay.
    Overloaded,
}

impl Outcome {
    /// In the order of `outcome as usize`.
    pub(super) const ALL: [Self; 11] = [
        Self::Done,
        Self::GiveUp,
        Self::Requeue,
        Self::Advance,
        Self::Wait,
        Self::Retry,
        Self::Error,
        Self::Panic,
        Self::Timeout,
        Self::Cancelled,
        Self::Overloaded,
    ];

    pub(super) fn is_overload(self) -> bool {
        matches!(self, Self::Overloaded | Self::Timeout)
    }
}

/// What a run does to its key's failure count: a success resets it, a failure raises it, and an
/// undecided run keeps it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Success,
    Undecided,
    Failure,
}

/// The fields that all kinds of `Action` have in common.
#[derive(Debug, Clone, Copy)]
pub(super) struct Terms {
    pub(super) outcome: Outcome,
    pub(super) verdict: Verdict,
    pub(super) priority: Option<Priority>,
    /// The action's reason is an error, which is to be logged.
    pub(super) has_error: bool,
}

impl Terms {
    #[inline]
    pub(super) const fn of(outcome: Outcome) -> Self {
        let verdict = match outcome {
            Outcome::Done | Outcome::GiveUp | Outcome::Requeue | Outcome::Advance => {
                Verdict::Success
            }
            Outcome::Wait => Verdict::Undecided,
            _ => Verdict::Failure,
        };
        Self { outcome, verdict, priority: None, has_error: false }
    }
}

/// When the key should run next. `W` is the future of a `wait_for`, or whatever stands for it.
pub(super) enum Next<W> {
    Nothing,
    Requeue(Duration),
    Advance(Duration),
    Retry(Duration),
    Wait(W),
}

impl<W> Next<W> {
    #[inline]
    pub(super) fn map_wait<V>(self, map: impl FnOnce(W) -> V) -> Next<V> {
        match self {
            Self::Nothing => Next::Nothing,
            Self::Requeue(delay) => Next::Requeue(delay),
            Self::Advance(delay) => Next::Advance(delay),
            Self::Retry(delay) => Next::Retry(delay),
            Self::Wait(future) => Next::Wait(map(future)),
        }
    }
}
