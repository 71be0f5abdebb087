//! The constraints that a waiter passes in order, and which one stops it. Nothing here changes any
//! state.
//!
//! A waiter needs its scopes to be activated, then room in each scope that has a cap, and last in the
//! whole limit. It is in the wait queue of each constraint up to the first that stops it, and holds up
//! later waiters there. All wait queues have the same order, so the best waiter lacks only what holders
//! will free.

use super::caps::{Caps, KindId, Needs, ScopeId, UNLIMITED, has_room};
use super::class_queue::{ClassQueue, Partition};
use crate::limit::provisioning::report::{Cap, Capped, Obstacle};
use crate::pace::rank::Rank;

/// A cap with a wait queue of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Constraint {
    /// The cap on how many scopes of a kind are active.
    Activation(KindId),
    Scope(ScopeId),
    Whole,
}

/// A list that a class is on, because of how far its first waiter gets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Membership {
    Queue(Constraint),
    /// The activations of its scopes of this kind include it.
    Included(KindId),
    /// It may use this scope's activation.
    Eligible(ScopeId),
    /// It waits for an activation of this scope that it may use.
    Excluded(ScopeId),
    /// Its scopes are activated, but it is in no wait queue because its group is full.
    Blocked,
}

pub(super) type Verdict = Result<(), (Obstacle, Constraint)>;

impl Caps {
    pub(super) fn wait_queue(&self, constraint: Constraint) -> &ClassQueue {
        match constraint {
            Constraint::Activation(kind) => &self.kinds[kind].wait_queue,
            Constraint::Scope(scope) => &self.scopes[scope].wait_queue,
            Constraint::Whole => &self.whole.wait_queue,
        }
    }

    pub(super) fn wait_queue_mut(&mut self, constraint: Constraint) -> &mut ClassQueue {
        match constraint {
            Constraint::Activation(kind) => &mut self.kinds[kind].wait_queue,
            Constraint::Scope(scope) => &mut self.scopes[scope].wait_queue,
            Constraint::Whole => &mut self.whole.wait_queue,
        }
    }

    /// Fails with a constraint that could not hold the demand even if it were empty.
    pub(super) fn check_size(&self, needs: &Needs) -> Verdict {
        let too_large = |constraint| Err((Obstacle::TooLarge, constraint));
        for charge in needs.charges.iter() {
            if !has_room(self.limit_of(&self.scopes[charge.scope]), 0, charge.weight) {
                return too_large(Constraint::Scope(charge.scope));
            }
        }
        for &kind in &self.rotating_kinds {
            if needs.scopes_of(kind).count() > self.kinds[kind].active_limit {
                return too_large(Constraint::Activation(kind));
            }
        }
        if has_room(self.whole.limit, 0, needs.weight) {
            Ok(())
        } else {
            too_large(Constraint::Whole)
        }
    }

    /// Passes if the waiter's scopes of this kind all have an activation that it may use.
    pub(super) fn check_activation(
        &self,
        id: KindId,
        needs: &Needs,
        rank: Rank,
        mut visit: impl FnMut(Membership),
    ) -> Verdict {
        if needs.scopes_of(id).next().is_none() {
            return Ok(());
        }
        let kind = &self.kinds[id];
        let is_included = needs.scopes_of(id).all(|scope| {
            let last = self.scopes[scope].activation.map(|it| it.last[rank.priority as usize]);
            last.is_some_and(|last| last.is_none_or(|last| rank.place <= last))
        });
        if is_included {
            visit(Membership::Included(id));
            if kind.min_priority.is_some_and(|min| rank.priority >= min || rank.is_overdue()) {
                needs.scopes_of(id).map(Membership::Eligible).for_each(visit);
                return Ok(());
            }
        }
        visit(Membership::Queue(Constraint::Activation(id)));
        needs.scopes_of(id).map(Membership::Excluded).for_each(visit);
        let is_full = self.activations_lacking(id, needs) > 0;
        Err((if is_full { Obstacle::Full } else { Obstacle::Behind }, Constraint::Activation(id)))
    }

