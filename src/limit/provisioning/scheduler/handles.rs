//! What keeps a place in line: a caller's tickets and turns, and the link to its key's queue.
//!
//! A place lasts while it has a handle. Once its key has parked, it also lasts until its link is gone.
//! The link says whether the key could use a slot, and none is kept for one that cannot run.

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
    /// Whether the place is still without a slot.
    pub(crate) fn is_waiting(&self, place: WaiterId) -> bool {
        self.find(place).is_some_and(|at| self.waiters[at].stage != Stage::Offered)
    }

    /// Keeps `waker` if the place is still without a slot. Otherwise the handle becomes a turn. What is
    /// left in `waker` is the caller's to drop.
    pub(crate) fn poll(&mut self, place: WaiterId, handle: &mut Handle, waker: &mut Option<Waker>) {
        let Handle::Pending(position) = mem::replace(handle, Handle::Turn) else { return };
        let Some(waiter) = self.find(place).map(|at| &mut self.waiters[at]) else { return };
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
        place: WaiterId,
        handle: &mut Handle,
        waker: &mut Option<Waker>,
        is_hopeful: bool,
        wakeups: &mut Wakeups,
    ) -> bool {
        let at = self.find(place).expect("only its future ends a permit's place");
        self.check_offer(at);
        if self.may_be_exceeded {
            self.hand_out(wakeups);
        }
        self.poll(place, handle, waker);
        if *handle == Handle::Turn {
            self.claim(at);
        } else if is_hopeful {
            self.hopeful.insert(place);
        }
        *handle == Handle::Turn
    }

    /// Says whether the place has gone with the handle. The handle's waker is left in `waker`.
    pub(crate) fn drop_handle(
        &mut self,
        place: WaiterId,
        handle: Handle,
        waker: &mut Option<Waker>,
    ) -> bool {
        let Some(at) = self.find(place) else { return true };
        let waiter = &mut self.waiters[at];
        match handle {
            Handle::Pending(position) => {
                waiter.pending -= 1;
                *waker = position.and_then(|it| waiter.wakers.remove(it));
            }
            Handle::Turn => waiter.turns -= 1,
        }
        let is_kept = waiter.pending + waiter.turns > 0
            || waiter.link.as_ref().is_some_and(Link::keeps_place);
        if !is_kept {
            self.leave(at);
        }
        !is_kept
    }

    /// Gives up a place and resolves its tickets. Says whether it was still there.
    pub(crate) fn dismiss(&mut self, place: WaiterId, wakeups: &mut Wakeups) -> bool {
        self.find(place).map(|at| self.leave(at).wake(wakeups)).is_some()
    }

    /// Ties a place to this run, in place of any earlier one. The waker from `on_change` has to
    /// call [`follow_link`](Self::follow_link).
    pub(crate) fn link(
        &mut self,
        place: WaiterId,
        run: &RunLink,
        on_change: impl FnOnce() -> Waker,
    ) {
        let Some(at) = self.find(place) else { return };
        if !self.waiters[at].is_linked_to(run) {
            self.set_status(at, Status::Running);
            self.set_claim(at, self.waiters[at].claim.with_run(run));
            let link = &mut self.waiters[at].link;
            let parked_before = link.as_ref().is_some_and(Link::keeps_place);
            let subscription = run.watch_for_place(on_change());
            *link = Some(Link { subscription, status: Status::Running, parked_before });
        }
        self.follow_link(place);
    }

    /// Whether [`link`](Self::link) would change anything.
    pub(crate) fn lacks_link(&self, place: WaiterId, run: &RunLink) -> bool {
        self.find(place).is_some_and(|at| {
            let waiter = &self.waiters[at];
            !waiter.is_linked_to(run) || waiter.status() != run.status()
        })
    }

    /// The [expected cohort](super::waiter::Waiter::expected_cohort) of a newcomer.
    pub(super) fn expect_to_park(
        &mut self,
        place: WaiterId,
        request: &Request<'_>,
    ) -> Option<Cohort> {
        let run = request.run.filter(|_| request.key_hash.is_some() && request.waits)?;
        if !self.classes.blocks_nobody() {
            return None;
        }
        if self.expected_to_park.len() == MOST_EXPECTED {
            self.drop_expected_cohorts();
        }
        self.expected_to_park.push(place);
        Some(run.origin().cohort)
    }

    fn drop_expected_cohorts(&mut self) {
        while let Some(place) = self.expected_to_park.pop() {
            let Some(at) = self.find(place) else { continue };
            let waiter = &mut self.waiters[at];
            if waiter.expected_cohort.take().is_some() && matches!(waiter.stage, Stage::InLine(_)) {
                self.step_out(at);
                self.step_in(at);
            }
        }
    }

    /// Gives a place the rank that this run now has.
    pub(crate) fn follow_standing(&mut self, place: WaiterId, run: &RunLink) {
        if let Some(at) = self.find(place) {
            self.set_claim(at, self.waiters[at].claim.with_run(run));
        }
    }

    /// Reads the link's status afresh, so it does not matter in which order its changes are reported.
    pub(crate) fn follow_link(&mut self, place: WaiterId) {
        let Some(at) = self.find(place) else { return };
        let waiter = &self.waiters[at];
        match waiter.link.as_ref().map(|link| link.run().status()) {
            None => {}
            Some(Status::Gone) if waiter.pending + waiter.turns == 0 => {
                let key_hash = self.leave(at).key_hash;
                self.abandoned.extend(key_hash.map(|hash| (hash, place)));
            }
            Some(Status::Gone) => {
                self.set_status(at, Status::Running);
                self.waiters[at].link = None;
            }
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
            self.expected_to_park.retain(|&place| place != waiter.rank.place);
        }

        let stays = match waiter.stage {
            Stage::Offered => {
                !matches!(status, Status::GroupFull | Status::Paused | Status::BackingOff)
            }
            Stage::InLine(_) => status != Status::BackingOff && waiter.cohort() == cohort,
            Stage::Inactive => status == Status::BackingOff,
        };
        if !stays {
            self.step_out(at);
            self.step_in(at);
        }
        if !self.classes.blocks_nobody() {
            self.drop_expected_cohorts();
        }
    }
}
