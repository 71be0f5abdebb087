//! Keys that wait for a future, and what a limit behind that future is told about them.
//!
//! A limit sets a slot aside for a parked key without asking, and that makes the key due. Only then is the
//! limit told whether the key can run. So a pause, or a group that fills, touches just the keys that have
//! such an *offer*, however many are parked.

use std::time::Duration;

use super::State;
use super::discards::EndedLink;
use super::now::Now;
use super::records::{Offer, Reminder, Wait};
use crate::Priority;
use crate::context::{RunLink, Status};
use crate::queue::store::{Activity, GroupId, Id, RunId, WaitId};
use crate::time::Tick;

/// The least that a key may keep a slot beside a full group, once it may at all.
const SHORTEST_GRACE: Duration = Duration::from_millis(10);

impl<K> State<K> {
    /// A future has ended. If an add has run its key since, that run was the one it waited for.
    pub(crate) fn end_wait(&mut self, wait: WaitId, now: &mut Now<'_>) {
        let is_pending = |wait: &&mut Wait| wait.future.is_some() && !wait.has_ended;
        let Some(wait) = self.waits.get_mut(wait).filter(is_pending) else { return };
        let (id, priority) = (self.keys.resolve(wait.key), wait.priority);
        (wait.has_ended, wait.is_fulfilled) = (true, true);
        if wait.links.iter().any(|link| link.0.has_places()) {
            wait.offer = Offer::Settled;
        } else if wait.links.iter().any(|link| link.0.may_yield_guard()) {
            (wait.offer, self.outputs) = (Offer::Output, self.outputs + 1);
            self.update_run_limit();
        }
        if self.keys[id].activity() == Activity::Parked {
            self.keys.set_activity(id, Activity::Resting);
            self.raise_priority(id, priority);
            self.bring_forward(id, Tick::START, now);
        }
        self.update_link(id, now);
    }

    /// The caller puts the new wait in the key's extra, and discards the one before.
    pub(super) fn park(
        &mut self,
        id: Id,
        future: Box<dyn Send>,
        priority: Priority,
        link: RunLink,
        now: Tick,
    ) -> WaitId {
        let before = self.keys.extra(id).wait.map(|before| &self.waits[before]);
        let wait = Wait {
            since: before.filter(|before| !before.is_fulfilled).map_or(now, |before| before.since),
            grace: before.map_or(SHORTEST_GRACE, |before| before.grace),
            has_grace: before.is_some_and(|before| before.has_grace),
            key: self.keys.handle(id),
            priority,
            future: Some(future),
            links: vec![EndedLink(link)],
            has_ended: false,
            is_fulfilled: false,
            offer: Offer::Untracked,
            blocked_since: None,
        };
        let wait = self.waits.add(0, wait);
        if self.is_open() {
            self.tell(wait, Status::Parked);
        } else {
            self.cancel_future(wait);
        }
        wait
    }

    /// For a run that has not parked its key again. Drops the future, and says whether the wait stays for
    /// the key's places in limits' wait queues: those that the run has asked for, or all if it `keeps_old`.
    pub(super) fn keep_places(
        &mut self,
        wait: WaitId,
        link: &mut Option<RunLink>,
        keeps_old: bool,
    ) -> bool {
        self.settle_offer(wait);
        let (is_open, wait) = (self.is_open(), &mut self.waits[wait]);
        self.discards.extend(wait.future.take());
        let old = std::mem::take(&mut wait.links).into_iter();
        let (mut kept, gone): (Vec<_>, _) = old.partition(|it| keeps_old && it.0.has_places());
        gone.into_iter().for_each(|link| self.discards.end_link(link));
        kept.extend(link.take_if(|link| is_open && link.has_places()).map(EndedLink));
        (wait.links, wait.offer, wait.has_ended) = (kept, Offer::Settled, false);
        is_open && !wait.links.is_empty()
    }

    pub(super) fn discard_wait(&mut self, wait: WaitId) {
        self.settle_offer(wait);
        // Before its ticket is dropped. Only that drop can reach the limit's copy of the key, and it
        // frees that copy if the link is gone.
        self.tell(wait, Status::Gone);
        if let Some(Wait { future, links, .. }) = &mut self.waits.remove(wait) {
            self.discards.extend(future.take());
            links.drain(..).for_each(|link| self.discards.end_link(link));
        }
    }

