//! The caps that a waiter passes in order, and how far it gets.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::scopes::{KindId, Needs, ScopeId, Scopes, UNLIMITED};
use crate::Priority;
use crate::collections::addressed_map::Address;
use crate::collections::wait_list::WaiterId;
use crate::limit::provisioning::report::{Cap, Capped, Obstacle};
use crate::pace::priority::PassedOver;

pub(super) type ClassId = Address;

/// A cap with a line of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Gate {
    /// The cap on how many scopes of a kind are active.
    Turn(KindId),
    Scope(ScopeId),
    Whole,
}

/// Who goes first, the least first. Every line uses this one order, so lines cannot deadlock.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    level: Level,
    pub(super) place: WaiterId,
    pub(super) priority: Priority,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    /// It has been passed over as often as is allowed, and now comes before any priority.
    Overdue,
    Of(Reverse<Priority>),
}

impl Rank {
    pub(super) fn new(place: WaiterId, priority: Priority, overdue: bool) -> Self {
        let level = if overdue { Level::Overdue } else { Level::Of(Reverse(priority)) };
        Self { level, place, priority }
    }

    /// The least rank of each level.
    pub(super) fn levels() -> [Self; 4] {
        let [low, normal, high] = Priority::ALL.map(|it| Self::new(WaiterId::MIN, it, false));
        [Self { level: Level::Overdue, ..low }, high, normal, low].map(Self::start_of_level)
    }

    pub(super) fn start_of_level(self) -> Self {
        Self { level: self.level, place: WaiterId::MIN, priority: Priority::Low }
    }

    pub(super) fn is_overdue(self) -> bool {
        self.level == Level::Overdue
    }
}

#[derive(Default)]
pub(super) struct GateLine {
    /// The classes that have got as far as this gate, each by the rank of its first waiter.
    pub(super) standing: BTreeMap<Rank, ClassId>,
    /// Every class that needs this gate, by weight, to find those that a new cap lets in or out.
    pub(super) by_weight: BTreeSet<(usize, ClassId)>,
    pub(super) passed_over: PassedOver,
}

impl GateLine {
    pub(super) fn first(&self) -> Option<(Rank, ClassId)> {
        self.standing.first_key_value().map(|(&rank, &class)| (rank, class))
    }

    pub(super) fn ahead_of(&self, rank: Rank) -> Option<Rank> {
        self.first().map(|(first, _)| first).filter(|&first| first < rank)
    }

    /// Notes that a waiter has passed, and returns the one that this makes overdue.
    pub(super) fn serve(&mut self, served: Priority) -> Option<(Rank, ClassId)> {
        let firsts = Priority::ALL.map(|priority| {
            let start = Rank::new(WaiterId::MIN, priority, false);
            let next = self.standing.range(start..).next();
            next.filter(|(rank, _)| rank.level == start.level).map(|(&rank, &class)| (rank, class))
        });
        let mut waiting = firsts.map(|first| first.is_some());
        let mut counted = self.passed_over;
        counted.serve(served, waiting);
        let overdue = counted.overdue(waiting).map(|priority| priority as usize);
        // The overdue waiter leaves its level, whose count starts again.
        if let Some(level) = overdue {
            waiting[level] = false;
        }
        self.passed_over.serve(served, waiting);
        firsts[overdue?]
    }
}

/// Whether a cap has room for `weight`. A cap of 0 has none, even for a weight of 0.
pub(super) fn has_room(limit: usize, in_use: u128, weight: usize) -> bool {
    limit == UNLIMITED || (limit > 0 && in_use + weight as u128 <= limit as u128)
}

/// The whole limit and what is in use of it.
#[derive(Clone, Copy)]
pub(crate) struct Whole {
    pub(crate) limit: usize,
    pub(crate) in_use: u128,
}

