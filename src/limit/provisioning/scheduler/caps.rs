//! The caps, what is in use of each, and their wait queues.
//!
//! A scope exists while a demand names it or it has a limit of its own. Every change to its usage
//! or its activation goes through [`Caps::update`], which keeps the sums of its kind.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::ops::Deref;
use std::slice;

use super::class_queue::{ClassId, ClassQueue};
use super::sorted::SortedSet;
use crate::collections::addressed_map::{Address, AddressedMap};
use crate::collections::wait_list::WaiterId;
use crate::explain::ScopeUsage;
use crate::explain::text::cut;
use crate::limit::provisioning::demand::Demand;
use crate::limit::provisioning::report::saturated;
use crate::pace::priority::PassedOver;
use crate::{DefaultHashBuilder, Priority};

pub(crate) type ScopeId = Address;
pub(super) type KindId = usize;

/// The value of a cap that is not set.
pub(super) const UNLIMITED: usize = usize::MAX;

/// Whether a cap has room for `weight`. A cap of 0 has none, even for a weight of 0.
pub(super) fn has_room(limit: usize, in_use: u128, weight: usize) -> bool {
    limit == UNLIMITED || (limit > 0 && in_use + weight as u128 <= limit as u128)
}

/// A [`Demand`] with its names resolved. Its scopes exist until it is [freed](Caps::free).
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Needs {
    /// In the order of the demand, so that equal demands have equal needs.
    pub(super) charges: Charges,
    pub(super) weight: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Charge {
    pub(super) scope: ScopeId,
    pub(super) kind: KindId,
    pub(super) weight: usize,
}

/// A list of charges. Most demands name one scope, which then needs no allocation.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Charges {
    One(Charge),
    /// Never of length 1, so that equal lists compare equal.
    Other(Box<[Charge]>),
}

impl Charges {
    #[inline]
    pub(super) fn new(mut charges: impl ExactSizeIterator<Item = Charge>) -> Self {
        match charges.len() {
            0 => Self::Other(Box::default()),
            1 => Self::One(charges.next().expect("its length is 1")),
            _ => Self::Other(charges.collect()),
        }
    }
}

impl Deref for Charges {
    type Target = [Charge];

    fn deref(&self) -> &[Charge] {
        match self {
            Self::One(charge) => slice::from_ref(charge),
            Self::Other(charges) => charges,
        }
    }
}

/// What a holder has. `None` is one plain slot.
pub(crate) type Grant = Option<Box<Needs>>;

impl Needs {
    pub(super) fn into_grant(self) -> Grant {
        (!self.charges.is_empty() || self.weight != 1).then(|| Box::new(self))
    }

    pub(super) fn scopes_of(&self, kind: KindId) -> impl Iterator<Item = ScopeId> {
        self.charges.iter().filter(move |charge| charge.kind == kind).map(|charge| charge.scope)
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

/// A scope's permission to have holders, where its kind caps the active scopes.
#[derive(Clone, Copy)]
pub(super) struct Activation {
    /// Activations are numbered as they begin.
    pub(super) number: u64,
    /// For each priority, the newest waiter that it includes. `None` includes all that come.
    pub(super) last: [Option<WaiterId>; 3],
}

/// An activation without a holder. They sort in the order in which they end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct IdleActivation {
    /// Whether it still has eligible waiters.
    pub(super) is_kept: bool,
    number: Reverse<u64>,
    pub(super) scope: ScopeId,
}

#[derive(Default)]
pub(super) struct Scope {
    pub(super) kind: KindId,
    /// Of its kind and name. Unlike its id, this is the same when the scope is made anew.
    pub(super) hash: u64,
    /// For each other kind, the hash of the first scope that was named together with this one.
    pub(super) partners: Vec<(KindId, u64)>,
    pub(super) own_limit: Option<usize>,
    pub(super) usage: Usage,
    pub(super) wait_queue: ClassQueue,
    /// Every class that names it.
    pub(super) classes: SortedSet<ClassId>,
    pub(super) activation: Option<Activation>,
    /// For each priority, how many classes may use its activation, and so keep that from ending.
    pub(super) eligible: [usize; 3],
    /// The classes that wait for an activation that includes them.
    pub(super) excluded: BTreeSet<ClassId>,
}

impl Scope {
    pub(super) fn idle_activation(&self, scope: ScopeId) -> Option<IdleActivation> {
        let number = Reverse(self.activation.as_ref().filter(|_| self.usage.holders == 0)?.number);
        Some(IdleActivation { is_kept: self.eligible != [0; 3], number, scope })
    }
}

/// How many scopes of a kind there are of each sort.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub(super) struct ScopeCounts {
    pub(super) named: usize,
    /// Those with a holder.
    pub(super) active: usize,
    pub(super) activated: usize,
}

