//! Catching up with the clock: the timers and reminders that have run out since the last step.
//!
//! A step begins with this, so that the order of keys does not depend on whether a getter was there to see
//! them come due. There are two exceptions. They keep that order, up to which of two tenants that have had the
//! same time goes first:
//!
//! - A step whose result no timer could change leaves them to the next, and so needs no reading of the clock.
//! - One step fires a bounded number, and may leave the queue *behind*. A key that is added meanwhile gets a
//!   timer for the present moment, which puts it after the rest. A key is handed out meanwhile only if
//!   none of the rest could overtake it. Any other step waits until the queue has caught up.

use super::State;
use super::now::Now;
use super::records::Reminder;
use crate::Priority;
use crate::queue::store::{Id, Location, NO_SEQ, RunId};
use crate::time::Tick;

/// How many timers and reminders are fired in one hold of the mutex. The models reach it with a few keys.
const MOST_IN_A_STEP: usize = if cfg!(test) { 2 } else { 512 };

impl<K> State<K> {
    /// Whether `catch_up` could have anything to do.
    #[inline(always)]
    pub(crate) fn has_deadlines(&self) -> bool {
        self.needs_upkeep || self.keys.first_timer().is_some()
    }

    pub(super) fn remind(&mut self, at: Tick, reminder: Reminder) {
        self.reminders.insert((at, reminder));
        self.needs_upkeep = true;
    }

    #[inline(always)]
    pub(crate) fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Whether adds, hand-outs and the ends of runs may go on while the queue is behind. A debounce would
    /// push back a timer that has run out, and a woken run could take the worker that is due to one.
    pub(crate) fn may_lag(&self) -> bool {
        self.settings.debounce.is_none() && !self.has_stalled_runs()
    }

    /// Whether `start` comes to the same without `catch_up`.
    #[inline(always)]
    pub(crate) fn can_start_untimed(&self) -> bool {
        !self.needs_upkeep && self.no_timer_can_overtake()
    }

    /// Whether a `done` comes to the same without `catch_up`.
    #[inline(always)]
    pub(crate) fn can_finish_untimed(&self, run: RunId) -> bool {
        !self.needs_upkeep && !self.settings.has_labels && self.key_if_plain(run).is_some()
    }

    /// Whether a key is queued that would still be next if every timer ran out.
    #[inline(always)]
    pub(super) fn no_timer_can_overtake(&self) -> bool {
        !(self.settings.has_labels | self.is_contested)
            && self.keys.first_timer().is_none_or(|(due, _)| self.last_overtaker < due)
            && self.keys.has_uncontested()
    }

    #[inline(always)]
    pub(crate) fn catch_up(&mut self, now: &mut Now<'_>) {
        self.latest = now.get_no_earlier_than(self.latest);
        if self.needs_upkeep {
            self.do_upkeep();
        }
        if self.next_deadline() <= self.latest {
            self.is_behind = self.fire_some(now);
            self.needs_upkeep |= self.is_behind;
        }
    }

    #[inline]
    fn next_deadline(&self) -> Tick {
        let timer = self.keys.first_timer().map_or(Tick::NEVER, |(due, _)| due);
        self.reminders.first().map_or(timer, |&(at, _)| at.min(timer))
    }

    #[inline(always)]
    fn do_upkeep(&mut self) {
        if self.settings.has_tenants {
            self.order.advance_to(self.latest);
        }
        if self.tombstones.has_reviews() {
            self.tombstones.review(self.latest, &mut self.discards);
        }
        self.is_behind = false;
        // Observers and a meter need the times of all steps to be in order.
        self.needs_upkeep = self.is_observed
            || self.meter.is_some()
            || self.tombstones.has_reviews()
            || !self.reminders.is_empty();
    }

    /// Fires them in their order, a timer before a reminder of the same time. Says whether more have run out.
    #[inline(never)]
    fn fire_some(&mut self, now: &mut Now<'_>) -> bool {
        for _ in 0..MOST_IN_A_STEP {
            let next = self.next_deadline();
            match (self.keys.first_timer(), self.reminders.first()) {
                _ if now.get() < next => return false,
                (Some((due, id)), _) if due == next => {
                    self.come_due(id, due, now);
                    self.update_link(id, now);
                }
                (_, Some(&(_, Reminder::Promote(promotion)))) => {
                    self.promote_now(self.keys.resolve(self.promotions[promotion].key));
                }
                (_, Some(&(_, Reminder::EndGrace(wait)))) => self.end_grace(wait, now),
                (_, None) => return false,
            }
        }
        self.next_deadline() <= now.get()
    }

    #[inline]
    pub(super) fn set_timer(&mut self, id: Id, due: Tick) {
        self.keys.set_timer(id, due);
        self.record_if_overtaker(id);
    }

    /// To be called whenever a key that may be on a timer gets another priority or sequence number.
    #[inline]
    pub(super) fn record_if_overtaker(&mut self, id: Id) {
        if let Some(due) = self.timer_of_overtaker(id) {
            self.last_overtaker = due.max(self.last_overtaker);
        }
    }

    /// A `Low` key can overtake too, once it has been passed over often enough.
    #[inline]
    fn timer_of_overtaker(&self, id: Id) -> Option<Tick> {
        let entry = &self.keys[id];
        let is_overtaker = entry.priority != Priority::Normal || entry.seq != NO_SEQ;
        (is_overtaker && entry.location() == Location::Timer).then(|| self.keys.timer(id))?
    }

    pub(super) fn check_overtakers(&self) {
        let last = self.keys.iter().filter_map(|(id, _)| self.timer_of_overtaker(id)).max();
        assert!(last <= Some(self.last_overtaker), "a timer's key could be passed over");
    }
}
