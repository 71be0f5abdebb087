//! Recounts the scheduler's state from its waiters and holders, for tests.

use std::collections::BTreeMap;

use super::caps::{Grant, ScopeCounts, UNLIMITED, Usage};
use super::state::Scheduler;
use super::waiter::Stage;
use crate::collections::wait_list::WaiterId;

impl Scheduler {
    /// Takes the grants of the named holders, and returns the ids of the waiters that are keys.
    pub(crate) fn check_invariants(&self, grants: &[&Grant]) -> Vec<WaiterId> {
        let caps = &self.classes.caps;
        let (mut queued, mut waiting, mut keys) = (0, Vec::new(), Vec::new());
        let mut in_use = (self.permits + grants.iter().filter(|it| it.is_none()).count()) as u128;
        let mut demands =
            Vec::from_iter(grants.iter().filter_map(|it| Some((it.as_deref()?, true))));
        for (&waiter_id, waiter) in self.waiters.iter() {
            let is_offered = waiter.stage == Stage::Offered;
            assert_eq!(is_offered, self.offers.contains(waiter.rank), "an offer is not listed");
            assert!(!is_offered || !self.is_halted(), "a slot is set aside in a halt");
            assert!(waiter.pending + waiter.turns > 0 || waiter.link.is_some(), "a place is lost");
            if waiter.expected_cohort.is_some() {
                assert!(
                    self.expected_to_park.contains(&waiter_id),
                    "an expected cohort is not listed"
                );
                assert!(self.classes.blocks_nobody(), "a running key may be blocked");
            }
            queued += usize::from(matches!(waiter.stage, Stage::Queued(_)));
            waiting.extend((!is_offered).then(|| (waiter.attributes().tenant, waiter.rank)));
            if waiter.key_hash.is_some() {
                keys.push(waiter_id);
                demands.push((&waiter.needs, is_offered));
            }
        }
        assert_eq!(waiting.len() + self.offers.len(), self.waiters.len());
        self.backlogs.check_invariants(waiting);

        let mut recount = BTreeMap::<_, Usage>::new();
        for (needs, holds) in demands {
            in_use += needs.weight as u128 * u128::from(holds);
            for charge in needs.charges.iter() {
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
            let needs_activation = scope.usage.holders > 0 && kind.active_limit != UNLIMITED;
            assert!(
                scope.activation.is_some() || !needs_activation,
                "a scope is active out of turn"
            );
            assert!(scope.idle_activation(id).is_none_or(|it| kind.idle_activations.contains(&it)));
            let (counts, idle_activations) = &mut counts[scope.kind];
            counts.named += usize::from(scope.usage.named > 0);
            counts.active += usize::from(scope.usage.holders > 0);
            counts.activated += usize::from(scope.activation.is_some());
            *idle_activations += usize::from(scope.idle_activation(id).is_some());
        }
        assert_eq!(
            counts,
            Vec::from_iter(caps.kinds.iter().map(|it| (it.scopes, it.idle_activations.len())))
        );
        self.classes.check_invariants(queued);
        keys
    }
}
