//! A limit on the calls to each backend, which finds itself.
//!
//! Each `backend` has a tuner, which decides its limit, and a wait queue. The `backends` are spread over
//! `shard`s by the hash of their keys. Nothing is handed to a waiter: it takes its room when it is polled.
//!
//! Invariants:
//!
//! - A backend exists while it has a call or a waiter, so the address in a permit or a waiter is valid.
//! - The gauges are the sum of what the backends have reported. Both change under the shard's mutex.
//! - A thread holds one shard's mutex at a time, and takes a wait queue's inside it. Waking, and dropping
//!   a key, wait until both are released.
//!
//! No task cleans up. An acquisition removes the expired backends of its own shard, and about once a
//! second those of all shards.

mod backend;
mod backends;
mod common;
#[cfg(test)]
mod models;
mod series;
mod shard;
mod status;

use std::borrow::Borrow;
use std::fmt;
use std::future::poll_fn;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use self::backends::{Caller, Leftovers};
use self::common::Common;
use self::shard::Shard;
pub use self::status::BackendStatus;
use crate::collections::addressed_map::Address;
use crate::context::{self, CallGate};
use crate::explain::text::cut;
use crate::pace::adaptive::{Answer, Call};
use crate::wait_queue::{Attempt, Registration, Step, Wait};
use crate::{Adaptive, ConfigError, DefaultHashBuilder, coop};

/// Loom explores every order of taking them, and two are enough for an order to matter.
const SHARDS: usize = if cfg!(test) { 2 } else { 64 };

/// A limit on the calls in flight to each backend, which finds itself by the rule of [`Adaptive`].
///
/// Use it where one controller has several backends, so that a region that is down or slow holds up
/// only its own calls. One that hangs is noticed when its calls time out, so give them a timeout, and
/// [say which succeed](AdaptivePermit). Each backend starts at 8, within the bounds. Clones are
/// handles to the same limit.
///
/// A call keeps its run's worker, so a queue with the default concurrency of 8 never makes more than 8
/// calls at once. Set its `concurrency` to as many as all backends together may get.
///
/// A backend that has reached its limit, been overloaded or seemed to hang is remembered for 10 minutes
/// after its last call, and leaves at some later use of the limit. Any other leaves at once.
///
/// # Examples
///
/// ```
/// use keylane::{Action, Adaptive, AdaptiveLimit, step_aside};
///
/// # async fn create_vm(_region: &str) -> u16 { 201 }
/// async fn reconcile(region: &'static str, regions: &AdaptiveLimit<&'static str>) -> Action {
///     let permit = step_aside(regions.acquire(region)).await;
///     match create_vm(region).await {
///         200..300 => {
///             permit.succeeded();
///             Action::done()
///         }
///         429 | 503 => {
///             permit.overloaded();
///             // Not `Action::overloaded`: the queue's other backends are well.
///             Action::retry()
///         }
///         _ => {
///             permit.failed();
///             Action::retry()
///         }
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), keylane::ConfigError> {
/// let regions = AdaptiveLimit::new(Adaptive::between(1, 512))?;
/// assert_eq!(reconcile("west", &regions).await.outcome(), keylane::Outcome::Done);
/// # Ok(())
/// # }
/// ```
pub struct AdaptiveLimit<K>(Arc<Shared<K>>);

struct Shared<K> {
    shards: [Arc<Shard<K>>; SHARDS],
    hasher: DefaultHashBuilder,
    common: Arc<Common>,
}

impl<K> Shared<K> {
    /// Uses the middle of the hash, since the table within the shard uses both ends.
    #[inline]
    fn shard(&self, hash: u64) -> &Arc<Shard<K>> {
        &self.shards[(hash >> 32) as usize % SHARDS]
    }

    /// Removes the expired backends of every shard, and counts the rest.
    #[cold]
    fn sweep(&self) -> usize {
        let sweep = |shard: &Arc<Shard<K>>| {
            shard.step(|backends, now, _| {
                backends.note_sweep(now);
                backends.len()
            })
        };
        self.shards.iter().map(sweep).sum()
    }

    /// Begins a call if there is room and the caller `may_call`. Otherwise it fills `waiter`, if there is one.
    #[inline(always)]
    fn try_begin<'a>(
        &'a self,
        key: K,
        may_call: bool,
        waiter: Option<&mut Option<Waiter<'a, K>>>,
    ) -> Option<AdaptivePermit<K>>
    where
        K: Hash + Eq,
    {
        let (hash, mut key) = (self.hasher.hash_one(&key), Some(key));
        let (shard, run) = (self.shard(hash), context::run_link());
        let (caller, mut leftovers) =
            (Caller { may_call, will_wait: waiter.is_some() }, Leftovers::default());
        let (mut backends, now) = shard.lock(&mut leftovers);
        let (address, call) =
            backends.try_begin((hash, &mut key), run.as_ref(), caller, now, &mut leftovers);
        let is_sweep_due = backends.is_sweep_due(now);
        drop(backends);

        // The permit or the waiter is made before any key is dropped, so that a panic there frees the room.
        let permit = call.map(|call| AdaptivePermit::new(shard, address, call));
        if let Some(waiter) = waiter.filter(|_| call.is_none()) {
            *waiter = Some(Waiter { shard, address, registration: None, is_served: false });
        }
        drop(leftovers);
        drop(key);
        if is_sweep_due {
            self.sweep();
        }
        permit
    }
}

