//! Whether a source has listed and its watches work, for those who do not know its kind.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::contents::Unreadables;
use crate::ObjectKey;
use crate::controller::watch::{Moment, WatchState};

/// The objects on whose present version the closure of one index has panicked, with the cause.
pub type Unindexed = Mutex<BTreeMap<ObjectKey, String>>;

pub struct FeedStatus {
    pub kind: String,
    /// One for each namespace, in the order of their names, or none for a user's stream.
    pub watches: Vec<Arc<WatchState>>,
    pub unreadables: Arc<Unreadables>,
    /// Each watch has listed or was out of reach, and one has listed. False also once they have
    /// stopped.
    listed: AtomicBool,
    /// Told of each change of that, and of the watches' state.
    changed: Arc<Notify>,
    is_store_shared: AtomicBool,
    /// Some controller has this source.
    is_given: AtomicBool,
    /// Each `Source` and `Index` has a clone of this. A controller keeps neither, so those are the
    /// user's.
    pub(super) handles: Arc<()>,
    indexes: Mutex<Vec<Weak<Unindexed>>>,
}

impl FeedStatus {
    pub(super) fn new(
        kind: String,
        watches: Vec<Arc<WatchState>>,
        unreadables: Arc<Unreadables>,
        changed: Arc<Notify>,
    ) -> Self {
        let (listed, is_store_shared, is_given, handles, indexes) = Default::default();
        Self {
            kind,
            watches,
            unreadables,
            listed,
            changed,
            is_store_shared,
            is_given,
            handles,
            indexes,
        }
    }

    pub fn record_given(&self) {
        self.is_given.store(true, Ordering::SeqCst);
    }

    pub(super) fn is_given(&self) -> bool {
        self.is_given.load(Ordering::SeqCst)
    }

    pub(super) fn has_handles(&self) -> bool {
        Arc::strong_count(&self.handles) > 1
    }

    pub(super) fn add_index(&self) -> Arc<Unindexed> {
        let (mut indexes, unindexed) = (self.indexes.lock(), Arc::default());
        indexes.retain(|other| other.strong_count() > 0);
        indexes.push(Arc::downgrade(&unindexed));
        unindexed
    }

    /// The objects that do not parse or cannot be indexed, with the cause.
    pub fn set_aside(&self) -> Vec<(ObjectKey, String)> {
        let unreadable = self.unreadables.all();
        let unreadable = unreadable.iter().map(|it| (it.key.clone(), it.cause.clone()));
        let indexes = self.indexes.lock();
        let unindexed = indexes.iter().filter_map(Weak::upgrade).flat_map(|it| it.lock().clone());
        unreadable.chain(unindexed).collect()
    }

    pub(super) fn record_store_shared(&self) {
        self.is_store_shared.store(true, Ordering::SeqCst);
    }

    /// Whether user code has the store, or can still get it.
    pub fn is_readable(&self) -> bool {
        // In this order, because a `Source` may give out its store and then be dropped.
        self.has_handles() || self.is_store_shared.load(Ordering::SeqCst)
    }

    pub(super) fn set_listed(&self, listed: bool) {
        if self.listed.swap(listed, Ordering::SeqCst) != listed {
            self.changed.notify_waiters();
        }
    }

    pub fn has_listed(&self) -> bool {
        self.listed.load(Ordering::SeqCst)
    }

    /// Whether there is a watch, and `condition` holds for all.
    pub fn all_watches(&self, condition: fn(&WatchState) -> bool) -> bool {
        !self.watches.is_empty() && self.watches.iter().all(|watch| condition(watch))
    }

    /// Whether a controller can start that has this source for related objects. A kind that is not
    /// installed has none, and a store that nobody reads only gives triggers, which can come late.
    pub fn allows_start(&self) -> bool {
        self.has_listed()
            || self.all_watches(WatchState::is_not_installed)
            || self.all_watches(WatchState::has_been_out_of_reach) && !self.is_readable()
    }

    /// Whether `watch` is out of reach while another works. One namespace that is closed to us,
    /// say, is closed to the other replicas too, so that is no reason to wait or to step down.
    pub fn can_go_without(&self, watch: &WatchState) -> bool {
        watch.is_out_of_reach() && !self.all_watches(WatchState::is_out_of_reach)
    }

    /// The index of the watch that has the objects of `namespace`.
    pub fn index_of(&self, namespace: Option<&str>) -> Option<usize> {
        match &self.watches[..] {
            [only] if only.namespace.is_none() => Some(0),
            watches => watches.binary_search_by(|it| it.namespace.as_deref().cmp(&namespace)).ok(),
        }
    }

    /// The watches that were left behind, of those on which an object in `namespace` may depend:
    /// that of its own namespace, or all if there is none such. Gives the index of each, and what
    /// it has to cover.
    pub fn left_behind(&self, namespace: Option<&str>) -> impl Iterator<Item = (usize, Moment)> {
        let range = self.index_of(namespace).map_or(0..self.watches.len(), |it| it..it + 1);
        range.filter_map(|index| Some((index, self.watches[index].progress.owed()?)))
    }

    /// Waits until the store has filled, or cannot for now.
    pub async fn until_tried(&self) {
        self.until(|it| it.has_listed() || it.all_watches(WatchState::is_out_of_reach)).await;
    }

    pub async fn until(&self, condition: impl Fn(&Self) -> bool) {
        loop {
            // Listen before checking, so that a change in between is not missed.
            let changed = self.changed.notified();
            if condition(self) {
                return;
            }
            changed.await;
        }
    }
}
