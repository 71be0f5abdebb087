//! The limits of one controller, and what its events do to them.
//!
//! Every replica's store lags by its own amount, so what one sees may be older than a slot of a
//! cluster limit. Only the replica that asked for such a slot frees it on an event. Any other asks
//! the server first.
//!
//! What cannot be read may be in flight. Such an object takes one slot, and a namespace that was
//! left behind takes all of a local limit. A cluster limit has that namespace's slots on record.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use keylane::{Demand, ProvisioningLimit};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::local::{LocalLimit, Reading};
use super::rules::{LimitRules, guard_in_flight};
use crate::controller::closures::Closures;
use crate::controller::object::Object;
use crate::controller::objects::Objects;
use crate::controller::ownership::Ownership;
use crate::controller::source::{Cause, FeedStatus, UnreadableChange};
use crate::replicas::{ClusterLimit, IdleCheck, LeaseFailures, SlotName};
use crate::{Error, ObjectKey};

const DEFAULT_GRACE: Duration = Duration::from_secs(10);

/// Says which objects count against a limit.
pub(super) type InFlight<K> = Box<dyn Fn(&K) -> bool + Send + Sync>;

pub(super) enum Limit<K> {
    Local(LocalLimit<K>),
    Cluster(ClusterLimit, InFlight<K>),
}

impl<K> Limit<K> {
    pub fn holds(&self, key: &ObjectKey) -> bool {
        match self {
            Self::Local(local) => local.limit.holds(key),
            Self::Cluster(limit, _) => limit.holds(key),
        }
    }
}

/// What an event asks of the limit with this index.
pub enum SlotChange {
    Local(usize, Reading),
    AdoptUnreadable(usize, Demand),
    AdoptInCluster(usize),
    ReleaseInCluster(usize),
}

/// What the builder has been told.
pub struct LimitSettings<K: Object> {
    closures: Arc<Closures<K>>,
    tracked: Vec<Limit<K>>,
    pub grace: Duration,
}

impl<K: Object> LimitSettings<K> {
    pub fn new(closures: Arc<Closures<K>>) -> Self {
        Self { closures, tracked: Vec::new(), grace: DEFAULT_GRACE }
    }

    pub fn track_local(&mut self, limit: ProvisioningLimit<ObjectKey>, rules: LimitRules<K>) {
        self.tracked.push(Limit::Local(LocalLimit::new(limit, rules.guarded(&self.closures))));
    }

    pub fn track_cluster(
        &mut self,
        limit: ClusterLimit,
        in_flight: impl Fn(&K) -> bool + Send + Sync + 'static,
    ) {
        self.tracked
            .push(Limit::Cluster(limit, guard_in_flight(&self.closures, Box::new(in_flight))));
    }

    pub fn is_empty(&self) -> bool {
        self.tracked.is_empty()
    }

    pub fn has_local(&self) -> bool {
        self.tracked.iter().any(|limit| matches!(limit, Limit::Local(_)))
    }

    /// Fails if a cluster limit counts objects of another kind.
    pub fn build(
        self,
        objects: Arc<Objects<K>>,
        ownership: Arc<Ownership>,
        source: Arc<FeedStatus>,
        has_selectors: bool,
    ) -> Result<Arc<Limits<K>>, Error> {
        let Self { tracked, grace, .. } = self;
        let (departed, audit_now) = (has_selectors.then(Mutex::default), Notify::new());
        let limits = Arc::new(Limits {
            tracked,
            grace,
            objects,
            ownership,
            source,
            audit_now,
            departed,
            presumed_in_flight: Mutex::default(),
        });
        for (index, limit) in limits.tracked.iter().enumerate() {
            if let Limit::Cluster(limit, _) = limit {
                bind_kind::<K>(limit, limits.objects.dyntype())?;
                // So that it can tell an object that starts from one that is in flight and asks
                // again.
                limit.add_idle_check(Arc::<Limits<K>>::downgrade(&limits), index);
            }
        }
        Ok(limits)
    }
}

