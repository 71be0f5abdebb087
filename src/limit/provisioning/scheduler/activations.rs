//! Which scopes may have holders, where a kind caps its active scopes.
//!
//! The scopes of such a kind rotate. An *activation* is one scope's time to have holders, which the
//! public docs call its turn.
//!
//! - The first class in the kind's wait queue has its scopes activated as soon as the cap allows.
//! - An activation includes every waiter of its scope, until its first release while another scope
//!   waits. Later waiters need the next activation, so each one is finite.
//! - An activation is *finished* once it has no holder and no eligible waiter. It ends only when
//!   another scope needs its room, so it outlasts a halt and a limit of 0.
//! - While a higher priority waits for an activation, lower ones are not eligible.
//!
//! Pauses and full groups play no part here. With several kinds, every waiter is activated in the same
//! order of kinds, and keeps no activation of a later kind while it lacks one of an earlier kind. So
//! activations cannot deadlock.

use std::mem;

use super::caps::{Activation, KindId, Needs, ScopeId, UNLIMITED};
use super::class_queue::{ClassId, Partition};
use super::classes::Classes;
use super::constraints::Constraint;
use crate::Priority;
use crate::collections::addressed_map::Address;
use crate::collections::wait_list::WaiterId;

#[derive(Default)]
pub(super) struct Activations {
    begun: u64,
    /// The activations in which a slot was released in this step, each by its scope and number.
    released: Vec<(ScopeId, u64)>,
}

impl Activations {
    pub(super) fn set_limit(&mut self, classes: &mut Classes, id: KindId, limit: usize) {
        let caps = &mut classes.caps;
        let old = mem::replace(&mut caps.kinds[id].active_limit, limit);
        if old == limit {
            return;
        }
        if limit == UNLIMITED {
            caps.rotating_kinds.retain(|&kind| kind != id);
            caps.kinds[id].min_priority = Some(Priority::Low);
        } else if old == UNLIMITED {
            caps.rotating_kinds.push(id);
            caps.rotating_kinds.sort_by_key(|&kind| caps.kinds[kind].name);
            classes.mark_all();
        }
        for scope in classes.caps.scopes_of(id) {
            classes.mark_scope(scope);
            if limit == UNLIMITED {
                classes.caps.update(scope, |scope| scope.activation = None);
            } else {
                self.activate_if_held(classes, scope);
            }
        }
    }

    /// Activates each scope that an adoption has put in use, even past the cap.
    pub(super) fn note_adoption(&mut self, classes: &mut Classes, needs: &Needs) {
        for charge in needs.charges.iter() {
            if classes.caps.kinds[charge.kind].active_limit != UNLIMITED {
                self.activate_if_held(classes, charge.scope);
            }
        }
    }

    fn activate_if_held(&mut self, classes: &mut Classes, id: ScopeId) {
        let scope = &classes.caps.scopes[id];
        if scope.usage.holders > 0 && scope.activation.is_none() {
            self.open(classes, id, Priority::Low);
        }
    }

    pub(super) fn note_release(&mut self, classes: &Classes, needs: &Needs) {
        let scopes = needs.charges.iter().map(|charge| charge.scope);
        self.released
            .extend(scopes.filter_map(|id| Some((id, classes.caps.scopes[id].activation?.number))));
    }

    /// Orders the kinds, and closes the activations that had a release. `newest` is the latest
    /// waiter.
    pub(super) fn begin_step(&mut self, classes: &mut Classes, newest: WaiterId) {
        // The kind with fewer scopes comes first. Where scopes nest, that is the outer one, so a
        // zone stays active while its racks rotate.
        let (order, kinds) = (&mut classes.caps.rotating_kinds, &classes.caps.kinds);
        if !order.is_sorted_by_key(|&kind| kinds[kind].scopes.named) {
            order.sort_by_key(|&kind| kinds[kind].scopes.named);
            classes.mark_all();
        }
        classes.settle();
        // An activation closes at a release, and not when a rival arrives. A burst of arrivals in
        // mixed zones would otherwise close it after one waiter.
        for (id, number) in mem::take(&mut self.released) {
            let Some(scope) = classes.caps.scopes.get(id) else { continue };
            let has_rival = !classes.caps.kinds[scope.kind].wait_queue.is_empty();
            if let Some(activation) = scope
                .activation
                .as_mut()
                .filter(|activation| has_rival && activation.number == number)
            {
                activation.last = activation.last.map(|last| last.or(Some(newest)));
            }
        }
    }

