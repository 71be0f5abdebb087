//! Which scopes have the turn, worked out from a walk of the whole line.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use keylane::Priority;

use super::waiter::{Kind, Needs, Scope, Waiter, Walk, turn_of};

struct Turn {
    number: usize,
    /// For each priority, the last step at which a waiter of this turn can have joined.
    last: [usize; 3],
    has_released: bool,
}

#[derive(Default)]
pub struct Turns {
    /// In the order in which a waiter gets their turns.
    limits: Vec<(Kind, usize)>,
    /// The lowest priority that each kind lets in, or 3 for none. Only then is an overdue one kept out.
    floors: BTreeMap<Kind, usize>,
    turns: BTreeMap<Scope, Turn>,
    begun: usize,
}

impl Turns {
    pub fn limit(&self, kind: Kind) -> usize {
        self.limits.iter().find(|it| it.0 == kind).map_or(usize::MAX, |it| it.1)
    }

    pub fn set_limit(&mut self, kind: Kind, limit: Option<usize>, active: &BTreeSet<Scope>) {
        match (self.limits.iter_mut().find(|it| it.0 == kind), limit) {
            (Some(known), Some(limit)) => known.1 = limit,
            (None, Some(limit)) => {
                self.limits.push((kind, limit));
                self.limits.sort_unstable();
                self.cover(active);
            }
            (_, None) => {
                self.limits.retain(|it| it.0 != kind);
                self.turns.retain(|scope, _| scope.0 != kind);
                self.floors.remove(kind);
            }
        }
    }

    pub fn sort_kinds(&mut self, named: &BTreeSet<Scope>) {
        self.limits.sort_by_key(|it| named.iter().filter(|scope| scope.0 == it.0).count());
    }

    /// The scopes whose turns a waiter needs.
    pub fn scopes(&self, needs: &Needs) -> impl Iterator<Item = Scope> {
        self.limits.iter().filter_map(|it| needs.scope_of(it.0))
    }

    fn floor(&self, kind: Kind) -> usize {
        self.floors.get(kind).copied().unwrap_or(0)
    }

    pub fn lets_in(&self, scope: Scope, waiter: &Waiter) -> bool {
        let level = waiter.needs.priority as usize;
        self.turns.get(&scope).is_some_and(|turn| waiter.place.step <= turn.last[level])
            && self.floor(scope.0) <= if waiter.overdue { 2 } else { level }
    }

    fn begin(&mut self, scope: Scope) -> &mut Turn {
        self.begun += 1;
        let turn = Turn { number: self.begun, last: [usize::MAX; 3], has_released: false };
        self.turns.entry(scope).or_insert(turn)
    }

    /// Every scope in use has a turn.
    pub fn cover(&mut self, active: &BTreeSet<Scope>) {
        for &scope in active {
            if self.limit(scope.0) != usize::MAX {
                self.begin(scope);
            }
        }
    }

    pub fn keep(&mut self, named: &BTreeSet<Scope>) {
        self.turns.retain(|scope, _| named.contains(scope));
    }

    pub fn note_release(&mut self, needs: &Needs) {
        for (scope, _) in &needs.weights {
            self.turns.entry(*scope).and_modify(|turn| turn.has_released = true);
        }
    }

    /// A release with a rival waiting closes a turn to those who come later.
    pub fn close(&mut self, walk: &Walk, step: usize) {
        for (scope, turn) in &mut self.turns {
            if std::mem::take(&mut turn.has_released) && !walk.at(turn_of(scope.0)).is_empty() {
                turn.last = turn.last.map(|last| last.min(step));
            }
        }
    }

    fn of(&self, kind: Kind) -> impl Iterator<Item = Scope> {
        self.turns.keys().copied().filter(move |scope| scope.0 == kind)
    }

    /// The turns without a holder, in the order in which they end.
    fn vacant(&self, kind: Kind, walk: &Walk, active: &BTreeSet<Scope>) -> Vec<Scope> {
        let mut vacant = Vec::from_iter(self.of(kind).filter(|scope| !active.contains(scope)));
        vacant.sort_by_key(|it| (walk.keepers.contains_key(it), Reverse(self.turns[it].number)));
        vacant
    }

    /// The turns that have to end for this scope to have one, if they can.
    pub fn to_take(
        &self,
        scope: Scope,
        walk: &Walk,
        active: &BTreeSet<Scope>,
    ) -> Option<Vec<Scope>> {
        let others = self.of(scope.0).filter(|&other| other != scope).count();
        let lacking = (others + 1).saturating_sub(self.limit(scope.0));
        let mut finished = self.vacant(scope.0, walk, active);
        finished.retain(|other| *other != scope && !walk.keepers.contains_key(other));
        finished.get(..lacking).map(Vec::from)
    }

    /// Makes one change if one is due. It comes with the line in which it passes waiters over, if any.
    pub fn advance(
        &mut self,
        walk: &Walk,
        line: &[Waiter],
        active: &BTreeSet<Scope>,
    ) -> Option<Option<(Scope, Priority)>> {
        for (kind, limit) in self.limits.clone().into_iter().filter(|it| it.1 > 0) {
            let rivals = || walk.at(turn_of(kind)).iter().map(|&index| &line[index]);
            let in_time = rivals().find(|rival| !rival.overdue);
            let mut floor = in_time.map_or(0, |rival| rival.needs.priority as usize);
            if self.of(kind).count() > limit {
                if let Some(scope) = self.vacant(kind, walk, active).first() {
                    self.turns.remove(scope);
                    return Some(None);
                }
                floor = 3;
            } else if let Some(first) = rivals().next().filter(|_| self.floor(kind) <= floor) {
                let (scope, priority) = (first.needs.scope_of(kind).unwrap(), first.needs.priority);
                if let Some(finished) = self.to_take(scope, walk, active) {
                    self.turns.retain(|scope, _| !finished.contains(scope));
                    self.begin(scope).last[priority as usize..].fill(usize::MAX);
                    let mut keepers = walk.keepers.get(&scope).into_iter().flatten();
                    let passes_over = keepers.all(|&keeper| keeper >= priority);
                    return Some(passes_over.then_some((turn_of(kind), priority)));
                }
            }
            if self.floors.insert(kind, floor).unwrap_or(0) != floor {
                return Some(None);
            }
        }
        None
    }
}
