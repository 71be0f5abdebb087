//! [`Throttle`] keeps the requests for each key within a [`Rate`].
//!
//! This allows each account a burst of two calls, and then one a second:
//!
//! ```
//! use std::time::Duration;
//! use keylane::{Rate, Throttle};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), keylane::ConfigError> {
//! let calls = Throttle::new(Rate::bucket(1, Duration::from_secs(1), 2))?;
//! let start = tokio::time::Instant::now();
//! for _ in 0..5 {
//!     calls.acquire("account-a").await;
//! }
//! assert_eq!(start.elapsed(), Duration::from_secs(3));
//! assert!(calls.try_acquire("account-b").is_ok()); // It has a budget of its own.
//! # Ok(()) }
//! ```

mod budget;
mod error;
mod future;
#[cfg(test)]
mod models;
mod request;
mod series;
mod status;
mod table;

use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use self::budget::Budget;
pub use self::error::{Overweight, ThrottleError, Throttled};
pub use self::future::AcquireBudgets;
use self::request::{Charges, Request, passes_at_once};
pub use self::status::BudgetStatus;
use self::table::{BudgetTable, shard_of};
use crate::collections::key_arg::{ByValue, KeyArg};
use crate::explain::text::cut;
use crate::wait_queue::Deferred;
use crate::{ConfigError, Rate};

/// A budget of requests for each key: an operation group, a VM, a subscription. Clones share it.
///
/// Every key has its own budget, at the default [`Rate`] or at [one of its own](Self::set_rate).
///
/// ```
/// use std::time::Duration;
/// use keylane::{Rate, Throttle};
///
/// #[derive(Clone, PartialEq, Eq, Hash)]
/// enum Scope { Vm(u32), Subscription }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let minute = Duration::from_secs(60);
/// let writes = Throttle::new(Rate::bucket(4, minute, 12))?;
/// writes.set_rate(Scope::Subscription, Rate::bucket(500, minute, 1500))?;
///
/// for _ in 0..12 {
///     writes.acquire_all([(Scope::Vm(7), 1), (Scope::Subscription, 1)]).await?;
/// }
/// let refusal = writes.try_acquire(Scope::Vm(7)).unwrap_err();
/// assert_eq!(refusal.wait(), Duration::from_secs(15));
///
/// // The backend answered 429, with a Retry-After of 30 seconds.
/// writes.pause(Scope::Subscription, Duration::from_secs(30));
/// # Ok(()) }
/// ```
///
/// A wait ends on tokio's timer, which counts in milliseconds. For waiters to reach the whole of a
/// fast rate, give a bucket a `burst` that holds a few milliseconds of its refill.
///
/// # Fairness
///
/// Each key serves its waiters in order, so light requests do not starve a heavy one, and a `try_`
/// form never overtakes a waiter that could go on. Outside a queue's handler that order is first
/// in, first out. As with tokio's locks, poll or drop a future that has begun to wait, since those
/// behind it wait for it. The async forms take part in tokio's cooperative budget, and keep their
/// place if they have to yield.
///
/// # In a queue's handler
///
/// Wait through `step_aside(throttle.acquire(key))`, which takes no worker and keeps the handler's
/// place. Do not requeue after a refused `try_`: a refusal keeps no place, so all the refused keys run
/// again for each token, and a heavy one never passes beside light ones.
///
/// - **The queue's order holds.** Waiters go by their run's [`Priority`](crate::Priority), with its
///   bound on being passed over, then by their tenant's share, then by age. Each key shares its
///   budget by itself, so a quiet tenant waits about one round of the others. Callers outside a run
///   count as one tenant, at `Normal`. A run whose priority an add raises goes where a new key of
///   that priority would.
/// - **No budget is kept for a run that cannot go on.** While the first waiter has no worker, the
///   next one that can go on passes, and the first keeps its place. Once it has a worker, it keeps
///   that until its next token, so that a busy queue does not lose every token to an idle one.
/// - **No run passes while its queue is paused**, and in an adaptive queue's outage only its probes do.
///   Other queues go on meanwhile. The `try_` forms are not held back.
/// - A run that has passed is about to make a call, so `close` lets it finish.
///
/// # Memory
///
/// A key is idle when its budget is full and it has no waiter, pause or rate of its own. Idle keys
/// leave with no background task: about once a second, a call for any key also sweeps them out. A
/// large throttle spreads that over up to 32 calls, and sweeps less often while its keys stay busy.
/// A throttle that nobody calls keeps what it has.
///
/// # Panics
///
/// A request that has to wait needs a tokio runtime with its timer enabled, and panics without one.
pub struct Throttle<K> {
    shards: Arc<BudgetTable<K>>,
}

