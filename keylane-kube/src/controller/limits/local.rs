//! Keeps one `ProvisioningLimit` in step with the objects: its holders, failures and sizes.

use std::collections::BTreeSet;

use keylane::{Demand, ProvisioningLimit};
use parking_lot::Mutex;

use super::population::Population;
use super::rules::{LimitRules, ShareRule};
use crate::ObjectKey;
use crate::controller::object::Object;
use crate::controller::objects::Objects;

pub(super) struct LocalLimit<K> {
    pub limit: ProvisioningLimit<ObjectKey>,
    pub rules: LimitRules<K>,
    /// One for each share of the rules.
    populations: Mutex<Vec<Population>>,
    /// The objects whose demand has changed since they were last in flight. A reconciler may have
    /// admitted them with the old one, and the limit does not tell what a holder was given.
    changed_demands: Mutex<BTreeSet<ObjectKey>>,
}

/// What the rules say of one object in an event, and of the state that the store had of it.
pub struct Reading {
    in_flight: bool,
    was_in_flight: bool,
    failed: bool,
    /// Also true if the store did not have the object.
    may_have_failed_before: bool,
    demand: Demand,
    /// Also true for an object that enters the store in flight: it may have left it as a holder.
    demand_changed: bool,
    /// One for each share of the rules.
    scopes: Vec<Option<String>>,
}

/// The calls that one event or list makes. The limit hands out room as soon as it has any, so all
/// that takes room comes before all that frees it.
#[derive(Default)]
struct Steps<'a> {
    shrink: Vec<Resize>,
    adopt: Vec<(&'a ObjectKey, &'a Demand)>,
    /// The keys that need a `fail` or a `release`, and must still have a slot afterwards. Both
    /// calls free the slot, which would go to a waiter at once, so a stand-in key occupies the room
    /// meanwhile.
    keep: Vec<(&'a ObjectKey, &'a Demand)>,
    fail: Vec<&'a ObjectKey>,
    release: Vec<&'a ObjectKey>,
    grow: Vec<Resize>,
}

enum Resize {
    Whole(usize),
    Scope(&'static str, String, usize),
    EmptyScope(&'static str, String),
}

impl<K: Object> LocalLimit<K> {
    pub fn new(limit: ProvisioningLimit<ObjectKey>, rules: LimitRules<K>) -> Self {
        for ShareRule { kind, share, .. } in &rules.shares {
            match kind {
                None => limit.set_limit(share.of(0)),
                Some(kind) => limit.set_scope_limit(kind, share.of(0)),
            }
        }
        let populations = Mutex::new(rules.shares.iter().map(|_| Population::default()).collect());
        Self { limit, rules, populations, changed_demands: Mutex::default() }
    }

    /// Calls the user's closures. `None` if the event cannot concern the limit.
    pub fn read(&self, before: Option<&K>, now: &K) -> Option<Reading> {
        let rules = &self.rules;
        let in_flight = (rules.in_flight)(now);
        let was_in_flight = before.is_some_and(&rules.in_flight);
        if !in_flight && !was_in_flight && rules.is_plain() {
            return None;
        }
        let demand = rules.demand_of(now);
        Some(Reading {
            in_flight,
            was_in_flight,
            failed: rules.has_failed(now),
            may_have_failed_before: before.is_none_or(|before| rules.has_failed(before)),
            demand_changed: rules.demand.is_some()
                && before.map_or(in_flight, |before| rules.demand_of(before) != demand),
            demand,
            scopes: rules.shares.iter().map(|rule| (rule.scope_of)(now)).collect(),
        })
    }

    /// The objects in `gone` only leave the populations here. Their slots and failures end with
    /// their last runs.
    pub fn apply<'a>(
        &self,
        readings: impl Iterator<Item = (&'a ObjectKey, &'a Reading)> + Clone,
        gone: &'a [ObjectKey],
    ) {
        for key in gone {
            self.changed_demands.lock().remove(key);
        }
        let mut steps = Steps::default();
        self.plan_sizes(readings.clone(), gone, &mut steps);
        for (key, reading) in readings {
            self.plan_slot(key, reading, &mut steps);
        }
        steps.take(&self.limit);
    }

    fn plan_sizes<'a>(
        &self,
        readings: impl Iterator<Item = (&'a ObjectKey, &'a Reading)> + Clone,
        gone: &'a [ObjectKey],
        steps: &mut Steps<'_>,
    ) {
        let mut populations = self.populations.lock();
        for (index, ShareRule { kind, share, .. }) in self.rules.shares.iter().enumerate() {
            let present = readings.clone().map(|(key, it)| (key, it.scopes[index].as_ref()));
            let objects = gone.iter().map(|key| (key, None)).chain(present);
            for (name, recount) in populations[index].update(objects) {
                let resize = match (*kind, recount.now) {
                    (None, count) => Resize::Whole(share.of(count)),
                    (Some(kind), 0) => Resize::EmptyScope(kind, name),
                    (Some(kind), count) => Resize::Scope(kind, name, share.of(count)),
                };
                if recount.now < recount.before {
                    steps.shrink.push(resize);
                } else {
                    steps.grow.push(resize);
                }
            }
        }
    }

