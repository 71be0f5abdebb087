//! All that one controller watches, taken together.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_all;

use super::health::FailingRequest;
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
    /// Only a watch with a lease can stall.
    pub fn add_lease(&self, lease: Duration) {
        self.watches_of_sources().for_each(|watch| watch.add_lease(lease));
    }

    fn watches_of_sources(&self) -> impl Iterator<Item = &Arc<WatchState>> {
        self.sources.iter().flat_map(|source| &source.watches)
    }

    /// The path of a watch that has to list again, and has been failing for too long.
    pub fn stalled_relist(&self) -> Option<&str> {
        let is_stuck = |it: &&Arc<WatchState>| it.stalled.get() && it.progress.is_relist_wanted();
        self.watches_of_sources().find(is_stuck).map(|watch| &*watch.path)
    }

    pub fn is_synced(&self) -> bool {
        self.sources.iter().all(|source| source.has_listed())
    }

    pub async fn until_synced(&self) {
        for source in &self.sources {
            source.until_listed().await;
        }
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
        let of_leases = self.leases.iter().flat_map(|failures| failures.current());
        self.watches_of_sources().chain(&self.others).filter_map(report).chain(of_leases).collect()
    }
}
