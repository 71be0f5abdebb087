//! What this replica may do with each shard.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::replicas::Fence;
use crate::replicas::protocol::hash::SHARDS;
use crate::replicas::protocol::roster::Watermarks;

pub struct ShardTable {
    state: Mutex<State>,
    /// Some shards were opened.
    pub opened: Notify,
    /// The claims that held up a shard's move have ended.
    pub drained: Notify,
}

struct State {
    /// The shards that the roster has confirmed as ours.
    held: BTreeMap<u8, HeldShard>,
    /// A claim can outlive the fence that it was made under.
    claims: [Claims; SHARDS],
    /// Counts the times that shards were opened.
    openings: u64,
}

struct HeldShard {
    fence: Fence,
    claim_state: ClaimState,
    /// How often claims have held up the present move.
    failed_moves: u32,
}

#[derive(Clone, Copy)]
enum ClaimState {
    /// Claims are granted, since the opening with this number.
    Open(u64),
    /// The shard is new or about to move, since then.
    Closed(Instant),
}

#[derive(Clone, Copy, Default)]
struct Claims {
    count: usize,
    /// How often the shard was opened again, because long claims held up its move.
    reopenings: u64,
    /// The claims from before the last of those.
    long: usize,
}

impl HeldShard {
    fn open_since(&self) -> Option<u64> {
        match self.claim_state {
            ClaimState::Open(opening) if self.fence.is_held() => Some(opening),
            _ => None,
        }
    }
}

impl ShardTable {
    pub fn new() -> Self {
        let state =
            State { held: BTreeMap::new(), claims: [Claims::default(); SHARDS], openings: 0 };
        Self { state: Mutex::new(state), opened: Notify::new(), drained: Notify::new() }
    }

    pub fn open_token(&self, shard: u8) -> Option<u64> {
        let held = &self.state.lock().held;
        held.get(&shard).filter(|it| it.open_since().is_some()).map(|it| it.fence.token())
    }

    /// How many shards are ours, open or not. Their fences all last equally long.
    pub fn held(&self) -> usize {
        let held = &self.state.lock().held;
        held.values().next().filter(|first| first.fence.is_held()).map_or(0, |_| held.len())
    }

    /// The open shards that were opened after the opening `seen`, and the latest opening.
    pub fn opened_after(&self, seen: u64) -> (BTreeSet<u8>, u64) {
        let state = self.state.lock();
        let new = state.held.iter().filter(|(_, held)| held.open_since() > Some(seen));
        (new.map(|(shard, _)| *shard).collect(), state.openings)
    }

    /// Returns the fence, and what to hand to [`end_claim`](Self::end_claim).
    pub fn claim(&self, shard: u8) -> Option<(Fence, u64)> {
        let mut state = self.state.lock();
        let fence = state.held.get(&shard).filter(|it| it.open_since().is_some())?.fence.clone();
        let claims = &mut state.claims[usize::from(shard)];
        claims.count += 1;
        Some((fence, claims.reopenings))
    }

    pub fn end_claim(&self, shard: u8, reopenings: u64) {
        let mut state = self.state.lock();
        let is_closed = state
            .held
            .get(&shard)
            .is_some_and(|it| matches!(it.claim_state, ClaimState::Closed(_)));
        let claims = &mut state.claims[usize::from(shard)];
        let is_long = reopenings < claims.reopenings;
        claims.count -= 1;
        claims.long -= usize::from(is_long);
        if is_closed && claims.count == 0 || is_long && claims.long == 0 {
            self.drained.notify_one();
        }
    }

    /// Records that the roster with the revision `token` makes `listed` ours up to `until`.
    ///
    /// With `has_stayed`, we have been in the roster ever since the last call.
    pub fn confirm(
        &self,
        listed: &BTreeSet<u8>,
        watermarks: &Watermarks,
        token: u64,
        until: Instant,
        has_stayed: bool,
    ) {
        let held = &mut self.state.lock().held;
        for shard in listed {
            let fence = match held.get(shard) {
                Some(known) if known.fence.prolong(until) => continue,
                Some(known) if has_stayed => known.fence.regained(token, until),
                // The watermark was for the period that has just been lost.
                Some(_) => Fence::new(token, until, None),
                None => Fence::new(token, until, watermarks.get(shard).copied()),
            };
            let claim_state = ClaimState::Closed(Instant::now());
            held.insert(*shard, HeldShard { fence, claim_state, failed_moves: 0 });
        }
    }

    /// Ends the fences of the shards that the roster no longer has as ours.
    pub fn drop_all_but(&self, listed: &BTreeSet<u8>) {
        for (_, lost) in self.state.lock().held.extract_if(.., |shard, _| !listed.contains(shard)) {
            lost.fence.end();
        }
    }

    /// Opens the `wanted` shards, and closes the others so that their claims can end.
    ///
    /// One whose claims outlast `max_wait` opens again until they have ended, or its other keys
    /// would be worked on nowhere. Each further try waits twice as long, so that long claims which
    /// overlap cannot keep it here for ever. Returns when a shard is next due to open again.
    pub fn steer(
        &self,
        wanted: &BTreeSet<u8>,
        max_wait: Option<Duration>,
        now: Instant,
    ) -> Option<Instant> {
        let mut state = self.state.lock();
        let State { held, claims, openings } = &mut *state;
        let (opening, mut next_due) = (*openings + 1, None::<Instant>);
        for (shard, HeldShard { claim_state, failed_moves, .. }) in held {
            let claims = &mut claims[usize::from(*shard)];
            if wanted.contains(shard) {
                *failed_moves = 0;
            }
            let is_held_up = claims.long > 0 && max_wait.is_some();
            if matches!(claim_state, ClaimState::Open(_)) && !wanted.contains(shard) && !is_held_up
            {
                *claim_state = ClaimState::Closed(now);
            }
            let ClaimState::Closed(since) = *claim_state else { continue };
            if !wanted.contains(shard) {
                let Some(max_wait) = max_wait.filter(|_| claims.count > 0) else { continue };
                let due = since + max_wait * (1 << (*failed_moves).min(16));
                if now < due {
                    next_due = Some(next_due.map_or(due, |earliest| earliest.min(due)));
                    continue;
                }
                *failed_moves += 1;
                (claims.reopenings, claims.long) = (claims.reopenings + 1, claims.count);
            }
            (*claim_state, *openings) = (ClaimState::Open(opening), opening);
        }
        let has_opened = *openings == opening;
        drop(state);
        if has_opened {
            self.opened.notify_waiters();
        }
        next_due
    }

    /// Ends the fences of the closed shards that are not `wanted` and have no claim left. Returns
    /// the shards that stay ours, and the watermarks of the others.
    pub fn give_up_drained(&self, wanted: &BTreeSet<u8>) -> (BTreeSet<u8>, Watermarks) {
        let State { held, claims, .. } = &mut *self.state.lock();
        let is_drained = |shard: &u8, _: &mut HeldShard| {
            !wanted.contains(shard) && claims[usize::from(*shard)].count == 0
        };
        let given_up = held.extract_if(.., is_drained);
        let watermarks =
            given_up.filter_map(|(shard, held)| Some((shard, held.fence.end()?))).collect();
        (held.keys().copied().collect(), watermarks)
    }
}
