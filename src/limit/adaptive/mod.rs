//! A limit on the calls to each backend, which finds itself.

mod backends;
#[cfg(test)]
mod models;

use std::borrow::Borrow;
use std::fmt;
use std::future::poll_fn;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use self::backends::{Backends, Leftovers};
use crate::collections::addressed_map::Address;
use crate::collections::wait_list::WaiterId;
use crate::context;
use crate::explain::blocker::Blocker;
use crate::pace::adaptive::{Answer, Call};
use crate::sync::Mutex;
use crate::time::{Alarm, Clock, Tick};
use crate::{Adaptive, ConfigError, DefaultHashBuilder, coop};

/// A limit on the calls in flight to each backend, which finds itself by the rule of [`Adaptive`].
///
/// Use it where one controller has several backends, so that a region that is down or slow holds up
/// only its own calls. One that hangs is noticed when its calls time out, so give them a timeout. Each backend starts at 8, within the bounds. Clones are handles to the same
/// limit.
///
/// A backend that has reached its limit or been overloaded is remembered for 10 minutes after its
/// last call, and leaves at some later use of the limit. Any other leaves at once.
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
        bounds.validate()?;
        let (backends, hasher) = (Mutex::new(Backends::new(bounds)), DefaultHashBuilder::default());
        Ok(Self(Arc::new(Shared { backends, hasher, clock: Clock::new() })))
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
    /// The callers for one backend go in the order in which they were first polled. One that is kept
    /// but no longer polled stalls those behind it.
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
        let mut waiter = self.0.step(|backends, now, leftovers| {
            let address = backends.enter(hash, &mut key);
            let place = Some(backends.get(address).line.push_back(None));
            backends.settle(address, now, leftovers);
            Waiter { shared: &self.0, address, place, alarm: Alarm::default() }
        });
        drop(key);
        let permit = poll_fn(|cx| {
            context::poll_wait(cx, || Blocker::Primitive("an adaptive limit"), |cx| waiter.poll(cx))
        })
        .await;
        coop::spend_without_yielding();
        permit
    }

    /// Takes room for one call, if there is some and nobody waits.
    pub fn try_acquire(&self, key: K) -> Option<AdaptivePermit<K>> {
        let (hash, mut key) = (self.0.hasher.hash_one(&key), Some(key));
        let permit = self.0.step(|backends, now, leftovers| {
            let address = backends.enter(hash, &mut key);
            let backend = Some(backends.get(address)).filter(|backend| backend.line.is_empty());
            let call = backend.and_then(|backend| backend.begin(now).ok());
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
        let hash = self.0.hasher.hash_one(key);
        self.0.step(|backends, _, _| backends.limit(hash, key))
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
    place: Option<WaiterId>,
    alarm: Alarm,
}

impl<K> Waiter<'_, K> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<AdaptivePermit<K>> {
        loop {
            let mut waker = Some(cx.waker().clone());
            let begun = self.shared.step(|backends, now, leftovers| {
                let (backend, place) = (backends.get(self.address), self.place.expect("it waits"));
                std::mem::swap(backend.line.get_mut(place).expect("it waits"), &mut waker);
                let is_first = backend.line.front().is_some_and(|(first, _)| first == place);
                let call = if is_first { backend.begin(now) } else { Err(Tick::NEVER) }?;
                self.place = None;
                let own_waker = backend.line.pop_front();
                backends.wake_first(self.address, leftovers);
                Ok((AdaptivePermit::new(self.shared, self.address, call), own_waker))
            });
            match begun {
                Ok((permit, own_waker)) => {
                    drop((waker, own_waker));
                    return Poll::Ready(permit);
                }
                Err(until) => {
                    ready!(self.alarm.poll_until(&self.shared.clock, until, cx));
                }
            }
        }
    }
}

impl<K> Drop for Waiter<'_, K> {
    fn drop(&mut self) {
        let Some(place) = self.place else { return };
        self.shared.step(|backends, now, leftovers| {
            let waker = backends.get(self.address).line.remove(place);
            backends.wake_first(self.address, leftovers);
            backends.settle(self.address, now, leftovers);
            waker
        });
    }
}

/// Room for one call, from [`AdaptiveLimit::acquire`]. Say how the call went as soon as it ends.
///
/// Dropping it counts as [`failed`](Self::failed), unless the call is overdue. Then it is taken to have
/// been cancelled by a timeout, and counts as [`overloaded`](Self::overloaded). A call is overdue after
/// twice the mean time of the backend's successes, or after 1 s if none is remembered.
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
        self.shared.step(|backends, now, leftovers| {
            let tuner = &mut backends.get(self.address).tuner;
            let unsaid =
                if tuner.is_overdue(self.call, now) { Answer::Overloaded } else { Answer::Failed };
            tuner.end(self.call, self.answer.unwrap_or(unsaid), now);
            backends.wake_first(self.address, leftovers);
            backends.settle(self.address, now, leftovers);
        });
    }
}

impl<K> fmt::Debug for AdaptivePermit<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdaptivePermit").finish_non_exhaustive()
    }
}
