//! What keeps a waiter alive: its caller's handles, and the link to its key's queue.
//!
//! A handle is a ticket, the `Turn` that it resolves to, or a permit's future. A waiter lasts while
//! it has one. Once its key has parked, it also lasts until its link is gone. The link says whether
//! the key could use a slot, and none is offered to a key that cannot run.

use std::mem;
use std::task::Waker;

use super::state::Scheduler;
use super::waiter::{Handle, Link, Request, Stage};
use crate::collections::hashed_map::Position;
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::context::{Cohort, RunLink, Status};

/// The most waiters that have an expected cohort. The start of a block moves them all.
const MOST_EXPECTED: usize = 32;

impl Scheduler {
    /// Whether the waiter is still without an offer.
    pub(crate) fn is_waiting(&self, waiter_id: WaiterId) -> bool {
        self.find(waiter_id).is_some_and(|at| self.waiters[at].stage != Stage::Offered)
    }

    /// Stores `waker` if the waiter is still without an offer, and otherwise resolves the handle.
    /// The caller drops what is left in `waker`, outside the mutex.
    pub(crate) fn poll(
        &mut self,
        waiter_id: WaiterId,
        handle: &mut Handle,
        waker: &mut Option<Waker>,
    ) {
        let Handle::Pending(position) = mem::replace(handle, Handle::Turn) else { return };
        let Some(waiter) = self.find(waiter_id).map(|at| &mut self.waiters[at]) else { return };
        if waiter.stage == Stage::Offered {
            (waiter.pending, waiter.turns) = (waiter.pending - 1, waiter.turns + 1);
            return;
        }
        let Some(new) = waker.take() else { unreachable!("a poll brings a waker") };
        *handle = Handle::Pending(match position.and_then(|it| waiter.wakers.get_mut(it)) {
            Some(stored) => {
                *waker = Some(mem::replace(stored, new));
                position
            }
            None => Some(waiter.wakers.push_back(new)),
        });
    }

    /// As [`poll`](Self::poll), and takes the slot if one is set aside. Says whether it did.
    pub(crate) fn poll_permit(
        &mut self,
        waiter_id: WaiterId,
        handle: &mut Handle,
        waker: &mut Option<Waker>,
        awaits_permit: bool,
        wakeups: &mut Wakeups,
    ) -> bool {
        let at = self.find(waiter_id).expect("only its future ends the wait for a permit");
        self.check_offer(at);
        if self.may_be_exceeded {
            self.dispatch(wakeups);
        }
        self.poll(waiter_id, handle, waker);
        if *handle == Handle::Turn {
            self.claim(at);
        } else if awaits_permit {
            self.awaiting_permits.insert(waiter_id);
        }
        *handle == Handle::Turn
    }

    /// Says whether the waiter has gone with the handle. The handle's waker is left in `waker`.
    pub(crate) fn drop_handle(
        &mut self,
        waiter_id: WaiterId,
        handle: Handle,
        waker: &mut Option<Waker>,
    ) -> bool {
        let Some(at) = self.find(waiter_id) else { return true };
        let waiter = &mut self.waiters[at];
        match handle {
            Handle::Pending(position) => {
                waiter.pending -= 1;
                *waker = position.and_then(|it| waiter.wakers.remove(it));
            }
            Handle::Turn => waiter.turns -= 1,
        }
        let is_kept = waiter.pending + waiter.turns > 0
            || waiter.link.as_ref().is_some_and(Link::keeps_waiter);
        if !is_kept {
            self.leave(at);
        }
        !is_kept
    }

    /// Removes a waiter and resolves its tickets. Says whether it was still there.
    pub(crate) fn dismiss(&mut self, waiter_id: WaiterId, wakeups: &mut Wakeups) -> bool {
        self.find(waiter_id).map(|at| self.leave(at).wake(wakeups)).is_some()
    }

