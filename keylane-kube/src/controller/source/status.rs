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
    pub(super) starts: Observable<Starts>,
    allows_stale_lists: AtomicBool,
}

/// Numbers the starts of the watch, so that an old one's list is not taken for a new one's.
#[derive(Clone, Default)]
pub(super) struct Starts {
    pub wanted: u64,
    /// The latest that has listed. `None` also once the watch has stopped.
    pub listed: Option<u64>,
}

impl FeedStatus {
    pub(super) fn new(
        kind: String,
        watches: Vec<Arc<WatchState>>,
        allows_stale_lists: bool,
    ) -> Self {
        let (starts, allows_stale_lists) = (Observable::default(), allows_stale_lists.into());
        Self { kind, watches, starts, allows_stale_lists }
    }

    pub(super) fn allows_stale_lists(&self) -> bool {
        self.allows_stale_lists.load(Ordering::Relaxed)
    }

    /// Rules out the lists that a lagging server may answer from its cache.
    pub fn insist_on_fresh_lists(&self) {
        if self.allows_stale_lists.swap(false, Ordering::Relaxed) {
            self.restart();
        }
    }

    pub fn has_listed(&self) -> bool {
        self.starts.get().listed.is_some()
    }

    fn is_listing(&self) -> bool {
        let starts = self.starts.get();
        starts.listed != Some(starts.wanted)
    }

    /// Waits for the first list, or for the latest that was asked for.
    pub async fn until_listed(&self) {
        self.starts.until(|it| it.listed == Some(it.wanted)).await;
    }

    /// Starts the watch afresh, unless it is a stream of the user's.
    pub fn restart(&self) {
        if !self.watches.is_empty() {
            self.starts.modify(|starts| starts.wanted += 1);
        }
    }

    /// Whether another replica should have a try. One namespace that is closed to us, say, is closed
    /// to them too, so it counts only while it keeps the whole store from filling.
    pub fn is_stalled(&self) -> bool {
        let stalled = self.watches.iter().filter(|watch| watch.stalled.get()).count();
        stalled > 0 && (stalled == self.watches.len() || self.is_listing())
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
            let changed = select_all(stalls.chain([self.starts.changed()]).map(Box::pin));
            if condition(self) {
                return;
            }
            changed.await;
        }
    }
}
