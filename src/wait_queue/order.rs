//! Whose turn it is in one line.
//!
//! Waiters go by [`Rank`], but no budget is kept for a run that cannot go on. To find one that can
//! without waking each in turn, they are split in [`Class`]es, of which only the first counts. The *leader*
//! is the best of those firsts that can go on. The *candidates* are the leader and the stalled firsts ahead
//! of it, which may get a worker at any moment.
//!
//! While a first lacks a worker, it is the workers that are scarce, and its queue that knows which tenant is
//! owed one. So the line *invites* the oldest waiters of the tenants that have had the least of the workers: it
//! wakes them, and those that the queue prefers overtake.
//!
//! Invariants, which `settle` restores after every change:
//!
//! - While there is room, each candidate watches the clock, is away, or has been woken.
//! - The line follows the leader's run, and settles again if that stalls.
//! - A request has one rank in all its lines. A line that moves it up changes its own copy and wakes
//!   it, and its next poll changes the others. So a request only ever waits for a better one, and lines
//!   cannot deadlock.
//!
//! The line's mutex is taken inside its budget's, and a run's link inside that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use super::usages::Usages;
use super::waiter::{Class, Seat, Stance, Waiter};
use crate::Priority;
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::context::{RunLink, Subscription};
use crate::pace::priority::PassedOver;
use crate::pace::rank::{Lenders, Offer, Rank, Ranks, Standing, TenantKey};
use crate::sync::{Mutex, MutexGuard};

/// How many rounds of all tenants may pass the oldest waiter by, where tags come from several lines.
const ROUNDS_OF_PATIENCE: u64 = 10;
/// How many tenants are invited at each stall, pass or return of room. More than the one that passes, and too few for a herd.
const INVITATIONS: usize = 2;

/// What is woken and dropped once every mutex is released. Declare it before the guards.
#[derive(Default)]
pub(crate) struct Leftovers {
    wakeups: Wakeups,
    waiters: Vec<Waiter>,
}

/// A handle to a line. It has a mutex of its own, so that a run which stalls can reach it without the key.
#[derive(Clone)]
pub(crate) struct Line(Arc<Mutex<Order>>);

impl Default for Line {
    fn default() -> Self {
        Self(Arc::new_cyclic(|this| Mutex::new(Order { this: this.clone(), ..Order::default() })))
    }
}

impl Line {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Order> {
        self.0.lock()
    }
}

struct OnStall(Weak<Mutex<Order>>);

impl Wake for OnStall {
    fn wake(self: Arc<Self>) {
        let mut leftovers = Leftovers::default();
        if let Some(order) = self.0.upgrade() {
            let mut order = order.lock();
            order.settle(&mut leftovers);
            order.invite(&mut leftovers);
        }
    }
}

/// A request *enters* all its lines at once, which fixes its rank. It *stands* only in those that it has
/// reached.
#[derive(Default)]
pub(crate) struct Order {
    this: Weak<Mutex<Order>>,
    ranks: Ranks,
    /// Those that have entered.
    lenders: Lenders,
    /// Those that stand here, oldest first. Boxed, since most lines hold one, and a node has room for 11.
    waiters: BTreeMap<WaiterId, Box<Waiter>>,
    /// None is empty.
    classes: Vec<(Class, BTreeSet<Rank>)>,
    by_tenant: BTreeSet<(Priority, Option<TenantKey>, WaiterId)>,
    /// The sum of the waiters' costs.
    cost: u64,
    /// The waiters that a lower burst can refuse. Every rate admits a cost of 1.
    heavy: BTreeSet<(u32, WaiterId)>,
    /// The candidates that have seen the budget as it is, and have set their alarms by it.
    watchers: Vec<WaiterId>,
    leaders_run: Option<Subscription>,
    usages: Usages,
    passed_over: PassedOver,
    /// The oldest waiter, and how often younger ones have been served before it.
    oldest_passed_over: Option<(WaiterId, u64)>,
    /// No time would help the leader, so it is not woken.
    is_full: bool,
}

/// # For a request
impl Order {
    pub(crate) fn offer(&self, standing: Standing) -> Offer {
        self.ranks.offer(standing, self.front(standing))
    }

