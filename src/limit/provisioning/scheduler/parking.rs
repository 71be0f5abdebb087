//! Waiters whose keys are parked in a queue: no slot is kept for one that cannot run.

use std::sync::Arc;
use std::task::Waker;

use super::{Scheduler, Stage, Whole};
use crate::collections::hashed_map::Position;
use crate::collections::wait_list::WaiterId;
use crate::context::{Cohort, RunLink, Status, Subscription};
use crate::limit::provisioning::Demand;

#[derive(Clone)]
pub(super) struct Parking {
    link: RunLink,
    subscription: Arc<Subscription>,
    /// What the link last said, or `None` if the key has asked for its slot since then. A key that
    /// asks is running, whatever blocks the rest of its cohort.
    readiness: Option<Status>,
    key_hash: u64,
    /// No ticket of the key is left, and only the link keeps its place.
    is_orphan: bool,
}

impl Parking {
    pub(super) fn cohort(&self) -> Option<Cohort> {
        self.readiness.map(|_| self.link.origin().cohort)
    }

    pub(super) fn is_backing_off(&self) -> bool {
        self.readiness == Some(Status::BackingOff)
    }

    fn blocks(&self) -> Option<Cohort> {
        self.cohort().filter(|_| matches!(self.readiness, Some(Status::GroupFull | Status::Paused)))
    }
}

impl Scheduler {
    /// Ties a waiter to the queue that polls its ticket. `on_change` must call `follow_link`.
    pub(crate) fn park(
        &mut self,
        place: WaiterId,
        key_hash: u64,
        link: RunLink,
        on_change: impl FnOnce() -> Waker,
        whole: &mut Whole,
    ) {
        let at = self.enrol(place);
        let known = self.entries[at].parking.as_ref().filter(|parking| parking.link.is(&link));
        let subscribe = || Arc::new(link.watch_for_place(on_change()));
        let subscription = known.map_or_else(subscribe, |known| known.subscription.clone());
        self.read_link(
            at,
            place,
            Parking { link, subscription, readiness: None, key_hash, is_orphan: false },
            whole,
        );
    }

    pub(crate) fn follow_link(&mut self, place: WaiterId, whole: &mut Whole) {
        let Some(at) = self.find(place) else { return };
        if let Some(parking) = &self.entries[at].parking {
            self.read_link(at, place, parking.clone(), whole);
        }
    }

    fn read_link(&mut self, at: Position, place: WaiterId, parking: Parking, whole: &mut Whole) {
        match parking.link.status() {
            Status::Gone if parking.is_orphan => {
                self.step_out(at, place, whole);
                self.unpark(at);
                let plain = self.lines.scopes.resolve(&Demand::new());
                let needs = std::mem::replace(&mut self.entries[at].needs, plain);
                self.lines.scopes.free(&needs);
                self.entries[at].stage = Stage::Abandoned;
                self.abandoned.push((parking.key_hash, place));
            }
            Status::Gone => self.repark(at, place, None, whole),
            readiness => {
                let parking = Parking { readiness: Some(readiness), ..parking };
                self.repark(at, place, Some(parking), whole);
            }
        }
    }

    pub(super) fn note_running(&mut self, at: Position, place: WaiterId, whole: &mut Whole) {
        if let Some(parking) = &self.entries[at].parking {
            let running = Parking { readiness: None, ..parking.clone() };
            self.repark(at, place, Some(running), whole);
        }
    }

    /// Replaces the entry's parking, and moves the entry to where that puts it.
    fn repark(&mut self, at: Position, place: WaiterId, new: Option<Parking>, whole: &mut Whole) {
        let blocks = new.as_ref().and_then(Parking::blocks);
        let cannot_run = blocks.is_some() || new.as_ref().is_some_and(Parking::is_backing_off);
        // Counted before the old one is taken off, so that a cohort that stays blocked never opens.
        if let Some(cohort) = blocks {
            self.lines.sidelined.count_blocked(cohort, true);
        }
        self.unpark(at);
        let entry = &mut self.entries[at];
        entry.parking = new;
        let overdue = match entry.stage {
            Stage::Offered if !cannot_run => return,
            Stage::InLine(class) => self.lines.rank(class, place, &entry.needs).is_overdue(),
            _ => false,
        };
        self.step_out(at, place, whole);
        self.step_in(at, place, overdue);
    }

    pub(super) fn unpark(&mut self, at: Position) {
        if let Some(cohort) = self.entries[at].parking.take().and_then(|parking| parking.blocks()) {
            self.lines.sidelined.count_blocked(cohort, false);
        }
    }

    /// Notes that the key's last ticket is gone, and says whether its queue keeps its place.
    pub(crate) fn orphan(&mut self, place: WaiterId) -> bool {
        let Some(parking) = self.parking(place) else { return false };
        parking.is_orphan = parking.link.status() != Status::Gone;
        parking.is_orphan
    }

    /// Notes that the key has a ticket again.
    pub(crate) fn note_ticket(&mut self, place: WaiterId) {
        if let Some(parking) = self.parking(place) {
            parking.is_orphan = false;
        }
    }

    pub(crate) fn is_abandoned(&self, place: WaiterId) -> bool {
        self.find(place).is_some_and(|at| self.entries[at].stage == Stage::Abandoned)
    }

    fn parking(&mut self, place: WaiterId) -> Option<&mut Parking> {
        self.find(place).and_then(|at| self.entries[at].parking.as_mut())
    }
}