#[derive(Default)]
pub(super) struct Kind {
    pub(super) name: &'static str,
    pub(super) scope_limit: usize,
    pub(super) active_limit: usize,
    /// The kinds of which several scopes have been named together with one scope of this kind.
    pub(super) spans: Vec<KindId>,
    pub(super) usage: Usage,
    pub(super) scopes: ScopeCounts,
    /// The classes that wait for an activation. It has one partition, since rotation ignores
    /// pauses.
    pub(super) wait_queue: ClassQueue,
    pub(super) idle_activations: BTreeSet<IdleActivation>,
    /// The lowest priority that is eligible, or `None` while too many scopes are activated.
    pub(super) min_priority: Option<Priority>,
    /// The classes that a present activation includes, whatever their priority.
    pub(super) included: BTreeSet<(Priority, ClassId)>,
}

#[derive(Default)]
pub(super) struct Whole {
    pub(super) limit: usize,
    pub(super) in_use: u128,
    pub(super) wait_queue: ClassQueue,
}

impl Whole {
    pub(super) fn has_room(&self, weight: usize) -> bool {
        has_room(self.limit, self.in_use, weight)
    }
}

pub(super) struct Caps {
    pub(super) whole: Whole,
    pub(super) scopes: AddressedMap<(KindId, Box<str>), Scope>,
    /// Kinds are named in the program's text, so they are few, and are never removed.
    pub(super) kinds: Vec<Kind>,
    /// The kinds that cap their active scopes, in the order in which a waiter is activated.
    pub(super) rotating_kinds: Vec<KindId>,
    pub(super) hasher: DefaultHashBuilder,
}

impl Caps {
    pub(super) fn new(limit: usize) -> Self {
        let (kinds, rotating_kinds, hasher) = Default::default();
        let whole = Whole { limit, ..Whole::default() };
        Self { whole, scopes: AddressedMap::new(), kinds, rotating_kinds, hasher }
    }

    pub(super) fn find_kind(&self, name: &str) -> Option<KindId> {
        self.kinds.iter().position(|kind| kind.name == name)
    }

    pub(super) fn kind(&mut self, name: &'static str) -> KindId {
        self.find_kind(name).unwrap_or_else(|| {
            let (active_limit, scope_limit, min_priority) =
                (UNLIMITED, UNLIMITED, Some(Priority::Low));
            self.kinds.push(Kind {
                name,
                scope_limit,
                active_limit,
                min_priority,
                ..Kind::default()
            });
            self.kinds.len() - 1
        })
    }

    pub(super) fn find(&mut self, kind: KindId, name: &str) -> Option<ScopeId> {
        self.find_by_hash(self.hasher.hash_one((kind, name)), kind, name)
    }

    fn find_by_hash(&mut self, hash: u64, kind: KindId, name: &str) -> Option<ScopeId> {
        Some(self.scopes.find(hash, |key| key.0 == kind && *key.1 == *name)?.0)
    }

    pub(super) fn find_or_add(&mut self, kind: KindId, name: &str) -> ScopeId {
        let hash = self.hasher.hash_one((kind, name));
        self.find_by_hash(hash, kind, name).unwrap_or_else(|| {
            self.scopes.insert(hash, (kind, name.into()), Scope { kind, hash, ..Scope::default() })
        })
    }

    pub(super) fn remove_if_unused(&mut self, scope: ScopeId) {
        self.scopes.remove_if(scope, |it| it.usage.named == 0 && it.own_limit.is_none());
    }

    /// By name, so that no result depends on a hash.
    pub(super) fn scopes_of(&self, kind: KindId) -> Vec<ScopeId> {
        let mut scopes = Vec::from_iter(self.scopes.entries().filter(|it| it.2.kind == kind));
        scopes.sort_unstable_by_key(|&(_, key, _)| key);
        scopes.into_iter().map(|(id, ..)| id).collect()
    }

