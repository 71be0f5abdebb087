//! What the controller knows: the live objects, and the deleted ones that are owed a last run.
//!
//! # Invariants
//!
//! - An object moves from the store to the deleted ones in one step, so nobody finds it in both or
//!   in neither.
//! - The objects of one name run one at a time, oldest first, so that cleaning up after one cannot
//!   destroy what was built for the next.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use kube::Resource;
use kube::runtime::reflector::Store;
use parking_lot::Mutex;

use super::closures::Closures;
use super::object::{Object, find};
use super::ownership::PendingCleanup;
use super::source::Contents;
use crate::key::{FullName, ObjectKey};
use crate::shrink::Shrink;

/// What a key's next run has to do.
pub(super) enum Work<K> {
    Reconcile(Arc<K>),
    LastRun { object: Arc<K>, cleanup: Option<Arc<PendingCleanup>>, is_last_try: bool },
}

/// Whether a key is the one that may run, among the objects of its name.
pub(super) enum Presence {
    Live,
    Deleted {
        has_cleanup: bool,
    },
    /// An older object of its name comes first, or there is no such object.
    Blocked,
}

/// An object that has left the store, as it was last seen.
pub(super) struct Deleted<K> {
    pub key: ObjectKey,
    pub object: Arc<K>,
    /// Without one, the object only waits for its running reconcile, and then frees its slots.
    pub cleanup: Option<Arc<PendingCleanup>>,
}

impl<K: Resource> Deleted<K> {
    pub fn new(object: Arc<K>) -> Self {
        Self { key: ObjectKey::of(&*object), object, cleanup: None }
    }
}

pub(super) struct Objects<K: Object> {
    contents: Arc<Contents<K>>,
    pub closures: Arc<Closures<K>>,
    /// For each name, oldest first and never empty. This is locked while an object moves here from
    /// the store, so that nobody finds it in both places or in neither.
    deleted: Mutex<HashMap<FullName, VecDeque<Deleted<K>>>>,
}

impl<K: Object> Objects<K> {
    pub(super) fn new(contents: Arc<Contents<K>>) -> Self {
        Self { closures: Closures::new(contents.clone()), contents, deleted: Mutex::default() }
    }

    pub(super) fn store(&self) -> &Store<K> {
        &self.contents.store
    }

    pub(super) fn dyntype(&self) -> &K::DynamicType {
        &self.contents.dyntype
    }

    /// The live object with `key`'s name, whatever its UID.
    pub(super) fn named_like(&self, key: &ObjectKey) -> Option<Arc<K>> {
        find(self.store(), self.dyntype(), key.namespace(), key.name())
    }

    pub(super) fn live(&self, key: &ObjectKey) -> Option<Arc<K>> {
        self.named_like(key).filter(|object| key.has_uid_of(&**object))
    }

    /// The key of the live object with this name, even if it cannot be read.
    pub(super) fn key_of(&self, namespace: Option<&str>, name: &str) -> Option<ObjectKey> {
        self.contents.entry(namespace, name).meta().map(ObjectKey::of_metadata)
    }

    /// Whether the store lacks its present version, although the server may have that in flight.
    pub(super) fn is_unreadable(&self, key: &ObjectKey) -> bool {
        self.contents.unreadables.get(key).is_some()
    }

    pub(super) fn unreadable_keys(&self) -> impl Iterator<Item = ObjectKey> {
        self.contents.unreadables.all().into_iter().map(|it| it.key.clone())
    }

    /// Why a live object cannot be reconciled until it changes, if so.
    pub(super) fn why_set_aside(&self, key: &ObjectKey) -> Option<String> {
        let unreadable = self.contents.unreadables.get(key).map(|it| it.cause.clone());
        unreadable.or_else(|| self.closures.cause(key))
    }

