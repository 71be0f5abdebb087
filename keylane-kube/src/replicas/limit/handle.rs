//! The public handle of a limit, which sends each request to the writer.

use std::cmp::Reverse;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::holders::{ClusterHolder, Holding};
use super::name::{SlotName, checked};
use super::releases::Release;
use super::requests::Message;
use super::shared::Shared;
use super::ticket::{ClusterTicket, ClusterTurn};
use super::writer::LeaseWriter;
use crate::replicas::protocol::ledger::{Change, Ledger};
use crate::replicas::store::{Kind, Store};
use crate::replicas::{Error, LeaseFailures, Replica};

/// A hard cap on operations in flight, shared by all replicas that open the same name.
///
/// It is used as [`ProvisioningLimit`](keylane::ProvisioningLimit) is. A slot belongs to a name and
/// not to a replica: it never expires, and any replica can release it.
///
/// A cheap `Clone` handle. Requests that come together share one write.
///
/// ```no_run
/// # use keylane_kube::replicas::{ClusterLimit, Error, Replica};
/// # async fn example(replica: Replica) -> Result<(), Error> {
/// let limit = ClusterLimit::open(&replica, "provisioning", 20).await?;
///
/// limit.wait_for_slot("host-7").await?;
/// // Much later, and perhaps on another replica:
/// limit.release("host-7").await?;
/// # Ok(()) }
/// ```
///
/// It is a plain count. For scopes, weights, priorities or a failure budget, elect a leader and
/// give it a `ProvisioningLimit` with [`LimitRules`](crate::LimitRules).
///
/// # Fairness
///
/// The waiters of one replica are served in order, and replicas that have waiters take turns. One
/// that leaves its turn unused for a fifth of the lease duration is passed over, and any number of
/// them in a row within two fifths. A replica that is far from the API server gets its turns too.
///
/// A waiter that does not ask within a fifth of the lease duration after its ticket ended, as when
/// its group is full or its queue is paused, lets later waiters go ahead. It has its place back
/// when it asks.
#[derive(Clone)]
pub struct ClusterLimit {
    pub(super) shared: Arc<Shared>,
    writer: mpsc::UnboundedSender<Message>,
}

impl ClusterLimit {
    /// Opens the limit called `name`. This replica admits nobody while `limit` slots are in use.
    ///
    /// The number is not stored. While replicas disagree on it, as in a rolling update, the
    /// greatest is the cap.
    ///
    /// It may be of any size, but the Lease has room for about 2000 slots in use, with names of 80
    /// bytes. An admission that does not fit fails with [`Error::LeaseFull`].
    ///
    /// # Errors
    ///
    /// If `name` is not a DNS label, a setting of `replica` is invalid, a permission is missing,
    /// the Lease is in an unknown format, or the API server fails for a whole lease duration.
    pub async fn open(replica: &Replica, name: &str, limit: usize) -> Result<Self, Error> {
        let shared = Arc::new(Shared {
            store: Store::open(&replica.with_own_failures(), name, Kind::Limit).await?,
            id: replica.new_holder(),
            limit: limit.into(),
            waiting: 0.into(),
            tickets: 0.into(),
            holders: Mutex::default(),
            releases: Mutex::default(),
            kind: OnceLock::new(),
            idle_checks: Mutex::default(),
        });
        let (writer, inbox) = mpsc::unbounded_channel();
        tokio::spawn(LeaseWriter::open(shared.clone()).await?.run(inbox));
        Ok(Self { shared, writer })
    }

    pub(crate) fn failures(&self) -> &Arc<LeaseFailures> {
        self.shared.store.failures()
    }

    /// Gives `name` a slot until it is released, or else a place in the wait queue and a ticket.
    ///
    /// A holder that asks again succeeds and takes no second slot; a waiter that asks again keeps
    /// its place. A ticket only says when to ask again, and the answer can then still be no.
    ///
    /// # Errors
    ///
    /// If the name is too long, the Lease is full or in an unknown format, a permission is missing,
    /// or the API server fails for a whole lease duration. A slot that the call took without
    /// learning of it is given back once the server can be reached.
    ///
    /// # Cancel safety
    ///
    /// A slot that the call took is given back, unless the answer was ready and only had to be
    /// polled. Asking again, or releasing, settles it either way.
    pub async fn admit(
        &self,
        name: &(impl SlotName + ?Sized),
    ) -> Result<Result<(), ClusterTicket>, Error> {
        let name = checked(name)?;
        let ticket = self.shared.tickets.fetch_add(1, Relaxed);
        let turn = ClusterTurn { name: name.clone(), ticket, writer: self.writer.clone() };
        let (call, called) = oneshot::channel();
        let admitted = self.ask(name, Some((ticket, call))).await?;
        Ok(if admitted { Ok(()) } else { Err(ClusterTicket { called, turn: Some(turn) }) })
    }

    /// As [`admit`](Self::admit), but it never joins the wait queue. It never overtakes a waiter
    /// either, on any replica. Returns whether `name` has a slot.
    ///
    /// Each refusal costs one read of the whole Lease, so do not poll with it.
    ///
    /// # Errors
    ///
    /// As for `admit`.
    ///
    /// # Cancel safety
    ///
    /// As for `admit`.
    pub async fn try_admit(&self, name: &(impl SlotName + ?Sized)) -> Result<bool, Error> {
        let (name, store) = (checked(name)?, &self.shared.store);
        if self.ask(name.clone(), None).await? {
            return Ok(true);
        }
        // A refusal writes nothing, so it may rest on a version that is out of date.
        store.timing.persist(|| store.fetch_document()).await?;
        self.ask(name, None).await
    }

