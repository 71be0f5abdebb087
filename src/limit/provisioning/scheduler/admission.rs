//! Follows a waiter from its request to its slot.

use std::cmp::Reverse;
use std::mem;

use super::caps::{Grant, Needs};
use super::state::{Scheduler, hash};
use super::waiter::{Precedence, Request, Stage, Waiter};
use crate::collections::hashed_map::Position;
use crate::collections::wait_list::{WaitList, WaiterId, Wakeups};
use crate::context::Status;
use crate::pace::rank::{Rank, Standing};

pub(crate) enum Answer {
    Granted(Grant),
    Queued(WaiterId),
    Refused,
}

impl Scheduler {
    /// Takes one plain slot if that overtakes nobody. This is all that an uncontended call does.
    #[inline]
    pub(crate) fn try_take(&mut self) -> bool {
        let is_halted = self.is_halted();
        let whole = &mut self.classes.caps.whole;
        let is_free =
            whole.in_use < whole.limit as u128 && whole.wait_queue.is_empty() && !is_halted;
        if is_free {
            whole.in_use += 1;
            whole.wait_queue.passed_over = Default::default();
        }
        is_free
    }

    /// Handles the request of a key or a permit that has no waiter.
    pub(crate) fn ask(&mut self, request: &Request<'_>, wakeups: &mut Wakeups) -> Answer {
        let needs = self.classes.resolve(request.demand);
        // With nobody waiting, the caps alone decide.
        if self.backlogs.len() == 0
            && !self.is_halted()
            && self.classes.caps.has_room_without_rotation(&needs)
        {
            self.classes.count_use(&needs, true);
            self.classes.caps.whole.wait_queue.passed_over = Default::default();
            self.permits += usize::from(request.key_hash.is_none());
            return Answer::Granted(needs.into_grant());
        }
        let (precedence, waiter_id) = (Precedence::new(request), self.newest.next());
        let rank = self.new_rank(precedence.standing(), waiter_id, &needs);
        // Joining even for a moment could move others.
        if !request.waits && (self.is_halted() || !self.classes.would_pass(&needs, rank)) {
            self.classes.caps.free(&needs);
            return Answer::Refused;
        }
        self.newest = waiter_id;
        let waiter = Waiter {
            needs,
            precedence,
            rank,
            was_overdue: false,
            stage: Stage::Dormant,
            key_hash: request.key_hash,
            pending: 0,
            turns: 0,
            wakers: WaitList::default(),
            link: None,
            expected_cohort: self.expect_to_park(waiter_id, request),
        };
        let at = self.waiters.insert(hash(waiter_id), waiter_id, Box::new(waiter));
        self.enqueue(at);
        let answer = self.answer(at, request, wakeups);
        if request.waits || matches!(answer, Answer::Granted(_)) {
            return answer;
        }
        self.leave(at);
        Answer::Refused
    }

    /// Handles a repeated request, and claims the offer if there is one for this demand. `None` if
    /// the waiter is gone.
    pub(crate) fn ask_again(
        &mut self,
        waiter_id: WaiterId,
        request: &Request<'_>,
        wakeups: &mut Wakeups,
    ) -> Option<Answer> {
        let at = self.find(waiter_id)?;
        // A key that asks is running, whatever blocks the rest of its group.
        self.set_status(at, Status::Running);
        let needs = self.classes.resolve(request.demand);
        let waiter = &self.waiters[at];
        let precedence = waiter.precedence.with_demand(request.demand);
        let precedence = request.run.map_or(precedence, |run| precedence.with_run(run));
        if needs == waiter.needs {
            self.classes.caps.free(&needs);
            self.set_precedence(at, precedence);
            self.check_offer(at);
        } else {
            self.note_departure(at);
            self.dequeue(at);
            let old = mem::replace(&mut self.waiters[at].needs, needs);
            self.classes.caps.free(&old);
            self.waiters[at].was_overdue = false;
            self.rerank(at, precedence);
            self.enqueue(at);
        }
        Some(self.answer(at, request, wakeups))
    }

