//! Inheritance: a run that is in somebody's way waits with that one's priority, and in its tenant's turn.
//!
//! A lock and a group are served in their own order. Without this, a `High` key or a quiet tenant would wait
//! for a holder that stands behind a whole resync at a throttle.
//!
//! Only the oldest holder inherits, and the next takes over when it leaves. If all holders of a semaphore did,
//! the waiter would get its permit from the first, and then find the rest ahead of it at the throttle.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::panic::{RefUnwindSafe, UnwindSafe};

use super::link::{Loan, ParkedClaim, RunLink, Status};
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::pace::rank::{Lenders, Standing};

/// The runs that hold one thing. It runs no user code, so it may be used under any mutex.
#[derive(Default)]
pub(crate) struct Heirs {
    /// By age.
    holders: BTreeMap<u64, RunLink>,
    /// With the age of its holder.
    loan: Option<(u64, Loan)>,
}

impl Heirs {
    pub(crate) fn insert(&mut self, age: u64, run: RunLink) {
        self.holders.insert(age, run);
    }

    pub(crate) fn get(&self, age: u64) -> Option<&RunLink> {
        self.holders.get(&age)
    }

    pub(crate) fn remove(&mut self, age: u64) {
        self.holders.remove(&age);
        self.loan.take_if(|(heir, _)| *heir == age);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.holders.is_empty()
    }

    /// Lends the best standing of `lenders` to the oldest holder, in place of any earlier loan.
    pub(crate) fn lend(&mut self, lenders: &Lenders, wakeups: &mut Wakeups) {
        if lenders.is_empty() {
            return self.end_loan();
        }
        // A guard or a permit may have outlived its run, which then must not keep the loan from the others.
        while let Some(gone) =
            self.holders.first_entry().filter(|it| it.get().status() == Status::Gone)
        {
            gone.remove();
        }
        let Some((&age, heir)) = self.holders.first_key_value() else { return self.end_loan() };
        let standing = lenders.best_for(heir.origin().standing);
        if !standing.is_better_than(heir.origin().standing) {
            return self.end_loan();
        }
        if self.loan.as_ref().is_none_or(|(at, loan)| (*at, loan.standing()) != (age, standing)) {
            // The old loan ends after the new one has begun, so a worse one wakes nobody.
            self.loan = Some((age, heir.lend(standing, wakeups)));
        }
    }

    pub(crate) fn end_loan(&mut self) {
        self.loan = None;
    }
}

/// The runs that hold or await one key of a lock.
#[derive(Default)]
pub(crate) struct LockClaims {
    heirs: Heirs,
    waiters: BTreeMap<WaiterId, (RunLink, Standing)>,
    lenders: Lenders,
}

// No panic can leave it half changed, and the locks that contain it are unwind safe.
impl UnwindSafe for LockClaims {}
impl RefUnwindSafe for LockClaims {}

impl LockClaims {
    /// Adds a claim, or brings it up to date. A waiter passes on what it has inherited itself.
    pub(crate) fn note(
        &mut self,
        place: WaiterId,
        run: RunLink,
        is_waiting: bool,
        wakeups: &mut Wakeups,
    ) {
        if !self.waiters.is_empty() && self.take_waiter(place).is_none() {
            self.alert_next_run(place, &run, is_waiting, wakeups);
        }
        if is_waiting {
            if let Some(parked) = run.parked_address() {
                run.set_parked_claim(self.claim_of(parked));
            }
            let standing = run.standing();
            self.lenders.insert(standing);
            self.waiters.insert(place, (run, standing));
        } else {
            self.heirs.insert(place.get(), run);
        }
        self.pass_on(wakeups);
    }

    /// For a waiter that has been handed the lock. It need not be a run. The caller has to `pass_on`.
    pub(crate) fn grant(&mut self, place: WaiterId) {
        if let Some(run) = self.take_waiter(place) {
            self.heirs.insert(place.get(), run);
        }
    }

    /// The caller has to `pass_on`.
    pub(crate) fn end(&mut self, place: WaiterId) {
        self.take_waiter(place);
        self.heirs.remove(place.get());
    }

    pub(crate) fn pass_on(&mut self, wakeups: &mut Wakeups) {
        self.heirs.lend(&self.lenders, wakeups);
    }

    #[cold]
    fn claim_of(&self, link: usize) -> Option<ParkedClaim> {
        if self.heirs.holders.values().any(|holder| holder.address() == link) {
            return Some(ParkedClaim::Holds);
        }
        let waits = self.waiters.values().any(|(waiter, _)| waiter.address() == link);
        waits.then_some(ParkedClaim::Waits)
    }

    /// A claim is noted a moment after it is made. If it is a parked future's, its key's run may have queued behind it
    /// meanwhile, and has to look again.
    #[cold]
    #[inline(never)]
    fn alert_next_run(
        &self,
        place: WaiterId,
        link: &RunLink,
        is_waiting: bool,
        wakeups: &mut Wakeups,
    ) {
        if self.heirs.get(place.get()).is_some() {
            return;
        }
        let first = if is_waiting { Bound::Excluded(place) } else { Bound::Unbounded };
        for (_, (run, _)) in self.waiters.range((first, Bound::Unbounded)) {
            if run.parked_address() == Some(link.address()) {
                run.poll_waits_again(wakeups);
            }
        }
    }

    fn take_waiter(&mut self, place: WaiterId) -> Option<RunLink> {
        let (run, standing) = self.waiters.remove(&place)?;
        self.lenders.remove(standing);
        Some(run)
    }
}
