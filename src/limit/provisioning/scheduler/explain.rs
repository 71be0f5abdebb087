//! Reading the state: what is in use, and what stops one waiter. Asking changes nothing.

use super::caps::ScopeId;
use super::constraints::Constraint;
use super::state::Scheduler;
use super::waiter::{Stage, Waiter};
use crate::collections::wait_list::WaiterId;
use crate::explain::{Cause, ScopeUsage};
use crate::limit::provisioning::report::{Cap, Obstacle, Reason, saturated};

impl Scheduler {
    pub(crate) fn limit(&self) -> usize {
        self.classes.caps.whole.limit
    }

    pub(crate) fn in_use(&self) -> usize {
        saturated(self.classes.caps.whole.in_use)
    }

    pub(crate) fn waiting(&self) -> usize {
        self.backlogs.len()
    }

    pub(crate) fn in_use_of(&mut self, kind: &str, name: &str) -> usize {
        let caps = &mut self.classes.caps;
        let scope = caps.find_kind(kind).and_then(|kind| caps.find(kind, name));
        scope.map_or(0, |scope| saturated(caps.scopes[scope].usage.weight))
    }

    pub(crate) fn scopes(&self) -> Vec<ScopeUsage> {
        let caps = &self.classes.caps;
        caps.scopes.entries().map(|(id, ..)| caps.usage(id)).collect()
    }

    /// `None` once the scope is out of use.
    pub(crate) fn usage(&mut self, scope: ScopeId) -> Option<ScopeUsage> {
        self.classes.caps.scopes.get(scope)?;
        Some(self.classes.caps.brief_usage(scope))
    }

    /// The failures, and their budget.
    pub(crate) fn failures(&self) -> (usize, usize) {
        (self.failures, self.failure_budget)
    }

    /// Each kind in the order of its first use: its weight in use, waiters and active scopes.
    #[cfg(feature = "metrics")]
    pub(crate) fn kinds(&self) -> impl Iterator<Item = (&'static str, [usize; 3])> {
        self.classes.caps.kinds.iter().map(|kind| {
            (kind.name, [saturated(kind.usage.weight), kind.usage.waiting(), kind.scopes.active])
        })
    }

    /// What holds a waiter up, and at which scope.
    pub(crate) fn cause(&self, waiter_id: WaiterId) -> Option<(Cause, Option<ScopeId>)> {
        let reason = self.reason(&self.waiters[self.find(waiter_id)?])?;
        let scope =
            if let Reason::At(_, Constraint::Scope(scope)) = reason { Some(scope) } else { None };
        Some((reason.cause(), scope))
    }

    /// Why a waiter waits, and how many are ahead of it.
    pub(in crate::limit::provisioning) fn explain(
        &self,
        waiter_id: WaiterId,
    ) -> Option<(Reason<Cap>, usize)> {
        let waiter = &self.waiters[self.find(waiter_id)?];
        let describe = |constraint| self.classes.caps.describe(constraint, &waiter.needs);
        Some((self.reason(waiter)?.map(describe), self.backlogs.ahead_of(waiter.rank)))
    }

    fn reason(&self, waiter: &Waiter) -> Option<Reason<Constraint>> {
        let cohort = waiter.cohort();
        let class = match waiter.stage {
            Stage::Queued(class) if !cohort.is_some_and(|it| self.classes.is_blocked(it)) => class,
            Stage::Queued(_) | Stage::Dormant => return Some(Reason::CannotRun),
            Stage::Offered => return None,
        };
        let rank = self.classes.present_rank(class, waiter.rank);
        let stop = self.classes.walk(&waiter.needs, rank, cohort, |_| ()).err();
        let (obstacle, constraint) = stop.unwrap_or((Obstacle::Behind, Constraint::Whole));
        Some(if self.is_halted() && obstacle != Obstacle::TooLarge {
            Reason::Halted { failures: self.failures, budget: self.failure_budget }
        } else {
            Reason::At(obstacle, constraint)
        })
    }
}
