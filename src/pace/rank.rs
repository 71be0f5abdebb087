//! The one order of the waiters at every shared budget: by priority, then by their tenant's share, then
//! by age.
//!
//! The share is a fair-queuing tag. Each waiter of a tenant gets a tag one step after the last, and a step
//! is shorter the heavier the tenant is. So ordering by tag interleaves the tenants by their weights. A waiter
//! has one tag, so every line of a budget can use the same order, and lines cannot deadlock.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::priority::Priority;
use crate::collections::wait_list::WaiterId;

/// The step of a tenant whose weight is 1. Any weight leaves a step of at least 1.
const LONGEST_STEP: u128 = 1 << 32;

/// One tenant of one queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TenantKey {
    pub(crate) queue: u64,
    pub(crate) id: u32,
}

/// What a waiter brings from its run. Outside a run it has the default, which makes a line FIFO.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Standing {
    pub(crate) priority: Priority,
    /// How long the tenant's own line was when the run began to wait, as a power of two. It ranks nobody,
    /// and only says whose turns are worth inheriting.
    pub(crate) backlog: u8,
    /// All waiters that have none share the turns of one tenant.
    pub(crate) tenant: Option<TenantKey>,
    /// Zero counts as one.
    pub(crate) weight: u32,
}

impl Standing {
    /// For a tenant that has so many `keys` waiting for anything.
    pub(crate) fn new(
        priority: Priority,
        tenant: Option<TenantKey>,
        weight: u32,
        keys: usize,
    ) -> Self {
        let rounds = keys / weight.max(1) as usize;
        Self { priority, backlog: (usize::BITS - rounds.leading_zeros()) as u8, tenant, weight }
    }

    /// Whether a waiter would move up if it had this in place of `other`.
    pub(crate) fn is_better_than(self, other: Self) -> bool {
        let is_quieter = self.tenant.is_some() && self.tenant != other.tenant;
        self.priority > other.priority
            || (self.priority == other.priority && is_quieter && self.backlog < other.backlog)
    }

    fn step(self) -> u128 {
        LONGEST_STEP / u128::from(self.weight.max(1))
    }
}

/// The standings of those who wait for one thing.
#[derive(Default)]
pub(crate) struct Lenders {
    by_priority: [usize; 3],
    /// How many have each, of those that have a tenant.
    of_tenants: BTreeMap<Standing, usize>,
}

impl Lenders {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.by_priority.iter().sum()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn insert(&mut self, standing: Standing) {
        self.by_priority[standing.priority as usize] += 1;
        if standing.tenant.is_some() {
            *self.of_tenants.entry(standing).or_default() += 1;
        }
    }

    pub(crate) fn remove(&mut self, standing: Standing) {
        self.by_priority[standing.priority as usize] -= 1;
        if let Entry::Occupied(mut waiters) = self.of_tenants.entry(standing) {
            *waiters.get_mut() -= 1;
            if *waiters.get() == 0 {
                waiters.remove();
            }
        }
    }

    /// The highest priority, with the quietest tenant that has it, if that is quieter than the heir's.
    pub(crate) fn best_for(&self, heir: Standing) -> Standing {
        let priority = Priority::highest(self.by_priority.map(|waiters| waiters > 0));
        let priority = priority.unwrap_or(Priority::Low);
        let (own, first) =
            (Standing { priority, ..heir }, Standing { priority, ..Standing::default() });
        let mut quieter =
            self.of_tenants.range(first..).take_while(|it| it.0.backlog < own.backlog);
        quieter.find(|it| it.0.tenant != own.tenant).map_or(own, |(&lender, _)| lender)
    }
}

/// Who goes first, the least first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    level: Level,
    tag: u128,
    /// The order of arrival, which makes every rank unique.
    pub(crate) place: WaiterId,
    pub(crate) priority: Priority,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    /// It has been passed over as often as is allowed, and now comes before any priority.
    Overdue,
    Of(Reverse<Priority>),
}

impl Rank {
    /// Comes before every waiter.
    pub(crate) const MIN: Self =
        Self { level: Level::Overdue, tag: 0, place: WaiterId::MIN, priority: Priority::Low };

