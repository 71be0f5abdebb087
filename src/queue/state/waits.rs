//! Keys that wait for a future, and what a limit behind that future is told about them.

use std::time::Duration;

use super::{Now, Reminder, State};
use crate::Priority;
use crate::park_link::{Cohort, ParkLink, Readiness};
use crate::queue::store::{Activity, GroupId, Handle, Id, NO_LABEL, WaitId};
use crate::time::Tick;

/// The least that a key may keep a slot beside a full group, once it may at all.
const SHORTEST_REPRIEVE: Duration = Duration::from_millis(10);

/// A `wait_for`, from the run that returned it to the end of the next run that does not fail.
pub(super) struct Wait {
    pub(super) key: Handle,
    pub(super) priority: Priority,
    /// Dropping it cancels the future, or drops its output. `None` after a failed run or a shutdown.
    future: Option<Box<dyn Send>>,
    pub(super) link: ParkLink,
    /// When the key began to wait. The next wait takes it over, unless this one is fulfilled.
    pub(super) since: Tick,
    /// The future has ended, and a limit has not been told to take its slot back.
    is_fulfilled: bool,
    offer: Offer,
    /// When the key first found its group full.
    blocked_since: Option<Tick>,
    /// How long the key may keep a slot while its group is full. Without this, a group that is always
    /// busy would make its keys lose every slot. A key earns it by losing one, and has it once.
    reprieve: Option<Duration>,
}

/// Whether a limit may be keeping a slot for the key.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Offer {
    /// The future is pending, or no limit listens. There is nothing to tell.
    Untracked,
    /// The key runs, or the limit knows that it cannot.
    Settled,
    /// The key is due and this group has room. It is in `State::offers`.
    Open(GroupId),
    /// This group is full, and has the key in `State::reprieves` until then.
    Reprieved(GroupId, Tick),
}

impl Wait {
    /// A key that has changed groups since it parked must not block the one that it left.
    fn blocked_in(&self, group: GroupId) -> Readiness {
        if self.link.cohort().group == group {
            Readiness::CohortBlocked
        } else {
            Readiness::BackingOff
        }
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.link.set(Readiness::Gone);
    }
}

impl<K> State<K> {
    /// A future has ended. If an add has run its key since, that run was the one it waited for.
    pub(crate) fn end_wait(&mut self, wait: WaitId, now: &mut Now<'_>) {
        let Some(wait) = self.waits.get_mut(wait).filter(|w| w.future.is_some()) else { return };
        let (id, priority) = (self.keys.resolve(wait.key), wait.priority);
        wait.is_fulfilled = true;
        if wait.link.has_subscribers() {
            wait.offer = Offer::Settled;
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
        now: Tick,
    ) -> (WaitId, ParkLink) {
        let mut future = Some(future);
        if !self.is_open() {
            self.discards.extend(future.take());
        }
        let link = ParkLink::new(Cohort { queue: self.serial, group: self.keys.labels(id).group });
        let before = self.keys.extra(id).wait.map(|before| &self.waits[before]);
        let reprieve = before.and_then(|before| before.reprieve);
        let since = before.filter(|before| !before.is_fulfilled).map_or(now, |before| before.since);
        let (key, offer) = (self.keys.handle(id), Offer::Untracked);
        let wait = Wait {
            key,
            priority,
            future,
            link: link.clone(),
            since,
            is_fulfilled: false,
            offer,
            blocked_since: None,
            reprieve,
        };
        (self.waits.add(0, wait), link)
    }

    /// After a failed run: drops the future, and says whether the wait stays for its place in line.
    pub(super) fn keep_place(&mut self, wait: WaitId) -> bool {
        let wait = &mut self.waits[wait];
        self.discards.extend(wait.future.take());
        wait.offer = Offer::Settled;
        wait.link.has_subscribers()
    }

    pub(super) fn discard_wait(&mut self, wait: WaitId) {
        self.settle_offer(wait);
        self.discards.extend(self.waits.remove(wait).map(|wait| Box::new(wait) as Box<dyn Send>));
    }

    /// For a shutdown. The waits stay, since their keys are still owed a run.
    pub(super) fn cancel_futures(&mut self) {
        for id in self.wait_ids() {
            self.settle_offer(id);
            self.tell(id, Readiness::Gone);
            let wait = &mut self.waits[id];
            wait.offer = Offer::Untracked;
            self.discards.extend(wait.future.take());
        }
    }

    /// For a pause. The keys are not told when it ends, because the first to be told would get a free
    /// slot ahead of its betters. They are in line in the order of their offers, and ask as they run.
    pub(super) fn block_all_offers(&mut self, now: &mut Now<'_>) {
        self.wait_ids().into_iter().for_each(|wait| self.review(wait, now));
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

    pub(super) fn end_reprieve(&mut self, wait: WaitId, now: &mut Now<'_>) {
        self.settle_offer(wait);
        self.review(wait, now);
    }

    /// To be called whenever a key starts or ends a run, or its request changes.
    #[inline]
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
            Offer::Untracked => return,
            Offer::Reprieved(of, _) if of == group && is_due && !runs && !self.is_paused => return,
            _ => self.settle_offer(wait),
        }
        let readiness = if runs {
            let wait = &mut self.waits[wait];
            if let Some(since) = wait.blocked_since.take() {
                wait.reprieve =
                    Some(now.get().since(since).saturating_mul(2).max(SHORTEST_REPRIEVE));
            }
            Readiness::CanRun
        } else if !is_due || self.waits[wait].future.is_none() {
            // A key that has failed may be far back in the queue's line, so it has to run first.
            Readiness::BackingOff
        } else if self.is_paused {
            self.waits[wait].blocked_in(group)
        } else if self.order.is_full(group) {
            self.beside_full_group(wait, group, now.get())
        } else {
            self.waits[wait].offer = Offer::Open(group);
            if group != NO_LABEL {
                self.offers.insert((group, wait));
            }
            Readiness::CanRun
        };
        self.tell(wait, readiness);
    }