    /// The rank from which a round is counted for this tenant.
    fn front(&self, standing: Standing) -> Option<Rank> {
        let queue = standing.tenant.map(|tenant| tenant.queue);
        // Another queue's stalled runs fall behind the times, and are no measure for a newcomer.
        let classes = self.classes.iter().filter(|(class, ranks)| {
            (queue.is_some() && class.queue() == queue) || self.first_of(ranks).can_go_on()
        });
        classes.filter_map(|(_, ranks)| best_of(ranks, standing.priority)).min()
    }

    /// It has to [`leave`](Self::leave).
    pub(crate) fn enter(&mut self, seat: &Seat) {
        let priority = seat.standing.priority;
        let is_alone = self.classes.iter().all(|(_, ranks)| best_of(ranks, priority).is_none());
        self.ranks.enter(seat.standing, seat.rank, is_alone);
        self.lenders.insert(seat.standing);
    }

    /// Takes over the rank that this line has given a request that it moved up.
    pub(crate) fn update(&self, seat: &mut Seat) {
        if let Some(waiter) = self.waiters.get(&seat.rank.place) {
            seat.rank = seat.rank.min(waiter.seat.rank);
        }
    }

    /// Whether it is the turn of a request that is being polled. It then has to stand, step out or leave.
    pub(crate) fn is_next(&mut self, seat: &Seat, run: Option<&RunLink>) -> bool {
        self.sort_out_suspended();
        let own = Class::of(run);
        self.classes.iter().all(|(class, ranks)| {
            let first = self.first_of(ranks);
            let is_ahead = first.seat.rank < seat.rank;
            !is_ahead || (*class != own && !first.can_go_on())
        })
    }

    pub(crate) fn was_overtaken(&self, seat: &Seat) -> bool {
        self.waiters.get(&seat.rank.place).is_some_and(|waiter| waiter.was_overtaken)
    }

    /// Joins those that stand here, or stays among them.
    pub(crate) fn stand(
        &mut self,
        seat: &Seat,
        cost: u32,
        stance: Stance,
        (waker, run): (Waker, Option<&RunLink>),
        leftovers: &mut Leftovers,
    ) {
        let (place, class, was_overtaken) =
            (seat.rank.place, Class::of(run), self.was_overtaken(seat));
        self.remove(place, leftovers);
        let (seat, run, waker) = (*seat, run.cloned(), Some(waker));
        let is_overtaking = self.stalled_tenants().any(|(rank, _, tenant)| {
            rank < seat.rank
                && seat
                    .standing
                    .tenant
                    .is_some_and(|own| own.queue == tenant.queue && own != tenant)
        });
        self.file(class, seat.rank);
        self.waiters.insert(
            place,
            Box::new(Waiter {
                seat,
                cost,
                class,
                run,
                stance,
                was_overtaken,
                is_overtaking,
                waker,
            }),
        );
        self.by_tenant.insert((seat.standing.priority, seat.standing.tenant, place));
        self.cost += u64::from(cost);
        self.heavy.extend((cost > 1).then_some((cost, place)));
        self.watchers.extend((stance == Stance::Next).then_some(place));
        self.renew_invitation(seat.standing);
        self.catch_up(seat.standing, leftovers);
        self.settle(leftovers);
    }

    /// For a request that an earlier key holds up. It keeps its rank.
    pub(crate) fn step_out(&mut self, seat: &Seat, leftovers: &mut Leftovers) {
        self.remove(seat.rank.place, leftovers);
        self.renew_invitation(seat.standing);
        self.settle(leftovers);
    }

    pub(crate) fn leave(&mut self, seat: &Seat, leftovers: &mut Leftovers) {
        self.remove(seat.rank.place, leftovers);
        if self.ranks.tenants() == 1 {
            // Nobody is owed the gap that it leaves, so the next tenant's tags start after it.
            self.ranks.serve(seat.rank);
        }
        self.renew_invitation(seat.standing);
        self.catch_up(seat.standing, leftovers);
        self.ranks.leave(seat.standing);
        self.lenders.remove(seat.standing);
        self.settle(leftovers);
    }

