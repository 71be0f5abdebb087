//! What a probe wants to know of a controller.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::source::FeedStatus;
use super::watch::WatchState;

/// A watch fails now and then in a healthy cluster, as when the server makes it list again.
const TOLERATED_FAILURE: Duration = Duration::from_secs(30);

/// How a controller is doing, from [`Handle::health`](crate::Handle::health). `Display` gives one
/// line, for the body of a probe's reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// Whether the store of each of its [sources](crate::Source) has had its first list.
    pub synced: bool,
    /// The watches whose latest list or watch request failed. Streams of your own are never here.
    pub failing_watches: Vec<FailingWatch>,
    /// Whether this replica may reconcile: it leads, it holds a shard, or it is the only one.
    ///
    /// One whose requests for Leases fail looks like any standby. The log and the metrics show that.
    pub leading: bool,
    /// Whether a shutdown has begun, or the controller has ended.
    pub shutting_down: bool,
}

/// A watch that does not work at present, and is being tried again.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailingWatch {
    /// Its collection, such as `/api/v1/namespaces/shop/pods`.
    pub path: String,
    /// How long it has been failing.
    pub duration: Duration,
    /// The latest error.
    pub error: String,
}

impl Health {
    /// Whether it is synced and not shutting down, and no watch has been failing for 30 s.
    ///
    /// A standby is ready too, or a rolling update would wait for it for ever.
    pub fn is_ready(&self) -> bool {
        let is_tolerated = |watch: &FailingWatch| watch.duration < TOLERATED_FAILURE;
        self.synced && !self.shutting_down && self.failing_watches.iter().all(is_tolerated)
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.synced { "synced" } else { "not synced" })?;
        f.write_str(match (self.shutting_down, self.leading) {
            (true, _) => ", shutting down",
            (false, true) => ", leading",
            (false, false) => ", standing by",
        })?;
        self.failing_watches.iter().try_for_each(|FailingWatch { path, duration, error }| {
            write!(f, "; the watch of {path} has been failing for {}s: {error}", duration.as_secs())
        })
    }
}

/// All that one controller watches.
#[derive(Default)]
pub(super) struct Watched {
    pub sources: Vec<Arc<FeedStatus>>,
    /// Those of `owns` and `watches`, which fill no store.
    pub others: Vec<Arc<WatchState>>,
}

impl Watched {
    pub fn is_synced(&self) -> bool {
        self.sources.iter().all(|source| source.has_listed())
    }

    pub async fn until_synced(&self) {
        for source in &self.sources {
            source.until_listed().await;
        }
    }

    pub fn failing(&self) -> Vec<FailingWatch> {
        let report = |watch: &Arc<WatchState>| {
            let failure = watch.failure.lock();
            let (duration, error) =
                failure.as_ref().map(|it| (it.since.elapsed(), it.latest_error.clone()))?;
            Some(FailingWatch { path: watch.path.clone(), duration, error })
        };
        let of_sources = self.sources.iter().flat_map(|source| &source.watches);
        of_sources.chain(&self.others).filter_map(report).collect()
    }
}
