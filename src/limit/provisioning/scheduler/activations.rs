//! Which scopes may have holders, where a kind caps its active scopes.
//!
//! - The first class in a kind's line gets a turn for its scopes as soon as there is room for one.
//! - A turn takes in every waiter of its scope until its first release with somebody in that line. Those
//!   that come later join the line themselves, so every turn is finite.
//! - A turn is *finished* once it has no holder and no waiter that could use it. It ends only when another
//!   scope needs its room, so it outlasts a halt and a limit of 0, in which nobody does.
//! - While the line waits with a higher priority, lower ones do not enter, and do not keep their turn.
//!
//! Pauses and full groups play no part here. With several kinds, a waiter gets their turns in one order,
//! and keeps none of a later kind while it lacks one of an earlier. So turns cannot deadlock.

use std::mem;

use super::caps::{KindId, Needs, ScopeId, Turn, UNLIMITED};
use super::classes::Classes;
use super::gates::Gate;
use super::line::{ClassId, Lane};
use crate::Priority;
use crate::collections::addressed_map::Address;
use crate::collections::wait_list::WaiterId;

#[derive(Default)]
pub(super) struct Turns {
    begun: u64,
    /// The turns in which a slot has been given up in this step, each by its scope and number.
    released: Vec<(ScopeId, u64)>,
}

impl Turns {
    pub(super) fn set_limit(&mut self, classes: &mut Classes, id: KindId, limit: usize) {
        let caps = &mut classes.caps;
        let old = mem::replace(&mut caps.kinds[id].active_limit, limit);
        if old == limit {
            return;
        }
        if limit == UNLIMITED {
            caps.turn_kinds.retain(|&kind| kind != id);
            caps.kinds[id].floor = Some(Priority::Low);
        } else if old == UNLIMITED {
            caps.turn_kinds.push(id);
            caps.turn_kinds.sort_by_key(|&kind| caps.kinds[kind].name);
            classes.mark_all();
        }
        for scope in classes.caps.scopes_of(id) {
            classes.mark_scope(scope);
            if limit == UNLIMITED {
                classes.caps.update(scope, |scope| scope.turn = None);
            } else {
                self.cover_holders(classes, scope);
            }
        }
    }

    /// Gives a turn to each scope that an adoption has put in use, whatever the cap says.
    pub(super) fn note_adoption(&mut self, classes: &mut Classes, needs: &Needs) {
        for charge in &needs.charges {
            if classes.caps.kinds[charge.kind].active_limit != UNLIMITED {
                self.cover_holders(classes, charge.scope);
            }
        }
    }

    fn cover_holders(&mut self, classes: &mut Classes, id: ScopeId) {
        let scope = &classes.caps.scopes[id];
        if scope.usage.holders > 0 && scope.turn.is_none() {
            self.open(classes, id, Priority::Low);
        }
    }

    pub(super) fn note_release(&mut self, classes: &Classes, needs: &Needs) {
        let scopes = needs.charges.iter().map(|charge| charge.scope);
        self.released
            .extend(scopes.filter_map(|id| Some((id, classes.caps.scopes[id].turn?.number))));
    }

    /// For the start of a step's hand-out. `newest` is the last place that has been given out.
    pub(super) fn begin_step(&mut self, classes: &mut Classes, newest: WaiterId) {
        // The kind with fewer scopes comes first. Where scopes nest, that is the outer one, so a zone
        // keeps its turn while its racks take theirs.
        let (order, kinds) = (&mut classes.caps.turn_kinds, &classes.caps.kinds);
        if !order.is_sorted_by_key(|&kind| kinds[kind].scopes.named) {
            order.sort_by_key(|&kind| kinds[kind].scopes.named);
            classes.mark_all();
        }
        classes.settle();
        // Closing a turn here, and not when its rival came, keeps a burst of arrivals in mixed zones from
        // closing it after one waiter.
        for (id, number) in mem::take(&mut self.released) {
            let Some(scope) = classes.caps.scopes.get(id) else { continue };
            let has_rival = !classes.caps.kinds[scope.kind].line.is_empty();
            if let Some(turn) =
                scope.turn.as_mut().filter(|turn| has_rival && turn.number == number)
            {
                turn.last = turn.last.map(|last| last.or(Some(newest)));
            }
        }
    }

