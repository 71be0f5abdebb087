//! What fails at present of the work on one family of Leases, for a controller's health.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Error;
use crate::FailingRequest;

/// These fail and recover apart: a replica that may read but not write does both by turns.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LeaseUse {
    /// What no single request shows: a review that denies a verb, or a Lease that is not ours to
    /// write.
    Join,
    /// With the lists in between.
    Watch,
    Get,
    Write,
}

pub(crate) struct LeaseFailures {
    path: String,
    /// Longer than any pause between two tries, with the try itself.
    forget_after: Duration,
    failing: Mutex<BTreeMap<LeaseUse, Series>>,
}

struct Series {
    first: Instant,
    latest: Instant,
    error: String,
}

impl LeaseFailures {
    pub(super) fn new(namespace: &str, lease: Duration) -> Self {
        Self {
            path: format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"),
            forget_after: lease.saturating_mul(3),
            failing: Mutex::default(),
        }
    }

    /// Records how one try ended.
    pub fn record(&self, tried: LeaseUse, error: Option<&Error>) {
        let mut failing = self.failing.lock();
        let earlier = failing.remove(&tried).filter(|it| self.is_current(it));
        if let Some(error) = error {
            let latest = Instant::now();
            let first = earlier.map_or(latest, |it| it.first);
            failing.insert(tried, Series { first, latest, error: error.to_string() });
        }
    }

    /// A write that is committed also ends the need for whatever led up to it.
    pub(super) fn record_commit(&self) {
        self.failing.lock().retain(|tried, _| *tried == LeaseUse::Watch);
    }

    /// Any other error is a request's, and has been recorded there.
    pub(super) fn record_if_unreadable(&self, error: &Error) {
        if error.is_unreadable() {
            self.record(LeaseUse::Join, Some(error));
        }
    }

    pub fn current(&self) -> Vec<FailingRequest> {
        let report = |Series { first, latest, error }: &Series| FailingRequest {
            path: self.path.clone(),
            duration: *latest - *first,
            error: error.clone(),
        };
        self.failing.lock().values().filter(|it| self.is_current(it)).map(report).collect()
    }

    fn is_current(&self, series: &Series) -> bool {
        series.latest.elapsed() < self.forget_after
    }
}
