//! The count of slots and the line for them. It knows no keys, so a permit needs no key type.
//!
//! The line starts as a plain FIFO. The first demand, cap, failure or parked ticket moves its
//! waiters to a [`Scheduler`] for good, so that a limit which uses none of these pays for none.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use super::Demand;
use super::gauges::Gauges;
use super::report::{Cap, Obstacle, Reason};
use super::scheduler::{Scheduler, ScopeId, Whole};
use super::waiter::Waiter;
use crate::collections::wait_list::{WaitList, WaiterId, Wakeups};
use crate::context::RunLink;
use crate::explain::blocker::{Blocker, Line};
use crate::explain::{Cause, Holdup};
use crate::sync::{Mutex, MutexGuard};

pub(super) struct SharedSlots {
    pub(super) name: Option<Box<str>>,
    slots: Mutex<SlotCounts>,
}

impl SharedSlots {
    pub(super) fn new(name: Option<&str>, limit: usize) -> Self {
        let (whole, gauges) = (Whole { limit, in_use: 0 }, Gauges::new(name));
        let mut slots = SlotCounts { whole, fifo: WaitList::default(), scheduler: None, gauges };
        Gauges::publish(&mut slots);
        Self { name: name.map(Box::from), slots: Mutex::new(slots) }
    }

    /// For whatever leaves the counts as they are.
    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, SlotCounts> {
        self.slots.lock()
    }

    /// Makes a change, and then hands whatever is free to those in line.
    #[inline(always)]
    pub(super) fn change<R>(
        &self,
        wakeups: &mut Wakeups,
        change: impl FnOnce(&mut SlotCounts, &mut Wakeups) -> R,
    ) -> R {
        let mut slots = self.slots.lock();
        let result = change(&mut slots, wakeups);
        if !slots.fifo.is_empty() || slots.scheduler.as_ref().is_some_and(|it| !it.is_at_rest()) {
            slots.hand_out(wakeups);
        }
        // Under the mutex, or a slower thread could overwrite these figures with older ones.
        Gauges::publish(&mut slots);
        result
    }

    /// A change by a caller that holds no other mutex, so that waiters can be woken at once.
    #[inline]
    pub(super) fn change_and_wake<R>(&self, change: impl FnOnce(&mut SlotCounts) -> R) -> R {
        self.change(&mut Wakeups::default(), |slots, _| change(slots))
    }

    /// Has the waiter at `place` follow what a queue says of its key.
    pub(super) fn park(
        self: &Arc<Self>,
        place: WaiterId,
        key_hash: u64,
        link: RunLink,
        wakeups: &mut Wakeups,
    ) {
        let on_change = || Waker::from(Arc::new(FollowLink(Arc::downgrade(self), place)));
        self.change(wakeups, |slots, _| {
            let (scheduler, whole) = slots.schedule();
            scheduler.park(place, key_hash, link, on_change, whole);
        });
    }

    /// For a future that waits at `place`.
    pub(super) fn blocker(self: &Arc<Self>, place: WaiterId, needs_a_run: bool) -> Blocker {
        Blocker::Line { line: Arc::<Self>::downgrade(self), place, needs_a_run }
    }
}

impl Line for SharedSlots {
    fn holdup(&self, place: WaiterId) -> Option<Holdup> {
        let slots = self.lock();
        let ((reason, ahead), waiting) = (slots.explain(place)?, slots.waiting());
        drop(slots);
        Some(reason.into_holdup(self.name.as_deref(), ahead + 1, waiting))
    }

    fn cause(&self, place: WaiterId) -> Option<Cause> {
        Some(self.lock().cause(place)?.0)
    }
}

struct FollowLink(Weak<SharedSlots>, WaiterId);

impl Wake for FollowLink {
    fn wake(self: Arc<Self>) {
        let Some(shared) = self.0.upgrade() else { return };
        shared.change_and_wake(|slots| {
            let (scheduler, whole) = slots.schedule();
            scheduler.follow_link(self.1, whole);
        });
    }
}

/// A place that neither the FIFO nor the scheduler knows has had one plain slot set aside.
pub(super) struct SlotCounts {
    pub(super) whole: Whole,
    /// Empty while a slot is free, and once there is a scheduler.
    fifo: WaitList<Waiter>,
    pub(super) scheduler: Option<Box<Scheduler>>,
    #[cfg_attr(not(feature = "metrics"), expect(dead_code))]
    pub(super) gauges: Option<Box<Gauges>>,
}

