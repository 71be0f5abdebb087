//! What is known of the watch of one collection. It outlives any one watcher.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::progress::Progress;
use crate::observable::Observable;
use crate::writes::Route;

/// The API server ends a list after a minute by itself.
const LIST_DEADLINE: Duration = Duration::from_secs(65);

pub struct WatchState {
    /// For example `/api/v1/namespaces/shop/pods`.
    pub path: String,
    /// The shortest lease duration of the replicas whose objects these are. Without one there is
    /// nobody to make way for, and no stall.
    lease: Mutex<Option<Duration>>,
    /// How long a list may be silent, once the server has shown that it needs longer than usual.
    longer_list_deadline: Mutex<Duration>,
    pub failure: Mutex<Option<Failure>>,
    /// The failure has outlasted our [`patience`](Self::patience).
    pub stalled: Observable<bool>,
    /// The server has accepted a watch request, which no event shows.
    pub opened: Notify,
    /// The revisions that the first and the latest watch request started from.
    pub watched_from: Mutex<Option<(u64, u64)>>,
    /// There has been another such request.
    pub requested: Notify,
    pub progress: Progress,
    pub route: Route,
}

/// An unbroken series of errors.
pub struct Failure {
    pub since: Instant,
    pub latest_error: String,
    ends_with: Success,
}

/// What shows that an error is over. Each also shows it for the errors that need less.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Success {
    Page,
    List,
    Watch,
}

impl WatchState {
    pub fn new(path: &str) -> Self {
        let (lease, longer_list_deadline, failure, stalled) = Default::default();
        let (opened, watched_from, requested, progress, route) = Default::default();
        let path = path.to_owned();
        Self {
            path,
            lease,
            longer_list_deadline,
            failure,
            stalled,
            opened,
            watched_from,
            requested,
            progress,
            route,
        }
    }

    pub fn lease(&self) -> Option<Duration> {
        *self.lease.lock()
    }

    pub fn add_lease(&self, lease: Duration) {
        let mut shortest = self.lease.lock();
        *shortest = Some(shortest.map_or(lease, |other| other.min(lease)));
    }

    /// How long a list may be silent.
    pub fn list_deadline(&self) -> Duration {
        self.lease().unwrap_or(LIST_DEADLINE).max(*self.longer_list_deadline.lock())
    }

    pub fn allow_lists_twice(&self, time: Duration) {
        *self.longer_list_deadline.lock() = 2 * time;
    }

    /// How long a watch may take to open.
    pub fn open_deadline(&self) -> Duration {
        self.lease().map_or(LIST_DEADLINE, |lease| lease / 3)
    }

    /// How long failures may last. A replica that cannot renew its Lease stops work as soon.
    pub fn patience(&self) -> Option<Duration> {
        self.lease().map(|lease| lease / 3 * 2)
    }

    /// Notes an error from `time`, and returns when the errors began.
    pub fn fail(&self, time: Instant, latest_error: String, ends_with: Success) -> Instant {
        let mut failure = self.failure.lock();
        let since = failure.as_ref().map_or(time, |earlier| earlier.since);
        let ends_with =
            failure.as_ref().map_or(ends_with, |earlier| earlier.ends_with.max(ends_with));
        failure.insert(Failure { since, latest_error, ends_with }).since
    }

    pub fn let_failure_end_with(&self, success: Success) {
        if let Some(failure) = &mut *self.failure.lock() {
            failure.ends_with = success;
        }
    }

    pub fn succeed(&self, success: Success) {
        let ended = self.failure.lock().take_if(|failure| failure.ends_with <= success);
        if ended.is_some() {
            self.stalled.set(false);
        }
    }
}
