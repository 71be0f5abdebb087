//! Which objects this replica may reconcile: all, all while it leads, or those of its shards.

use futures::StreamExt;
use keylane::{AddOptions, Priority};
use kube::runtime::watcher::Event;
use parking_lot::RwLock;

use super::tracker::Tracker;
use super::{ControllerBuilder, Events, Object};
use crate::replicas::{self, Candidate, Fence, Replica, Shards};
use crate::{Error, ObjectKey};

/// # Replicas
///
/// The [`replicas`] module has the guide, and the permissions that these need.
impl<K: Object> ControllerBuilder<K> {
    /// Reconciles only while this replica leads the election called `name`. It replaces
    /// [`sharded`](Self::sharded).
    ///
    /// A new leader lists the objects afresh and brings each [`limit`](Self::limit) in line with
    /// them before its first reconcile. A leader that may have lost its Lease cancels its
    /// reconciles and stands by again; one that shuts down hands over as soon as they have ended.
    /// Each reconcile finds its fencing token through [`Fence::current`].
    pub fn leader_election(mut self, replica: &Replica, name: impl Into<String>) -> Self {
        self.plan.role = Role::Candidate(replica.clone(), name.into());
        self
    }

    /// Divides the objects, by namespace and name, among the replicas that use `name`. It replaces
    /// [`leader_election`](Self::leader_election).
    ///
    /// An object moves only once its running reconcile has ended, or its replica has expired. A
    /// replica that may have expired cancels its reconciles, and joins again when it can. Each
    /// reconcile finds its fencing token through [`Fence::current`].
    ///
    /// Every replica still caches all objects. Concurrency, rate, groups and
    /// [`limit`](Self::limit) count within one replica; [`cluster_limit`](Self::cluster_limit)
    /// counts across them.
    pub fn sharded(mut self, replica: &Replica, name: impl Into<String>) -> Self {
        self.plan.role = Role::Member(replica.clone(), name.into());
        self
    }
}

/// What the builder was asked for.
pub(super) enum Role {
    Alone,
    Candidate(Replica, String),
    Member(Replica, String),
}

/// What has to be given back at the end.
pub(super) enum Seat {
    Candidate(Candidate),
    Member(Shards),
}

impl Seat {
    pub(super) async fn give_up(self) {
        let outcome = match self {
            Self::Candidate(candidate) => candidate.resign().await,
            Self::Member(shards) => shards.leave().await,
        };
        if let Err(error) = outcome {
            tracing::warn!(%error, "could not hand over, so the Lease has to expire");
        }
    }
}

pub(super) struct Ownership(RwLock<Owned>);

enum Owned {
    Everything,
    Nothing,
    Term(Fence),
    Shards(Shards),
}

/// Part of the stored format: it decides an object's shard. It leaves out the UID, so that an
/// object and its successor of the same name stay together.
fn shard_key(key: &ObjectKey) -> String {
    format!("{}/{}", key.namespace().unwrap_or_default(), key.name())
}

impl Ownership {
    pub(super) fn new(role: &Role) -> Self {
        Self(RwLock::new(if let Role::Alone = role { Owned::Everything } else { Owned::Nothing }))
    }

    pub(super) fn owns(&self, key: &ObjectKey) -> bool {
        match &*self.0.read() {
            Owned::Everything => true,
            Owned::Nothing => false,
            Owned::Term(term) => term.is_held(),
            Owned::Shards(shards) => shards.owns(shard_key(key)),
        }
    }

    /// Runs `work` while `key` is ours. `None` if it is not, or stops being so; the key is queued
    /// again when it comes back.
    pub(super) async fn run<F: Future>(&self, key: &ObjectKey, work: F) -> Option<F::Output> {
        let (fence, _claim) = match &*self.0.read() {
            Owned::Everything => (None, None),
            Owned::Nothing => return None,
            Owned::Term(term) => (Some(term.clone()), None),
            Owned::Shards(shards) => {
                let claim = shards.claim(shard_key(key))?;
                (Some(claim.fence().clone()), Some(claim))
            }
        };
        match fence {
            // Boxed, so that a controller with one replica does not carry room for it in each task.
            Some(fence) => Box::pin(fence.run(work)).await,
            None => Some(work.await),
        }
    }
}

