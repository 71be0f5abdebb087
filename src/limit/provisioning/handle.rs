//! [`ProvisioningLimit`], with its methods for permits and for slots that need no scope.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::fmt;
use std::future::poll_fn;
use std::hash::Hash;
use std::sync::Arc;

use super::demand::Demand;
use super::listing::Listing;
use super::names::{IfFull, KeyState, NamedSlots};
use super::permit::{AcquirePermit, Permit, WaitForPermit};
use super::report::Holder;
use super::ticket::Ticket;
use crate::coop::{Yield, spend_without_yielding};

/// A hard cap on operations in flight. Clones share it.
///
/// Work that fits in one call takes a [`Permit`], as from a semaphore. Provisioning a host spans
/// many reconciles and may outlive the process, so no guard can hold its slot. Such a slot has a
/// name instead: [`admit`](Self::admit) takes it, [`release`](Self::release) frees it, and a
/// [`Listing`] of the backend recovers it after a restart. No slot expires by itself, since its
/// operation may still be running.
///
/// It can also cap each [zone or region](Self#scopes), weigh and prioritize what waits, and stop
/// after too many [failures](Self#failures). It needs no tokio runtime.
///
/// ```
/// use keylane::ProvisioningLimit;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let limit = ProvisioningLimit::new(1);
/// assert!(limit.admit("host-a").is_ok());
/// let ticket = limit.admit("host-b").unwrap_err(); // Full, so host-b is now waiting.
///
/// limit.release(&"host-a");
/// let _turn = ticket.await;               // The slot is set aside for host-b,
/// assert!(limit.admit("host-b").is_ok()); // which claims it by asking again.
/// # }
/// ```
///
/// # Three habits
///
/// 1. **Start closed.** After a restart, operations of the last process are still in flight. Begin
///    with `new(0)`, sync, and only then call [`set_limit`](Self::set_limit).
/// 2. **Release in the handler.** When an object is deleted, add its key to the queue and let the
///    handler release it. A release from the event stream can come just before a running handler's
///    `admit`, and then nobody frees that slot.
/// 3. **Name slots by identity**, such as a UID. An object that is created again under its old
///    name would otherwise inherit the old one's slot, or lose its own to a late release.
///
/// ```
/// use std::time::Duration;
/// use keylane::ProvisioningLimit;
///
/// # fn ask_backend() -> Vec<&'static str> { vec!["uid-1", "uid-2"] }
/// let limit = ProvisioningLimit::new(0);
/// let listing = limit.begin_sync();
/// listing.finish(ask_backend(), Duration::from_secs(30));
/// limit.set_limit(20);
/// assert_eq!(limit.in_use(), 2);
/// ```
///
/// # Fairness
///
/// Keys and permits share one wait queue. It is first in, first out, unless a [`Demand`] or a work
/// queue gives them priorities. A freed slot is set aside for the first waiter, so no newcomer can
/// take it. As with tokio's `Semaphore`, it stays set aside until that waiter claims it or is
/// dropped.
///
/// # In a queue
///
/// When a `WorkQueue`'s handler calls a limit, the two work together:
///
/// - **The queue's order holds.** Waiters go by their run's priority, then by their tenant's share,
///   then by age. A `Low` run counts as `Normal`, so that a list loses no place to newcomers, and a
///   demand's own priority wins. A key that asks again in a more urgent run moves up.
/// - **A place [belongs to the key](Ticket#in-a-queue)**, and no slot is kept for one that cannot run.
/// - **A [listing](Listing::finish) frees no slot** while the run that was admitted is alive.
/// - **A holder's next run goes ahead of a backlog**, so that it can release its slot.
pub struct ProvisioningLimit<K> {
    pub(super) names: Arc<NamedSlots<K>>,
}

impl<K> ProvisioningLimit<K> {
    /// A limit of `limit` slots. A limit of 0 admits nobody.
    pub fn new(limit: usize) -> Self {
        Self { names: Arc::new(NamedSlots::new(None, limit)) }
    }

