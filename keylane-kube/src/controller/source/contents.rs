//! What a source has: its store, and beside it the objects whose present version cannot be read.
//!
//! The store keeps the last version of such an object that could be read, if there was one. So a
//! reader still finds that it exists, and a write on the strength of that version meets a conflict.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use kube::api::ObjectMeta;
use kube::runtime::reflector::Store;
use parking_lot::Mutex;

use crate::controller::object::{Object, find};
use crate::controller::watch::{ObjectVersion, Unreadable};
use crate::key::{FullName, ObjectKey};
use crate::shrink::Shrink;

/// If the store has an object under one of these names, it has the same UID.
#[derive(Default)]
pub struct Unreadables(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    by_name: BTreeMap<FullName, Arc<Unreadable>>,
    /// The names of those of which the store has no version, by the UID of each owner. No set is
    /// empty.
    missing_by_owner: BTreeMap<String, BTreeSet<FullName>>,
}

impl Tables {
    fn remove(&mut self, name: &FullName) {
        let Some(object) = self.by_name.remove(name) else { return };
        for owner in object.meta.owner_references.iter().flatten() {
            let children = self.missing_by_owner.get_mut(&owner.uid);
            if children.is_some_and(|it| it.remove(name) && it.is_empty()) {
                self.missing_by_owner.remove(&owner.uid);
            }
        }
    }
}

impl Unreadables {
    /// The one with this name, in the first of `namespaces` that has one.
    pub fn named(&self, namespaces: &[Option<&str>], name: &str) -> Option<Arc<Unreadable>> {
        let by_name = &self.0.lock().by_name;
        // Nearly always so, and then a look-up allocates nothing.
        if by_name.is_empty() {
            return None;
        }
        namespaces.iter().find_map(|it| by_name.get(&FullName::new(*it, name))).cloned()
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Arc<Unreadable>> {
        self.0.lock().by_name.get(key.full_name()).filter(|it| it.key == *key).cloned()
    }

    /// In the order of their names.
    pub fn all(&self) -> Vec<Arc<Unreadable>> {
        self.0.lock().by_name.values().cloned().collect()
    }

    /// One that `owner` owns, and of which the store has no version.
    pub fn missing_child_of(&self, owner: &ObjectKey) -> Option<Arc<Unreadable>> {
        let tables = self.0.lock();
        tables.by_name.get(tables.missing_by_owner.get(owner.uid())?.first()?).cloned()
    }

    /// `is_stored` says that the store has an older version of it.
    pub(super) fn insert(&self, object: Arc<Unreadable>, is_stored: bool) {
        let (mut tables, name) = (self.0.lock(), object.key.full_name().clone());
        tables.remove(&name);
        for owner in object.meta.owner_references.iter().flatten().filter(|_| !is_stored) {
            tables.missing_by_owner.entry(owner.uid.clone()).or_default().insert(name.clone());
        }
        tables.by_name.insert(name, object);
    }

    pub(super) fn remove(&self, key: &ObjectKey) {
        let mut tables = self.0.lock();
        if tables.by_name.get(key.full_name()).is_some_and(|it| it.key == *key) {
            tables.remove(key.full_name());
        }
    }
}

pub struct Contents<K: Object> {
    pub store: Store<K>,
    pub dyntype: K::DynamicType,
    pub kind: Arc<str>,
    pub unreadables: Arc<Unreadables>,
    /// The names in the store, for a source with a watch for each namespace. kube's store has no
    /// index, so a list of one namespace would otherwise visit them all.
    names: Option<Mutex<HashMap<String, HashSet<String>>>>,
}

/// What a source has of one object.
pub struct Entry<K> {
    pub readable: Option<Arc<K>>,
    pub unreadable: Option<Arc<Unreadable>>,
}

impl<K: Object> Entry<K> {
    /// That of its newest version. `None` if there is no such object.
    pub fn meta(&self) -> Option<&ObjectMeta> {
        let unreadable = self.unreadable.as_ref().map(|it| &it.meta);
        unreadable.or_else(|| self.readable.as_ref().map(|it| it.meta()))
    }
}

impl<K: Object> Contents<K> {
    pub(super) fn new(store: Store<K>, dyntype: K::DynamicType, is_by_namespace: bool) -> Self {
        let names = is_by_namespace.then(Mutex::default);
        Self { store, kind: K::kind(&dyntype).into(), dyntype, unreadables: Arc::default(), names }
    }

    /// Whatever has this name.
    pub fn entry(&self, namespace: Option<&str>, name: &str) -> Entry<K> {
        // In this order, because an object is written to the store before it ceases to be
        // unreadable.
        let unreadable = self.unreadables.named(&[namespace], name);
        Entry { readable: find(&self.store, &self.dyntype, namespace, name), unreadable }
    }

    pub fn entry_like(&self, meta: &ObjectMeta) -> Entry<K> {
        self.entry(meta.namespace.as_deref(), meta.name.as_deref().unwrap_or_default())
    }

    /// The objects of one watch, given its namespace.
    pub fn entries(&self, namespace: Option<&str>) -> Vec<Entry<K>> {
        let namespace = namespace.filter(|_| self.names.is_some());
        let readable = match self.names.as_ref().zip(namespace) {
            Some((names, namespace)) => {
                let find = |name: &String| find(&self.store, &self.dyntype, Some(namespace), name);
                names.lock().get(namespace).into_iter().flatten().filter_map(find).collect()
            }
            None => self.store.state(),
        };
        let entry = |object: Arc<K>| {
            let ObjectMeta { namespace, name, .. } = object.meta();
            let name = name.as_deref().unwrap_or_default();
            let unreadable = self.unreadables.named(&[namespace.as_deref()], name);
            Entry { readable: Some(object), unreadable }
        };
        let others = self.unreadables.all().into_iter().filter(|it| {
            (namespace.is_none() || it.key.namespace() == namespace)
                && self.entry_like(&it.meta).readable.is_none()
        });
        let others = others.map(|it| Entry { readable: None, unreadable: Some(it) });
        readable.into_iter().map(entry).chain(others).collect()
    }

    pub fn version_of(&self, namespace: Option<&str>, name: &str) -> Option<ObjectVersion> {
        self.entry(namespace, name).meta().map(ObjectVersion::of_metadata)
    }

    /// Keeps the names in step with the store.
    pub(super) fn record_stored(&self, meta: &ObjectMeta, is_stored: bool) {
        let (Some(names), Some(namespace), Some(name)) = (&self.names, &meta.namespace, &meta.name)
        else {
            return;
        };
        let mut names = names.lock();
        let names = names.entry(namespace.clone()).or_default();
        if is_stored {
            names.insert(name.clone());
        } else if names.remove(name) {
            names.shrink_if_sparse();
        }
    }
}
