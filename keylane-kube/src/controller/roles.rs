//! Takes part in an election or a set of shards, for as long as this replica can do the work.
//!
//! A replica joins once its stores have filled. For each partition that it gains, it waits until
//! the stores show what the earlier owners wrote, takes on the last runs and the slots that they
//! left, and only then queues the objects. If its watches keep failing it steps down, and it joins
//! again once they work.
//!
//! Each run, and each last run that is owed, has a *hold* on its partition. The membership is given up
//! only after the last hold has ended, so two replicas never work on one object in a graceful hand-over.
//! A *fence* stands for one spell of owning a partition. It carries the last owner's *watermark*, which
//! says up to where that owner had dealt with the deletes.

use std::collections::{BTreeMap, HashSet};
use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use futures::{FutureExt, TryFutureExt};
use tokio::time::{sleep, timeout};

use super::dispatch::Dispatcher;
use super::freshness::Freshness;
use super::last_runs::LastRuns;
use super::limits::Limits;
use super::object::Object;
use super::ownership::{Owned, Ownership, Partition, WHOLE, drop_after};
use super::watched::Watched;
use crate::ObjectKey;
use crate::replicas::{self, Candidacy, Election, Fence, LeaseUse, Participation, Replica, Shards};

/// How long a new leader waits for a watch that is behind, before it lists again. It is short because
/// nothing is reconciled meanwhile. A shard member has its other shards to work on, and waits longer.
const LEADERS_MAX_WAIT: Duration = Duration::from_millis(500);

const CLEAN_UP_EVERY: Duration = Duration::from_secs(60);

/// How a controller shares its objects with other replicas.
pub(super) enum Role {
    Election(Participation),
    Shards { replica: Replica, name: String },
}

impl Role {
    pub fn replica(&self) -> &Replica {
        match self {
            Self::Election(participation) => participation.election.replica(),
            Self::Shards { replica, .. } => replica,
        }
    }

    /// The lease duration. It is clamped because it is used before joining, which refuses one out of range.
    pub fn lease(&self) -> Duration {
        self.replica().lease().clamp(Duration::from_secs(2), Duration::from_secs(86_400))
    }

    /// How long the work of a replica that steps down may go on.
    pub fn grace(&self) -> Duration {
        self.lease() / 3
    }

    /// How far one replica's watch may be behind another's, before a hand-over stops waiting for
    /// it.
    fn watch_max_wait(&self) -> Duration {
        self.lease() / 3
    }

    /// An object that was edited this recently goes first after a take-over, since its owner may have
    /// failed before the edit. A failure takes up to two lease durations to notice.
    fn failover_window(&self) -> Duration {
        3 * self.lease()
    }

    pub fn election(&self) -> Option<&Election> {
        match self {
            Self::Election(participation) => Some(&participation.election),
            Self::Shards { .. } => None,
        }
    }
}

/// This replica's membership in the election or the shards.
pub(super) enum Membership {
    Candidate(Candidacy),
    Member(Shards),
}

impl Membership {
    async fn give_up(self) {
        let outcome = match self {
            Self::Candidate(candidate) => candidate.resign().await,
            Self::Member(shards) => shards.leave().await,
        };
        if let Err(error) = outcome {
            tracing::warn!(%error, "could not hand over, so the Lease has to expire");
        }
    }
}

/// Keeps the membership for as long as anything has a hold, also if the controller is dropped.
pub(super) struct MembershipGuard<'a> {
    pub membership: Option<Membership>,
    pub ownership: &'a Ownership,
}

impl MembershipGuard<'_> {
    /// The controller has shut down, and has given up its pending cleanups.
    pub async fn leave(mut self) {
        self.ownership.until_no_holds().await;
        if let Some(membership) = self.membership.take() {
            membership.give_up().await;
        }
    }
}

impl Drop for MembershipGuard<'_> {
    fn drop(&mut self) {
        if let Some(membership) = self.membership.take() {
            drop_after(self.ownership.until_no_holds(), membership);
        }
    }
}

pub(super) struct Participant<'a, K: Object> {
    pub role: Role,
    pub dispatcher: &'a Dispatcher<K>,
    pub freshness: &'a Freshness,
    pub last_runs: &'a LastRuns<K>,
    pub limits: &'a Limits<K>,
    pub watched: &'a Watched,
}