    /// As [`new`](Self::new), with a name of its own for metrics.
    ///
    /// With the feature `metrics`, it keeps three gauges with the label `name`. Install the
    /// recorder first. Limits of one name add up, and each takes its part away when it is gone.
    /// `docs/monitoring.md` lists the further gauges for scopes and failures.
    ///
    /// | Gauge | Value |
    /// |---|---|
    /// | `keylane_limit_size` | [`limit`](Self::limit) |
    /// | `keylane_limit_holders` | [`in_use`](Self::in_use) |
    /// | `keylane_limit_waiters` | [`waiting`](Self::waiting) |
    pub fn named(name: &str, limit: usize) -> Self {
        Self { names: Arc::new(NamedSlots::new(Some(name), limit)) }
    }

    /// Waits for a slot without a name, which is freed when the permit is dropped.
    ///
    /// In a queue's handler, await it through `step_aside`, so that it takes no worker meanwhile.
    ///
    /// # Fairness
    ///
    /// The future joins the wait queue at its first poll. It takes part in tokio's cooperative budget.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses the place in the wait queue and nothing else. A slot that had been set
    /// aside for this call passes on.
    pub async fn acquire(&self) -> Permit {
        WaitForPermit::new(&self.names.slots).await
    }

    /// As [`acquire`](Self::acquire), as a future that borrows nothing, for `tokio::spawn` or
    /// `Action::wait_for` to own.
    ///
    /// A queue keeps the permit until the key's next run has ended, also while that key cannot
    /// run. Only a slot with a [name](Self::admit) passes on meanwhile. If that run asks for a permit and
    /// none is free, it takes this one over, as it does a lock.
    pub fn acquire_owned(&self) -> AcquirePermit {
        AcquirePermit(WaitForPermit::new(Arc::clone(&self.names.slots)))
    }

    /// Takes a slot without a name if one is free. It never overtakes a waiter.
    #[inline]
    pub fn try_acquire(&self) -> Option<Permit> {
        Permit::try_new(&self.names.slots)
    }

    /// Call this before asking the backend what is in flight, and finish it with the answer.
    pub fn begin_sync(&self) -> Listing<K> {
        Listing::begin(&self.names)
    }

    /// Changes the limit. Raising it admits waiters at once.
    ///
    /// Lowering it takes no slot from a holder. Slots that were set aside and no longer fit are taken
    /// back, and their keys wait in their old places.
    pub fn set_limit(&self, limit: usize) {
        self.names.slots.change_and_wake(|scheduler| scheduler.set_limit(limit));
    }

    /// The present limit.
    pub fn limit(&self) -> usize {
        self.names.slots.read(|scheduler| scheduler.limit())
    }

    /// The slots that are held, by name or by permit, or set aside for a waiter. A [`Demand`] counts
    /// as its weight.
    ///
    /// It can pass the limit only through adoption, or when the limit is lowered.
    pub fn in_use(&self) -> usize {
        self.names.slots.read(|scheduler| scheduler.in_use())
    }

    /// How many keys and calls of [`acquire`](Self::acquire) are waiting.
    pub fn waiting(&self) -> usize {
        self.names.slots.read(|scheduler| scheduler.waiting())
    }

    /// The keys that hold a slot, oldest first. An old one may be stuck, or never released.
    pub fn holders(&self) -> Vec<Holder<K>>
    where
        K: Clone,
    {
        let mut holders = Vec::new();
        let keys = self.names.keys.lock();
        let now = self.names.now();
        for (key, record) in keys.registry.members.iter() {
            if let KeyState::Holding { since, .. } = record.value {
                holders.push(Holder { key: key.clone(), age: now.since(since) });
            }
        }
        drop(keys);
        holders.sort_unstable_by_key(|holder| Reverse(holder.age));
        holders
    }

    /// Panics if an internal invariant is broken.
    #[cfg(feature = "test-hooks")]
    #[doc(hidden)]
    pub fn check_invariants(&self) {
        self.names.check_invariants();
    }
}