    pub(super) fn limit_of(&self, scope: &Scope) -> usize {
        scope.own_limit.unwrap_or(self.kinds[scope.kind].scope_limit)
    }

    #[inline]
    pub(super) fn resolve(&mut self, demand: &Demand) -> Needs {
        let charges = demand.scopes.iter().map(|&(kind, ref name, weight)| {
            let kind = self.kind(kind);
            let scope = self.find_or_add(kind, name);
            self.update(scope, |scope| scope.usage.named += 1);
            Charge { scope, kind, weight }
        });
        Needs { charges: Charges::new(charges), weight: demand.weight }
    }

    /// Copies needs and counts their scopes again, so the copy has to be freed too.
    pub(super) fn name_again(&mut self, needs: &Needs) -> Needs {
        needs.charges.iter().for_each(|it| self.update(it.scope, |scope| scope.usage.named += 1));
        needs.clone()
    }

    #[inline]
    pub(super) fn free(&mut self, needs: &Needs) {
        for charge in needs.charges.iter() {
            self.update(charge.scope, |scope| scope.usage.named -= 1);
            self.remove_if_unused(charge.scope);
        }
    }

    /// Changes a scope, and the sums of its kind with it.
    pub(super) fn update(&mut self, id: ScopeId, change: impl FnOnce(&mut Scope)) {
        let scope = &mut self.scopes[id];
        let kind = &mut self.kinds[scope.kind];
        let (old, was_activated, was_idle) =
            (scope.usage, scope.activation.is_some(), scope.idle_activation(id));
        change(scope);
        let new = scope.usage;
        if new.waiting() == 0 {
            scope.wait_queue.passed_over = PassedOver::default();
        }
        if new.named == 0 {
            scope.activation = None;
            scope.partners.clear();
        }

        kind.usage.named = kind.usage.named + new.named - old.named;
        kind.usage.holders = kind.usage.holders + new.holders - old.holders;
        kind.usage.weight = kind.usage.weight + new.weight - old.weight;
        let recount = |count: &mut usize, was: bool, is: bool| {
            *count = *count + usize::from(is) - usize::from(was);
        };
        recount(&mut kind.scopes.named, old.named > 0, new.named > 0);
        recount(&mut kind.scopes.active, old.holders > 0, new.holders > 0);
        recount(&mut kind.scopes.activated, was_activated, scope.activation.is_some());
        let idle_activation = scope.idle_activation(id);
        if idle_activation != was_idle {
            was_idle.iter().for_each(|old| _ = kind.idle_activations.remove(old));
            kind.idle_activations.extend(idle_activation);
        }
    }

    /// Whether every cap has room for these needs, and none of their scopes is of a kind that
    /// rotates.
    pub(super) fn has_room_without_rotation(&self, needs: &Needs) -> bool {
        self.whole.has_room(needs.weight)
            && needs.charges.iter().all(|charge| {
                let scope = &self.scopes[charge.scope];
                self.kinds[charge.kind].active_limit == UNLIMITED
                    && has_room(self.limit_of(scope), scope.usage.weight, charge.weight)
            })
    }

    /// Whether any cap that these needs count against has more in use than it allows.
    pub(super) fn is_exceeded(&self, needs: &Needs) -> bool {
        !self.whole.has_room(0)
            || needs.charges.iter().any(|charge| {
                let (scope, kind) = (&self.scopes[charge.scope], &self.kinds[charge.kind]);
                !has_room(self.limit_of(scope), scope.usage.weight, 0)
                    || kind.scopes.active > kind.active_limit
            })
    }

    pub(super) fn usage(&self, id: ScopeId) -> ScopeUsage {
        let ((kind, name), scope) = self.scopes.entry(id);
        ScopeUsage {
            kind: self.kinds[*kind].name,
            name: name.to_string(),
            limit: self.limit_of(scope),
            in_use: saturated(scope.usage.weight),
            waiting: scope.usage.waiting(),
        }
    }

    /// With a name of a bounded length.
    pub(super) fn brief_usage(&self, id: ScopeId) -> ScopeUsage {
        let usage = self.usage(id);
        ScopeUsage { name: cut(&usage.name), ..usage }
    }
}
