//! Reading the state: what is in use, and what stops one waiter. Asking changes nothing.

use std::collections::BTreeMap;

use super::Scheduler;
use super::caps::{Grant, ScopeCounts, ScopeId, UNLIMITED, Usage};
use super::gates::Gate;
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
        self.roll.len()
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
    pub(crate) fn cause(&self, place: WaiterId) -> Option<(Cause, Option<ScopeId>)> {
        let reason = self.reason(&self.waiters[self.find(place)?])?;
        let scope = if let Reason::At(_, Gate::Scope(scope)) = reason { Some(scope) } else { None };
        Some((reason.cause(), scope))
    }

    /// Why a waiter waits, and how many are ahead of it.
    pub(in crate::limit::provisioning) fn explain(
        &self,
        place: WaiterId,
    ) -> Option<(Reason<Cap>, usize)> {
        let waiter = &self.waiters[self.find(place)?];
        let describe = |gate| self.classes.caps.describe(gate, &waiter.needs);
        Some((self.reason(waiter)?.map(describe), self.roll.ahead_of(waiter.rank)))
    }

    fn reason(&self, waiter: &Waiter) -> Option<Reason<Gate>> {
        let cohort = waiter.cohort();
        let class = match waiter.stage {
            Stage::InLine(class) if !cohort.is_some_and(|it| self.classes.is_blocked(it)) => class,
            Stage::InLine(_) | Stage::Inactive => return Some(Reason::CannotRun),
            Stage::Offered => return None,
        };
        let rank = self.classes.present_rank(class, waiter.rank);
        let stop = self.classes.walk(&waiter.needs, rank, cohort, |_| ()).err();
        let (obstacle, gate) = stop.unwrap_or((Obstacle::Behind, Gate::Whole));
        Some(if self.is_halted() && obstacle != Obstacle::TooLarge {
            Reason::Halted { failures: self.failures, budget: self.failure_budget }
        } else {
            Reason::At(obstacle, gate)
        })
    }

    /// Takes the grants of the named holders, and returns the places of the waiting keys.
    pub(crate) fn check_invariants(&self, grants: &[&Grant]) -> Vec<WaiterId> {
        let caps = &self.classes.caps;
        let (mut in_line, mut on_roll, mut keys) = (0, Vec::new(), Vec::new());
        let mut in_use = (self.permits + grants.iter().filter(|it| it.is_none()).count()) as u128;
        let mut demands =
            Vec::from_iter(grants.iter().filter_map(|it| Some((it.as_deref()?, true))));
        for (&place, waiter) in self.waiters.iter() {
            let is_offered = waiter.stage == Stage::Offered;
            assert_eq!(is_offered, self.offers.contains(waiter.rank), "an offer is not listed");
            assert!(!is_offered || !self.is_halted(), "a slot is set aside in a halt");
            assert!(waiter.pending + waiter.turns > 0 || waiter.link.is_some(), "a place is lost");
            if waiter.expected_cohort.is_some() {
                assert!(self.expected_to_park.contains(&place), "an expected cohort is not listed");
                assert!(self.classes.blocks_nobody(), "a running key may be blocked");
            }
            in_line += usize::from(matches!(waiter.stage, Stage::InLine(_)));
            on_roll.extend((!is_offered).then(|| (waiter.traits().tenant, waiter.rank)));
            if waiter.key_hash.is_some() {
                keys.push(place);
                demands.push((&waiter.needs, is_offered));
            }
        }
        assert_eq!(on_roll.len() + self.offers.len(), self.waiters.len());
        self.roll.check_invariants(on_roll);

        let mut recount = BTreeMap::<_, Usage>::new();
        for (needs, holds) in demands {
            in_use += needs.weight as u128 * u128::from(holds);
            for charge in &needs.charges {
                let usage = recount.entry(charge.scope).or_default();
                usage.named += 1;
                usage.holders += usize::from(holds);
                usage.weight += charge.weight as u128 * u128::from(holds);
            }
        }
        assert_eq!(in_use, caps.whole.in_use, "the slots in use are miscounted");
        let mut counts = vec![(ScopeCounts::default(), 0); caps.kinds.len()];
        for (id, _, scope) in caps.scopes.entries() {
            assert_eq!(scope.usage, recount.remove(&id).unwrap_or_default());
            assert!(scope.usage.named > 0 || scope.own_limit.is_some(), "an unused scope is kept");
            let kind = &caps.kinds[scope.kind];
            let needs_turn = scope.usage.holders > 0 && kind.active_limit != UNLIMITED;
            assert!(scope.turn.is_some() || !needs_turn, "a scope is active out of turn");
            assert!(scope.vacancy(id).is_none_or(|it| kind.vacancies.contains(&it)));
            let (counts, vacancies) = &mut counts[scope.kind];
            counts.named += usize::from(scope.usage.named > 0);
            counts.active += usize::from(scope.usage.holders > 0);
            counts.with_turn += usize::from(scope.turn.is_some());
            *vacancies += usize::from(scope.vacancy(id).is_some());
        }
        assert_eq!(
            counts,
            Vec::from_iter(caps.kinds.iter().map(|it| (it.scopes, it.vacancies.len())))
        );
        self.classes.check_invariants(in_line);
        keys
    }
}
