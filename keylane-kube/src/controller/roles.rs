//! Takes part in an election or a set of shards, for as long as this replica can do the work.

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use futures::{FutureExt, TryFutureExt};
use tokio::time::{sleep, timeout};

use super::Object;
use super::catch_up::CatchUp;
use super::hand_over::MEMORY;
use super::ownership::{Owned, Partition, WHOLE};
use super::tracker::Tracker;
use super::watched::Watched;
use crate::ObjectKey;
use crate::replicas::{self, Candidacy, Election, Entrant, Fence, LeaseUse, Replica, Shards};

/// How a controller shares its objects with other replicas.
pub(super) enum Role {
    Election(Entrant),
    Shards { replica: Replica, name: String },
}

impl Role {
    pub fn replica(&self) -> &Replica {
        match self {
            Self::Election(entrant) => entrant.election.replica(),
            Self::Shards { replica, .. } => replica,
        }
    }

    /// Joining refuses a duration out of this range, but the first list comes before that.
    pub fn lease(&self) -> Duration {
        self.replica().lease().clamp(Duration::from_secs(2), Duration::from_secs(86_400))
    }

    pub fn election(&self) -> Option<&Election> {
        match self {
            Self::Election(entrant) => Some(&entrant.election),
            Self::Shards { .. } => None,
        }
    }
}

/// This replica's place among the others, which it gives up at the end.
pub(super) enum Membership {
    Candidate(Candidacy),
    Member(Shards),
}

impl Membership {
    pub async fn give_up(self) {
        let outcome = match self {
            Self::Candidate(candidate) => candidate.resign().await,
            Self::Member(shards) => shards.leave().await,
        };
        if let Err(error) = outcome {
            tracing::warn!(%error, "could not hand over, so the Lease has to expire");
        }
    }
}

pub(super) struct Participant<'a, K: Object> {
    pub role: Role,
    pub tracker: &'a Tracker<K>,
    pub watched: &'a Watched,
    pub catch_up: CatchUp<'a, K>,
}