    /// For a shutdown. The waits stay, since their keys are still owed a run.
    pub(super) fn cancel_futures(&mut self) {
        let mut waits = Vec::from_iter(self.waits.iter().map(|(id, _)| id));
        // In an order that does not depend on a hash table.
        waits.sort_unstable();
        waits.into_iter().for_each(|wait| self.cancel_future(wait));
    }

    fn cancel_future(&mut self, wait: WaitId) {
        self.settle_offer(wait);
        self.tell(wait, Status::Gone);
        let wait = &mut self.waits[wait];
        wait.offer = Offer::Untracked;
        self.discards.extend(wait.future.take());
    }

    /// For the start or the end of a pause. One key that reports the pause blocks its whole queue at the
    /// limit, so the slots go in the limit's own order once the last has reported its end.
    pub(super) fn review_offers_for_pause(&mut self, now: &mut Now<'_>) {
        let open = self.offers.iter().map(|(_, wait)| wait);
        let waits = open.chain(self.grace_periods.values()).chain(&self.paused_offers);
        Vec::from_iter(waits.copied()).into_iter().for_each(|wait| self.review(wait, now));
    }

    /// For a group that has filled up. Its keys are not told when it has room again, because the
    /// first of them to run would block all the rest anew. Each is told as it starts.
    #[inline]
    pub(super) fn block_offers_in(&mut self, group: GroupId, now: &mut Now<'_>) {
        if self.offers.is_empty() || !self.order.is_full(group) {
            return;
        }
        while let Some(&(_, wait)) = self.offers.range((group, 0)..=(group, WaitId::MAX)).next() {
            self.review(wait, now);
        }
    }

    /// For a group in which a run has begun to await a slot.
    pub(super) fn review_blocked_offers(&mut self, group: GroupId, now: &mut Now<'_>) {
        let all = (group, 0)..=(group, WaitId::MAX);
        while let Some(&(_, wait)) = self.blocked_offers.range(all.clone()).next() {
            self.review(wait, now);
        }
    }

    pub(super) fn end_grace(&mut self, wait: WaitId, now: &mut Now<'_>) {
        self.settle_offer(wait);
        self.review(wait, now);
    }

    /// To be called whenever a key starts or ends a run, or its request changes.
    #[inline(always)]
    pub(super) fn update_link(&mut self, id: Id, now: &mut Now<'_>) {
        if let Some(wait) = (!self.waits.is_empty()).then(|| self.keys.extra(id).wait).flatten() {
            self.review(wait, now);
        }
    }

    /// Tells the limit whether the key could use a slot.
    fn review(&mut self, wait: WaitId, now: &mut Now<'_>) {
        let Wait { key, offer, .. } = self.waits[wait];
        let id = self.keys.resolve(key);
        let (entry, group) = (&self.keys[id], self.keys.labels(id).group);
        let (runs, is_due) = (entry.activity() == Activity::Running, entry.location().is_due());
        match offer {
            Offer::Output if runs => return self.settle_offer(wait),
            Offer::Untracked | Offer::Output => return,
            Offer::InGrace(of, _) if of == group && is_due && !runs && !self.is_paused => return,
            _ => self.settle_offer(wait),
        }
        let status = if runs {
            let wait = &mut self.waits[wait];
            if let Some(since) = wait.blocked_since.take() {
                wait.grace = now.get().since(since).saturating_mul(2).max(wait.grace);
                wait.has_grace = true;
            }
            Status::CanRun
        } else if !is_due || self.waits[wait].future.is_none() {
            // A key that has run since it parked may be far back in the queue, so it has to run first.
            Status::BackingOff
        } else if self.is_paused {
            self.waits[wait].offer = Offer::Paused;
            self.paused_offers.insert(wait);
            Status::Paused
        } else if self.order.is_full(group) {
            let displaced = self.make_way_for(wait, group);
            let status = self.beside_full_group(wait, group, now.get());
            displaced.into_iter().for_each(|other| self.review(other, now));
            status
        } else {
            self.waits[wait].offer = Offer::Open(group);
            self.offers.insert((group, wait));
            Status::CanRun
        };
        self.tell(wait, status);
    }

