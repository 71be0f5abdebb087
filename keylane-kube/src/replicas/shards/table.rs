//! What this replica may do with each shard.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::hash::SHARDS;
use crate::replicas::Fence;

#[derive(Debug)]
pub struct Table {
    shards: Mutex<Vec<Shard>>,
    /// Counts the times that shards were opened.
    pub openings: watch::Sender<u64>,
    /// A closed shard's last claim has ended.
    pub drained: Notify,
}

#[derive(Clone, Debug, Default)]
struct Shard {
    /// Present while the roster has the shard as ours.
    fence: Option<Fence>,
    /// The opening since which claims are granted. `None` while they are not.
    open_since: Option<u64>,
    claims: usize,
}

impl Shard {
    fn open_fence(&self) -> Option<&Fence> {
        self.fence.as_ref().filter(|fence| self.open_since.is_some() && fence.is_held())
    }

    fn let_go(&mut self) {
        self.open_since = None;
        if let Some(fence) = self.fence.take() {
            fence.end();
        }
    }
}

impl Table {
    pub fn new() -> Self {
        Self {
            shards: Mutex::new(vec![Shard::default(); SHARDS]),
            openings: watch::Sender::new(0),
            drained: Notify::new(),
        }
    }

    pub fn is_open(&self, shard: u8) -> bool {
        self.shards.lock()[usize::from(shard)].open_fence().is_some()
    }

    /// The open shards that were opened after the opening `seen`.
    pub fn opened_after(&self, seen: u64) -> BTreeSet<u8> {
        let shards = self.shards.lock();
        let is_new = |shard: &Shard| shard.open_since > Some(seen) && shard.open_fence().is_some();
        (0..=u8::MAX).zip(&*shards).filter(|(_, shard)| is_new(shard)).map(|(n, _)| n).collect()
    }

    pub fn claim(&self, shard: u8) -> Option<Fence> {
        let shard = &mut self.shards.lock()[usize::from(shard)];
        let fence = shard.open_fence()?.clone();
        shard.claims += 1;
        Some(fence)
    }

    pub fn end_claim(&self, shard: u8) {
        let shard = &mut self.shards.lock()[usize::from(shard)];
        shard.claims -= 1;
        if shard.claims == 0 && shard.open_since.is_none() {
            self.drained.notify_one();
        }
    }

    /// Closes the shards that are not `wanted`, and returns those of the `stored` ones that have to
    /// stay ours: the wanted, and those with claims. The rest can be claimed no more.
    pub fn narrow(&self, stored: &BTreeSet<u8>, wanted: &BTreeSet<u8>) -> BTreeSet<u8> {
        let mut kept = BTreeSet::new();
        for (number, shard) in (0..=u8::MAX).zip(&mut *self.shards.lock()) {
            if !wanted.contains(&number) {
                shard.open_since = None;
            }
            if stored.contains(&number) && (wanted.contains(&number) || shard.claims > 0) {
                kept.insert(number);
            } else {
                shard.let_go();
            }
        }
        kept
    }

    /// Records that the write with the revision `token` has made `held` ours up to `until`.
    pub fn confirm(&self, held: &BTreeSet<u8>, wanted: &BTreeSet<u8>, token: u64, until: Instant) {
        let opening = *self.openings.borrow() + 1;
        let mut opened = false;
        let mut shards = self.shards.lock();
        for number in held {
            let shard = &mut shards[usize::from(*number)];
            if !shard.fence.as_ref().is_some_and(|fence| fence.prolong(until)) {
                shard.let_go();
                shard.fence = Some(Fence::new(token, until));
            }
            if shard.open_since.is_none() && wanted.contains(number) {
                shard.open_since = Some(opening);
                opened = true;
            }
        }
        drop(shards);
        if opened {
            self.openings.send_replace(opening);
        }
    }
}