    /// [`admit`](Self::admit), waiting as long as it takes.
    ///
    /// In a reconciler, prefer to hand the ticket to [`Action::wait_for`](keylane::Action::wait_for), which
    /// frees the worker. If waits here hold every worker, the queue still lets other objects run, one
    /// at a time, so that a holder can finish. A shutdown cancels a reconcile that waits here.
    ///
    /// # Errors
    ///
    /// As for `admit`.
    ///
    /// # Cancel safety
    ///
    /// As for `admit`. The name loses its place in the wait queue.
    pub async fn wait_for_slot(&self, name: &(impl SlotName + ?Sized)) -> Result<(), Error> {
        let mut _turn = None;
        while let Err(ticket) = self.admit(name).await? {
            _turn = Some(ticket.wait_in_run().await);
        }
        Ok(())
    }

    /// Frees the slot of `name`, and its place in this replica's wait queue. Returns whether it
    /// freed a slot, which is so for just one of several calls that race. A slot that is asked for
    /// again during the call is kept.
    ///
    /// # Errors
    ///
    /// As for [`admit`](Self::admit). The release may still be made later.
    ///
    /// # Cancel safety
    ///
    /// The release may or may not be made. It is safe to repeat.
    pub async fn release(&self, name: &(impl SlotName + ?Sized)) -> Result<bool, Error> {
        let (name, store) = (checked(name)?, &self.shared.store);
        // Before the first request, since a listing may finish at any moment.
        let has_slot = self.shared.holders.lock().contains_key(&name);
        let kind = if has_slot { Release::OfHolder } else { Release::WithoutSlot };
        self.shared.releases.lock().record(name.clone(), kind);
        self.send(Message::LeaveQueue { name: name.clone() });
        let Some(stored) = store.timing.persist(|| store.fetch_document()).await? else {
            return Ok(false);
        };
        match stored.data::<Ledger>()?.slots.remove(&name) {
            Some(stamp) => self.edit(vec![(name, Change::Release(stamp))]).await,
            None => Ok(false),
        }
    }

    /// Counts an operation that is in flight already, even past the limit.
    ///
    /// # Errors
    ///
    /// As for [`admit`](Self::admit). The slot may still be taken later.
    ///
    /// # Cancel safety
    ///
    /// Once polled, it goes on in the background.
    pub async fn adopt(&self, name: &(impl SlotName + ?Sized)) -> Result<(), Error> {
        self.edit(vec![(checked(name)?, Change::Adopt)]).await.map(drop)
    }

    /// Changes this replica's limit. Lowering it evicts nobody. If it is raised past what the Lease
    /// has room for, the admissions that do not fit fail with [`Error::LeaseFull`].
    pub fn set_limit(&self, limit: usize) {
        self.shared.limit.store(limit, Relaxed);
        self.send(Message::LimitChanged);
    }

    /// This replica's limit.
    pub fn limit(&self) -> usize {
        self.shared.limit.load(Relaxed)
    }

    /// The slots in use across the cluster, as this replica last saw them.
    pub fn in_use(&self) -> usize {
        self.shared.holders.lock().len()
    }

    /// The names in the wait queue on this replica.
    pub fn waiting(&self) -> usize {
        self.shared.waiting.load(Relaxed)
    }

    /// Whether `name` has a slot, as this replica last saw it. Start work only on the word of
    /// [`admit`](Self::admit).
    pub fn holds(&self, name: &(impl SlotName + ?Sized)) -> bool {
        let name = name.slot_name();
        self.shared.holders.lock().contains_key(&name)
    }

    /// The names that have a slot, in sorted order, as this replica last saw them.
    pub fn holders(&self) -> Vec<String> {
        self.shared.holders.lock().keys().cloned().collect()
    }

    /// The holders with their ages, oldest first. An old one may be stuck, or never released.
    pub fn holder_ages(&self) -> Vec<ClusterHolder> {
        let now = Instant::now();
        let aged = |(name, holding): (&String, &Holding)| ClusterHolder {
            name: name.clone(),
            age: now.duration_since(holding.held_since),
        };
        let mut holders: Vec<_> = self.shared.holders.lock().iter().map(aged).collect();
        holders.sort_by_key(|holder| Reverse(holder.age));
        holders
    }

    async fn ask(
        &self,
        name: String,
        ticket: Option<(u64, oneshot::Sender<()>)>,
    ) -> Result<bool, Error> {
        let (reply, answer) = oneshot::channel();
        self.send(Message::Ask { is_start: self.shared.is_idle(&name), name, ticket, reply });
        answered(answer).await
    }

    pub(super) async fn edit(&self, changes: Vec<(String, Change)>) -> Result<bool, Error> {
        let (reply, answer) = oneshot::channel();
        self.send(Message::Edit { changes, reply: Some(reply) });
        answered(answer).await
    }

    pub(super) fn send(&self, message: Message) {
        // The writer outlives every handle, unless its runtime has shut down.
        _ = self.writer.send(message);
    }
}

impl fmt::Debug for ClusterLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClusterLimit")
            .field("lease", &self.shared.store.family.lease_name())
            .field("limit", &self.limit())
            .field("in_use", &self.in_use())
            .field("waiting", &self.waiting())
            .finish()
    }
}

async fn answered(answer: oneshot::Receiver<Result<bool, Error>>) -> Result<bool, Error> {
    answer.await.unwrap_or(Err(Error::RuntimeShutDown))
}
