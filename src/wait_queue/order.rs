//! Who is next in one wait queue.
//!
//! Waiters go by [`Rank`], but no budget is kept for a run that is *stalled*: woken, and without a
//! worker. To find one that can go on without waking them all, waiters are split in
//! [`StallSet`]s, of which only the first counts. The *leader* is the best of those firsts that
//! can go on. The *candidates* are the leader and the stalled firsts ahead of it, which may get a
//! worker at any moment.
//!
//! While a first lacks a worker, workers are scarcer than budget, and its work queue knows which
//! tenant is owed one. So the wait queue *invites* the oldest waiters of the tenants that have had
//! the least of the workers: it wakes them, and those that the work queue polls first overtake.
//!
//! Invariants, which `settle` restores after every change:
//!
//! - While there is room, each candidate has set its alarm, is blocked, or has been woken.
//! - The wait queue is subscribed to the leader's run, and settles again if that stalls.
//! - A request has one rank in all its wait queues. One that moves it up changes its own copy and wakes
//!   it, and its next poll changes the others. So a request only ever waits for a better one, and wait
//!   queues cannot deadlock.
//!
//! Mutexes are taken in this order: the budget, the wait queue, a run's link.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use super::followed::Followed;
use super::usages::Usages;
use super::waiter::{Registration, StallSet, WaitState, Waiter};
use crate::Priority;
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::context::{RunLink, Subscription};
use crate::pace::priority::PassedOver;
use crate::pace::rank::{Lenders, Offer, Rank, Ranks, Standing, TenantKey};
use crate::sync::{Mutex, MutexGuard};

/// How many rounds of all tenants may pass the oldest waiter by.
const ROUNDS_OF_PATIENCE: f64 = 10.0;
/// How many tenants are invited at each stall, pass or return of room. More than the one that
/// passes, and too few for a herd.
const INVITATIONS: usize = 2;

/// What is woken and dropped once every mutex is released. Declare it before the guards.
#[derive(Default)]
pub(crate) struct Deferred {
    wakeups: Wakeups,
    waiters: Vec<Waiter>,
}

/// A handle to a wait queue. It has a mutex of its own, so that a run which stalls can reach it
/// without the key.
#[derive(Clone)]
pub(crate) struct WaitQueue(Arc<Mutex<Order>>);

impl Default for WaitQueue {
    fn default() -> Self {
        Self(Arc::new_cyclic(|this| Mutex::new(Order { this: this.clone(), ..Order::default() })))
    }
}

impl WaitQueue {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Order> {
        self.0.lock()
    }
}

/// What a wait queue hears from a run.
enum News {
    LeaderStalled,
    /// The run whose link has this address has lent its worker, or got one back.
    WorkerChanged(usize),
}

struct OnNews(Weak<Mutex<Order>>, News);

impl Wake for OnNews {
    fn wake(self: Arc<Self>) {
        let mut deferred = Deferred::default();
        let Some(order) = self.0.upgrade() else { return };
        let mut order = order.lock();
        match self.1 {
            News::LeaderStalled => {
                order.settle(&mut deferred);
                order.invite(&mut deferred);
            }
            News::WorkerChanged(run) => {
                order.move_resumed(run);
                order.settle(&mut deferred);
            }
        }
    }
}

/// A request *registers* in the wait queues of all its keys at once, which fixes its rank. It is
/// *enqueued* only in those up to the first that holds it up.
#[derive(Default)]
pub(crate) struct Order {
    this: Weak<Mutex<Order>>,
    ranks: Ranks,
    /// The standings of the registered requests.
    lenders: Lenders,
    /// The enqueued requests, oldest first. Boxed, since most queues hold one, and a node has room
    /// for 11.
    waiters: BTreeMap<WaiterId, Box<Waiter>>,
    /// None is empty.
    stall_sets: Vec<(StallSet, BTreeSet<Rank>)>,
    by_tenant: BTreeSet<(Priority, Option<TenantKey>, WaiterId)>,
    /// By the work queue of each waiter's run.
    by_queue: BTreeSet<(Option<u64>, WaiterId)>,
    /// The sum of the waiters' costs.
    cost: u64,
    /// The waiters that a lower burst can refuse. Every rate admits a cost of 1.
    heavy: BTreeSet<(u32, WaiterId)>,
    /// The candidates that have seen the budget as it is, and have set their alarms by it.
    watchers: Vec<WaiterId>,
    leaders_run: Option<Subscription>,
    followed: Followed,
    usages: Usages,
    /// The id of the tenant that `catch_up_next` chose last.
    caught_up: u32,
    passed_over: PassedOver,
    /// The waiter from `next_to_age`, and how many turns of tenants younger ones have had before it.
    oldest_passed_over: Option<(WaiterId, f64)>,
    /// No time would help the leader, so it is not woken.
    is_full: bool,
}

