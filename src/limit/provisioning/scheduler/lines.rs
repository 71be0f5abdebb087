//! Keeps every waiter in the right lines, looking only at those that a change can move.
//!
//! Waiters with the same needs and cohort form a *class*, and only its first competes. A class
//! stands in the line of each of its gates up to the first that stops it. So it passes a gate only
//! as the first in that line, and a change to a gate concerns that first class alone.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::hash::BuildHasher;
use std::mem;

use super::gate::{ClassId, Gate, Rank, Whole};
use super::scopes::{KindId, Needs, ScopeId, Scopes, UNLIMITED};
use super::sidelined::Sidelined;
use crate::collections::addressed_map::{Address, AddressedMap};
use crate::collections::wait_list::WaiterId;
use crate::context::Cohort;

struct Class {
    /// Never empty.
    members: BTreeSet<Rank>,
    /// The gates at which it stands, and under which rank.
    gates: Vec<Gate>,
    rank: Rank,
    is_stale: bool,
    /// Its cohort, while it is sidelined under `rank`.
    sidelined_in: Option<Cohort>,
}

pub(super) struct Lines {
    pub(super) scopes: Scopes,
    classes: AddressedMap<(Needs, Option<Cohort>), Class>,
    pub(super) sidelined: Sidelined,
    /// The classes that may stand in the wrong lines. A class is moved only by those that rank
    /// before it, so taking the best first settles each about once.
    stale: BinaryHeap<Reverse<(Rank, ClassId)>>,
    /// Active scopes whose last holder has left in this step.
    emptied: Vec<(KindId, ScopeId)>,
}

impl Lines {
    pub(super) fn new() -> Self {
        let (sidelined, stale, emptied) = Default::default();
        let (scopes, classes) = (Scopes::new(), AddressedMap::new());
        Self { scopes, classes, sidelined, stale, emptied }
    }

    pub(super) fn insert(&mut self, rank: Rank, needs: &Needs, cohort: Option<Cohort>) -> ClassId {
        let hash = self.scopes.hasher.hash_one((needs, cohort));
        let known = self.classes.find(hash, |key| key.0 == *needs && key.1 == cohort);
        let id = known.map(|(id, _)| id).unwrap_or_else(|| {
            let class = Class {
                members: BTreeSet::new(),
                gates: vec![],
                rank,
                is_stale: false,
                sidelined_in: None,
            };
            let id = self.classes.insert(hash, (needs.clone(), cohort), class);
            for (gate, weight) in weights(needs) {
                self.scopes.line(gate).by_weight.insert((weight, id));
            }
            id
        });
        let class = &mut self.classes[id];
        class.members.insert(rank);
        if rank <= class.rank {
            self.mark(id);
        }
        id
    }

    pub(super) fn remove(&mut self, id: ClassId, place: WaiterId, needs: &Needs) {
        let class = &mut self.classes[id];
        let ranks = [false, true].map(|overdue| Rank::new(place, needs.priority, overdue));
        let _ = ranks.iter().any(|rank| class.members.remove(rank));
        let is_empty = class.members.is_empty();
        if is_empty || class.rank.place == place {
            // At once, since the waiter may take its rank to another class in the same lines.
            self.stand(id, Vec::new(), ranks[0]);
            self.mark(id);
        }
        if !is_empty {
            return;
        }
        self.classes.remove_if(id, |_| true);
        for (gate, weight) in weights(needs) {
            self.scopes.line(gate).by_weight.remove(&(weight, id));
        }
    }

    /// The rank that a waiter has now. It may have become overdue since it was inserted.
    pub(super) fn rank(&self, id: ClassId, place: WaiterId, needs: &Needs) -> Rank {
        let overdue = Rank::new(place, needs.priority, true);
        Rank::new(place, needs.priority, self.classes[id].members.contains(&overdue))
    }

    /// The waiter that gets the next slot, if one can have it now.
    pub(super) fn next(&mut self, whole: Whole) -> Option<WaiterId> {
        loop {
            self.settle(whole);
            if let Some(id) = self.sidelined.next_to_return(&self.scopes.whole_line) {
                self.mark(id);
                continue;
            }
            let (rank, id) = self.scopes.whole_line.first()?;
            if self.is_blocked(id) {
                self.mark(id);
                continue;
            }
            match self.scopes.walk(&self.classes.entry(id).0.0, rank, whole, |_| ()) {
                Ok(()) => return Some(rank.place),
                Err((_, Gate::Whole)) => return None,
                // The turn of its scope has been cut short, which marks no class.
                Err(_) => self.mark(id),
            }
        }
    }

