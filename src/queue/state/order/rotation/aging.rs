//! The bound on how long a tenant waits, whatever it has been charged.
//!
//! Shares alone can starve. A hung run uses up its tenant's share for ever, and a rival that waits for a slot
//! is never charged. So the rotation looks at every tenant now and then. One that has gone without for far
//! longer than its share explains is *overdue*, and goes first once. It is charged for that as usual.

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
    Overdue,
}

impl Share {
    fn wants(&self, need: Need) -> bool {
        match need {
            Need::NewKey => self.queues > 0,
            Need::WokenRun => !self.woken.is_empty(),
        }
    }

    fn competes(&self) -> bool {
        self.usage.is_at_work() || Need::ALL.into_iter().any(|need| self.wants(need))
    }

    /// In nanoseconds. `all` is the weight of every tenant that competes.
    fn patience(&self, weight: u32, all: u64) -> u128 {
        let round = self.usage.estimate().as_nanos() * u128::from(all) / u128::from(weight.max(1));
        (ROUNDS * round).max(PERIOD.as_nanos() << self.times_overdue)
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
        let mut rivals = Vec::from_iter(rivals.map(|(id, weight, share)| (share.rank, id, weight)));
        rivals.sort_unstable();
        let all = rivals.iter().map(|&(.., weight)| u64::from(weight.max(1))).sum();

        let overdue = &mut self.levels[level as usize].overdue;
        *overdue = Default::default();
        for (_, tenant, weight) in rivals.into_iter().rev() {
            let share = &mut self.tenants[tenant].shares[level as usize];
            let patience = share.patience(weight, all);
            for need in Need::ALL {
                share.ages[need as usize] = match share.ages[need as usize] {
                    _ if !share.wants(need) => Age::Served,
                    Age::Served => Age::Waiting(self.clock),
                    age @ Age::Waiting(since) if u128::from(self.clock - since) < patience => age,
                    Age::Waiting(_) | Age::Overdue => {
                        overdue[need as usize].push(tenant);
                        Age::Overdue
                    }
                };
            }
        }
        overdue.iter().any(|tenants| !tenants.is_empty())
    }

    /// The first overdue tenant that could use a worker now. One whose keys are in full groups is left to
    /// those groups' visits, or to the next look.
    #[cold]
    pub(super) fn first_overdue(&mut self, level: Priority, need: Need) -> Option<TenantId> {
        loop {
            let &tenant = self.levels[level as usize].overdue[need as usize].last()?;
            if self.tenants.contains(tenant) {
                let share = self.share(level, tenant);
                if share.ages[need as usize] == Age::Overdue && share.needs()[need as usize] {
                    return Some(tenant);
                }
            }
            self.levels[level as usize].overdue[need as usize].pop();
        }
    }

    pub(in crate::queue::state::order) fn has_overdue_key(
        &self,
        level: Priority,
        tenant: TenantId,
    ) -> bool {
        self.share(level, tenant).ages[Need::NewKey as usize] == Age::Overdue
    }
}

impl Share {
    #[inline]
    pub(super) fn note_served(&mut self, need: Need) {
        if std::mem::take(&mut self.ages[need as usize]) == Age::Overdue {
            self.times_overdue = (self.times_overdue + 1).min(32);
        }
    }
}
