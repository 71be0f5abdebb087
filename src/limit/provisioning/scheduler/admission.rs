//! Follows a waiter from its request to its slot.

use std::mem;

use super::caps::{Grant, Needs};
use super::state::{Scheduler, hash};
use super::waiter::{Claim, Request, Stage, Waiter};
use crate::collections::hashed_map::Position;
use crate::collections::wait_list::{WaitList, WaiterId, Wakeups};
use crate::context::Status;
use crate::pace::rank::{Rank, Standing};

pub(crate) enum Answer {
    Granted(Grant),
    InLine(WaiterId),
    Refused,
}

impl Scheduler {
    /// Takes one plain slot if that overtakes nobody. This is all that an uncontended call does.
    #[inline]
    pub(crate) fn try_take(&mut self) -> bool {
        let is_halted = self.is_halted();
        let whole = &mut self.classes.caps.whole;
        let is_free = whole.in_use < whole.limit as u128 && whole.line.is_empty() && !is_halted;
        if is_free {
            whole.in_use += 1;
            whole.line.passed_over = Default::default();
        }
        is_free
    }

    /// A newcomer asks.
    pub(crate) fn ask(&mut self, request: &Request<'_>, wakeups: &mut Wakeups) -> Answer {
        let needs = self.classes.caps.resolve(request.demand);
        // With nobody waiting, the caps alone decide.
        if self.roll.len() == 0
            && !self.is_halted()
            && self.classes.caps.has_room_without_turn(&needs)
        {
            self.classes.count_use(&needs, true);
            self.classes.caps.whole.line.passed_over = Default::default();
            self.permits += usize::from(request.key_hash.is_none());
            return Answer::Granted(needs.into_grant());
        }
        let (claim, place) = (Claim::new(request), self.newest.next());
        let rank = self.new_rank(claim.standing(), place, &needs);
        // Joining even for a moment could move others.
        if !request.waits && (self.is_halted() || !self.classes.would_pass(&needs, rank)) {
            self.classes.caps.free(&needs);
            return Answer::Refused;
        }
        self.newest = place;
        let waiter = Waiter {
            needs,
            claim,
            rank,
            was_overdue: false,
            stage: Stage::Inactive,
            key_hash: request.key_hash,
            pending: 0,
            turns: 0,
            wakers: WaitList::default(),
            link: None,
            expected_cohort: self.expect_to_park(place, request),
        };
        let at = self.waiters.insert(hash(place), place, Box::new(waiter));
        self.step_in(at);
        let answer = self.answer(at, request, wakeups);
        if request.waits || matches!(answer, Answer::Granted(_)) {
            return answer;
        }
        self.leave(at);
        Answer::Refused
    }

    /// A waiter asks again, and claims its slot if one has been set aside for this demand. `None` if the
    /// place has been given up.
    pub(crate) fn ask_again(
        &mut self,
        place: WaiterId,
        request: &Request<'_>,
        wakeups: &mut Wakeups,
    ) -> Option<Answer> {
        let at = self.find(place)?;
        // A key that asks is running, whatever blocks the rest of its group.
        self.set_status(at, Status::Running);
        let needs = self.classes.caps.resolve(request.demand);
        let waiter = &self.waiters[at];
        let claim = waiter.claim.with_demand(request.demand);
        let claim = request.run.map_or(claim, |run| claim.with_run(run));
        if needs == waiter.needs {
            self.classes.caps.free(&needs);
            self.set_claim(at, claim);
            self.check_offer(at);
        } else {
            self.note_departure(at);
            self.step_out(at);
            let old = mem::replace(&mut self.waiters[at].needs, needs);
            self.classes.caps.free(&old);
            self.waiters[at].was_overdue = false;
            self.rank_anew(at, claim);
            self.step_in(at);
        }
        Some(self.answer(at, request, wakeups))
    }

