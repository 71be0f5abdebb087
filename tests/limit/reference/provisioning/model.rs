//! A provisioning limit that finds the next waiter by walking the whole line, every time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use keylane::Priority;

use super::super::{Moment, Releases};
use super::turns::Turns;
use super::waiter::{Kind, Needs, PRIORITIES, Place, Scope, WHOLE, Waiter, Walk, turn_of};

pub struct Holder {
    pub since: Duration,
    asked: Moment,
    needs: Needs,
}

#[derive(Default)]
pub struct Model {
    pub now: Moment,
    /// The whole limit and the scopes that have a limit of their own.
    pub limits: BTreeMap<Scope, usize>,
    pub kind_limits: BTreeMap<Kind, usize>,
    pub turns: Turns,
    pub failure_budget: Option<usize>,
    /// Whether a cap has been lowered in this step, or a waiter has found that its offer does not fit.
    pub reviews_offers: bool,
    pub failed: BTreeSet<u8>,
    pub permits: usize,
    pub holders: BTreeMap<u8, Holder>,
    pub line: Vec<Waiter>,
    set_aside: Vec<Waiter>,
    passed_over: BTreeMap<Scope, [u8; 3]>,
    /// The scope of the other kind that each was first named with, since it came into use.
    partners: BTreeMap<Scope, Scope>,
    /// The kinds of which one scope has had two partners.
    wide: BTreeSet<Kind>,
    last_asked: BTreeMap<u8, Moment>,
    releases: Releases,
    last_finished: Moment,
}

impl Model {
    pub fn limit(&self, scope: Scope) -> usize {
        *self.limits.get(&scope).or(self.kind_limits.get(scope.0)).unwrap_or(&usize::MAX)
    }

    fn taken(&self) -> impl Iterator<Item = &(Scope, usize)> {
        let held = self.holders.values().map(|it| &it.needs);
        held.chain(self.set_aside.iter().map(|it| &it.needs)).flat_map(|needs| &needs.weights)
    }

    /// The scopes that have a holder or a slot set aside.
    pub fn active(&self) -> BTreeSet<Scope> {
        self.taken().map(|it| it.0).collect()
    }

    fn awaited(&self) -> BTreeSet<Scope> {
        self.line.iter().flat_map(|it| &it.needs.weights).map(|it| it.0).collect()
    }

    fn named(&self) -> BTreeSet<Scope> {
        &self.active() | &self.awaited()
    }

    pub fn in_use(&self, scope: Scope) -> usize {
        let permits = if scope == WHOLE { self.permits } else { 0 };
        permits + self.taken().filter(|it| it.0 == scope).map(|it| it.1).sum::<usize>()
    }

    pub fn is_halted(&self) -> bool {
        self.failure_budget.is_some_and(|budget| self.failed.len() >= budget)
    }

    pub fn is_too_large(&self, needs: &Needs) -> bool {
        needs.weights.iter().any(|&(scope, weight)| {
            weight.max(1) > self.limit(scope) || self.turns.limit(scope.0) == 0
        })
    }

    fn has_room(&self, (scope, weight): (Scope, usize)) -> bool {
        self.in_use(scope) + weight <= self.limit(scope)
    }

    fn is_exceeded(&self, scope: Scope) -> bool {
        let active = self.active().iter().filter(|other| other.0 == scope.0).count();
        self.in_use(scope) + usize::from(self.limit(scope) == 0) > self.limit(scope)
            || active > self.turns.limit(scope.0)
    }

    pub fn is_waiting(&self, place: Place) -> bool {
        self.line.iter().any(|it| it.place == place)
    }

    /// Learns from a key's demand how the kinds nest. A holder keeps the scopes that it has.
    pub fn learn_nesting(&mut self, key: u8, needs: &Needs) {
        let named = self.named();
        self.partners.retain(|scope, _| named.contains(scope));
        let has_scopes = self.holders.get(&key).is_some_and(|it| it.needs.weights.len() > 1);
        if let (&[(a, _), (b, _), _], false) = (&*needs.weights, has_scopes) {
            for (scope, other) in [(a, b), (b, a)] {
                if *self.partners.entry(scope).or_insert(other) != other {
                    self.wide.insert(scope.0);
                }
            }
        }
    }

    /// The caps in the order in which a waiter meets them.
    fn gates(&self, needs: &Needs) -> Vec<(Scope, usize)> {
        let mut gates = needs.weights.clone();
        gates.retain(|it| self.limit(it.0) != usize::MAX);
        gates.sort_by_key(|&(scope, _)| {
            (scope == WHOLE, self.wide.contains(scope.0), self.limit(scope))
        });
        gates
    }