/// # For a request
impl Order {
    pub(crate) fn offer(&self, standing: Standing) -> Offer {
        let queue = standing.tenant.map(|tenant| tenant.queue);
        // The tags of another work queue's stalled runs are old, and are no measure for a newcomer.
        self.ranks.offer(standing, self.front(standing.priority, queue))
    }

    /// The rank from which a round is counted: the best that can go on, or that is `stalled_in` this work queue.
    fn front(&self, priority: Priority, stalled_in: Option<u64>) -> Option<Rank> {
        let stall_sets = self.stall_sets.iter().filter(|(stall_set, ranks)| {
            (stalled_in.is_some() && stall_set.queue() == stalled_in)
                || self.first_of(ranks).can_go_on()
        });
        stall_sets.filter_map(|(_, ranks)| best_of(ranks, priority)).min()
    }

    /// Registers a request, which has to [`leave`](Self::leave) later.
    pub(crate) fn register(&mut self, registration: &Registration) {
        let priority = registration.standing.priority;
        let is_alone = self.stall_sets.iter().all(|(_, ranks)| best_of(ranks, priority).is_none());
        self.ranks.enter(registration.standing, registration.rank, is_alone);
        self.lenders.insert(registration.standing);
    }

    /// Takes over the rank that this wait queue has given a request that it moved up.
    pub(crate) fn update(&self, registration: &mut Registration) {
        if let Some(waiter) = self.waiters.get(&registration.rank.place) {
            registration.rank = registration.rank.min(waiter.registration.rank);
        }
    }

    /// Whether a request that is being polled is next. The caller then enqueues it, dequeues it or
    /// has it leave.
    pub(crate) fn is_next(&mut self, registration: &Registration, run: Option<&RunLink>) -> bool {
        self.move_suspended();
        let own = StallSet::of(run);
        self.stall_sets.iter().all(|(stall_set, ranks)| {
            let first = self.first_of(ranks);
            let is_ahead = first.registration.rank < registration.rank;
            // It passes a stall set that a blocked waiter of its own run leads. Otherwise it could become first
            // of another stall set, and so be woken, each time that the run lends its worker.
            !is_ahead || first.is_blocked_in(run) || (*stall_set != own && !first.can_go_on())
        })
    }

    pub(crate) fn was_overtaken(&self, registration: &Registration) -> bool {
        self.waiters.get(&registration.rank.place).is_some_and(|waiter| waiter.was_overtaken)
    }

    /// Enqueues a registered request, or updates one that is enqueued.
    pub(crate) fn enqueue(
        &mut self,
        registration: &Registration,
        cost: u32,
        state: WaitState,
        (waker, run): (Waker, Option<&RunLink>),
        deferred: &mut Deferred,
    ) {
        let (waiter_id, stall_set, was_overtaken) =
            (registration.rank.place, StallSet::of(run), self.was_overtaken(registration));
        self.remove(waiter_id, deferred);
        // Its alarm has such a waiter polled and filed anew.
        let has_alarm = state == WaitState::Next && !self.is_full;
        let needs_following =
            |run: &&RunLink| state == WaitState::Blocked || (!has_alarm && run.has_combinators());
        if let Some(run) = run.filter(needs_following) {
            let news = || OnNews(self.this.clone(), News::WorkerChanged(run.address()));
            self.followed.insert(run, waiter_id, || Arc::new(news()).into());
        }
        let (registration, run, waker) = (*registration, run.cloned(), Some(waker));
        let is_overtaking = self.stalled_tenants().any(|(rank, _, tenant)| {
            rank < registration.rank
                && registration
                    .standing
                    .tenant
                    .is_some_and(|own| own.queue == tenant.queue && own != tenant)
        });
        self.index(stall_set, registration.rank);
        self.waiters.insert(
            waiter_id,
            Box::new(Waiter {
                registration,
                cost,
                stall_set,
                run,
                state,
                was_overtaken,
                is_overtaking,
                has_cleared: false,
                waker,
            }),
        );
        let Standing { priority, tenant, .. } = registration.standing;
        self.by_tenant.insert((priority, tenant, waiter_id));
        self.by_queue.insert((stall_set.queue(), waiter_id));
        self.cost += u64::from(cost);
        self.heavy.extend((cost > 1).then_some((cost, waiter_id)));
        self.watchers.extend((state == WaitState::Next).then_some(waiter_id));
        self.renew_invitation(registration.standing);
        self.catch_up(registration.standing, deferred);
        self.settle(deferred);
    }

