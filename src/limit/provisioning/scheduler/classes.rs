//! Keeps every waiter in the right lines, looking only at those that a change can move.
//!
//! Waiters that ask for the same form a *class*, and only its first competes. A class passes a gate only
//! as the first in that line, so a change to a gate *marks* that class alone, and [`Classes::settle`]
//! walks the marked ones through their gates again. After that, each class is on exactly the lists that
//! a new walk would give it, except for those that `blocked` moves late.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::hash::BuildHasher;
use std::mem;

use super::blocked::Blocked;
use super::caps::{Caps, Needs, ScopeId};
use super::gates::{Gate, Passage, Spot};
use super::line::{ClassId, Lane, Line};
use super::sorted::SortedSet;
use crate::Priority;
use crate::collections::addressed_map::AddressedMap;
use crate::collections::wait_list::WaiterId;
use crate::context::{Cohort, Status};
use crate::pace::rank::{Rank, TenantKey};

/// What the waiters of a class share besides their needs. With one tenant and priority, their order is
/// that of their ages, so those that belong to a turn come before those that are too late for it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Traits {
    pub(super) priority: Priority,
    pub(super) tenant: Option<TenantKey>,
    /// `None` for a key that is running or in no queue, which no pause and no full group blocks.
    pub(super) cohort: Option<Cohort>,
}

fn lane(cohort: Option<Cohort>) -> Lane {
    cohort.map_or(Lane::NONE, |cohort| Lane::of(cohort.queue))
}

struct Class {
    /// Never empty.
    members: SortedSet<Rank>,
    /// The lists that it is on, and under which rank.
    spots: Vec<Spot>,
    rank: Rank,
    is_marked: bool,
}

pub(super) struct Table {
    by_id: AddressedMap<(Needs, Traits), Class>,
    /// A class is moved only by those that rank before it, so taking the best first settles each about
    /// once.
    marked: BinaryHeap<Reverse<(Rank, ClassId)>>,
}

impl Table {
    pub(super) fn needs(&self, id: ClassId) -> &Needs {
        &self.by_id.entry(id).0.0
    }

    pub(super) fn mark(&mut self, id: ClassId) {
        let class = &mut self.by_id[id];
        if let (false, Some(first)) = (class.is_marked, class.members.first()) {
            class.is_marked = true;
            self.marked.push(Reverse((first, id)));
        }
    }

    pub(super) fn mark_heads(&mut self, line: &Line) {
        line.heads().for_each(|(_, (_, id))| self.mark(id));
    }
}

pub(super) struct Classes {
    pub(super) caps: Caps,
    pub(super) table: Table,
    blocked: Blocked,
    /// Every class by its weight, to find those that a new limit lets in or out.
    by_weight: SortedSet<(usize, ClassId)>,
    /// The scopes whose lines have several lanes. Only there can a pause move anybody.
    shared: BTreeSet<ScopeId>,
    /// An empty list that keeps its allocation between two walks.
    spare: Vec<Spot>,
}

impl Classes {
    pub(super) fn new(limit: usize) -> Self {
        let table = Table { by_id: AddressedMap::new(), marked: BinaryHeap::new() };
        let (blocked, by_weight, shared, spare) = Default::default();
        Self { caps: Caps::new(limit), table, blocked, by_weight, shared, spare }
    }

    pub(super) fn insert(&mut self, rank: Rank, needs: &Needs, traits: Traits) -> ClassId {
        let hash = self.caps.hasher.hash_one((needs, traits));
        let by_id = &mut self.table.by_id;
        let known = by_id.find(hash, |key| key.0 == *needs && key.1 == traits).map(|(id, _)| id);
        let id = known.unwrap_or_else(|| {
            let (members, spots) = Default::default();
            let class = Class { members, spots, rank, is_marked: false };
            let id = by_id.insert(hash, (needs.clone(), traits), class);
            self.by_weight.insert((needs.weight, id));
            for charge in &needs.charges {
                self.caps.scopes[charge.scope].classes.insert(id);
            }
            id
        });
        let class = &mut by_id[id];
        class.members.insert(rank);
        if rank <= class.rank {
            self.table.mark(id);
        }
        id
    }