impl<K> AdaptiveLimit<K> {
    /// A limit with no backends yet.
    ///
    /// # Errors
    ///
    /// If a bound is zero, or they are in the wrong order.
    pub fn new(bounds: Adaptive) -> Result<Self, ConfigError> {
        Self::with_name(None, bounds)
    }

    /// As [`new`](Self::new), with a name for [`explain`](Self::explain) and for metrics.
    ///
    /// With the feature `metrics`, it reports these with the label `name`. Install the recorder first. No
    /// series names a backend. Limits of one name add up, and each takes its part away when it is gone.
    ///
    /// | Series | Value |
    /// |---|---|
    /// | `keylane_adaptive_limit` | The sum of the limits of the backends that are in use or remembered |
    /// | `keylane_adaptive_in_flight` | The permits that are held |
    /// | `keylane_adaptive_outages` | The backends that seem to be away |
    /// | `keylane_adaptive_calls_total` | Calls by `result`: `succeeded`, `failed` or `overloaded` |
    /// | `keylane_adaptive_waiters` | The callers that are waiting |
    /// | `keylane_adaptive_wait_seconds` | A histogram of the waits of those that had to wait |
    ///
    /// # Errors
    ///
    /// As for `new`.
    pub fn named(name: &str, bounds: Adaptive) -> Result<Self, ConfigError> {
        Self::with_name(Some(name), bounds)
    }

    fn with_name(name: Option<&str>, bounds: Adaptive) -> Result<Self, ConfigError> {
        bounds.validate()?;
        let common = Arc::new(Common::new(bounds, name));
        let shards = std::array::from_fn(|_| Arc::new(Shard::new(&common)));
        Ok(Self(Arc::new(Shared { shards, hasher: DefaultHashBuilder::default(), common })))
    }

    /// How many backends are in use or remembered.
    pub fn len(&self) -> usize {
        self.0.sweep()
    }

    /// Whether no backend is in use or remembered.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<K: Hash + Eq> AdaptiveLimit<K> {
    /// Waits for room for one call to the backend `key`. Make the call at once, since its time counts
    /// from here. In a queue's handler, wrap this in `step_aside`.
    ///
    /// # Fairness
    ///
    /// The callers for one backend go in their queues' order, and obey their queues' pauses, just as
    /// [at a throttle](crate::Throttle#in-a-queues-handler). Outside a handler they go in the order in
    /// which they were first polled. One that is kept but no longer polled stalls those behind it.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses only the place in the wait queue.
    ///
    /// # Panics
    ///
    /// If it has to wait out an outage or a quota outside a tokio runtime with timers enabled.
    pub async fn acquire(&self, key: K) -> AdaptivePermit<K> {
        // The wait is boxed, so that the future of a call that need not wait is small and cheap to move.
        let waiting = {
            let mut waiter = None;
            if let Some(permit) = self.0.try_begin(key, CallGate::is_open(), Some(&mut waiter)) {
                note_progress();
                return permit;
            }
            Box::pin(waiter.expect("it has no permit").wait(&self.0.common))
        };
        let permit = waiting.await;
        note_progress();
        permit
    }

    /// Takes room for one call, if there is some and no waiter could use it. A queue's pause does not
    /// hold it back.
    pub fn try_acquire(&self, key: K) -> Option<AdaptivePermit<K>> {
        self.0.try_begin(key, true, None)
    }

