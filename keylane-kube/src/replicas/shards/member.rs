//! The task that keeps this replica in the roster, and moves shards to and from it.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::table::ShardTable;
use crate::replicas::Error;
use crate::replicas::metrics::{Counter, Gauge, SHARD_MEMBERS, SHARDS_OWNED};
use crate::replicas::protocol::hash::Ranking;
use crate::replicas::protocol::roster::{Proposal, Roster};
use crate::replicas::protocol::shards::{MemberState, Step};
use crate::replicas::store::{Contents, SideLeases, Store, Stored};

pub struct Member {
    id: String,
    store: Store,
    table: Arc<ShardTable>,
    leave: CancellationToken,
    /// The newest version of the Lease that was read, and what it says.
    stored: Option<Arc<Stored>>,
    roster: Roster,
    state: MemberState,
    ranking: Ranking,
    side_leases: SideLeases<Proposal>,
    /// The roster has shown one of our beats.
    has_joined: bool,
    /// Our side Lease asked to join when we last saw a beat. Another member may then copy it again
    /// after our eviction. Otherwise we cannot be back without having seen ourselves gone.
    may_rejoin_unseen: bool,
    /// Since when, and how often, writing has failed.
    failing: Option<(Instant, u32)>,
    has_lapsed: bool,
    losses: Counter,
    owned: Gauge,
    members: Gauge,
}

impl Member {
    pub(super) fn new(
        id: String,
        store: Store,
        table: Arc<ShardTable>,
        leave: CancellationToken,
    ) -> Self {
        Self {
            table,
            leave,
            stored: None,
            roster: Roster::default(),
            state: MemberState::new(id.clone(), store.timing),
            ranking: Ranking::new(&id),
            side_leases: SideLeases::new(id.clone()),
            has_joined: false,
            may_rejoin_unseen: false,
            failing: None,
            has_lapsed: false,
            losses: store.loss_counter(),
            owned: Gauge::new(SHARDS_OWNED, &store.family.name),
            members: Gauge::new(SHARD_MEMBERS, &store.family.name),
            id,
            store,
        }
    }

    /// Runs until the roster lists us, or writing it has failed for a lease duration.
    pub async fn join(&mut self) -> Result<(), Error> {
        loop {
            self.read()?;
            if self.has_joined {
                // So that the shards which were free can be claimed as soon as the call returns.
                self.steer(false, Instant::now());
                return Ok(());
            }
            if let Err(error) = self.step(false).await {
                self.pause_after(error, true).await?;
            }
        }
    }

    /// Runs until we have left, or have failed to.
    pub async fn run(mut self) -> Result<(), Error> {
        let mut leaving = false;
        loop {
            if !leaving && self.leave.is_cancelled() {
                (leaving, self.failing) = (true, None);
            }
            let outcome = match self.read() {
                Ok(()) if leaving && !self.roster.members.contains_key(&self.id) => return Ok(()),
                Ok(()) => self.step(leaving).await,
                unreadable => unreadable,
            };
            if let Err(error) = outcome {
                self.pause_after(error, leaving).await?;
            }
        }
    }

    /// Records the newest roster that is known.
    fn read(&mut self) -> Result<(), Error> {
        let (stored, now) = (self.store.document(), Instant::now());
        let has_lapsed = self.state.has_lapsed(now);
        if !std::mem::replace(&mut self.has_lapsed, has_lapsed) && has_lapsed {
            let shards = &self.store.family.name;
            tracing::warn!(
                shards,
                "the shards were not renewed in time, so the work on them has stopped"
            );
            self.losses.increment();
            self.owned.set(0);
        }
        if stored.as_ref().map(|it| it.revision) != self.stored.as_ref().map(|it| it.revision) {
            self.roster = match &stored {
                Some(stored) => stored.data::<Roster>()?.with_extra(stored.extra()),
                None => Roster::default(),
            };
            self.stored = stored;
            self.table.drop_all_but(&self.listed());
        }
        if let (Some(until), Some(stored)) = (self.state.observe(&self.roster, now), &self.stored) {
            self.table.confirm(
                &self.listed(),
                &self.roster.watermarks,
                stored.revision,
                until,
                !self.may_rejoin_unseen,
            );
            self.may_rejoin_unseen = self.state.is_join_posted();
            (self.has_joined, self.failing) = (true, None);
        }
        self.owned.set(self.table.held());
        self.members.set(self.roster.members.len());
        Ok(())
    }

