//! Whose turn it is among the tenants of one priority.
//!
//! The tenant that has had the least of the workers' time is next, and tenants that have had the same take
//! turns. A tenant's time grows while its runs are at work, but its rank is brought up to date
//! only when it comes to the front. That is enough, since a stale rank can only be too near the front.
//!
//! | Word | Means |
//! |---|---|
//! | level | One priority. Each has its own order of the tenants |
//! | share | One tenant at one level |
//! | charge | To add the time that a tenant's runs have had workers to its usage |
//! | open | Of a wait queue: its first key could start, as far as is known. A full group closes it |
//! | woken run | A run that lent its worker, and wants one again |
//! | budget | A throttle or an adaptive limit, at which a run may wait |
//! | floor | The usage to which a tenant is raised when it comes back, so that idle time earns it nothing |
//!
//! `aging` bounds the wait of a tenant that the shares would starve, and `anticipation` keeps a worker for a
//! tenant that is about to want it.

mod aging;
mod anticipation;
#[cfg(test)]
mod tests;
mod usage;

use std::collections::BTreeMap;
use std::time::Duration;

use self::aging::{Age, ExtraWorker};
use self::anticipation::Anticipation;
use self::usage::Usage;
use super::front_map::FrontMap;
use crate::Priority;
use crate::collections::wait_list::{WaitList, WaiterId};
use crate::context::SharedUsage;
use crate::queue::state::labels::Labelled;
use crate::queue::store::{GroupId, NO_LABEL, RunId, Seq, TenantId, WaitQueueId};
use crate::time::{Tick, nanos};

/// A tenant's position among the tenants, the least first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TenantRank {
    pub(super) usage: u64,
    /// Unique, and renewed at the end of each turn.
    serial: u64,
}

/// The first wait queue of the tenant whose turn it is.
#[derive(Clone, Copy)]
pub(super) struct Front {
    pub(super) rank: TenantRank,
    pub(super) tenant: TenantId,
    pub(super) oldest: Seq,
    pub(super) queue: WaitQueueId,
    pub(super) group: GroupId,
}

#[derive(Default)]
pub(in crate::queue::state) struct Tenant {
    pub(in crate::queue::state) weight: u32,
    pub(in crate::queue::state) usage: SharedUsage,
    pub(super) queued_keys: usize,
    /// Boxed, since the table of tenants moves its records when it grows.
    shares: Box<[Share; 3]>,
}

impl Tenant {
    /// Its keys that wait for a worker, a primitive or a future.
    pub(in crate::queue::state) fn backlog(&self) -> usize {
        self.queued_keys + self.usage.links()
    }
}

/// A tenant at one priority.
#[derive(Default)]
struct Share {
    /// Its key in the level's maps.
    rank: TenantRank,
    usage: Usage,
    /// The hand-outs that it has had in this turn.
    used: u32,
    /// The sequence number of the newest key that it has been handed.
    newest_served: Seq,
    queues: usize,
    /// By their oldest sequence numbers, those of its wait queues that have not been found blocked.
    open: FrontMap<Seq, (WaitQueueId, GroupId)>,
    /// Its suspended runs that want a worker again.
    woken: WaitList<RunId>,
    /// Its runs that are suspended at a throttle or an adaptive limit.
    runs_at_budgets: usize,
    /// How often its woken runs have come back again, ahead of its own queued keys, since such a key was handed out.
    repeated_returns: u8,
    /// For each need, how long it has gone without a worker.
    ages: [Age; 2],
}

impl Share {
    /// Which needs a worker would meet now.
    #[inline]
    fn needs(&self) -> [bool; 2] {
        [!self.open.is_empty(), !self.woken.is_empty()]
    }
}

/// What a tenant can want a worker for.
#[derive(Clone, Copy)]
pub(super) enum Need {
    NewKey,
    WokenRun,
}

impl Need {
    const ALL: [Self; 2] = [Self::NewKey, Self::WokenRun];
}

#[derive(Default)]
struct Level {
    /// For each need, the tenants that have it.
    ranking: [FrontMap<TenantRank, TenantId>; 2],
    /// For each need, those that were overdue at the last look, the first of them last.
    overdue: [Vec<TenantId>; 2],
    extra_worker: Option<ExtraWorker>,
    /// The most that a tenant at the front has spent. A tenant that comes back is moved up
    /// towards it, so it saves nothing up while it cannot use a worker.
    floor: u64,
    /// Where a new tenant starts. Behind another that has never run, that is one run above the floor. Otherwise
    /// tenants that come and go would all start at the floor, and starve any that has had a run.
    entry: u64,
    /// A moving mean of the runs' nanoseconds, which a single long one raises little.
    typical_run: u64,
    /// The nanoseconds of the longest recent run. Shorter ones wear it down by their own time.
    longest_run: u64,
}