    /// A key whose future ended without a slot, as by a timeout, leaves its group's grace to one that has a slot
    /// to lose. Returns that key's wait, which has to be reviewed.
    fn make_way_for(&mut self, id: WaitId, group: GroupId) -> Option<WaitId> {
        let has_slot = |id: WaitId| self.waits[id].links.iter().any(|it| it.0.was_offered_slot());
        let &other = self.grace_periods.get(&group)?;
        (self.waits[id].has_grace && has_slot(id) && !has_slot(other)).then(|| {
            self.settle_offer(other);
            other
        })
    }

    fn beside_full_group(&mut self, id: WaitId, group: GroupId, now: Tick) -> Status {
        let runs = (group, RunId::MIN)..=(group, RunId::MAX);
        let has_slot_waiter = self.slot_waiters.range(runs).next().is_some();
        let wait = &mut self.waits[id];
        wait.blocked_since.get_or_insert(now);
        // One key of a group at a time, so that a group which hangs holds up one slot at most.
        if !self.grace_periods.contains_key(&group) && std::mem::take(&mut wait.has_grace) {
            let ends = now.after(wait.grace);
            wait.offer = Offer::InGrace(group, ends);
            self.grace_periods.insert(group, id);
            self.remind(ends, Reminder::EndGrace(id));
            Status::CanRun
        } else if has_slot_waiter {
            // A key of a full group keeps its zone's turn, whose end the run in its way may be waiting for.
            Status::BackingOff
        } else if wait.links.iter().all(|link| link.0.origin().cohort.group == group) {
            wait.offer = Offer::Blocked(group);
            self.blocked_offers.insert((group, id));
            Status::GroupFull
        } else {
            // A key that has changed groups since it parked must not block the one that it left.
            Status::BackingOff
        }
    }

    fn settle_offer(&mut self, wait: WaitId) {
        match self.waits[wait].offer {
            Offer::Untracked | Offer::Settled => return,
            Offer::Output => {
                (self.waits[wait].offer, self.outputs) = (Offer::Untracked, self.outputs - 1);
                return self.update_run_limit();
            }
            Offer::Open(group) => _ = self.offers.remove(&(group, wait)),
            Offer::InGrace(group, until) => {
                self.grace_periods.remove(&group);
                self.reminders.remove(&(until, Reminder::EndGrace(wait)));
            }
            Offer::Blocked(group) => _ = self.blocked_offers.remove(&(group, wait)),
            Offer::Paused => _ = self.paused_offers.remove(&wait),
        }
        self.waits[wait].offer = Offer::Settled;
    }

    fn tell(&mut self, id: WaitId, status: Status) {
        let wait = &mut self.waits[id];
        wait.is_fulfilled &= status == Status::CanRun;
        self.discards
            .wake(|wakeups| wait.links.iter().for_each(|it| it.0.set_status(status, wakeups)));
    }

    pub(super) fn check_offers(&self) {
        let offers = || self.waits.iter().map(|(id, wait)| (id, wait.offer));
        let open = offers().filter_map(|(id, offer)| match offer {
            Offer::Open(group) => Some((group, id)),
            _ => None,
        });
        assert_eq!(self.offers, open.collect());
        let blocked = offers().filter_map(|(id, offer)| match offer {
            Offer::Blocked(group) => Some((group, id)),
            _ => None,
        });
        assert_eq!(self.blocked_offers, blocked.collect());
        let can_run = |group| !self.is_paused && !self.order.is_full(group);
        assert!(self.offers.iter().all(|&(group, _)| can_run(group)), "a slot is kept");
        let paused = offers().filter(|&(_, offer)| offer == Offer::Paused).map(|(id, _)| id);
        assert_eq!(self.paused_offers, paused.collect());
        assert!(
            self.is_paused || self.paused_offers.is_empty(),
            "a limit misses the end of a pause"
        );
        assert_eq!(self.outputs, offers().filter(|&(_, offer)| offer == Offer::Output).count());
        let in_grace = offers().filter(|(_, offer)| matches!(offer, Offer::InGrace(..))).count();
        assert_eq!(self.grace_periods.len(), in_grace);
        assert_eq!(self.reminders.len(), in_grace + self.promotions.len());
    }
}
