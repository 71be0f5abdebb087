//! Everybody who waits, by tenant and priority. It gives a waiter its rank and its number in line.
//!
//! Among the waiters of one tenant and priority, the order of the ranks is that of the ages. A waiter
//! that comes from another priority, or back from an offer, has its tag adjusted to keep that so.

use std::collections::{BTreeMap, VecDeque};

use crate::Priority;
use crate::pace::rank::{Lenders, Rank, Standing, TenantKey};

/// The most ranks in a block. Counting takes a step for each block, and a change moves half of one.
const BLOCK: usize = 256;

#[derive(Default)]
pub(super) struct Roll {
    backlogs: BTreeMap<(Option<TenantKey>, Priority), Backlog>,
    lenders: Lenders,
}

/// A sorted list in blocks, none of which is empty.
#[derive(Default)]
struct Backlog(VecDeque<VecDeque<Rank>>);

/// Sooner than a table does, since blocks are not merged, and each may be left with one rank.
fn shrink<T>(list: &mut VecDeque<T>) {
    if list.len() < list.capacity() / 4 {
        list.shrink_to(2 * list.len());
    }
}

impl Backlog {
    /// The block and the index at which the ranks that come before end. The list must not be empty.
    fn locate(&self, is_before: impl Fn(&Rank) -> bool) -> (usize, usize) {
        let block = self.0.partition_point(|block| block.back().is_some_and(&is_before));
        match self.0.get(block) {
            Some(ranks) => (block, ranks.partition_point(is_before)),
            None => (block - 1, self.0[block - 1].len()),
        }
    }
}

impl Roll {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.lenders.len()
    }

    pub(super) fn lenders(&self) -> &Lenders {
        &self.lenders
    }

    /// Without a tenant, every line goes by priority and age, whatever the tags are.
    pub(super) fn has_tenants(&self) -> bool {
        self.backlogs.last_key_value().is_some_and(|((tenant, _), _)| tenant.is_some())
    }

    pub(super) fn oldest(&self, of: Standing) -> Option<Rank> {
        self.backlogs.get(&(of.tenant, of.priority))?.0.front()?.front().copied()
    }

    pub(super) fn newest(&self, of: Standing) -> Option<Rank> {
        self.backlogs.get(&(of.tenant, of.priority))?.0.back()?.back().copied()
    }

    /// Returns the rank that the waiter has from now on.
    pub(super) fn insert(&mut self, standing: Standing, rank: Rank) -> Rank {
        self.lenders.insert(standing);
        let backlog = self.backlogs.entry((standing.tenant, rank.priority)).or_default();
        if backlog.0.is_empty() {
            backlog.0.push_back([rank].into());
            return rank;
        }
        let (block, index) = backlog.locate(|other| other.place < rank.place);
        let blocks = &mut backlog.0;
        let older = match index {
            0 => block.checked_sub(1).and_then(|before| blocks[before].back()),
            _ => blocks[block].get(index - 1),
        };
        let rank = rank.between(older.copied(), blocks[block].get(index).copied());
        blocks[block].insert(index, rank);
        if blocks[block].len() == BLOCK {
            let newer = blocks[block].split_off(BLOCK / 2);
            blocks[block].shrink_to_fit();
            blocks.insert(block + 1, newer);
        }
        rank
    }

    pub(super) fn remove(&mut self, standing: Standing, rank: Rank) {
        let tenant = standing.tenant;
        self.lenders.remove(standing);
        let backlog = self.backlogs.get_mut(&(tenant, rank.priority)).expect("it is on the roll");
        let (block, index) = backlog.locate(|other| other.place < rank.place);
        let blocks = &mut backlog.0;
        blocks[block].remove(index);
        if !blocks[block].is_empty() {
            shrink(&mut blocks[block]);
        } else if blocks.len() > 1 {
            blocks.remove(block);
            shrink(blocks);
        } else {
            self.backlogs.remove(&(tenant, rank.priority));
        }
    }

    pub(super) fn ahead_of(&self, rank: Rank) -> usize {
        let ahead = |backlog: &Backlog| {
            let (block, index) = backlog.locate(|&other| other < rank);
            backlog.0.range(..block).map(VecDeque::len).sum::<usize>() + index
        };
        self.backlogs.values().map(ahead).sum()
    }

    pub(super) fn check_invariants(&self, mut waiters: Vec<(Option<TenantKey>, Rank)>) {
        assert_eq!(waiters.len(), self.len(), "the waiters are miscounted");
        let mut listed = Vec::new();
        for (&(tenant, _), backlog) in &self.backlogs {
            assert!(backlog.0.iter().flatten().is_sorted(), "a tenant's waiters are not by age");
            listed.extend(backlog.0.iter().flatten().map(|&rank| (tenant, rank)));
        }
        waiters.sort_unstable_by_key(|&(tenant, rank)| (tenant, rank.priority, rank.place));
        assert_eq!(listed, waiters, "the roll names others than wait");
    }
}