    /// For a request that has just been enqueued, and is held up at a later key.
    pub(crate) fn note_cleared(&mut self, registration: &Registration) {
        self.waiters.get_mut(&registration.rank.place).expect(QUEUED).has_cleared = true;
    }

    /// Dequeues a request that an earlier key holds up. It stays registered, and keeps its rank.
    pub(crate) fn dequeue(&mut self, registration: &Registration, deferred: &mut Deferred) {
        self.remove(registration.rank.place, deferred);
        self.renew_invitation(registration.standing);
        self.settle(deferred);
    }

    pub(crate) fn leave(&mut self, registration: &Registration, deferred: &mut Deferred) {
        self.remove(registration.rank.place, deferred);
        if self.ranks.tenants() == 1 {
            // Nobody is owed the gap that it leaves, so the next tenant's tags start after it.
            self.ranks.serve(registration.rank);
        }
        self.renew_invitation(registration.standing);
        self.catch_up(registration.standing, deferred);
        self.ranks.leave(registration.standing);
        self.lenders.remove(registration.standing);
        self.settle(deferred);
    }

    /// As [`leave`](Self::leave), for a request that has taken its budget.
    pub(crate) fn serve(&mut self, registration: &Registration, deferred: &mut Deferred) {
        self.remove(registration.rank.place, deferred);
        self.ranks.serve_offered(registration.standing, registration.rank);
        self.overtake(Some(registration.rank));
        self.bound_priorities(registration.rank, deferred);
        self.bound_age(registration, deferred);
        if self.ranks.has_passed(registration.rank) {
            self.catch_up_next(registration.standing, deferred);
        }
        self.leave(registration, deferred);
        self.invite(deferred);
    }
}

/// # For the budget
impl Order {
    pub(crate) fn len(&self) -> usize {
        self.waiters.len()
    }

    pub(crate) fn lenders(&self) -> &Lenders {
        &self.lenders
    }

    /// Whether any request is registered.
    pub(crate) fn is_in_use(&self) -> bool {
        self.ranks.tenants() > 0
    }

    /// The cost of the enqueued requests, if any of them can go on. If none can, a newcomer may
    /// pass.
    pub(crate) fn backlog(&self) -> Option<u64> {
        self.leader().map(|_| self.cost)
    }

    /// Notes that budget has gone to a request of this rank, or to one that never registered.
    pub(crate) fn overtake(&mut self, by: Option<Rank>) {
        for first in self.stall_sets.iter().filter_map(|(_, ranks)| ranks.first()) {
            let waiter = self.waiters.get_mut(&first.place).expect(QUEUED);
            waiter.was_overtaken |=
                waiter.state != WaitState::Blocked && by.is_none_or(|by| *first < by);
        }
    }

    /// Wakes nobody. If there is room again, the budget has changed.
    pub(crate) fn set_full(&mut self, is_full: bool) {
        self.is_full = is_full;
    }

    /// Only the candidates watch the clock, so they alone have to hear of it.
    pub(crate) fn budget_changed(&mut self, deferred: &mut Deferred) {
        self.watchers.clear();
        self.settle(deferred);
        self.invite(deferred);
    }

    pub(crate) fn wake_heavier_than(&mut self, burst: u32, deferred: &mut Deferred) {
        for (_, waiter_id) in self.heavy.iter().rev().take_while(|&&(cost, _)| cost > burst) {
            wake(self.waiters.get_mut(waiter_id).expect(QUEUED), deferred);
        }
    }

    pub(crate) fn check_invariants(&self) {
        let costs = self.waiters.values().map(|waiter| u64::from(waiter.cost));
        assert_eq!(self.cost, costs.sum(), "a wait queue's cost differs from its waiters'");
        let filed = self
            .stall_sets
            .iter()
            .flat_map(|(stall_set, ranks)| ranks.iter().map(move |it| (stall_set, it)));
        assert_eq!(filed.clone().count(), self.waiters.len(), "a waiter is not in one stall set");
        let by_queue = self.waiters.iter().map(|(&id, waiter)| (waiter.stall_set.queue(), id));
        assert_eq!(self.by_queue, by_queue.collect(), "a waiter is not under its work queue");
        for (stall_set, rank) in filed {
            let waiter = &self.waiters[&rank.place];
            assert_eq!(
                (waiter.stall_set, waiter.registration.rank),
                (*stall_set, *rank),
                "a waiter is misfiled"
            );
        }
    }
}