    /// Makes one request, or waits until there may be one to make.
    async fn step(&mut self, leaving: bool) -> Result<(), Error> {
        let now = Instant::now();
        let (wanted, reopen_at) = self.steer(leaving, now);
        if self.state.is_settled() {
            self.propose(wanted, leaving, now);
        }
        let can_post = self.side_leases.can_post();
        let posts = self.side_leases.read(&self.store);
        match self.state.next(&self.roster, &posts, can_post, now) {
            Step::Post(proposal) => {
                let succeeded = self.side_leases.post(&self.store, &proposal).await;
                self.state.posted(succeeded, now, Instant::now());
            }
            Step::Write(roster) => {
                let contents = Contents::new(&roster).extra(&roster.extra());
                if !self.store.swap_document(self.stored.as_deref(), contents).await? {
                    self.state.lost_race();
                }
                self.failing = None;
            }
            Step::Wait { until, is_relay } => tokio::select! {
                biased;
                () = self.store.document_changed() => {}
                () = self.store.side_lease_changed(), if is_relay => {}
                () = self.table.drained.notified() => {}
                () = self.leave.cancelled(), if !leaving => {}
                () = sleep_until(reopen_at.map_or(until, |at| at.min(until))) => {}
            },
        }
        Ok(())
    }

    /// The shards that the roster has as ours.
    fn listed(&self) -> BTreeSet<u8> {
        self.roster.members.get(&self.id).map(|entry| entry.shards.clone()).unwrap_or_default()
    }

    /// Opens the shards that are due to us, and closes the others. Returns the former, and when to
    /// do this again.
    fn steer(&mut self, leaving: bool, now: Instant) -> (BTreeSet<u8>, Option<Instant>) {
        let rivals = self.roster.members.iter().filter(|(id, it)| **id != self.id && !it.leaving);
        let won = self.ranking.won_against(rivals.map(|(id, _)| &**id));
        let wanted = if leaving { BTreeSet::new() } else { won.clone() };
        let max_wait = (!leaving).then(|| self.store.timing.renew_every());
        let reopen_at = self.table.steer(&wanted, max_wait, now);
        (wanted, reopen_at)
    }

    /// Proposes a new entry, if the stored one is due for renewal or is not what we want.
    fn propose(&mut self, wanted: BTreeSet<u8>, leaving: bool, now: Instant) {
        let (kept, watermarks) = self.table.give_up_drained(&wanted);
        let is_up_to_date = self.roster.members.get(&self.id).is_some_and(|entry| {
            entry.leaving == leaving
                && entry.shards == kept
                && wanted.difference(&kept).all(|shard| self.roster.is_listed(*shard))
        });
        if !is_up_to_date || self.state.is_renewal_due(now) {
            self.state.propose(&kept | &wanted, leaving, watermarks, now);
        }
    }

    /// Waits before the next try. If `may_give_up`, fails once there is no hope.
    async fn pause_after(&mut self, error: Error, may_give_up: bool) -> Result<(), Error> {
        let (timing, now) = (self.store.timing, Instant::now());
        let (since, failures) = self.failing.unwrap_or((now, 0));
        self.failing = Some((since, failures.saturating_add(1)));
        if may_give_up && (!error.is_transient() || since + timing.lease <= now) {
            return Err(error);
        }
        tracing::warn!(%error, "could not renew the shards");
        self.store.failures().record_if_unreadable(&error);
        tokio::select! {
            biased;
            () = self.store.document_changed() => {}
            () = self.leave.cancelled(), if !may_give_up => {}
            () = sleep(timing.pause_after(&error, failures)) => {}
        }
        Ok(())
    }
}

impl Drop for Member {
    /// Nobody renews the shards any more.
    fn drop(&mut self) {
        self.table.drop_all_but(&BTreeSet::new());
    }
}