    /// Says whether the waiter had become overdue.
    pub(super) fn remove(&mut self, id: ClassId, rank: Rank) -> bool {
        let class = &mut self.table.by_id[id];
        let was_overdue = !class.members.remove(rank) && class.members.remove(rank.overdue());
        let next = class.members.first();
        if next.is_some() && class.rank.place != rank.place {
            return was_overdue;
        }
        // At once, since the waiter may take its rank to another class in the same lines.
        self.unlist(id, next.unwrap_or(rank));
        match self.table.by_id.remove_if(id, |_| next.is_none()) {
            None => self.table.mark(id),
            Some(((needs, _), _)) => {
                self.by_weight.remove((needs.weight, id));
                for charge in &needs.charges {
                    self.caps.scopes[charge.scope].classes.remove(id);
                }
            }
        }
        was_overdue
    }

    /// The rank that a waiter has now. It may have become overdue since it was inserted.
    pub(super) fn present_rank(&self, id: ClassId, rank: Rank) -> Rank {
        if self.table.by_id[id].members.contains(rank) { rank } else { rank.overdue() }
    }

    /// Takes a waiter through its gates, up to the first that stops it.
    pub(super) fn walk(
        &self,
        needs: &Needs,
        rank: Rank,
        cohort: Option<Cohort>,
        mut visit: impl FnMut(Spot),
    ) -> Passage {
        self.caps.check_size(needs)?;
        // Turns come first, so that the waiters of an idle zone keep no region from the active one.
        for &kind in &self.caps.turn_kinds {
            self.caps.pass_turn(kind, needs, rank, &mut visit)?;
        }
        if cohort.is_some_and(|cohort| self.blocked.is_full(cohort)) {
            visit(Spot::Blocked);
            return Ok(());
        }
        // The classes of a paused queue still line up behind each other, ready for its end.
        let own = lane(cohort);
        self.caps.pass_caps(needs, rank, |lane| lane == own || !self.blocked.is_paused(lane), visit)
    }

    /// Whether a newcomer would get its slot at once, without cutting any turn short.
    pub(super) fn would_pass(&self, needs: &Needs, rank: Rank) -> bool {
        let caps = &self.caps;
        let gets_turn = |&kind: &usize| {
            caps.pass_turn(kind, needs, rank, |_| ()).is_ok()
                || !caps.kinds[kind].line.has_ahead(rank, |_| true)
                    && caps.turns_to_take(kind, needs).is_some()
        };
        caps.check_size(needs).is_ok()
            && caps.turn_kinds.iter().all(gets_turn)
            && caps.pass_caps(needs, rank, |lane| !self.blocked.is_paused(lane), |_| ()).is_ok()
    }

    /// The first waiter of this priority in the lines that a waiter of this rank would have to stand in.
    pub(super) fn front(&self, needs: &Needs, rank: Rank) -> Option<Rank> {
        let caps = &self.caps;
        let lacks_turn = |&&kind: &&usize| caps.pass_turn(kind, needs, rank, |_| ()).is_err();
        let turns = caps.turn_kinds.iter().filter(lacks_turn).map(|&kind| Gate::Turn(kind));
        let scopes = needs.charges.iter().map(|charge| Gate::Scope(charge.scope));
        let firsts = turns.chain(scopes).chain([Gate::Whole]).filter_map(|gate| {
            caps.line(gate).first_with(rank.priority, |lane| !self.blocked.is_paused(lane))
        });
        firsts.map(|(first, _)| first).min()
    }

    /// The waiter that gets the next slot, if one can have it now. The classes must be settled.
    pub(super) fn next(&mut self) -> Option<WaiterId> {
        loop {
            let whole = &self.caps.whole;
            let id = match self.blocked.next_to_return(&whole.line) {
                Some(returning) => returning,
                None => {
                    let (rank, id) = whole.line.first(|lane| !self.blocked.is_paused(lane))?;
                    let (needs, traits) = self.table.by_id.entry(id).0;
                    if !traits.cohort.is_some_and(|cohort| self.blocked.is_full(cohort)) {
                        return whole.has_room(needs.weight).then_some(rank.place);
                    }
                    id
                }
            };
            self.table.mark(id);
            self.settle();
        }
    }