    fn answer(&mut self, at: Position, request: &Request<'_>, wakeups: &mut Wakeups) -> Answer {
        // An offer that nothing has put in doubt is claimed as it is.
        if self.may_be_exceeded || self.waiters[at].stage != Stage::Offered {
            self.dispatch(wakeups);
        }
        let waiter = &mut self.waiters[at];
        if waiter.stage != Stage::Offered {
            waiter.pending += u32::from(request.waits);
            return Answer::Queued(waiter.rank.place);
        }
        Answer::Granted(self.claim(at).needs.into_grant())
    }

    /// Has the next dispatch review the offers if this one no longer fits. An adoption may have
    /// passed a cap since it was made.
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

    /// Removes a waiter, with its offer if it has one. The caller wakes or drops its wakers.
    pub(super) fn leave(&mut self, at: Position) -> Box<Waiter> {
        self.note_departure(at);
        self.dequeue(at);
        let (_, waiter) = self.waiters.remove(at);
        if let Some(link) = &waiter.link {
            self.classes.count_report(link.cohort(), link.status, false);
        }
        self.classes.caps.free(&waiter.needs);
        self.note_advance(waiter.precedence);
        waiter
    }

    /// To a scope's activation, an offer that is not claimed is a release.
    fn note_departure(&mut self, at: Position) {
        let waiter = &self.waiters[at];
        if waiter.stage == Stage::Offered {
            self.activations.note_release(&self.classes, &waiter.needs);
        }
    }

    /// One step after the tenant's newest waiter, or after the front of the wait queues that it
    /// joins. Scopes are served at different speeds, so the tag that was served last says too
    /// little.
    fn new_rank(&self, standing: Standing, waiter_id: WaiterId, needs: &Needs) -> Rank {
        let rank = self.ranks.after(standing, waiter_id, self.backlogs.newest(standing), None);
        if standing.tenant.is_none() && !self.backlogs.has_tenants() {
            return rank;
        }
        let front = self.classes.front(needs, rank);
        self.ranks.after(standing, waiter_id, self.backlogs.newest(standing), front)
    }

    /// Moves a waiter to the rank that a new precedence gives it. An offer stands.
    pub(super) fn set_precedence(&mut self, at: Position, precedence: Precedence) {
        let waiter = &mut self.waiters[at];
        if precedence.standing() == waiter.precedence.standing() {
            waiter.precedence = precedence;
        } else if waiter.stage != Stage::Offered {
            self.dequeue(at);
            self.rerank(at, precedence);
            self.enqueue(at);
        }
    }

    /// Gives a dequeued waiter the rank of a new precedence. It keeps its age.
    fn rerank(&mut self, at: Position, precedence: Precedence) {
        let Waiter { needs, rank, precedence: old, .. } = &*self.waiters[at];
        if precedence.standing() != old.standing() {
            let rank = self.new_rank(precedence.standing(), rank.place, needs);
            (self.waiters[at].rank, self.waiters[at].was_overdue) = (rank, false);
        }
        self.waiters[at].precedence = precedence;
    }

    fn note_advance(&mut self, precedence: Precedence) {
        if self.backlogs.has_tenants() && self.advanced.last() != Some(&precedence.standing()) {
            self.advanced.push(precedence.standing());
        }
    }

    /// Brings a tenant's oldest waiter within one round of the front of its wait queues. It is
    /// further back if those before it were in a faster scope, or gave up.
    fn catch_up(&mut self, standing: Standing) {
        let Some(at) = self.backlogs.oldest(standing).and_then(|it| self.find(it.place)) else {
            return;
        };
        let Waiter { needs, rank, stage, .. } = &*self.waiters[at];
        let due = self.ranks.after(standing, rank.place, None, self.classes.front(needs, *rank));
        if due < *rank && *stage != Stage::Dormant {
            self.dequeue(at);
            self.waiters[at].rank = due;
            self.enqueue(at);
            self.classes.settle();
        }
    }

