//! How far a store has followed its watch, for those who wait to see a write.
//!
//! There are two measures. A watch delivers its collection's writes in the order of their
//! revisions, so one number tells which it has shown. And a fresh list shows all that was written
//! before it began, whatever the versions look like, so one [`Moment`] tells that.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeBounds;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::moment::Moment;
use crate::observable::Observable;

/// What wakes a waiter, besides a list or a comparison, which wake all.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Awaited {
    Revision(u64),
    /// An event of the object whose name has this hash.
    Object(u64),
    OnlyAList,
}

impl Awaited {
    pub fn object(namespace: Option<&str>, name: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        (namespace, name).hash(&mut hasher);
        Self::Object(hasher.finish())
    }
}

/// Identifies a waiter. The serial number tells apart those that wait for the same thing.
type WaiterId = (Awaited, u64);

#[derive(Default)]
pub struct Progress {
    inner: Mutex<Inner>,
    /// The latest moment that only a new list can bring the store up to.
    relist_wanted: Observable<Moment>,
    /// Held while the store is compared with the server, so that one comparison serves many.
    pub comparison: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Inner {
    reached: u64,
    complete_as_of: Moment,
    /// Set when the watch is left behind. The controllers do not trust its part of the store until
    /// it covers this moment.
    owed: Moment,
    /// When the store was found to be behind. It counts only while a relist is wanted.
    behind_since: Option<Instant>,
    outdated_up_to: u64,
    /// Sorted, so that an event wakes only its own. Dropping one wakes it.
    waiters: BTreeMap<WaiterId, oneshot::Sender<()>>,
    next_serial: u64,
}

impl Progress {
    /// The store has every event up to this revision.
    pub fn reached(&self) -> u64 {
        self.inner.lock().reached
    }

    /// Whether the store shows all that the server had committed by `moment`.
    pub fn covers(&self, moment: Moment) -> bool {
        self.inner.lock().complete_as_of >= moment
    }

    pub fn reach(&self, revision: u64) {
        let is_reached = ..=(Awaited::Revision(revision), u64::MAX);
        self.update(is_reached, |inner| inner.reached = inner.reached.max(revision));
    }

    pub fn record_event(&self, object: Awaited) {
        self.update((object, 0)..=(object, u64::MAX), |_| {});
    }

    /// Revisions may start again below the last, as after etcd was restored.
    pub fn record_list(&self, newest_revision: u64, began: Moment) {
        self.update(.., |inner| {
            (inner.reached, inner.outdated_up_to) = (newest_revision, 0);
            inner.complete_as_of = inner.complete_as_of.max(began);
        });
    }

    /// The store agrees with a list of the server's that began at `began`.
    pub fn record_comparison(&self, began: Moment) {
        self.update(.., |inner| inner.complete_as_of = inner.complete_as_of.max(began));
    }

    /// Says that any object which the watch has yet to bring up to `revision` is gone by then.
    pub fn set_outdated_up_to(&self, revision: u64) {
        let mut inner = self.inner.lock();
        inner.outdated_up_to = inner.outdated_up_to.max(revision);
    }

    pub fn is_outdated(&self, revision: u64) -> bool {
        (1..=self.inner.lock().outdated_up_to).contains(&revision)
    }

    fn update(&self, woken: impl RangeBounds<WaiterId>, change: impl FnOnce(&mut Inner)) {
        let mut inner = self.inner.lock();
        change(&mut inner);
        let woken: Vec<_> = inner.waiters.extract_if(woken, |_, _| true).collect();
        drop((inner, woken));
    }

    /// Has the watch start again with a fresh list, unless the store gets to cover `moment` first.
    pub fn request_relist(&self, moment: Moment) {
        if !self.is_relist_wanted() {
            self.inner.lock().behind_since = Some(Instant::now());
        }
        self.relist_wanted.modify(|wanted| *wanted = moment.max(*wanted));
    }

    /// How long the store has been known to be behind.
    pub fn behind_for(&self) -> Option<Duration> {
        let since = self.inner.lock().behind_since?;
        self.is_relist_wanted().then(|| since.elapsed())
    }

    /// Waits for a request that a list from `moment` does not meet.
    pub async fn until_relist_wanted_after(&self, moment: Moment) {
        self.relist_wanted.until(|wanted| wanted > moment).await;
    }

    /// Records that work goes on elsewhere, although the store does not cover `moment`.
    pub fn leave_behind(&self, moment: Moment) {
        let mut inner = self.inner.lock();
        inner.owed = inner.owed.max(moment);
    }

    /// If it was [left behind](Self::leave_behind), the moment that it has yet to cover.
    pub fn owed(&self) -> Option<Moment> {
        let inner = self.inner.lock();
        (inner.complete_as_of < inner.owed).then_some(inner.owed)
    }

    pub fn is_relist_wanted(&self) -> bool {
        !self.covers(self.relist_wanted.get())
    }

    pub async fn until_relist_wanted(&self) {
        self.relist_wanted.until(|wanted| !self.covers(wanted)).await;
    }

    /// Waits until `lacks` finds nothing more to wait for.
    pub async fn until(&self, lacks: impl Fn() -> Option<Awaited>) {
        while let Some(awaited) = lacks() {
            let (_registered, woken) = self.register(awaited);
            // What it waits for may have come before it was registered.
            if lacks() == Some(awaited) {
                _ = woken.await;
            }
        }
    }

    fn register(&self, awaited: Awaited) -> (Registration<'_>, oneshot::Receiver<()>) {
        let ((waiter, woken), mut inner) = (oneshot::channel(), self.inner.lock());
        let id = (awaited, inner.next_serial);
        inner.next_serial += 1;
        inner.waiters.insert(id, waiter);
        (Registration(self, id), woken)
    }
}

struct Registration<'a>(&'a Progress, WaiterId);

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let _waiter = self.0.inner.lock().waiters.remove(&self.1);
    }
}
