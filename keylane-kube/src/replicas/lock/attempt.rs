//! The requests that take, renew and release one key.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use keylane::OwnedKeyedMutexGuard;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::guard::{ClusterLockGuard, UnlockOnDrop};
use super::shared::{Shared, Term};
use crate::replicas::protocol::lock::{Found, Goal, LockData, LockExtra, LockWrite, next_write};
use crate::replicas::store::{Contents, Stored};
use crate::replicas::task::joined;
use crate::replicas::{Error, Fence};

pub type LocalGuard = OwnedKeyedMutexGuard<String>;

/// One caller's try for one key.
#[derive(Clone)]
pub struct Attempt {
    shared: Arc<Shared>,
    pub lease: String,
    /// Unique to this attempt, so that it recognises its own write when the reply was lost.
    holder: String,
    data: Arc<LockData>,
    predecessor: Option<Term>,
    /// The last version that we saw, other than our own, was the predecessor's.
    follows_predecessor: Arc<AtomicBool>,
}

/// A write that made or kept us the holder.
struct Written {
    stored: Arc<Stored>,
    sent: Instant,
    /// The watermarks in the version that it replaced.
    watermarks: LockExtra,
}

impl Attempt {
    pub(super) fn new(shared: &Arc<Shared>, key: &[u8]) -> Self {
        let shown = String::from_utf8_lossy(&key[..key.len().min(256)]).into_owned();
        Self {
            shared: shared.clone(),
            lease: shared.store.family.lease_name_for(key),
            holder: shared.replica.new_holder(),
            data: Arc::new(LockData { key: shown }),
            predecessor: shared.last_term.as_ref().and_then(|term| term.lock().clone()),
            follows_predecessor: Arc::default(),
        }
    }

    /// Takes the lock, or gives the local guard back if another replica holds it.
    ///
    /// The requests run in a task, so that a caller who goes away cannot cut one short: the guard
    /// that nobody receives unlocks.
    pub async fn acquire(
        self,
        local: LocalGuard,
    ) -> Result<Result<ClusterLockGuard, LocalGuard>, Error> {
        joined(tokio::spawn(async move {
            let store = &self.shared.store;
            // Only the server can say that the key is busy: the cache may not show an unlock yet.
            let expired = || store.get(&self.lease).filter(|it| it.expiry() <= Instant::now());
            Ok(match store.timing.persist(|| self.write_towards(Goal::Take, expired())).await? {
                Some(written) => Ok(self.guard(written, local)),
                None => Err(local),
            })
        }))
        .await
    }

    fn guard(self, written: Written, local: LocalGuard) -> ClusterLockGuard {
        let until = self.shared.store.timing.held_until(written.sent);
        let fence = match &self.predecessor {
            Some(Term { fence: lost, lease_uid, .. })
                if self.follows_predecessor.load(Ordering::Relaxed)
                    && lease_uid == written.stored.uid() =>
            {
                lost.regained(written.stored.revision, until)
            }
            _ => Fence::inheriting(written.stored.revision, until, written.watermarks.clone()),
        };
        if let Some(last_term) = &self.shared.last_term {
            *last_term.lock() = Some(Term {
                fence: fence.clone(),
                lease_uid: written.stored.uid().into(),
                holders: vec![self.holder.clone()],
            });
        }
        let release = CancellationToken::new();
        let released = tokio::spawn(self.hold(written, fence.clone(), release.clone(), local));
        ClusterLockGuard { hold: UnlockOnDrop { fence, release }, released }
    }

    async fn hold(
        self,
        mut last: Written,
        fence: Fence,
        release: CancellationToken,
        _local: LocalGuard,
    ) -> Result<(), Error> {
        let timing = self.shared.store.timing;
        let was_taken = fence.run(self.keep_renewing(&mut last, &fence)).await.is_some();
        let was_lost = was_taken || timing.held_until(last.sent) <= Instant::now();
        if was_lost {
            self.shared.losses.increment();
        }
        let watermarks =
            Some(fence.end_with_watermarks()).filter(|_| !was_taken).unwrap_or_default();
        let goal = Goal::Release(&watermarks);
        // A holder that has just been told of the loss may need a moment to stop.
        _ = timeout(timing.margin(), release.cancelled()).await;
        if was_lost && self.shared.last_term.is_some() {
            return Ok(());
        }
        let released = timing.persist(|| self.write_towards(goal, self.newest_after(&last))).await;
        released.map(drop).inspect_err(|error| tracing::warn!(%error, "a lock is left to expire"))
    }