    /// The start of each level: the overdue waiters, and then each priority.
    pub(crate) fn levels() -> [Self; 4] {
        let [low, normal, high] = Priority::ALL.map(Self::first_of);
        [Self::MIN, high, normal, low]
    }

    pub(crate) fn start_of_level(self) -> Self {
        if self.is_overdue() { Self::MIN } else { Self::first_of(self.priority) }
    }

    /// The same waiter, with the nearest tag that sorts it by age between two others of its tenant.
    pub(crate) fn between(self, older: Option<Self>, younger: Option<Self>) -> Self {
        let tag = older.map_or(self.tag, |older| self.tag.max(older.tag));
        Self { tag: younger.map_or(tag, |younger| tag.min(younger.tag)), ..self }
    }

    /// Comes before every waiter of this priority that is not overdue, and after all of a higher one.
    pub(crate) fn first_of(priority: Priority) -> Self {
        Self { level: Level::Of(Reverse(priority)), tag: 0, place: WaiterId::MIN, priority }
    }

    /// The same waiter, once [`PassedOver`](super::priority::PassedOver) says that it has to be next.
    /// Overdue waiters go by age, since the tags of two priorities say nothing about each other.
    pub(crate) fn overdue(self) -> Self {
        Self { level: Level::Overdue, tag: 0, ..self }
    }

    pub(crate) fn is_overdue(self) -> bool {
        self.level == Level::Overdue
    }
}

/// The tag that one line would give a newcomer. One that joins several lines takes the greatest offer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Offer {
    /// Nobody waits there, so any tag would do.
    Alone(u128),
    /// Only other tenants do. The earliest tag is within a round in every such line.
    NextRound(Reverse<u128>),
    /// Its own tenant does. The latest tag keeps it behind those waiters in every line.
    BehindOwn(u128),
}

impl Offer {
    pub(crate) fn rank(self, standing: Standing, place: WaiterId) -> Rank {
        let (Self::Alone(tag) | Self::NextRound(Reverse(tag)) | Self::BehindOwn(tag)) = self;
        Rank { tag, place, ..Rank::first_of(standing.priority) }
    }
}

/// Gives out the ranks of one budget. It keeps nothing of a tenant that has no waiter.
#[derive(Default)]
pub(crate) struct Ranks {
    /// For each priority, the highest tag that has been served. A tenant that had no waiter starts from
    /// here, so it has saved nothing up.
    served: [u128; 3],
    backlogs: BTreeMap<(Priority, Option<TenantKey>), Backlog>,
}

#[derive(Default)]
struct Backlog {
    waiters: u64,
    last_tag: u128,
}

impl Ranks {
    /// The tag for a new waiter, which may take one rank from several lines. `first` is the best
    /// of its priority that is waiting here. That may have been overtaken many times, and a newcomer must
    /// not go behind all that have.
    pub(crate) fn offer(&self, standing: Standing, first: Option<Rank>) -> Offer {
        let (served, step) = (self.served[standing.priority as usize], standing.step());
        let served = first.map_or(served, |first| first.tag.min(served));
        match self.backlogs.get(&(standing.priority, standing.tenant)) {
            // The last tag is a floor, so a tenant's own waiters always go by age.
            Some(backlog) => Offer::BehindOwn(backlog.last_tag.max(served) + step),
            None if first.is_some() => Offer::NextRound(Reverse(served + step)),
            None => Offer::Alone(served + step),
        }
    }

    /// Counts a new waiter, which has to `leave` with the same standing. Where it is alone, the tags go on
    /// from its own.
    pub(crate) fn enter(&mut self, standing: Standing, rank: Rank, is_alone: bool) {
        let backlog = self.backlogs.entry((standing.priority, standing.tenant)).or_default();
        (backlog.waiters, backlog.last_tag) = (backlog.waiters + 1, rank.tag);
        if is_alone {
            self.serve(Rank { tag: rank.tag.saturating_sub(standing.step()), ..rank });
        }
    }

