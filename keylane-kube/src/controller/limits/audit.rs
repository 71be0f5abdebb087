//! Takes back the slots that are not in use, such as that of an object that was admitted and never
//! got in flight. No event tells of those, and the store may lag by any amount, so only the server
//! can confirm it.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use futures::{StreamExt, stream};
use keylane::{KeyState, ProvisioningLimit, WorkQueue};

use super::set::{InFlight, Limit, Limits, bind_kind};
use crate::ObjectKey;
use crate::controller::object::Object;
use crate::controller::sleep::sleep;
use crate::controller::source::Feed;
use crate::replicas::ClusterLimit;

const SHORTEST_PERIOD: Duration = Duration::from_millis(100);
const READ_DEADLINE: Duration = Duration::from_secs(30);
const CONCURRENT_READS: usize = 4;

pub struct Audit<'a, K: Object> {
    /// It has a watch if there is a limit.
    pub feed: &'a Feed<K>,
    pub limits: &'a Limits<K>,
    pub queue: &'a WorkQueue<ObjectKey>,
}

impl<K: Object> Audit<'_, K> {
    pub async fn run(self) {
        while !self.limits.tracked.is_empty() {
            tokio::select! {
                biased;
                () = self.limits.audit_now.notified() => {}
                () = sleep(self.limits.grace.max(SHORTEST_PERIOD)) => {}
            }
            self.limits.adopt_owned();
            let departed = self.departed();
            for limit in &self.limits.tracked {
                match limit {
                    Limit::Local(local) => {
                        let (limit, in_flight) = (&local.limit, &local.rules.in_flight);
                        self.local_departed(limit, in_flight, &departed).await;
                        self.local(limit, in_flight).await;
                    }
                    Limit::Cluster(limit, in_flight) => {
                        self.cluster(limit, in_flight, &departed).await;
                    }
                }
            }
        }
    }

    /// The objects that have left the watch and still hold a slot.
    fn departed(&self) -> BTreeSet<ObjectKey> {
        let Some(departed) = &self.limits.departed else { return BTreeSet::new() };
        let holds = |key: &_| self.limits.tracked.iter().any(|limit| limit.holds(key));
        let mut departed = departed.lock();
        let objects = &self.limits.objects;
        departed
            .retain(|key| objects.live(key).is_none() && !objects.is_unreadable(key) && holds(key));
        departed.clone()
    }

    async fn local_departed(
        &self,
        limit: &ProvisioningLimit<ObjectKey>,
        in_flight: &InFlight<K>,
        departed: &BTreeSet<ObjectKey>,
    ) {
        let check = |key: ObjectKey| async move {
            // It may have come back since the server answered.
            if self.server_shows_unused(&key, in_flight).await
                && self.limits.objects.live_or_deleted(&key).is_none()
            {
                limit.release(&key);
            }
        };
        let holders: Vec<_> = departed.iter().filter(|key| limit.holds(*key)).cloned().collect();
        stream::iter(holders).for_each_concurrent(CONCURRENT_READS, check).await;
    }

    async fn local(&self, limit: &ProvisioningLimit<ObjectKey>, in_flight: &InFlight<K>) {
        // The sync protects a run that starts later and asks again.
        let (sync, grace) = (limit.begin_sync(), self.limits.grace);
        // The slots of objects that the store lacks may be another controller's.
        let is_idle =
            |key: &_| self.limits.objects.live(key).is_some() && self.is_idle(key, in_flight);
        let holders = limit.holders().into_iter();
        let suspects = holders.filter(|it| it.age >= grace && is_idle(&it.key));
        let suspects: BTreeSet<_> = suspects.map(|holder| holder.key).collect();
        if suspects.is_empty() {
            return;
        }
        let unused: HashSet<_> = stream::iter(suspects)
            .map(async |key| {
                // A deleted object keeps its slot until its last run.
                let on_server = self.read(&key).await??;
                (!in_flight(&on_server)).then_some(key)
            })
            .buffer_unordered(CONCURRENT_READS)
            .filter_map(std::future::ready)
            .collect()
            .await;
        // An event may have brought a suspect in flight since the server answered.
        let holders = limit.holders().into_iter().map(|holder| holder.key);
        sync.finish(holders.filter(|key| !(unused.contains(key) && is_idle(key))), grace);
    }

    async fn cluster(
        &self,
        limit: &ClusterLimit,
        in_flight: &InFlight<K>,
        departed: &BTreeSet<ObjectKey>,
    ) {
        let shared = bind_kind::<K>(limit, self.limits.objects.dyntype()).err();
        if let Some(error) = &shared {
            tracing::error!(%error, "the slots of objects that are gone are not taken back");
        }
        let is_ours = |key: &ObjectKey| {
            let watch = self.feed.watch_of(key.namespace());
            let in_scope = watch.is_some_and(|it| it.state.progress.owed().is_none());
            let is_known = || self.limits.objects.live(key).is_some() || departed.contains(key);
            in_scope && self.limits.ownership.owns(key) && (shared.is_none() || is_known())
        };
        let suspects = limit.seen_slots().into_iter().filter_map(|slot| {
            let key = ObjectKey::from_slot_name(&slot.name).filter(is_ours)?;
            // A run that began after the operation ended and wants the slot stamps it anew.
            let is_old = slot.age >= self.limits.grace || departed.contains(&key);
            (slot.finished || is_old && self.is_idle(&key, in_flight)).then_some((key, slot))
        });
        let check = |(key, slot)| async move {
            if self.server_shows_unused(&key, in_flight).await {
                limit.release_seen(slot);
            }
        };
        let suspects: Vec<_> = suspects.collect();
        stream::iter(suspects).for_each_concurrent(CONCURRENT_READS, check).await;
    }

    /// Whether nothing that this replica knows of needs the slot. A running reconcile may have
    /// asked long ago and not written yet, and a deleted object keeps its slot until its last run.
    fn is_idle(&self, key: &ObjectKey, in_flight: &InFlight<K>) -> bool {
        let in_use = match self.limits.objects.live(key) {
            _ if self.limits.objects.is_unreadable(key) => true,
            Some(object) => in_flight(&object),
            None => self.limits.objects.is_owed_last_run(key),
        };
        !in_use && self.queue.status(key).is_none_or(|status| status.state != KeyState::Running)
    }

    async fn server_shows_unused(&self, key: &ObjectKey, in_flight: &InFlight<K>) -> bool {
        self.read(key).await.is_some_and(|on_server| !on_server.is_some_and(|it| in_flight(&it)))
    }

    /// The object as the server has it, if it does. The outer `None` is a failure, which is logged,
    /// or an object that does not parse.
    async fn read(&self, key: &ObjectKey) -> Option<Option<K>> {
        let Some(watch) = self.feed.watch_of(key.namespace()) else { return Some(None) };
        match watch.collection.read(key, READ_DEADLINE).await {
            Ok(object) => object.transpose().ok(),
            Err(error) => {
                tracing::warn!(object = %key, %error, "cannot check whether a slot is in use");
                None
            }
        }
    }
}
