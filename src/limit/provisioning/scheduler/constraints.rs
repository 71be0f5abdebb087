//! The gates that a waiter passes in order, and how far it gets. Nothing here changes any state.
//!
//! A waiter needs the turns of its scopes, then room in each scope that has a cap, and last in the whole
//! limit. It stands in the line of each cap up to the first that stops it, and keeps later waiters from
//! those. Every line has the same order, so the best waiter in them lacks only what holders will free.

use super::caps::{Caps, KindId, Needs, ScopeId, UNLIMITED, has_room};
use super::line::{Lane, Line};
use crate::limit::provisioning::report::{Cap, Capped, Obstacle};
use crate::pace::rank::Rank;

/// A cap with a line of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Gate {
    /// The cap on how many scopes of a kind are active.
    Turn(KindId),
    Scope(ScopeId),
    Whole,
}

/// A list that a class is on, because of how far its first waiter gets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Spot {
    Line(Gate),
    /// It belongs to the present turns of its scopes of this kind.
    InTurn(KindId),
    /// It has been let into this scope's turn.
    Keeps(ScopeId),
    /// It waits to be let into this scope's turn.
    Outside(ScopeId),
    /// It has its turns, and is in no line because its group is full.
    Blocked,
}

pub(super) type Passage = Result<(), (Obstacle, Gate)>;

impl Caps {
    pub(super) fn line(&self, gate: Gate) -> &Line {
        match gate {
            Gate::Turn(kind) => &self.kinds[kind].line,
            Gate::Scope(scope) => &self.scopes[scope].line,
            Gate::Whole => &self.whole.line,
        }
    }

    pub(super) fn line_mut(&mut self, gate: Gate) -> &mut Line {
        match gate {
            Gate::Turn(kind) => &mut self.kinds[kind].line,
            Gate::Scope(scope) => &mut self.scopes[scope].line,
            Gate::Whole => &mut self.whole.line,
        }
    }

    /// Fails with a gate that could not hold the demand even if it were empty.
    pub(super) fn check_size(&self, needs: &Needs) -> Passage {
        let too_large = |gate| Err((Obstacle::TooLarge, gate));
        for charge in &needs.charges {
            if !has_room(self.limit_of(&self.scopes[charge.scope]), 0, charge.weight) {
                return too_large(Gate::Scope(charge.scope));
            }
        }
        for &kind in &self.turn_kinds {
            if needs.scopes_of(kind).count() > self.kinds[kind].active_limit {
                return too_large(Gate::Turn(kind));
            }
        }
        if has_room(self.whole.limit, 0, needs.weight) { Ok(()) } else { too_large(Gate::Whole) }
    }

    /// Passes if the waiter's scopes of this kind all have a turn that lets it in.
    pub(super) fn pass_turn(
        &self,
        id: KindId,
        needs: &Needs,
        rank: Rank,
        mut visit: impl FnMut(Spot),
    ) -> Passage {
        if needs.scopes_of(id).next().is_none() {
            return Ok(());
        }
        let kind = &self.kinds[id];
        let is_in_turn = needs.scopes_of(id).all(|scope| {
            let last = self.scopes[scope].turn.map(|turn| turn.last[rank.priority as usize]);
            last.is_some_and(|last| last.is_none_or(|last| rank.place <= last))
        });
        if is_in_turn {
            visit(Spot::InTurn(id));
            if kind.floor.is_some_and(|floor| rank.priority >= floor || rank.is_overdue()) {
                needs.scopes_of(id).map(Spot::Keeps).for_each(visit);
                return Ok(());
            }
        }
        visit(Spot::Line(Gate::Turn(id)));
        needs.scopes_of(id).map(Spot::Outside).for_each(visit);
        let is_full = self.turns_lacking(id, needs) > 0;
        Err((if is_full { Obstacle::Full } else { Obstacle::Behind }, Gate::Turn(id)))
    }

    /// How many other turns have to end before all these scopes can have one.
    fn turns_lacking(&self, id: KindId, needs: &Needs) -> usize {
        let kind = &self.kinds[id];
        let new = needs.scopes_of(id).filter(|&scope| self.scopes[scope].turn.is_none()).count();
        (kind.scopes.with_turn + new).saturating_sub(kind.active_limit)
    }

    /// The finished turns that these scopes would take over, or `None` if there are too few.
    pub(super) fn turns_to_take(&self, id: KindId, needs: &Needs) -> Option<Vec<ScopeId>> {
        let lacking = self.turns_lacking(id, needs);
        let finished = self.kinds[id].vacancies.iter().take_while(|turn| !turn.is_kept);
        let others = finished
            .map(|turn| turn.scope)
            .filter(|&scope| needs.scopes_of(id).all(|own| own != scope));
        Some(Vec::from_iter(others.take(lacking))).filter(|taken| taken.len() == lacking)
    }

    /// Passes the capped scopes and then the whole limit. Only waiters in the lanes that count are ahead.
    pub(super) fn pass_caps(
        &self,
        needs: &Needs,
        rank: Rank,
        counts: impl Fn(Lane) -> bool,
        mut visit: impl FnMut(Spot),
    ) -> Passage {
        let mut pass = |gate, has_room: bool, line: &Line| {
            visit(Spot::Line(gate));
            if !has_room {
                Err((Obstacle::Full, gate))
            } else if line.has_ahead(rank, &counts) {
                Err((Obstacle::Behind, gate))
            } else {
                Ok(())
            }
        };
        // The scopes go by their present caps, smallest first. Where scopes nest, that is as a rule the
        // narrow one, at which a waiter holds up the fewest others.
        let (mut few, mut many) = ([(0, 0); 4], Vec::new());
        let order = few.get_mut(..needs.charges.len()).unwrap_or_else(|| {
            many.resize(needs.charges.len(), (0, 0));
            &mut many
        });
        for (index, charge) in needs.charges.iter().enumerate() {
            order[index] = (self.limit_of(&self.scopes[charge.scope]), index);
        }
        order.sort_unstable();
        for &(limit, index) in order.iter().take_while(|&&(limit, _)| limit != UNLIMITED) {
            let charge = &needs.charges[index];
            let scope = &self.scopes[charge.scope];
            let has_room = has_room(limit, scope.usage.weight, charge.weight);
            pass(Gate::Scope(charge.scope), has_room, &scope.line)?;
        }
        pass(Gate::Whole, self.whole.has_room(needs.weight), &self.whole.line)
    }

    pub(super) fn describe(&self, gate: Gate, needs: &Needs) -> Cap {
        match gate {
            Gate::Whole => {
                let (limit, in_use) = (self.whole.limit, self.whole.in_use);
                Cap { of: Capped::Whole, limit, in_use, needed: needs.weight }
            }
            Gate::Turn(id) => {
                let kind = &self.kinds[id];
                let (of, needed) = (Capped::ActiveScopes(kind.name), needs.scopes_of(id).count());
                Cap { of, limit: kind.active_limit, in_use: kind.scopes.with_turn as u128, needed }
            }
            Gate::Scope(id) => {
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
