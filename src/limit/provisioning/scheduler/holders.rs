//! The slots that are held. The scheduler only counts them, and each holder keeps its own grant.

use super::caps::{Charges, Grant, Needs};
use super::state::Scheduler;
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::limit::provisioning::demand::Demand;

impl Scheduler {
    #[inline]
    pub(crate) fn try_take_permit(&mut self) -> bool {
        let is_taken = self.try_take();
        self.permits += usize::from(is_taken);
        is_taken
    }

    #[inline]
    pub(crate) fn give_back_permit(&mut self) {
        self.permits -= 1;
        self.give_back(&None);
    }

    /// Whether a permit that waits is kept out by named holders and the settings alone, so that the end
    /// of no other permit would let it in.
    pub(crate) fn needs_a_run(&self) -> bool {
        let whole = &self.classes.caps.whole;
        let named = whole.in_use - self.permits as u128;
        self.permits == 0 || named >= whole.limit as u128 || self.is_halted()
    }

    #[inline]
    pub(crate) fn give_back(&mut self, grant: &Grant) {
        match grant {
            None => self.classes.caps.whole.in_use -= 1,
            Some(needs) => self.give_back_needs(needs),
        }
    }

    #[inline(never)]
    fn give_back_needs(&mut self, needs: &Needs) {
        self.activations.note_release(&self.classes, needs);
        self.classes.count_use(needs, false);
        self.classes.caps.free(needs);
    }

    /// Counts an operation that is in flight, even past the caps. If the key had a waiter, that is
    /// removed, and its demand applies unless `demand` is given.
    pub(crate) fn adopt(
        &mut self,
        waiter_id: Option<WaiterId>,
        demand: Option<&Demand>,
        wakeups: &mut Wakeups,
    ) -> Grant {
        let waiter = waiter_id.and_then(|waiter_id| self.find(waiter_id));
        let needs = match (demand, waiter) {
            (None, Some(at)) => self.classes.caps.name_again(&self.waiters[at].needs),
            _ => self.classes.resolve(demand.unwrap_or(Demand::PLAIN)),
        };
        // Before the waiter leaves, so that its scope's activation goes on.
        self.count_adopted(&needs);
        if let Some(at) = waiter {
            self.leave(at).wake(wakeups);
        }
        needs.into_grant()
    }

    /// A holder states its demand. It counts from now on in the scopes of each kind that it had not
    /// named, and with the stated weight if it had one plain slot.
    pub(crate) fn restate(&mut self, grant: &mut Grant, demand: &Demand) {
        let caps = &mut self.classes.caps;
        let known = grant.as_ref().map_or(&[][..], |needs| &needs.charges);
        let is_new = |kind| known.iter().all(|charge| caps.kinds[charge.kind].name != kind);
        let scopes = Vec::from_iter(demand.scopes.iter().filter(|it| is_new(it.0)).cloned());
        if grant.is_some() && scopes.is_empty() {
            return;
        }
        let weight = if grant.is_some() { 0 } else { demand.weight };
        caps.whole.in_use -= u128::from(grant.is_none());
        let mut needs = self.classes.resolve(&Demand { scopes, weight, priority: None });
        self.count_adopted(&needs);
        if let Some(old) = grant.take() {
            let charges = [&*old.charges, &*needs.charges].concat();
            needs = Needs { charges: Charges::new(charges.into_iter()), weight: old.weight };
        }
        *grant = needs.into_grant();
    }

    fn count_adopted(&mut self, needs: &Needs) {
        self.classes.count_use(needs, true);
        self.activations.note_adoption(&mut self.classes, needs);
    }
}
