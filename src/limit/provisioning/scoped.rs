//! The methods of a provisioning limit for scopes, demands and failures.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};

use super::demand::Demand;
use super::handle::ProvisioningLimit;
use super::names::IfFull;
use super::ticket::Ticket;
use crate::explain::ScopeUsage;

/// # Scopes
///
/// A key that is admitted [with a demand](Self::admit_with) needs room in the whole limit and in
/// each scope that it names. It gets all of that at once, and holds no part while it waits.
///
/// ```
/// use keylane::{Demand, ProvisioningLimit};
///
/// let limit = ProvisioningLimit::new(20);
/// limit.set_scope_limit("zone", 1);         // Each zone, also one that appears later.
/// limit.set_scope_limit("region", 192);     // In vCPUs.
/// limit.set_limit_of("region", "west", 96); // This one alone.
///
/// let vm = |zone, vcpus| Demand::new().scope("zone", zone, 1).scope("region", "west", vcpus);
/// assert!(limit.admit_with("vm-1", vm("west-a", 64)).is_ok());
/// let _ticket = limit.admit_with("vm-2", vm("west-a", 8)).unwrap_err();
/// assert!(limit.admit_with("vm-3", vm("west-b", 32)).is_ok()); // vm-2 holds up no other zone.
///
/// let why = limit.explain(&"vm-2").unwrap();
/// assert!(why.to_string().ends_with(r#"whose zone "west-a" has 1 of 1 in use"#));
/// ```
///
/// - **Order.** Priority comes first, then [a tenant's share](Self#in-a-queue), then age. In any
///   one scope, and in the whole limit, a lower priority is passed over at most 9 times in a row.
///   Its oldest waiter then goes first.
/// - **Who holds up whom.** A waiter is checked against its scopes from the narrowest to the widest,
///   and then against the whole limit. It holds up later waiters at each of those up to the first
///   that is full, and nowhere else. So a waiter for a full zone holds up only that zone, and even a
///   heavy demand is served, as long as holders keep releasing. A region counts as wider than a zone
///   once demands have named one region with two zones. Among kinds that do not nest, the smaller
///   cap comes first.
/// - **A demand larger than a cap** waits, since caps change, and holds up nobody.
///   [`explain`](Self::explain) says so.
/// - **Lowering a cap** takes no slot from a holder, and adoption may pass any cap. After either, a
///   slot that was set aside is claimed only if it still fits.
/// - **Cost.** Asking and releasing take logarithmic time for each waiter that they move, which is
///   a few where scopes nest or stand side by side. Where demands overlap in a chain, as hosts 1 and
///   2, 2 and 3 and so on, one release can move the whole chain. A new cap or a change of turn
///   moves each distinct demand in that scope. A scope takes memory only while a
///   demand names it, or it has a limit of its own.
///
/// A cap that was never set is `usize::MAX`, and setting that removes one.
impl<K> ProvisioningLimit<K> {
    /// Caps the weight in each scope of this kind that has no [limit of its own](Self::set_limit_of).
    ///
    /// A change visits each scope that is in use.
    pub fn set_scope_limit(&self, kind: &'static str, limit: usize) {
        self.names.slots.change_and_wake(|scheduler| scheduler.set_scope_limit(kind, limit));
    }

    /// Caps the weight in one scope, in place of the limit of its kind.
    pub fn set_limit_of(&self, kind: &'static str, name: &str, limit: usize) {
        self.names
            .slots
            .change_and_wake(|scheduler| scheduler.set_limit_of(kind, name, Some(limit)));
    }

    /// Puts a scope back on the limit of its kind.
    pub fn reset_limit_of(&self, kind: &'static str, name: &str) {
        self.names.slots.change_and_wake(|scheduler| scheduler.set_limit_of(kind, name, None));
    }

    /// Caps how many scopes of this kind are in use at once: 1 means one zone at a time.
    ///
    /// Scopes take turns, in the order of their first waiters. A scope's turn admits all its
    /// waiters, and accepts new ones until it has a release while another scope waits. So a zone is
    /// finished before the next begins, and a zone whose work never ends cannot starve the others.
    /// A waiter of a higher priority in another scope ends the turn early. Keys that name no scope
    /// of the kind are not affected, so leave the zone out of a repair that must take the next free
    /// slot.
    ///
    /// A scope keeps its turn while it has holders, or waiters that belong to that turn. That also
    /// holds during a pause, a halt or a limit of 0, and while those waiters lack room elsewhere or
    /// their group is full. A waiter does not count if it is backing off, is too large for a cap,
    /// or its group is full of runs that await a slot. While more scopes have holders than the cap
    /// allows, none of them admits anybody.
    ///
    /// Several kinds can take turns at once. The kind with fewer scopes changes more slowly, so a
    /// zone is finished rack by rack.
    ///
    /// ```
    /// use keylane::{Demand, ProvisioningLimit};
    ///
    /// let limit = ProvisioningLimit::new(10);
    /// limit.set_active_scopes("zone", 1);
    /// let zone = |name| Demand::new().scope("zone", name, 1);
    ///
    /// assert!(limit.try_admit_with("a-1", zone("a")));
    /// assert!(!limit.try_admit_with("b-1", zone("b")));
    /// limit.release(&"a-1");
    /// assert!(limit.try_admit_with("b-1", zone("b")));
    /// ```
    pub fn set_active_scopes(&self, kind: &'static str, limit: usize) {
        self.names.slots.change_and_wake(|scheduler| scheduler.set_active_scopes(kind, limit));
    }

