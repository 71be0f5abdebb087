//! All that one event or one list changes in a source.
//!
//! A batch sorts the objects into those that are present and those that are gone, and each of these by whether
//! it could be parsed. An object that could not is *unreadable*, and only its metadata is known.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::sync::Arc;

use kube::api::ObjectMeta;

use super::change::{Cause, Change, Item, ListKind, UnreadableChange, meta_of};
use super::contents::{Contents, Entry};
use super::event::ObjectEvent;
use crate::ObjectKey;
use crate::controller::object::{Object, revision_in};
use crate::controller::watch::{Edit, Fingerprint, Unreadable, WatchState};

/// One step of a watch, compared with the store before it is written there.
pub struct Batch<K> {
    pub cause: Cause,
    /// It is a list that goes into an empty store, in one write.
    pub fills_store: bool,
    pub present: Vec<Change<K>>,
    pub unreadable: Vec<UnreadableChange<K>>,
    /// As they were last read, with their newest metadata. That includes one whose name another
    /// object has taken.
    pub gone: Vec<Arc<K>>,
    /// Those that are gone, and could never be read.
    pub gone_unread: Vec<Arc<Unreadable>>,
    kind: Arc<str>,
    events: OnceCell<BatchEvents>,
}

/// The events of a batch. Each list is in the order of the batch's field of the same name.
pub struct BatchEvents {
    /// `None` for an object that a relist shows unchanged.
    pub present: Vec<Option<ObjectEvent>>,
    pub unreadable: Vec<Option<ObjectEvent>>,
    pub gone: Vec<ObjectEvent>,
    pub gone_unread: Vec<ObjectEvent>,
}

impl<K: Object> Batch<K> {
    pub fn new(contents: &Contents<K>, cause: Cause) -> Self {
        let kind = contents.kind.clone();
        let (present, unreadable, gone, gone_unread, events) = Default::default();
        Self { cause, fills_store: false, present, unreadable, gone, gone_unread, kind, events }
    }

    pub fn applied(contents: &Contents<K>, watch: &WatchState, now: Item<K>) -> Self {
        let mut batch = Self::new(contents, Cause::Event(revision_in(meta_of(&now))));
        if let Some(replaced) = batch.add_present(contents, watch, now) {
            batch.add_gone(watch, replaced);
        }
        batch
    }

    pub fn deleted(contents: &Contents<K>, watch: &WatchState, last: Item<K>) -> Self {
        let (before, _) = split(contents, meta_of(&last));
        // The server gives each delete a new revision. A delete with the stored one was made up by the
        // user's `Source::wrap`, and says nothing of how far the watch has come.
        let is_new = |revision: &u64| before.meta().and_then(revision_in) != Some(*revision);
        let mut batch =
            Self::new(contents, Cause::Event(revision_in(meta_of(&last)).filter(is_new)));
        let last = match last {
            Ok(last) => Entry { readable: Some(last), unreadable: None },
            Err(last) => Entry { unreadable: Some(last), ..before },
        };
        batch.add_gone(watch, last);
        batch
    }

    /// Adds a list of one namespace, or with `None` of the whole source. What it lacks there is gone.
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

    /// All that the source has, as a first list for a listener that comes late.
    pub fn replayed(contents: &Contents<K>) -> Self {
        let mut entries = contents.entries(None);
        entries.sort_by_cached_key(|entry| entry.meta().map(ObjectKey::of_metadata));
        let mut batch = Self::new(contents, Cause::List(ListKind::First));
        for Entry { readable, unreadable } in entries {
            match (readable, unreadable) {
                (readable, Some(now)) => {
                    let before = Entry { readable, unreadable: None };
                    batch.unreadable.push(UnreadableChange { before, now });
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

    /// Built once for all listeners, when the first asks, so the batch must be complete by then.
    /// Most first lists need none.
    pub fn events(&self) -> &BatchEvents {
        let Self { kind, cause, present, unreadable, gone, gone_unread, .. } = self;
        let event = |meta, is_delete| ObjectEvent::of_metadata(kind, meta, *cause, is_delete);
        self.events.get_or_init(|| BatchEvents {
            present: Vec::from_iter(
                present
                    .iter()
                    .map(|it| (!it.is_repeat()).then(|| ObjectEvent::of_change(kind, it, *cause))),
            ),
            unreadable: Vec::from_iter(
                unreadable.iter().map(|it| (!it.is_repeat()).then(|| event(&it.now.meta, false))),
            ),
            gone: gone.iter().map(|it| event(it.meta(), true)).collect(),
            gone_unread: gone_unread.iter().map(|it| event(&it.meta, true)).collect(),
        })
    }

    /// What it changes in the store, each with the object's new state unless the object is gone.
    pub(super) fn store_events(&self) -> impl Iterator<Item = (&ObjectEvent, Option<&Arc<K>>)> {
        let BatchEvents { present, gone, .. } = self.events();
        let changed = present.iter().zip(&self.present);
        let changed = changed.filter_map(|(event, it)| Some((event.as_ref()?, Some(&it.now))));
        gone.iter().map(|event| (event, None)).chain(changed)
    }

    pub fn is_empty(&self) -> bool {
        self.present.is_empty() && self.unreadable.is_empty()
    }

    /// Returns the earlier object of the same name, if this one has replaced it.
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
            Err(now) => self.unreadable.push(UnreadableChange { before, now }),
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

/// What the source has under the name in `meta`: first an earlier version of that object, and second an
/// object with another UID. At most one of them is there.
fn split<K: Object>(contents: &Contents<K>, meta: &ObjectMeta) -> (Entry<K>, Option<Entry<K>>) {
    let entry = contents.entry_like(meta);
    match entry.meta() {
        Some(other) if other.uid != meta.uid => {
            (Entry { readable: None, unreadable: None }, Some(entry))
        }
        _ => (entry, None),
    }
}

/// Which part of an object has changed: by the fingerprints of its JSON if the watch has them, or else by
/// its generation.
fn edit_of(watch: &WatchState, before: Option<&ObjectMeta>, now: &ObjectMeta) -> Edit {
    let by_text = watch.fingerprints.record_stored(now);
    let by_generation =
        |before| Fingerprint::new(before, None).edit_to(Fingerprint::new(now, None));
    before.map_or(Edit::Other, |before| by_text.unwrap_or_else(|| by_generation(before)))
}