    /// Counts the waiters that the first of this class passes over, before it is removed.
    pub(super) fn serve(&mut self, id: ClassId) {
        let Class { gates, rank, .. } = &self.classes[id];
        let rank = *rank;
        gates.clone().into_iter().for_each(|gate| self.serve_at(gate, rank));
    }

    fn serve_at(&mut self, gate: Gate, served: Rank) {
        let Some((rank, id)) = self.scopes.line(gate).serve(served.priority) else { return };
        let members = &mut self.classes[id].members;
        if members.remove(&rank) {
            members.insert(Rank::new(rank.place, rank.priority, true));
            self.mark(id);
        }
    }

    pub(super) fn charge(&mut self, needs: &Needs) {
        for charge in &*needs.charges {
            self.scopes.count(charge, |usage| {
                usage.holders += 1;
                usage.weight += charge.weight as u128;
            });
            self.set_active(charge.kind, charge.scope, true);
            self.mark_first(Gate::Scope(charge.scope));
        }
    }

    /// `newest` is the last place that has been given out.
    pub(super) fn refund(&mut self, needs: &Needs, newest: WaiterId) {
        for charge in &*needs.charges {
            self.scopes.count(charge, |usage| {
                usage.holders -= 1;
                usage.weight -= charge.weight as u128;
            });
            let scope = &mut self.scopes.by_id[charge.scope];
            // Ending the turn here, and not when the rival came, keeps a burst of arrivals in
            // mixed zones from ending it after one waiter.
            if self.scopes.kinds[charge.kind].line.first().is_some() {
                scope.last_of_turn.get_or_insert(newest);
            }
            if scope.usage.holders == 0 {
                self.emptied.push((charge.kind, charge.scope));
            }
            self.mark_first(Gate::Scope(charge.scope));
        }
    }

    /// Ends the turn of each emptied scope that no waiter has entered, and says if there was one.
    pub(super) fn end_turns(&mut self) -> bool {
        let emptied = mem::take(&mut self.emptied);
        for &(kind, id) in &emptied {
            if self.scopes.by_id.get(id).is_some_and(|scope| scope.usage.holders == 0) {
                self.set_active(kind, id, false);
                self.scopes.remove_if_unused(id);
            }
        }
        !emptied.is_empty()
    }

    fn set_active(&mut self, kind_id: KindId, id: ScopeId, active: bool) {
        if mem::replace(&mut self.scopes.by_id[id].active, active) == active {
            return;
        }
        let kind = &mut self.scopes.kinds[kind_id];
        kind.active = if active { kind.active + 1 } else { kind.active - 1 };
        if kind.active_limit != UNLIMITED {
            self.mark_first(Gate::Turn(kind_id));
            self.restart_turn(id);
        }
    }

    /// Forgets where the scope's turn was to end, and looks again at all who wait for the scope.
    pub(super) fn restart_turn(&mut self, id: ScopeId) {
        self.scopes.by_id[id].last_of_turn = None;
        self.mark_weights(Gate::Scope(id), 0, usize::MAX);
    }

    /// Gives a scope another turn when a waiter that was too late for its last one is next in line.
    fn renew_turns(&mut self, needs: &Needs, rank: Rank) {
        for charge in &*needs.charges {
            let kind = &self.scopes.kinds[charge.kind];
            if kind.active_limit != UNLIMITED
                && self.scopes.by_id[charge.scope].last_of_turn.is_some_and(|it| rank.place > it)
                && kind.line.ahead_of(rank).is_none()
            {
                self.restart_turn(charge.scope);
                self.serve_at(Gate::Turn(charge.kind), rank);
            }
        }
    }

    /// Looks again at those whom a cap that changes from `old` to `new` can move.
    pub(super) fn cap_changed(&mut self, gate: Gate, old: usize, new: usize) {
        if old != new {
            self.mark_first(gate);
            let lightest = if old.min(new) == 0 { 0 } else { old.min(new) + 1 };
            self.mark_weights(gate, lightest, old.max(new));
        }
    }

    fn is_blocked(&self, id: ClassId) -> bool {
        self.classes.entry(id).0.1.is_some_and(|cohort| self.sidelined.is_blocked(cohort))
    }

    fn mark(&mut self, id: ClassId) {
        let class = &mut self.classes[id];
        if let (false, Some(&first)) = (class.is_stale, class.members.first()) {
            class.is_stale = true;
            self.stale.push(Reverse((first, id)));
        }
    }

    fn mark_first(&mut self, gate: Gate) {
        if let Some((_, id)) = self.scopes.line(gate).first() {
            self.mark(id);
        }
    }

