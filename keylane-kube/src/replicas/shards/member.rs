//! The task that keeps this replica in the roster, and moves shards to and from it.
//!
//! Heartbeats and ownership share one Lease. So one compare-and-swap both proves that a member has
//! stayed silent and takes its shards, and no shard is ever listed twice.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::hash::winner;
use super::table::Table;
use crate::replicas::Error;
use crate::replicas::lease::Mirror;

/// What the Lease stores.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Roster {
    members: BTreeMap<String, Entry>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Entry {
    /// Differs with every write by this member.
    beat: u64,
    lease_duration_seconds: u32,
    /// It wins no shards, and only keeps those that are still in use.
    leaving: bool,
    shards: BTreeSet<u8>,
}

pub struct Member {
    id: String,
    mirror: Mirror,
    table: Arc<Table>,
    leave: CancellationToken,
    beat: u64,
    /// When our last write that succeeded was sent.
    renewed: Option<Instant>,
    /// A write was sent whose effect is not known.
    in_doubt: bool,
    /// Each other member's beat, and when it expires if that stays the same.
    silences: HashMap<String, (u64, Instant)>,
    /// The members that `wanted` was worked out for.
    candidates: Vec<String>,
    wanted: BTreeSet<u8>,
}

impl Member {
    pub fn new(id: String, mirror: Mirror, table: Arc<Table>, leave: CancellationToken) -> Self {
        Self {
            id,
            mirror,
            table,
            leave,
            beat: 0,
            renewed: None,
            in_doubt: false,
            silences: HashMap::new(),
            candidates: Vec::new(),
            wanted: BTreeSet::new(),
        }
    }

    /// Brings the roster up to date, through transient errors for one lease duration.
    /// Returns whether we are in it.
    pub async fn settle(&mut self) -> Result<bool, Error> {
        let timing = self.mirror.timing();
        let give_up = Instant::now() + timing.lease;
        loop {
            match self.step().await {
                Ok(Some(listed)) => return Ok(listed),
                Ok(None) => {}
                Err(error) if error.is_transient() && Instant::now() < give_up => {
                    tracing::warn!(%error, "could not renew the shards");
                    timing.back_off().await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Runs until we have left, or have failed to.
    pub async fn run(mut self) -> Result<(), Error> {
        let timing = self.mirror.timing();
        let mut changes = self.mirror.changes();
        loop {
            let leaving = self.leave.is_cancelled();
            changes.mark_unchanged();
            match self.settle().await {
                Ok(true) => {}
                Ok(false) => return Ok(()),
                Err(error) if leaving => {
                    self.table.narrow(&BTreeSet::new(), &BTreeSet::new());
                    return Err(error);
                }
                Err(error) => {
                    tracing::error!(%error, "could not renew the shards");
                    timing.back_off().await;
                    continue;
                }
            }
            let expiries = self.silences.values().map(|(_, expiry)| *expiry);
            tokio::select! {
                _ = changes.changed() => {}
                () = self.table.drained.notified() => {}
                () = self.leave.cancelled(), if !leaving => {}
                () = sleep_until(expiries.fold(self.renewal_due(), Instant::min)) => {}
            }
        }
    }

    fn renewal_due(&self) -> Instant {
        self.renewed.map_or_else(Instant::now, |at| at + self.mirror.timing().renew_every())
    }

    /// Makes at most one write. Returns whether we are in the roster, or `None` if beaten to it.
    async fn step(&mut self) -> Result<Option<bool>, Error> {
        let timing = self.mirror.timing();
        let (base, before) = self.mirror.document::<Roster>()?;
        let mut roster = before.clone();
        self.drop_silent_members(&mut roster);
        self.update_own_entry(&mut roster);
        let listed = roster.members.contains_key(&self.id);
        if roster == before && !self.in_doubt && Instant::now() < self.renewal_due() {
            // A shard that was closed to be handed over, but is ours again, opens with a write.
            let ours = roster.members.get(&self.id).map(|entry| &entry.shards);
            let mut usable = ours.into_iter().flat_map(|ours| ours.intersection(&self.wanted));
            if usable.all(|shard| self.table.is_open(*shard)) {
                return Ok(Some(listed));
            }
        }

        self.beat += 1;
        if let Some(entry) = roster.members.get_mut(&self.id) {
            entry.beat = self.beat;
        }
        self.in_doubt = true;
        let sent = Instant::now();
        let Some(revision) = self.mirror.swap_document(base.as_deref(), &roster).await? else {
            return Ok(None);
        };
        (self.in_doubt, self.renewed) = (false, Some(sent));
        if let Some(entry) = roster.members.get(&self.id) {
            self.table.confirm(&entry.shards, &self.wanted, revision, timing.held_until(sent));
        }
        Ok(Some(listed))
    }

    fn drop_silent_members(&mut self, roster: &mut Roster) {
        let now = Instant::now();
        // If we could not write either, the API server was probably away. Start the others' time
        // afresh, or the first replica to get through would take everything.
        if self.renewed.is_some_and(|at| self.mirror.timing().held_until(at) <= now) {
            self.silences.clear();
        }
        let mut silences = HashMap::new();
        roster.members.retain(|id, entry| {
            if *id == self.id {
                return true;
            }
            let expiry = match self.silences.get(id) {
                Some((beat, expiry)) if *beat == entry.beat => *expiry,
                _ => now + Duration::from_secs(entry.lease_duration_seconds.into()),
            };
            silences.insert(id.clone(), (entry.beat, expiry));
            now < expiry
        });
        self.silences = silences;
    }

    fn update_own_entry(&mut self, roster: &mut Roster) {
        let leaving = self.leave.is_cancelled();
        let stored = roster.members.remove(&self.id);
        let (beat, stored) = stored.map(|entry| (entry.beat, entry.shards)).unwrap_or_default();

        let others = roster.members.iter().filter(|(_, entry)| !entry.leaving).map(|(id, _)| &**id);
        let candidates: Vec<&str> = others.chain((!leaving).then_some(&*self.id)).collect();
        if candidates != self.candidates {
            let wins = |shard: &u8| winner(*shard, &candidates) == Some(&self.id);
            self.wanted = (0..=u8::MAX).filter(wins).collect();
            self.candidates = candidates.into_iter().map(str::to_owned).collect();
        }

        let mut shards = self.table.narrow(&stored, &self.wanted);
        let taken: BTreeSet<u8> =
            roster.members.values().flat_map(|entry| &entry.shards).copied().collect();
        shards.extend(self.wanted.difference(&taken));
        if !(leaving && shards.is_empty()) {
            let lease_duration_seconds = self.mirror.timing().lease_seconds();
            let entry = Entry { beat, lease_duration_seconds, leaving, shards };
            roster.members.insert(self.id.clone(), entry);
        }
    }
}
