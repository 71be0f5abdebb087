//! What an event or a list changes in the store, and which of that triggers.

use std::collections::HashSet;
use std::sync::Arc;

use kube::runtime::Predicate;
use kube::runtime::reflector::Store;
use kube::{Resource, ResourceExt};

use crate::controller::object::{Object, find, revision_of};

/// One step of a watch, compared with the store before it is written there.
pub struct Batch<K> {
    pub cause: Cause,
    pub present: Vec<Change<K>>,
    /// As they were last seen. That includes one whose name another object has taken.
    pub gone: Vec<Arc<K>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    /// With its revision, if it has one of its own.
    Event(Option<u64>),
    List(ListKind),
}

#[derive(Clone, Copy, PartialEq)]
pub enum ListKind {
    First,
    /// The watch broke, and could not resume.
    AfterBreak,
    /// The watch was replaced for being behind.
    Requested,
}

impl Cause {
    pub fn is_list(self) -> bool {
        matches!(self, Self::List(_))
    }
}

pub struct Change<K> {
    /// What the store has of the same object, not just of its name.
    pub before: Option<Arc<K>>,
    pub now: Arc<K>,
}

impl<K: Object> Batch<K> {
    pub fn applied(store: &Store<K>, dyntype: &K::DynamicType, now: K) -> Self {
        let (before, replaced) = stored(store, dyntype, &now);
        let cause = Cause::Event(revision_of(&now));
        let present = vec![Change { before, now: Arc::new(now) }];
        Self { cause, present, gone: Vec::from_iter(replaced) }
    }

    pub fn deleted(store: &Store<K>, dyntype: &K::DynamicType, last: K) -> Self {
        let before = stored(store, dyntype, &last).0.and_then(|before| revision_of(&*before));
        // The server gives a delete a revision of its own, so a wrapper made up one that has none.
        let cause = Cause::Event(revision_of(&last).filter(|revision| Some(*revision) != before));
        Self { cause, present: Vec::new(), gone: vec![Arc::new(last)] }
    }

    /// A list of one namespace, or of all that the store is for.
    pub fn listed(
        store: &Store<K>,
        dyntype: &K::DynamicType,
        cause: Cause,
        objects: Vec<Arc<K>>,
        namespace: Option<&str>,
    ) -> Self {
        fn identity(object: &impl Resource) -> [Option<&str>; 3] {
            let meta = object.meta();
            [&meta.namespace, &meta.name, &meta.uid].map(Option::as_deref)
        }

        let mut gone = Vec::new();
        if !store.is_empty() {
            let listed: HashSet<_> = objects.iter().map(|object| identity(&**object)).collect();
            gone = store.state_filter(|object| {
                let is_in_scope = namespace.is_none() || identity(object)[0] == namespace;
                is_in_scope && !listed.contains(&identity(object))
            });
            gone.sort_unstable_by(|a, b| identity(&**a).cmp(&identity(&**b)));
        }
        let compare = |now| Change::new(store, dyntype, now);
        Self { cause, present: objects.into_iter().map(compare).collect(), gone }
    }

    /// The whole store, as a first list.
    pub fn replayed(store: &Store<K>) -> Self {
        let mut objects = store.state();
        objects.sort_by_cached_key(|object| crate::ObjectKey::of(&**object));
        let present = objects.into_iter().map(|now| Change { before: None, now }).collect();
        Self { cause: Cause::List(ListKind::First), present, gone: Vec::new() }
    }
}

/// What the store has under the name of `object`: either that object, or another.
fn stored<K: Object>(
    store: &Store<K>,
    dyntype: &K::DynamicType,
    object: &K,
) -> (Option<Arc<K>>, Option<Arc<K>>) {
    let meta = object.meta();
    match find(store, dyntype, meta.namespace.as_deref(), meta.name.as_deref().unwrap_or_default())
    {
        Some(other) if other.meta().uid != meta.uid => (None, Some(other)),
        same => (same, None),
    }
}

impl<K: Object> Change<K> {
    pub fn new(store: &Store<K>, dyntype: &K::DynamicType, now: Arc<K>) -> Self {
        Self { before: stored(store, dyntype, &now).0, now }
    }
}

impl<K: Resource> Change<K> {
    /// A relist also brings the objects that are as they were.
    pub fn is_repeat(&self) -> bool {
        let version = &self.now.meta().resource_version;
        version.is_some()
            && self.before.as_ref().is_some_and(|it| it.meta().resource_version == *version)
    }

    pub fn begins_deletion(&self) -> bool {
        let is_deleting = |object: &K| object.meta().deletion_timestamp.is_some();
        is_deleting(&self.now) && !self.before.as_deref().is_some_and(is_deleting)
    }

    /// As a replace with a manifest does. Its reconciler has to put it back.
    fn strips_finalizer(&self) -> bool {
        let had = self.before.as_deref().map_or(&[][..], |before| before.finalizers());
        self.now.meta().deletion_timestamp.is_none()
            && had.iter().any(|finalizer| !self.now.finalizers().contains(finalizer))
    }

    /// It is new, its spec changed or its deletion began, so its backoff no longer applies. Kinds
    /// without a generation show the start of their deletion by the timestamp alone.
    pub fn has_new_intent(&self) -> bool {
        let generation = |object: &K| object.meta().generation;
        self.before.as_deref().map(generation) != Some(generation(&self.now))
            || self.begins_deletion()
    }

    /// More than its status has changed. For a kind without a generation, any change may be that.
    pub fn is_edit(&self) -> bool {
        let is_relabelled = |before: &K| {
            before.labels() != self.now.labels() || before.annotations() != self.now.annotations()
        };
        self.has_new_intent()
            || self.now.meta().generation.is_none() && !self.is_repeat()
            || self.before.as_deref().is_some_and(is_relabelled)
    }
}

/// The settings that each clone of a source has for itself.
#[derive(Clone)]
pub struct Filter<K> {
    pub predicate: Option<Arc<dyn Predicate<K> + Send + Sync>>,
    pub ignores_backoff: bool,
}

impl<K> Default for Filter<K> {
    fn default() -> Self {
        Self { predicate: None, ignores_backoff: false }
    }
}

impl<K: Resource> Filter<K> {
    pub fn passes(&self, change: &Change<K>) -> bool {
        let (Some(predicate), Some(before)) = (&self.predicate, &change.before) else {
            return true;
        };
        let value = predicate.hash_property(&change.now);
        value.is_none()
            || value != predicate.hash_property(before)
            || change.begins_deletion()
            || change.strips_finalizer()
    }
}
