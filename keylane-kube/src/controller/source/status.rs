//! Whether a source has listed and its watches work, for those who do not know its kind.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::Notify;

use super::contents::Unreadables;
use crate::controller::watch::{Moment, WatchState};

pub struct FeedStatus {
    pub kind: String,
    /// One for each namespace, in the order of their names, or none for a stream of the user's.
    pub watches: Vec<Arc<WatchState>>,
    pub unreadables: Arc<Unreadables>,
    /// Each watch has listed or was out of reach, and one has listed. False also once they have stopped.
    listed: AtomicBool,
    /// Told of each change of that, and of the watches' state.
    changed: Arc<Notify>,
    is_store_shared: AtomicBool,
    /// Each `Source` has a clone of this. A controller keeps no `Source`, so those are the user's.
    pub(super) handles: Arc<()>,
}

impl FeedStatus {
    pub(super) fn new(
        kind: String,
        watches: Vec<Arc<WatchState>>,
        unreadables: Arc<Unreadables>,
        changed: Arc<Notify>,
    ) -> Self {
        let (listed, is_store_shared, handles) = Default::default();
        Self { kind, watches, unreadables, listed, changed, is_store_shared, handles }
    }

    pub(super) fn note_store_shared(&self) {
        self.is_store_shared.store(true, Ordering::SeqCst);
    }

    /// Whether code of the user's has the store, or can still get it.
    pub fn is_readable(&self) -> bool {
        // In this order, because a `Source` may give out its store and then be dropped.
        Arc::strong_count(&self.handles) > 1 || self.is_store_shared.load(Ordering::SeqCst)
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

    /// Whether `watch` is out of reach while another works. One namespace that is closed to us, say, is
    /// closed to the other replicas too, so that is no reason to wait or to make way.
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

    /// The watches that were left behind, of those on which an object in `namespace` may depend: that of
    /// its own namespace, or all if there is none such. Gives the index of each, and what it has to cover.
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
            let changed = self.changed.notified();
            if condition(self) {
                return;
            }
            changed.await;
        }
    }
}