    /// Counts the waiters that the first of this class passes over, before it is removed.
    pub(super) fn serve(&mut self, id: ClassId) {
        let Class { spots, rank, .. } = &self.table.by_id[id];
        let (count, priority) = (spots.len(), rank.priority);
        for index in 0..count {
            if let Spot::Line(gate) = self.table.by_id[id].spots[index] {
                self.serve_at(gate, priority);
            }
        }
    }

    pub(super) fn serve_at(&mut self, gate: Gate, served: Priority) {
        let line = self.caps.line_mut(gate);
        let Some((rank, id)) = line.serve(served, |lane| !self.blocked.is_paused(lane)) else {
            return;
        };
        let members = &mut self.table.by_id[id].members;
        if members.remove(rank) {
            members.insert(rank.overdue());
            self.table.mark(id);
        }
    }

    /// Counts needs as in use, or no longer.
    pub(super) fn count_use(&mut self, needs: &Needs, more: bool) {
        let add = |sum: u128, weight| if more { sum + weight } else { sum - weight };
        self.caps.whole.in_use = add(self.caps.whole.in_use, needs.weight as u128);
        for charge in &needs.charges {
            self.caps.update(charge.scope, |scope| {
                scope.usage.holders = add(scope.usage.holders as u128, 1) as usize;
                scope.usage.weight = add(scope.usage.weight, charge.weight as u128);
            });
            self.table.mark_heads(&self.caps.scopes[charge.scope].line);
        }
    }

    pub(super) fn blocks_nobody(&self) -> bool {
        self.blocked.blocks_nobody()
    }

    pub(super) fn is_blocked(&self, cohort: Cohort) -> bool {
        self.blocked.is_full(cohort) || self.blocked.is_paused(Lane::of(cohort.queue))
    }

    /// Counts what one waiter's status says of its whole group or queue, or takes that back.
    #[inline]
    pub(super) fn count_report(&mut self, cohort: Cohort, status: Status, more: bool) {
        match status {
            Status::GroupFull => self.blocked.count_full(cohort, more),
            Status::Paused => self.count_paused(cohort.queue, more),
            _ => {}
        }
    }

    fn count_paused(&mut self, queue: u64, more: bool) {
        if self.blocked.count_paused(Lane::of(queue), more) {
            self.shared.iter().for_each(|&id| self.table.mark_heads(&self.caps.scopes[id].line));
        }
    }

    /// Marks the classes that one of the two limits is too small for, and the other is not.
    pub(super) fn mark_weights(&mut self, old: usize, new: usize) {
        if old != new {
            let lightest = if old.min(new) == 0 { 0 } else { old.min(new) + 1 };
            let classes = self.by_weight.iter_from(|&(weight, _)| weight < lightest);
            classes.take_while(|it| it.0 <= old.max(new)).for_each(|(_, id)| self.table.mark(id));
        }
    }

    pub(super) fn mark_scope(&mut self, scope: ScopeId) {
        self.caps.scopes[scope].classes.iter().for_each(|id| self.table.mark(id));
    }