    fn mark_weights(&mut self, gate: Gate, lightest: usize, heaviest: usize) {
        let range = (lightest, Address::MIN)..=(heaviest, Address::MAX);
        let classes = Vec::from_iter(self.scopes.line(gate).by_weight.range(range).copied());
        classes.into_iter().for_each(|(_, id)| self.mark(id));
    }

    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.stale.is_empty() && self.emptied.is_empty()
    }

    pub(super) fn settle(&mut self, whole: Whole) {
        while let Some(Reverse((_, id))) = self.stale.pop() {
            let Some(class) = self.classes.get(id) else { continue };
            class.is_stale = false;
            let rank = *class.members.first().expect("a class has a member");
            if rank != class.rank {
                // Its old rank must not count as a rival.
                self.stand(id, Vec::new(), rank);
            }
            let (needs, cohort) = self.classes.entry(id).0.clone();
            let mut gates = Vec::new();
            let blocked = cohort.filter(|&cohort| self.sidelined.is_blocked(cohort));
            if blocked.is_none() {
                self.renew_turns(&needs, rank);
                let _ = self.scopes.walk(&needs, rank, whole, |gate| gates.push(gate));
            }
            self.stand(id, gates, rank);
            if let Some(cohort) = blocked {
                self.sidelined.insert(cohort, rank, id);
                self.classes[id].sidelined_in = blocked;
            }
        }
        self.stale.shrink_to(16);
    }

    /// Moves a class to these lines, and marks each class that stops or starts being first.
    fn stand(&mut self, id: ClassId, gates: Vec<Gate>, rank: Rank) {
        let class = &mut self.classes[id];
        if let Some(cohort) = class.sidelined_in.take() {
            self.sidelined.remove(cohort, class.rank);
        }
        let (old_gates, old_rank) =
            (mem::take(&mut class.gates), mem::replace(&mut class.rank, rank));
        let kept = old_gates.iter().zip(&gates).take_while(|(old, new)| old == new).count();
        for &gate in old_gates[kept..].iter().filter(|gate| !gates[kept..].contains(gate)) {
            let line = self.scopes.line(gate);
            line.standing.remove(&old_rank);
            if line.ahead_of(old_rank).is_none() {
                self.mark_next(gate);
            }
        }
        for &gate in gates[kept..].iter().filter(|gate| !old_gates[kept..].contains(gate)) {
            if self.scopes.line(gate).ahead_of(rank).is_none() {
                self.mark_next(gate);
            }
            self.scopes.line(gate).standing.insert(rank, id);
        }
        self.classes[id].gates = gates;
    }

    /// The whole limit is the last gate, so being first there changes no other line.
    fn mark_next(&mut self, gate: Gate) {
        if gate != Gate::Whole {
            self.mark_first(gate);
        }
    }

    pub(super) fn check_invariants(&self, whole: Whole, in_line: usize) {
        assert!(self.is_settled(), "a step was not finished");
        let has_turns = self.scopes.kinds_with_turns().next().is_some();
        let (mut members, mut standing, mut sidelined) = (0, 0, 0);
        for ((needs, _), class) in self.classes.iter() {
            assert_eq!(class.members.first(), Some(&class.rank), "a class has a stale rank");
            let mut gates = Vec::new();
            if let Some(cohort) = class.sidelined_in {
                let mut ahead =
                    self.scopes.whole_line.standing.range(class.rank.start_of_level()..class.rank);
                assert!(
                    self.sidelined.is_blocked(cohort) || ahead.next().is_some(),
                    "a class is left out"
                );
                sidelined += 1;
            } else {
                let _ = self.scopes.walk(needs, class.rank, whole, |gate| gates.push(gate));
            }
            // A turn that is cut short moves a class only when it is next looked at.
            assert!(has_turns || gates == class.gates, "a class stands in the wrong lines");
            members += class.members.len();
            standing += class.gates.len();
        }
        assert_eq!(sidelined, self.sidelined.len());
        assert_eq!(members, in_line, "the classes hold other waiters than are in line");
        let scopes = self.scopes.by_id.iter().map(|(_, scope)| &scope.line);
        let lines = scopes.chain(self.scopes.kinds.iter().map(|kind| &kind.line));
        let lines = lines.chain([&self.scopes.whole_line]);
        assert_eq!(lines.map(|line| line.standing.len()).sum::<usize>(), standing);
    }
}

fn weights(needs: &Needs) -> impl Iterator<Item = (Gate, usize)> {
    let scopes = needs.charges.iter().map(|charge| (Gate::Scope(charge.scope), charge.weight));
    scopes.chain([(Gate::Whole, needs.weight)])
}