impl<K: Object> Tracker<K> {
    /// Follows the objects in the given role, until that is no longer possible.
    pub(super) async fn play(
        &self,
        role: Role,
        mut watch: impl FnMut() -> Events<K>,
        seat: &mut Option<Seat>,
    ) -> Error {
        let ended = match role {
            Role::Alone => {
                self.follow_watch(&mut watch()).await;
                Ok(())
            }
            Role::Candidate(replica, name) => self.campaign(&replica, &name, watch, seat).await,
            Role::Member(replica, name) => self.share(&replica, &name, watch(), seat).await,
        };
        ended.map_or_else(Error::Replicas, |()| Error::WatchEnded)
    }

    async fn campaign(
        &self,
        replica: &Replica,
        name: &str,
        mut watch: impl FnMut() -> Events<K>,
        seat: &mut Option<Seat>,
    ) -> Result<(), replicas::Error> {
        let candidate = Candidate::stand(replica, name).await?;
        let mut terms = candidate.terms();
        *seat = Some(Seat::Candidate(candidate));
        let mut events = watch();
        loop {
            let term = tokio::select! {
                term = terms.next() => term,
                () = self.follow_watch(&mut events) => return Ok(()),
            };
            // Only a list that starts now is sure to show all that the last leader did.
            events = watch();
            let lead = async {
                if self.follow_list(&mut events).await {
                    self.begin_term(&term);
                    self.follow_watch(&mut events).await;
                }
            };
            tokio::select! {
                () = term.lost() => {}
                () = lead => return Ok(()),
            }
        }
    }

    fn begin_term(&self, term: &Fence) {
        // What an earlier term of ours promised and did not start, another leader has not counted.
        for object in self.objects.store().state() {
            self.slots.release_unless_in_flight(&ObjectKey::of(&*object), Some(&object));
        }
        *self.ownership.0.write() = Owned::Term(term.clone());
        self.take_over(|_| true);
    }

    async fn share(
        &self,
        replica: &Replica,
        name: &str,
        mut events: Events<K>,
        seat: &mut Option<Seat>,
    ) -> Result<(), replicas::Error> {
        // A replica that cannot work yet should not take objects from those that can.
        if !self.follow_list(&mut events).await {
            return Ok(());
        }
        let take_part = async {
            let mut shards = Shards::join(replica, name).await?;
            *seat = Some(Seat::Member(shards.clone()));
            *self.ownership.0.write() = Owned::Shards(shards.clone());
            loop {
                let gained = tokio::select! {
                    gained = shards.gained() => gained,
                    () = self.queue.closed() => break,
                };
                self.take_over(|key| gained.contains(shard_key(key)));
            }
            // One long reconcile should not keep every other shard waiting. `Seat` has the outcome.
            _ = shards.leave().await;
            std::future::pending().await
        };
        tokio::select! {
            failed = take_part => failed,
            () = self.follow_watch(&mut events) => Ok(()),
        }
    }

    fn take_over(&self, is_gained: impl Fn(&ObjectKey) -> bool) {
        self.adopt_cluster_slots();
        self.slots.cluster.audit_now.notify_one();
        for key in self.objects.live_keys().into_iter().filter(is_gained) {
            self.queue.add_with(key, AddOptions::new().priority(Priority::Low));
        }
    }

    /// Follows a new watch to the end of its list. False if the watch ends first.
    async fn follow_list(&self, events: &mut Events<K>) -> bool {
        let mut listed = false;
        let until_listed = futures::stream::poll_fn(|cx| {
            if listed {
                return None.into();
            }
            let event = std::task::ready!(events.poll_next_unpin(cx));
            listed = matches!(event, Some(Ok(Event::InitDone)));
            event.into()
        });
        self.follow_watch(until_listed).await;
        listed
    }
}