    /// Makes the next change that is due, and says whether there was one. The classes must be settled.
    pub(super) fn advance(&mut self, classes: &mut Classes) -> bool {
        (0..classes.caps.turn_kinds.len())
            .any(|index| self.advance_kind(classes, classes.caps.turn_kinds[index]))
    }

    fn advance_kind(&mut self, classes: &mut Classes, id: KindId) -> bool {
        let kind = &classes.caps.kinds[id];
        // A cap of 0 is a halt, after which the same scopes go on.
        if kind.active_limit == 0 {
            return false;
        }
        if kind.scopes.with_turn > kind.active_limit {
            let Some(vacancy) = kind.vacancies.first().copied() else {
                return set_floor(classes, id, None);
            };
            end(classes, vacancy.scope);
            return true;
        }
        let waits = |&priority: &Priority| kind.line.first_with(priority, |_| true).is_some();
        let floor = Priority::ALL.into_iter().rfind(waits).unwrap_or(Priority::Low);
        // The floor falls before a turn is given, or those that it keeps out would look finished. It
        // rises only if none can be given, since each change visits the classes that it concerns.
        if kind.floor.is_some_and(|old| old <= floor) {
            if let Some((rank, class)) = kind.line.first(|lane| lane == Lane::NONE) {
                if self.give(classes, id, class, rank.priority) {
                    return true;
                }
            }
        }
        set_floor(classes, id, Some(floor))
    }

    /// Lets a class into a turn of each of its scopes, if there is room for that.
    fn give(&mut self, classes: &mut Classes, id: KindId, class: ClassId, of: Priority) -> bool {
        let needs = classes.table.needs(class);
        let Some(finished) = classes.caps.turns_to_take(id, needs) else { return false };
        let scopes = Vec::from_iter(needs.scopes_of(id));
        // Going ahead of its scope's own lower priorities passes over nobody else: that turn would have
        // gone on anyway, and those waiters are passed over only so often.
        let has_lower = |&scope: &ScopeId| {
            classes.caps.scopes[scope].keepers[..of as usize].iter().any(|&keepers| keepers > 0)
        };
        if !scopes.iter().all(has_lower) {
            classes.serve_at(Gate::Turn(id), of);
        }
        finished.into_iter().for_each(|scope| end(classes, scope));
        scopes.into_iter().for_each(|scope| self.open(classes, scope, of));
        true
    }

    /// Begins a turn, or opens the present one again to `lowest` and the priorities above it.
    fn open(&mut self, classes: &mut Classes, id: ScopeId, lowest: Priority) {
        self.begun += 1;
        classes.caps.update(id, |scope| {
            let turn = scope.turn.get_or_insert(Turn { number: self.begun, last: [None; 3] });
            turn.last[lowest as usize..].fill(None);
        });
        classes.caps.scopes[id].outside.iter().for_each(|&class| classes.table.mark(class));
    }
}

fn end(classes: &mut Classes, scope: ScopeId) {
    classes.caps.update(scope, |scope| scope.turn = None);
    classes.mark_scope(scope);
}

/// Says whether that is a change.
fn set_floor(classes: &mut Classes, id: KindId, floor: Option<Priority>) -> bool {
    let kind = &mut classes.caps.kinds[id];
    let old = mem::replace(&mut kind.floor, floor);
    let moved = match old.zip(floor) {
        _ if old == floor => return false,
        Some((a, b)) => kind.in_turn.range((a.min(b), Address::MIN)..(a.max(b), Address::MIN)),
        None => kind.in_turn.range(..),
    };
    moved.for_each(|&(_, class)| classes.table.mark(class));
    true
}