    fn answer(&mut self, at: Position, request: &Request<'_>, wakeups: &mut Wakeups) -> Answer {
        // An offer that nothing has put in doubt is claimed as it is.
        if self.may_be_exceeded || self.waiters[at].stage != Stage::Offered {
            self.hand_out(wakeups);
        }
        let waiter = &mut self.waiters[at];
        if waiter.stage != Stage::Offered {
            waiter.pending += u32::from(request.waits);
            return Answer::InLine(waiter.rank.place);
        }
        Answer::Granted(self.claim(at).needs.into_grant())
    }

    /// For a waiter that is about to claim its slot. An adoption may have passed a cap since the offer.
    pub(super) fn check_offer(&mut self, at: Position) {
        let Waiter { needs, stage, .. } = &*self.waiters[at];
        self.may_be_exceeded |= *stage == Stage::Offered && self.classes.caps.is_exceeded(needs);
    }

    /// Turns an offer into a held slot.
    pub(super) fn claim(&mut self, at: Position) -> Box<Waiter> {
        let (_, waiter) = self.waiters.remove(at);
        self.offers.remove(waiter.rank);
        waiter
    }

    /// Gives up a place or an offer. Its wakers are the caller's to wake or to drop.
    pub(super) fn leave(&mut self, at: Position) -> Box<Waiter> {
        self.note_departure(at);
        self.step_out(at);
        let (_, waiter) = self.waiters.remove(at);
        if let Some(link) = &waiter.link {
            self.classes.count_report(link.cohort(), link.status, false);
        }
        self.classes.caps.free(&waiter.needs);
        self.note_advance(waiter.claim);
        waiter
    }

    /// To a scope's turn, an offer that is not taken up is a release.
    fn note_departure(&mut self, at: Position) {
        let waiter = &self.waiters[at];
        if waiter.stage == Stage::Offered {
            self.turns.note_release(&self.classes, &waiter.needs);
        }
    }

    /// One step after the tenant's newest waiter, or after the front of the lines that it has to stand in.
    /// Scopes are served at different speeds, so the tag that was served last says too little.
    fn new_rank(&self, standing: Standing, place: WaiterId, needs: &Needs) -> Rank {
        let rank = self.ranks.after(standing, place, self.roll.newest(standing), None);
        if standing.tenant.is_none() && !self.roll.has_tenants() {
            return rank;
        }
        let front = self.classes.front(needs, rank);
        self.ranks.after(standing, place, self.roll.newest(standing), front)
    }

    /// Moves a waiter to the rank that a new claim gives it. An offer stands.
    pub(super) fn set_claim(&mut self, at: Position, claim: Claim) {
        let waiter = &mut self.waiters[at];
        if claim.standing() == waiter.claim.standing() {
            waiter.claim = claim;
        } else if waiter.stage != Stage::Offered {
            self.step_out(at);
            self.rank_anew(at, claim);
            self.step_in(at);
        }
    }

    /// For a waiter that has stepped out. It keeps its age.
    fn rank_anew(&mut self, at: Position, claim: Claim) {
        let Waiter { needs, rank, claim: old, .. } = &*self.waiters[at];
        if claim.standing() != old.standing() {
            let rank = self.new_rank(claim.standing(), rank.place, needs);
            (self.waiters[at].rank, self.waiters[at].was_overdue) = (rank, false);
        }
        self.waiters[at].claim = claim;
    }

    fn note_advance(&mut self, claim: Claim) {
        if self.roll.has_tenants() && self.advanced.last() != Some(&claim.standing()) {
            self.advanced.push(claim.standing());
        }
    }

    /// Brings a tenant's oldest waiter within one round of the front of its lines. It is further back if
    /// those before it were in a faster scope, or gave up.
    fn catch_up(&mut self, standing: Standing) {
        let Some(at) = self.roll.oldest(standing).and_then(|it| self.find(it.place)) else {
            return;
        };
        let Waiter { needs, rank, stage, .. } = &*self.waiters[at];
        let due = self.ranks.after(standing, rank.place, None, self.classes.front(needs, *rank));
        if due < *rank && *stage != Stage::Inactive {
            self.step_out(at);
            self.waiters[at].rank = due;
            self.step_in(at);
            self.classes.settle();
        }
    }