impl Level {
    /// Moves a tenant whose rank or needs have changed.
    fn reindex(
        &mut self,
        tenant: TenantId,
        old: (TenantRank, [bool; 2]),
        new: (TenantRank, [bool; 2]),
    ) {
        for (need, ranking) in self.ranking.iter_mut().enumerate() {
            if old.1[need] {
                ranking.remove(old.0);
            }
            if new.1[need] {
                ranking.insert(new.0, tenant);
            }
        }
    }
}

/// A queue without `fair_by` has the one tenant `NO_LABEL`, which is never charged.
#[derive(Default)]
pub(in crate::queue::state) struct Rotation {
    pub(in crate::queue::state) tenants: Labelled<Tenant>,
    levels: [Level; 3],
    last_serial: u64,
    /// All tenants' wait queues and woken runs.
    queues: usize,
    woken: usize,
    /// How many blocked runs each tenant has, if it has any.
    blocked: BTreeMap<TenantId, usize>,
    /// The nanoseconds for which anybody has waited for a worker. Time that nobody else wanted is free.
    clock: u64,
    aged_at: u64,
    /// How many workers are taken, and their time by that clock in nanoseconds.
    workers: u64,
    work: u128,
    now: Tick,
    /// The tenant for which the last free worker may be kept. It has runs at budgets, so its id stays valid.
    anticipation: Option<Anticipation>,
}

impl Rotation {
    pub(super) fn advance_to(&mut self, now: Tick) {
        if self.queues + self.woken > 0 {
            let time = now.0.saturating_sub(self.now.0);
            self.clock += time;
            self.work += u128::from(time) * u128::from(self.workers);
        }
        self.now = self.now.max(now);
    }

    #[inline]
    pub(super) fn is_empty(&self, level: Priority) -> bool {
        self.levels[level as usize].ranking[Need::NewKey as usize].is_empty()
    }

    #[inline]
    pub(super) fn front(&mut self, level: Priority) -> Option<Front> {
        let (rank, tenant) = self.first(level, Need::NewKey)?;
        let (oldest, (queue, group)) = self.share(level, tenant).open.first()?;
        Some(Front { rank, tenant, oldest, queue, group })
    }

    /// The run that is next among the woken, and its tenant's rank.
    pub(super) fn first_woken(&mut self, level: Priority) -> Option<(TenantRank, TenantId, RunId)> {
        let (rank, tenant) = self.first(level, Need::WokenRun)?;
        Some((rank, tenant, *self.share(level, tenant).woken.front()?.1))
    }

    /// An overdue tenant has the least rank that there is.
    #[inline(always)]
    fn first(&mut self, level: Priority, need: Need) -> Option<(TenantRank, TenantId)> {
        let has_overdue = !self.levels[level as usize].overdue[need as usize].is_empty();
        match has_overdue.then(|| self.first_overdue(level, need)).flatten() {
            Some(tenant) => Some((TenantRank::default(), tenant)),
            None => self.least_served(level, need),
        }
    }

    #[inline(always)]
    fn least_served(&mut self, level: Priority, need: Need) -> Option<(TenantRank, TenantId)> {
        loop {
            let (rank, tenant) = self.levels[level as usize].ranking[need as usize].first()?;
            let Tenant { weight, shares, .. } = &self.tenants[tenant];
            if tenant == NO_LABEL || !shares[level as usize].usage.is_stale(self.clock, *weight) {
                return Some((rank, tenant));
            }
            self.charge(level, tenant);
        }
    }

    #[inline(never)]
    fn charge(&mut self, level: Priority, tenant: TenantId) {
        self.update(level, tenant, |_| ());
    }

    /// The tenant at the front. It is not charged first, so its turn may have passed since the last hand-out.
    pub(in crate::queue::state) fn next_tenant(&self, level: Priority) -> Option<TenantId> {
        self.levels[level as usize].ranking[Need::NewKey as usize].first().map(|(_, tenant)| tenant)
    }

    #[inline]
    fn share(&self, level: Priority, tenant: TenantId) -> &Share {
        &self.tenants[tenant].shares[level as usize]
    }

    /// No later rank of the tenant comes before this.
    pub(super) fn earliest_rank(&self, level: Priority, tenant: TenantId) -> TenantRank {
        let share = self.share(level, tenant);
        TenantRank { usage: share.usage.spent(), ..share.rank }
    }