    /// Takes a waiter out of its class, or takes its offer back. The caller enqueues it again, or
    /// removes it.
    pub(super) fn dequeue(&mut self, at: Position) {
        let waiter = &mut self.waiters[at];
        match waiter.stage {
            Stage::Queued(class) => waiter.was_overdue = self.classes.remove(class, waiter.rank),
            Stage::Dormant => {}
            Stage::Offered => {
                self.offers.remove(waiter.rank);
                self.permits -= usize::from(waiter.key_hash.is_none());
                return self.classes.count_use(&waiter.needs, false);
            }
        }
        self.backlogs.remove(waiter.precedence.standing(), waiter.rank);
        if waiter.key_hash.is_none() {
            self.awaiting_permits.remove(&waiter.rank.place);
        }
    }

    /// Puts a dequeued waiter in its class, unless its key is backing off.
    pub(super) fn enqueue(&mut self, at: Position) {
        let waiter = &mut self.waiters[at];
        let attributes = waiter.attributes();
        waiter.rank = self.backlogs.insert(waiter.precedence.standing(), waiter.rank);
        waiter.stage = if waiter.status() == Status::BackingOff {
            Stage::Dormant
        } else {
            let rank = if waiter.was_overdue { waiter.rank.overdue() } else { waiter.rank };
            Stage::Queued(self.classes.insert(rank, &waiter.needs, attributes))
        };
    }

    /// Sets aside a slot for everybody who can have one. It adds and removes no waiter.
    #[inline(never)]
    pub(crate) fn dispatch(&mut self, wakeups: &mut Wakeups) {
        if mem::take(&mut self.may_be_exceeded) {
            self.take_back_offers();
        }
        let has_rotation = !self.classes.caps.rotating_kinds.is_empty();
        if has_rotation {
            self.activations.begin_step(&mut self.classes, self.newest);
        }
        loop {
            self.classes.settle();
            if has_rotation && !self.is_halted() && self.activations.advance(&mut self.classes) {
                continue;
            }
            if let Some(standing) = self.advanced.pop() {
                self.catch_up(standing);
                continue;
            }
            let next = self.classes.next().filter(|_| !self.is_halted());
            let Some(at) = next.and_then(|waiter_id| self.find(waiter_id)) else { break };
            self.offer(at, wakeups);
        }
        self.advanced.shrink_to(4);
        if !self.awaiting_permits.is_empty() && self.needs_a_run() {
            for waiter_id in mem::take(&mut self.awaiting_permits) {
                let at = self.find(waiter_id).expect("a listed permit waits");
                self.waiters[at].wake(wakeups);
            }
        }
    }

    fn offer(&mut self, at: Position, wakeups: &mut Wakeups) {
        let waiter = &mut self.waiters[at];
        let Stage::Queued(class) = waiter.stage else {
            unreachable!("it is first in the wait queue")
        };
        // A parked key without a ticket becomes dormant only now, and not when the ticket was
        // dropped. A future that ends with a timeout would otherwise lose, each time, the room that
        // is being kept for it and its scope's activation.
        if waiter.cannot_be_woken() {
            waiter.was_overdue = self.classes.remove(class, waiter.rank);
            waiter.stage = Stage::Dormant;
            return;
        }
        self.classes.serve(class);
        self.dequeue(at);
        let waiter = &mut self.waiters[at];
        self.classes.count_use(&waiter.needs, true);
        self.permits += usize::from(waiter.key_hash.is_none());
        self.ranks.serve(waiter.rank);
        self.offers.insert(waiter.rank);
        waiter.stage = Stage::Offered;
        waiter.link.iter().for_each(|link| link.run().note_offer());
        waiter.wake(wakeups);
        let precedence = waiter.precedence;
        self.note_advance(precedence);
    }

    /// Takes back the offers that the caps no longer allow: the lowest priority first, and then the youngest.
    /// An offer's tag says when it was made, which depends on the order in which the caps were set.
    fn take_back_offers(&mut self) {
        let mut offers = Vec::from_iter(self.offers.iter());
        offers.sort_unstable_by_key(|rank| (rank.priority, Reverse(rank.place)));
        for rank in offers {
            let at = self.find(rank.place).expect("an offer has a waiter");
            if self.is_halted() || self.classes.caps.is_exceeded(&self.waiters[at].needs) {
                self.dequeue(at);
                self.enqueue(at);
            }
        }
    }
}
