//! The bound on how long a tenant waits, whatever it has been charged.
//!
//! Shares alone can starve. A hung run uses up its tenant's share for ever, and a rival that waits for a slot
//! is never charged. So the rotation looks at every tenant now and then. One that has gone without for far
//! longer than its share explains is *overdue*, and goes first once. It is charged for that as usual.
//!
//! Runs that hang must not come to fill the workers this way. So of the tenants that already have a worker,
//! only one at a time gets an extra one. While that hangs too, the bound holds only for tenants with none.

use std::time::Duration;

use super::{Need, Rotation, Share};
use crate::Priority;
use crate::queue::store::{NO_LABEL, TenantId};
use crate::time::nanos;

/// The time between two looks, and the shortest wait that is overdue.
const PERIOD: Duration = Duration::from_secs(120);
/// Nor is a wait overdue before every tenant could have had its share of so many runs like this one's.
const ROUNDS: u128 = 4;

/// How long a tenant has gone without.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Age {
    #[default]
    Served,
    /// Since the look at this time of the rotation's clock.
    Waiting(u64),
    Overdue(u64),
}

impl Age {
    fn overdue_since(self) -> Option<u64> {
        if let Self::Overdue(since) = self { Some(since) } else { None }
    }
}

/// A worker that an overdue tenant has been given beside those that it `had`.
#[derive(Clone, Copy)]
pub(super) struct ExtraWorker {
    tenant: TenantId,
    had: u64,
}

impl Share {
    fn wants(&self, need: Need) -> bool {
        match need {
            Need::NewKey => self.queues > 0,
            Need::WokenRun => !self.woken.is_empty(),
        }
    }

    fn competes(&self) -> bool {
        self.usage.workers() > 0 || Need::ALL.into_iter().any(|need| self.wants(need))
    }

    /// In nanoseconds. `all` is the weight of every tenant that competes.
    fn patience(&self, weight: u32, all: u64) -> u128 {
        let round = self.usage.estimate().as_nanos() * u128::from(all) / u128::from(weight.max(1));
        (ROUNDS * round).max(PERIOD.as_nanos())
    }
}

impl Rotation {
    #[inline]
    pub(in crate::queue::state::order) fn is_aging_due(&self) -> bool {
        self.clock - self.aged_at >= nanos(PERIOD)
    }

    /// Finds the overdue tenants, and says at which priorities there are any.
    #[cold]
    pub(in crate::queue::state::order) fn age(&mut self) -> [bool; 3] {
        self.aged_at = self.clock;
        Priority::ALL.map(|level| self.age_level(level))
    }

    fn age_level(&mut self, level: Priority) -> bool {
        let shares =
            self.tenants.iter().map(|(id, it)| (id, it.weight, &it.shares[level as usize]));
        let rivals = shares.filter(|(id, _, share)| *id != NO_LABEL && share.competes());
        let rivals = Vec::from_iter(rivals.map(|(id, weight, share)| (share.rank, id, weight)));
        let all = rivals.iter().map(|&(.., weight)| u64::from(weight.max(1))).sum();

        let mut overdue = [Vec::new(), Vec::new()];
        for (rank, tenant, weight) in rivals {
            let share = &mut self.tenants[tenant].shares[level as usize];
            let patience = share.patience(weight, all);
            for need in Need::ALL {
                let age = match share.ages[need as usize] {
                    _ if !share.wants(need) => Age::Served,
                    Age::Served => Age::Waiting(self.clock),
                    Age::Waiting(since) if u128::from(self.clock - since) >= patience => {
                        Age::Overdue(since)
                    }
                    age => age,
                };
                share.ages[need as usize] = age;
                overdue[need as usize].extend(age.overdue_since().map(|it| (it, rank, tenant)));
            }
        }
        let has_any = overdue.iter().any(|tenants| !tenants.is_empty());
        self.levels[level as usize].overdue = overdue.map(|mut tenants| {
            tenants.sort_unstable();
            tenants.into_iter().rev().map(|(.., tenant)| tenant).collect()
        });
        has_any
    }

    /// The first overdue tenant that could use a worker now. One whose keys are in full groups is left to
    /// those groups' visits, or to the next look.
    #[cold]
    pub(super) fn first_overdue(&mut self, level: Priority, need: Need) -> Option<TenantId> {
        loop {
            let &tenant = self.levels[level as usize].overdue[need as usize].last()?;
            if self.tenants.contains(tenant)
                && self.is_overdue(level, tenant, need)
                && self.share(level, tenant).needs()[need as usize]
            {
                return Some(tenant);
            }
            self.levels[level as usize].overdue[need as usize].pop();
        }
    }

    pub(in crate::queue::state::order) fn is_overdue(
        &self,
        level: Priority,
        tenant: TenantId,
        need: Need,
    ) -> bool {
        let share = self.share(level, tenant);
        share.ages[need as usize].overdue_since().is_some()
            && (share.usage.workers() == 0 || self.levels[level as usize].extra_worker.is_none())
    }

    /// For a hand-out. A group's visit and the overflow run are not `in_turn`, and may leave the tenant's oldest
    /// need as it was.
    #[inline]
    pub(in crate::queue::state::order) fn note_served(
        &mut self,
        level: Priority,
        tenant: TenantId,
        need: Need,
        in_turn: bool,
    ) {
        let share = &mut self.tenants[tenant].shares[level as usize];
        let (age, had) = (&mut share.ages[need as usize], share.usage.workers());
        let is_overdue = age.overdue_since().is_some();
        if is_overdue || in_turn {
            *age = Age::Served;
        }
        let extra = &mut self.levels[level as usize].extra_worker;
        if is_overdue && had > 0 {
            extra.get_or_insert(ExtraWorker { tenant, had });
        } else if in_turn {
            // The tenant is within its share again.
            extra.take_if(|extra| extra.tenant == tenant);
        }
    }
}

impl ExtraWorker {
    /// For a tenant that has given a worker up, and has so many left.
    pub(super) fn is_returned_by(self, tenant: TenantId, workers: u64) -> bool {
        self.tenant == tenant && workers <= self.had
    }
}