    /// Charges the tenant until now, changes its share, and moves it to where that puts it.
    #[inline]
    fn update<R>(
        &mut self,
        level: Priority,
        tenant: TenantId,
        change: impl FnOnce(&mut Share) -> R,
    ) -> R {
        let Tenant { weight, shares, usage: shared, .. } = &mut self.tenants[tenant];
        let (priority, share, level) =
            (level, &mut shares[level as usize], &mut self.levels[level as usize]);
        let (before, had) = (share.rank, share.needs());
        let is_charged = tenant != NO_LABEL;
        if is_charged {
            share.usage.charge_until(self.clock, *weight);
        }
        let result = change(share);
        let has = share.needs();
        if is_charged {
            // It has wanted no worker until now, so it is raised towards the floor.
            if had == [false; 2] {
                // A tenant that waits at a budget is not idle. It may stay two runs below the floor: its turn
                // there may come only when the others are a run ahead, and the one that set the floor may be a
                // run ahead of those.
                let is_at_budget = share.runs_at_budgets > 0;
                let owed = if is_at_budget { 2 * usage::of(level.longest_run, 1) } else { 0 };
                // A run that has a link has met a primitive. If it has a worker too, it may be on its way to a
                // budget, or keep its worker at one.
                let is_held_up = is_at_budget || (share.usage.workers() > 0 && shared.links() > 0);
                let floor = if share.usage.is_new() { level.entry } else { level.floor };
                share.usage.forfeit(floor.saturating_sub(owed), is_held_up.then_some(self.work));
            }
            share.usage.note_work(self.work);
            share.rank.usage = share.usage.committed(*weight);
            shared.set(priority, share.rank.usage);
        }
        if (before, had) != (share.rank, has) {
            level.reindex(tenant, (before, had), (share.rank, has));
        }
        result
    }

    /// A tenant that wanted nothing goes to the back of those that have had the least.
    fn arrive(&mut self, level: Priority, tenant: TenantId) {
        let share = self.share(level, tenant);
        if share.queues == 0 && share.woken.is_empty() {
            self.raise_floor(level);
            self.last_serial += 1;
            let share = &mut self.tenants[tenant].shares[level as usize];
            (share.rank.serial, share.used, share.newest_served) = (self.last_serial, 0, 0);
        }
    }

    fn raise_floor(&mut self, level: Priority) {
        let new = self.least_served(level, Need::NewKey);
        let first = match (new, self.least_served(level, Need::WokenRun)) {
            (Some(new), Some(woken)) => Some(new.min(woken)),
            (new, woken) => new.or(woken),
        };
        let Level { floor, entry, typical_run, .. } = &mut self.levels[level as usize];
        *entry = *floor;
        if let Some((_, tenant)) = first {
            let Tenant { weight, shares, .. } = &self.tenants[tenant];
            let usage = &shares[level as usize].usage;
            *floor = usage.spent().max(*floor);
            let lead = if usage.has_run() { 0 } else { usage::of(*typical_run, *weight) };
            *entry = floor.saturating_add(lead);
        }
    }

    pub(super) fn count_queue(&mut self, level: Priority, tenant: TenantId) {
        self.arrive(level, tenant);
        self.tenants[tenant].shares[level as usize].queues += 1;
        self.queues += 1;
    }

    pub(super) fn uncount_queue(&mut self, level: Priority, tenant: TenantId) {
        self.tenants[tenant].shares[level as usize].queues -= 1;
        self.queues -= 1;
    }

    /// Closes the wait queue that is open under the number `closed`, and opens another or the same.
    #[inline]
    pub(super) fn exchange(
        &mut self,
        level: Priority,
        tenant: TenantId,
        closed: Option<Seq>,
        opened: Option<(Seq, (WaitQueueId, GroupId))>,
    ) {
        let exchange = |share: &mut Share| {
            closed.into_iter().for_each(|seq| share.open.remove(seq));
            opened.into_iter().for_each(|(seq, queue)| share.open.insert(seq, queue));
        };
        // A tenant that has an open wait queue before and after keeps its rank.
        let share = &mut self.tenants[tenant].shares[level as usize];
        if share.open.len() > usize::from(opened.is_none()) {
            exchange(share);
        } else {
            self.update(level, tenant, exchange);
        }
    }

    #[inline]
    pub(in crate::queue::state) fn has_woken(&self) -> bool {
        self.woken > 0
    }

    pub(in crate::queue::state) fn count_woken(&self) -> usize {
        self.woken
    }

    pub(in crate::queue::state) fn woken_of(&self, level: Priority, tenant: TenantId) -> usize {
        self.share(level, tenant).woken.len()
    }

    pub(in crate::queue::state) fn add_woken(
        &mut self,
        level: Priority,
        tenant: TenantId,
        run: RunId,
    ) -> WaiterId {
        self.arrive(level, tenant);
        self.woken += 1;
        self.update(level, tenant, |share| share.woken.push_back(run))
    }

    pub(in crate::queue::state) fn remove_woken(
        &mut self,
        level: Priority,
        tenant: TenantId,
        waiter: WaiterId,
    ) {
        self.woken -= 1;
        self.update(level, tenant, |share| share.woken.remove(waiter));
    }