    /// How many calls to the backend `key` may be in flight now.
    pub fn limit<Q>(&self, key: &Q) -> usize
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.status(key).limit
    }

    /// The limit of the backend `key`, its calls and waiters, and whether it is overloaded or away.
    pub fn explain<Q>(&self, key: &Q) -> BackendStatus
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        BackendStatus { limit_name: self.0.common.name.as_deref().map(cut), ..self.status(key) }
    }

    fn status<Q>(&self, key: &Q) -> BackendStatus
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.0.hasher.hash_one(key);
        self.0.shard(hash).step(|backends, now, _| backends.status(hash, key, now))
    }
}

impl<K> Clone for AdaptiveLimit<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K> fmt::Debug for AdaptiveLimit<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdaptiveLimit").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// Tells the caller's queue and tokio that it has got a permit.
#[inline]
fn note_progress() {
    context::note_work();
    coop::spend_without_yielding();
}

/// Takes its room only when it is polled, so that the time of a call holds no wait for a worker.
struct Waiter<'a, K> {
    shard: &'a Arc<Shard<K>>,
    address: Address,
    registration: Option<Registration>,
    is_served: bool,
}

impl<K> Waiter<'_, K> {
    async fn wait(mut self, common: &Common) -> AdaptivePermit<K> {
        let Common { clock, name, series, .. } = common;
        let _waiting = series.waits.begin(clock);
        let mut wait = Wait::default();
        let mut attempt = |attempt: &Attempt<'_>| self.begin_or_wait(attempt);
        poll_fn(|cx| wait.poll(cx, ("adaptive limit", name), clock, &mut attempt)).await
    }

    fn begin_or_wait(&mut self, attempt: &Attempt<'_>) -> Step<AdaptivePermit<K>> {
        let mut waker = Some(attempt.waker.clone());
        let Self { shard, address, registration, is_served } = self;
        shard.step(|backends, now, leftovers| {
            let step = backends.begin_or_wait(
                *address,
                registration,
                (attempt, &mut waker),
                now,
                leftovers,
            );
            step.map(|call| {
                *is_served = true;
                AdaptivePermit::new(shard, *address, call)
            })
        })
    }
}

impl<K> Drop for Waiter<'_, K> {
    fn drop(&mut self) {
        if !self.is_served {
            self.shard.step(|backends, now, leftovers| {
                backends.cancel(self.address, self.registration.as_ref(), now, leftovers);
            });
        }
    }
}

/// Room for one call, from [`AdaptiveLimit::acquire`]. Say how the call went as soon as it ends: the
/// limit rises only by what [`succeeded`](Self::succeeded).
///
/// Dropping it counts as [`failed`](Self::failed), which does not lower the limit. The exception is a
/// backend that has begun to hang, so that timeouts cancel its calls. Once more than 8 overdue permits
/// have been dropped since its last success, each counts as [`overloaded`](Self::overloaded). A call is
/// overdue after twice the mean time of the backend's successes, or after 1 s if only other backends
/// have had any. Until the limit has heard of one success, none is: its callers may just not say.
#[must_use = "the room is freed at once if the permit is dropped"]
pub struct AdaptivePermit<K> {
    /// `None` once the call has ended.
    shard: Option<Arc<Shard<K>>>,
    address: Address,
    call: Call,
}

impl<K> AdaptivePermit<K> {
    #[inline]
    fn new(shard: &Arc<Shard<K>>, address: Address, call: Call) -> Self {
        Self { shard: Some(shard.clone()), address, call }
    }

    #[inline]
    fn end(&mut self, answer: Option<Answer>) {
        if let Some(shard) = self.shard.take() {
            shard.end_call(self.address, self.call, answer);
        }
    }

    /// The backend served the call.
    pub fn succeeded(mut self) {
        self.end(Some(Answer::ServedCall));
    }

    /// The call failed for a reason other than the backend's load, however long it took.
    pub fn failed(mut self) {
        self.end(Some(Answer::Failed));
    }

    /// The backend refused the call for its load, is away, or did not answer in time.
    pub fn overloaded(mut self) {
        self.end(Some(Answer::Overloaded));
    }
}

impl<K> Drop for AdaptivePermit<K> {
    fn drop(&mut self) {
        self.end(None);
    }
}

impl<K> fmt::Debug for AdaptivePermit<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdaptivePermit").finish_non_exhaustive()
    }
}