pub struct Limits<K: Object> {
    pub(super) tracked: Vec<Limit<K>>,
    pub(super) grace: Duration,
    pub(super) objects: Arc<Objects<K>>,
    pub(super) ownership: Arc<Ownership>,
    source: Arc<FeedStatus>,
    pub(super) audit_now: Notify,
    /// The holders that have left the watch, but may only have left its selectors. `None` if it has
    /// no selectors.
    pub(super) departed: Option<Mutex<BTreeSet<ObjectKey>>>,
    /// The objects that count as in flight for being unreadable. It may have some that no longer
    /// are.
    presumed_in_flight: Mutex<BTreeSet<ObjectKey>>,
}

impl<K: Object> Limits<K> {
    pub fn lease_failures(&self) -> impl Iterator<Item = Arc<LeaseFailures>> {
        self.tracked.iter().filter_map(|limit| match limit {
            Limit::Local(_) => None,
            Limit::Cluster(limit, _) => Some(limit.failures().clone()),
        })
    }

    fn locals(&self) -> impl Iterator<Item = &LocalLimit<K>> {
        self.tracked.iter().filter_map(|limit| match limit {
            Limit::Local(local) => Some(local),
            Limit::Cluster(..) => None,
        })
    }

    /// Only an object that was in flight releases. A holder that is not in flight yet may have been
    /// admitted a moment ago, with its write still on the way to us.
    pub fn changes(&self, before: Option<&K>, now: &K) -> Vec<SlotChange> {
        let change = |(index, limit): (usize, &Limit<K>)| match limit {
            Limit::Local(local) => Some(SlotChange::Local(index, local.read(before, now)?)),
            Limit::Cluster(_, in_flight) if in_flight(now) => {
                Some(SlotChange::AdoptInCluster(index))
            }
            Limit::Cluster(_, in_flight) => {
                before.is_some_and(in_flight).then_some(SlotChange::ReleaseInCluster(index))
            }
        };
        let mut changes: Vec<_> = self.tracked.iter().enumerate().filter_map(change).collect();
        // A list keeps these for every object until it ends.
        changes.shrink_to_fit();
        changes
    }

    /// An object that cannot be read keeps any slot that it has. It also takes one if it may be in
    /// flight, which it cannot be for having been created or given a new spec, while only we could
    /// admit it.
    pub fn changes_if_unreadable(
        &self,
        change: &UnreadableChange<K>,
        cause: Cause,
    ) -> Vec<SlotChange> {
        let UnreadableChange { before, now } = change;
        let is_new_spec = before.meta().is_none_or(|it| it.generation != now.meta.generation);
        let is_idle = is_new_spec && !cause.is_list() && self.ownership.owns(&now.key);
        if self.tracked.is_empty() || is_idle || change.is_repeat() {
            return Vec::new();
        }
        let adopt = |(index, limit): (usize, &Limit<K>)| match limit {
            Limit::Local(local) => {
                let demand = before.readable.as_ref().map(|it| local.rules.demand_of(it));
                SlotChange::AdoptUnreadable(index, demand.unwrap_or_default())
            }
            Limit::Cluster(..) => SlotChange::AdoptInCluster(index),
        };
        self.presumed_in_flight.lock().insert(now.key.clone());
        self.tracked.iter().enumerate().map(adopt).collect()
    }

    /// Lets the local limits admit nobody while a namespace is left behind, and again once it has
    /// listed.
    pub fn account_for_namespaces(&self) {
        let watches = self.source.watches.iter().filter(|it| it.has_been_out_of_reach());
        for watch in watches.filter(|_| self.locals().next().is_some()) {
            let stand_in = ObjectKey::new(watch.namespace.as_deref(), "(not listed)", &watch.path);
            let is_left_behind = watch.progress.owed().is_some();
            self.locals().for_each(|local| local.set_blocked(&stand_in, is_left_behind));
        }
    }

