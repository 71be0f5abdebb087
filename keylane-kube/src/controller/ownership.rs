//! Which objects this replica may reconcile: all, all while it leads, or those of its shards.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::RwLock;
use tokio::sync::watch;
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
    is_sharded: bool,
    state: RwLock<State>,
    shutdown: CancellationToken,
    /// Each [`Hold`] has a receiver, so this is closed while there is none.
    holds: watch::Sender<()>,
    /// The same for each [`Duty`].
    duties: watch::Sender<()>,
}

struct State {
    owned: Owned,
    /// We are about to give up what we own, and take on no more work.
    making_way: bool,
    /// Cancels the work that does not end in time for that.
    cancel: CancellationToken,
}

impl State {
    fn new(owned: Owned) -> Self {
        Self { owned, making_way: false, cancel: CancellationToken::new() }
    }
}

impl Ownership {
    pub fn new(owned: Owned, is_sharded: bool, shutdown: CancellationToken) -> Self {
        let state = RwLock::new(State::new(owned));
        Self { is_sharded, state, shutdown, holds: Default::default(), duties: Default::default() }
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

    pub fn owns_any(&self) -> bool {
        match &self.state.read().owned {
            Owned::Everything => true,
            Owned::Nothing => false,
            Owned::Term(term) => term.is_held(),
            Owned::Shards(shards) => shards.owns_any(),
        }
    }

    /// `None` if the partition is not ours, or we take on no more work. Its objects are queued again
    /// when it comes back.
    pub fn hold(&self, partition: Partition) -> Option<Hold> {
        // Counted first, so that whoever stops us and then finds no hold will never see one.
        let _counted = self.holds.subscribe();
        let state = self.state.read();
        if state.making_way || self.shutdown.is_cancelled() {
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
        let fenced = Some(Box::new(Fenced { fence, _claim, cancel: state.cancel.clone() }));
        Some(Hold { fenced, _counted })
    }

    pub fn begin_making_way(&self) {
        self.state.write().making_way = true;
    }

    pub fn is_stopping(&self) -> bool {
        self.state.read().making_way || self.shutdown.is_cancelled()
    }

    pub async fn until_shutdown(&self) {
        self.shutdown.cancelled().await;
    }

    pub async fn until_no_holds(&self) {
        self.holds.closed().await;
    }

    pub fn has_duties(&self) -> bool {
        !self.duties.is_closed()
    }

    pub async fn until_no_duties(&self) {
        self.duties.closed().await;
    }

    pub fn cancel_work(&self) {
        let cancel = self.state.read().cancel.clone();
        cancel.cancel();
    }
}

fn shard_key(key: &ObjectKey) -> String {
    format!("{}/{}", key.namespace().unwrap_or_default(), key.name())
}

/// Keeps a partition from being handed over in good order.
pub(super) struct Hold {
    fenced: Option<Box<Fenced>>,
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

    /// Runs `work` while the partition is ours. `None` if it stops being so.
    pub async fn run<F: Future>(&self, work: F) -> Option<F::Output> {
        let Some(fenced) = &self.fenced else { return Some(work.await) };
        // Boxed, so that a controller with one replica does not carry room for it in each task.
        Box::pin(fenced.cancel.run_until_cancelled(fenced.fence.run(work))).await?
    }
}

/// This replica's duty to call `on_delete` for one object. No other replica will, so it holds up a
/// hand-over, and is logged as lost if it is dropped undone.
pub(super) struct Duty {
    key: ObjectKey,
    hold: Hold,
    done: AtomicBool,
    _counted: watch::Receiver<()>,
}

impl Duty {
    pub fn new(key: &ObjectKey, hold: Hold, ownership: &Ownership) -> Arc<Self> {
        let _counted = ownership.duties.subscribe();
        Arc::new(Self { key: key.clone(), hold, done: AtomicBool::new(false), _counted })
    }

    /// False if the object is no longer ours.
    pub async fn discharge<E>(&self, run: impl Future<Output = Result<(), E>>) -> Result<bool, E> {
        let done = self.hold.run(run).await.transpose()?.is_some();
        self.done.store(done, Ordering::Relaxed);
        Ok(done)
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        if !*self.done.get_mut() {
            let Self { key, .. } = self;
            tracing::error!(object = %key, uid = key.uid(), "the last run of a deleted object is lost");
        }
    }
}