    fn walk(&self) -> Walk {
        let mut order = Vec::from_iter(0..self.line.len());
        order.sort_by_key(|&index| self.line[index].rank());
        let mut walk = Walk::default();
        for (position, &index) in order.iter().enumerate() {
            let waiter @ Waiter { needs, .. } = &self.line[index];
            let is_twin = |&other: &usize| self.line[other].needs == *needs;
            if self.is_too_large(needs) || order[..position].iter().any(is_twin) {
                continue;
            }
            let has_turns = self.turns.scopes(needs).all(|scope| {
                let is_let_in = self.turns.lets_in(scope, waiter);
                if is_let_in {
                    walk.keepers.entry(scope).or_default().push(needs.priority);
                } else {
                    walk.standing.entry(turn_of(scope.0)).or_default().push(index);
                }
                is_let_in
            });
            let passes = has_turns
                && self.gates(needs).into_iter().all(|gate| {
                    let here = walk.standing.entry(gate.0).or_default();
                    here.push(index);
                    here.len() == 1 && self.has_room(gate)
                });
            walk.next = walk.next.or(passes.then_some(index));
        }
        walk
    }

    /// Counts who is passed over at one cap, and returns whoever has had enough.
    fn serve(&mut self, gate: Scope, served: Priority, walk: &Walk) -> Option<usize> {
        let firsts = PRIORITIES.map(|priority| {
            let is_of = |it: &Waiter| !it.overdue && it.needs.priority == priority;
            walk.at(gate).iter().copied().find(|&it| priority != served && is_of(&self.line[it]))
        });
        let times = self.passed_over.entry(gate).or_default();
        (0..3).for_each(|level| times[level] = firsts[level].map_or(0, |_| times[level] + 1));
        let level = match *times {
            [(9..), ..] => 0,
            [_, (9..), _] | [8, 8, _] => 1,
            _ => return None,
        };
        times[level] = 0;
        firsts[level]
    }

    /// A scope forgets who was passed over once nobody waits for it, and its turn once nobody names it.
    fn forget_unused(&mut self) {
        let awaited = self.awaited();
        let is_kept =
            |gate: Scope| gate == WHOLE || gate == turn_of(gate.0) || awaited.contains(&gate);
        self.passed_over.retain(|&gate, _| is_kept(gate));
        self.turns.keep(&self.named());
    }

    pub fn hand_out(&mut self) {
        self.forget_unused();
        let reviews = std::mem::take(&mut self.reviews_offers);
        self.set_aside.sort_by_key(Waiter::seniority);
        for index in (0..self.set_aside.len()).rev() {
            let weights = &self.set_aside[index].needs.weights;
            if self.is_halted() || reviews && weights.iter().any(|it| self.is_exceeded(it.0)) {
                self.line.push(self.set_aside.remove(index));
            }
        }
        self.turns.sort_kinds(&self.named());
        self.turns.close(&self.walk(), self.now.step);
        while !self.is_halted() {
            let walk = self.walk();
            if let Some(change) = self.turns.advance(&walk, &self.line, &self.active()) {
                let overdue = change.and_then(|(gate, served)| self.serve(gate, served, &walk));
                overdue.into_iter().for_each(|index| self.line[index].overdue = true);
                continue;
            }
            let Some(next) = walk.next else { break };
            let needs = self.line[next].needs.clone();
            let gates = self.gates(&needs).into_iter();
            let overdue =
                Vec::from_iter(gates.flat_map(|it| self.serve(it.0, needs.priority, &walk)));
            overdue.into_iter().for_each(|index| self.line[index].overdue = true);
            self.set_aside.push(self.line.remove(next));
            self.forget_unused();
        }
        let is_idle = self.permits == 0 && self.active().is_empty() && !self.is_halted();
        assert!(!is_idle || self.line.iter().all(|it| self.is_too_large(&it.needs)), "a deadlock");
    }

    /// Whether a newcomer that will not wait gets as far as joining the line.
    pub fn lets_in(&self, needs: &Needs) -> bool {
        let place = Place { step: self.now.step, key: None };
        let (waiter, walk) = (Waiter { place, needs: needs.clone(), overdue: false }, self.walk());
        let is_first = |gate| walk.at(gate).iter().all(|&it| self.line[it].rank() > waiter.rank());
        !self.is_halted()
            && !self.is_too_large(needs)
            && self.turns.scopes(needs).all(|scope| {
                self.turns.lets_in(scope, &waiter)
                    || is_first(turn_of(scope.0))
                        && self.turns.to_take(scope, &walk, &self.active()).is_some()
            })
            && self.gates(needs).into_iter().all(|gate| is_first(gate.0) && self.has_room(gate))
    }

