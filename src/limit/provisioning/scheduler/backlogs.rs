//! All waiters by tenant and priority. This gives a newcomer its rank, and `explain` a waiter's
//! position.
//!
//! Among the waiters of one tenant and priority, the order of the ranks is that of the ages. A waiter
//! that comes from another priority, or back from an offer, has its tag adjusted to keep that so.

use std::collections::BTreeMap;

use super::sorted::SortedSet;
use crate::Priority;
use crate::pace::rank::{Lenders, Rank, Standing, TenantKey};

#[derive(Default)]
pub(super) struct Backlogs {
    /// By priority, the waiters that have no tenant.
    without_tenant: [SortedSet<Rank>; 3],
    /// None is empty.
    of_tenants: BTreeMap<(TenantKey, Priority), SortedSet<Rank>>,
    lenders: Lenders,
}

impl Backlogs {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.lenders.len()
    }

    pub(super) fn lenders(&self) -> &Lenders {
        &self.lenders
    }

    /// Without a tenant, waiters go by priority and age, whatever their tags are.
    pub(super) fn has_tenants(&self) -> bool {
        !self.of_tenants.is_empty()
    }

    fn backlog(&self, of: Standing) -> Option<&SortedSet<Rank>> {
        match of.tenant {
            None => Some(&self.without_tenant[of.priority as usize]),
            Some(tenant) => self.of_tenants.get(&(tenant, of.priority)),
        }
    }

    fn backlog_mut(&mut self, of: Standing) -> &mut SortedSet<Rank> {
        match of.tenant {
            None => &mut self.without_tenant[of.priority as usize],
            Some(tenant) => self.of_tenants.entry((tenant, of.priority)).or_default(),
        }
    }

    fn backlogs(&self) -> impl Iterator<Item = (Option<TenantKey>, &SortedSet<Rank>)> {
        let of_tenants = self.of_tenants.iter().map(|(&(tenant, _), ranks)| (Some(tenant), ranks));
        self.without_tenant.iter().map(|ranks| (None, ranks)).chain(of_tenants)
    }

    pub(super) fn oldest(&self, of: Standing) -> Option<Rank> {
        self.backlog(of)?.first()
    }

    pub(super) fn newest(&self, of: Standing) -> Option<Rank> {
        self.backlog(of)?.last()
    }

    /// Returns the rank that the waiter has from now on.
    pub(super) fn insert(&mut self, standing: Standing, rank: Rank) -> Rank {
        self.lenders.insert(standing);
        let backlog = self.backlog_mut(standing);
        let (older, younger) = backlog.around(|other| other.place < rank.place);
        let rank = rank.between(older, younger);
        backlog.insert(rank);
        rank
    }

    pub(super) fn remove(&mut self, standing: Standing, rank: Rank) {
        self.lenders.remove(standing);
        let backlog = self.backlog_mut(standing);
        backlog.remove_by_key(rank.place, |other| other.place);
        if let Some(tenant) = standing.tenant.filter(|_| backlog.is_empty()) {
            self.of_tenants.remove(&(tenant, standing.priority));
        }
    }

    pub(super) fn ahead_of(&self, rank: Rank) -> usize {
        self.backlogs().map(|(_, backlog)| backlog.count_before(|&other| other < rank)).sum()
    }

    pub(super) fn check_invariants(&self, mut waiters: Vec<(Option<TenantKey>, Rank)>) {
        assert_eq!(waiters.len(), self.len(), "the waiters are miscounted");
        assert!(!self.of_tenants.values().any(SortedSet::is_empty), "an idle tenant is kept");
        let listed = self.backlogs().flat_map(|(of, ranks)| ranks.iter().map(move |it| (of, it)));
        waiters.sort_unstable_by_key(|&(tenant, rank)| (tenant, rank.priority, rank.place));
        assert_eq!(Vec::from_iter(listed), waiters, "the roll is not the waiters by age");
    }
}
