//! A keyed lock across the cluster.

mod bid;

use std::fmt;
use std::sync::{Arc, Weak};

use keylane::KeyedMutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

pub(super) use self::bid::LastTerm;
use self::bid::{Bid, Hold};
use super::metrics::Counter;
use super::protocol::lock::LockData;
use super::store::{Kind, Store, Stored};
use super::{Error, Fence, Replica, joined};

/// A lock for each key, shared by all replicas that open the same name.
///
/// A cheap `Clone` handle. An uncontended lock and unlock are one request each, and waiters watch.
///
/// ```no_run
/// # use keylane_kube::replicas::{ClusterLock, Error, Replica};
/// # async fn attach_disk(vm: &str, token: u64) {}
/// # async fn example(replica: Replica) -> Result<(), Error> {
/// let vms = ClusterLock::open(&replica, "vms").await?;
///
/// let guard = vms.lock("vm-7").await?;
/// tokio::select! {
///     () = guard.lost() => println!("another replica may take over"),
///     () = attach_disk("vm-7", guard.token()) => {}
/// }
/// guard.unlock().await?;
/// # Ok(()) }
/// ```
///
/// # Fairness
///
/// Waiters on one handle and its clones are served in order. Replicas race for a free lock, and
/// one that always has a waiter for a key can keep the others from it.
#[derive(Clone)]
pub struct ClusterLock(Arc<Shared>);

struct Shared {
    replica: Replica,
    store: Store,
    /// By Lease name. Only the first in each lane sends requests.
    lanes: Arc<KeyedMutex<String>>,
    losses: Counter,
    /// Only for an election, which has one key.
    last_term: Option<LastTerm>,
}

impl ClusterLock {
    /// Opens the locks called `name`, and from then on deletes those that dead replicas left.
    ///
    /// # Errors
    ///
    /// If `name` is not a DNS label, a setting of `replica` is invalid, a permission is missing, or
    /// the API server fails for a whole lease duration.
    pub async fn open(replica: &Replica, name: &str) -> Result<Self, Error> {
        let lock = Self::over(replica, Store::open(replica, name, Kind::Lock).await?, None);
        tokio::spawn(clean_up(Arc::downgrade(&lock.0)));
        Ok(lock)
    }

    pub(super) fn over(replica: &Replica, store: Store, last_term: Option<LastTerm>) -> Self {
        let (replica, losses) = (replica.clone(), store.loss_counter());
        Self(Arc::new(Shared { replica, store, lanes: Arc::default(), losses, last_term }))
    }

    /// Waits until this handle has no guard for `key`, and no request for it under way.
    pub(super) async fn idle(&self, key: &[u8]) {
        drop(self.0.lanes.lock(self.0.store.family.lease_name_for(key)).await);
    }

    /// Waits for the lock on `key`, which can be any bytes. It is not reentrant.
    ///
    /// # Errors
    ///
    /// If the key's Lease is in an unknown format, a permission is missing, or the API server fails
    /// for a whole lease duration.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses its place. A lock that it was about to get is unlocked again.
    pub async fn lock(&self, key: impl AsRef<[u8]>) -> Result<ClusterLockGuard, Error> {
        let bid = Bid::new(&self.0, key.as_ref());
        let mut lane = self.0.lanes.clone().lock_owned(bid.lease.clone()).await;
        loop {
            match bid.clone().place(lane).await? {
                Ok(guard) => return Ok(guard),
                Err(same_lane) => lane = same_lane,
            }
            self.0.store.vacated(&bid.lease).await;
        }
    }

    /// Takes the lock on `key` if it is free or has expired.
    ///
    /// # Errors
    ///
    /// As for [`lock`](Self::lock).
    ///
    /// # Cancel safety
    ///
    /// As for [`lock`](Self::lock).
    pub async fn try_lock(&self, key: impl AsRef<[u8]>) -> Result<Option<ClusterLockGuard>, Error> {
        let bid = Bid::new(&self.0, key.as_ref());
        match self.0.lanes.clone().try_lock_owned(bid.lease.clone()) {
            Some(lane) => Ok(bid.place(lane).await?.ok()),
            None => Ok(None),
        }
    }
}

impl fmt::Debug for ClusterLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ClusterLock").field(&self.0.store.family).finish()
    }
}

/// Holds one key of a [`ClusterLock`], and renews it in the background.
///
/// Dropping it unlocks in the background. Before the process exits, call [`unlock`](Self::unlock),
/// or the others have to wait for the Lease to expire.
#[derive(Debug)]
#[must_use = "the key is unlocked when the guard is dropped"]
pub struct ClusterLockGuard {
    hold: Hold,
    released: JoinHandle<Result<(), Error>>,
}

impl ClusterLockGuard {
    /// The fencing token: see [`Fence::token`].
    pub fn token(&self) -> u64 {
        self.fence().token()
    }

    /// Ends when the lock may be lost: see [`Fence::lost`].
    pub async fn lost(&self) {
        self.fence().lost().await;
    }

    /// This period of holding the lock, to clone into other tasks or to run work under.
    pub fn fence(&self) -> &Fence {
        &self.hold.fence
    }

    /// Unlocks, and waits until the API server has it so. A lock that was lost is left alone.
    ///
    /// # Errors
    ///
    /// As for [`ClusterLock::lock`]. The Lease is no longer renewed, so it expires.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future unlocks in the background.
    pub async fn unlock(self) -> Result<(), Error> {
        drop(self.hold);
        joined(self.released).await
    }
}

/// Deletes the expired Leases that nobody waits for, until the last handle and guard are gone.
async fn clean_up(shared: Weak<Shared>) {
    while let Some(shared) = shared.upgrade() {
        let (store, now) = (&shared.store, Instant::now());
        let is_abandoned = |it: &Arc<Stored>| it.expiry() <= now && it.data::<LockData>().is_ok();
        for stored in store.all().into_iter().filter(is_abandoned) {
            // Another replica may have got there since the loop began.
            if store.get(stored.name()).is_some_and(|known| known.revision == stored.revision)
                && let Err(error) = store.delete(&stored).await
            {
                tracing::warn!(%error, "could not clean up an expired lock");
                break;
            }
        }
        let pause = store.timing.lease.mul_f64(0.5 + fastrand::f64());
        drop(shared);
        sleep(pause).await;
    }
}
