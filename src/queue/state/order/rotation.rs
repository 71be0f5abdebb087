//! Whose turn it is among the tenants of one priority.

use std::collections::BTreeMap;

use super::front_map::FrontMap;
use crate::Priority;
use crate::queue::state::labels::Labelled;
use crate::queue::store::{GroupId, LineId, Place, TenantId};

/// A tenant's place among the tenants. It only grows.
pub(super) type Turn = u64;

/// The first line of the tenant whose turn it is.
#[derive(Clone, Copy)]
pub(super) struct Front {
    pub(super) turn: Turn,
    pub(super) tenant: TenantId,
    pub(super) oldest: Place,
    pub(super) line: LineId,
    pub(super) group: GroupId,
}

#[derive(Default)]
pub(in crate::queue::state) struct Tenant {
    /// How many hand-outs make a turn.
    pub(in crate::queue::state) weight: u32,
    shares: [Share; 3],
}

/// A tenant at one priority.
#[derive(Default)]
struct Share {
    turn: Turn,
    /// The hand-outs that it has had in this turn.
    used: u32,
    /// The newest place that it has been handed.
    newest_served: Place,
    lines: usize,
    /// By their oldest places, those of its lines that have not been found blocked.
    open: FrontMap<Place, (LineId, GroupId)>,
}

/// A queue without `fair_by` has the one tenant `NO_LABEL`.
#[derive(Default)]
pub(in crate::queue::state) struct Rotation {
    pub(in crate::queue::state) tenants: Labelled<Tenant>,
    /// For each priority, the tenants that have an open line.
    turns: [FrontMap<Turn, TenantId>; 3],
    last_turn: Turn,
}

impl Rotation {
    #[inline]
    pub(super) fn is_empty(&self, level: Priority) -> bool {
        self.turns[level as usize].is_empty()
    }

    #[inline]
    pub(super) fn front(&self, level: Priority) -> Option<Front> {
        let (turn, tenant) = self.turns[level as usize].first()?;
        let open = &self.tenants[tenant].shares[level as usize].open;
        let (oldest, (line, group)) = open.first()?;
        Some(Front { turn, tenant, oldest, line, group })
    }

    pub(in crate::queue::state) fn next_tenant(&self, level: Priority) -> Option<TenantId> {
        self.turns[level as usize].first().map(|(_, tenant)| tenant)
    }

    /// A tenant that had no line goes to the back, so it saves nothing up while it is idle.
    pub(super) fn count_line(&mut self, level: Priority, tenant: TenantId) {
        let share = &mut self.tenants[tenant].shares[level as usize];
        if share.lines == 0 {
            self.last_turn += 1;
            (share.turn, share.used, share.newest_served) = (self.last_turn, 0, 0);
        }
        share.lines += 1;
    }

    pub(super) fn uncount_line(&mut self, level: Priority, tenant: TenantId) {
        self.tenants[tenant].shares[level as usize].lines -= 1;
    }

    /// Closes the line that is open under the place `closed`, and opens another or the same.
    #[inline]
    pub(super) fn exchange(
        &mut self,
        level: Priority,
        tenant: TenantId,
        closed: Option<Place>,
        opened: Option<(Place, (LineId, GroupId))>,
    ) {
        let share = &mut self.tenants[tenant].shares[level as usize];
        let had_open = !share.open.is_empty();
        closed.and_then(|place| share.open.remove(place));
        if let Some((place, line)) = opened {
            share.open.insert(place, line);
        }
        match (had_open, !share.open.is_empty()) {
            (false, true) => self.turns[level as usize].insert(share.turn, tenant),
            (true, false) => _ = self.turns[level as usize].remove(share.turn),
            _ => {}
        }
    }

    /// Whether the tenant has spent a turn on a newer key than the one with this place.
    pub(super) fn has_overtaken(&self, level: Priority, tenant: TenantId, place: Place) -> bool {
        place < self.tenants[tenant].shares[level as usize].newest_served
    }

    /// Counts a hand-out, and sends the tenant to the back if that ends its turn.
    pub(super) fn charge(&mut self, level: Priority, tenant: TenantId, place: Place) {
        let Tenant { weight, shares } = &mut self.tenants[tenant];
        let (share, turns) = (&mut shares[level as usize], &mut self.turns[level as usize]);
        (share.used, share.newest_served) = (share.used + 1, share.newest_served.max(place));
        if share.used >= *weight {
            self.last_turn += 1;
            if turns.remove(share.turn).is_some() {
                turns.insert(self.last_turn, tenant);
            }
            (share.turn, share.used) = (self.last_turn, 0);
        }
    }

    /// Returns the tenants' open lines, and how many lines they have in all.
    pub(super) fn check_invariants(&self, level: Priority) -> (BTreeMap<Place, LineId>, usize) {
        let shares = || self.tenants.iter().map(|(id, it)| (id, &it.shares[level as usize]));
        let turns = shares().filter(|(_, share)| !share.open.is_empty());
        let turns = BTreeMap::from_iter(turns.map(|(id, it)| (it.turn, id)));
        assert!(self.turns[level as usize].iter().eq(turns), "the turns are out of order");
        let open = shares().flat_map(|(_, share)| share.open.iter());
        let open = open.map(|(place, (line, _))| (place, line)).collect();
        (open, shares().map(|(_, share)| share.lines).sum())
    }
}
