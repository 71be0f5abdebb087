//! Tells whether an event has changed more of an object than its status.
//!
//! A `generation` does not: many kinds have none, and it rises with the status of a custom resource
//! that has no subresource for it. Nor can two objects of any type be compared. So the watch notes a
//! *fingerprint* of each object's text, and the store's side compares it with the one before.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use kube::api::ObjectMeta;
use parking_lot::Mutex;

use crate::shrink::smaller_capacity;

/// Stays the same while only the status changes. `content` is a hash of what is neither metadata nor
/// status. Where that is not to be had, the generation stands for it, or else any change counts.
pub fn fingerprint(meta: &ObjectMeta, content: Option<u64>) -> u64 {
    let owners: Vec<_> = meta.owner_references.iter().flatten().map(|it| &it.uid).collect();
    let content = content.or(meta.generation.map(i64::cast_unsigned));
    let lists = (&meta.labels, &meta.annotations, &meta.finalizers, owners);
    hash_of((lists, meta.deletion_timestamp.is_some(), content.ok_or(&meta.resource_version)))
}

pub fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// By the hash of each object's name.
#[derive(Default)]
pub struct Fingerprints(Mutex<HashMap<u64, Entry>>);

struct Entry {
    /// A hash of the newest version that the watch has read, and its fingerprint.
    read: (u64, u64),
    /// That of the version in the store, if it is known.
    stored: Option<u64>,
}

impl Fingerprints {
    pub fn note_read(&self, meta: &ObjectMeta, content: Option<u64>) {
        let read = (hash_of(&meta.resource_version), fingerprint(meta, content));
        self.0.lock().entry(name_of(meta)).or_insert(Entry { read, stored: None }).read = read;
    }

    /// Notes that this version goes into the store. Returns whether it is known to differ from the one
    /// before in its status alone. It is not if a wrapper has let the watch get ahead. `None` if the
    /// watch has never read the object.
    pub fn note_stored(&self, meta: &ObjectMeta) -> Option<bool> {
        let mut entries = self.0.lock();
        let Entry { read, stored } = entries.get_mut(&name_of(meta))?;
        let now = (read.0 == hash_of(&meta.resource_version)).then_some(read.1);
        Some(std::mem::replace(stored, now) == now && now.is_some())
    }

    /// Forgets what a list has read before it failed. No event would tell if those objects go.
    pub fn forget_unstored(&self) {
        self.0.lock().retain(|_, entry| entry.stored.is_some());
    }

    pub fn forget(&self, meta: &ObjectMeta) {
        let mut entries = self.0.lock();
        entries.remove(&name_of(meta));
        if let Some(capacity) = smaller_capacity(entries.len(), entries.capacity()) {
            entries.shrink_to(capacity);
        }
    }
}

fn name_of(meta: &ObjectMeta) -> u64 {
    hash_of((&meta.namespace, &meta.name, &meta.uid))
}
