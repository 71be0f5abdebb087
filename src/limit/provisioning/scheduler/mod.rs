//! The line of a limit that has demands, a failure budget, or keys that are parked in a queue.
//!
//! It has no mutex and no clock. This file follows each waiter from the line to its slot, `lines`
//! says who is next, `gate` how far one waiter gets, and `scopes` what is in use.

mod explain;
mod gate;
mod lines;
mod parking;
mod roll;
mod scopes;
mod settings;
mod sidelined;

use std::collections::BTreeMap;
use std::hash::BuildHasher;

pub(super) use self::gate::Whole;
use self::gate::{ClassId, Rank};
use self::lines::Lines;
use self::parking::Parking;
use self::roll::Roll;
pub(super) use self::scopes::ScopeId;
use self::scopes::{Needs, UNLIMITED, Usage};
use super::Demand;
use super::waiter::Waiter;
use crate::collections::hashed_map::{HashedMap, Position};
use crate::collections::wait_list::{WaiterId, Wakeups};

pub(super) struct Scheduler {
    /// Every waiter, and every holder of more than one plain slot.
    entries: HashedMap<WaiterId, Entry>,
    lines: Lines,
    /// The last place that has been given out.
    newest: WaiterId,
    /// The entries that are in line or backing off.
    pub(super) waiting: Roll,
    pub(super) failures: usize,
    pub(super) failure_budget: usize,
    /// The places that have become [`Stage::Abandoned`], each with the hash of its key.
    pub(super) abandoned: Vec<(u64, WaiterId)>,
}

struct Entry {
    needs: Needs,
    stage: Stage,
    waiter: Waiter,
    parking: Option<Parking>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    InLine(ClassId),
    /// It keeps its age, but is in no line until its key can run again.
    BackingOff,
    /// Its demand is set aside, and counts as in use.
    Offered,
    Held,
    /// It has left, but the registry still has its key.
    Abandoned,
}

impl Scheduler {
    pub(super) fn new(newest: WaiterId) -> Self {
        let (entries, waiting, failures, abandoned) = Default::default();
        let (lines, failure_budget) = (Lines::new(), UNLIMITED);
        Self { entries, lines, newest, waiting, failures, failure_budget, abandoned }
    }

    /// Whether [`hand_out`](Self::hand_out) would find nothing to do.
    #[inline]
    pub(super) fn is_at_rest(&self) -> bool {
        self.waiting.len() == 0 && self.lines.is_settled()
    }

    #[inline]
    pub(super) fn is_halted(&self) -> bool {
        self.failures >= self.failure_budget
    }

    /// Whether a plain newcomer may take a free slot with no entry, which it then must do.
    #[inline]
    pub(super) fn let_plain_pass(&mut self) -> bool {
        let halted = self.is_halted();
        let line = &mut self.lines.scopes.whole_line;
        let passes = !halted && line.standing.is_empty();
        if passes {
            line.passed_over = Default::default();
        }
        passes
    }

    /// Whether a newcomer would get its slot at once. Asking moves no waiter.
    pub(super) fn would_pass(&mut self, demand: &Demand, whole: Whole) -> bool {
        let scopes = &mut self.lines.scopes;
        let needs = scopes.resolve(demand);
        let rank = Rank::new(self.newest.next(), needs.priority, false);
        let passes = scopes.walk(&needs, rank, whole, |_| ()).is_ok();
        scopes.free(&needs);
        passes && !self.is_halted()
    }

    pub(super) fn new_place(&mut self) -> WaiterId {
        self.newest = self.newest.next();
        self.newest
    }

    pub(super) fn join(&mut self, place: WaiterId, demand: &Demand, waiter: Waiter) {
        let needs = self.lines.scopes.resolve(demand);
        let class = self.lines.insert(Rank::new(place, needs.priority, false), &needs, None);
        self.waiting.insert(needs.priority, place);
        self.insert(place, needs, Stage::InLine(class), waiter);
    }

    /// Counts a demand as held, whatever the caps say.
    pub(super) fn adopt(&mut self, demand: &Demand, whole: &mut Whole) -> WaiterId {
        let (place, needs) = (self.new_place(), self.lines.scopes.resolve(demand));
        self.lines.charge(&needs);
        whole.in_use += needs.weight as u128;
        self.insert(place, needs, Stage::Held, Waiter::key());
        place
    }

    /// The entry of a waiter. One that had its slot set aside before there was a scheduler has none
    /// yet, and gets it here.
    fn enrol(&mut self, place: WaiterId) -> Position {
        self.find(place).unwrap_or_else(|| {
            let needs = self.lines.scopes.resolve(&Demand::new());
            self.insert(place, needs, Stage::Offered, Waiter::woken_key())
        })
    }

    fn insert(&mut self, place: WaiterId, needs: Needs, stage: Stage, waiter: Waiter) -> Position {
        let hash = self.lines.scopes.hasher.hash_one(place);
        self.entries.insert(hash, place, Entry { needs, stage, waiter, parking: None })
    }

    fn find(&self, place: WaiterId) -> Option<Position> {
        self.entries.find(self.lines.scopes.hasher.hash_one(place), &place)
    }

    /// `None` unless the waiter is still without a slot.
    pub(super) fn waiter(&mut self, place: WaiterId) -> Option<&mut Waiter> {
        let entry = self.find(place).map(|at| &mut self.entries[at])?;
        matches!(entry.stage, Stage::InLine(_) | Stage::BackingOff).then_some(&mut entry.waiter)
    }

