//! One call for each key, shared by the callers that overlap.

mod caller;
mod owned;
mod shared;

use std::borrow::Borrow;
use std::convert::identity;
use std::fmt;
use std::future::poll_fn;
use std::hash::{BuildHasher, Hash};
use std::pin::pin;
use std::sync::Arc;
use std::task::Waker;

use self::caller::{Caller, Join};
use self::shared::Flights;
use super::lane::LaneInfo;
use crate::DefaultHashBuilder;
use crate::collections::key_arg::{ByValue, KeyArg};
use crate::context::Call;
use crate::coop::Yield;

/// Lets callers that overlap share one call for each key.
///
/// The first caller for a key makes the call, in its own task. Those who come before it has ended
/// wait, and get clones of its result, so put a large result in an [`Arc`]. Nothing is cached and
/// nothing is spawned: the next caller makes a new call. It runs on any executor, and a key takes
/// memory only during a call. To share it among threads, `V` has to be `Send` and `Sync`.
///
/// **A shared result may be older than your request**, by as much as the call takes. Where a read
/// has to see your own write, [`forget`](Self::forget) the key after the write.
///
/// # Cancel safety
///
/// If the caller that makes the call is dropped, the call is dropped with it. The caller that has
/// waited longest then makes its own, and the others share that, so a key never has two calls at
/// once. If that caller is dropped too, the newest is next, and so on by turns: neither callers that
/// are about to time out nor a stream of impatient ones can keep a key from ever getting a result.
///
/// **Put a timeout inside the call**, where it ends the call for all who share it. Callers whose own
/// timeouts are all shorter than the call never get a result, and a caller that is kept but no longer
/// polled stalls its key. A call that borrows nothing can outlive such callers: see [`run_owned`](Self::run_owned).
///
/// # Panics
///
/// A call that asks for its own key, directly or through calls for other keys, panics instead of waiting
/// for itself. A call holds its key like a lock, so if calls ask for other keys, always nest them in
/// the same order, or two tasks can deadlock.
///
/// A panic in the call reaches only the caller that made it, and the next makes its own. What
/// [`KeyedMutex`](crate::KeyedMutex) says of keys that panic holds here. A result's `Clone` and `Drop`
/// may panic, or use the `SingleFlight`.
///
/// # Examples
///
/// ```
/// use keylane::SingleFlight;
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() {
/// let calls = std::cell::Cell::new(0);
/// let fetch_status = async || {
///     calls.set(calls.get() + 1);
///     tokio::time::sleep(std::time::Duration::from_secs(1)).await;
///     "running"
/// };
///
/// let statuses = SingleFlight::new();
/// let both = tokio::join!(statuses.run("vm-1", fetch_status()), statuses.run("vm-1", fetch_status()));
/// assert_eq!((both, calls.get()), (("running", "running"), 1));
/// # }
/// ```
///
/// In a queue's handler, write `step_aside(statuses.run(vm, call))`. Those who share a call then lend their
/// workers. The caller that makes it keeps its own, so the call counts against the queue's concurrency and
/// timeout like any other.
pub struct SingleFlight<K, V, S = DefaultHashBuilder> {
    flights: Flights<K, V, S>,
}

impl<K, V> SingleFlight<K, V> {
    /// Creates one with no calls.
    pub fn new() -> Self {
        Self::default()
    }
}

impl<K, V, S> SingleFlight<K, V, S> {
    /// Creates one that hashes its keys with `hasher`.
    pub fn with_hasher(hasher: S) -> Self {
        Self { flights: Flights::new(1, hasher) }
    }

    /// How many calls there are. While other threads are at work, this is an estimate.
    pub fn len(&self) -> usize {
        self.flights.len()
    }

    /// Whether no key has a call.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Every key that has a call, in no particular order. The caller that makes it is the one
    /// holder, and those who will share it are the waiters.
    pub fn lanes(&self) -> Vec<LaneInfo<K>>
    where
        K: Clone,
    {
        self.flights.lanes()
    }

    #[cfg(feature = "test-hooks")]
    #[doc(hidden)]
    pub fn check_invariants(&self)
    where
        K: Eq,
    {
        self.flights.check_invariants();
    }
}

impl<K: Hash + Eq, V: Clone, S: BuildHasher> SingleFlight<K, V, S> {
    /// Returns the result of the call that `key` has at the first poll, or else awaits `call`.
    ///
    /// A `call` that is not needed is dropped without a poll. So it must do nothing until it is
    /// polled, as an `async` block or function does, and unlike `tokio::spawn(..)`. It is kept
    /// until the shared call has ended, so it must not own a guard that another's call needs.
    pub fn run(&self, key: K, call: impl Future<Output = V>) -> impl Future<Output = V> {
        self.share_or_call(ByValue(key), call, identity)
    }

    /// As [`run`](Self::run), for a borrowed key, which is copied only if it has no call.
    pub fn run_ref<Q>(&self, key: &Q, call: impl Future<Output = V>) -> impl Future<Output = V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.share_or_call(key, call, identity)
    }

    /// As [`run`](Self::run), but the call belongs to the key, and not to the caller that began it.
    ///
    /// It goes on while anybody waits for it, even if that caller has been dropped or is no longer polled,
    /// and is dropped when the last has left. Nothing is spawned: those who wait poll it, so each of its
    /// wake-ups wakes them all. In a queue's handlers it is the work of one of them, who keeps its worker for it.
    ///
    /// Callers that keep coming keep a call alive, so put a timeout inside it. A queue's
    /// [`timeout`](crate::WorkQueueBuilder::timeout) ends it too, once the caller that began it has timed out or left.
    /// The first of the others to be polled then makes its own, so a caller that is no longer polled holds up nobody.
    ///
    /// # Panics
    ///
    /// If this caller's own `call` does, whoever was polling it. The others then go on with one of theirs.
    ///
    /// # Examples
    ///
    /// ```
    /// use std::time::Duration;
    /// use keylane::SingleFlight;
    /// use tokio::time::{Instant, sleep, timeout};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() {
    /// let (images, start) = (SingleFlight::new(), Instant::now());
    /// let pull = || images.run_owned("debian", sleep(Duration::from_secs(60)));
    ///
    /// // The first caller gives up after 50 s, and the pull does not start again.
    /// let (first, ()) = tokio::join!(timeout(Duration::from_secs(50), pull()), pull());
    /// assert!(first.is_err());
    /// assert_eq!(start.elapsed(), Duration::from_secs(60));
    /// # }
    /// ```
    pub async fn run_owned(&self, key: K, call: impl Future<Output = V> + Send + 'static) -> V {
        // It yields for tokio's budget only at the end. A leader that yielded could be dropped before its call
        // belongs to the key, and would pass the lane to a waiter that may no longer be polled.
        let mut caller = Caller::join(&self.flights, ByValue(key), Waker::noop());
        poll_fn(|cx| caller.poll_follower(cx)).await;
        if caller.shared().is_none() {
            caller.detach_call(Box::pin(call));
            poll_fn(|cx| caller.poll_follower(cx)).await;
        }
        let mut budget = Yield::default();
        poll_fn(|cx| budget.spend(cx)).await;
        caller.shared().expect("a caller's own call ends in a result or in a panic").clone()
    }

    /// Lets the next caller for `key` make a new call, such as after a write that the present one may have missed.
    /// Those who already share the present call keep it, so the key can have several calls at once.
    pub fn forget<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.flights.hasher.hash_one(key);
        let mut shard = self.flights.shard(hash);
        if let Some((address, _)) = shard.find(hash, |it| it.borrow() == key) {
            shard.hide(address);
        }
    }

    /// Its callers are no `async fn`s, since each of those would make room for `call` once more.
    async fn share_or_call<T>(
        &self,
        key: impl KeyArg<K>,
        call: impl Future<Output = T>,
        to_result: impl FnOnce(T) -> V,
    ) -> V {
        let caller = Join::new(&self.flights, key).await;
        if let Some(result) = caller.shared() {
            return result.clone();
        }
        // The call moves here, so a cancel drops it before `caller` lets the next one start.
        let output = {
            let (mut call, mut work) = (pin!(call), Call::default());
            poll_fn(|cx| work.poll(cx, |cx| caller.call_id().enter(|| call.as_mut().poll(cx))))
                .await
        };
        let result = to_result(output);
        caller.finish(&result);
        result
    }
}

