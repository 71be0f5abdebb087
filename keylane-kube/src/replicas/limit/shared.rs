//! What the handles of a limit share with its writer.

use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{OnceLock, Weak};

use parking_lot::Mutex;

use super::holders::{self, Holders};
use super::releases::{Release, Releases};
use crate::replicas::protocol::ledger::Ledger;
use crate::replicas::store::Store;

/// A controller that keeps limits in step with its objects.
pub trait IdleCheck: Send + Sync {
    /// Whether it has the object of `slot`, and that object does not count against its limit number
    /// `limit`.
    fn sees_idle(&self, limit: usize, slot: &str) -> bool;
}

pub(super) struct Shared {
    /// How this handle and its clones are known in the Lease.
    pub id: String,
    pub store: Store,
    pub limit: AtomicUsize,
    pub waiting: AtomicUsize,
    pub tickets: AtomicU64,
    pub holders: Mutex<Holders>,
    pub releases: Mutex<Releases>,
    /// The kind of object whose controller keeps the slots in step.
    pub kind: OnceLock<String>,
    /// Each with the number that it has for this limit.
    pub idle_checks: Mutex<Vec<(Weak<dyn IdleCheck>, usize)>>,
}

impl Shared {
    pub fn publish(&self, ledger: &Ledger) {
        holders::update(&mut self.holders.lock(), ledger, &self.id);
    }

    /// Call it before `ledger` is published, so that a listing finds each name among the holders or the releases.
    /// What our own writes freed has left the holders already.
    pub fn record_releases_by_others(&self, ledger: &Ledger) {
        let (holders, mut releases) = (self.holders.lock(), self.releases.lock());
        for name in holders.keys().filter(|name| !ledger.slots.contains_key(*name)) {
            releases.record(name.clone(), Release::ByOtherReplica);
        }
    }

    /// Whether a controller has the object of the slot `name`, and that object is not in flight.
    pub fn is_idle(&self, name: &str) -> bool {
        // A copy, because they call the user's closures.
        let idle_checks = self.idle_checks.lock().clone();
        idle_checks
            .iter()
            .any(|(it, limit)| it.upgrade().is_some_and(|it| it.sees_idle(*limit, name)))
    }
}