impl<K> Throttle<K> {
    /// A throttle that gives each key this rate.
    ///
    /// # Errors
    ///
    /// If the rate has a zero in it.
    pub fn new(rate: Rate) -> Result<Self, ConfigError> {
        rate.validate()?;
        Ok(Self { shards: Arc::new(BudgetTable::new(None, rate)) })
    }

    /// As [`new`](Self::new), with a name for [`explain`](Self::explain) and for metrics.
    ///
    /// With the feature `metrics`, it reports these with the label `name`. Install the recorder
    /// first. No series names a key, and throttles of one name add up.
    ///
    /// | Series | Value |
    /// |---|---|
    /// | `keylane_throttle_requests_total` | Requests by `result`: `passed`, or `refused` by a `try_` form |
    /// | `keylane_throttle_pauses_total` | Calls of [`pause`](Self::pause), with or without a burst |
    /// | `keylane_throttle_waiters` | The requests that are waiting |
    /// | `keylane_throttle_wait_seconds` | A histogram of the waits of those that had to wait |
    ///
    /// # Errors
    ///
    /// As for `new`.
    pub fn named(name: &str, rate: Rate) -> Result<Self, ConfigError> {
        rate.validate()?;
        Ok(Self { shards: Arc::new(BudgetTable::new(Some(name), rate)) })
    }

    /// Changes the rate of every key that has none of its own, as [`set_rate`](Self::set_rate)
    /// does for one.
    ///
    /// # Errors
    ///
    /// If the rate has a zero in it. Nothing changes then.
    pub fn set_default_rate(&self, rate: Rate) -> Result<(), ConfigError> {
        rate.validate()?;
        self.shards.set_default(rate);
        Ok(())
    }

    /// How many keys are not idle. It visits every key, and frees the idle ones as it goes.
    pub fn len(&self) -> usize {
        self.shards.sweep_all()
    }

    /// Whether every key is idle. It costs as much as [`len`](Self::len).
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Panics if an internal invariant is broken.
    #[cfg(feature = "test-hooks")]
    #[doc(hidden)]
    pub fn check_invariants(&self) {
        self.shards.check_invariants();
    }
}

impl<K: Hash + Eq + Clone> Throttle<K> {
    /// Waits until the key has room for one request, and charges it.
    ///
    /// # Cancel safety
    ///
    /// It charges only as it returns, so cancelling loses the place in the wait queue and nothing else.
    pub async fn acquire(&self, key: K) {
        if !passes_at_once(&self.shards, || self.try_one(&key).is_ok()) {
            self.wait(key, 1).await.expect("every valid rate admits a weight of 1");
        }
    }

    /// As [`acquire`](Self::acquire), for a request that counts as `weight` requests.
    ///
    /// A weight of 0 waits its turn and charges nothing.
    ///
    /// # Errors
    ///
    /// If the weight is more than the key's rate admits at once, also when the rate is lowered
    /// during the wait.
    pub async fn acquire_many(&self, key: K, weight: u32) -> Result<(), Overweight> {
        // Most requests pass at once, and so allocate nothing.
        if passes_at_once(&self.shards, || self.try_weighted(&key, weight).is_ok()) {
            return Ok(());
        }
        self.wait(key, weight).await
    }