impl<K: Hash + Eq, T: Clone, E, S: BuildHasher> SingleFlight<K, Result<T, Arc<E>>, S> {
    /// As [`run`](Self::run), for a call whose error cannot be cloned. All who share the call get
    /// the same error, and the next caller tries again.
    ///
    /// # Errors
    ///
    /// If the call that was made fails.
    ///
    /// # Examples
    ///
    /// ```
    /// use std::io;
    /// use std::sync::Arc;
    /// use keylane::SingleFlight;
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let sizes: SingleFlight<&str, Result<u64, Arc<io::Error>>> = SingleFlight::new();
    ///
    /// let size = sizes.run_fallible("disk-7", async { Err(io::ErrorKind::NotFound.into()) }).await;
    /// assert_eq!(size.unwrap_err().kind(), io::ErrorKind::NotFound);
    /// # }
    /// ```
    pub fn run_fallible(
        &self,
        key: K,
        call: impl Future<Output = Result<T, E>>,
    ) -> impl Future<Output = Result<T, Arc<E>>> {
        self.share_or_call(ByValue(key), call, |result| result.map_err(Arc::new))
    }

    /// As [`run_fallible`](Self::run_fallible), for a borrowed key.
    ///
    /// # Errors
    ///
    /// If the call that was made fails.
    pub fn run_fallible_ref<Q>(
        &self,
        key: &Q,
        call: impl Future<Output = Result<T, E>>,
    ) -> impl Future<Output = Result<T, Arc<E>>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.share_or_call(key, call, |result| result.map_err(Arc::new))
    }
}

impl<K, V, S: Default> Default for SingleFlight<K, V, S> {
    fn default() -> Self {
        Self::with_hasher(S::default())
    }
}

impl<K, V, S> fmt::Debug for SingleFlight<K, V, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SingleFlight").field("len", &self.len()).finish_non_exhaustive()
    }
}
