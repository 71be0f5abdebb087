//! Whose turn it is among the tenants of one priority.
//!
//! The tenant that has had the least of the workers' time is next, and tenants that have had the same take
//! turns. A tenant's time grows while its runs are at work, but its key in the order is brought up to date
//! only when it comes to the front. That is enough, since a stale key is too low.

use std::collections::BTreeMap;
use std::time::Duration;

use super::anticipation::Anticipation;
use super::front_map::FrontMap;
use super::usage::{self, Usage};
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
    /// Its runs that are suspended at a throttle or an adaptive limit.
    runs_at_budgets: usize,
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
    /// How often those have come back again, ahead of its own queued keys, since one of them was handed out.
    repeated_returns: u8,
}

/// What a tenant can want a worker for.
#[derive(Clone, Copy)]
enum Need {
    NewKey,
    WokenRun,
}

#[derive(Default)]
struct Level {
    /// For each need, the tenants that have it.
    ranking: [FrontMap<TenantRank, TenantId>; 2],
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
    fn requeue(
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
    /// How many workers are taken, and their time by that clock in nanoseconds.
    workers: u64,
    work: u128,
    now: Tick,
    /// Its tenant has runs at budgets, which keep that tenant's id valid.
    anticipation: Option<Anticipation>,
}

impl Rotation {
    pub(in crate::queue::state) fn advance_to(&mut self, now: Tick) {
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
        let (_, tenant) = self.first(level, Need::NewKey)?;
        self.front_of(level, tenant)
    }

    #[inline]
    pub(super) fn front_of(&self, level: Priority, tenant: TenantId) -> Option<Front> {
        let Share { rank, ref open, .. } = *self.share(level, tenant);
        let (oldest, (queue, group)) = open.first()?;
        Some(Front { rank, tenant, oldest, queue, group })
    }

    /// The run that is next among the woken, and its tenant's rank.
    pub(super) fn first_woken(&mut self, level: Priority) -> Option<(TenantRank, TenantId, RunId)> {
        let (rank, tenant) = self.first(level, Need::WokenRun)?;
        Some((rank, tenant, *self.share(level, tenant).woken.front()?.1))
    }

    #[inline(always)]
    fn first(&mut self, level: Priority, need: Need) -> Option<(TenantRank, TenantId)> {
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

    /// It may be a tenant whose turn has passed since the last hand-out.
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
        let Tenant { weight, shares, usage: shared, runs_at_budgets, .. } =
            &mut self.tenants[tenant];
        let (priority, share, level) =
            (level, &mut shares[level as usize], &mut self.levels[level as usize]);
        let needs = |share: &Share| [!share.open.is_empty(), !share.woken.is_empty()];
        let (before, had) = (share.rank, needs(share));
        let is_charged = tenant != NO_LABEL;
        if is_charged {
            share.usage.charge_until(self.clock, *weight);
        }
        let result = change(share);
        let has = needs(share);
        if is_charged {
            if had == [false; 2] {
                // A tenant that waits at a budget is not idle. Its turn there may come only when the others
                // are a run ahead, and the one that set the floor may be a run ahead of those.
                let owed =
                    if *runs_at_budgets > 0 { 2 * usage::of(level.longest_run, 1) } else { 0 };
                // A run that has a worker and a link may be on its way to a budget, or keep its worker at one.
                let is_held_up =
                    *runs_at_budgets > 0 || (share.usage.is_at_work() && shared.links() > 0);
                let floor = if share.usage.is_new() { level.entry } else { level.floor };
                share.usage.forfeit(floor.saturating_sub(owed), is_held_up.then_some(self.work));
            }
            share.usage.note_work(self.work);
            share.rank.usage = share.usage.committed(*weight);
            shared.set(priority, share.rank.usage);
        }
        if (before, had) != (share.rank, has) {
            level.requeue(tenant, (before, had), (share.rank, has));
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
        let first = match (self.first(level, Need::NewKey), self.first(level, Need::WokenRun)) {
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
        seq: WaiterId,
    ) {
        self.woken -= 1;
        self.update(level, tenant, |share| share.woken.remove(seq));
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
        self.update(level, tenant, |share| share.usage.count_worker(is_taken, took));
        if let Some(took) = took {
            let Level { longest_run, typical_run, .. } = &mut self.levels[level as usize];
            *longest_run = longest_run.saturating_sub(took).max(took);
            *typical_run =
                *typical_run / 2 + took.min(typical_run.saturating_mul(8).max(1_000_000)) / 2;
        }
        if self.anticipates() {
            self.charge_for_idle_worker();
        }
        if !is_taken && self.tenants[tenant].runs_at_budgets > 0 {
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
        let needs: [fn(&Share) -> bool; 2] = [|it| !it.open.is_empty(), |it| !it.woken.is_empty()];
        for (ranking, has_need) in self.levels[level as usize].ranking.iter().zip(needs) {
            let wanted = shares().filter(|(_, share)| has_need(share));
            let wanted = BTreeMap::from_iter(wanted.map(|(id, it)| (it.rank, id)));
            assert!(ranking.iter().eq(wanted), "the turns are out of order");
        }
        let open = shares().flat_map(|(_, share)| share.open.iter());
        let open = open.map(|(seq, (queue, _))| (seq, queue)).collect();
        (open, shares().map(|(_, share)| share.queues).sum())
    }
}

/// # Anticipation
impl Rotation {
    pub(in crate::queue::state) fn count_at_budget(&mut self, tenant: TenantId, is_there: bool) {
        let runs = &mut self.tenants[tenant].runs_at_budgets;
        *runs = if is_there { *runs + 1 } else { *runs - 1 };
        if *runs == 0 && self.anticipation.is_some_and(|it| it.tenant == tenant) {
            self.charge_for_idle_worker();
            self.anticipation = None;
        }
    }

    pub(in crate::queue::state) fn runs_at_budgets(&self) -> usize {
        self.tenants.iter().map(|(_, tenant)| tenant.runs_at_budgets).sum()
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

    fn charge_for_idle_worker(&mut self) {
        let Some(Anticipation { level, tenant, idle, .. }) = &mut self.anticipation else { return };
        let (level, tenant) = (*level, *tenant);
        if let Some((since, ends)) = idle.take() {
            let (idle, weight) = (self.now.min(ends).0 - since.0, self.tenants[tenant].weight);
            self.update(level, tenant, |share| share.usage.charge(idle, weight));
        }
    }
}
