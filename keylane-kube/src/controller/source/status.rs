//! Whether a source has listed and its watches work, for those who do not know its kind.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::select_all;

use crate::controller::watch::WatchState;
use crate::observable::Observable;

pub struct FeedStatus {
    pub kind: String,
    /// One for each namespace, or none for a stream of the user's.
    pub watches: Vec<Arc<WatchState>>,
    /// False also once the watch has stopped.
    listed: Observable<bool>,
    is_store_shared: AtomicBool,
    /// Each `Source` has a clone of this. A controller keeps no `Source`, so those are the user's.
    pub(super) handles: Arc<()>,
}

impl FeedStatus {
    pub(super) fn new(kind: String, watches: Vec<Arc<WatchState>>) -> Self {
        let (listed, is_store_shared, handles) = Default::default();
        Self { kind, watches, listed, is_store_shared, handles }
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
        self.listed.set(listed);
    }

    pub fn has_listed(&self) -> bool {
        self.listed.get()
    }

    pub async fn until_listed(&self) {
        self.listed.until(|listed| listed).await;
    }

    /// Whether another replica should have a try. One namespace that is closed to us, say, is closed
    /// to them too, so it counts only while it keeps the whole store from filling.
    pub fn is_stalled(&self) -> bool {
        let stalled = self.watches.iter().filter(|watch| watch.stalled.get()).count();
        stalled > 0 && (stalled == self.watches.len() || !self.has_listed())
    }

    pub async fn until_stalled(&self) {
        self.until(Self::is_stalled).await;
    }

    pub async fn until_working(&self) {
        self.until(|status| !status.is_stalled()).await;
    }

    async fn until(&self, condition: fn(&Self) -> bool) {
        loop {
            let stalls = self.watches.iter().map(|watch| watch.stalled.changed());
            let changed = select_all(stalls.chain([self.listed.changed()]).map(Box::pin));
            if condition(self) {
                return;
            }
            changed.await;
        }
    }
}