impl<K: Hash + Eq> ProvisioningLimit<K> {
    /// Asks for a slot, which the key then holds until it is [released](Self::release).
    ///
    /// A holder that asks again succeeds at once and takes no second slot. In a queue's handler the
    /// slot is [tied to the run](Self#in-a-queue).
    ///
    /// # Errors
    ///
    /// If no slot is free, the key joins the wait queue, or keeps the place that it has. Await the
    /// [`Ticket`], or hand it to `Action::wait_for`, and then ask again.
    pub fn admit(&self, key: K) -> Result<(), Ticket<K>> {
        self.join(key, None)
    }

    #[inline]
    pub(super) fn join(&self, key: K, demand: Option<&Demand>) -> Result<(), Ticket<K>> {
        self.names.ask(key, demand, IfFull::Join).map_err(|reservation| {
            Ticket::new(
                reservation.expect("a key that joins the wait queue is given a reservation"),
            )
        })
    }

    /// As [`admit`](Self::admit), but it never joins the wait queue. It never overtakes a waiter
    /// either.
    #[must_use = "the key holds a slot only if this is true"]
    pub fn try_admit(&self, key: K) -> bool {
        self.names.ask(key, None, IfFull::GiveUp).is_ok()
    }

    /// [Admits](Self::admit) the key, waiting as long as it takes.
    ///
    /// In a queue's handler, a plain await keeps its worker, though holders can still run to release.
    /// `step_aside` lends the worker, and the ticket of `admit` in `Action::wait_for` also ends the
    /// run. A shutdown of the queue cancels a run that waits here.
    ///
    /// # Fairness
    ///
    /// A key that is released while it waits here joins the wait queue again, at the back. The call
    /// takes part in tokio's cooperative budget, and yields before it joins if that is spent.
    ///
    /// # Cancel safety
    ///
    /// A cancelled call has taken no slot. It loses the place in the wait queue, as a dropped
    /// [`Ticket`] does.
    pub async fn wait_for_slot(&self, key: K)
    where
        K: Clone,
    {
        self.wait(key, None).await;
    }

    pub(super) async fn wait(&self, key: K, demand: Option<&Demand>)
    where
        K: Clone,
    {
        // Yielding comes first, since a call that is cancelled must have taken no slot.
        let mut budget = Yield::default();
        if budget.is_due() {
            poll_fn(|cx| budget.spend(cx)).await;
        }
        let mut _turn = None;
        while let Err(ticket) = self.join(key.clone(), demand) {
            _turn = Some(ticket.await);
        }
        spend_without_yielding();
    }

    /// Frees the key's slot, or its place in the wait queue, and says whether it had either.
    ///
    /// The tickets of a waiting key resolve, and a [failure](Self::fail) of the key is cleared. A
    /// [`Listing`] that has already begun, or begins within its grace, will not adopt the key, even
    /// if it had nothing to free. The key is copied only to remember that.
    pub fn release<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        self.names.release(key)
    }

    /// Counts an operation that is already in flight, even past the limit.
    ///
    /// A holder takes no second slot. A waiting key leaves the wait queue with the demand that it waited
    /// with, and its tickets resolve.
    pub fn adopt(&self, key: K) {
        self.names.adopt(key, None);
    }

    /// Whether the key holds a slot. One that is set aside is not held until the key asks again.
    ///
    /// A [`Listing`] does not count this as a request for the slot. Called in a queue's handler, it
    /// tells the queue that the key holds a slot, so that the key's runs go ahead of a backlog even
    /// if that slot was adopted.
    pub fn holds<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.names.holds(key)
    }
}

impl<K> Clone for ProvisioningLimit<K> {
    fn clone(&self) -> Self {
        Self { names: Arc::clone(&self.names) }
    }
}

impl<K> fmt::Debug for ProvisioningLimit<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProvisioningLimit")
            .field("name", &self.names.slots.name)
            .field("limit", &self.limit())
            .field("in_use", &self.in_use())
            .field("waiting", &self.waiting())
            .finish()
    }
}
