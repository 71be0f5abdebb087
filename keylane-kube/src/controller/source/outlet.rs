//! Writes a source's store, and tells the controllers that have it.

use std::collections::HashSet;
use std::sync::Arc;

use kube::runtime::reflector::Store;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::{self, Event};

use super::change::{Batch, Cause, Change, Filter, ListKind};
use crate::ObjectKey;
use crate::controller::object::Object;
use crate::controller::watch::WatchErrors;

/// One controller's use of a source.
pub struct Subscriber<K> {
    pub interest: Interest<K>,
    pub errors: WatchErrors,
}

pub enum Interest<K> {
    /// It reconciles these objects.
    Own(Arc<dyn Owner<K>>),
    /// It reconciles others, which changes of these trigger.
    Related { filter: Filter<K>, trigger: Box<dyn Fn(RelatedChange<K>) + Send + Sync> },
}

/// The controller of a source's objects.
pub trait Owner<K>: Send + Sync {
    /// Works out what `batch` means, before the store has it.
    fn stage(&self, batch: &Batch<K>) -> Box<dyn Staged + '_>;
    /// Records the version from which the watch resumed.
    fn date_list(&self, revision: u64);
}

/// One batch on its way through one controller. The steps are apart because several share the store.
pub trait Staged {
    fn commit(&mut self, write_store: &mut dyn FnMut());
    fn enqueue(&self);
}

pub struct RelatedChange<K> {
    /// A change may take an object from one owner to another, so both its states are here.
    pub states: Vec<Arc<K>>,
    /// A relist does not show what came and went before it.
    pub may_hide_others: bool,
}

pub struct Outlet<K: Object> {
    writer: Writer<K>,
    has_filled: bool,
    pub subscribers: Vec<Arc<Subscriber<K>>>,
}

impl<K: Object> Outlet<K> {
    pub fn new(writer: Writer<K>) -> Self {
        Self { writer, has_filled: false, subscribers: Vec::new() }
    }

    /// A controller that comes late is given what the store has as its first list.
    pub fn add(&mut self, subscriber: Arc<Subscriber<K>>, store: &Store<K>) {
        if let Interest::Own(owner) = &subscriber.interest
            && !store.is_empty()
        {
            let mut staged = owner.stage(&Batch::replayed(store));
            staged.commit(&mut || {});
            staged.enqueue();
        }
        self.subscribers.push(subscriber);
    }

    pub fn report(&self, error: &watcher::Error) {
        self.subscribers.iter().for_each(|subscriber| subscriber.errors.report(error));
    }

    pub fn date_list(&self, revision: u64) {
        for subscriber in &self.subscribers {
            if let Interest::Own(owner) = &subscriber.interest {
                owner.date_list(revision);
            }
        }
    }

    /// Changes the limits, then the store, and then the queues.
    pub fn publish(&mut self, batch: Batch<K>) {
        let (mut staged, mut related) = (Vec::new(), Vec::new());
        for subscriber in &self.subscribers {
            match &subscriber.interest {
                Interest::Own(owner) => staged.push(owner.stage(&batch)),
                // No controller has a reconcile to repeat.
                Interest::Related { .. } if batch.cause == Cause::List(ListKind::First) => {}
                Interest::Related { filter, trigger } => {
                    related.push((trigger, related_change(&batch, filter)));
                }
            }
        }

        let fills = batch.cause.is_list() && !self.has_filled;
        self.has_filled |= fills;
        let writer = &mut self.writer;
        let mut events = if fills { buffer(batch, writer) } else { edits(batch) };
        commit(&mut staged, &mut || {
            events.drain(..).for_each(|it| writer.apply_watcher_event(&it))
        });

        staged.iter().for_each(|staged| staged.enqueue());
        for (trigger, change) in related {
            trigger(change);
        }
    }
}

fn related_change<K: Object>(batch: &Batch<K>, filter: &Filter<K>) -> RelatedChange<K> {
    let changed = batch.present.iter().filter(|it| !it.is_repeat() && filter.passes(it));
    let states = changed.flat_map(|change| change.before.iter().chain([&change.now]));
    let states = batch.gone.iter().chain(states).cloned().collect();
    RelatedChange { states, may_hide_others: batch.cause.is_list() }
}

/// Hands a whole list to the writer, and returns the event that makes the store show it. Each object
/// is dropped as the writer copies it, so that the list is in memory only once.
fn buffer<K: Object>(batch: Batch<K>, writer: &mut Writer<K>) -> Vec<Event<K>> {
    writer.apply_watcher_event(&Event::Init);
    for Change { now, .. } in batch.present {
        writer.apply_watcher_event(&Event::InitApply(Arc::unwrap_or_clone(now)));
    }
    vec![Event::InitDone]
}

/// The events that bring the store up to date. They leave alone what a relist shows unchanged.
fn edits<K: Object>(Batch { cause, mut present, mut gone }: Batch<K>) -> Vec<Event<K>> {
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