    /// For a request that has failed to pass at once.
    #[cold]
    fn wait(&self, key: K, weight: u32) -> AcquireBudgets<'_, K> {
        let mut request = Request::new(Charges::new(&self.shards, [(key, weight)]));
        request.has_tried = true;
        AcquireBudgets { request: Some(request) }
    }

    /// Waits until all the keys have room at the same moment, and charges each its weight.
    ///
    /// The keys are collected at the call. The weights of a repeated key add up.
    ///
    /// # Fairness
    ///
    /// **Name the narrowest key first**: the VM, then its subscription. The request keeps its place
    /// at its earlier keys while it waits for a later one, but holds up nobody at a later key while
    /// it waits for an earlier one. It has one rank at all of them, so no order can deadlock or starve.
    /// A run that is behind others at a later key lets other runs use its earlier keys until its turn.
    ///
    /// # Cancel safety
    ///
    /// It charges only as it returns, so cancelling loses the places in the wait queue and nothing
    /// else.
    ///
    /// # Errors
    ///
    /// If a weight is more than its key's rate admits at once. No key is charged then.
    pub fn acquire_all(
        &self,
        charges: impl IntoIterator<Item = (K, u32)>,
    ) -> AcquireBudgets<'_, K> {
        AcquireBudgets { request: Some(Request::new(Charges::new(&self.shards, charges))) }
    }

    /// Charges each key its weight if all have room now, and otherwise none.
    ///
    /// The weights of a repeated key add up.
    ///
    /// # Errors
    ///
    /// The longest wait among the keys, or that a weight can never pass.
    pub fn try_acquire_all(
        &self,
        charges: impl IntoIterator<Item = (K, u32)>,
    ) -> Result<(), ThrottleError> {
        self.shards.series.count(Charges::new(&self.shards, charges).try_pass())
    }
}

impl<K: Hash + Eq> Throttle<K> {
    /// Charges one request if the key has room for it now.
    ///
    /// # Errors
    ///
    /// How long to wait, if the budget is spent, the key is paused or others are waiting.
    #[inline]
    pub fn try_acquire(&self, key: K) -> Result<(), Throttled> {
        self.shards.series.count(self.try_one(ByValue(key)))
    }

