//! What a provisioning limit tells its callers.

use std::time::Duration;

use crate::explain::text::cut;
use crate::explain::{Cause, Holdup, ScopeUsage};

/// A key that holds a slot, from [`holders`](crate::ProvisioningLimit::holders).
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Holder<K> {
    /// The name of the slot.
    pub key: K,
    /// How long ago the key was admitted or adopted. Asking again does not reset it.
    #[cfg_attr(feature = "serde", serde(with = "crate::explain::seconds"))]
    pub age: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Reason<C> {
    At(Obstacle, C),
    Halted { failures: usize, budget: usize },
    CannotRun,
}

/// What stops a demand at one cap.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Obstacle {
    /// It would not fit even if nothing were in use.
    TooLarge,
    Full,
    /// There is room, which is kept for a waiter that comes first.
    Behind,
}

pub(super) struct Cap {
    pub(super) of: Capped,
    pub(super) limit: usize,
    pub(super) in_use: u128,
    pub(super) needed: usize,
}

pub(super) enum Capped {
    Whole,
    Scope(ScopeUsage),
    ActiveScopes(&'static str),
}

impl Cap {
    fn clause(&self, obstacle: Obstacle) -> String {
        let Self { of, limit, in_use, needed } = self;
        let cap = match of {
            Capped::Whole => "which".to_owned(),
            Capped::Scope(ScopeUsage { kind, name, .. }) => format!("whose {kind} {name:?}"),
            Capped::ActiveScopes(kind) => format!("whose cap on active {kind} scopes"),
        };
        match obstacle {
            Obstacle::TooLarge => format!("{cap} allows {limit}, but it needs {needed}"),
            Obstacle::Full if *needed == 1 => format!("{cap} has {in_use} of {limit} in use"),
            Obstacle::Full => {
                format!("{cap} has {in_use} of {limit} in use, and it needs {needed}")
            }
            Obstacle::Behind => format!("{cap} keeps its room for a waiter that comes first"),
        }
    }
}

impl<C> Reason<C> {
    pub(super) fn cause(&self) -> Cause {
        match self {
            Self::At(Obstacle::TooLarge, _) => Cause::TooLarge,
            Self::At(..) => Cause::Limit,
            Self::Halted { .. } => Cause::FailureBudget,
            Self::CannotRun => Cause::CannotRun,
        }
    }

    pub(super) fn map<D>(self, map: impl FnOnce(C) -> D) -> Reason<D> {
        match self {
            Self::At(obstacle, cap) => Reason::At(obstacle, map(cap)),
            Self::Halted { failures, budget } => Reason::Halted { failures, budget },
            Self::CannotRun => Reason::CannotRun,
        }
    }
}

impl Reason<Cap> {
    pub(super) fn into_holdup(self, limit: Option<&str>, number: usize, waiting: usize) -> Holdup {
        let clause = match &self {
            Self::At(obstacle, cap) => cap.clause(*obstacle),
            Self::Halted { failures, budget } => {
                format!("whose failure budget is spent, with {failures} of {budget} failed")
            }
            Self::CannotRun => "but its queue cannot run it yet".to_owned(),
        };
        let cause = self.cause();
        let scope = match self {
            Self::At(_, Cap { of: Capped::Scope(scope), .. }) => Some(scope),
            _ => None,
        };
        Holdup { cause, limit_name: limit.map(cut), number, waiting, scope, clause }
    }
}

/// Weights are summed as `u128`, so that adoptions of any size cannot overflow.
pub(super) fn saturated(weight: u128) -> usize {
    usize::try_from(weight).unwrap_or(usize::MAX)
}