    fn beside_full_group(&mut self, id: WaitId, group: GroupId, now: Tick) -> Readiness {
        let wait = &mut self.waits[id];
        wait.blocked_since.get_or_insert(now);
        // One key of a group at a time, so that a group which hangs holds up one slot at most.
        if let Some(reprieve) = wait.reprieve.take_if(|_| !self.reprieves.contains(&group)) {
            wait.offer = Offer::Reprieved(group, now.after(reprieve));
            self.reprieves.insert(group);
            self.reminders.insert((now.after(reprieve), Reminder::EndReprieve(id)));
            Readiness::CanRun
        } else {
            wait.blocked_in(group)
        }
    }

    fn settle_offer(&mut self, wait: WaitId) {
        match self.waits[wait].offer {
            Offer::Untracked | Offer::Settled => return,
            Offer::Open(group) => _ = self.offers.remove(&(group, wait)),
            Offer::Reprieved(group, until) => {
                self.reprieves.remove(&group);
                self.reminders.remove(&(until, Reminder::EndReprieve(wait)));
            }
        }
        self.waits[wait].offer = Offer::Settled;
    }

    fn tell(&mut self, wait: WaitId, readiness: Readiness) {
        let wait = &mut self.waits[wait];
        wait.is_fulfilled &= readiness == Readiness::CanRun;
        let wakeups = wait.link.set(readiness);
        self.discards.extend(wakeups.map(|wakeups| Box::new(wakeups) as Box<dyn Send>));
    }

    /// In an order that does not depend on a hash table.
    fn wait_ids(&self) -> Vec<WaitId> {
        let mut ids = Vec::from_iter(self.waits.iter().map(|(id, _)| id));
        ids.sort_unstable();
        ids
    }

    pub(super) fn check_offers(&self) {
        let offers = || self.waits.iter().map(|(id, wait)| (id, wait.offer));
        let open = offers().filter_map(|(id, offer)| match offer {
            Offer::Open(group) if group != NO_LABEL => Some((group, id)),
            _ => None,
        });
        assert_eq!(self.offers, open.collect());
        assert!(self.offers.iter().all(|&(group, _)| !self.order.is_full(group)), "a slot is kept");
        let reprieved = offers().filter(|(_, offer)| matches!(offer, Offer::Reprieved(..))).count();
        assert_eq!(self.reprieves.len(), reprieved);
        assert_eq!(self.reminders.len(), reprieved + self.promotions.len());
    }
}
