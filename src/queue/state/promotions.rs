//! A resync borrows no priority. A key that it brings forward runs at the resync's priority, and is
//! promoted to its own at the time that it was due.

use super::State;
use super::records::{Promotion, Reminder};
use crate::Priority;
use crate::queue::store::Id;
use crate::time::Tick;

impl<K> State<K> {
    /// Replaces any promotion that the key has.
    pub(super) fn promote_later(&mut self, id: Id, at: Tick, to: Priority) {
        self.take_promotion(id);
        let promotion = self.promotions.add(0, Promotion { key: self.keys.handle(id), at, to });
        self.remind(at, Reminder::Promote(promotion));
        self.keys.edit_extra(id, |extra| extra.promotion = Some(promotion));
    }

    #[inline(always)]
    pub(super) fn take_promotion(&mut self, id: Id) -> Option<Promotion> {
        if self.promotions.is_empty() { None } else { self.find_and_take_promotion(id) }
    }

    fn find_and_take_promotion(&mut self, id: Id) -> Option<Promotion> {
        let promotion = self.keys.extra(id).promotion?;
        self.keys.edit_extra(id, |extra| extra.promotion = None);
        let taken = self.promotions.remove(promotion)?;
        self.reminders.remove(&(taken.at, Reminder::Promote(promotion)));
        Some(taken)
    }

    #[inline(always)]
    pub(super) fn promote_now(&mut self, id: Id) {
        let Some(Promotion { to, .. }) = self.take_promotion(id) else { return };
        match self.keys[id].run() {
            Some(run) => {
                let run = self.keys.run_mut(run);
                run.priority = run.priority.max(to);
            }
            None => self.raise_priority(id, to),
        }
    }
}
