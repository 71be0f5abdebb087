//! A limit on the calls to each backend, which finds itself.

mod backends;
#[cfg(test)]
mod models;
mod series;
mod status;

use std::borrow::Borrow;
use std::fmt;
use std::future::poll_fn;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use self::backends::{Backends, Leftovers};
use self::series::Series;
pub use self::status::BackendStatus;
use crate::collections::addressed_map::Address;
use crate::context::{self, CallGate};
use crate::explain::text::cut;
use crate::pace::adaptive::{Answer, Call};
use crate::sync::Mutex;
use crate::time::{Clock, Tick};
use crate::wait_queue::{Attempt, Registration, Step, Wait};
use crate::{Adaptive, ConfigError, DefaultHashBuilder, coop};

/// A limit on the calls in flight to each backend, which finds itself by the rule of [`Adaptive`].
///
/// Use it where one controller has several backends, so that a region that is down or slow holds up
/// only its own calls. One that hangs is noticed when its calls time out, so give them a timeout, and
/// [say which succeed](AdaptivePermit). Each backend starts at 8, within the bounds. Clones are
/// handles to the same limit.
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
    backends: Mutex<Backends<K>>,
    hasher: DefaultHashBuilder,
    clock: Clock,
    name: Option<Arc<str>>,
    series: Series,
}

impl<K> Shared<K> {
    fn step<R>(&self, step: impl FnOnce(&mut Backends<K>, Tick, &mut Leftovers<K>) -> R) -> R {
        let mut leftovers = Leftovers::default();
        let mut backends = self.backends.lock();
        let now = self.clock.now();
        backends.forget_idle(now, &mut leftovers);
        let result = step(&mut backends, now, &mut leftovers);
        // A panic in the leftovers drops the result, whose destructor may need the mutex.
        drop(backends);
        drop(leftovers);
        result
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
    /// | `keylane_adaptive_waiters` | The callers in line |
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
        Ok(Self(Arc::new(Shared {
            backends: Mutex::new(Backends::new(bounds, name)),
            hasher: DefaultHashBuilder::default(),
            clock: Clock::new(),
            name: name.map(Arc::from),
            series: Series::new(name),
        })))
    }

    /// How many backends are in use or remembered.
    pub fn len(&self) -> usize {
        self.0.step(|backends, _, _| backends.len())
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
    /// Cancelling loses only the place in line.
    ///
    /// # Panics
    ///
    /// If it has to wait out an outage outside a tokio runtime with timers enabled.
    pub async fn acquire(&self, key: K) -> AdaptivePermit<K> {
        let (hash, mut key) = (self.0.hasher.hash_one(&key), Some(key));
        let (is_open, run) = (CallGate::is_open(), context::run_link());
        let first_try = self.0.step(|backends, now, leftovers| {
            let address = backends.enter(hash, &mut key);
            let call = if is_open { backends.try_begin(address, run.as_ref(), now) } else { None };
            if call.is_none() {
                backends.add_waiter(address);
            }
            backends.settle(address, now, leftovers);
            call.map(|call| AdaptivePermit::new(&self.0, address, call)).ok_or_else(|| Waiter {
                shared: &self.0,
                address,
                seat: None,
                is_served: false,
            })
        });
        drop(key);
        let permit = match first_try {
            Ok(permit) => permit,
            Err(mut waiter) => {
                let (clock, mut wait) = (&self.0.clock, Wait::default());
                let _waiting = self.0.series.waits.begin(clock);
                let mut attempt = |attempt: &Attempt<'_>| waiter.begin_or_stand(attempt);
                poll_fn(|cx| wait.poll(cx, ("adaptive limit", &self.0.name), clock, &mut attempt))
                    .await
            }
        };
        context::note_work();
        coop::spend_without_yielding();
        permit
    }

    /// Takes room for one call, if there is some and no waiter could use it. A queue's pause does not
    /// hold it back.
    pub fn try_acquire(&self, key: K) -> Option<AdaptivePermit<K>> {
        let (hash, mut key) = (self.0.hasher.hash_one(&key), Some(key));
        let run = context::run_link();
        let permit = self.0.step(|backends, now, leftovers| {
            let address = backends.enter(hash, &mut key);
            let call = backends.try_begin(address, run.as_ref(), now);
            backends.settle(address, now, leftovers);
            call.map(|call| AdaptivePermit::new(&self.0, address, call))
        });
        drop(key);
        permit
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
        BackendStatus { limit_name: self.0.name.as_deref().map(cut), ..self.status(key) }
    }

    fn status<Q>(&self, key: &Q) -> BackendStatus
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.0.hasher.hash_one(key);
        self.0.step(|backends, now, _| backends.status(hash, key, now))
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

/// Takes its room only when it is polled, so that the time of a call holds no wait for a worker.
struct Waiter<'a, K> {
    shared: &'a Arc<Shared<K>>,
    address: Address,
    seat: Option<Registration>,
    is_served: bool,
}

impl<K> Waiter<'_, K> {
    fn begin_or_stand(&mut self, attempt: &Attempt<'_>) -> Step<AdaptivePermit<K>> {
        let mut waker = Some(attempt.waker.clone());
        let Self { shared, address, seat, is_served } = self;
        shared.step(|backends, now, leftovers| {
            let step =
                backends.begin_or_stand(*address, seat, (attempt, &mut waker), now, leftovers);
            step.map(|call| {
                *is_served = true;
                AdaptivePermit::new(shared, *address, call)
            })
        })
    }
}

impl<K> Drop for Waiter<'_, K> {
    fn drop(&mut self) {
        if !self.is_served {
            self.shared.step(|backends, now, leftovers| {
                backends.cancel(self.address, self.seat.as_ref(), now, leftovers);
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
    shared: Arc<Shared<K>>,
    address: Address,
    call: Call,
    answer: Option<Answer>,
}

impl<K> AdaptivePermit<K> {
    fn new(shared: &Arc<Shared<K>>, address: Address, call: Call) -> Self {
        Self { shared: shared.clone(), address, call, answer: None }
    }

    /// The backend served the call.
    pub fn succeeded(mut self) {
        self.answer = Some(Answer::Served);
    }

    /// The call failed for a reason other than the backend's load, however long it took.
    pub fn failed(mut self) {
        self.answer = Some(Answer::Failed);
    }

    /// The backend refused the call for its load, is away, or did not answer in time.
    pub fn overloaded(mut self) {
        self.answer = Some(Answer::Overloaded);
    }
}

impl<K> Drop for AdaptivePermit<K> {
    fn drop(&mut self) {
        let answer = self.shared.step(|backends, now, leftovers| {
            backends.end(self.address, (self.call, self.answer), now, leftovers)
        });
        self.shared.series.count(answer);
    }
}

impl<K> fmt::Debug for AdaptivePermit<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdaptivePermit").finish_non_exhaustive()
    }
}
