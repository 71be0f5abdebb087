//! The change of one object in a source, and whether it triggers a run.

use std::sync::Arc;

use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};

use super::contents::Entry;
use crate::controller::object::Object;
use crate::controller::watch::Unreadable;

/// One version of an object, as a watch brings it.
pub type Item<K> = Result<Arc<K>, Arc<Unreadable>>;

pub fn meta_of<K: Resource>(item: &Item<K>) -> &ObjectMeta {
    item.as_ref().map_or_else(|unreadable| &unreadable.meta, |object| object.meta())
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
    /// The watch broke and could not resume, or was out of reach when the work began.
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
    /// There was a version in between that could not be read.
    pub was_unreadable: bool,
    /// Only its status has changed, on a client that does not tell whose write that was.
    pub looks_like_echo: bool,
    /// Something has changed that is neither metadata nor status.
    pub has_new_spec: bool,
}

/// A change to a version that cannot be read.
pub struct UnreadableChange<K> {
    /// What the source has of the same object.
    pub before: Entry<K>,
    pub now: Arc<Unreadable>,
}

pub fn is_same_version(one: &ObjectMeta, other: &ObjectMeta) -> bool {
    one.resource_version.is_some()
        && (&one.uid, &one.resource_version) == (&other.uid, &other.resource_version)
}

impl<K: Resource> Change<K> {
    /// A relist also brings the objects that are as they were.
    pub fn is_repeat(&self) -> bool {
        !self.was_unreadable
            && self.before.as_ref().is_some_and(|it| is_same_version(it.meta(), self.now.meta()))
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

    /// It is new, or its generation, labels or annotations have changed, or its deletion has begun.
    pub fn is_edit_for_sure(&self) -> bool {
        let now = &*self.now;
        let is_as_before = |before: &K| {
            before.meta().generation == now.meta().generation
                && (before.labels(), before.annotations()) == (now.labels(), now.annotations())
        };
        !self.before.as_deref().is_some_and(is_as_before) || self.begins_deletion()
    }

    /// More than its status may have changed. For a kind without a generation, any change may be
    /// that.
    pub fn is_edit(&self) -> bool {
        self.is_edit_for_sure() || self.now.meta().generation.is_none() && !self.is_repeat()
    }
}

impl<K: Object> UnreadableChange<K> {
    pub fn is_repeat(&self) -> bool {
        self.before.unreadable.as_ref().is_some_and(|it| is_same_version(&it.meta, &self.now.meta))
    }
}

/// The hash of what a predicate looks at.
pub type Property<K> = Arc<dyn Fn(&K) -> Option<u64> + Send + Sync>;

/// Which changes trigger. Each clone of a source has its own.
#[derive(Clone)]
pub struct Filter<K>(pub Option<Property<K>>);

impl<K: Resource> Filter<K> {
    pub fn passes(&self, change: &Change<K>) -> bool {
        let Some(property) = &self.0 else { return true };
        let value = property(&change.now);
        value.is_none()
            || change.was_unreadable
            || change.before.as_ref().is_none_or(|before| value != property(before))
            || change.begins_deletion()
            || change.strips_finalizer()
    }
}
