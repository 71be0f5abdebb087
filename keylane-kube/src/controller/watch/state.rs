//! What is known of the watch of one collection. It outlives any one reflector.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::edits::Fingerprints;
use super::progress::Progress;
use crate::moment::Moment;
use crate::writes::Route;

/// The API server ends a list after a minute by itself.
const LIST_DEADLINE: Duration = Duration::from_secs(65);

pub struct WatchState {
    /// For example `/api/v1/namespaces/shop/pods`.
    pub path: String,
    pub namespace: Option<String>,
    /// The shortest lease duration of the replicas whose objects these are. Without one there is
    /// no replica to take over, and so no stall.
    lease: Mutex<Option<Duration>>,
    /// How long a list may be silent, once the server has shown that it needs longer than usual.
    longer_list_deadline: Mutex<Duration>,
    pub failure: Mutex<Option<Failure>>,
    /// The failure has outlasted [`max_wait`](Self::max_wait), so the replica should step down.
    is_stalled: AtomicBool,
    /// It is refused, or has failed or been silent for so long that others should not wait for it.
    is_out_of_reach: AtomicBool,
    has_been_out_of_reach: AtomicBool,
    is_not_installed: AtomicBool,
    /// Told of each change of those. The watches of a source share it.
    changed: Arc<Notify>,
    /// The revisions that the first and the latest watch request started from.
    pub watched_from: Mutex<Option<(u64, u64)>>,
    /// There has been another such request.
    pub requested: Notify,
    pub progress: Progress,
    pub route: Route,
    /// What the watch has read of each object, to tell a change of its status from a new spec.
    pub fingerprints: Fingerprints,
}

/// An unbroken series of errors.
pub struct Failure {
    pub since: Instant,
    pub latest_error: String,
    pub refusal: Option<Refusal>,
    /// The error before the latest was the same.
    is_repeat: bool,
    ends_with: Success,
}

/// An answer that no further try will change, and that every replica gets.
#[derive(Clone, Copy, PartialEq)]
pub enum Refusal {
    Forbidden,
    /// The server did not know the kind, at some time after this moment.
    NotInstalled(Moment),
}

/// What shows that an error is over. Each also shows it for the errors that need less.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Success {
    Page,
    List,
    Watch,
}

impl WatchState {
    pub fn new(path: &str, namespace: Option<String>, route: Route, changed: Arc<Notify>) -> Self {
        let (lease, longer_list_deadline, failure, fingerprints) = Default::default();
        let (is_stalled, is_out_of_reach, has_been_out_of_reach, is_not_installed) =
            Default::default();
        let (watched_from, requested, progress) = Default::default();
        Self {
            path: path.to_owned(),
            namespace,
            lease,
            longer_list_deadline,
            failure,
            is_stalled,
            is_out_of_reach,
            has_been_out_of_reach,
            is_not_installed,
            changed,
            watched_from,
            requested,
            progress,
            route,
            fingerprints,
        }
    }

    pub fn is_stalled(&self) -> bool {
        self.is_stalled.load(Ordering::SeqCst)
    }

    pub fn is_out_of_reach(&self) -> bool {
        self.is_out_of_reach.load(Ordering::SeqCst)
    }

    pub fn has_been_out_of_reach(&self) -> bool {
        self.has_been_out_of_reach.load(Ordering::SeqCst)
    }

    pub fn refusal(&self) -> Option<Refusal> {
        self.failure.lock().as_ref()?.refusal
    }

    pub fn is_refused_again(&self) -> bool {
        self.failure.lock().as_ref().is_some_and(|it| it.refusal.is_some() && it.is_repeat)
    }

    pub fn is_not_installed(&self) -> bool {
        self.is_not_installed.load(Ordering::SeqCst)
    }

    /// Records that the kind is not installed, and that the store has none of it. That holds until
    /// a list.
    pub fn record_not_installed(&self, as_of: Moment) {
        self.progress.record_comparison(as_of);
        self.set(&self.is_not_installed, true);
    }

    pub(super) fn set_stalled(&self, is_stalled: bool) {
        self.set(&self.is_stalled, is_stalled);
    }

    pub(super) fn set_out_of_reach(&self, is_out_of_reach: bool) {
        self.has_been_out_of_reach.fetch_or(is_out_of_reach, Ordering::SeqCst);
        self.set(&self.is_out_of_reach, is_out_of_reach);
    }

    fn set(&self, flag: &AtomicBool, value: bool) {
        if flag.swap(value, Ordering::SeqCst) != value {
            self.changed.notify_waiters();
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
    pub fn max_wait(&self) -> Option<Duration> {
        self.lease().map(|lease| lease / 3 * 2)
    }

    /// Records an error from `time`, and returns when the errors began.
    pub fn fail(
        &self,
        time: Instant,
        latest_error: String,
        refusal: Option<Refusal>,
        ends_with: Success,
    ) -> Instant {
        let mut failure = self.failure.lock();
        let since = failure.as_ref().map_or(time, |earlier| earlier.since);
        let ends_with =
            failure.as_ref().map_or(ends_with, |earlier| earlier.ends_with.max(ends_with));
        let is_repeat = failure.as_ref().is_some_and(|it| it.latest_error == latest_error);
        *failure = Some(Failure { since, latest_error, refusal, is_repeat, ends_with });
        since
    }

    pub fn let_failure_end_with(&self, success: Success) {
        if let Some(failure) = &mut *self.failure.lock() {
            failure.ends_with = success;
        }
    }

    pub fn succeed(&self, success: Success) {
        let ended = self.failure.lock().take_if(|failure| failure.ends_with <= success);
        if ended.is_some() {
            self.set_stalled(false);
        }
        if success >= Success::List {
            self.set_out_of_reach(false);
            self.set(&self.is_not_installed, false);
        }
    }
}
