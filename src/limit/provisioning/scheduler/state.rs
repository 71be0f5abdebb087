//! The scheduler's fields.

use std::collections::BTreeSet;
use std::num::NonZeroU64;

use super::activations::Activations;
use super::backlogs::Backlogs;
use super::caps::UNLIMITED;
use super::classes::Classes;
use super::sorted::SortedSet;
use super::waiter::Waiter;
use crate::collections::hashed_map::{HashedMap, Position};
use crate::collections::wait_list::WaiterId;
use crate::context::Heirs;
use crate::pace::rank::{Rank, Ranks, Standing};

pub(crate) struct Scheduler {
    /// Boxed, since a table has several times as many buckets as entries.
    pub(super) waiters: HashedMap<WaiterId, Box<Waiter>>,
    pub(super) classes: Classes,
    pub(super) activations: Activations,
    pub(super) ranks: Ranks,
    /// The waiters that have no slot set aside, and those that have one.
    pub(super) backlogs: Backlogs,
    pub(super) offers: SortedSet<Rank>,
    /// The id of the latest waiter.
    pub(super) newest: WaiterId,
    pub(super) failures: usize,
    pub(super) failure_budget: usize,
    /// The slots that permits hold or have set aside.
    pub(super) permits: usize,
    /// The permits that wait in a run, and have told it that the end of another permit will let
    /// them in. They are woken if that stops being so.
    pub(super) awaiting_permits: BTreeSet<WaiterId>,
    /// The waiters that have an [expected cohort](Waiter::expected_cohort), and some that had one.
    pub(super) expected_to_park: Vec<WaiterId>,
    pub(super) heirs: Heirs,
    pub(super) last_heir: NonZeroU64,
    /// Whether this step has to look for offers that no longer fit.
    pub(super) may_be_exceeded: bool,
    /// The tenants whose oldest waiter may have changed in this step.
    pub(super) advanced: Vec<Standing>,
    /// The waiters that have gone with their links, each with the hash of its key.
    pub(crate) abandoned: Vec<(u64, WaiterId)>,
}

/// Ids are consecutive and not chosen by users, so one multiplication spreads them.
pub(super) fn hash(waiter_id: WaiterId) -> u64 {
    let product = waiter_id.get().wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}

impl Scheduler {
    pub(crate) fn new(limit: usize) -> Self {
        let (waiters, activations, ranks, backlogs, offers, awaiting_permits, advanced, abandoned) =
            Default::default();
        Self {
            waiters,
            classes: Classes::new(limit),
            activations,
            ranks,
            backlogs,
            offers,
            newest: WaiterId::MIN,
            failures: 0,
            failure_budget: UNLIMITED,
            permits: 0,
            awaiting_permits,
            expected_to_park: Vec::new(),
            heirs: Heirs::default(),
            last_heir: NonZeroU64::MIN,
            may_be_exceeded: false,
            advanced,
            abandoned,
        }
    }

    /// Whether [`dispatch`](Self::dispatch) would find nothing to do.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.waiters.len() == 0
            && self.classes.is_settled()
            && self.classes.caps.rotating_kinds.is_empty()
    }

    #[inline]
    pub(crate) fn is_halted(&self) -> bool {
        self.failures >= self.failure_budget
    }

    pub(super) fn find(&self, waiter_id: WaiterId) -> Option<Position> {
        self.waiters.find(hash(waiter_id), &waiter_id)
    }
}
