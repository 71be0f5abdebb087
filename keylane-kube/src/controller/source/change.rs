//! What an event or a list changes in a source, and which of that triggers.

use std::collections::HashSet;
use std::sync::Arc;

use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};

use super::contents::{Contents, Entry};
use crate::ObjectKey;
use crate::controller::object::{Object, revision_in};
use crate::controller::watch::{Edit, Fingerprint, Unreadable, WatchState};

/// One version of an object, as a watch brings it.
pub type Item<K> = Result<Arc<K>, Arc<Unreadable>>;

pub fn meta_of<K: Resource>(item: &Item<K>) -> &ObjectMeta {
    item.as_ref().map_or_else(|unreadable| &unreadable.meta, |object| object.meta())
}

/// One step of a watch, compared with the store before it is written there.
pub struct Batch<K> {
    pub cause: Cause,
    /// It is a list that goes into an empty store, in one write.
    pub fills_store: bool,
    pub present: Vec<Change<K>>,
    pub unreadable: Vec<Spoiled<K>>,
    /// As they were last read, with their newest metadata. That includes one whose name another object
    /// has taken.
    pub gone: Vec<Arc<K>>,
    /// Those that are gone, and could never be read.
    pub gone_unread: Vec<Arc<Unreadable>>,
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
pub struct Spoiled<K> {
    /// What the source has of the same object.
    pub before: Entry<K>,
    pub now: Arc<Unreadable>,
}

impl<K: Object> Batch<K> {
    pub fn new(cause: Cause) -> Self {
        let (present, unreadable, gone, gone_unread) = Default::default();
        Self { cause, fills_store: false, present, unreadable, gone, gone_unread }
    }

    pub fn applied(contents: &Contents<K>, watch: &WatchState, now: Item<K>) -> Self {
        let mut batch = Self::new(Cause::Event(revision_in(meta_of(&now))));
        if let Some(replaced) = batch.add_present(contents, watch, now) {
            batch.add_gone(watch, replaced);
        }
        batch
    }

    pub fn deleted(contents: &Contents<K>, watch: &WatchState, last: Item<K>) -> Self {
        let (before, _) = split(contents, meta_of(&last));
        // The server gives a delete a revision of its own, so a wrapper made up one that has none.
        let is_new = |revision: &u64| before.meta().and_then(revision_in) != Some(*revision);
        let mut batch = Self::new(Cause::Event(revision_in(meta_of(&last)).filter(is_new)));
        let last = match last {
            Ok(last) => Entry { readable: Some(last), unreadable: None },
            Err(last) => Entry { unreadable: Some(last), ..before },
        };
        batch.add_gone(watch, last);
        batch
    }

    /// Adds the list of the watch of one namespace, or of all that the source is for.
    pub fn add_list(
        &mut self,
        contents: &Contents<K>,
        watch: &WatchState,
        namespace: Option<&str>,
        items: Vec<Item<K>>,
    ) {
        fn identity(meta: &ObjectMeta) -> [Option<&str>; 3] {
            [&meta.namespace, &meta.name, &meta.uid].map(Option::as_deref)
        }

        let mut gone = contents.entries(namespace);
        if !gone.is_empty() {
            let listed: HashSet<_> = items.iter().map(|item| identity(meta_of(item))).collect();
            gone.retain(|entry| entry.meta().is_some_and(|it| !listed.contains(&identity(it))));
            gone.sort_unstable_by(|a, b| a.meta().map(identity).cmp(&b.meta().map(identity)));
        }
        gone.into_iter().for_each(|entry| self.add_gone(watch, entry));
        self.present.reserve(items.len());
        for item in items {
            self.add_present(contents, watch, item);
        }
    }

    /// All that the source has, as a first list.
    pub fn replayed(contents: &Contents<K>) -> Self {
        let mut entries = contents.entries(None);
        entries.sort_by_cached_key(|entry| entry.meta().map(ObjectKey::of_metadata));
        let mut batch = Self::new(Cause::List(ListKind::First));
        for Entry { readable, unreadable } in entries {
            match (readable, unreadable) {
                (readable, Some(now)) => {
                    let before = Entry { readable, unreadable: None };
                    batch.unreadable.push(Spoiled { before, now });
                }
                (readable, None) => batch.present.extend(readable.map(|now| Change {
                    before: None,
                    now,
                    was_unreadable: false,
                    looks_like_echo: false,
                    has_new_spec: false,
                })),
            }
        }
        batch
    }

    pub fn is_empty(&self) -> bool {
        self.present.is_empty() && self.unreadable.is_empty()
    }

    /// Returns the object whose name it takes.
    fn add_present(
        &mut self,
        contents: &Contents<K>,
        watch: &WatchState,
        now: Item<K>,
    ) -> Option<Entry<K>> {
        let (before, replaced) = split(contents, meta_of(&now));
        match now {
            Ok(now) => {
                let was_unreadable = before.unreadable.is_some();
                let before = before.readable;
                let edit = edit_of(watch, before.as_ref().map(|it| it.meta()), now.meta());
                let looks_like_echo =
                    edit == Edit::Status && !was_unreadable && !watch.route.is_tracked();
                let has_new_spec = edit == Edit::Spec;
                let change = Change { before, now, was_unreadable, looks_like_echo, has_new_spec };
                self.present.push(change);
            }
            Err(now) => self.unreadable.push(Spoiled { before, now }),
        }
        replaced
    }

    fn add_gone(&mut self, watch: &WatchState, entry: Entry<K>) {
        entry.meta().into_iter().for_each(|meta| watch.fingerprints.forget(meta));
        match (entry.readable, entry.unreadable) {
            (Some(last), Some(newest)) => self.gone.push(with_metadata(last, &newest)),
            (Some(last), None) => self.gone.push(last),
            (None, unreadable) => self.gone_unread.extend(unreadable),
        }
    }
}

/// The last state of an object that could be read, with the metadata of a later one.
fn with_metadata<K: Object>(mut last_read: Arc<K>, newest: &Unreadable) -> Arc<K> {
    Arc::make_mut(&mut last_read).meta_mut().clone_from(&newest.meta);
    last_read
}

/// What the source has under the name in `meta`: either that object, or another.
fn split<K: Object>(contents: &Contents<K>, meta: &ObjectMeta) -> (Entry<K>, Option<Entry<K>>) {
    let entry = contents.entry_like(meta);
    match entry.meta() {
        Some(other) if other.uid != meta.uid => {
            (Entry { readable: None, unreadable: None }, Some(entry))
        }
        _ => (entry, None),
    }
}

fn edit_of(watch: &WatchState, before: Option<&ObjectMeta>, now: &ObjectMeta) -> Edit {
    let by_text = watch.fingerprints.note_stored(now);
    let by_generation =
        |before| Fingerprint::new(before, None).edit_to(Fingerprint::new(now, None));
    before.map_or(Edit::Other, |before| by_text.unwrap_or_else(|| by_generation(before)))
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

    /// More than its status may have changed. For a kind without a generation, any change may be that.
    pub fn is_edit(&self) -> bool {
        self.is_edit_for_sure() || self.now.meta().generation.is_none() && !self.is_repeat()
    }
}

impl<K: Object> Spoiled<K> {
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