    /// A run of the tenant has taken a worker, or has given one up. `took` is the time of one that has ended.
    pub(in crate::queue::state) fn count_worker(
        &mut self,
        level: Priority,
        tenant: TenantId,
        is_taken: bool,
        took: Option<Duration>,
    ) {
        self.workers = if is_taken { self.workers + 1 } else { self.workers - 1 };
        let took = took.map(nanos);
        let workers = self.update(level, tenant, |share| {
            share.usage.count_worker(is_taken, took);
            share.usage.workers()
        });
        let extra = &mut self.levels[level as usize].extra_worker;
        extra.take_if(|extra| !is_taken && extra.is_returned_by(tenant, workers));
        if let Some(took) = took {
            let Level { longest_run, typical_run, .. } = &mut self.levels[level as usize];
            *longest_run = longest_run.saturating_sub(took).max(took);
            *typical_run =
                *typical_run / 2 + took.min(typical_run.saturating_mul(8).max(1_000_000)) / 2;
        }
        if self.anticipates() {
            self.charge_for_idle_worker();
        }
        if !is_taken && self.share(level, tenant).runs_at_budgets > 0 {
            let (estimate, since) = (self.share(level, tenant).usage.estimate(), self.now);
            if self
                .anticipation
                .is_none_or(|it| it.tenant == tenant || it.yields_to(estimate, since))
            {
                self.anticipation =
                    Some(Anticipation { level, tenant, estimate, since, idle: None });
            }
        }
    }

    /// A run of the tenant has become blocked, or no longer is.
    pub(in crate::queue::state) fn count_blocked(
        &mut self,
        level: Priority,
        tenant: TenantId,
        is_blocked: bool,
        awaits_slot: bool,
    ) {
        let runs = self.blocked.entry(tenant).or_default();
        *runs = if is_blocked { *runs + 1 } else { *runs - 1 };
        if *runs == 0 {
            self.blocked.remove(&tenant);
        }
        if awaits_slot {
            self.update(level, tenant, |Share { usage, .. }| {
                usage.exempt = if is_blocked { usage.exempt + 1 } else { usage.exempt - 1 };
            });
        }
    }

    /// The first woken run of the next tenant after `last` that also has a blocked run.
    pub(super) fn next_beside_blocked(
        &self,
        level: Priority,
        last: TenantId,
    ) -> Option<(TenantId, RunId)> {
        let mut tenants = self.blocked.range(last + 1..).chain(self.blocked.range(..=last));
        tenants.find_map(|(&tenant, _)| Some((tenant, *self.share(level, tenant).woken.front()?.1)))
    }

    /// Zero unless it has a queued key that could start.
    pub(super) fn repeated_returns(&self, level: Priority, tenant: TenantId) -> u8 {
        let share = self.share(level, tenant);
        if share.open.is_empty() { 0 } else { share.repeated_returns }
    }

    pub(super) fn set_repeated_returns(&mut self, level: Priority, tenant: TenantId, times: u8) {
        self.tenants[tenant].shares[level as usize].repeated_returns = times;
    }

    /// The newest key on which the tenant has spent a turn. That one has overtaken its older keys.
    pub(super) fn newest_served(&self, level: Priority, tenant: TenantId) -> Seq {
        self.share(level, tenant).newest_served
    }

    /// Counts a hand-out, which ends the tenant's turn once it has had as many as its weight.
    pub(super) fn spend_turn(&mut self, level: Priority, tenant: TenantId, seq: Seq) {
        self.raise_floor(level);
        self.last_serial += 1;
        let (weight, serial) = (self.tenants[tenant].weight, self.last_serial);
        self.update(level, tenant, |share| {
            (share.used, share.newest_served) = (share.used + 1, share.newest_served.max(seq));
            if share.used >= weight {
                (share.rank.serial, share.used) = (serial, 0);
            }
        });
    }

    /// Returns the tenants' open wait queues, and how many wait queues they have in all.
    pub(super) fn check_invariants(&self, level: Priority) -> (BTreeMap<Seq, WaitQueueId>, usize) {
        let shares = || self.tenants.iter().map(|(id, it)| (id, &it.shares[level as usize]));
        for (need, ranking) in self.levels[level as usize].ranking.iter().enumerate() {
            let wanted = shares().filter(|(_, share)| share.needs()[need]);
            let wanted = BTreeMap::from_iter(wanted.map(|(id, it)| (it.rank, id)));
            assert!(ranking.iter().eq(wanted), "the turns are out of order");
        }
        let open = shares().flat_map(|(_, share)| share.open.iter());
        let open = open.map(|(seq, (queue, _))| (seq, queue)).collect();
        (open, shares().map(|(_, share)| share.queues).sum())
    }
}
