//! What stops one waiter. Asking changes nothing.

use super::gate::Gate;
use super::parking::Parking;
use super::scopes::{Needs, ScopeId};
use super::{Entry, Scheduler, Stage, Whole};
use crate::collections::wait_list::WaiterId;
use crate::explain::{Cause, ScopeUsage};
use crate::limit::provisioning::report::{Cap, Obstacle, Reason};

impl Scheduler {
    pub(crate) fn cause(&self, place: WaiterId, whole: Whole) -> Option<(Cause, Option<ScopeId>)> {
        let (reason, _) = self.reason(place, whole)?;
        let scope = if let Reason::At(_, Gate::Scope(scope)) = reason { Some(scope) } else { None };
        Some((reason.cause(), scope))
    }

    /// Also says how many are ahead.
    pub(in crate::limit::provisioning) fn explain(
        &self,
        place: WaiterId,
        whole: Whole,
    ) -> Option<(Reason<Cap>, usize)> {
        let (reason, needs) = self.reason(place, whole)?;
        let reason = reason.map(|gate| self.lines.scopes.describe(gate, needs, whole));
        Some((reason, self.waiting.ahead_of(needs.priority, place)))
    }

    /// `None` once the scope is out of use.
    pub(crate) fn usage(&mut self, scope: ScopeId) -> Option<ScopeUsage> {
        self.lines.scopes.by_id.get(scope)?;
        Some(self.lines.scopes.brief_usage(scope))
    }

    fn reason(&self, place: WaiterId, whole: Whole) -> Option<(Reason<Gate>, &Needs)> {
        let Entry { needs, stage, parking, .. } = &self.entries[self.find(place)?];
        let cohort = parking.as_ref().and_then(Parking::cohort);
        let is_sidelined = cohort.is_some_and(|cohort| self.lines.sidelined.is_blocked(cohort));
        let class = match *stage {
            Stage::InLine(class) if !is_sidelined => class,
            Stage::InLine(_) | Stage::BackingOff => return Some((Reason::CannotRun, needs)),
            _ => return None,
        };
        let rank = self.lines.rank(class, place, needs);
        let stop = self.lines.scopes.walk(needs, rank, whole, |_| ()).err();
        let (obstacle, gate) = stop.unwrap_or((Obstacle::Behind, Gate::Whole));
        let reason = if self.is_halted() && obstacle != Obstacle::TooLarge {
            Reason::Halted { failures: self.failures, budget: self.failure_budget }
        } else {
            Reason::At(obstacle, gate)
        };
        Some((reason, needs))
    }
}
