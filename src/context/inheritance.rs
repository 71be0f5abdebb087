//! Priority inheritance: a run that is in somebody's way goes at that one's priority.
//!
//! A lock and a group are served in their own order. Without this, a `High` key would wait for a `Low`
//! holder that stands behind a whole resync at a throttle.
//!
//! Only the oldest holder inherits, and the next takes over when it leaves. If all holders of a semaphore did,
//! the waiter would get its permit from the first, and then find the rest ahead of it at the throttle.

use std::collections::BTreeMap;
use std::panic::{RefUnwindSafe, UnwindSafe};

use super::link::{Loan, RunLink, Status};
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::pace::priority::Priority;

/// The runs that hold or await one thing. It runs no user code, so it may be used under any mutex.
#[derive(Default)]
pub(crate) struct Inheritance {
    /// By age.
    holders: BTreeMap<u64, RunLink>,
    waiters: BTreeMap<WaiterId, (RunLink, Priority)>,
    /// How many wait at each priority.
    waiting: [usize; 3],
    loan: Option<Loan>,
}

// No panic can leave it half changed, and the locks that contain it are unwind safe.
impl UnwindSafe for Inheritance {}
impl RefUnwindSafe for Inheritance {}

/// # For a lock, whose waiters are runs too
impl Inheritance {
    /// Adds a claim, or brings it up to date. A waiter passes on what it has inherited itself.
    pub(crate) fn note_claim(
        &mut self,
        place: WaiterId,
        run: RunLink,
        is_waiting: bool,
        wakeups: &mut Wakeups,
    ) {
        self.end_claim(place);
        if is_waiting {
            let priority = run.standing().priority;
            self.waiting[priority as usize] += 1;
            self.waiters.insert(place, (run, priority));
        } else {
            self.add_holder(place.get(), run);
        }
        self.pass_on(wakeups);
    }

    pub(crate) fn newest_waiter(&self) -> Option<WaiterId> {
        self.waiters.keys().next_back().copied()
    }

    /// For a waiter that has been handed the lock. The caller has to `pass_on`.
    pub(crate) fn grant(&mut self, place: WaiterId) {
        if let Some((run, priority)) = self.waiters.remove(&place) {
            self.waiting[priority as usize] -= 1;
            self.add_holder(place.get(), run);
        }
    }

    /// The caller has to `pass_on`.
    pub(crate) fn end_claim(&mut self, place: WaiterId) {
        self.grant(place);
        self.remove_holder(place.get());
    }

    /// Lends the highest of the waiters' priorities.
    pub(crate) fn pass_on(&mut self, wakeups: &mut Wakeups) {
        self.lend(Priority::highest(self.waiting.map(|waiters| waiters > 0)), wakeups);
    }
}

impl Inheritance {
    pub(crate) fn add_holder(&mut self, age: u64, run: RunLink) {
        self.holders.insert(age, run);
    }

    pub(crate) fn remove_holder(&mut self, age: u64) {
        self.holders.remove(&age);
    }

    pub(crate) fn has_holders(&self) -> bool {
        !self.holders.is_empty()
    }

    /// Lends `priority` to the oldest holder, in place of any earlier loan.
    pub(crate) fn lend(&mut self, priority: Option<Priority>, wakeups: &mut Wakeups) {
        // A guard or a permit may have outlived its run, which then must not keep the loan from the others.
        while let Some(oldest) = priority.and(self.holders.first_entry()) {
            if oldest.get().status() != Status::Gone {
                break;
            }
            oldest.remove();
        }
        // The old loan ends after the new one has begun, so one that stays the same wakes nobody.
        let heir = self.holders.values().next().zip(priority);
        self.loan = heir.map(|(run, priority)| run.lend_priority(priority, wakeups));
    }
}