/// What a holder has: the scheduler's entry for its demand, or `None` for one plain slot.
pub(super) type Grant = Option<WaiterId>;

pub(super) enum Answer {
    Granted(Grant),
    InLine(WaiterId),
    Refused,
}

impl SlotCounts {
    /// The scheduler, which is made now if there is none.
    pub(super) fn schedule(&mut self) -> (&mut Scheduler, &mut Whole) {
        let scheduler = self.scheduler.get_or_insert_with(|| {
            let mut scheduler = Box::new(Scheduler::new(self.fifo.unused_id()));
            while let Some((place, _)) = self.fifo.front() {
                let waiter = self.fifo.pop_front().expect("the line has a front");
                scheduler.join(place, &Demand::new(), waiter);
            }
            scheduler.settle(self.whole);
            scheduler
        });
        (scheduler, &mut self.whole)
    }

    pub(super) fn waiting(&self) -> usize {
        self.scheduler.as_ref().map_or(self.fifo.len(), |scheduler| scheduler.waiting.len())
    }

    pub(super) fn set_limit(&mut self, limit: usize) {
        let old = std::mem::replace(&mut self.whole.limit, limit);
        if let Some(scheduler) = &mut self.scheduler {
            scheduler.limit_changed(old, limit);
        }
    }

    /// Takes one plain slot if it is free, and that overtakes nobody.
    #[inline]
    pub(super) fn try_take(&mut self) -> bool {
        let free = self.whole.in_use < self.whole.limit as u128
            && self.scheduler.as_mut().is_none_or(|scheduler| scheduler.let_plain_pass());
        if free {
            self.whole.in_use += 1;
        }
        free
    }

    /// A newcomer asks for a demand, or for one plain slot. It may wait if there is a `waiter`.
    #[inline(always)]
    pub(super) fn ask(
        &mut self,
        demand: Option<&Demand>,
        waiter: impl FnOnce() -> Option<Waiter>,
        wakeups: &mut Wakeups,
    ) -> Answer {
        if demand.is_none() && self.try_take() {
            Answer::Granted(None)
        } else if demand.is_none() && self.scheduler.is_none() {
            waiter().map_or(Answer::Refused, |waiter| Answer::InLine(self.fifo.push_back(waiter)))
        } else {
            self.ask_scheduler(demand, waiter(), wakeups)
        }
    }

    #[inline(never)]
    fn ask_scheduler(
        &mut self,
        demand: Option<&Demand>,
        waiter: Option<Waiter>,
        wakeups: &mut Wakeups,
    ) -> Answer {
        let plain = Demand::new();
        let demand = demand.unwrap_or(&plain);
        let (scheduler, whole) = self.schedule();
        if waiter.is_none() && !scheduler.would_pass(demand, *whole) {
            return Answer::Refused;
        }
        // Its waker is stored only if it has to wait, so that no call wakes its own caller.
        let place = scheduler.new_place();
        scheduler.join(place, demand, Waiter::key());
        scheduler.hand_out(whole, wakeups);
        match (scheduler.claim(place), waiter) {
            (Some(grant), waiter) => {
                // A waker is dropped by waking it, which happens outside the mutex.
                waiter.into_iter().for_each(|mut waiter| waiter.wake(wakeups));
                Answer::Granted(grant)
            }
            (None, Some(waiter)) => {
                *scheduler.waiter(place).expect("it has no slot") = waiter;
                Answer::InLine(place)
            }
            (None, None) => {
                scheduler.leave(place, whole);
                Answer::Refused
            }
        }
    }

    /// A waiter asks again, and claims its slot if one has been set aside.
    #[inline]
    pub(super) fn ask_again(
        &mut self,
        place: WaiterId,
        demand: Option<&Demand>,
        wakeups: &mut Wakeups,
    ) -> Option<Grant> {
        if demand.is_none() && self.scheduler.is_none() {
            return self.fifo.get_mut(place).is_none().then_some(None);
        }
        self.ask_scheduler_again(place, demand, wakeups)
    }

    #[inline(never)]
    fn ask_scheduler_again(
        &mut self,
        place: WaiterId,
        demand: Option<&Demand>,
        wakeups: &mut Wakeups,
    ) -> Option<Grant> {
        let (scheduler, whole) = self.schedule();
        scheduler.ask_again(place, demand.unwrap_or(&Demand::new()), whole);
        scheduler.hand_out(whole, wakeups);
        scheduler.claim(place)
    }

