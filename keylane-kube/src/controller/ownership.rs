//! Which objects this replica may reconcile: all, all while it leads, or those of its shards.
//!
//! Every run has a [`Hold`] on its partition, and so has every [`PendingCleanup`].
//!
//! # Invariants
//!
//! - A partition is handed over gracefully only once it has no hold. If its fence is lost first,
//!   the work under each hold is cancelled.
//! - No hold is granted once a shutdown or a step-down has begun.
//! - No object is reconciled under a new fence until the stores have caught up with the earlier
//!   owners.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use keylane::interruption;
use parking_lot::RwLock;
use tokio::runtime;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::ObjectKey;
use crate::replicas::{Claim, Fence, Shards, shard_of};

/// The objects that change hands together: a shard, or all of them under an election.
pub(super) type Partition = u8;

/// The one partition of a controller without shards.
pub(super) const WHOLE: Partition = 0;

pub(super) enum Owned {
    Everything,
    Nothing,
    Term(Fence),
    Shards(Shards),
}

pub(super) struct Ownership {
    is_shared: bool,
    is_sharded: bool,
    state: RwLock<State>,
    shutdown: CancellationToken,
    began_stepping_down: Notify,
    /// Each [`Hold`] has a receiver, so this is closed while there is none.
    holds: watch::Sender<()>,
    /// The same for each [`PendingCleanup`].
    cleanups: watch::Sender<()>,
}

struct State {
    owned: Owned,
    /// For each partition, the token of the fence under which the stores have caught up with its
    /// earlier owners. Until then none of its objects is reconciled.
    caught_up: BTreeMap<Partition, u64>,
    /// We are about to give up what we own, and take on no more work.
    stepping_down: bool,
    /// Cancels the work that does not end in time for that.
    cancel: CancellationToken,
}

impl State {
    fn new(owned: Owned) -> Self {
        Self {
            owned,
            caught_up: BTreeMap::new(),
            stepping_down: false,
            cancel: CancellationToken::new(),
        }
    }
}

impl Ownership {
    pub fn new(owned: Owned, is_sharded: bool, shutdown: CancellationToken) -> Self {
        let is_shared = !matches!(owned, Owned::Everything);
        let state = RwLock::new(State::new(owned));
        Self {
            is_shared,
            is_sharded,
            state,
            shutdown,
            began_stepping_down: Notify::new(),
            holds: Default::default(),
            cleanups: Default::default(),
        }
    }

    /// Whether there are other replicas.
    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    pub fn set(&self, owned: Owned) {
        *self.state.write() = State::new(owned);
    }

    /// Part of the stored format. It leaves out the UID, so that an object and its successor of the
    /// same name stay together.
    pub fn partition_of(&self, key: &ObjectKey) -> Partition {
        if self.is_sharded { shard_of(shard_key(key).as_bytes()) } else { WHOLE }
    }

    pub fn owns(&self, key: &ObjectKey) -> bool {
        match &self.state.read().owned {
            Owned::Everything => true,
            Owned::Nothing => false,
            Owned::Term(term) => term.is_held(),
            Owned::Shards(shards) => shards.owns(shard_key(key)),
        }
    }

    /// Whether `key` is ours, the stores have caught up for it, and we still take on work.
    pub fn may_reconcile(&self, key: &ObjectKey) -> bool {
        let (partition, state) = (self.partition_of(key), self.state.read());
        let has_caught_up = |token| state.caught_up.get(&partition) == Some(&token);
        let is_ours = match &state.owned {
            Owned::Everything => true,
            Owned::Nothing => false,
            Owned::Term(term) => term.is_held() && has_caught_up(term.token()),
            Owned::Shards(shards) => shards.open_token(partition).is_some_and(has_caught_up),
        };
        is_ours && !state.stepping_down && !self.shutdown.is_cancelled()
    }

    /// The present fences of those of `partitions` that are ours.
    pub fn fences(
        &self,
        partitions: impl Iterator<Item = Partition>,
    ) -> BTreeMap<Partition, Fence> {
        partitions.filter_map(|it| Some((it, self.hold(it)?.fence()?.clone()))).collect()
    }

    pub fn record_caught_up(&self, fences: &BTreeMap<Partition, Fence>) {
        let tokens = fences.iter().map(|(partition, fence)| (*partition, fence.token()));
        self.state.write().caught_up.extend(tokens);
    }

    pub fn has_caught_up(&self, partition: Partition, fence: Option<&Fence>) -> bool {
        fence.is_none_or(|it| self.state.read().caught_up.get(&partition) == Some(&it.token()))
    }

    pub fn owns_any(&self) -> bool {
        match &self.state.read().owned {
            Owned::Everything => true,
            Owned::Nothing => false,
            Owned::Term(term) => term.is_held(),
            Owned::Shards(shards) => shards.owns_any(),
        }
    }

