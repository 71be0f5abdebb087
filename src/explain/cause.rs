//! The causes that an explanation tells apart.

use std::fmt;

/// What keeps a key from its next run, or from its slot.
///
/// Where several hold for a key that is due, a shutdown comes first, then a pause, a full group, an
/// overload, the workers and the rate. It displays and serializes in snake case.
/// `docs/monitoring.md` gives the cure for each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Cause {
    /// Nothing: it runs, and has a worker.
    Running,
    /// It gave up, and does not run until it is added again.
    GivenUp,
    /// The queue has shut down, and will not hand it out.
    ShutDown,
    /// The queue is paused.
    Paused,
    /// As many keys of its group run as may.
    GroupFull,
    /// The backend is overloaded: the key backs off after such an answer, or an adaptive concurrency
    /// has been lowered for it.
    Overloaded,
    /// Every worker is busy and another tenant gets the next one, or the last is being kept for one.
    TenantsTurn,
    /// Every worker is busy.
    NoWorker,
    /// The queue's rate allows no hand-out yet.
    Rate,
    /// It could run, but nothing has called `run` or `get` for it.
    NotTaken,
    /// It waits out the delay after a failure.
    Backoff,
    /// It waits for a requeue, a delayed add or a debounce to come due.
    Timer,
    /// Its demand is larger than a cap of a limit, so it waits until that cap is raised.
    TooLarge,
    /// It is in line for a limit that has spent its failure budget.
    FailureBudget,
    /// It is in line for a limit, which lacks room or has other waiters first.
    Limit,
    /// It is in line for a limit, but its queue could not run it. That queue says why.
    CannotRun,
    /// Its run stands aside, for something other than a limit.
    Aside,
    /// It is parked for a future other than a limit's.
    Future,
    /// It is owed no run until something that it [depends on](crate::KeyedNotify::depend_on) changes.
    Dependency,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Running => "running",
            Self::GivenUp => "given_up",
            Self::ShutDown => "shut_down",
            Self::Paused => "paused",
            Self::GroupFull => "group_full",
            Self::Overloaded => "overloaded",
            Self::TenantsTurn => "tenants_turn",
            Self::NoWorker => "no_worker",
            Self::Rate => "rate",
            Self::NotTaken => "not_taken",
            Self::Backoff => "backoff",
            Self::Timer => "timer",
            Self::TooLarge => "too_large",
            Self::FailureBudget => "failure_budget",
            Self::Limit => "limit",
            Self::CannotRun => "cannot_run",
            Self::Aside => "aside",
            Self::Future => "future",
            Self::Dependency => "dependency",
        })
    }
}
