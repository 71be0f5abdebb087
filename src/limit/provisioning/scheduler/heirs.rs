//! The runs that hold a slot inherit the standing of those who wait for one.

use std::num::NonZeroU64;

use super::state::Scheduler;
use crate::collections::wait_list::Wakeups;
use crate::context::RunLink;

/// Names one run's hold on one slot. A later one has a higher name.
#[derive(Clone, Copy)]
pub(crate) struct HeirId(NonZeroU64);

impl Scheduler {
    pub(crate) fn add_heir(&mut self, run: RunLink) -> HeirId {
        self.last_heir = self.last_heir.saturating_add(1);
        self.heirs.insert(self.last_heir.get(), run);
        HeirId(self.last_heir)
    }

    /// It may have been removed before.
    #[inline(never)]
    pub(crate) fn remove_heir(&mut self, heir: HeirId) {
        self.heirs.remove(heir.0.get());
    }

    #[inline]
    pub(crate) fn has_heirs(&self) -> bool {
        !self.heirs.is_empty()
    }

    #[inline(never)]
    pub(crate) fn lend_to_heir(&mut self, wakeups: &mut Wakeups) {
        self.heirs.lend(self.backlogs.lenders(), wakeups);
    }
}