    /// How many other activations have to end before all these scopes can have one.
    fn activations_lacking(&self, id: KindId, needs: &Needs) -> usize {
        let kind = &self.kinds[id];
        let new =
            needs.scopes_of(id).filter(|&scope| self.scopes[scope].activation.is_none()).count();
        (kind.scopes.activated + new).saturating_sub(kind.active_limit)
    }

    /// The finished activations that would end for these scopes, or `None` if there are too few.
    pub(super) fn activations_to_end(&self, id: KindId, needs: &Needs) -> Option<Vec<ScopeId>> {
        let lacking = self.activations_lacking(id, needs);
        let finished =
            self.kinds[id].idle_activations.iter().take_while(|activation| !activation.is_kept);
        let others = finished
            .map(|activation| activation.scope)
            .filter(|&scope| needs.scopes_of(id).all(|own| own != scope));
        Some(Vec::from_iter(others.take(lacking))).filter(|taken| taken.len() == lacking)
    }

    /// Passes the capped scopes and then the whole limit. Only waiters in the partitions that count
    /// are ahead.
    pub(super) fn check_caps(
        &self,
        needs: &Needs,
        rank: Rank,
        counts: impl Fn(Partition) -> bool,
        mut visit: impl FnMut(Membership),
    ) -> Verdict {
        let mut pass = |constraint, has_room: bool, wait_queue: &ClassQueue| {
            visit(Membership::Queue(constraint));
            if !has_room {
                Err((Obstacle::Full, constraint))
            } else if wait_queue.has_ahead(rank, &counts) {
                Err((Obstacle::Behind, constraint))
            } else {
                Ok(())
            }
        };
        // The narrowest scope comes first, since a waiter holds up the fewest others there. Among kinds
        // that do not nest, that is as a rule the one with the smallest cap.
        let (mut few, mut many) = ([(0, 0, 0); 4], Vec::new());
        let order = few.get_mut(..needs.charges.len()).unwrap_or_else(|| {
            many.resize(needs.charges.len(), (0, 0, 0));
            &mut many
        });
        for (index, charge) in needs.charges.iter().enumerate() {
            let breadth = self.kinds[charge.kind].spans.len();
            order[index] = (breadth, self.limit_of(&self.scopes[charge.scope]), index);
        }
        order.sort_unstable();
        for &(_, limit, index) in order.iter().filter(|&&(_, limit, _)| limit != UNLIMITED) {
            let charge = &needs.charges[index];
            let scope = &self.scopes[charge.scope];
            let has_room = has_room(limit, scope.usage.weight, charge.weight);
            pass(Constraint::Scope(charge.scope), has_room, &scope.wait_queue)?;
        }
        pass(Constraint::Whole, self.whole.has_room(needs.weight), &self.whole.wait_queue)
    }

    pub(super) fn describe(&self, constraint: Constraint, needs: &Needs) -> Cap {
        match constraint {
            Constraint::Whole => {
                let (limit, in_use) = (self.whole.limit, self.whole.in_use);
                Cap { of: Capped::Whole, limit, in_use, needed: needs.weight }
            }
            Constraint::Activation(id) => {
                let kind = &self.kinds[id];
                let (of, needed) = (Capped::ActiveScopes(kind.name), needs.scopes_of(id).count());
                Cap { of, limit: kind.active_limit, in_use: kind.scopes.activated as u128, needed }
            }
            Constraint::Scope(id) => {
                let scope = &self.scopes[id];
                let charges = needs.charges.iter().filter(|charge| charge.scope == id);
                Cap {
                    of: Capped::Scope(self.brief_usage(id)),
                    limit: self.limit_of(scope),
                    in_use: scope.usage.weight,
                    needed: charges.map(|charge| charge.weight).sum(),
                }
            }
        }
    }
}