    /// How many tenants have waiters. One counts once for each of its priorities.
    pub(crate) fn tenants(&self) -> usize {
        self.backlogs.len()
    }

    /// The rank of a new waiter, for a budget that itself knows the `last` waiter of each tenant, and so
    /// needs no `enter` and `leave`. The waiter starts no further back than the `front` of its lines.
    pub(crate) fn after(
        &self,
        standing: Standing,
        place: WaiterId,
        last: Option<Rank>,
        front: Option<Rank>,
    ) -> Rank {
        let served = self.served[standing.priority as usize];
        let start = front.map_or(served, |front| front.tag.min(served));
        let tag = last.map_or(start, |last| last.tag.max(start)) + standing.step();
        Rank { tag, place, ..Rank::first_of(standing.priority) }
    }

    /// As `serve`, for a rank from `offer`. Waiters that gave up and came back can all have one tag, far ahead.
    /// Moving on by one step at most keeps a newcomer from going behind them all.
    pub(crate) fn serve_offered(&mut self, standing: Standing, rank: Rank) {
        let tag = rank.tag.min(self.served[rank.priority as usize] + standing.step());
        self.serve(Rank { tag, ..rank });
    }

    /// Whether a later tag has been served.
    pub(crate) fn has_passed(&self, rank: Rank) -> bool {
        rank.tag < self.served[rank.priority as usize]
    }

    /// Notes that a waiter has been given what it waited for.
    pub(crate) fn serve(&mut self, rank: Rank) {
        let served = &mut self.served[rank.priority as usize];
        *served = rank.tag.max(*served);
    }

    /// Notes that a waiter is gone, served or not.
    pub(crate) fn leave(&mut self, standing: Standing) {
        let key = (standing.priority, standing.tenant);
        let backlog = self.backlogs.get_mut(&key).expect("a waiter leaves once");
        backlog.waiters -= 1;
        if backlog.waiters == 0 {
            self.backlogs.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Priority::{High, Low, Normal};

    fn standing(priority: Priority, id: u32, keys: usize) -> Standing {
        Standing::new(priority, Some(TenantKey { queue: 0, id }), 1, keys)
    }

    #[test]
    fn only_the_turn_of_another_and_quieter_tenant_is_worth_having() {
        let own = standing(Normal, 1, 8);
        assert!(standing(Normal, 2, 7).is_better_than(own));
        for other in [standing(Normal, 2, 15), standing(Normal, 1, 0), Standing::default()] {
            assert!(!other.is_better_than(own), "{other:?}");
        }
        let mut lenders = Lenders::default();
        lenders.insert(standing(High, 2, 8));
        assert_eq!(lenders.best_for(own), standing(High, 1, 8));
    }

    #[test]
    fn overdue_waiters_go_by_age_whatever_their_tags() {
        let older = Offer::Alone(9).rank(standing(Low, 1, 0), WaiterId::MIN);
        let younger = Offer::Alone(1).rank(standing(Normal, 1, 0), WaiterId::MIN.next());
        assert!(older.overdue() < younger.overdue());
    }

    #[test]
    fn a_request_for_several_lines_is_within_a_round_of_each_in_which_others_wait() {
        let own = standing(Normal, 1, 0);
        let at = |round| Offer::Alone(round * LONGEST_STEP).rank(own, WaiterId::MIN);
        let offers = [(1, false), (5, true), (7, true), (9, false)].map(|(round, has_waiter)| {
            let mut ranks = Ranks::default();
            ranks.serve(at(round));
            ranks.offer(own, has_waiter.then(|| at(round)))
        });
        assert_eq!(offers.into_iter().max().unwrap().rank(own, WaiterId::MIN), at(6));
    }

    #[test]
    fn serving_a_tag_that_is_far_ahead_sets_a_newcomer_back_by_one_round() {
        let (mut ranks, own) = (Ranks::default(), standing(Normal, 1, 0));
        ranks.serve_offered(own, Offer::Alone(100 * LONGEST_STEP).rank(own, WaiterId::MIN));
        assert_eq!(ranks.offer(own, None), Offer::Alone(2 * LONGEST_STEP));
    }
}
