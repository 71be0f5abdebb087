//! The one order of the waiters at every shared budget: by priority, then by their tenant's share, then
//! by age.
//!
//! The share is a fair-queuing tag. Each waiter of a tenant gets a tag one step after the last, and a step
//! is shorter the heavier the tenant is. So ordering by tag interleaves the tenants by their weights. A tag is
//! fixed when its waiter joins, so every line of a budget can use the same order, and lines cannot deadlock.

use std::cmp::Reverse;
use std::collections::BTreeMap;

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
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Standing {
    pub(crate) priority: Priority,
    /// All waiters that have none share the turns of one tenant.
    pub(crate) tenant: Option<TenantKey>,
    /// Zero counts as one.
    pub(crate) weight: u32,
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
    /// Comes before every waiter of this priority that is not overdue, and after all of a higher one.
    pub(crate) fn first_of(priority: Priority) -> Self {
        Self { level: Level::Of(Reverse(priority)), tag: 0, place: WaiterId::MIN, priority }
    }

    /// The same waiter, once [`PassedOver`](super::priority::PassedOver) says that it has to be next.
    pub(crate) fn overdue(self) -> Self {
        Self { level: Level::Overdue, ..self }
    }

    pub(crate) fn is_overdue(self) -> bool {
        self.level == Level::Overdue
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
    /// The rank of a new waiter. It has to `leave` with the same standing.
    pub(crate) fn join(&mut self, standing: Standing, place: WaiterId) -> Rank {
        let Standing { priority, tenant, weight } = standing;
        let (served, step) =
            (self.served[priority as usize], LONGEST_STEP / u128::from(weight.max(1)));
        let backlog = self.backlogs.entry((priority, tenant)).or_default();
        backlog.waiters += 1;
        // The second bound keeps waiters that gave up from pushing their tenant ever further back. The
        // last tag is a floor, so a tenant's own waiters always go by age.
        let next = backlog.last_tag.max(served) + step;
        backlog.last_tag =
            next.min(served + u128::from(backlog.waiters) * step).max(backlog.last_tag);
        Rank { tag: backlog.last_tag, place, ..Rank::first_of(priority) }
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