impl Scopes {
    /// Takes a waiter through its gates, up to the first that stops it, and returns that one.
    /// `stand` is told each gate at which the waiter keeps later ones back.
    pub(super) fn walk(
        &self,
        needs: &Needs,
        rank: Rank,
        whole: Whole,
        mut stand: impl FnMut(Gate),
    ) -> Result<(), (Obstacle, Gate)> {
        self.check_size(needs, whole).map_err(|gate| (Obstacle::TooLarge, gate))?;
        let mut pass = |gate, has_room: bool, line: &GateLine| {
            stand(gate);
            match line.ahead_of(rank) {
                _ if !has_room => Err((Obstacle::Full, gate)),
                Some(_) => Err((Obstacle::Behind, gate)),
                None => Ok(()),
            }
        };
        // Turns come first, so that the waiters of an idle zone keep no region from the active one.
        for id in self.kinds_with_turns() {
            let kind = &self.kinds[id];
            if !self.is_within_turn(id, needs, rank) {
                let active = kind.active + self.inactive(id, needs);
                pass(Gate::Turn(id), active <= kind.active_limit, &kind.line)?;
            }
        }
        for charge in &*needs.charges {
            let scope = &self.by_id[charge.scope];
            let limit = self.limit_of(charge.kind, scope);
            let has_room = has_room(limit, scope.usage.weight, charge.weight);
            pass(Gate::Scope(charge.scope), has_room, &scope.line)?;
        }
        pass(Gate::Whole, has_room(whole.limit, whole.in_use, needs.weight), &self.whole_line)
    }

    /// Fails with a gate that could not hold the demand even if it were empty.
    fn check_size(&self, needs: &Needs, whole: Whole) -> Result<(), Gate> {
        for charge in &*needs.charges {
            if !has_room(self.limit_of(charge.kind, &self.by_id[charge.scope]), 0, charge.weight) {
                return Err(Gate::Scope(charge.scope));
            }
        }
        for id in self.kinds_with_turns() {
            if named(id, needs).count() > self.kinds[id].active_limit {
                return Err(Gate::Turn(id));
            }
        }
        if has_room(whole.limit, 0, needs.weight) { Ok(()) } else { Err(Gate::Whole) }
    }

    pub(super) fn kinds_with_turns(&self) -> impl Iterator<Item = KindId> {
        (0..self.kinds.len()).filter(|&kind| self.kinds[kind].active_limit != UNLIMITED)
    }

    fn inactive(&self, kind: KindId, needs: &Needs) -> usize {
        named(kind, needs).filter(|&scope| !self.by_id[scope].active).count()
    }

    /// Whether the waiter's scopes of this kind have a turn that still lets it in.
    fn is_within_turn(&self, id: KindId, needs: &Needs, rank: Rank) -> bool {
        let kind = &self.kinds[id];
        let rival = kind.line.ahead_of(rank);
        named(id, needs).map(|scope| &self.by_id[scope]).all(|scope| {
            let is_late = scope.last_of_turn.is_some_and(|last| rank.place > last);
            let yields = rival.is_some_and(|rival| is_late || rival.priority > rank.priority);
            scope.active && kind.active <= kind.active_limit && !yields
        })
    }

    pub(super) fn describe(&self, gate: Gate, needs: &Needs, whole: Whole) -> Cap {
        match gate {
            Gate::Whole => Cap::whole(whole.limit, whole.in_use, needs.weight),
            Gate::Turn(id) => {
                let kind = &self.kinds[id];
                let (of, needed) = (Capped::ActiveScopes(kind.name), named(id, needs).count());
                Cap { of, limit: kind.active_limit, in_use: kind.active as u128, needed }
            }
            Gate::Scope(id) => {
                let ((kind, _), scope) = self.by_id.entry(id);
                let charges = needs.charges.iter().filter(|charge| charge.scope == id);
                Cap {
                    of: Capped::Scope(self.brief_usage(id)),
                    limit: self.limit_of(*kind, scope),
                    in_use: scope.usage.weight,
                    needed: charges.map(|charge| charge.weight).sum(),
                }
            }
        }
    }
}

fn named(kind: KindId, needs: &Needs) -> impl Iterator<Item = ScopeId> {
    needs.charges.iter().filter(move |charge| charge.kind == kind).map(|charge| charge.scope)
}