    fn waiter_of(&self, key: u8) -> Option<&Waiter> {
        self.line.iter().chain(&self.set_aside).find(|it| it.place.key == Some(key))
    }

    pub fn place_of(&self, key: u8) -> Option<Place> {
        self.waiter_of(key).map(|it| it.place)
    }

    pub fn keep_places(&mut self, keep: impl Fn(Place) -> bool) {
        self.line.retain(|it| keep(it.place));
        let given_up = self.set_aside.iter().filter(|it| !keep(it.place));
        given_up.for_each(|it| self.turns.note_release(&it.needs));
        self.set_aside.retain(|it| keep(it.place));
    }

    pub fn join(&mut self, key: Option<u8>, needs: Needs) -> Place {
        let place = Place { step: self.now.step, key };
        self.line.push(Waiter { place, needs, overdue: false });
        place
    }

    pub fn ask_again(&mut self, place: Place, needs: Needs) {
        let mut waiters = self.line.iter().chain(&self.set_aside);
        let old = &waiters.find(|it| it.place == place).unwrap().needs;
        if !(if self.is_waiting(place) { *old == needs } else { old.weights == needs.weights }) {
            self.keep_places(|other| other != place);
            self.line.push(Waiter { place, needs, overdue: false });
        } else if !self.is_waiting(place) {
            self.reviews_offers |= needs.weights.iter().any(|it| self.is_exceeded(it.0));
        }
    }

    /// `Err` with the key's place if it has to wait.
    pub fn admit(&mut self, key: u8, needs: Needs) -> Result<(), Place> {
        self.last_asked.insert(key, self.now);
        self.learn_nesting(key, &needs);
        if !self.holders.contains_key(&key) {
            match self.place_of(key) {
                Some(place) => self.ask_again(place, needs.clone()),
                None => _ = self.join(Some(key), needs.clone()),
            }
            self.hand_out();
            if let Some(place) = self.place_of(key).filter(|&place| self.is_waiting(place)) {
                return Err(place);
            }
            self.set_aside.retain(|it| it.place.key != Some(key));
        }
        self.adopt(key, Some(needs), self.now);
        Ok(())
    }

    /// `stated` is `None` for a call that takes no demand.
    pub fn adopt(&mut self, key: u8, stated: Option<Needs>, asked: Moment) {
        let waited_with = self.waiter_of(key).map(|it| it.needs.clone());
        let needs = stated.or(waited_with).unwrap_or_else(Needs::plain);
        self.learn_nesting(key, &needs);
        let since = self.now.time;
        let holder =
            self.holders.entry(key).or_insert(Holder { since, asked, needs: Needs::plain() });
        holder.asked = asked;
        if holder.needs.weights == Needs::plain().weights {
            holder.needs = needs;
        } else {
            let is_new = |it: &&(Scope, usize)| holder.needs.scope_of(it.0.0).is_none();
            holder.needs.weights.extend(Vec::from_iter(needs.weights.iter().filter(is_new)));
        }
        self.turns.cover(&self.active());
        self.keep_places(|place| place.key != Some(key));
        self.forget_unused();
    }

    fn evict(&mut self, key: u8) -> bool {
        self.holders.remove(&key).map(|it| self.turns.note_release(&it.needs)).is_some()
    }

    pub fn release(&mut self, key: u8) -> bool {
        self.failed.remove(&key);
        let waited = self.place_of(key).is_some();
        self.releases.note(key, self.now, waited || self.holders.contains_key(&key));
        self.keep_places(|place| place.key != Some(key));
        self.evict(key) || waited
    }

    pub fn finish(&mut self, began: Moment, in_flight: &[(u8, Option<Needs>)], grace: Duration) {
        if began.step < self.last_finished.step {
            return;
        }
        self.releases.finish(began, grace);
        self.last_finished = began;
        for (key, stated) in in_flight {
            if !self.releases.contains(*key) {
                let waited = self.place_of(*key).map(|_| self.last_asked[key]);
                let asked = self.holders.get(key).map(|it| it.asked).or(waited).unwrap_or(began);
                self.adopt(*key, stated.clone(), asked);
            }
        }
        let is_listed = |key: u8| in_flight.iter().any(|listed| listed.0 == key);
        let stale =
            self.holders.iter().filter(|it| !is_listed(*it.0) && it.1.asked.precedes(began, grace));
        Vec::from_iter(stale.map(|(&key, _)| key)).into_iter().for_each(|key| _ = self.evict(key));
    }
}
