//! Keeps limits across the cluster in step with the objects.
//!
//! Every replica's store lags by its own amount, so what one sees may be older than a slot. Only
//! the replica that asked for a slot frees it on an event. Any other asks the server first.

use std::time::Duration;

use futures::{StreamExt, stream};
use keylane::KeyState;
use kube::Api;
use tokio::sync::Notify;

use super::slots::{CONCURRENT_AUDIT_READS, SHORTEST_AUDIT_PERIOD, read_from_server};
use super::tracker::Tracker;
use super::{ControllerBuilder, Object, sleep};
use crate::ObjectKey;
use crate::replicas::{ClusterLimit, SlotName};

/// `namespace/name/uid`, with an empty namespace for an object of the whole cluster.
impl SlotName for ObjectKey {
    fn slot_name(&self) -> String {
        format!("{}/{}/{}", self.namespace().unwrap_or_default(), self.name(), self.uid())
    }
}

fn key_of_slot(slot: &str) -> Option<ObjectKey> {
    let [namespace, name, uid] = slot.split('/').collect::<Vec<_>>().try_into().ok()?;
    Some(ObjectKey::new((!namespace.is_empty()).then_some(namespace), name, uid))
}

impl<K: Object> ControllerBuilder<K> {
    /// [`limit`](Self::limit), for a limit that all replicas share. Use it with
    /// [`sharded`](Self::sharded).
    ///
    /// The reconciler only has to [`admit`](ClusterLimit::admit) an object under its
    /// [`ObjectKey`], and then write the state that puts it in flight, with the resource version
    /// that it decided on. A slot that another replica took is freed once the server confirms that
    /// its object is done or gone.
    ///
    /// Keep one limit to one kind: the slot of another kind's object would look like that of a
    /// deleted one. Slots whose names are not object keys are left alone.
    pub fn cluster_limit(
        mut self,
        limit: ClusterLimit,
        in_flight: impl Fn(&K) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.slots.cluster.tracked.push(Tracked { limit, in_flight: Box::new(in_flight) });
        self
    }
}

struct Tracked<K> {
    limit: ClusterLimit,
    in_flight: Box<dyn Fn(&K) -> bool + Send + Sync>,
}

pub(super) struct ClusterSlots<K> {
    tracked: Vec<Tracked<K>>,
    pub(super) audit_now: Notify,
}

impl<K> Default for ClusterSlots<K> {
    fn default() -> Self {
        Self { tracked: Vec::new(), audit_now: Notify::new() }
    }
}

impl<K: Object> Tracker<K> {
    /// Takes in a state of an object, before the store does.
    ///
    /// A list is fresh, so every replica adopts from it. An event may be stale, and is left to the
    /// object's owner: a lagging replica would take slots for work that has long ended.
    pub(super) fn update_cluster_slots(&self, now: &K, listed: bool) {
        for Tracked { limit, in_flight } in &self.slots.cluster.tracked {
            let key = ObjectKey::of(now);
            if in_flight(now) {
                if listed || self.ownership.owns(&key) {
                    limit.note_in_flight(key.slot_name());
                }
            } else if self.objects.live(&key).is_some_and(|before| in_flight(&before)) {
                self.note_landed(limit, &key);
            }
        }
    }

    /// Follows the last run of a deleted object, on the replica that made it.
    pub(super) fn release_cluster_slots(&self, key: &ObjectKey) {
        for Tracked { limit, in_flight } in &self.slots.cluster.tracked {
            if !self.objects.live(key).is_some_and(|back| in_flight(&back)) {
                self.note_landed(limit, key);
            }
        }
    }

    fn note_landed(&self, limit: &ClusterLimit, key: &ObjectKey) {
        if limit.note_landed(key.slot_name()) && self.ownership.owns(key) {
            self.slots.cluster.audit_now.notify_one();
        }
    }

    pub(super) async fn audit_cluster_slots(&self, api: &Api<K>) {
        let (cluster, grace) = (&self.slots.cluster, self.slots.grace);
        while !cluster.tracked.is_empty() {
            tokio::select! {
                () = sleep(grace.max(SHORTEST_AUDIT_PERIOD)) => {}
                () = cluster.audit_now.notified() => {}
            }
            self.adopt_cluster_slots();
            for tracked in &cluster.tracked {
                self.release_unused(tracked, grace, api).await;
            }
        }
    }

    /// Counts what got in flight while no replica owned it.
    pub(super) fn adopt_cluster_slots(&self) {
        for Tracked { limit, in_flight } in &self.slots.cluster.tracked {
            let flying = self.objects.store().state_filter(in_flight);
            let keys = flying.iter().map(|object| ObjectKey::of(&**object));
            for key in keys.filter(|key| self.ownership.owns(key)) {
                limit.note_in_flight(key.slot_name());
            }
        }
    }

    async fn release_unused(&self, tracked: &Tracked<K>, grace: Duration, api: &Api<K>) {
        let Tracked { limit, in_flight } = tracked;
        let is_ours = |key: &ObjectKey| {
            let in_scope = api.namespace().is_none_or(|scope| key.namespace() == Some(scope));
            in_scope && self.ownership.owns(key)
        };
        let is_idle = |key: &ObjectKey| {
            let in_use = match self.objects.live(key) {
                Some(object) => in_flight(&object),
                // A deleted object keeps its slot until its last run.
                None => self.objects.is_owed_last_run(key),
            };
            !in_use && self.queue.status(key).is_none_or(|status| status.state != KeyState::Running)
        };
        let suspects = limit.seen_slots().into_iter().filter_map(|slot| {
            let key = key_of_slot(&slot.name).filter(is_ours)?;
            // A run that began after the flight ended and wants the slot stamps it anew.
            let is_suspect = slot.landed || slot.age >= grace && is_idle(&key);
            is_suspect.then_some((key, slot))
        });
        let check = |(key, slot)| async move {
            if let Some(on_server) = read_from_server(api, &key).await
                && !on_server.is_some_and(|object| in_flight(&object))
            {
                limit.release_seen(slot);
            }
        };
        let suspects: Vec<_> = suspects.collect();
        stream::iter(suspects).for_each_concurrent(CONCURRENT_AUDIT_READS, check).await;
    }
}