    /// Links a waiter to this run, replacing any earlier link. The waker from `on_change` has to
    /// call [`follow_link`](Self::follow_link).
    pub(crate) fn link(
        &mut self,
        waiter_id: WaiterId,
        run: &RunLink,
        on_change: impl FnOnce() -> Waker,
    ) {
        let Some(at) = self.find(waiter_id) else { return };
        if !self.waiters[at].is_linked_to(run) {
            self.set_status(at, Status::Running);
            self.set_precedence(at, self.waiters[at].precedence.with_run(run));
            let link = &mut self.waiters[at].link;
            let parked_before = link.as_ref().is_some_and(Link::keeps_waiter);
            let subscription = run.watch_for_place(on_change());
            *link = Some(Link { subscription, status: Status::Running, parked_before });
        }
        // The status is read after subscribing, so a change in between is seen here or wakes
        // `on_change`.
        self.follow_link(waiter_id);
    }

    /// Whether [`link`](Self::link) would change anything.
    pub(crate) fn lacks_link(&self, waiter_id: WaiterId, run: &RunLink) -> bool {
        self.find(waiter_id).is_some_and(|at| {
            let waiter = &self.waiters[at];
            !waiter.is_linked_to(run) || waiter.status() != run.status()
        })
    }

    /// The [expected cohort](super::waiter::Waiter::expected_cohort) of a newcomer.
    pub(super) fn expect_to_park(
        &mut self,
        waiter_id: WaiterId,
        request: &Request<'_>,
    ) -> Option<Cohort> {
        let run = request.run.filter(|_| request.key_hash.is_some() && request.waits)?;
        if !self.classes.blocks_nobody() {
            return None;
        }
        if self.expected_to_park.len() == MOST_EXPECTED {
            self.drop_expected_cohorts();
        }
        self.expected_to_park.push(waiter_id);
        Some(run.origin().cohort)
    }

    fn drop_expected_cohorts(&mut self) {
        while let Some(waiter_id) = self.expected_to_park.pop() {
            let Some(at) = self.find(waiter_id) else { continue };
            let waiter = &mut self.waiters[at];
            if waiter.expected_cohort.take().is_some() && matches!(waiter.stage, Stage::Queued(_)) {
                self.dequeue(at);
                self.enqueue(at);
            }
        }
    }

    /// Gives a waiter the rank that this run now has.
    pub(crate) fn follow_standing(&mut self, waiter_id: WaiterId, run: &RunLink) {
        if let Some(at) = self.find(waiter_id) {
            self.set_precedence(at, self.waiters[at].precedence.with_run(run));
        }
    }

    /// Reads the link's status afresh, so it does not matter in which order its changes are reported.
    pub(crate) fn follow_link(&mut self, waiter_id: WaiterId) {
        let Some(at) = self.find(waiter_id) else { return };
        let waiter = &self.waiters[at];
        match waiter.link.as_ref().map(|link| link.run().status()) {
            None => {}
            Some(Status::Gone) if waiter.pending + waiter.turns == 0 => {
                let key_hash = self.leave(at).key_hash;
                self.abandoned.extend(key_hash.map(|hash| (hash, waiter_id)));
            }
            Some(Status::Gone) => {
                self.set_status(at, Status::Running);
                self.waiters[at].link = None;
            }
            // It has given up its ticket, and turns down no offer. If it blocked its group, the one key of that
            // group that may keep a slot would never be offered one.
            Some(Status::GroupFull)
                if waiter.pending + waiter.turns == 0
                    && waiter.status() == Status::Parked
                    && waiter.stage != Stage::Offered => {}
            Some(status) => self.set_status(at, status),
        }
    }

    /// Moves a waiter to where its key's status puts it.
    pub(super) fn set_status(&mut self, at: Position, status: Status) {
        let waiter = &mut self.waiters[at];
        let cohort = waiter.cohort();
        let Some(link) = &mut waiter.link else { return };
        let old = mem::replace(&mut link.status, status);
        self.classes.count_report(link.cohort(), old, false);
        self.classes.count_report(link.cohort(), status, true);
        if status.has_run_ended() && waiter.expected_cohort.take().is_some() {
            self.expected_to_park.retain(|&waiter_id| waiter_id != waiter.rank.place);
        }

        let stays = match waiter.stage {
            Stage::Offered => {
                !matches!(status, Status::GroupFull | Status::Paused | Status::BackingOff)
            }
            Stage::Queued(_) => status != Status::BackingOff && waiter.cohort() == cohort,
            Stage::Dormant => status == Status::BackingOff,
        };
        if !stays {
            self.dequeue(at);
            self.enqueue(at);
        }
        if !self.classes.blocks_nobody() {
            self.drop_expected_cohorts();
        }
    }
}
