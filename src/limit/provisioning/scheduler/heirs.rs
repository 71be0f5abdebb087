//! The runs that hold a slot inherit the priority of those who wait for one.

use std::num::NonZeroU64;

use super::Scheduler;
use crate::collections::wait_list::Wakeups;
use crate::context::RunLink;

/// Names one run's hold on one slot. A later one has a higher name.
#[derive(Clone, Copy)]
pub(crate) struct HeirId(NonZeroU64);

impl Scheduler {
    pub(crate) fn add_heir(&mut self, run: RunLink) -> HeirId {
        self.last_heir = self.last_heir.saturating_add(1);
        self.heirs.add_holder(self.last_heir.get(), run);
        HeirId(self.last_heir)
    }

    /// It may have been removed before.
    #[inline(never)]
    pub(crate) fn remove_heir(&mut self, heir: HeirId, wakeups: &mut Wakeups) {
        self.heirs.remove_holder(heir.0.get());
        self.lend_to_heir(wakeups);
    }

    #[inline]
    pub(crate) fn has_heirs(&self) -> bool {
        self.heirs.has_holders()
    }

    #[inline(never)]
    pub(crate) fn lend_to_heir(&mut self, wakeups: &mut Wakeups) {
        self.heirs.lend(self.roll.highest_priority(), wakeups);
    }
}
