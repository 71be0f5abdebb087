//! Tells the objects of the controller's own watch from those that `wrap_watch` brings in.
//!
//! A census lists what the own watch selects, so it says nothing of the others.

use std::collections::HashMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use kube::Resource;
use kube::runtime::watcher::Event;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Object;
use super::hand_over::{MEMORY, revision_of};
use super::watch::Events;
use crate::ObjectKey;
use crate::shrink::smaller_capacity;

#[derive(Clone, Default)]
pub(super) struct Provenance(Arc<Mutex<HashMap<ObjectKey, Sighting>>>);

struct Sighting {
    /// An object that leaves the selectors may come back through another stream, in a later version.
    newest_revision: Option<u64>,
    /// The revision of the event that showed it gone.
    deleted_at: Option<u64>,
    last_needed: Instant,
}

impl Provenance {
    /// Notes what `events` brings. Call it before any wrapper has them.
    pub fn note<K: Object>(&self, events: Events<K>) -> Events<K> {
        let sightings = self.0.clone();
        let note = move |event: &Event<K>| match event {
            Event::Apply(object) | Event::InitApply(object) => {
                let (newest_revision, last_needed) = (revision_of(object), Instant::now());
                let sighting = Sighting { newest_revision, deleted_at: None, last_needed };
                sightings.lock().insert(ObjectKey::of(object), sighting);
            }
            Event::Delete(object) => {
                if let Some(sighting) = sightings.lock().get_mut(&ObjectKey::of(object)) {
                    sighting.deleted_at = revision_of(object);
                }
            }
            Event::Init | Event::InitDone => {}
        };
        events.inspect_ok(note).boxed()
    }

    pub fn is_own(&self, key: &ObjectKey, object: &impl Resource) -> bool {
        self.0.lock().get(key).is_some_and(|it| revision_of(object) <= it.newest_revision)
    }

    /// Whether the own watch showed `object` gone, in an event with just its revision.
    pub fn is_own_delete(&self, key: &ObjectKey, object: &impl Resource) -> bool {
        self.0.lock().get(key).is_some_and(|it| it.deleted_at == revision_of(object))
    }

    /// Forgets the objects that have been out of the store for longer than a delete is kept.
    pub fn forget_old(&self, is_stored: impl Fn(&ObjectKey) -> bool) {
        let (mut sightings, now) = (self.0.lock(), Instant::now());
        sightings.retain(|key, Sighting { last_needed, .. }| {
            if is_stored(key) {
                *last_needed = now;
            }
            now - *last_needed < 2 * MEMORY
        });
        if let Some(capacity) = smaller_capacity(sightings.len(), sightings.capacity()) {
            sightings.shrink_to(capacity);
        }
    }
}