    /// Adopts before it releases, so that no waiter gets a slot that another object already uses.
    ///
    /// A list is fresh, so every replica adopts cluster slots from it. An event may be stale, and
    /// is left to the object's owner: a lagging replica would take slots for work that has long
    /// ended.
    pub fn apply<'a>(
        &self,
        changes: impl Iterator<Item = (&'a ObjectKey, &'a SlotChange)> + Clone,
        gone: &'a [ObjectKey],
        listed: bool,
    ) {
        if listed && self.source.watches.len() > 1 && self.locals().next().is_some() {
            self.account_for_namespaces();
            // A namespace whose list this is counts as left behind until the store has the list.
            self.audit_soon();
        }
        for (key, change) in changes.clone() {
            if let SlotChange::AdoptUnreadable(index, demand) = change
                && let Limit::Local(local) = &self.tracked[*index]
                && !local.limit.holds(key)
            {
                local.limit.adopt_with(key.clone(), demand.clone());
            }
            if let SlotChange::AdoptInCluster(index) = *change
                && let Limit::Cluster(limit, _) = &self.tracked[index]
                && (listed || self.ownership.owns(key))
            {
                limit.record_in_flight(key.slot_name());
            }
        }
        for (index, limit) in self.tracked.iter().enumerate() {
            let Limit::Local(local) = limit else { continue };
            let readings = changes.clone().filter_map(move |(key, change)| match change {
                SlotChange::Local(of, reading) if *of == index => Some((key, reading)),
                _ => None,
            });
            local.apply(readings, gone);
        }
        for (key, change) in changes {
            if let SlotChange::ReleaseInCluster(index) = *change {
                self.release(&self.tracked[index], key);
            }
        }
    }

    /// Frees the slots of an object that has left the watch, or has the audit check them. Those of
    /// a cluster limit are left to the replica that made the last run.
    pub fn release_deleted(&self, key: &ObjectKey, made_here: bool) {
        self.presumed_in_flight.lock().remove(key);
        for limit in &self.tracked {
            match (limit, &self.departed) {
                (Limit::Cluster(..), _) if !made_here => {}
                (_, Some(departed)) if limit.holds(key) => {
                    departed.lock().insert(key.clone());
                    self.audit_soon();
                }
                _ => self.release(limit, key),
            }
        }
    }

    fn release(&self, limit: &Limit<K>, key: &ObjectKey) {
        match limit {
            Limit::Local(local) => _ = local.limit.release(key),
            Limit::Cluster(limit, _) => {
                if limit.record_finished(key.slot_name()) && self.ownership.owns(key) {
                    self.audit_soon();
                }
            }
        }
    }

    /// Releases the slots that our last term admitted and did not use. The leaders since then did
    /// not count them.
    pub fn release_unused_local(&self) {
        self.locals().for_each(|local| local.release_unused(&self.objects));
    }

    /// Counts what may have got in flight unseen: in a namespace that is left behind, and for the
    /// cluster limits while no replica owned it.
    pub fn adopt_owned(&self) {
        self.account_for_namespaces();
        let mut unreadable = self.presumed_in_flight.lock().clone();
        unreadable.retain(|key| self.objects.is_unreadable(key) && self.ownership.owns(key));
        for limit in &self.tracked {
            let Limit::Cluster(limit, in_flight) = limit else { continue };
            let is_in_flight = |key: &_, object: &K| in_flight(object) && self.ownership.owns(key);
            for key in self.objects.keys_where(is_in_flight).iter().chain(&unreadable) {
                limit.record_in_flight(key.slot_name());
            }
        }
    }

    pub fn audit_soon(&self) {
        self.audit_now.notify_one();
    }
}

impl<K: Object> IdleCheck for Limits<K> {
    fn sees_idle(&self, limit: usize, slot: &str) -> bool {
        let key = ObjectKey::from_slot_name(slot).filter(|key| !self.objects.is_unreadable(key));
        let Some(object) = key.and_then(|key| self.objects.live(&key)) else { return false };
        matches!(&self.tracked[limit], Limit::Cluster(_, in_flight) if !in_flight(&object))
    }
}

/// A slot's name does not tell its kind, so that of another kind's object looks like a deleted
/// one's.
pub(super) fn bind_kind<K: Object>(
    limit: &ClusterLimit,
    dyntype: &K::DynamicType,
) -> Result<(), Error> {
    let kind = format!("{}.{}", K::plural(dyntype), K::group(dyntype));
    let kind = kind.trim_end_matches('.');
    limit.bind_kind(kind).map_err(|other| Error::ClusterLimitShared { kind: kind.into(), other })
}