    /// Returns when the Lease is no longer ours.
    async fn keep_renewing(&self, last: &mut Written, fence: &Fence) {
        let timing = self.shared.store.timing;
        loop {
            sleep_until(last.sent + timing.renew_every()).await;
            match self.write_towards(Goal::Renew, self.newest_after(last)).await {
                Ok(Some(written)) if fence.prolong(timing.held_until(written.sent)) => {
                    *last = written;
                }
                Ok(_) => return,
                Err(error) => {
                    tracing::warn!(%error, lease = self.lease, "could not renew a lock");
                    sleep(timing.pause_after(&error, 0)).await;
                }
            }
        }
    }

    /// The watch may have brought a renewal whose reply was lost.
    fn newest_after(&self, last: &Written) -> Option<Arc<Stored>> {
        let cached = self.shared.store.get(&self.lease);
        cached.filter(|it| it.revision > last.stored.revision).or_else(|| Some(last.stored.clone()))
    }

    /// Writes what the protocol says, starting from the version `known`, until a write succeeds or
    /// none is left to make. Returns the write if it leaves us the holder.
    async fn write_towards(
        &self,
        goal: Goal<'_>,
        mut known: Option<Arc<Stored>>,
    ) -> Result<Option<Written>, Error> {
        let store = &self.shared.store;
        loop {
            let (base, sent) = (known.as_deref(), Instant::now());
            // If it is ours already, an earlier try has won, and its reply was lost.
            if let Some(base) = base.filter(|base| base.holder() != Some(&self.holder)) {
                self.record_base(base);
            }
            let contents = Contents::new(&*self.data);
            let is_done = match (next_write(goal, self.classify(base, sent)?, sent), base) {
                (Some(LockWrite::Hold), _) => {
                    let contents = contents.held_by(&self.holder, store.timing);
                    if let Some(stored) = store.swap(&self.lease, base, contents).await? {
                        let watermarks = base.map(Stored::extra).unwrap_or_default();
                        return Ok(Some(Written { stored, sent, watermarks }));
                    }
                    false
                }
                (Some(LockWrite::Vacate(watermarks)), _) => {
                    let contents = contents.extra(watermarks);
                    store.swap(&self.lease, base, contents).await?.is_some()
                }
                (Some(LockWrite::Delete), Some(base)) => store.delete(base).await?,
                (Some(LockWrite::Delete), None) | (None, _) => true,
            };
            if is_done {
                return Ok(None);
            }
            let was_absent = known.is_none();
            known = store.fetch(&self.lease).await?;
            // The key was taken and freed meanwhile. A far replica could lose that race for ever.
            if was_absent && known.is_none() {
                return Ok(None);
            }
        }
    }

    /// Fails for a Lease that is not ours to write.
    fn classify(&self, stored: Option<&Stored>, now: Instant) -> Result<Found, Error> {
        let Some(stored) = stored else { return Ok(Found::Nothing) };
        stored.data::<LockData>()?;
        let is_ours = stored.holder() == Some(&self.holder);
        let expiry = if self.is_predecessors(stored) { now } else { stored.expiry() };
        Ok(if is_ours { Found::Ours } else { Found::Theirs { expiry } })
    }

    fn is_predecessors(&self, stored: &Stored) -> bool {
        self.predecessor.as_ref().is_some_and(|Term { lease_uid, holders, .. }| {
            lease_uid == stored.uid() && holders.iter().any(|it| stored.holder() == Some(it))
        })
    }

    /// Records whether a write over `base` would follow the predecessor, also for the next attempt.
    fn record_base(&self, base: &Stored) {
        let (Some(predecessor), Some(last_term)) = (&self.predecessor, &self.shared.last_term)
        else {
            return;
        };
        let follows = self.is_predecessors(base);
        self.follows_predecessor.store(follows, Ordering::Relaxed);
        if let Some(Term { fence, holders, .. }) = &mut *last_term.lock()
            && fence.token() == predecessor.fence.token()
        {
            holders.retain(|holder| *holder != self.holder);
            holders.extend(follows.then(|| self.holder.clone()));
        }
    }
}
