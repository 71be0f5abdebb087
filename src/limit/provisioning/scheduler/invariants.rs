//! Recounts the scheduler's state from its waiters and holders, for tests.

use std::collections::BTreeMap;

use super::caps::{Grant, ScopeCounts, UNLIMITED, Usage};
use super::state::Scheduler;
use super::waiter::Stage;
use crate::collections::wait_list::WaiterId;

impl Scheduler {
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