impl<K: Object> Participant<'_, K> {
    /// Takes part once `synced` ends. Returns only if the first attempt to do so fails.
    pub async fn run(
        &self,
        synced: impl Future<Output = ()>,
        membership: &mut Option<Membership>,
    ) -> replicas::Error {
        let forget_old_deletes = async {
            while let Some(hand_over) = &self.tracker.hand_over {
                sleep(MEMORY / 10).await;
                hand_over.lock().forget_old();
            }
            pending().await
        };
        tokio::select! {
            biased;
            error = self.until_synced(synced).then(|()| self.take_part(membership)) => error,
            never = forget_old_deletes => never,
        }
    }

    /// If that takes long, the other controllers of our election must not lead without us.
    async fn until_synced(&self, synced: impl Future<Output = ()>) {
        let mut synced = pin!(synced);
        if timeout(self.role.lease(), &mut synced).await.is_err() {
            let _absent = self.role.election().map(Election::absent);
            synced.await;
        }
    }

    async fn take_part(&self, membership: &mut Option<Membership>) -> replicas::Error {
        let (election, mut has_joined) = (self.role.election(), false);
        let another_is_absent = async || match election {
            Some(election) => election.until_any_absent().await,
            None => pending().await,
        };
        loop {
            let joined = self.join().await;
            self.role.replica().failures().note(LeaseUse::Join, joined.as_ref().err());
            let error = match joined {
                Ok(joined) => {
                    has_joined = true;
                    let joined = membership.insert(joined);
                    tokio::select! {
                        biased;
                        () = self.watched.until_any_stalled() => None,
                        () = another_is_absent() => None,
                        error = self.serve(joined) => Some(error.to_string()),
                    }
                }
                Err(error) if has_joined => Some(error.to_string()),
                Err(error) => return error,
            };
            let _absent = election.map(Election::absent);
            if membership.is_some() {
                self.make_way(membership).await;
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
            Role::Election(entrant) => entrant.election.stand().map_ok(Membership::Candidate).await,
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
        let tracker = self.tracker;
        loop {
            let term = candidate.elected().await;
            let begin = async {
                // Only a list that starts now is sure to show all that the last leader did.
                self.watched.list_afresh().await;
                tracker.limits.release_unused_local(&tracker.objects);
                tracker.ownership.set(Owned::Term(term.clone()));
                self.take_over([WHOLE].into()).await
            };
            tokio::select! {
                biased;
                () = term.lost() => {}
                Err(error) = begin => return Err(error),
            }
        }
    }

    async fn share(&self, mut shards: Shards) -> kube::Result<()> {
        self.tracker.ownership.set(Owned::Shards(shards.clone()));
        let take_over_gains = async {
            loop {
                let gained = shards.gained().await;
                if let Err(error) = self.take_over(gained.shards().collect()).await {
                    return error;
                }
            }
        };
        tokio::select! {
            biased;
            () = self.tracker.ownership.until_shutdown() => {}
            error = take_over_gains => return Err(error),
        }
        // Leave now, so that one long reconcile holds up no other shard. `give_up` logs any error.
        _ = shards.leave().await;
        Ok(())
    }

    async fn take_over(&self, gained: BTreeSet<Partition>) -> kube::Result<()> {
        self.take_on_last_runs(&gained).await?;
        self.tracker.take_over(&gained);
        Ok(())
    }

    async fn take_on_last_runs(&self, gained: &BTreeSet<Partition>) -> kube::Result<()> {
        let Tracker { hand_over: Some(hand_over), ownership, .. } = self.tracker else {
            return Ok(());
        };
        let fence_of =
            |&partition: &Partition| Some((partition, ownership.hold(partition)?.fence()?.clone()));
        let fences: Vec<_> = gained.iter().filter_map(fence_of).collect();
        let new =
            fences.iter().filter(|(partition, it)| !hand_over.lock().has_begun(*partition, it));
        let new: BTreeMap<Partition, &Fence> =
            new.map(|(partition, it)| (*partition, it)).collect();
        let is_new = |key: &ObjectKey| new.contains_key(&ownership.partition_of(key));
        let notes =
            || new.iter().filter_map(|(partition, it)| Some((*partition, it.inherited_note()?)));

        // A list that ends meanwhile is newer than the census, and may hide more deletes.
        let (mut census, mut lists) = (None, None);
        while lists != Some(hand_over.lock().lists) {
            lists = Some(hand_over.lock().lists);
            if new.values().any(|fence| hand_over.lock().needs_census(fence)) {
                census = Some(self.catch_up.census(is_new).await?);
            }
            let oldest_note = notes().map(|(_, note)| note).min();
            if let Some(note) = oldest_note.filter(|_| self.tracker.can_use_notes()) {
                let list_hid_some =
                    notes().any(|(it, note)| hand_over.lock().has_undated_delete(it, note));
                let mut deleted = self.catch_up.replay_deletes(note, list_hid_some).await;
                deleted.retain(|object| is_new(&ObjectKey::of(&**object)));
                hand_over.lock().prepend(deleted, ownership);
            }
        }
        self.tracker.begin_tenures(&fences, census);
        Ok(())
    }

    /// Gives up what we own, as at a shutdown, but waits only briefly for the work on it.
    async fn make_way(&self, membership: &mut Option<Membership>) {
        tracing::warn!("this replica cannot follow the objects, and makes way until it can");
        let Tracker { ownership, objects, .. } = self.tracker;
        ownership.begin_making_way();
        self.tracker.clear_queue_for_last_runs();
        let stop_work = async {
            let grace = self.role.lease() / 3;
            if timeout(grace, ownership.until_no_holds()).await.is_err() {
                ownership.cancel_work();
                objects.drop_duties();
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