    /// As [`leave`](Self::leave), for a request that has taken its budget.
    pub(crate) fn serve(&mut self, seat: &Seat, leftovers: &mut Leftovers) {
        self.remove(seat.rank.place, leftovers);
        self.ranks.serve_offered(seat.standing, seat.rank);
        self.overtake(Some(seat.rank));
        self.bound_priorities(seat.rank, leftovers);
        self.bound_age(seat, leftovers);
        self.leave(seat, leftovers);
        self.invite(leftovers);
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

    /// Whether any request has entered and not left.
    pub(crate) fn is_in_use(&self) -> bool {
        self.ranks.tenants() > 0
    }

    /// The cost of those that stand here, if any of them can go on. If none can, a newcomer may pass.
    pub(crate) fn backlog(&self) -> Option<u64> {
        self.leader().map(|_| self.cost)
    }

    /// Notes that budget has gone to a request of this rank, or to one that never entered.
    pub(crate) fn overtake(&mut self, by: Option<Rank>) {
        for first in self.classes.iter().filter_map(|(_, ranks)| ranks.first()) {
            let waiter = self.waiters.get_mut(&first.place).expect(STANDS);
            waiter.was_overtaken |=
                waiter.stance != Stance::Away && by.is_none_or(|by| *first < by);
        }
    }

    /// Wakes nobody. If there is room again, the budget has changed.
    pub(crate) fn set_full(&mut self, is_full: bool) {
        self.is_full = is_full;
    }

    /// Only the candidates watch the clock, so they alone have to hear of it.
    pub(crate) fn budget_changed(&mut self, leftovers: &mut Leftovers) {
        self.watchers.clear();
        self.settle(leftovers);
        self.invite(leftovers);
    }

    pub(crate) fn wake_heavier_than(&mut self, burst: u32, leftovers: &mut Leftovers) {
        for (_, place) in self.heavy.iter().rev().take_while(|&&(cost, _)| cost > burst) {
            wake(self.waiters.get_mut(place).expect(STANDS), leftovers);
        }
    }

    pub(crate) fn check_invariants(&self) {
        let costs = self.waiters.values().map(|waiter| u64::from(waiter.cost));
        assert_eq!(self.cost, costs.sum(), "a line's cost differs from its waiters'");
        let filed =
            self.classes.iter().flat_map(|(class, ranks)| ranks.iter().map(move |it| (class, it)));
        assert_eq!(filed.clone().count(), self.waiters.len(), "a waiter is not in one class");
        for (class, rank) in filed {
            let waiter = &self.waiters[&rank.place];
            assert_eq!((waiter.class, waiter.seat.rank), (*class, *rank), "a waiter is misfiled");
        }
    }
}

impl Order {
    fn first_of(&self, ranks: &BTreeSet<Rank>) -> &Waiter {
        &self.waiters[&ranks.first().expect("no class is empty").place]
    }

    fn leader(&self) -> Option<&Waiter> {
        let firsts = self.classes.iter().map(|(_, ranks)| self.first_of(ranks));
        firsts.filter(|first| first.can_go_on()).min_by_key(|first| first.seat.rank)
    }

    fn settle(&mut self, leftovers: &mut Leftovers) {
        // A run may stall just before it is followed, so the leader is sought again after that.
        let leader = loop {
            self.sort_out_suspended();
            let leader = self.leader();
            let (rank, run) =
                (leader.map(|it| it.seat.rank), leader.and_then(|it| it.run.as_ref()));
            match (run, &self.leaders_run) {
                (None, None) => break rank,
                (Some(run), Some(followed)) if followed.link().is(run) => break rank,
                _ => {
                    let on_stall = || Arc::new(OnStall(self.this.clone())).into();
                    self.leaders_run = run.map(|run| run.watch(on_stall()));
                }
            }
        };
        let firsts = self.classes.iter().filter_map(|(_, ranks)| ranks.first());
        let candidates = firsts.filter(|&&first| leader.is_none_or(|leader| first <= leader));
        self.watchers.retain(|&place| candidates.clone().any(|it| it.place == place));
        for Rank { place, .. } in candidates {
            let waiter = self.waiters.get_mut(place).expect(STANDS);
            if !self.is_full && waiter.stance != Stance::Away && !self.watchers.contains(place) {
                wake(waiter, leftovers);
            }
        }
    }