    /// Counts an operation that is in flight, whatever the caps say.
    pub(super) fn adopt(&mut self, demand: Option<&Demand>) -> Grant {
        let Some(demand) = demand else {
            self.whole.in_use += 1;
            return None;
        };
        let (scheduler, whole) = self.schedule();
        Some(scheduler.adopt(demand, whole))
    }

    #[inline]
    pub(super) fn give_back(&mut self, grant: Grant) {
        match grant {
            None => self.whole.in_use -= 1,
            Some(entry) => drop(self.leave(entry)),
        }
    }

    /// `None` once a slot has been set aside for the place, or it has been given up.
    #[inline]
    pub(super) fn waiter(&mut self, place: WaiterId) -> Option<&mut Waiter> {
        match &mut self.scheduler {
            Some(scheduler) => scheduler.waiter(place),
            None => self.fifo.get_mut(place),
        }
    }

    /// Gives up a place, or the slot that was set aside for it.
    pub(super) fn leave(&mut self, place: WaiterId) -> Option<Waiter> {
        if let Some(scheduler) = &mut self.scheduler {
            return Some(scheduler.leave(place, &mut self.whole));
        }
        let waiter = self.fifo.remove(place);
        self.whole.in_use -= u128::from(waiter.is_none());
        waiter
    }

    /// As [`leave`](Self::leave), and resolves the waiter's tickets.
    pub(super) fn dismiss(&mut self, place: WaiterId, wakeups: &mut Wakeups) {
        if let Some(mut waiter) = self.leave(place) {
            waiter.wake(wakeups);
        }
    }

    /// A key with no ticket asks again. Says whether its queue had still kept its place.
    #[cold]
    pub(super) fn reclaim(&mut self, place: WaiterId, gets_ticket: bool) -> bool {
        let (scheduler, whole) = self.schedule();
        let is_kept = !scheduler.is_abandoned(place);
        if !is_kept {
            scheduler.leave(place, whole);
        } else if gets_ticket {
            scheduler.note_ticket(place);
        }
        is_kept
    }

    /// Whether the key at this place has left with its queue's wait, and is only still named.
    pub(super) fn is_abandoned(&self, place: WaiterId) -> bool {
        self.scheduler.as_ref().is_some_and(|scheduler| scheduler.is_abandoned(place))
    }

    fn hand_out(&mut self, wakeups: &mut Wakeups) {
        if let Some(scheduler) = &mut self.scheduler {
            return scheduler.hand_out(&mut self.whole, wakeups);
        }
        while !self.fifo.is_empty() && self.try_take() {
            if let Some(mut waiter) = self.fifo.pop_front() {
                waiter.wake(wakeups);
            }
        }
    }

    /// What holds a waiter up, and at which scope.
    pub(super) fn cause(&mut self, place: WaiterId) -> Option<(Cause, Option<ScopeId>)> {
        match &self.scheduler {
            Some(scheduler) => scheduler.cause(place, self.whole),
            None => self.fifo.get_mut(place).is_some().then(|| (self.fifo_reason().cause(), None)),
        }
    }

    /// Why a waiter waits, and how many are ahead of it.
    fn explain(&self, place: WaiterId) -> Option<(Reason<Cap>, usize)> {
        match &self.scheduler {
            Some(scheduler) => scheduler.explain(place, self.whole),
            None => Some((self.fifo_reason(), self.fifo.ahead_of(place)?)),
        }
    }

    fn fifo_reason(&self) -> Reason<Cap> {
        let Whole { limit, in_use } = self.whole;
        let obstacle = if limit == 0 { Obstacle::TooLarge } else { Obstacle::Full };
        Reason::At(obstacle, Cap::whole(limit, in_use, 1))
    }

    /// Returns how many keys wait, and how much is in use as plain slots with no entry.
    pub(super) fn check_invariants(&self) -> (usize, u128) {
        let Whole { limit, in_use } = self.whole;
        assert!(self.fifo.is_empty() || in_use >= limit as u128, "a free slot is awaited");
        let Some(scheduler) = &self.scheduler else {
            return (self.fifo.iter().filter(|waiter| waiter.is_key()).count(), in_use);
        };
        assert!(self.fifo.is_empty(), "there are two lines");
        let (keys, scheduled) = scheduler.check_invariants(self.whole);
        (keys, in_use.checked_sub(scheduled).expect("a demand is not counted"))
    }
}
