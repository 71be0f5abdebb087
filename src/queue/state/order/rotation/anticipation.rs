//! Keeping the last free worker for a tenant that is about to want it again.
//!
//! A throttle wakes a tenant's backlog one run at a time, so between two of them the tenant seems to want no
//! worker. If a tenant with far slower runs took it each time, the quick one would get one short run for each
//! long one, whatever its share. Disk schedulers know this as deceptive idleness.
//!
//! So the worker stays idle for a small part of the run that would take it. The quick tenant is charged for that
//! time, and is anticipated only while it is behind, so it never gets more than its share.

use std::time::Duration;

use super::Rotation;
use crate::Priority;
use crate::queue::store::TenantId;
use crate::time::Tick;

/// A tenant counts as slow beside another if its runs take more than so many times as long.
const SLOW: u32 = 4;
/// A worker idles for at most this part of the run that it is kept from.
const PARTS_OF_A_RUN: u32 = 8;
const LONGEST: Duration = Duration::from_secs(10);

/// The tenant has given up a worker, and has runs that wait at a budget.
#[derive(Clone, Copy)]
pub(super) struct Anticipation {
    pub(super) level: Priority,
    pub(super) tenant: TenantId,
    /// What its runs take.
    pub(super) estimate: Duration,
    pub(super) since: Tick,
    /// From when and until when a worker is being kept from a rival.
    pub(super) idle: Option<(Tick, Tick)>,
}

impl Anticipation {
    /// Until when it keeps a worker from a tenant whose runs take this long.
    pub(super) fn ends_for(&self, rival: Duration) -> Tick {
        self.since.after(if self.is_slow(rival) {
            (rival / PARTS_OF_A_RUN).min(LONGEST)
        } else {
            Duration::ZERO
        })
    }

    /// Whether a tenant whose runs take this long may be anticipated in its place.
    pub(super) fn yields_to(&self, other: Duration, now: Tick) -> bool {
        !self.is_slow(other) || self.since.after(LONGEST) <= now
    }

    fn is_slow(&self, other: Duration) -> bool {
        other > self.estimate.saturating_mul(SLOW)
    }
}

impl Rotation {
    pub(in crate::queue::state) fn count_at_budget(
        &mut self,
        level: Priority,
        tenant: TenantId,
        is_there: bool,
    ) {
        let runs = &mut self.tenants[tenant].shares[level as usize].runs_at_budgets;
        *runs = if is_there { *runs + 1 } else { *runs - 1 };
        if *runs == 0
            && self.anticipation.is_some_and(|it| (it.level, it.tenant) == (level, tenant))
        {
            self.charge_for_idle_worker();
            self.anticipation = None;
        }
    }

    pub(in crate::queue::state) fn runs_at_budgets(&self) -> usize {
        let shares = self.tenants.iter().flat_map(|(_, tenant)| tenant.shares.iter());
        shares.map(|share| share.runs_at_budgets).sum()
    }

    #[inline]
    pub(in crate::queue::state) fn anticipates(&self) -> bool {
        self.anticipation.is_some()
    }

    /// For a tenant that would get the last free worker. Says whether it has to wait.
    pub(in crate::queue::state) fn keep_worker_from(
        &mut self,
        level: Priority,
        rival: TenantId,
    ) -> bool {
        let Some(it) = self.anticipation.filter(|it| it.level == level && it.tenant != rival)
        else {
            return false;
        };
        let (own, rival) = (self.share(level, it.tenant), self.share(level, rival));
        let ends = it.ends_for(rival.usage.estimate());
        // If it wants the worker now and has still lost it, that was for a rule against starvation.
        let is_away = own.open.is_empty() && own.woken.is_empty();
        let is_kept = is_away && own.rank.usage < rival.rank.usage && self.now < ends;
        if is_kept {
            let idle = Some((it.idle.map_or(self.now, |(since, _)| since), ends));
            self.anticipation = Some(Anticipation { idle, ..it });
        }
        is_kept
    }

    /// When a rival that is being kept from a worker has to ask again.
    pub(in crate::queue::state) fn worker_kept_until(&self) -> Tick {
        let ends = self.anticipation.and_then(|it| it.idle).map(|(_, ends)| ends);
        ends.filter(|&ends| self.now < ends).unwrap_or(Tick::NEVER)
    }

    pub(in crate::queue::state) fn keeps_worker(&self) -> bool {
        self.worker_kept_until() != Tick::NEVER
    }

    pub(super) fn charge_for_idle_worker(&mut self) {
        let Some(Anticipation { level, tenant, idle, .. }) = &mut self.anticipation else { return };
        let (level, tenant) = (*level, *tenant);
        if let Some((since, ends)) = idle.take() {
            let (idle, weight) = (self.now.min(ends).0 - since.0, self.tenants[tenant].weight);
            self.update(level, tenant, |share| share.usage.charge(idle, weight));
        }
    }
}