    /// `None` if the partition is not ours, or we take on no more work. Its objects are queued
    /// again when it comes back.
    pub fn hold(&self, partition: Partition) -> Option<Hold> {
        // Count the hold before checking the flags. A shutdown sets its flag and then waits for the
        // count to reach zero, so either it waits for this hold or we see its flag.
        let _counted = self.holds.subscribe();
        let state = self.state.read();
        if state.stepping_down || self.shutdown.is_cancelled() {
            return None;
        }
        let (fence, _claim) = match &state.owned {
            Owned::Everything => return Some(Hold { fenced: None, _counted }),
            Owned::Term(term) if term.is_held() => (term.clone(), None),
            Owned::Nothing | Owned::Term(_) => return None,
            Owned::Shards(shards) => {
                let claim = shards.claim_shard(partition)?;
                (claim.fence().clone(), Some(claim))
            }
        };
        let fenced = Some(Arc::new(Fenced { fence, _claim, cancel: state.cancel.clone() }));
        Some(Hold { fenced, _counted })
    }

    pub fn begin_stepping_down(&self) {
        self.state.write().stepping_down = true;
        self.began_stepping_down.notify_waiters();
    }

    pub fn is_stopping(&self) -> bool {
        self.state.read().stepping_down || self.shutdown.is_cancelled()
    }

    pub async fn until_stopping(&self) {
        let stepping_down = self.began_stepping_down.notified();
        if !self.is_stopping() {
            self.shutdown.run_until_cancelled(stepping_down).await;
        }
    }

    pub async fn until_shutdown(&self) {
        self.shutdown.cancelled().await;
    }

    pub fn until_no_holds(&self) -> impl Future<Output = ()> + use<> {
        let holds = self.holds.clone();
        async move { holds.closed().await }
    }

    pub fn has_cleanups(&self) -> bool {
        !self.cleanups.is_closed()
    }

    pub async fn until_no_cleanups(&self) {
        self.cleanups.closed().await;
    }

    pub fn cancel_work(&self) {
        let cancel = self.state.read().cancel.clone();
        cancel.cancel();
    }
}

fn shard_key(key: &ObjectKey) -> String {
    format!("{}/{}", key.namespace().unwrap_or_default(), key.name())
}

/// Keeps a partition from being handed over gracefully.
#[derive(Clone)]
pub(super) struct Hold {
    fenced: Option<Arc<Fenced>>,
    _counted: watch::Receiver<()>,
}

struct Fenced {
    fence: Fence,
    _claim: Option<Claim>,
    cancel: CancellationToken,
}

impl Hold {
    /// `None` for a controller with one replica.
    pub fn fence(&self) -> Option<&Fence> {
        self.fenced.as_ref().map(|fenced| &fenced.fence)
    }

    /// Makes it last until `time`, even if the controller is dropped.
    pub fn keep_until(&self, time: Instant) {
        drop_after(async move { sleep_until(time).await }, self.clone());
    }

    /// Runs `work` while the partition is ours. `None` if it stops being so.
    pub async fn run<F: Future>(&self, work: F) -> Option<F::Output> {
        let Some(fenced) = &self.fenced else { return Some(work.await) };
        // Boxed, so that a controller with one replica does not carry room for it in each task.
        Box::pin(unless_cancelled(&fenced.cancel, fenced.fence.run(work))).await?
    }
}

/// Keeps `value` in a task of its own until `wait` ends. With no runtime left it is dropped at
/// once.
pub(super) fn drop_after(
    wait: impl Future<Output = ()> + Send + 'static,
    value: impl Send + 'static,
) {
    if let Ok(runtime) = runtime::Handle::try_current() {
        runtime.spawn(async move {
            wait.await;
            drop(value);
        });
    }
}

/// `CancellationToken::run_until_cancelled`, beside which `work` can still lend its worker.
pub(super) async fn unless_cancelled<F: Future>(
    token: &CancellationToken,
    work: F,
) -> Option<F::Output> {
    tokio::select! {
        biased;
        () = interruption(token.cancelled()) => None,
        output = work => Some(output),
    }
}

/// A call of `on_delete` that this replica has to make. No other replica will, so it holds up a
/// hand-over.
pub(super) struct PendingCleanup {
    pub status: Arc<CleanupStatus>,
    pub hold: Hold,
    _counted: watch::Receiver<()>,
}

/// Whether a last run has been made. If this is dropped before then, the run is logged as lost. It
/// can outlive one hold.
pub(super) struct CleanupStatus {
    key: ObjectKey,
    done: AtomicBool,
}

impl PendingCleanup {
    pub fn new(key: &ObjectKey, hold: Hold, ownership: &Ownership) -> Arc<Self> {
        let status = Arc::new(CleanupStatus { key: key.clone(), done: AtomicBool::new(false) });
        Self::resume(status, hold, ownership)
    }

    pub fn resume(status: Arc<CleanupStatus>, hold: Hold, ownership: &Ownership) -> Arc<Self> {
        Arc::new(Self { status, hold, _counted: ownership.cleanups.subscribe() })
    }

    pub fn fence(&self) -> Option<&Fence> {
        self.hold.fence()
    }

    /// Makes the last run. Returns `None` if the object stopped being ours first.
    pub async fn run<T, E>(&self, run: impl Future<Output = Result<T, E>>) -> Result<Option<T>, E> {
        let outcome = self.hold.run(run).await.transpose()?;
        self.status.done.store(outcome.is_some(), Ordering::Relaxed);
        Ok(outcome)
    }
}

impl Drop for CleanupStatus {
    fn drop(&mut self) {
        if !*self.done.get_mut() {
            let Self { key, .. } = self;
            tracing::error!(object = %key, uid = key.uid(), "the last run of a deleted object is lost");
        }
    }
}