impl<K: Object> Participant<'_, K> {
    /// Takes part once `synced` ends. Returns only if the first attempt to do so fails.
    pub async fn run(
        &self,
        synced: impl Future<Output = ()>,
        membership: &mut Option<Membership>,
    ) -> replicas::Error {
        let clean_up = async {
            loop {
                sleep(CLEAN_UP_EVERY).await;
                self.last_runs.forget_old();
                self.dispatcher.forget_others_dependencies();
                self.dispatcher.forget_edits_older_than(self.role.failover_window());
            }
        };
        tokio::select! {
            biased;
            error = self.until_synced(synced).then(|()| self.take_part(membership)) => error,
            never = clean_up => never,
        }
    }

    /// Waits for `synced`. If that takes over a lease duration, the other controllers of our
    /// election step down meanwhile, since they must not lead without us.
    async fn until_synced(&self, synced: impl Future<Output = ()>) {
        let gathered = self.last_runs.gather_history(self.role.watch_max_wait());
        let mut synced = pin!(futures::future::join(synced, gathered));
        if timeout(self.role.lease(), &mut synced).await.is_err() {
            let _unavailable = self.role.election().map(Election::unavailable);
            synced.await;
        }
    }

    async fn take_part(&self, membership: &mut Option<Membership>) -> replicas::Error {
        let (election, mut has_joined) = (self.role.election(), false);
        let another_is_unavailable = async || match election {
            Some(election) => election.until_any_unavailable().await,
            None => pending().await,
        };
        loop {
            let joined = self.join().await;
            self.role.replica().failures().record(LeaseUse::Join, joined.as_ref().err());
            let error = match joined {
                Ok(joined) => {
                    has_joined = true;
                    let joined = membership.insert(joined);
                    tokio::select! {
                        biased;
                        () = self.watched.until_any_stalled() => None,
                        () = another_is_unavailable() => None,
                        error = self.serve(joined) => Some(error.to_string()),
                    }
                }
                Err(error) if has_joined => Some(error.to_string()),
                Err(error) => return error,
            };
            let _unavailable = election.map(Election::unavailable);
            if membership.is_some() {
                self.step_down(membership).await;
            }
            // The watch does not show when such a failure is over, so give the others some time.
            if let Some(error) = error {
                tracing::warn!(error, "cannot take objects over, and will try again");
                sleep(self.role.lease()).await;
            }
            self.watched.until_all_working().await;
        }
    }

    async fn join(&self) -> Result<Membership, replicas::Error> {
        match &self.role {
            Role::Election(participation) => {
                participation.election.stand().map_ok(Membership::Candidate).await
            }
            Role::Shards { replica, name } => {
                // A replica that cannot work yet should not take objects from those that can.
                self.watched.until_synced().await;
                self.watched.until_all_working().await;
                Shards::join(replica, name).map_ok(Membership::Member).await
            }
        }
    }

    /// Returns only if we cannot start on what we have gained.
    async fn serve(&self, membership: &mut Membership) -> kube::Error {
        let served = match membership {
            Membership::Candidate(candidate) => self.lead(candidate).await,
            Membership::Member(shards) => self.share(shards.clone()).await,
        };
        match served {
            Ok(()) => pending().await,
            Err(error) => error,
        }
    }

    async fn lead(&self, candidate: &Candidacy) -> kube::Result<()> {
        loop {
            let term = self.last_runs.own_part_of(&candidate.elected().await);
            let begin = async {
                let fences = [(WHOLE, term.clone())].into();
                let existed = self.catch_up(&fences, LEADERS_MAX_WAIT).await;
                self.limits.release_unused_local();
                self.dispatcher.ownership().set(Owned::Term(term.clone()));
                self.take_over(&fences, existed).await
            };
            tokio::select! {
                biased;
                () = term.lost() => {}
                Err(error) = begin => return Err(error),
            }
        }
    }

    async fn share(&self, mut shards: Shards) -> kube::Result<()> {
        let ownership = self.dispatcher.ownership();
        ownership.set(Owned::Shards(shards.clone()));
        let take_over_gains = async {
            loop {
                // Taken before catching up, which says nothing for a shard that is gained later.
                let fences = ownership.fences(shards.gained().await.shards());
                let mut existed = HashSet::new();
                if !fences.iter().all(|(shard, it)| ownership.has_caught_up(*shard, Some(it))) {
                    existed = self.catch_up(&fences, self.role.watch_max_wait()).await;
                }
                self.take_over(&fences, existed).await?;
            }
        };
        tokio::select! {
            biased;
            () = ownership.until_shutdown() => {}
            failed = take_over_gains => return failed,
        }
        // Leave now, so that one long reconcile holds up no other shard. `give_up` logs any error.
        _ = shards.leave().await;
        Ok(())
    }

    /// Waits until the stores show all that the earlier owners did. Returns objects that are known
    /// to have outlived those owners.
    async fn catch_up(
        &self,
        fences: &BTreeMap<Partition, Fence>,
        max_wait: Duration,
    ) -> HashSet<ObjectKey> {
        // First, because a list could skip the state that a watermark stands for.
        let existed =
            self.last_runs.follow_up_to_watermarks(fences, self.role.watch_max_wait()).await;
        self.freshness.catch_up(max_wait).await;
        existed
    }

    async fn take_over(
        &self,
        fences: &BTreeMap<Partition, Fence>,
        existed: HashSet<ObjectKey>,
    ) -> kube::Result<()> {
        self.last_runs.take_over(fences, existed).await?;
        self.limits.adopt_owned();
        self.limits.audit_soon();
        self.dispatcher.ownership().record_caught_up(fences);
        self.dispatcher.take_over(&fences.keys().copied().collect(), self.role.failover_window());
        Ok(())
    }

    /// Gives up what we own, as at a shutdown, but waits only briefly for the work on it.
    async fn step_down(&self, membership: &mut Option<Membership>) {
        tracing::warn!("this replica cannot follow the objects, and steps down until it can");
        let ownership = self.dispatcher.ownership();
        ownership.begin_stepping_down();
        self.dispatcher.keep_only_last_runs();
        let stop_work = async {
            if timeout(self.role.grace(), ownership.until_no_holds()).await.is_err() {
                ownership.cancel_work();
                self.dispatcher.objects().drop_cleanups();
                ownership.until_no_holds().await;
            }
        };
        match membership {
            Some(Membership::Member(shards)) => _ = tokio::join!(shards.leave(), stop_work),
            _ => stop_work.await,
        }
        ownership.set(Owned::Nothing);
        if let Some(membership) = membership.take() {
            membership.give_up().await;
        }
    }
}