impl Order {
    fn first_of(&self, ranks: &BTreeSet<Rank>) -> &Waiter {
        &self.waiters[&ranks.first().expect("no stall set is empty").place]
    }

    fn leader(&self) -> Option<&Waiter> {
        let firsts = self.stall_sets.iter().map(|(_, ranks)| self.first_of(ranks));
        firsts.filter(|first| first.can_go_on()).min_by_key(|first| first.registration.rank)
    }

    fn settle(&mut self, deferred: &mut Deferred) {
        // A run may stall just before it is followed, so the leader is sought again after that.
        let leader = loop {
            self.move_suspended();
            let leader = self.leader();
            let (rank, run) =
                (leader.map(|it| it.registration.rank), leader.and_then(|it| it.run.as_ref()));
            match (run, &self.leaders_run) {
                (None, None) => break rank,
                (Some(run), Some(followed)) if followed.link().is(run) => break rank,
                _ => {
                    let on_stall =
                        || Arc::new(OnNews(self.this.clone(), News::LeaderStalled)).into();
                    self.leaders_run = run.map(|run| run.watch(on_stall()));
                }
            }
        };
        let firsts = self.stall_sets.iter().filter_map(|(_, ranks)| ranks.first());
        let candidates = firsts.filter(|&&first| leader.is_none_or(|leader| first <= leader));
        self.watchers.retain(|&waiter_id| {
            let run = self.waiters[&waiter_id].run.as_ref();
            // One that has passed a blocked waiter of its own run is next, although it is not first.
            candidates
                .clone()
                .any(|it| it.place == waiter_id || self.waiters[&it.place].is_blocked_in(run))
        });
        for Rank { place: waiter_id, .. } in candidates {
            let waiter = self.waiters.get_mut(waiter_id).expect(QUEUED);
            if !self.is_full
                && waiter.state != WaitState::Blocked
                && !self.watchers.contains(waiter_id)
            {
                wake(waiter, deferred);
            }
        }
    }

    /// Whether a run lends its worker is decided after its poll, and `step_aside` only asks for it.
    /// So a waiter changes its stall set when it is first and is seen to have no worker.
    fn move_suspended(&mut self) {
        let suspended = |order: &Self| {
            order.stall_sets.iter().find_map(|(stall_set, ranks)| {
                let StallSet::WithWorker(queue) = *stall_set else { return None };
                let first = order.first_of(ranks);
                first.run.as_ref()?.is_suspended().then_some((first.registration.rank, queue))
            })
        };
        while let Some((rank, queue)) = suspended(self) {
            self.reindex(rank.place, |waiter| {
                let stall_set =
                    if waiter.is_overtaking { StallSet::Overtaking } else { StallSet::Suspended };
                waiter.stall_set = stall_set(queue);
            });
        }
    }

    /// The reverse, for a followed run. Its oldest waiter stands for all, so that a wide fan-out costs little.
    fn move_resumed(&mut self, run: usize) {
        if let Some(waiter_id) = self.followed.oldest_with_worker(run) {
            self.reindex(waiter_id, |waiter| waiter.stall_set = StallSet::of(waiter.run.as_ref()));
        }
    }

    /// The firsts that lack a worker and have a tenant.
    fn stalled_tenants(&self) -> impl Iterator<Item = (Rank, Priority, TenantKey)> {
        self.stall_sets.iter().filter_map(|(_, ranks)| {
            let first = self.first_of(ranks);
            let Standing { priority, tenant, .. } = first.registration.standing;
            Some((first.registration.rank, priority, tenant.filter(|_| first.lacks_worker())?))
        })
    }

    /// For each first that lacks a worker, wakes the oldest waiters of the tenants that have had
    /// the least.
    fn invite(&mut self, deferred: &mut Deferred) {
        if self.is_full || self.ranks.tenants() < 2 {
            return;
        }
        for (_, priority, stalled) in Vec::from_iter(self.stalled_tenants()) {
            for _ in 0..INVITATIONS {
                let Some(tenant) = self.usages.invite_next(priority, stalled) else { break };
                let oldest = self.oldest_of(priority, Some(tenant));
                let waiter = oldest.and_then(|waiter_id| self.waiters.get_mut(&waiter_id));
                // A run that is stalled would only stall again, and so be invited again.
                if let Some(waiter) = waiter.filter(|it| it.can_go_on()) {
                    wake(waiter, deferred);
                }
            }
        }
    }

