//! Keeps each class in the right wait queues, looking only at those that a change can move.
//!
//! Waiters that ask for the same form a *class*, and only its first competes. A class passes a
//! constraint only as the first in its wait queue. So a change to a constraint *marks* that class
//! alone, and [`Classes::settle`] checks the marked ones again. After that, each class has exactly
//! the memberships that a new check would give it, except for those that `blocked` moves late.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::hash::BuildHasher;
use std::mem;

use super::blocked::Blocked;
use super::caps::{Caps, Needs, ScopeId};
use super::class_queue::{ClassId, ClassQueue, Partition};
use super::constraints::{Constraint, Membership, Verdict};
use super::sorted::SortedSet;
use crate::Priority;
use crate::collections::addressed_map::AddressedMap;
use crate::collections::wait_list::WaiterId;
use crate::context::{Cohort, Status};
use crate::limit::provisioning::demand::Demand;
use crate::pace::rank::{Rank, TenantKey};

/// What the waiters of a class share besides their needs. With one tenant and priority they go by
/// age, so those that an activation includes come before those that were too late for it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Attributes {
    pub(super) priority: Priority,
    pub(super) tenant: Option<TenantKey>,
    /// `None` for waiters that no pause and no full group may block: keys that are running or in no queue.
    /// A running key can have one while nothing is blocked, if it is expected to park.
    pub(super) cohort: Option<Cohort>,
}

fn partition(cohort: Option<Cohort>) -> Partition {
    cohort.map_or(Partition::NONE, |cohort| Partition::of(cohort.queue))
}

struct Class {
    /// Never empty.
    members: SortedSet<Rank>,
    /// The lists that it is on, and under which rank.
    memberships: Vec<Membership>,
    rank: Rank,
    is_marked: bool,
}

pub(super) struct ClassTable {
    by_id: AddressedMap<(Needs, Attributes), Class>,
    /// A class is moved only by those that rank before it, so taking the best first settles each about
    /// once.
    marked: BinaryHeap<Reverse<(Rank, ClassId)>>,
}

impl ClassTable {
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

    pub(super) fn mark_heads(&mut self, wait_queue: &ClassQueue) {
        wait_queue.heads().for_each(|(_, (_, id))| self.mark(id));
    }
}

pub(super) struct Classes {
    pub(super) caps: Caps,
    pub(super) table: ClassTable,
    blocked: Blocked,
    /// Every class by its weight, to find those that a new limit lets in or out.
    by_weight: SortedSet<(usize, ClassId)>,
    /// The scopes whose wait queues have several partitions. Only there can a pause move anybody.
    shared_scopes: BTreeSet<ScopeId>,
    /// An empty list that keeps its allocation between two walks.
    spare: Vec<Membership>,
}

impl Classes {
    pub(super) fn new(limit: usize) -> Self {
        let table = ClassTable { by_id: AddressedMap::new(), marked: BinaryHeap::new() };
        let (blocked, by_weight, shared_scopes, spare) = Default::default();
        Self { caps: Caps::new(limit), table, blocked, by_weight, shared_scopes, spare }
    }

    /// Resolves a demand, and moves the waiters if it has changed the order of their scopes.
    #[inline]
    pub(super) fn resolve(&mut self, demand: &Demand) -> Needs {
        let needs = self.caps.resolve(demand);
        if needs.charges.len() > 1 && self.caps.learn_nesting(&needs) {
            self.mark_all();
            self.settle();
        }
        needs
    }