    pub(super) fn mark_all(&mut self) {
        self.by_weight.iter().for_each(|(_, id)| self.table.mark(id));
    }

    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.table.marked.is_empty()
    }

    #[inline]
    pub(super) fn settle(&mut self) {
        if !self.is_settled() {
            self.settle_marked();
        }
    }

    fn settle_marked(&mut self) {
        while let Some(Reverse((_, id))) = self.table.marked.pop() {
            let Some(class) = self.table.by_id.get(id) else { continue };
            let rank = class.members.first().expect("a class has a member");
            if rank != class.rank {
                self.unlist(id, rank);
            }
            let mut new = mem::take(&mut self.spare);
            let (needs, Traits { cohort, .. }) = self.table.by_id.entry(id).0;
            let cohort = *cohort;
            let _ = self.walk(needs, rank, cohort, |spot| new.push(spot));

            let mut old = mem::take(&mut self.table.by_id[id].spots);
            let kept = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
            old.drain(..).skip(kept).for_each(|spot| self.list(spot, id, rank, cohort, false));
            new[kept..].iter().for_each(|&spot| self.list(spot, id, rank, cohort, true));
            let class = &mut self.table.by_id[id];
            (class.spots, class.is_marked, self.spare) = (new, false, old);
        }
        self.table.marked.shrink_to(16);
    }

    /// Takes a class off all its lists, after which it can have another rank.
    fn unlist(&mut self, id: ClassId, new_rank: Rank) {
        let cohort = self.table.by_id.entry(id).0.1.cohort;
        let class = &mut self.table.by_id[id];
        let (mut spots, rank) =
            (mem::take(&mut class.spots), mem::replace(&mut class.rank, new_rank));
        spots.drain(..).for_each(|spot| self.list(spot, id, rank, cohort, false));
        self.table.by_id[id].spots = spots;
    }

    /// Puts a class on one list or takes it off, and marks those that this can move.
    fn list(&mut self, spot: Spot, id: ClassId, rank: Rank, cohort: Option<Cohort>, on: bool) {
        fn set<T: Ord>(set: &mut BTreeSet<T>, item: T, on: bool) {
            _ = if on { set.insert(item) } else { set.remove(&item) };
        }
        let set_in = |line: &mut Line, lane| {
            if on { line.insert(lane, rank, id) } else { line.remove(lane, rank) }
        };
        match spot {
            // Being first in these two changes no other line.
            Spot::Line(Gate::Whole) => set_in(&mut self.caps.whole.line, lane(cohort)),
            Spot::Line(Gate::Turn(kind)) => set_in(&mut self.caps.kinds[kind].line, Lane::NONE),
            Spot::Line(Gate::Scope(scope)) => {
                let (line, own) = (&mut self.caps.scopes[scope].line, lane(cohort));
                let is_first = !line.has_ahead(rank, |lane| lane == own);
                if is_first && on {
                    self.table.mark_heads(line);
                }
                set_in(line, own);
                if is_first && !on {
                    self.table.mark_heads(line);
                }
                set(&mut self.shared, scope, line.has_several_lanes());
            }
            Spot::InTurn(kind) => set(&mut self.caps.kinds[kind].in_turn, (rank.priority, id), on),
            Spot::Outside(scope) => set(&mut self.caps.scopes[scope].outside, id, on),
            Spot::Keeps(scope) => self.caps.update(scope, |scope| {
                let keepers = &mut scope.keepers[rank.priority as usize];
                *keepers = if on { *keepers + 1 } else { *keepers - 1 };
            }),
            Spot::Blocked => {
                let cohort = cohort.expect("only a key in a queue is blocked");
                if on {
                    self.blocked.insert(cohort, rank, id)
                } else {
                    self.blocked.remove(cohort, rank)
                }
            }
        }
    }

    pub(super) fn check_invariants(&self, in_line: usize) {
        assert!(self.is_settled(), "a step was not finished");
        let (mut members, mut listed) = (0, 0);
        for ((needs, Traits { cohort, .. }), class) in self.table.by_id.iter() {
            assert_eq!(class.members.first(), Some(class.rank), "a class has a stale rank");
            let mut spots = Vec::new();
            let _ = self.walk(needs, class.rank, *cohort, |spot| spots.push(spot));
            let is_blocked = |spots: &[Spot]| spots.last() == Some(&Spot::Blocked);
            match (is_blocked(&class.spots), is_blocked(&spots)) {
                (true, false) => {
                    let level = class.rank.start_of_level();
                    let first = self.caps.whole.line.first_on_level(lane(*cohort), level);
                    assert!(first.is_some_and(|it| it.0 < class.rank), "a class is left out");
                }
                (false, true) => assert!(class.spots.starts_with(&spots[..spots.len() - 1])),
                _ => assert_eq!(class.spots, spots, "a class is on the wrong lists"),
            }
            members += class.members.len();
            listed += class.spots.len();
        }
        assert_eq!(members, in_line, "the classes hold other waiters than are in line");
        let scopes = self.caps.scopes.entries().map(|(id, _, scope)| {
            assert_eq!(self.shared.contains(&id), scope.line.has_several_lanes());
            scope.line.len() + scope.outside.len() + scope.keepers.iter().sum::<usize>()
        });
        let kinds = self.caps.kinds.iter().map(|kind| kind.line.len() + kind.in_turn.len());
        let others = self.caps.whole.line.len() + self.blocked.len();
        assert_eq!(scopes.chain(kinds).sum::<usize>() + others, listed, "a list has a stray class");
    }
}