    fn oldest_of(&self, priority: Priority, tenant: Option<TenantKey>) -> Option<WaiterId> {
        let oldest = self.by_tenant.range((priority, tenant, WaiterId::MIN)..).next();
        oldest.filter(|it| (it.0, it.1) == (priority, tenant)).map(|it| it.2)
    }

    /// Lets a tenant be invited again, after its waiter has been polled or has left.
    fn renew_invitation(&mut self, standing: Standing) {
        let Standing { priority, tenant: Some(tenant), .. } = standing else { return };
        let oldest =
            self.oldest_of(priority, standing.tenant).map(|waiter_id| &self.waiters[&waiter_id]);
        let origin = oldest.and_then(|waiter| waiter.run.as_ref()).map(RunLink::origin);
        // A run that has inherited this tenant's turn knows only the usage of its own.
        match origin
            .filter(|it| it.standing.tenant == standing.tenant)
            .and_then(|it| it.usage.as_ref())
        {
            Some(usage) => self.usages.insert(priority, tenant, usage),
            None => self.usages.remove(priority, tenant),
        }
    }

    /// Waiters that give up leave a gap in their tenant's tags, and must not push it ever further
    /// back. So the tenant's oldest is kept within a round of the front. A tenant that is alone
    /// goes by age.
    fn catch_up(&mut self, standing: Standing, deferred: &mut Deferred) {
        if self.ranks.tenants() == 1 {
            return;
        }
        let Some(waiter_id) = self.oldest_of(standing.priority, standing.tenant) else { return };
        let Waiter { registration, state, .. } = *self.waiters[&waiter_id];
        // A stalled front stands still. A tenant that caught up with it would go first again after each pass.
        let front = self.front(standing.priority, None);
        let due = self.ranks.after(registration.standing, waiter_id, None, front);
        // Only the key that is short may move up a request for several. At any other the tags lag behind.
        let is_short =
            || self.stall_sets.iter().all(|(_, ranks)| !self.first_of(ranks).has_cleared);
        if (!registration.has_several_keys || (state == WaitState::Behind && is_short()))
            && due < registration.rank
        {
            let waiter = self.reindex(waiter_id, |waiter| waiter.registration.rank = due);
            if registration.has_several_keys {
                wake(waiter, deferred);
            }
        }
    }

    /// When stalled waiters go on, the front falls back to their tags. The tenants that have passed them may not
    /// be polled again, so each of those waiters that is served has one more tenant of its work queue catch up.
    fn catch_up_next(&mut self, served: Standing, deferred: &mut Deferred) {
        let Standing { priority, tenant: Some(own), .. } = served else { return };
        let at = |id| (priority, Some(TenantKey { id, ..own }), WaiterId::MIN);
        let from = |id| self.by_tenant.range(at(id)..at(u32::MAX)).next()?.1;
        if let Some(tenant) = from(self.caught_up + 1).or_else(|| from(0)) {
            self.caught_up = tenant.id;
            self.catch_up(Standing { tenant: Some(tenant), ..served }, deferred);
        }
    }

    /// No priority is passed over more often than [`PassedOver`] allows.
    fn bound_priorities(&mut self, served: Rank, deferred: &mut Deferred) {
        // A stall set whose first is overdue is served as soon as it can go on. It may stay stalled for
        // long, and must not draw every promotion meanwhile.
        let stall_sets = self.stall_sets.iter().map(|(_, ranks)| ranks);
        let stall_sets =
            stall_sets.filter(|ranks| ranks.first().is_some_and(|first| !first.is_overdue()));
        let best =
            Priority::ALL.map(|level| stall_sets.clone().filter_map(|it| best_of(it, level)).min());
        let waiting = best.map(|rank| rank.is_some());
        // A waiter behind a stalled one of a higher priority is overtaken by newer ones of its own.
        // Those must not count as its level's turn, or it would never be overdue.
        let is_out_of_order = stall_sets.clone().any(|ranks| {
            ranks.first().is_some_and(|first| first.priority > served.priority)
                && best_of(ranks, served.priority).is_some_and(|best| best < served)
        });
        let level = if is_out_of_order { Priority::High } else { served.priority };
        self.passed_over.serve(level, waiting);
        if let Some(rank) = self.passed_over.overdue(waiting).and_then(|level| best[level as usize])
        {
            self.promote(rank.place, deferred);
        }
    }

