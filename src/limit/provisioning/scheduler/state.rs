//! The scheduler's fields.

use std::collections::BTreeSet;
use std::num::NonZeroU64;

use super::caps::UNLIMITED;
use super::classes::Classes;
use super::roll::Roll;
use super::sorted::SortedSet;
use super::turns::Turns;
use super::waiter::Waiter;
use crate::collections::hashed_map::{HashedMap, Position};
use crate::collections::wait_list::WaiterId;
use crate::context::Heirs;
use crate::pace::rank::{Rank, Ranks, Standing};

pub(crate) struct Scheduler {
    /// Boxed, since a table has several times as many buckets as entries.
    pub(super) waiters: HashedMap<WaiterId, Box<Waiter>>,
    pub(super) classes: Classes,
    pub(super) turns: Turns,
    pub(super) ranks: Ranks,
    /// The waiters that have no slot set aside, and those that have one.
    pub(super) roll: Roll,
    pub(super) offers: SortedSet<Rank>,
    /// The last place that has been given out.
    pub(super) newest: WaiterId,
    pub(super) failures: usize,
    pub(super) failure_budget: usize,
    /// The slots that permits hold or have set aside.
    pub(super) permits: usize,
    /// The permits that wait in a run, and have told it that they do not depend on another run.
    pub(super) hopeful: BTreeSet<WaiterId>,
    /// The waiters that have an [expected cohort](Waiter::expected_cohort), and some that had one.
    pub(super) expected_to_park: Vec<WaiterId>,
    pub(super) heirs: Heirs,
    pub(super) last_heir: NonZeroU64,
    /// Whether this step has to look for offers that no longer fit.
    pub(super) may_be_exceeded: bool,
    /// The tenants whose oldest waiter may have changed in this step.
    pub(super) advanced: Vec<Standing>,
    /// The places that have gone with their links, each with the hash of its key.
    pub(crate) abandoned: Vec<(u64, WaiterId)>,
}

/// Places are consecutive and not chosen by users, so one multiplication spreads them.
pub(super) fn hash(place: WaiterId) -> u64 {
    let product = place.get().wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}

impl Scheduler {
    pub(crate) fn new(limit: usize) -> Self {
        let (waiters, turns, ranks, roll, offers, hopeful, advanced, abandoned) =
            Default::default();
        Self {
            waiters,
            classes: Classes::new(limit),
            turns,
            ranks,
            roll,
            offers,
            newest: WaiterId::MIN,
            failures: 0,
            failure_budget: UNLIMITED,
            permits: 0,
            hopeful,
            expected_to_park: Vec::new(),
            heirs: Heirs::default(),
            last_heir: NonZeroU64::MIN,
            may_be_exceeded: false,
            advanced,
            abandoned,
        }
    }

    /// Whether [`hand_out`](Self::hand_out) would find nothing to do.
    #[inline]
    pub(crate) fn is_at_rest(&self) -> bool {
        self.waiters.len() == 0
            && self.classes.is_settled()
            && self.classes.caps.turn_kinds.is_empty()
    }

    #[inline]
    pub(crate) fn is_halted(&self) -> bool {
        self.failures >= self.failure_budget
    }

    pub(super) fn find(&self, place: WaiterId) -> Option<Position> {
        self.waiters.find(hash(place), &place)
    }
}