    /// Whether a run lends its worker is decided after its poll, and `step_aside` only asks for it. So a
    /// waiter changes its class when it is first and is seen to have none.
    fn sort_out_suspended(&mut self) {
        let suspended = |order: &Self| {
            order.classes.iter().find_map(|(class, ranks)| {
                let Class::WithWorker(queue) = *class else { return None };
                let first = order.first_of(ranks);
                first.run.as_ref()?.is_suspended().then_some((first.seat.rank, queue))
            })
        };
        while let Some((rank, queue)) = suspended(self) {
            self.refile(rank.place, |waiter| {
                let class = if waiter.is_overtaking { Class::Overtaking } else { Class::Suspended };
                waiter.class = class(queue);
            });
        }
    }

    /// The firsts that lack a worker and have a tenant.
    fn stalled_tenants(&self) -> impl Iterator<Item = (Rank, Priority, TenantKey)> {
        self.classes.iter().filter_map(|(_, ranks)| {
            let first = self.first_of(ranks);
            let Standing { priority, tenant, .. } = first.seat.standing;
            Some((first.seat.rank, priority, tenant.filter(|_| first.lacks_worker())?))
        })
    }

    /// For each first that lacks a worker, wakes the oldest waiters of the tenants that have had the least.
    fn invite(&mut self, leftovers: &mut Leftovers) {
        if self.is_full || self.ranks.tenants() < 2 {
            return;
        }
        for (_, priority, stalled) in Vec::from_iter(self.stalled_tenants()) {
            for _ in 0..INVITATIONS {
                let Some(tenant) = self.usages.invite_next(priority, stalled) else { break };
                let oldest = self.oldest_of(priority, Some(tenant));
                let waiter = oldest.and_then(|place| self.waiters.get_mut(&place));
                if let Some(waiter) = waiter.filter(|it| it.stance != Stance::Away) {
                    wake(waiter, leftovers);
                }
            }
        }
    }

    fn oldest_of(&self, priority: Priority, tenant: Option<TenantKey>) -> Option<WaiterId> {
        let oldest = self.by_tenant.range((priority, tenant, WaiterId::MIN)..).next();
        oldest.filter(|it| (it.0, it.1) == (priority, tenant)).map(|it| it.2)
    }