    /// As [`try_acquire`](Self::try_acquire), but it copies the key only if it is not yet known.
    ///
    /// # Errors
    ///
    /// As for `try_acquire`.
    #[inline]
    pub fn try_acquire_ref<Q>(&self, key: &Q) -> Result<(), Throttled>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        self.shards.series.count(self.try_one(key))
    }

    /// As [`try_acquire`](Self::try_acquire), for a request that counts as `weight` requests.
    ///
    /// # Errors
    ///
    /// How long to wait, or that the weight can never pass.
    pub fn try_acquire_many(&self, key: K, weight: u32) -> Result<(), ThrottleError> {
        self.shards.series.count(self.try_weighted(ByValue(key), weight))
    }

    #[inline]
    fn try_one(&self, key: impl KeyArg<K>) -> Result<(), Throttled> {
        self.shards.with_budget(key, |budget, default, now| budget.try_charge(default, 1, now))
    }

    fn try_weighted(&self, key: impl KeyArg<K>, weight: u32) -> Result<(), ThrottleError> {
        self.shards.with_budget(key, |budget, default, now| {
            budget.check_weight(default, weight.into())?;
            Ok(budget.try_charge(default, weight, now)?)
        })
    }

    /// Lets nothing pass for this key until `retry_after` is over, as a 429 asks.
    ///
    /// It holds those already waiting too. A pause never shortens an earlier one, and the budget
    /// refills meanwhile, so a burst may follow it. The call that the backend refused stays charged.
    pub fn pause(&self, key: K, retry_after: Duration) {
        self.shards.series.pauses.count();
        self.shards
            .with_budget(ByValue(key), |budget, _, now| budget.pause(now.after(retry_after)));
    }

    /// As [`pause`](Self::pause), but one request passes when it ends, and the others follow at the
    /// key's average rate. The burst comes back as far as they leave that rate unused.
    ///
    /// This suits a 429 that many callers are waiting behind.
    pub fn pause_without_burst(&self, key: K, retry_after: Duration) {
        self.shards.series.pauses.count();
        let mut deferred = Deferred::default();
        self.shards.with_budget(ByValue(key), |budget, default, now| {
            budget.pause_without_burst(default, now.after(retry_after), &mut deferred);
        });
    }

    /// Sets how many requests the key has left, as a header such as `X-RateLimit-Remaining` says.
    ///
    /// It lowers the budget or raises it, up to the rate's burst, and the budget refills from
    /// there. A pause still holds. The server's count is older than your calls in flight, so take
    /// those off first.
    pub fn set_remaining(&self, key: K, remaining: u32) {
        let mut deferred = Deferred::default();
        self.shards.with_budget(ByValue(key), |budget, default, now| {
            budget.set_left(default, remaining, now, &mut deferred);
        });
    }

    /// Ends the key's pause early.
    pub fn resume(&self, key: K) {
        let mut deferred = Deferred::default();
        self.shards.with_budget(ByValue(key), |budget, default, now| {
            budget.resume(default, now, &mut deferred)
        });
    }

    /// Gives the key a rate of its own, which stays until [`reset_rate`](Self::reset_rate).
    ///
    /// A key whose budget is full starts the new rate full. Any other gets no fresh burst: under a
    /// bucket it has what it had left, up to the new `burst`, and under a window what it has spent
    /// still counts. A key that is full only because its burst was lowered gets none either, until
    /// the old budget would have refilled. Waiters keep their places and go on at the new rate.
    ///
    /// # Errors
    ///
    /// If the rate has a zero in it. Nothing changes then.
    pub fn set_rate(&self, key: K, rate: Rate) -> Result<(), ConfigError> {
        rate.validate()?;
        self.set_own_rate(key, Some(rate));
        Ok(())
    }

    /// Puts the key back on the default rate, with no fresh burst, and lets it leave when idle.
    pub fn reset_rate(&self, key: K) {
        self.set_own_rate(key, None);
    }

    fn set_own_rate(&self, key: K, rate: Option<Rate>) {
        let mut deferred = Deferred::default();
        self.shards.with_budget(ByValue(key), |budget, default, now| {
            budget.set_own_rate(default, rate, now, &mut deferred);
        });
    }

    /// The key's own rate, or else the default.
    pub fn rate<Q>(&self, key: &Q) -> Rate
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.shards.hasher.hash_one(key);
        let shard = self.shards.lock(shard_of(hash));
        let known = shard.budgets.find(hash, key);
        known.map_or(shard.default, |at| *shard.budgets[at].rate(&shard.default))
    }

    /// What is left of the key's budget, how many wait for it, and any pause. It charges nothing.
    ///
    /// ```
    /// use std::time::Duration;
    /// use keylane::{Rate, Throttle};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), keylane::ConfigError> {
    /// let writes = Throttle::named("writes", Rate::bucket(4, Duration::from_secs(60), 12))?;
    /// writes.acquire("vm-1").await;
    /// writes.pause("vm-1", Duration::from_secs(30));
    /// assert_eq!(
    ///     writes.explain("vm-1").to_string(),
    ///     r#"11 of 12 left in the throttle "writes", paused for 30s, 0 waiting, a newcomer would wait 30s"#,
    /// );
    /// # Ok(()) }
    /// ```
    pub fn explain<Q>(&self, key: &Q) -> BudgetStatus
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let (hash, throttle_name) =
            (self.shards.hasher.hash_one(key), self.shards.name.as_deref().map(cut));
        let shard = &mut *self.shards.lock(shard_of(hash));
        let now = self.shards.clock.now();
        let status = match shard.budgets.find(hash, key) {
            Some(at) => shard.budgets[at].status(&shard.default, now),
            None => Budget::new(&shard.default).status(&shard.default, now),
        };
        BudgetStatus { throttle_name, ..status }
    }
}

impl<K> Clone for Throttle<K> {
    fn clone(&self) -> Self {
        Self { shards: Arc::clone(&self.shards) }
    }
}

impl<K> fmt::Debug for Throttle<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let default_rate = self.shards.lock(0).default;
        f.debug_struct("Throttle").field("default_rate", &default_rate).finish_non_exhaustive()
    }
}
