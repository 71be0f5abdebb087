//! What a probe wants to know of a controller.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

/// A request fails now and then in a healthy cluster, as when the server makes a watch list again.
const TOLERATED_FAILURE: Duration = Duration::from_secs(30);

/// A stall counts from the start of runs that are known to be long only after 30 s.
const TOLERATED_STALL: Duration = Duration::from_secs(60);

/// A restart rarely mends anything, so it is the last resort.
const RESTART_AFTER: Duration = Duration::from_secs(600);

/// How many of the objects that are set aside `Display` names.
const MOST_NAMED: usize = 3;

/// How a controller is doing, from [`Handle::health`](crate::Handle::health). `Display` gives one
/// line, for the body of a probe's reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// Whether the store of each of its [sources](crate::Source) has had its first list, apart from
    /// the [namespaces and kinds](crate::faults#namespaces-and-kinds) that it goes on without.
    pub synced: bool,
    /// What fails of its lists and watches, and of the requests for the Leases of its election, its
    /// shards and its cluster limits. Streams of your own and the reconciler's requests are never
    /// here.
    ///
    /// A standby writes no Lease until the leader's is free, so only then does it learn that it
    /// cannot.
    pub failing_requests: Vec<FailingRequest>,
    /// Whether this replica may reconcile: it leads, it holds a shard, or it is the only one.
    pub leading: bool,
    /// Whether a shutdown has begun, or the controller has ended.
    pub shutting_down: bool,
    /// The objects, its own and related ones, that do not parse or on which a closure panics. Each
    /// key is a kind and a name, such as `Pod shop/web`, and its value is the cause.
    pub set_aside: BTreeMap<String, String>,
    /// The collections whose cache is known to lack writes, by their path, and for how long that
    /// has been known. They are being listed again, and the runs that need those writes wait.
    pub caches_behind: BTreeMap<String, Duration>,
    /// How many runs have been at work for over 30 s.
    pub long_runs: usize,
    /// If such runs keep objects waiting for a worker, for how long no run has ended.
    pub stalled_for: Option<Duration>,
    /// Long runs make room for others, so a stall passes by itself. A restart would only start it
    /// anew.
    pub(super) adds_workers: bool,
    /// The paths that are refused while the work goes on, and whether that is as it should be. It
    /// is not for a whole kind that is forbidden, whose triggers are lost.
    pub(super) refused: BTreeMap<String, bool>,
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
    pub(super) fn new(leading: bool, shutting_down: bool) -> Self {
        let (failing_requests, set_aside, caches_behind, refused) = Default::default();
        Self {
            synced: false,
            failing_requests,
            leading,
            shutting_down,
            set_aside,
            caches_behind,
            long_runs: 0,
            stalled_for: None,
            adds_workers: false,
            refused,
        }
    }

    /// For a readiness probe: it is synced and not shutting down, no request has been failing and
    /// no cache has been behind for 30 s, and it has not been stalled for a minute.
    ///
    /// What stops only itself does not count: an object that is set aside, one forbidden namespace
    /// among others, or a related kind that is not installed. A standby is ready too, or a rolling
    /// update would wait for it for ever.
    pub fn is_ready(&self) -> bool {
        let is_excused = |path| self.refused.get(path) == Some(&true);
        self.synced
            && !self.shutting_down
            && self.troubles().all(|(path, time)| time < TOLERATED_FAILURE || is_excused(path))
            && self.stalled_for.is_none_or(|time| time < TOLERATED_STALL)
    }

    /// For a liveness probe: false once a request has been failing, a cache has been behind or the
    /// controller has been stalled for 10 minutes.
    ///
    /// A refused namespace or kind does not count while the work goes on without it, since a
    /// restart would only stop that work. A stall counts only if you have set a concurrency. If all
    /// your reconciles can then take over 10 minutes, judge [`stalled_for`](Self::stalled_for)
    /// yourself.
    pub fn is_live(&self) -> bool {
        self.troubles().all(|(path, time)| time < RESTART_AFTER || self.refused.contains_key(path))
            && self.stalled_for.is_none_or(|time| time < RESTART_AFTER || self.adds_workers)
    }

    /// Each path that fails or is behind, and for how long.
    fn troubles(&self) -> impl Iterator<Item = (&String, Duration)> {
        let failing = self.failing_requests.iter().map(|it| (&it.path, it.duration));
        failing.chain(self.caches_behind.iter().map(|(path, time)| (path, *time)))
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
        match (self.stalled_for, self.long_runs) {
            (Some(time), _) => {
                write!(f, "; stalled for {}s, by runs that do not end", time.as_secs())?
            }
            (None, 0) => {}
            (None, count) => write!(f, "; runs at work for over 30s: {count}")?,
        }
        self.failing_requests.iter().try_for_each(|request| write!(f, "; {request}"))?;
        for (path, time) in &self.caches_behind {
            write!(f, "; the cache of {path} has been behind for {}s", time.as_secs())?;
        }
        for (object, cause) in self.set_aside.iter().take(MOST_NAMED) {
            write!(f, "; {object} is set aside: {cause}")?;
        }
        match self.set_aside.len().saturating_sub(MOST_NAMED) {
            0 => Ok(()),
            count => write!(f, "; {count} more are set aside"),
        }
    }
}

impl fmt::Display for FailingRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { path, duration, error } = self;
        write!(f, "{path} has been failing for {}s: {error}", duration.as_secs())
    }
}
