//! One call for each key, shared by the callers that overlap.

mod caller;

use std::borrow::Borrow;
use std::convert::identity;
use std::fmt;
use std::future::poll_fn;
use std::hash::{BuildHasher, Hash};
use std::pin::pin;
use std::sync::Arc;

use self::caller::{Flights, Join};
use super::lane::LaneInfo;
use crate::DefaultHashBuilder;
use crate::collections::key_arg::{ByValue, KeyArg};
use crate::context::Call;

/// Lets callers that overlap share one call for each key.
///
/// The first caller for a key makes the call, in its own task. Those who come before it has ended
/// wait, and get clones of its result, so put a large result in an [`Arc`]. Nothing is cached and
/// nothing is spawned: the next caller makes a new call. It runs on any executor, and a key takes
/// memory only during a call. To share it among threads, `V` has to be `Send` and `Sync`.
///
/// **A shared result may be older than your request**, by as much as the call takes. Where a read
/// has to see your own write, make the call yourself, or put a version in the key.
///
/// # Cancel safety
///
/// If the caller that makes the call is dropped, the call is dropped with it. The caller that has
/// waited longest then makes its own, and the others share that, so a key never has two calls at
/// once. If that caller is dropped too, the newest is next, and so on by turns: neither callers that
/// are about to time out nor a stream of impatient ones can keep a key from ever getting a result.
///
/// **Put a timeout inside the call**, where it ends the call for all who share it. Callers whose own
/// timeouts are all shorter than the call never get a result. For those, spawn the whole `run`, and
/// put the timeout around that task's handle.
///
/// A caller that is kept but no longer polled stalls its key, once the call is its to make. A call
/// that asks for its own key waits for ever.
///
/// # Panics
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

    /// How many keys have a call. While other threads are at work, this is an estimate.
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
            poll_fn(|cx| work.poll(cx, |cx| call.as_mut().poll(cx))).await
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