    fn plan_slot<'a>(&self, key: &'a ObjectKey, reading: &'a Reading, steps: &mut Steps<'a>) {
        let &Reading { in_flight, was_in_flight, failed, ref demand, .. } = reading;
        // A holder that was not in flight may have been admitted a moment ago, with its write still
        // on the way to us.
        let finished = was_in_flight && !in_flight;
        let counted = self.rules.failed.is_some() && self.limit.has_failed(key);
        // A reconciler may call `fail` itself, ahead of the last events of the flight.
        let repaired = counted && !failed && (reading.may_have_failed_before || !in_flight);
        let newly_failed = failed && !counted;
        if reading.demand_changed {
            self.changed_demands.lock().insert(key.clone());
        }
        let has_new_demand = in_flight && self.changed_demands.lock().remove(key);

        if finished || repaired || newly_failed || has_new_demand && self.limit.holds(key) {
            if in_flight || repaired && !finished && self.limit.holds(key) {
                steps.keep.push((key, demand));
            }
            if failed || counted && !repaired {
                steps.fail.push(key);
            } else {
                steps.release.push(key);
            }
        } else if in_flight {
            steps.adopt.push((key, demand));
        }
    }

    /// Takes all the room under the name `stand_in`, or gives it back.
    pub fn set_blocked(&self, stand_in: &ObjectKey, is_blocked: bool) {
        if !is_blocked {
            self.limit.release(stand_in);
        } else if !self.limit.holds(stand_in) {
            // A limit that has only the caps of its scopes has room beside any weight.
            if self.limit.limit() == usize::MAX {
                self.limit.set_limit(usize::MAX - 1);
            }
            self.limit.adopt_with(stand_in.clone(), Demand::new().weight(usize::MAX));
        }
    }

    /// Frees the slots and places of the objects that are not in flight. Their failures stay.
    pub fn release_unused(&self, objects: &Objects<K>) {
        let is_idle =
            |key: &_, object: &K| !objects.is_unreadable(key) && !(self.rules.in_flight)(object);
        for key in objects.keys_where(is_idle) {
            if objects.live(&key).is_some_and(|object| self.rules.has_failed(&object)) {
                self.limit.fail(key);
            } else {
                self.limit.release(&key);
            }
        }
    }
}

impl Steps<'_> {
    fn take(self, limit: &ProvisioningLimit<ObjectKey>) {
        for resize in self.shrink {
            resize.apply(limit);
        }
        for (key, demand) in self.adopt {
            limit.adopt_with(key.clone(), demand.clone());
        }
        for &(key, demand) in &self.keep {
            limit.adopt_with(key.stand_in(), demand.clone());
        }
        for key in self.fail {
            limit.fail(key.clone());
        }
        for key in self.release {
            limit.release(key);
        }
        for (key, demand) in self.keep {
            limit.adopt_with(key.clone(), demand.clone());
            limit.release(&key.stand_in());
        }
        for resize in self.grow {
            resize.apply(limit);
        }
    }
}

impl Resize {
    fn apply(self, limit: &ProvisioningLimit<ObjectKey>) {
        match self {
            Self::Whole(size) => limit.set_limit(size),
            Self::Scope(kind, name, size) => limit.set_limit_of(kind, &name, size),
            Self::EmptyScope(kind, name) => limit.reset_limit_of(kind, &name),
        }
    }
}
