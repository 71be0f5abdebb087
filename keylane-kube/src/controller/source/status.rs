//! Whether a source has listed and its watches work, for those who do not know its kind.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::select_all;
use tokio::sync::watch;

use crate::controller::watch::WatchState;

pub struct FeedStatus {
    pub kind: String,
    /// One for each namespace, or none for a stream of the user's.
    pub watches: Vec<Arc<WatchState>>,
    pub(super) starts: watch::Sender<Starts>,
}

/// Numbers the starts of the watch, so that an old one's list is not taken for a new one's.
#[derive(Default)]
pub(super) struct Starts {
    pub wanted: u64,
    /// The latest that has listed. `None` also once the watch has stopped.
    pub listed: Option<u64>,
}

impl FeedStatus {
    pub(super) fn new(kind: String, watches: Vec<Arc<WatchState>>) -> Self {
        Self { kind, watches, starts: watch::Sender::default() }
    }

    pub fn has_listed(&self) -> bool {
        self.starts.borrow().listed.is_some()
    }

    fn is_listing(&self) -> bool {
        let starts = self.starts.borrow();
        starts.listed != Some(starts.wanted)
    }

    /// Waits for the first list, or for the latest that was asked for.
    pub async fn until_listed(&self) {
        _ = self.starts.subscribe().wait_for(|it| it.listed == Some(it.wanted)).await;
    }

    /// Starts the watch afresh, unless it is a stream of the user's.
    pub fn restart(&self) {
        if !self.watches.is_empty() {
            self.starts.send_modify(|starts| starts.wanted += 1);
        }
    }

    /// Whether another replica should have a try. One namespace that is closed to us, say, is closed
    /// to them too, so it counts only while it keeps the whole store from filling.
    fn is_stalled(&self) -> bool {
        let stalled = self.watches.iter().filter(|watch| *watch.stalled.borrow()).count();
        stalled > 0 && (stalled == self.watches.len() || self.is_listing())
    }

    pub async fn until_stalled(&self) {
        self.until(Self::is_stalled).await;
    }

    pub async fn until_working(&self) {
        self.until(|status| !status.is_stalled()).await;
    }

    async fn until(&self, condition: fn(&Self) -> bool) {
        let mut starts = self.starts.subscribe();
        let mut stalls: Vec<_> = self.watches.iter().map(|it| it.stalled.subscribe()).collect();
        while !condition(self) {
            let changes = stalls.iter_mut().map(|stalled| stalled.changed().boxed());
            _ = select_all(changes.chain([starts.changed().boxed()])).await;
        }
    }
}
