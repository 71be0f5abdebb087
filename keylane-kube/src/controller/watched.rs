//! All that one controller watches, taken together.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_all;

use super::closures::AnyClosures;
use super::health::{FailingRequest, Health};
use super::source::FeedStatus;
use super::watch::WatchState;
use crate::replicas::LeaseFailures;

#[derive(Default)]
pub(super) struct Watched {
    /// The first is that of the controller's own objects.
    sources: Vec<Watching>,
    pub leases: Vec<Arc<LeaseFailures>>,
}

/// One use of a source.
struct Watching {
    status: Arc<FeedStatus>,
    closures: Arc<dyn AnyClosures>,
    is_own: bool,
}

impl Watching {
    /// Whether a run reads its store. The others only give triggers.
    fn is_read(&self) -> bool {
        self.is_own || self.status.is_readable()
    }

    fn is_synced(&self) -> bool {
        if self.is_own { self.status.has_listed() } else { self.status.allows_start() }
    }

    /// Whether another replica should have a try.
    fn is_stalled(&self) -> bool {
        let has_no_objects = !self.is_own && self.status.all_watches(WatchState::is_not_installed);
        self.status.all_watches(WatchState::is_stalled) && self.is_read() && !has_no_objects
    }

    /// Whether the server refuses `watch`, and the rest of the work goes on as it should.
    fn goes_without(&self, watch: &WatchState) -> bool {
        watch.refusal().is_some() && self.status.can_go_without(watch)
            || !self.is_own && watch.is_not_installed()
    }
}

impl Watched {
    pub fn add(&mut self, status: Arc<FeedStatus>, closures: Arc<dyn AnyClosures>) {
        status.record_given();
        self.sources.push(Watching { status, closures, is_own: self.sources.is_empty() });
    }

    pub fn sources(&self) -> Arc<[Arc<FeedStatus>]> {
        self.sources.iter().map(|source| source.status.clone()).collect()
    }

    /// Only a watch with a lease can stall.
    pub fn add_lease(&self, lease: Duration) {
        let read = self.sources.iter().filter(|source| source.is_read());
        read.flat_map(|source| &source.status.watches).for_each(|watch| watch.add_lease(lease));
    }

    pub fn is_synced(&self) -> bool {
        self.sources.iter().all(Watching::is_synced)
    }

    pub async fn until_synced(&self) {
        self.until_all(0, Watching::is_synced).await;
    }

    pub async fn until_related_synced(&self) {
        self.until_all(1, Watching::is_synced).await;
    }

    pub async fn until_all_working(&self) {
        self.until_all(0, |source| !source.is_stalled()).await;
    }

    async fn until_all(&self, skipped: usize, condition: fn(&Watching) -> bool) {
        while let Some(source) = self.sources[skipped..].iter().find(|it| !condition(it)) {
            source.status.until(|_| condition(source)).await;
        }
    }

    pub async fn until_any_stalled(&self) {
        let stalls = self.sources.iter().map(|it| it.status.until(|_| it.is_stalled()).boxed());
        select_all(stalls).await;
    }

    /// The path and the error of a watch without which the objects of `namespace` cannot run.
    pub fn missing_for(&self, namespace: Option<&str>) -> Option<(String, String)> {
        let mut read = self.sources.iter().filter(|source| source.is_read());
        let watch = read.find_map(|Watching { status, .. }| {
            Some(&status.watches[status.left_behind(namespace).next()?.0])
        })?;
        let error = watch.failure.lock().as_ref().map(|it| it.latest_error.clone());
        Some((watch.path.clone(), error.unwrap_or_else(|| "it has yet to list".to_owned())))
    }

    /// Fills in what the sources and the Leases have to say.
    pub fn report(&self, health: &mut Health) {
        health.synced = self.is_synced();
        for source in &self.sources {
            let FeedStatus { kind, watches, .. } = &*source.status;
            let objects = source.status.set_aside().into_iter().chain(source.closures.set_aside());
            health.set_aside.extend(objects.map(|(key, cause)| (format!("{kind} {key}"), cause)));
            watches.iter().for_each(|watch| report_watch(source, watch, health));
        }
        health.failing_requests.extend(self.leases.iter().flat_map(|failures| failures.current()));
    }
}

fn report_watch(source: &Watching, watch: &WatchState, health: &mut Health) {
    let path = || watch.path.clone();
    let failure = watch.failure.lock().as_ref().map(|it| (it.since, it.latest_error.clone()));
    if let Some((since, error)) = failure {
        health.failing_requests.push(FailingRequest {
            path: path(),
            duration: since.elapsed(),
            error,
        });
    }
    health.caches_behind.extend(watch.progress.behind_for().map(|time| (path(), time)));
    let goes_without = source.goes_without(watch);
    if goes_without || watch.refusal().is_some() && !source.is_read() {
        *health.refused.entry(path()).or_insert(true) &= goes_without;
    }
}