    /// Undoes a waiter's stage. The caller gives it another, or removes it.
    pub(super) fn step_out(&mut self, at: Position) {
        let waiter = &mut self.waiters[at];
        match waiter.stage {
            Stage::InLine(class) => waiter.was_overdue = self.classes.remove(class, waiter.rank),
            Stage::Inactive => {}
            Stage::Offered => {
                self.offers.remove(waiter.rank);
                self.permits -= usize::from(waiter.key_hash.is_none());
                return self.classes.count_use(&waiter.needs, false);
            }
        }
        self.roll.remove(waiter.claim.standing(), waiter.rank);
        if waiter.key_hash.is_none() {
            self.hopeful.remove(&waiter.rank.place);
        }
    }

    /// Puts a waiter that has stepped out in line, unless its key is backing off.
    pub(super) fn step_in(&mut self, at: Position) {
        let waiter = &mut self.waiters[at];
        let traits = waiter.traits();
        waiter.rank = self.roll.insert(waiter.claim.standing(), waiter.rank);
        waiter.stage = if waiter.status() == Status::BackingOff {
            Stage::Inactive
        } else {
            let rank = if waiter.was_overdue { waiter.rank.overdue() } else { waiter.rank };
            Stage::InLine(self.classes.insert(rank, &waiter.needs, traits))
        };
    }

    /// Sets aside a slot for everybody who can have one. It adds and removes no waiter.
    #[inline(never)]
    pub(crate) fn hand_out(&mut self, wakeups: &mut Wakeups) {
        if mem::take(&mut self.may_be_exceeded) {
            self.take_back_offers();
        }
        let has_turns = !self.classes.caps.turn_kinds.is_empty();
        if has_turns {
            self.turns.begin_step(&mut self.classes, self.newest);
        }
        loop {
            self.classes.settle();
            if has_turns && !self.is_halted() && self.turns.advance(&mut self.classes) {
                continue;
            }
            if let Some(standing) = self.advanced.pop() {
                self.catch_up(standing);
                continue;
            }
            let next = self.classes.next().filter(|_| !self.is_halted());
            let Some(at) = next.and_then(|place| self.find(place)) else { break };
            self.offer(at, wakeups);
        }
        self.advanced.shrink_to(4);
        if !self.hopeful.is_empty() && self.needs_a_run() {
            for place in mem::take(&mut self.hopeful) {
                let at = self.find(place).expect("a hopeful permit waits");
                self.waiters[at].wake(wakeups);
            }
        }
    }

    fn offer(&mut self, at: Position, wakeups: &mut Wakeups) {
        let waiter = &mut self.waiters[at];
        let Stage::InLine(class) = waiter.stage else { unreachable!("it is first in line") };
        // Only now, and not when its ticket was dropped. A future that ends with a timeout would
        // otherwise give up, each time, the room that is being kept for it and its scope's turn.
        if waiter.cannot_be_woken() {
            waiter.was_overdue = self.classes.remove(class, waiter.rank);
            waiter.stage = Stage::Inactive;
            return;
        }
        self.classes.serve(class);
        self.step_out(at);
        let waiter = &mut self.waiters[at];
        self.classes.count_use(&waiter.needs, true);
        self.permits += usize::from(waiter.key_hash.is_none());
        self.ranks.serve(waiter.rank);
        self.offers.insert(waiter.rank);
        waiter.stage = Stage::Offered;
        waiter.wake(wakeups);
        let claim = waiter.claim;
        self.note_advance(claim);
    }

    /// Puts back in line the offers that the caps no longer allow, the worst rank first.
    fn take_back_offers(&mut self) {
        for rank in Vec::from_iter(self.offers.iter().rev()) {
            let at = self.find(rank.place).expect("an offer has a waiter");
            if self.is_halted() || self.classes.caps.is_exceeded(&self.waiters[at].needs) {
                self.step_out(at);
                self.step_in(at);
            }
        }
    }
}
