//! What a limit knows of a holder's runs.
//!
//! A run that was admitted may take any time to reach the backend, so no listing says anything
//! about its slot until it has ended. Its end is stamped by a waker, which cannot reach the keys.
//! Until that waker has run, the run counts as alive, so a listing that races the end of a run
//! frees nothing.

use std::sync::{Arc, Weak};
use std::task::Wake;
use std::time::Duration;

use super::scheduler::{HeirId, Scheduler};
use super::slots::SharedSlots;
use crate::collections::wait_list::Wakeups;
use crate::context::{Hold, RunLink, Subscription};
use crate::limit::registry::Stamp;
use crate::sync::Mutex;
use crate::time::Clock;

/// The limit's clock, and the start of its latest listing.
pub(super) struct Timeline {
    pub(super) clock: Clock,
    pub(super) latest_listing: Mutex<Stamp>,
}

#[derive(Default)]
pub(super) struct Runs {
    /// Puts the key's next run ahead of its queue's backlog.
    hold: Option<Hold>,
    /// The runs that have asked and may have ended since anybody last did. Queues can share a name.
    asked: Vec<(Arc<RunEnd>, Subscription)>,
}

struct RunEnd {
    run: RunLink,
    timeline: Arc<Timeline>,
    slots: Weak<SharedSlots>,
    heir: HeirId,
    at: Mutex<Option<Stamp>>,
}

impl Wake for RunEnd {
    fn wake(self: Arc<Self>) {
        self.note_if_ended(&mut Wakeups::default());
    }
}

impl RunEnd {
    fn note_if_ended(&self, wakeups: &mut Wakeups) {
        if self.run.status().has_run_ended() {
            let now = self.timeline.latest_listing.lock().later(self.timeline.clock.now());
            self.at.lock().get_or_insert(now);
            if let Some(slots) = self.slots.upgrade() {
                slots.change_heirs(wakeups, |scheduler| scheduler.remove_heir(self.heir));
            }
        }
    }
}

impl Runs {
    /// Notes that this run has been admitted.
    #[inline(never)]
    pub(super) fn admit(
        &mut self,
        run: &RunLink,
        timeline: &Arc<Timeline>,
        slots: &Arc<SharedSlots>,
        wakeups: &mut Wakeups,
    ) {
        // Asking protects the slot for longer than the end of an earlier run does.
        self.asked.retain(|(end, _)| end.at.lock().is_none());
        if self.asked.iter().any(|(end, _)| end.run.is(run)) {
            return;
        }
        self.hold = Some(run.hold());
        let heir = slots.change_heirs(wakeups, |scheduler| scheduler.add_heir(run.clone()));
        let (timeline, slots) = (timeline.clone(), Arc::downgrade(slots));
        let end = RunEnd { run: run.clone(), timeline, slots, heir, at: Mutex::new(None) };
        let end = Arc::new(end);
        self.asked.reserve_exact(1);
        self.asked.push((end.clone(), run.watch(end.clone().into())));
        // Checked after subscribing, so that an end in between is not missed. A parked future can
        // ask too, and its run has already ended.
        end.note_if_ended(wakeups);
    }

    /// For a slot that is given up, perhaps while its runs go on.
    #[inline(never)]
    pub(super) fn release(&self, scheduler: &mut Scheduler) {
        self.asked.iter().for_each(|(end, _)| scheduler.remove_heir(end.heir));
    }

    /// Notes that a run has found the slot held. That is no request for it, and the run may be that
    /// of another key, so it does not displace a run that was admitted.
    pub(super) fn look(&mut self, run: &RunLink) {
        if self.asked.is_empty() {
            self.hold = Some(run.hold());
        }
    }

    /// Whether every run that asked had ended at least `grace` before `listing` began.
    pub(super) fn ended_before(&self, listing: Stamp, grace: Duration) -> bool {
        self.asked
            .iter()
            .all(|(end, _)| end.at.lock().is_some_and(|at| at.precedes(listing, grace)))
    }
}
