//! All that one controller watches, taken together.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_all;

use super::FailingRequest;
use super::source::FeedStatus;
use super::watch::WatchState;
use crate::replicas::LeaseFailures;

#[derive(Default)]
pub(super) struct Watched {
    /// The first is that of the controller's own objects.
    pub sources: Vec<Arc<FeedStatus>>,
    /// Those of `owns` and `watches`, which fill no store.
    pub others: Vec<Arc<WatchState>>,
    pub leases: Vec<Arc<LeaseFailures>>,
}

impl Watched {
    /// A stale list would hide what the last owner did, and only a watch with a lease can stall.
    pub fn prepare_for_hand_overs(&self, lease: Duration) {
        for source in &self.sources {
            source.insist_on_fresh_lists();
            source.watches.iter().for_each(|watch| watch.add_lease(lease));
        }
    }

    pub fn is_synced(&self) -> bool {
        self.sources.iter().all(|source| source.has_listed())
    }

    pub async fn until_synced(&self) {
        for source in &self.sources {
            source.until_listed().await;
        }
    }

    /// Returns once each store shows all that was written before the call.
    pub async fn list_afresh(&self) {
        self.sources.iter().for_each(|source| source.restart());
        self.until_synced().await;
    }

    pub async fn until_any_stalled(&self) {
        select_all(self.sources.iter().map(|source| source.until_stalled().boxed())).await;
    }

    pub async fn until_all_working(&self) {
        while let Some(stalled) = self.sources.iter().find(|source| source.is_stalled()) {
            stalled.until_working().await;
        }
    }

    pub fn failing(&self) -> Vec<FailingRequest> {
        let report = |watch: &Arc<WatchState>| {
            let failure = watch.failure.lock();
            let (duration, error) =
                failure.as_ref().map(|it| (it.since.elapsed(), it.latest_error.clone()))?;
            Some(FailingRequest { path: watch.path.clone(), duration, error })
        };
        let of_sources = self.sources.iter().flat_map(|source| &source.watches);
        let of_leases = self.leases.iter().flat_map(|failures| failures.current());
        of_sources.chain(&self.others).filter_map(report).chain(of_leases).collect()
    }
}
