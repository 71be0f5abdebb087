//! A provisioning limit across the cluster.

mod clerk;
mod ledger;
mod line;
mod listing;
mod ticket;
mod upkeep;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use self::clerk::{Clerk, Message};
use self::ledger::{Change, Ledger, Stamp};
pub use self::listing::ClusterListing;
pub use self::ticket::{ClusterTicket, ClusterTurn};
use super::lease::{Kind, Mirror};
use super::{Error, Replica};

/// What can hold a slot of a [`ClusterLimit`]: a string, or an object's key.
pub trait SlotName {
    /// The name that is stored, of at most 1024 bytes. Every replica has to make the same one.
    fn slot_name(&self) -> String;
}

impl SlotName for str {
    fn slot_name(&self) -> String {
        self.to_owned()
    }
}

impl SlotName for String {
    fn slot_name(&self) -> String {
        self.clone()
    }
}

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
/// # Fairness
///
/// The waiters of one replica are served in order, and replicas that have waiters take turns. One
/// that leaves its turn unused for a fifth of the lease duration is passed over.
#[derive(Clone)]
pub struct ClusterLimit {
    shared: Arc<Shared>,
    clerk: mpsc::UnboundedSender<Message>,
}

struct Shared {
    /// How this handle and its clones are known in the Lease.
    id: String,
    mirror: Mirror,
    limit: AtomicUsize,
    waiting: AtomicUsize,
    tickets: AtomicU64,
    holders: Mutex<BTreeMap<String, Holding>>,
}

/// A slot, as this replica last saw it.
#[derive(Clone, Debug)]
struct Holding {
    stamp: Stamp,
    /// When this replica first saw that stamp.
    since: Instant,
    /// A controller has seen the operation end since then.
    landed: bool,
}

impl Shared {
    fn publish(&self, ledger: &Ledger) {
        let mut holders = self.holders.lock();
        holders.retain(|name, holding| ledger.slots.get(name) == Some(&holding.stamp));
        for (name, stamp) in &ledger.slots {
            if !holders.contains_key(name) {
                let (stamp, since) = (stamp.clone(), Instant::now());
                holders.insert(name.clone(), Holding { stamp, since, landed: false });
            }
        }
    }
}

impl ClusterLimit {
    /// Opens the limit called `name`. This replica admits nobody while `limit` slots are in use.
    ///
    /// The number is not stored. While replicas disagree on it, as in a rolling update, the
    /// greatest is the cap.
    ///
    /// # Errors
    ///
    /// If `name` is not a DNS label, a setting of `replica` is invalid, a permission is missing,
    /// the Lease is in an unknown format, or the API server fails for a whole lease duration.
    pub async fn open(replica: &Replica, name: &str, limit: usize) -> Result<Self, Error> {
        let mirror = Mirror::open(replica, name, Kind::Limit).await?;
        let ledger = mirror.timing().persist(|| mirror.ensure_document()).await?;
        let shared = Arc::new(Shared {
            id: replica.new_holder(),
            mirror,
            limit: limit.into(),
            waiting: 0.into(),
            tickets: 0.into(),
            holders: Mutex::default(),
        });
        shared.publish(&ledger);
        let (clerk, inbox) = mpsc::unbounded_channel();
        tokio::spawn(Clerk::new(shared.clone()).run(inbox));
        Ok(Self { shared, clerk })
    }

    /// Gives `name` a slot until it is released, or else a place in line and a ticket.
    ///
    /// A holder that asks again succeeds and takes no second slot; a waiter that asks again keeps
    /// its place. A ticket only says when to ask again, and the answer can then still be no.
    ///
    /// # Errors
    ///
    /// If the name is too long, the Lease is in an unknown format, a permission is missing, or the
    /// API server fails for a whole lease duration. A slot that the call took without learning of
    /// it is given back once the server can be reached.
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
        let turn = ClusterTurn { name: name.clone(), ticket, clerk: self.clerk.clone() };
        let ((call, called), (reply, answer)) = (oneshot::channel(), oneshot::channel());
        self.send(Message::Ask { name, ticket, call, reply });
        let admitted = answered(answer).await?;
        Ok(if admitted { Ok(()) } else { Err(ClusterTicket { called, turn: Some(turn) }) })
    }

    /// [`admit`](Self::admit), waiting as long as it takes.
    ///
    /// In a reconciler this can deadlock, because waiters fill the workers and no holder gets to
    /// finish. There, hand the ticket to [`Action::wait_for`](keylane::Action::wait_for).
    ///
    /// # Errors
    ///
    /// As for `admit`.
    ///
    /// # Cancel safety
    ///
    /// As for `admit`. The name loses its place in line.
    pub async fn wait_for_slot(&self, name: &(impl SlotName + ?Sized)) -> Result<(), Error> {
        let mut _turn = None;
        while let Err(ticket) = self.admit(name).await? {
            _turn = Some(ticket.await);
        }
        Ok(())
    }

    /// Frees the slot of `name`, and its place in this replica's line. Returns whether it freed a
    /// slot. A slot that is asked for again during the call is kept.
    ///
    /// # Errors
    ///
    /// As for [`admit`](Self::admit). The release may still be made later.
    ///
    /// # Cancel safety
    ///
    /// The release may or may not be made. It is safe to repeat.
    pub async fn release(&self, name: &(impl SlotName + ?Sized)) -> Result<bool, Error> {
        let (name, mirror) = (checked(name)?, &self.shared.mirror);
        self.send(Message::LeaveLine { name: name.clone() });
        let lease = mirror.family().lease_name();
        let Some(stored) = mirror.timing().persist(|| mirror.fetch(&lease)).await? else {
            return Ok(false);
        };
        match stored.data::<Ledger>()?.slots.remove(&name) {
            Some(stamp) => self.change(name, Change::Release(stamp)).await,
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
        self.change(checked(name)?, Change::Adopt).await.map(drop)
    }

    /// Starts to bring the holders in line with the backend. Call it before asking the backend what
    /// is in flight. A controller does this for the limits that it is given.
    pub fn begin_sync(&self) -> ClusterListing {
        ClusterListing::new(self.clone())
    }

    /// Changes this replica's limit. Lowering it evicts nobody.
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

    /// The names in line on this replica.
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

    /// Sends the change at the call.
    fn change(&self, name: String, change: Change) -> impl Future<Output = Result<bool, Error>> {
        let (reply, answer) = oneshot::channel();
        self.send(Message::Change { name, change, reply: Some(reply) });
        answered(answer)
    }

    fn send(&self, message: Message) {
        // The clerk outlives every handle, unless its runtime has shut down.
        _ = self.clerk.send(message);
    }
}

impl fmt::Debug for ClusterLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClusterLimit")
            .field("lease", &self.shared.mirror.family().lease_name())
            .field("limit", &self.limit())
            .field("in_use", &self.in_use())
            .field("waiting", &self.waiting())
            .finish()
    }
}

fn checked(name: &(impl SlotName + ?Sized)) -> Result<String, Error> {
    let name = name.slot_name();
    if name.len() > 1024 {
        let size = format_args!("of {} bytes", name.len());
        return Err(Error::invalid("slot name", size, "have at most 1024 bytes"));
    }
    Ok(name)
}

async fn answered(answer: oneshot::Receiver<Result<bool, Error>>) -> Result<bool, Error> {
    answer.await.unwrap_or(Err(Error::RuntimeShutDown))
}
