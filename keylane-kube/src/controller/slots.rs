//! Keeps provisioning limits in step with the objects.

use std::collections::HashSet;
use std::time::Duration;

use futures::{StreamExt, stream};
use keylane::{KeyState, ProvisioningLimit, WorkQueue};
use kube::Api;
use kube::api::ListParams;

use super::cluster_slots::ClusterSlots;
use super::objects::Objects;
use super::{Object, sleep};
use crate::ObjectKey;

pub(super) const SHORTEST_AUDIT_PERIOD: Duration = Duration::from_millis(100);
pub(super) const CONCURRENT_AUDIT_READS: usize = 4;

/// A limit, and the predicate that says which objects count against it.
pub(super) struct Tracked<K> {
    pub(super) limit: ProvisioningLimit<ObjectKey>,
    pub(super) in_flight: Box<dyn Fn(&K) -> bool + Send + Sync>,
}

/// What an event asks of the limit with this index.
#[derive(Clone, Copy)]
pub(super) enum SlotChange {
    Adopt(usize),
    Release(usize),
}

pub(super) struct Slots<K> {
    pub(super) tracked: Vec<Tracked<K>>,
    pub(super) cluster: ClusterSlots<K>,
    pub(super) grace: Duration,
}

impl<K: Object> Slots<K> {
    /// Only the end of a flight releases. A holder that is merely not in flight yet may have been
    /// admitted a moment ago, with its write still on the way to us.
    pub(super) fn changes(&self, before: Option<&K>, now: &K) -> Vec<SlotChange> {
        let change = |(index, Tracked { in_flight, .. }): (usize, &Tracked<K>)| {
            if in_flight(now) {
                Some(SlotChange::Adopt(index))
            } else {
                before.is_some_and(in_flight).then_some(SlotChange::Release(index))
            }
        };
        self.tracked.iter().enumerate().filter_map(change).collect()
    }

    /// Adopts before it releases, so that no waiter gets a slot that another object already uses.
    pub(super) fn apply<'a>(
        &self,
        changes: impl Iterator<Item = (&'a ObjectKey, SlotChange)> + Clone,
    ) {
        for (key, change) in changes.clone() {
            if let SlotChange::Adopt(index) = change {
                self.tracked[index].limit.adopt(key.clone());
            }
        }
        for (key, change) in changes {
            if let SlotChange::Release(index) = change {
                self.tracked[index].limit.release(key);
            }
        }
    }

    pub(super) fn release_unless_in_flight(&self, key: &ObjectKey, live: Option<&K>) {
        for Tracked { limit, in_flight } in &self.tracked {
            if !live.is_some_and(in_flight) {
                limit.release(key);
            }
        }
    }

    /// Takes back the slots of objects that were admitted and never got in flight. No event tells
    /// of those, and the store may lag by any amount, so only the server can confirm it.
    pub(super) async fn audit_forever(
        &self,
        api: &Api<K>,
        objects: &Objects<K>,
        queue: &WorkQueue<ObjectKey>,
    ) -> ! {
        loop {
            sleep(self.grace.max(SHORTEST_AUDIT_PERIOD)).await;
            for tracked in &self.tracked {
                tracked.audit(self.grace, api, objects, queue).await;
            }
        }
    }
}

impl<K: Object> Tracked<K> {
    async fn audit(
        &self,
        grace: Duration,
        api: &Api<K>,
        objects: &Objects<K>,
        queue: &WorkQueue<ObjectKey>,
    ) {
        // A run that starts later and asks again is protected by the listing. One that is under way
        // may have asked long ago and not written yet.
        let listing = self.limit.begin_sync();
        let running = |key: &ObjectKey| {
            queue.status(key).is_some_and(|status| status.state == KeyState::Running)
        };
        let idle = |key: &ObjectKey| {
            !running(key) && objects.live(key).is_some_and(|object| !(self.in_flight)(&object))
        };
        let holders = self.limit.holders().into_iter();
        let suspects: Vec<_> =
            holders.filter(|holder| holder.age >= grace && idle(&holder.key)).collect();
        if suspects.is_empty() {
            return;
        }
        let unused: HashSet<_> = stream::iter(suspects)
            .map(async |holder| {
                self.server_shows_idle(api, &holder.key).await.then_some(holder.key)
            })
            .buffer_unordered(CONCURRENT_AUDIT_READS)
            .filter_map(std::future::ready)
            .collect()
            .await;
        // An event may have brought a suspect in flight since the server answered.
        let holders = self.limit.holders().into_iter().map(|holder| holder.key);
        listing.finish(holders.filter(|key| !(unused.contains(key) && idle(key))), grace);
    }

    async fn server_shows_idle(&self, api: &Api<K>, key: &ObjectKey) -> bool {
        // A deleted object keeps its slot until its last run.
        read_from_server(api, key).await.flatten().is_some_and(|now| !(self.in_flight)(&now))
    }
}

/// The object as the server has it, if it does. The outer `None` is a failure, which is logged.
///
/// Lists instead of getting: that works across namespaces, and needs no further permission.
pub(super) async fn read_from_server<K: Object>(
    api: &Api<K>,
    key: &ObjectKey,
) -> Option<Option<K>> {
    let name = key.name().replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
    let selector = match key.namespace() {
        Some(namespace) => format!("metadata.name={name},metadata.namespace={namespace}"),
        None => format!("metadata.name={name}"),
    };
    match api.list(&ListParams::default().fields(&selector)).await {
        Ok(list) => Some(list.into_iter().find(|now| key.has_uid_of(now))),
        Err(error) => {
            tracing::warn!(object = %key, %error, "cannot check whether a slot is in use");
            None
        }
    }
}
