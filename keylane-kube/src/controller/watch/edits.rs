//! Tells whether an event has changed an object's status, its spec, or something else.
//!
//! A `generation` does not: many kinds have none, and it rises with the status of a custom resource
//! that has no subresource for it. Nor can two objects of any type be compared. So the watch
//! records a *fingerprint* of each object's text, and the store's side compares it with the one
//! before.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use kube::api::ObjectMeta;
use parking_lot::Mutex;

use crate::shrink::Shrink;

/// How much of an object a change has touched.
#[derive(Clone, Copy, PartialEq)]
pub enum Edit {
    Status,
    /// Its metadata, or what cannot be told.
    Other,
    /// What is neither its metadata nor its status.
    Spec,
}

#[derive(Clone, Copy)]
pub struct Fingerprint {
    metadata: u64,
    spec: Option<u64>,
}

impl Fingerprint {
    /// `content` is a hash of what is neither metadata nor status. Where that is not to be had, the
    /// generation stands for it.
    pub fn new(meta: &ObjectMeta, content: Option<u64>) -> Self {
        let owners: Vec<_> = meta.owner_references.iter().flatten().map(|it| &it.uid).collect();
        let lists = (&meta.labels, &meta.annotations, &meta.finalizers, owners);
        let spec = content.or(meta.generation.map(i64::cast_unsigned));
        Self { metadata: hash_of((lists, meta.deletion_timestamp.is_some())), spec }
    }

    pub fn edit_to(self, now: Self) -> Edit {
        match self.spec.zip(now.spec) {
            Some((before, now)) if before != now => Edit::Spec,
            Some(_) if self.metadata == now.metadata => Edit::Status,
            _ => Edit::Other,
        }
    }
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
    read: (u64, Fingerprint),
    /// That of the version in the store, if it is known.
    stored: Option<Fingerprint>,
}

impl Fingerprints {
    pub fn record_read(&self, meta: &ObjectMeta, content: Option<u64>) {
        let read = (hash_of(&meta.resource_version), Fingerprint::new(meta, content));
        self.0.lock().entry(name_of(meta)).or_insert(Entry { read, stored: None }).read = read;
    }

    /// Records that this version goes into the store. Returns how it differs from the one before.
    /// That is not known of a new object, of one that the watch has never read, or if a wrapper has
    /// let the watch get ahead.
    pub fn record_stored(&self, meta: &ObjectMeta) -> Option<Edit> {
        let mut entries = self.0.lock();
        let Entry { read, stored } = entries.get_mut(&name_of(meta))?;
        let now = (read.0 == hash_of(&meta.resource_version)).then_some(read.1);
        Some(std::mem::replace(stored, now)?.edit_to(now?))
    }

    /// Forgets what a list has read before it failed. No event would tell if those objects go.
    pub fn forget_unstored(&self) {
        self.0.lock().retain(|_, entry| entry.stored.is_some());
    }

    pub fn forget(&self, meta: &ObjectMeta) {
        let mut entries = self.0.lock();
        entries.remove(&name_of(meta));
        entries.shrink_if_sparse();
    }
}

fn name_of(meta: &ObjectMeta) -> u64 {
    hash_of((&meta.namespace, &meta.name, &meta.uid))
}