    pub(super) fn insert(&mut self, rank: Rank, needs: &Needs, attributes: Attributes) -> ClassId {
        let hash = self.caps.hasher.hash_one((needs, attributes));
        let by_id = &mut self.table.by_id;
        let known =
            by_id.find(hash, |key| key.0 == *needs && key.1 == attributes).map(|(id, _)| id);
        let id = known.unwrap_or_else(|| {
            let (members, memberships) = Default::default();
            let class = Class { members, memberships, rank, is_marked: false };
            let id = by_id.insert(hash, (needs.clone(), attributes), class);
            self.by_weight.insert((needs.weight, id));
            for charge in needs.charges.iter() {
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
        // At once, since the waiter may take its rank to another class in the same wait queues.
        self.unlist(id, next.unwrap_or(rank));
        match self.table.by_id.remove_if(id, |_| next.is_none()) {
            None => self.table.mark(id),
            Some(((needs, _), _)) => {
                self.by_weight.remove((needs.weight, id));
                for charge in needs.charges.iter() {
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

    /// Checks the constraints of a waiter up to the first that stops it, and visits each membership
    /// that this gives it.
    pub(super) fn walk(
        &self,
        needs: &Needs,
        rank: Rank,
        cohort: Option<Cohort>,
        mut visit: impl FnMut(Membership),
    ) -> Verdict {
        self.caps.check_size(needs)?;
        // Activations come first, so that the waiters of an inactive zone keep no region from the
        // active one.
        for &kind in &self.caps.rotating_kinds {
            self.caps.check_activation(kind, needs, rank, &mut visit)?;
        }
        if cohort.is_some_and(|cohort| self.blocked.is_full(cohort)) {
            visit(Membership::Blocked);
            return Ok(());
        }
        // The classes of a paused queue still wait behind each other, ready for the end of the
        // pause.
        let own = partition(cohort);
        self.caps.check_caps(
            needs,
            rank,
            |partition| partition == own || !self.blocked.is_paused(partition),
            visit,
        )
    }

    /// Whether a newcomer would get its slot at once, without cutting any activation short.
    pub(super) fn would_pass(&self, needs: &Needs, rank: Rank) -> bool {
        let caps = &self.caps;
        let gets_activation = |&kind: &usize| {
            caps.check_activation(kind, needs, rank, |_| ()).is_ok()
                || !caps.kinds[kind].wait_queue.has_ahead(rank, |_| true)
                    && caps.activations_to_end(kind, needs).is_some()
        };
        caps.check_size(needs).is_ok()
            && caps.rotating_kinds.iter().all(gets_activation)
            && caps
                .check_caps(needs, rank, |partition| !self.blocked.is_paused(partition), |_| ())
                .is_ok()
    }

    /// The first waiter of the same priority in the wait queues that a waiter of this rank would
    /// join.
    pub(super) fn front(&self, needs: &Needs, rank: Rank) -> Option<Rank> {
        let caps = &self.caps;
        let lacks_activation =
            |&&kind: &&usize| caps.check_activation(kind, needs, rank, |_| ()).is_err();
        let activations = caps
            .rotating_kinds
            .iter()
            .filter(lacks_activation)
            .map(|&kind| Constraint::Activation(kind));
        let scopes = needs.charges.iter().map(|charge| Constraint::Scope(charge.scope));
        let constraints = activations.chain(scopes).chain([Constraint::Whole]);
        let counts = |partition| !self.blocked.is_paused(partition);
        let firsts =
            constraints.filter_map(|it| caps.wait_queue(it).first_with(rank.priority, counts));
        firsts.map(|(first, _)| first).min()
    }

    /// The waiter that gets the next slot, if one can have it now. The classes must be settled.
    pub(super) fn next(&mut self) -> Option<WaiterId> {
        loop {
            let whole = &self.caps.whole;
            let id = match self.blocked.next_to_return(&whole.wait_queue) {
                Some(returning) => returning,
                None => {
                    let (rank, id) =
                        whole.wait_queue.first(|partition| !self.blocked.is_paused(partition))?;
                    let (needs, attributes) = self.table.by_id.entry(id).0;
                    if !attributes.cohort.is_some_and(|cohort| self.blocked.is_full(cohort)) {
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
        let Class { memberships, rank, .. } = &self.table.by_id[id];
        let (count, priority) = (memberships.len(), rank.priority);
        for index in 0..count {
            if let Membership::Queue(constraint) = self.table.by_id[id].memberships[index] {
                self.serve_at(constraint, priority);
            }
        }
    }

    pub(super) fn serve_at(&mut self, constraint: Constraint, served: Priority) {
        let wait_queue = self.caps.wait_queue_mut(constraint);
        let Some((rank, id)) =
            wait_queue.serve(served, |partition| !self.blocked.is_paused(partition))
        else {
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
        for charge in needs.charges.iter() {
            self.caps.update(charge.scope, |scope| {
                scope.usage.holders = add(scope.usage.holders as u128, 1) as usize;
                scope.usage.weight = add(scope.usage.weight, charge.weight as u128);
            });
            self.table.mark_heads(&self.caps.scopes[charge.scope].wait_queue);
        }
    }

    pub(super) fn blocks_nobody(&self) -> bool {
        self.blocked.blocks_nobody()
    }

    pub(super) fn is_blocked(&self, cohort: Cohort) -> bool {
        self.blocked.is_full(cohort) || self.blocked.is_paused(Partition::of(cohort.queue))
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
        if self.blocked.count_paused(Partition::of(queue), more) {
            self.shared_scopes
                .iter()
                .for_each(|&id| self.table.mark_heads(&self.caps.scopes[id].wait_queue));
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
            let (needs, Attributes { cohort, .. }) = self.table.by_id.entry(id).0;
            let cohort = *cohort;
            let _ = self.walk(needs, rank, cohort, |membership| new.push(membership));

            let mut old = mem::take(&mut self.table.by_id[id].memberships);
            let kept = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
            old.drain(..).skip(kept).for_each(|lost| self.list(lost, id, rank, cohort, false));
            new[kept..].iter().for_each(|&gained| self.list(gained, id, rank, cohort, true));
            let class = &mut self.table.by_id[id];
            (class.memberships, class.is_marked, self.spare) = (new, false, old);
        }
        self.table.marked.shrink_to(16);
    }

    /// Takes a class off all its lists, after which it can have another rank.
    fn unlist(&mut self, id: ClassId, new_rank: Rank) {
        let cohort = self.table.by_id.entry(id).0.1.cohort;
        let class = &mut self.table.by_id[id];
        let (mut memberships, rank) =
            (mem::take(&mut class.memberships), mem::replace(&mut class.rank, new_rank));
        memberships.drain(..).for_each(|membership| self.list(membership, id, rank, cohort, false));
        self.table.by_id[id].memberships = memberships;
    }

    /// Puts a class on one list or takes it off, and marks those that this can move.
    fn list(
        &mut self,
        membership: Membership,
        id: ClassId,
        rank: Rank,
        cohort: Option<Cohort>,
        on: bool,
    ) {
        fn set<T: Ord>(set: &mut BTreeSet<T>, item: T, on: bool) {
            _ = if on { set.insert(item) } else { set.remove(&item) };
        }
        let set_in = |wait_queue: &mut ClassQueue, partition| {
            if on {
                wait_queue.insert(partition, rank, id)
            } else {
                wait_queue.remove(partition, rank)
            }
        };
        match membership {
            // Being first in these two changes no other wait queue.
            Membership::Queue(Constraint::Whole) => {
                set_in(&mut self.caps.whole.wait_queue, partition(cohort))
            }
            Membership::Queue(Constraint::Activation(kind)) => {
                set_in(&mut self.caps.kinds[kind].wait_queue, Partition::NONE)
            }
            Membership::Queue(Constraint::Scope(scope)) => {
                let (wait_queue, own) =
                    (&mut self.caps.scopes[scope].wait_queue, partition(cohort));
                let is_first = !wait_queue.has_ahead(rank, |partition| partition == own);
                if is_first && on {
                    self.table.mark_heads(wait_queue);
                }
                set_in(wait_queue, own);
                if is_first && !on {
                    self.table.mark_heads(wait_queue);
                }
                set(&mut self.shared_scopes, scope, wait_queue.has_several_partitions());
            }
            Membership::Included(kind) => {
                set(&mut self.caps.kinds[kind].included, (rank.priority, id), on)
            }
            Membership::Excluded(scope) => set(&mut self.caps.scopes[scope].excluded, id, on),
            Membership::Eligible(scope) => self.caps.update(scope, |scope| {
                let eligible = &mut scope.eligible[rank.priority as usize];
                *eligible = if on { *eligible + 1 } else { *eligible - 1 };
            }),
            Membership::Blocked => {
                let cohort = cohort.expect("only a key in a queue is blocked");
                if on {
                    self.blocked.insert(cohort, rank, id)
                } else {
                    self.blocked.remove(cohort, rank)
                }
            }
        }
    }

    pub(super) fn check_invariants(&self, queued: usize) {
        assert!(self.is_settled(), "a step was not finished");
        let (mut members, mut listed) = (0, 0);
        for ((needs, Attributes { cohort, .. }), class) in self.table.by_id.iter() {
            assert_eq!(class.members.first(), Some(class.rank), "a class has a stale rank");
            let mut memberships = Vec::new();
            let _ =
                self.walk(needs, class.rank, *cohort, |membership| memberships.push(membership));
            let is_blocked =
                |memberships: &[Membership]| memberships.last() == Some(&Membership::Blocked);
            match (is_blocked(&class.memberships), is_blocked(&memberships)) {
                (true, false) => {
                    let level = class.rank.start_of_level();
                    let first =
                        self.caps.whole.wait_queue.first_on_level(partition(*cohort), level);
                    assert!(first.is_some_and(|it| it.0 < class.rank), "a class is left out");
                }
                (false, true) => {
                    assert!(class.memberships.starts_with(&memberships[..memberships.len() - 1]))
                }
                _ => assert_eq!(class.memberships, memberships, "a class is on the wrong lists"),
            }
            members += class.members.len();
            listed += class.memberships.len();
        }
        assert_eq!(members, queued, "the classes hold other waiters than are waiting");
        let scopes = self.caps.scopes.entries().map(|(id, _, scope)| {
            assert_eq!(self.shared_scopes.contains(&id), scope.wait_queue.has_several_partitions());
            scope.wait_queue.len() + scope.excluded.len() + scope.eligible.iter().sum::<usize>()
        });
        let kinds = self.caps.kinds.iter().map(|kind| kind.wait_queue.len() + kind.included.len());
        let others = self.caps.whole.wait_queue.len() + self.blocked.len();
        assert_eq!(scopes.chain(kinds).sum::<usize>() + others, listed, "a list has a stray class");
    }
}