    /// The weight that is held or set aside in one scope.
    pub fn in_use_of(&self, kind: &'static str, name: &str) -> usize {
        self.names.slots.read(|scheduler| scheduler.in_use_of(kind, name))
    }

    /// Every scope that a demand names or that has a limit of its own, by kind and name.
    pub fn scopes(&self) -> Vec<ScopeUsage> {
        let mut scopes = self.names.slots.read(|scheduler| scheduler.scopes());
        scopes.sort_unstable_by(|a, b| (a.kind, &a.name).cmp(&(b.kind, &b.name)));
        scopes
    }

    /// As [`admit`](Self::admit), for a demand.
    ///
    /// A waiter that asks with another demand has that one from now on, and keeps its age.
    ///
    /// A key that already holds a slot keeps it. If the demand names a kind of scope that the key
    /// did not, it counts in those scopes from now on, even past their caps. If it held a plain
    /// slot, as after [`finish`](crate::Listing::finish), it takes the demand's weight too.
    ///
    /// # Errors
    ///
    /// As for `admit`.
    pub fn admit_with(&self, key: K, demand: Demand) -> Result<(), Ticket<K>>
    where
        K: Hash + Eq,
    {
        self.join(key, demand.unless_plain())
    }

    /// As [`try_admit`](Self::try_admit), for a demand. It overtakes only those whom `admit_with`
    /// would.
    #[must_use = "the key holds a slot only if this is true"]
    pub fn try_admit_with(&self, key: K, demand: Demand) -> bool
    where
        K: Hash + Eq,
    {
        self.names.ask(key, demand.unless_plain(), IfFull::GiveUp).is_ok()
    }

    /// As [`wait_for_slot`](Self::wait_for_slot), for a demand.
    pub async fn wait_for_slot_with(&self, key: K, demand: Demand)
    where
        K: Hash + Eq + Clone,
    {
        self.wait(key, demand.unless_plain()).await;
    }

    /// As [`adopt`](Self::adopt), for a demand. To a holder it does what
    /// [`admit_with`](Self::admit_with) does.
    pub fn adopt_with(&self, key: K, demand: Demand)
    where
        K: Hash + Eq,
    {
        self.names.adopt(key, demand.unless_plain());
    }
}

/// # Failures
///
/// A rollout should stop before a bad image has reached the whole fleet.
///
/// ```
/// use keylane::ProvisioningLimit;
///
/// let limit = ProvisioningLimit::new(10);
/// limit.set_failure_budget(1);
/// assert!(limit.try_admit("node-1"));
///
/// limit.fail("node-1");
/// assert!(limit.is_halted() && !limit.try_admit("node-2"));
///
/// limit.release(&"node-1"); // It has been repaired.
/// assert!(limit.try_admit("node-2"));
/// ```
impl<K> ProvisioningLimit<K> {
    /// Admits nobody new while this many keys have [failed](Self::fail). The default is
    /// `usize::MAX`, and 0 admits nobody at all.
    ///
    /// Holders go on, and adoption still counts. Slots that were set aside but not yet claimed are
    /// taken back, and their keys keep their places.
    pub fn set_failure_budget(&self, budget: usize) {
        self.names.slots.change_and_wake(|scheduler| scheduler.set_failure_budget(budget));
    }

    /// Frees the key's slot or place and counts the key as failed, in one step, so that nobody gets
    /// the slot of the failure that spends the budget.
    ///
    /// The key need not hold a slot: after a restart, call this for each failed object. It counts
    /// once, until it is [released](Self::release), and nothing else clears it. Meanwhile it may ask
    /// again like any other key. To a [`Listing`](crate::Listing), this is a release.
    pub fn fail(&self, key: K)
    where
        K: Hash + Eq + Clone,
    {
        self.names.fail(key);
    }

    /// Whether the failure budget is spent.
    pub fn is_halted(&self) -> bool {
        self.names.slots.read(|scheduler| scheduler.is_halted())
    }

    /// Whether the key counts as failed.
    pub fn has_failed<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.names.hasher.hash_one(key);
        self.names.keys.lock().failed.find(hash, key).is_some()
    }

    /// The keys that count as failed, in no particular order.
    pub fn failed(&self) -> Vec<K>
    where
        K: Clone,
    {
        // Declared before the guard: if a clone panics, the earlier ones are dropped outside it.
        let mut failed = Vec::new();
        let keys = self.names.keys.lock();
        failed.extend(keys.failed.iter().map(|(key, ())| key.clone()));
        failed
    }
}