    /// For a tenant whose waiter has been polled, or has left.
    fn renew_invitation(&mut self, standing: Standing) {
        let Standing { priority, tenant: Some(tenant), .. } = standing else { return };
        let oldest = self.oldest_of(priority, standing.tenant).map(|place| &self.waiters[&place]);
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

    /// Waiters that give up leave a gap in their tenant's tags, and must not push it ever further back. So
    /// the tenant's oldest is kept within a round of the front. A tenant that is alone goes by age.
    fn catch_up(&mut self, standing: Standing, leftovers: &mut Leftovers) {
        if self.ranks.tenants() == 1 {
            return;
        }
        let Some(place) = self.oldest_of(standing.priority, standing.tenant) else { return };
        let Waiter { seat, stance, .. } = *self.waiters[&place];
        let due = self.ranks.after(seat.standing, place, None, self.front(seat.standing));
        // A key that a request has already cleared must not move it up at the one where it waits.
        if (stance == Stance::Behind || !seat.has_several_keys) && due < seat.rank {
            let waiter = self.refile(place, |waiter| waiter.seat.rank = due);
            if seat.has_several_keys {
                wake(waiter, leftovers);
            }
        }
    }

    /// No priority is passed over more often than [`PassedOver`] allows.
    fn bound_priorities(&mut self, served: Rank, leftovers: &mut Leftovers) {
        // A class whose first is overdue gets the next turn that it can use. It may stay stalled for long,
        // and must not draw every promotion meanwhile.
        let classes = self.classes.iter().map(|(_, ranks)| ranks);
        let classes =
            classes.filter(|ranks| ranks.first().is_some_and(|first| !first.is_overdue()));
        let best =
            Priority::ALL.map(|level| classes.clone().filter_map(|it| best_of(it, level)).min());
        let waiting = best.map(|rank| rank.is_some());
        // A waiter behind a stalled one of a higher priority is overtaken by newer ones of its own. Those
        // must not count as its level's turn, or it would never be overdue.
        let is_out_of_order = classes.clone().any(|ranks| {
            ranks.first().is_some_and(|first| first.priority > served.priority)
                && best_of(ranks, served.priority).is_some_and(|best| best < served)
        });
        let level = if is_out_of_order { Priority::High } else { served.priority };
        self.passed_over.serve(level, waiting);
        if let Some(rank) = self.passed_over.overdue(waiting).and_then(|level| best[level as usize])
        {
            self.promote(rank.place, leftovers);
        }
    }

    /// A request for several keys has its tag from one of their lines, whose tags may be far ahead of this
    /// one's, or far behind. That must starve neither it nor the others.
    fn bound_age(&mut self, served: &Seat, leftovers: &mut Leftovers) {
        let Some((&place, oldest)) = self.waiters.first_key_value() else { return };
        let oldest = oldest.seat;
        if served.rank.place < place || !(served.has_several_keys || oldest.has_several_keys) {
            return;
        }
        let times = self.oldest_passed_over.filter(|it| it.0 == place).map_or(1, |it| it.1 + 1);
        self.oldest_passed_over = Some((place, times));
        let turns = served.standing.weight.max(1).div_ceil(oldest.standing.weight.max(1));
        let round = self.ranks.tenants() as u64 * u64::from(turns);
        if times >= round.saturating_mul(ROUNDS_OF_PATIENCE) && !oldest.rank.is_overdue() {
            self.promote(place, leftovers);
        }
    }

    fn promote(&mut self, place: WaiterId, leftovers: &mut Leftovers) {
        wake(self.refile(place, |waiter| waiter.seat.rank = waiter.seat.rank.overdue()), leftovers);
    }

    fn refile(&mut self, place: WaiterId, change: impl FnOnce(&mut Waiter)) -> &mut Waiter {
        let waiter = self.waiters.get_mut(&place).expect(STANDS);
        let old = (waiter.class, waiter.seat.rank);
        change(waiter);
        let new = (waiter.class, waiter.seat.rank);
        self.unfile(old.0, old.1);
        self.file(new.0, new.1);
        self.waiters.get_mut(&place).expect(STANDS)
    }

    fn file(&mut self, class: Class, rank: Rank) {
        match self.classes.iter_mut().find(|it| it.0 == class) {
            Some((_, ranks)) => _ = ranks.insert(rank),
            None => self.classes.push((class, BTreeSet::from([rank]))),
        }
    }

    fn unfile(&mut self, class: Class, rank: Rank) {
        self.classes
            .retain_mut(|(own, ranks)| !(*own == class && ranks.remove(&rank) && ranks.is_empty()));
    }

    fn remove(&mut self, place: WaiterId, leftovers: &mut Leftovers) {
        let Some(waiter) = self.waiters.remove(&place) else { return };
        self.unfile(waiter.class, waiter.seat.rank);
        self.cost -= u64::from(waiter.cost);
        self.heavy.remove(&(waiter.cost, place));
        self.by_tenant.remove(&(waiter.seat.standing.priority, waiter.seat.standing.tenant, place));
        self.watchers.retain(|&watcher| watcher != place);
        leftovers.waiters.push(*waiter);
    }
}

const STANDS: &str = "every rank in a class is that of a waiter";

/// The best of this priority that is not overdue.
fn best_of(ranks: &BTreeSet<Rank>, priority: Priority) -> Option<Rank> {
    ranks.range(Rank::first_of(priority)..).next().filter(|rank| rank.priority == priority).copied()
}

fn wake(waiter: &mut Waiter, leftovers: &mut Leftovers) {
    if let Some(waker) = waiter.waker.take() {
        leftovers.wakeups.push(waker);
    }
}
