//! Writes a source's store, and tells the controllers that have it.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::{self, Event};

use super::batch::Batch;
use super::change::Change;
use super::contents::Contents;
use crate::ObjectKey;
use crate::controller::object::Object;
use crate::controller::watch::{WatchErrors, WatchState};

/// One controller's use of a source.
pub struct Subscriber<K> {
    pub listener: Arc<dyn Listener<K>>,
    pub errors: WatchErrors,
}

/// Whoever follows a source's changes: a controller, an index, or the readers of its objects.
pub trait Listener<K>: Send + Sync {
    /// Works out what `batch` means, before the store has it.
    fn stage(&self, batch: &Batch<K>) -> Box<dyn Staged + '_>;
    /// Records the version from which the watch resumed.
    fn record_resume_version(&self, _revision: u64) {}
}

/// One batch on its way through one listener. Several listeners share the store, so all commit
/// around one write of it, and only then does each enqueue.
pub trait Staged {
    fn commit(&mut self, write_store: &mut dyn FnMut()) {
        write_store();
    }

    fn enqueue(&self);
}

pub struct Publisher<K: Object> {
    writer: Writer<K>,
    has_filled: bool,
    pub subscribers: Vec<Arc<Subscriber<K>>>,
    /// The indexes and the readers, which do not keep the watch going.
    pub followers: Vec<Weak<dyn Listener<K>>>,
}

impl<K: Object> Publisher<K> {
    pub fn new(writer: Writer<K>, readers: Weak<dyn Listener<K>>) -> Self {
        Self { writer, has_filled: false, subscribers: Vec::new(), followers: vec![readers] }
    }

    /// A controller that comes late is given what the source has as its first list.
    pub fn add(&mut self, subscriber: Arc<Subscriber<K>>, contents: &Contents<K>) {
        let batch = Batch::replayed(contents);
        if !batch.is_empty() {
            let mut staged = subscriber.listener.stage(&batch);
            staged.commit(&mut || {});
            staged.enqueue();
        }
        self.subscribers.push(subscriber);
    }

    pub fn report(&self, error: &watcher::Error, watch: &WatchState) {
        self.subscribers.iter().for_each(|subscriber| subscriber.errors.report(error, Some(watch)));
    }

    pub fn record_resume_version(&self, revision: u64) {
        self.subscribers
            .iter()
            .for_each(|subscriber| subscriber.listener.record_resume_version(revision));
    }

    /// Changes the limits, then the indexes and the store, and then the queues.
    pub fn publish(&mut self, contents: &Contents<K>, mut batch: Batch<K>) {
        let fills = batch.cause.is_list() && !self.has_filled;
        batch.fills_store = fills && contents.store.is_empty();
        self.followers.retain(|follower| follower.strong_count() > 0);
        let followers = Vec::from_iter(self.followers.iter().filter_map(Weak::upgrade));
        let listeners = self.subscribers.iter().map(|it| &it.listener).chain(&followers);
        let mut staged = Vec::from_iter(listeners.map(|listener| listener.stage(&batch)));

        let mended = batch.present.iter().filter(|it| it.was_unreadable).map(|it| &it.now);
        let no_longer_unreadable: Vec<_> = (mended.chain(&batch.gone))
            .map(|object| ObjectKey::of(&**object))
            .chain(batch.gone_unread.iter().map(|it| it.key.clone()))
            .collect();
        let unreadable = std::mem::take(&mut batch.unreadable);
        batch.gone.iter().for_each(|object| contents.record_stored(object.meta(), false));
        batch.present.iter().for_each(|change| contents.record_stored(change.now.meta(), true));

        self.has_filled |= fills;
        let writer = &mut self.writer;
        let mut events = if fills { buffer(batch, writer) } else { edits(batch) };
        commit(&mut staged, &mut || {
            // Marked first and cleared last, so that nobody takes an old version for the present
            // one.
            unreadable.iter().for_each(|it| {
                contents.unreadables.insert(it.now.clone(), it.before.readable.is_some())
            });
            events.drain(..).for_each(|it| writer.apply_watcher_event(&it));
            no_longer_unreadable.iter().for_each(|key| contents.unreadables.remove(key));
        });
        staged.iter().for_each(|staged| staged.enqueue());
    }
}

/// Hands a whole list to the writer, and returns the event that makes the store show it. Each
/// object is dropped as the writer copies it, so that the list is in memory only once.
fn buffer<K: Object>(batch: Batch<K>, writer: &mut Writer<K>) -> Vec<Event<K>> {
    writer.apply_watcher_event(&Event::Init);
    for Change { now, .. } in batch.present {
        writer.apply_watcher_event(&Event::InitApply(Arc::unwrap_or_clone(now)));
    }
    vec![Event::InitDone]
}

/// The events that bring the store up to date. They leave alone what a relist shows unchanged.
fn edits<K: Object>(Batch { cause, mut present, mut gone, .. }: Batch<K>) -> Vec<Event<K>> {
    if cause.is_list() {
        present.retain(|change| !change.is_repeat());
    }
    // An object with a successor is overwritten, so that no reader finds its name missing.
    if !gone.is_empty() && !present.is_empty() {
        let name = |object: &K| ObjectKey::of(object).full_name().clone();
        let taken: HashSet<_> = present.iter().map(|change| name(&change.now)).collect();
        gone.retain(|object| !taken.contains(&name(object)));
    }
    let deletes = gone.into_iter().map(|object| Event::Delete(Arc::unwrap_or_clone(object)));
    deletes
        .chain(present.into_iter().map(|it| Event::Apply(Arc::unwrap_or_clone(it.now))))
        .collect()
}

/// Writes the store once, within the commits of all its controllers.
fn commit(staged: &mut [Box<dyn Staged + '_>], write_store: &mut dyn FnMut()) {
    match staged {
        [] => write_store(),
        [first, rest @ ..] => first.commit(&mut || commit(rest, write_store)),
    }
}