    /// Whatever its rank, the oldest waiter is passed over only so often. Ranks alone do not see to that. A
    /// request for several keys has its tag from another wait queue, and others of a waiter's priority may take
    /// that priority's turns while it has no worker.
    fn bound_age(&mut self, served: &Registration, deferred: &mut Deferred) {
        let Some(oldest) = self.next_to_age() else { return };
        let waiter_id = oldest.rank.place;
        if served.rank.place < waiter_id {
            return;
        }
        // A heavier tenant's turn is several requests long.
        let turn =
            f64::from(oldest.standing.weight.max(1)) / f64::from(served.standing.weight.max(1));
        let before = self.oldest_passed_over.filter(|it| it.0 == waiter_id).map_or(0.0, |it| it.1);
        let turns = before + turn.min(1.0);
        self.oldest_passed_over = Some((waiter_id, turns));
        if turns >= self.ranks.tenants() as f64 * ROUNDS_OF_PATIENCE {
            self.promote(waiter_id, deferred);
        }
    }

    /// The oldest waiter of the work queues whose oldest is not overdue yet. One that is may stay for as long as
    /// its queue is paused, and must not leave the other queues' waiters without a bound meanwhile.
    fn next_to_age(&self) -> Option<Registration> {
        let oldest = self.stall_sets.iter().filter_map(|(stall_set, _)| {
            let (_, waiter_id) =
                self.by_queue.range((stall_set.queue(), WaiterId::MIN)..).next()?;
            Some(self.waiters[waiter_id].registration)
        });
        oldest.filter(|it| !it.rank.is_overdue()).min_by_key(|it| it.rank.place)
    }

    fn promote(&mut self, waiter_id: WaiterId, deferred: &mut Deferred) {
        let overdue = self.waiters[&waiter_id].registration.rank.overdue();
        wake(self.reindex(waiter_id, |waiter| waiter.registration.rank = overdue), deferred);
    }

    fn reindex(&mut self, waiter_id: WaiterId, change: impl FnOnce(&mut Waiter)) -> &mut Waiter {
        let waiter = self.waiters.get_mut(&waiter_id).expect(QUEUED);
        let old = (waiter.stall_set, waiter.registration.rank);
        change(waiter);
        let new = (waiter.stall_set, waiter.registration.rank);
        self.unindex(old.0, old.1);
        self.index(new.0, new.1);
        self.waiters.get_mut(&waiter_id).expect(QUEUED)
    }

    fn index(&mut self, stall_set: StallSet, rank: Rank) {
        match self.stall_sets.iter_mut().find(|it| it.0 == stall_set) {
            Some((_, ranks)) => _ = ranks.insert(rank),
            None => self.stall_sets.push((stall_set, BTreeSet::from([rank]))),
        }
    }

    fn unindex(&mut self, stall_set: StallSet, rank: Rank) {
        self.stall_sets.retain_mut(|(own, ranks)| {
            !(*own == stall_set && ranks.remove(&rank) && ranks.is_empty())
        });
    }

    fn remove(&mut self, waiter_id: WaiterId, deferred: &mut Deferred) {
        let Some(waiter) = self.waiters.remove(&waiter_id) else { return };
        self.unindex(waiter.stall_set, waiter.registration.rank);
        self.cost -= u64::from(waiter.cost);
        self.heavy.remove(&(waiter.cost, waiter_id));
        let Standing { priority, tenant, .. } = waiter.registration.standing;
        self.by_tenant.remove(&(priority, tenant, waiter_id));
        self.by_queue.remove(&(waiter.stall_set.queue(), waiter_id));
        self.watchers.retain(|&watcher| watcher != waiter_id);
        if let Some(run) = waiter.run.as_ref().map(RunLink::address) {
            self.followed.remove(run, waiter_id);
            self.move_resumed(run);
        }
        deferred.waiters.push(*waiter);
    }
}

const QUEUED: &str = "every rank in a stall set is that of a waiter";

/// The best of this priority that is not overdue.
fn best_of(ranks: &BTreeSet<Rank>, priority: Priority) -> Option<Rank> {
    ranks.range(Rank::first_of(priority)..).next().filter(|rank| rank.priority == priority).copied()
}

fn wake(waiter: &mut Waiter, deferred: &mut Deferred) {
    if let Some(waker) = waiter.waker.take() {
        deferred.wakeups.push(waker);
    }
}