    /// In the order of their names, so that nothing depends on the store's hashes.
    pub(super) fn keys_where(&self, wanted: impl Fn(&ObjectKey, &K) -> bool) -> Vec<ObjectKey> {
        let key_if_wanted =
            |object: Arc<K>| Some(ObjectKey::of(&*object)).filter(|key| wanted(key, &object));
        let mut keys: Vec<_> = self.store().state().into_iter().filter_map(key_if_wanted).collect();
        keys.sort_unstable();
        keys
    }

    /// The oldest deleted object of each name.
    pub(super) fn deleted_keys(&self) -> Vec<ObjectKey> {
        let mut keys: Vec<_> =
            self.deleted.lock().values().map(|same_name| same_name[0].key.clone()).collect();
        keys.sort_unstable();
        keys
    }

    pub(super) fn drop_cleanups(&self) {
        let mut deleted = self.deleted.lock();
        let cleanups: Vec<_> =
            deleted.values_mut().flatten().filter_map(|it| it.cleanup.take()).collect();
        // They log, which is user code.
        drop((deleted, cleanups));
    }

    pub(super) fn live_or_deleted(&self, key: &ObjectKey) -> Option<Arc<K>> {
        let deleted = self.deleted.lock();
        let past = deleted.get(key.full_name()).into_iter().flatten().find(|past| past.key == *key);
        past.map(|past| past.object.clone()).or_else(|| self.live(key))
    }

    pub(super) fn is_owed_last_run(&self, key: &ObjectKey) -> bool {
        self.deleted.lock().get(key.full_name()).into_iter().flatten().any(|past| past.key == *key)
    }

    pub(super) fn presence_of(&self, key: &ObjectKey) -> Presence {
        let deleted = self.deleted.lock();
        match deleted.get(key.full_name()).and_then(VecDeque::front) {
            Some(oldest) if oldest.key == *key => {
                Presence::Deleted { has_cleanup: oldest.cleanup.is_some() }
            }
            None if self.live(key).is_some() => Presence::Live,
            _ => Presence::Blocked,
        }
    }

    /// What the next run of `key` has to do. `None` if an older object of its name comes first, or
    /// there is no such object.
    ///
    /// Once the replica is stopping, a last run is its last try. It then takes the pending cleanup
    /// with it, so that this is dropped however the run ends.
    pub(super) fn work_for(
        &self,
        key: &ObjectKey,
        is_stopping: impl FnOnce() -> bool,
    ) -> Option<Work<K>> {
        let mut deleted = self.deleted.lock();
        match deleted.get_mut(key.full_name()).and_then(VecDeque::front_mut) {
            Some(oldest) if oldest.key == *key => {
                let is_last_try = is_stopping();
                let cleanup =
                    if is_last_try { oldest.cleanup.take() } else { oldest.cleanup.clone() };
                Some(Work::LastRun { object: oldest.object.clone(), cleanup, is_last_try })
            }
            Some(_) => None,
            None => self.live(key).map(Work::Reconcile),
        }
    }

    /// Has the store written, and keeps the objects that this pushes out.
    pub(super) fn write(&self, write_store: impl FnOnce(), gone: Vec<Deleted<K>>) {
        let mut deleted = self.deleted.lock();
        write_store();
        append(&mut deleted, gone);
    }

    /// Keeps objects that left the store earlier.
    pub(super) fn keep(&self, gone: Vec<Deleted<K>>) {
        append(&mut self.deleted.lock(), gone);
    }

    /// Forgets an object that has had its last run. Returns the next one of that name.
    pub(super) fn forget(&self, key: &ObjectKey) -> Option<ObjectKey> {
        let mut deleted = self.deleted.lock();
        let same_name = deleted.get_mut(key.full_name())?;
        same_name.pop_front();
        if let Some(next) = same_name.front() {
            return Some(next.key.clone());
        }
        deleted.remove(key.full_name());
        deleted.shrink_if_sparse();
        self.named_like(key).map(|object| ObjectKey::of(&*object))
    }
}

fn append<K>(deleted: &mut HashMap<FullName, VecDeque<Deleted<K>>>, gone: Vec<Deleted<K>>) {
    for past in gone {
        deleted.entry(past.key.full_name().clone()).or_default().push_back(past);
    }
}
