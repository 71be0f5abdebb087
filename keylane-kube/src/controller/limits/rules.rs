//! What the user says about the objects that a limit follows.

use std::fmt::{self, Debug};
use std::sync::Arc;

use keylane::{Demand, Share};

use crate::controller::closures::Closures;
use crate::controller::object::Object;

type Rule<K, T> = Box<dyn Fn(&K) -> T + Send + Sync>;

#[doc = include_str!("../../../docs/rollouts.md")]
#[must_use = "rules do nothing until they are given to `ControllerBuilder::limit_with`"]
pub struct LimitRules<K> {
    pub(super) in_flight: Rule<K, bool>,
    pub(super) demand: Option<Rule<K, Demand>>,
    pub(super) failed: Option<Rule<K, bool>>,
    pub(super) shares: Vec<ShareRule<K>>,
}

pub(super) struct ShareRule<K> {
    /// `None` for the whole limit, whose objects are all in one scope with an empty name.
    pub kind: Option<&'static str>,
    pub share: Share,
    pub scope_of: Rule<K, Option<String>>,
}

impl<K> LimitRules<K> {
    /// An object holds a slot while `in_flight` is true, as with
    /// [`limit`](crate::ControllerBuilder::limit).
    pub fn new(in_flight: impl Fn(&K) -> bool + Send + Sync + 'static) -> Self {
        Self { in_flight: Box::new(in_flight), demand: None, failed: None, shares: Vec::new() }
    }

    /// What an object's slot takes: one plain slot unless set. The reconciler must pass the same
    /// demand to [`admit_with`](keylane::ProvisioningLimit::admit_with).
    ///
    /// An object in flight counts with its present demand, even past a cap, also if it was admitted
    /// with an earlier one.
    pub fn demand(mut self, demand: impl Fn(&K) -> Demand + Send + Sync + 'static) -> Self {
        self.demand = Some(Box::new(demand));
        self
    }

    /// An object counts against the
    /// [failure budget](keylane::ProvisioningLimit::set_failure_budget) while `failed` is true.
    ///
    /// End a flight and record its failure in one write. If the flight ends first, its slot has
    /// passed on before the failure counts.
    pub fn failed(mut self, failed: impl Fn(&K) -> bool + Send + Sync + 'static) -> Self {
        self.failed = Some(Box::new(failed));
        self
    }

    /// Keeps the size of the whole limit at this share of the objects in the store.
    ///
    /// This replaces the size that the limit was created with, and the next object to come or go
    /// undoes a `set_limit`.
    pub fn share(self, share: Share) -> Self {
        self.with_share(ShareRule {
            kind: None,
            share,
            scope_of: Box::new(|_| Some(String::new())),
        })
    }

    /// Keeps the cap of each scope of this kind at a share of the objects that `scope_of` puts in
    /// it. It must name the scopes as the [`demand`](Self::demand) does.
    ///
    /// This takes the place of `set_scope_limit` and `set_limit_of` for the kind. A second call for
    /// the same kind replaces the first.
    pub fn scope_share(
        self,
        kind: &'static str,
        share: Share,
        scope_of: impl Fn(&K) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.with_share(ShareRule { kind: Some(kind), share, scope_of: Box::new(scope_of) })
    }

    fn with_share(mut self, rule: ShareRule<K>) -> Self {
        self.shares.retain(|earlier| earlier.kind != rule.kind);
        self.shares.push(rule);
        self
    }

    pub(super) fn is_plain(&self) -> bool {
        self.demand.is_none() && self.failed.is_none() && self.shares.is_empty()
    }

    pub(super) fn demand_of(&self, object: &K) -> Demand {
        self.demand.as_ref().map_or_else(Demand::new, |demand| demand(object))
    }

    pub(super) fn has_failed(&self, object: &K) -> bool {
        self.failed.as_ref().is_some_and(|failed| failed(object))
    }
}

impl<K: Object> LimitRules<K> {
    /// An object on which a rule panics may be in flight. It takes one plain slot, has not failed,
    /// and is in no scope.
    pub(super) fn guarded(self, closures: &Arc<Closures<K>>) -> Self {
        let guard_share = |ShareRule { kind, share, scope_of }| ShareRule {
            kind,
            share,
            scope_of: guard(closures, "a limit's scope_of", scope_of, None),
        };
        Self {
            in_flight: guard_in_flight(closures, self.in_flight),
            demand: self.demand.map(|it| guard(closures, "a limit's demand", it, Demand::new())),
            failed: self.failed.map(|it| guard(closures, "a limit's failed", it, false)),
            shares: self.shares.into_iter().map(guard_share).collect(),
        }
    }
}

pub(super) fn guard_in_flight<K: Object>(
    closures: &Arc<Closures<K>>,
    in_flight: Rule<K, bool>,
) -> Rule<K, bool> {
    guard(closures, "a limit's in_flight", in_flight, true)
}

fn guard<K: Object, T: Clone + Send + Sync + 'static>(
    closures: &Arc<Closures<K>>,
    what: &'static str,
    rule: Rule<K, T>,
    after_panic: T,
) -> Rule<K, T> {
    let guarded = closures.guard(what, rule);
    Box::new(move |object| guarded(object).unwrap_or_else(|| after_panic.clone()))
}

impl<K> Debug for LimitRules<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shares: Vec<_> = self.shares.iter().map(|rule| (rule.kind, rule.share)).collect();
        f.debug_struct("LimitRules").field("shares", &shares).finish_non_exhaustive()
    }
}
