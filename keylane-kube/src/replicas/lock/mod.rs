//! A keyed lock across the cluster.
//!
//! Each key is one Lease. Callers in this process first queue on a local keyed mutex, so only one
//! of them at a time makes an `attempt` on the server. `protocol::lock` says what to write,
//! and `turns` which replica goes next.
//!
//! # Invariants
//!
//! - A holder counts its time from when it sent its last write, and the others from when they saw
//!   it. So its fence ends before anyone may take over.
//! - The local mutex stays locked until the Lease is released or given up, so two callers in this
//!   process never race for it.
//! - A caller that goes away leaves no lock behind: the requests run in a task, and a guard that
//!   nobody receives unlocks.

mod attempt;
mod guard;
mod shared;
mod turns;

use std::sync::{Arc, Weak};
use std::{fmt, mem};

use tokio::time::{Instant, sleep};

use self::attempt::{Attempt, LocalGuard};
pub use self::guard::ClusterLockGuard;
pub(super) use self::shared::LastTerm;
use self::shared::Shared;
use self::turns::{Turns, is_post};
use super::protocol::lock::LockData;
use super::store::{Kind, Store};
use super::{Error, Replica};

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
/// Waiters on one handle and its clones are served in order. Replicas race for a free key, but
/// one that has lost a race asks for a turn, and those turns are served in order. So a replica that is
/// far from the API server does not starve. One that leaves its turn unused is passed over after a
/// fifth of the lease duration. A `lock` that is not polled for a whole lease duration has no turn until it
/// is polled again.
#[derive(Clone)]
pub struct ClusterLock(Arc<Shared>);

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
        let (replica, losses, store) = (replica.clone(), store.loss_counter(), Arc::new(store));
        let turns = match last_term {
            None => Turns::start(&store, replica.new_holder()),
            Some(_) => Turns::default(),
        };
        Self(Arc::new(Shared {
            replica,
            store,
            turns,
            local_locks: Arc::default(),
            losses,
            last_term,
        }))
    }

    /// Waits until this handle has no guard for `key`, and no request for it under way.
    pub(super) async fn idle(&self, key: &[u8]) {
        drop(self.0.local_locks.lock(self.0.store.family.lease_name_for(key)).await);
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
        let attempt = Attempt::new(&self.0, key.as_ref());
        let local = self.0.local_locks.clone().lock_owned(attempt.lease.clone()).await;
        tokio::select! {
            biased;
            taken = self.take_in_turn(&attempt, local) => taken,
            never = self.0.turns.keep_posted(&self.0.store, &attempt.lease) => never,
        }
    }

    async fn take_in_turn(
        &self,
        attempt: &Attempt,
        mut local: LocalGuard,
    ) -> Result<ClusterLockGuard, Error> {
        let Shared { store, turns, .. } = &*self.0;
        let (mut waiter, mut has_waited) = (turns.waiter(&attempt.lease), false);
        loop {
            waiter.wait_for_turn(store).await;
            match attempt.clone().acquire(local).await? {
                Ok(guard) => return Ok(guard),
                Err(same_guard) => local = same_guard,
            }
            // A ticket costs requests, so only a waiter that has lost a race takes one.
            if mem::replace(&mut has_waited, true) {
                waiter.take_ticket(store);
            }
            store.vacated(&attempt.lease).await;
        }
    }

    /// Takes the lock on `key` if it is free or has expired, and no other replica has asked for a turn.
    ///
    /// # Errors
    ///
    /// As for [`lock`](Self::lock).
    ///
    /// # Cancel safety
    ///
    /// As for [`lock`](Self::lock).
    pub async fn try_lock(&self, key: impl AsRef<[u8]>) -> Result<Option<ClusterLockGuard>, Error> {
        let attempt = Attempt::new(&self.0, key.as_ref());
        if !self.0.turns.waiter(&attempt.lease).ahead().is_empty() {
            return Ok(None);
        }
        match self.0.local_locks.clone().try_lock_owned(attempt.lease.clone()) {
            Some(local) => Ok(attempt.acquire(local).await?.ok()),
            None => Ok(None),
        }
    }
}

impl fmt::Debug for ClusterLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ClusterLock").field(&self.0.store.family).finish()
    }
}

/// Deletes the expired Leases that nobody waits for, until the last handle and guard are gone.
async fn clean_up(shared: Weak<Shared>) {
    while let Some(shared) = shared.upgrade() {
        let (store, now) = (&shared.store, Instant::now());
        let expired = Vec::from_iter(store.all().into_iter().filter(|it| it.expiry() <= now));
        let keys = expired.iter().filter(|it| it.data::<LockData>().is_ok());
        // The side Leases come last, since a Role that does not name them ends the round.
        for stored in keys.chain(expired.iter().filter(|it| is_post(it))) {
            // Another replica may have got there since the loop began.
            if store.get(stored.name()).is_some_and(|known| known.revision == stored.revision)
                && let Err(error) = store.delete(stored).await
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