    /// A waiter asks again. It loses an offer that no longer fits its demand or the failure budget.
    pub(super) fn ask_again(&mut self, place: WaiterId, demand: &Demand, whole: &mut Whole) {
        let at = self.enrol(place);
        self.note_running(at, place, whole);
        let needs = self.lines.scopes.resolve(demand);
        let Entry { needs: old, stage, .. } = &self.entries[at];
        let stays = old.takes_same_room(&needs)
            && match stage {
                Stage::Offered => !self.is_halted(),
                _ => old.priority == needs.priority,
            };
        if stays {
            return self.lines.scopes.free(&needs);
        }
        self.step_out(at, place, whole);
        let old = std::mem::replace(&mut self.entries[at].needs, needs);
        self.lines.scopes.free(&old);
        self.step_in(at, place, false);
    }

    /// Turns an offer into a held slot. The inner `None` is one plain slot, which needs no entry.
    pub(super) fn claim(&mut self, place: WaiterId) -> Option<Option<WaiterId>> {
        let at = self.find(place).filter(|&at| self.entries[at].stage == Stage::Offered)?;
        self.unpark(at);
        if self.entries[at].needs.is_one_plain_slot() {
            self.entries.remove(at);
            return Some(None);
        }
        self.entries[at].stage = Stage::Held;
        Some(Some(place))
    }

    /// Gives up a place, an offer or a held slot. The waiter is the caller's to wake or drop.
    pub(super) fn leave(&mut self, place: WaiterId, whole: &mut Whole) -> Waiter {
        let at = self.enrol(place);
        self.step_out(at, place, whole);
        self.unpark(at);
        let (_, entry) = self.entries.remove(at);
        self.lines.scopes.free(&entry.needs);
        entry.waiter
    }

    /// Undoes the entry's stage. The caller gives it another, or removes it.
    fn step_out(&mut self, at: Position, place: WaiterId, whole: &mut Whole) {
        let Entry { needs, stage, .. } = &self.entries[at];
        match *stage {
            Stage::InLine(class) => {
                self.lines.remove(class, place, needs);
                self.waiting.remove(needs.priority, place);
            }
            Stage::BackingOff => self.waiting.remove(needs.priority, place),
            Stage::Offered | Stage::Held => {
                self.lines.refund(needs, self.newest);
                whole.in_use -= needs.weight as u128;
            }
            Stage::Abandoned => {}
        }
    }

    /// Makes the entry a waiter, at its old age.
    fn step_in(&mut self, at: Position, place: WaiterId, overdue: bool) {
        let Entry { needs, stage, parking, .. } = &mut self.entries[at];
        self.waiting.insert(needs.priority, place);
        *stage = if parking.as_ref().is_some_and(Parking::is_backing_off) {
            Stage::BackingOff
        } else {
            let cohort = parking.as_ref().and_then(Parking::cohort);
            Stage::InLine(self.lines.insert(
                Rank::new(place, needs.priority, overdue),
                needs,
                cohort,
            ))
        };
    }

    /// Puts those who have joined in their lines, for a caller that hands nothing out.
    pub(super) fn settle(&mut self, whole: Whole) {
        self.lines.settle(whole);
    }

    /// Sets aside a slot for everybody who can have one. Every step ends with this.
    #[inline(never)]
    pub(super) fn hand_out(&mut self, whole: &mut Whole, wakeups: &mut Wakeups) {
        loop {
            while let Some(place) = self.lines.next(*whole).filter(|_| !self.is_halted()) {
                let at = self.enrol(place);
                if let Stage::InLine(class) = self.entries[at].stage {
                    self.lines.serve(class);
                }
                self.step_out(at, place, whole);
                let entry = &mut self.entries[at];
                self.lines.charge(&entry.needs);
                whole.in_use += entry.needs.weight as u128;
                entry.stage = Stage::Offered;
                entry.waiter.wake(wakeups);
            }
            if !self.lines.end_turns() {
                return;
            }
        }
    }

    /// Returns how many keys wait, and how much weight the entries have in use.
    pub(super) fn check_invariants(&self, whole: Whole) -> (usize, u128) {
        let mut recount = BTreeMap::<_, Usage>::new();
        let (mut in_line, mut waiting, mut keys, mut in_use) = (0, Vec::new(), 0, 0);
        for (&place, Entry { needs, stage, waiter, .. }) in self.entries.iter() {
            let holds = matches!(stage, Stage::Offered | Stage::Held);
            let waits = !holds && *stage != Stage::Abandoned;
            in_line += usize::from(matches!(stage, Stage::InLine(_)));
            waiting.extend(waits.then_some((needs.priority, place)));
            keys += usize::from(waits && waiter.is_key());
            in_use += needs.weight as u128 * u128::from(holds);
            for charge in &*needs.charges {
                let usage = recount.entry(charge.scope).or_default();
                usage.named += 1;
                usage.holders += usize::from(holds);
                usage.weight += charge.weight as u128 * u128::from(holds);
            }
        }
        self.waiting.check_invariants(&waiting);
        for (id, _, scope) in self.lines.scopes.by_id.entries() {
            assert_eq!(scope.usage, recount.remove(&id).unwrap_or_default());
            assert_eq!(scope.active, scope.usage.holders > 0, "a scope is wrongly active");
            assert!(scope.usage.named > 0 || scope.own_limit.is_some(), "an unused scope is kept");
        }
        self.lines.check_invariants(whole, in_line);
        (keys, in_use)
    }
}
