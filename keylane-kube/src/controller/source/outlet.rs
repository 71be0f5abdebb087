//! Writes a source's store, and tells the controllers that have it.

use std::sync::Arc;

use kube::runtime::reflector::Store;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::{self, Event};

use super::{Batch, Cause, Change, Filter};
use crate::controller::Object;
use crate::controller::tracker::{Staged, Tracker};
use crate::controller::watch::WatchErrors;

/// One controller's use of a source.
pub struct Subscriber<K: Object> {
    pub interest: Interest<K>,
    pub errors: WatchErrors,
}

pub enum Interest<K: Object> {
    /// It reconciles these objects.
    Own(Arc<Tracker<K>>),
    /// It reconciles others, which changes of these trigger.
    Related { filter: Filter<K>, trigger: Trigger<K> },
}

type Trigger<K> = Box<dyn Fn(&[Arc<K>]) + Send + Sync>;

/// How much of the store a batch is about.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    /// All of it, after the watch has started. No controller has a reconcile to repeat.
    FirstList,
    WholeList,
    /// One object, or one namespace of several.
    Part,
}

pub struct Outlet<K: Object> {
    writer: Writer<K>,
    pub subscribers: Vec<Arc<Subscriber<K>>>,
}

impl<K: Object> Outlet<K> {
    pub fn new(writer: Writer<K>) -> Self {
        Self { writer, subscribers: Vec::new() }
    }

    /// A controller that comes late is given what the store has as its first list.
    pub fn add(&mut self, subscriber: Arc<Subscriber<K>>, store: &Store<K>) {
        if let Interest::Own(tracker) = &subscriber.interest
            && !store.is_empty()
        {
            let mut staged = tracker.stage(&Batch::replayed(store));
            tracker.commit(&mut staged, || {});
            tracker.enqueue(&staged);
        }
        self.subscribers.push(subscriber);
    }

    pub fn report(&self, error: &watcher::Error) {
        self.subscribers.iter().for_each(|subscriber| subscriber.errors.report(error));
    }

    pub fn date_list(&self, revision: u64) {
        for subscriber in &self.subscribers {
            if let Interest::Own(tracker) = &subscriber.interest {
                tracker.date_list(revision);
            }
        }
    }

    /// Changes the limits, then the store, and then the queues.
    pub fn publish(&mut self, batch: Batch<K>, extent: Extent) {
        let (mut staged, mut related) = (Vec::new(), Vec::new());
        for subscriber in &self.subscribers {
            match &subscriber.interest {
                Interest::Own(tracker) => staged.push((&**tracker, tracker.stage(&batch))),
                Interest::Related { .. } if extent == Extent::FirstList => {}
                Interest::Related { filter, trigger } => {
                    related.push((trigger, states_to_map(&batch, filter)));
                }
            }
        }

        let writer = &mut self.writer;
        let events = if extent == Extent::Part { edits(batch) } else { buffer(batch, writer) };
        commit(&mut staged, &mut || events.iter().for_each(|it| writer.apply_watcher_event(it)));

        for (tracker, staged) in &staged {
            tracker.enqueue(staged);
        }
        for (trigger, states) in related {
            trigger(&states);
        }
    }
}

/// A change may take an object from one owner to another, so both its states count.
fn states_to_map<K: Object>(batch: &Batch<K>, filter: &Filter<K>) -> Vec<Arc<K>> {
    let changed = batch.present.iter().filter(|it| !it.is_repeat() && filter.passes(it));
    let states = changed.flat_map(|change| change.before.iter().chain([&change.now]));
    batch.gone.iter().chain(states).cloned().collect()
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

/// The events that bring a part of the store up to date.
fn edits<K: Object>(Batch { cause, mut present, mut gone }: Batch<K>) -> Vec<Event<K>> {
    if cause == Cause::List {
        present.retain(|change| !change.is_repeat());
    } else if !present.is_empty() {
        // What is gone is overwritten, so that no reader finds its name missing.
        gone.clear();
    }
    let deletes = gone.into_iter().map(|object| Event::Delete(Arc::unwrap_or_clone(object)));
    deletes
        .chain(present.into_iter().map(|it| Event::Apply(Arc::unwrap_or_clone(it.now))))
        .collect()
}

/// Writes the store once, within the commits of all its controllers.
fn commit<K: Object>(staged: &mut [(&Tracker<K>, Staged<K>)], write_store: &mut dyn FnMut()) {
    match staged {
        [] => write_store(),
        [(tracker, first), rest @ ..] => tracker.commit(first, || commit(rest, write_store)),
    }
}
