//! Leases as everything here uses them: written by compare-and-swap, read through a watch.
//!
//! What is read may lag. That can cost time but never safety, because every write names the version
//! that it was decided on.

mod api;
mod cache;
mod format;
mod permissions;
mod retry_after;
mod side;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};

use self::api::Leases;
use self::cache::Cache;
pub(super) use self::format::{Contents, Family, Kind, LEADER_KEY, Stored, room_in};
pub(super) use self::side::SideLeases;
use self::watch::LeaseWatch;
use super::metrics::{Counter, LOSSES};
use super::timing::Timing;
use super::{Error, LeaseFailures, Replica};

/// How long the loser of a race waits for the watch to bring the winner's write, before it asks.
const WATCH_LAG: Duration = Duration::from_millis(200);

/// The Leases of one lock, limit, set of shards or election.
pub(super) struct Store {
    pub family: Family,
    pub timing: Timing,
    watch: Arc<LeaseWatch>,
    /// The revision of the first list.
    opened_at: u64,
    _stop_watch: DropGuard,
}

impl Store {
    /// Checks the settings and the permissions, lists the family, and starts to watch it.
    pub async fn open(replica: &Replica, name: &str, kind: Kind) -> Result<Self, Error> {
        let (timing, family) = (replica.timing()?, Family::new(name, kind)?);
        permissions::check(replica, &family, timing).await?;
        let leases = Leases::new(replica, &family, timing);
        let watch = Arc::new(LeaseWatch { leases, cache: Cache::new(family.lease_name()) });
        timing.persist(|| watch.list()).await?;
        let opened_at = watch.cache.watched_to();
        let (stop, follower) = (CancellationToken::new(), watch.clone());
        tokio::spawn(
            stop.clone().run_until_cancelled_owned(async move { follower.follow().await }),
        );
        Ok(Self { family, timing, watch, opened_at, _stop_watch: stop.drop_guard() })
    }

    /// How long a request has lately taken.
    pub fn round_trip(&self) -> Duration {
        self.watch.leases.round_trip()
    }

    pub fn failures(&self) -> &Arc<LeaseFailures> {
        &self.watch.leases.failures
    }

    pub fn loss_counter(&self) -> Counter {
        Counter::new(LOSSES, &[("name", &self.family.name), ("kind", self.family.kind.as_str())])
    }

    pub fn get(&self, name: &str) -> Option<Arc<Stored>> {
        self.watch.cache.get(name)
    }

    pub fn all(&self) -> Vec<Arc<Stored>> {
        self.watch.cache.all()
    }

    /// Whether a Lease is known to have a holder, and has not expired.
    pub fn is_held(&self, name: &str) -> bool {
        self.get(name).is_some_and(|stored| stored.expiry() > Instant::now())
    }

    /// How far the watch has come, or a reply about this Lease if that is further.
    pub fn newest_revision(&self, name: &str) -> u64 {
        self.watch.cache.watched_to().max(self.get(name).map_or(0, |stored| stored.revision))
    }

    /// Waits until a Lease is gone, vacant or expired. No other Lease wakes it, nor does a renewal.
    pub async fn vacated(&self, name: &str) {
        if self.get(name).is_none() {
            // The caller has just met it. If the cache is wrong, as when a finalizer keeps a
            // deleted Lease, returning at once would have the caller spin.
            sleep(WATCH_LAG).await;
        }
        while let Some((expiry, vacated)) = self.watch.cache.expiry_and_vacancy(name) {
            if expiry <= Instant::now() || timeout_at(expiry, vacated.cancelled()).await.is_ok() {
                return;
            }
        }
    }

    /// Asks the server. Fails for a Lease that is not ours to write.
    pub async fn fetch(&self, name: &str) -> Result<Option<Arc<Stored>>, Error> {
        let known = self.get(name);
        let Some(stored) = self.watch.leases.get(name).await? else {
            if let Some(known) = known {
                self.watch.cache.record_deleted(&known);
            }
            return Ok(None);
        };
        self.family.check(&stored)?;
        Ok(Some(self.watch.cache.record_reply(stored)))
    }

    /// Writes a Lease if the server still has `base`. `None` if it has not; see [`Leases::swap`].
    pub async fn swap(
        &self,
        name: &str,
        base: Option<&Stored>,
        contents: Contents,
    ) -> Result<Option<Arc<Stored>>, Error> {
        let written = self.watch.leases.swap(&self.family.compose(name, base, contents)).await?;
        Ok(written.map(|stored| self.watch.cache.record_reply(stored)))
    }

    /// Deletes just this version. False if it is no longer there.
    pub async fn delete(&self, stored: &Stored) -> Result<bool, Error> {
        let deleted = self.watch.leases.delete(stored).await?;
        if deleted {
            self.watch.cache.record_deleted(stored);
        }
        Ok(deleted)
    }

    /// The one Lease that all replicas of a limit or a set of shards write.
    pub fn document(&self) -> Option<Arc<Stored>> {
        self.get(&self.watch.cache.document_name)
    }

    pub async fn fetch_document(&self) -> Result<Option<Arc<Stored>>, Error> {
        self.fetch(&self.watch.cache.document_name).await
    }

    /// Writes the document. False if another write came first, which
    /// [`document`](Self::document) then shows.
    pub async fn swap_document(
        &self,
        base: Option<&Stored>,
        contents: Contents,
    ) -> Result<bool, Error> {
        if self.swap(&self.watch.cache.document_name, base, contents).await?.is_some() {
            return Ok(true);
        }
        let moved_on = async {
            while self.document().map(|it| it.revision) == base.map(|it| it.revision) {
                self.document_changed().await;
            }
        };
        if timeout(WATCH_LAG, moved_on).await.is_err() {
            self.fetch_document().await?;
        }
        Ok(false)
    }

    /// Ends if the document may have changed since the last call ended. For one task only.
    pub async fn document_changed(&self) {
        self.watch.cache.document_changed.notified().await;
    }

    /// The same for the side Leases.
    pub async fn side_lease_changed(&self) {
        self.watch.cache.side_lease_changed.notified().await;
    }
}
