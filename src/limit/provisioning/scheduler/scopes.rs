//! The scopes that are in use, their kinds, and their caps.

use std::hash::BuildHasher;
use std::sync::Arc;

use super::gate::{Gate, GateLine};
use crate::collections::addressed_map::{Address, AddressedMap};
use crate::collections::wait_list::WaiterId;
use crate::explain::ScopeUsage;
use crate::explain::text::cut;
use crate::limit::provisioning::Demand;
use crate::limit::provisioning::report::saturated;
use crate::pace::priority::PassedOver;
use crate::{DefaultHashBuilder, Priority};

pub(crate) type ScopeId = Address;
pub(super) type KindId = usize;

/// The value of a cap that is not set.
pub(super) const UNLIMITED: usize = usize::MAX;

/// A [`Demand`] whose scopes have been looked up. They exist until it is [freed](Scopes::free).
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Needs {
    /// By the cap that each had when this was made, smallest first. Where scopes nest, that is as a
    /// rule the narrow one, at which a waiter holds up the fewest others.
    pub(super) charges: Arc<[Charge]>,
    pub(super) weight: usize,
    pub(super) priority: Priority,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Charge {
    pub(super) scope: ScopeId,
    pub(super) kind: KindId,
    pub(super) weight: usize,
}

impl Needs {
    pub(super) fn is_one_plain_slot(&self) -> bool {
        self.charges.is_empty() && self.weight == 1
    }

    /// Whether both take the same room, whatever their priorities and orders.
    pub(super) fn takes_same_room(&self, other: &Self) -> bool {
        let sorted = |needs: &Self| {
            let mut charges = needs.charges.to_vec();
            charges.sort_unstable();
            charges
        };
        self.weight == other.weight
            && (self.charges == other.charges || sorted(self) == sorted(other))
    }
}

/// The demands that name a scope, or any scope of a kind.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub(super) struct Usage {
    /// Those that wait and those that hold.
    pub(super) named: usize,
    /// Those that hold a slot or have one set aside.
    pub(super) holders: usize,
    /// The holders' weight.
    pub(super) weight: u128,
}

impl Usage {
    pub(super) fn waiting(&self) -> usize {
        self.named - self.holders
    }
}

#[derive(Default)]
pub(super) struct Scope {
    pub(super) own_limit: Option<usize>,
    pub(super) usage: Usage,
    pub(super) line: GateLine,
    /// It has holders, or its last one left in this very step and a waiter may yet follow.
    pub(super) active: bool,
    /// The newest waiter that may still enter in this turn, once a rival scope waits for the next.
    pub(super) last_of_turn: Option<WaiterId>,
}

pub(super) struct Kind {
    pub(super) name: &'static str,
    pub(super) usage: Usage,
    /// How many of its scopes are active.
    pub(super) active: usize,
    pub(super) active_limit: usize,
    pub(super) scope_limit: usize,
    /// Those that wait for their scope to have a turn.
    pub(super) line: GateLine,
}

pub(super) struct Scopes {
    pub(super) by_id: AddressedMap<(KindId, Box<str>), Scope>,
    /// Kinds are named in the program's text, so they are few, and are never removed.
    pub(super) kinds: Vec<Kind>,
    pub(super) whole_line: GateLine,
    pub(super) hasher: DefaultHashBuilder,
}

impl Scopes {
    pub(super) fn new() -> Self {
        let (kinds, whole_line, hasher) = Default::default();
        Self { by_id: AddressedMap::new(), kinds, whole_line, hasher }
    }

    pub(super) fn kind(&mut self, name: &'static str) -> KindId {
        self.kinds.iter().position(|kind| kind.name == name).unwrap_or_else(|| {
            let (usage, active, line) = Default::default();
            let (active_limit, scope_limit) = (UNLIMITED, UNLIMITED);
            self.kinds.push(Kind { name, usage, active, active_limit, scope_limit, line });
            self.kinds.len() - 1
        })
    }

    pub(super) fn find(&mut self, kind: KindId, name: &str) -> Option<ScopeId> {
        let hash = self.hasher.hash_one((kind, name));
        Some(self.by_id.find(hash, |key| key.0 == kind && *key.1 == *name)?.0)
    }

    pub(super) fn find_or_add(&mut self, kind: KindId, name: &str) -> ScopeId {
        self.find(kind, name).unwrap_or_else(|| {
            let hash = self.hasher.hash_one((kind, name));
            self.by_id.insert(hash, (kind, name.into()), Scope::default())
        })
    }

    pub(super) fn remove_if_unused(&mut self, scope: ScopeId) {
        self.by_id
            .remove_if(scope, |it| it.usage.named == 0 && !it.active && it.own_limit.is_none());
    }

    pub(super) fn of_kind(&self, kind: KindId) -> Vec<ScopeId> {
        self.by_id.entries().filter(|(_, key, _)| key.0 == kind).map(|(id, ..)| id).collect()
    }

    pub(super) fn limit_of(&self, kind: KindId, scope: &Scope) -> usize {
        scope.own_limit.unwrap_or(self.kinds[kind].scope_limit)
    }

    pub(super) fn resolve(&mut self, demand: &Demand) -> Needs {
        let mut charges = Vec::with_capacity(demand.scopes.len());
        for (kind, name, weight) in &demand.scopes {
            let kind = self.kind(kind);
            let charge = Charge { scope: self.find_or_add(kind, name), kind, weight: *weight };
            self.count(&charge, |usage| usage.named += 1);
            charges.push(charge);
        }
        charges.sort_by_key(|it| self.limit_of(it.kind, &self.by_id[it.scope]));
        Needs { charges: charges.into(), weight: demand.weight, priority: demand.priority }
    }

    pub(super) fn free(&mut self, needs: &Needs) {
        for charge in &*needs.charges {
            self.count(charge, |usage| usage.named -= 1);
            self.remove_if_unused(charge.scope);
        }
    }

    /// Makes the same change to the usage of a scope and of its kind.
    pub(super) fn count(&mut self, charge: &Charge, change: impl Fn(&mut Usage)) {
        let scope = &mut self.by_id[charge.scope];
        change(&mut scope.usage);
        if scope.usage.waiting() == 0 {
            scope.line.passed_over = PassedOver::default();
        }
        change(&mut self.kinds[charge.kind].usage);
    }

    pub(super) fn line(&mut self, gate: Gate) -> &mut GateLine {
        match gate {
            Gate::Turn(kind) => &mut self.kinds[kind].line,
            Gate::Scope(scope) => &mut self.by_id[scope].line,
            Gate::Whole => &mut self.whole_line,
        }
    }

    pub(super) fn report(&self) -> Vec<ScopeUsage> {
        self.by_id.entries().map(|(id, ..)| self.usage(id)).collect()
    }

    /// With a name of a bounded length.
    pub(super) fn brief_usage(&self, id: ScopeId) -> ScopeUsage {
        let usage = self.usage(id);
        ScopeUsage { name: cut(&usage.name), ..usage }
    }

    fn usage(&self, id: ScopeId) -> ScopeUsage {
        let ((kind, name), scope) = self.by_id.entry(id);
        ScopeUsage {
            kind: self.kinds[*kind].name,
            name: name.to_string(),
            limit: self.limit_of(*kind, scope),
            in_use: saturated(scope.usage.weight),
            waiting: scope.usage.waiting(),
        }
    }
}