    /// Makes the next change that is due, and says whether there was one. The classes must be settled.
    pub(super) fn advance(&mut self, classes: &mut Classes) -> bool {
        (0..classes.caps.rotating_kinds.len())
            .any(|index| self.advance_kind(classes, classes.caps.rotating_kinds[index]))
    }

    fn advance_kind(&mut self, classes: &mut Classes, id: KindId) -> bool {
        let kind = &classes.caps.kinds[id];
        // A cap of 0 is a halt, after which the same scopes go on.
        if kind.active_limit == 0 {
            return false;
        }
        if kind.scopes.activated > kind.active_limit {
            let Some(idle_activation) = kind.idle_activations.first().copied() else {
                return set_min_priority(classes, id, None);
            };
            end(classes, idle_activation.scope);
            return true;
        }
        let waits = |&priority: &Priority| kind.wait_queue.first_with(priority, |_| true).is_some();
        let min_priority = Priority::ALL.into_iter().rfind(waits).unwrap_or(Priority::Low);
        // The minimum falls before a scope is activated, or the activations whose waiters it
        // excludes would look finished. It rises only if no scope can be activated, since each
        // change visits the classes that it concerns.
        if kind.min_priority.is_some_and(|old| old <= min_priority) {
            if let Some((rank, class)) =
                kind.wait_queue.first(|partition| partition == Partition::NONE)
            {
                if self.give(classes, id, class, rank.priority) {
                    return true;
                }
            }
        }
        set_min_priority(classes, id, Some(min_priority))
    }

    /// Activates the scopes of a class, if the cap allows, and says whether it did.
    fn give(&mut self, classes: &mut Classes, id: KindId, class: ClassId, of: Priority) -> bool {
        let needs = classes.table.needs(class);
        let Some(finished) = classes.caps.activations_to_end(id, needs) else { return false };
        let scopes = Vec::from_iter(needs.scopes_of(id));
        // Overtaking lower priorities of the same scope does not count as passing over other
        // scopes: that activation would have gone on anyway.
        let has_lower = |&scope: &ScopeId| {
            classes.caps.scopes[scope].eligible[..of as usize].iter().any(|&eligible| eligible > 0)
        };
        if !scopes.iter().all(has_lower) {
            classes.serve_at(Constraint::Activation(id), of);
        }
        finished.into_iter().for_each(|scope| end(classes, scope));
        scopes.into_iter().for_each(|scope| self.open(classes, scope, of));
        true
    }

    /// Activates a scope, or reopens its activation to `lowest` and the priorities above it.
    fn open(&mut self, classes: &mut Classes, id: ScopeId, lowest: Priority) {
        self.begun += 1;
        classes.caps.update(id, |scope| {
            let activation =
                scope.activation.get_or_insert(Activation { number: self.begun, last: [None; 3] });
            activation.last[lowest as usize..].fill(None);
        });
        classes.caps.scopes[id].excluded.iter().for_each(|&class| classes.table.mark(class));
    }
}

fn end(classes: &mut Classes, scope: ScopeId) {
    classes.caps.update(scope, |scope| scope.activation = None);
    classes.mark_scope(scope);
}

/// Says whether that is a change.
fn set_min_priority(classes: &mut Classes, id: KindId, min_priority: Option<Priority>) -> bool {
    let kind = &mut classes.caps.kinds[id];
    let old = mem::replace(&mut kind.min_priority, min_priority);
    let moved = match old.zip(min_priority) {
        _ if old == min_priority => return false,
        Some((a, b)) => kind.included.range((a.min(b), Address::MIN)..(a.max(b), Address::MIN)),
        None => kind.included.range(..),
    };
    moved.for_each(|&(_, class)| classes.table.mark(class));
    true
}
