//! What a probe wants to know of a controller.

use std::fmt;
use std::time::Duration;

/// A request fails now and then in a healthy cluster, as when the server makes a watch list again.
const TOLERATED_FAILURE: Duration = Duration::from_secs(30);

/// How a controller is doing, from [`Handle::health`](crate::Handle::health). `Display` gives one
/// line, for the body of a probe's reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// Whether the store of each of its [sources](crate::Source) has had its first list.
    pub synced: bool,
    /// What fails of its lists and watches, and of the requests for the Leases of its election, its
    /// shards and its cluster limits. Streams of your own and the reconciler's requests are never here.
    ///
    /// A standby writes no Lease until the leader's is free, so only then does it learn that it cannot.
    pub failing_requests: Vec<FailingRequest>,
    /// Whether this replica may reconcile: it leads, it holds a shard, or it is the only one.
    pub leading: bool,
    /// Whether a shutdown has begun, or the controller has ended.
    pub shutting_down: bool,
}

/// A request of the controller's own that failed at its latest try.
///
/// One for a Lease may not be needed again, and is then forgotten after three lease durations.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailingRequest {
    /// Its collection, such as `/api/v1/namespaces/shop/pods`.
    pub path: String,
    /// How long it has been failing. For a Lease that counts up to the latest try.
    pub duration: Duration,
    /// The latest error.
    pub error: String,
}

impl Health {
    /// Whether it is synced and not shutting down, and no request has been failing for 30 s.
    ///
    /// A standby is ready too, or a rolling update would wait for it for ever.
    pub fn is_ready(&self) -> bool {
        let is_tolerated = |request: &FailingRequest| request.duration < TOLERATED_FAILURE;
        self.synced && !self.shutting_down && self.failing_requests.iter().all(is_tolerated)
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
        self.failing_requests.iter().try_for_each(|request| write!(f, "; {request}"))
    }
}

impl fmt::Display for FailingRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { path, duration, error } = self;
        write!(f, "{path} has been failing for {}s: {error}", duration.as_secs())
    }
}
