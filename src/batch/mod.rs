//! [`Batcher`] serves many requests for one key with one backend call.
//!
//! ```
//! use keylane::Batcher;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let attach = Batcher::new(64, |_vm: &str, disks: Vec<u32>| async move {
//!     // Update the VM once, and return one result for each disk.
//!     vec![format!("attached {disks:?}"); disks.len()]
//! })?;
//!
//! let (first, second) = tokio::join!(attach.submit("vm-1", 1), attach.submit("vm-1", 2));
//! assert_eq!([first?, second?], ["attached [1, 2]"; 2]);
//! # Ok(())
//! # }
//! ```

mod backlog;
mod driver;
mod error;
mod key_queue;
#[cfg(test)]
mod models;
mod reply;
mod runtime;

use std::fmt;
use std::future::poll_fn;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use backlog::Backlog;
pub use error::BatchError;
use runtime::Runtime;

use crate::ConfigError;

/// Turns concurrent requests for one key into one backend call.
///
/// Twenty disks for one VM become one update of that VM. For each key one call runs at a time, and
/// the items that arrive meanwhile make up the next. Calls for different keys run side by side.
///
/// Each batch gets a task of its own, so no caller depends on another to keep polling. Clones share
/// their batches.
///
/// That task runs on the runtime of the batch's oldest item. If a runtime shuts down, the calls that
/// it was making and the items that were submitted on it end with [`BatchError::Aborted`], unless a
/// batch on another runtime takes them first. Everybody else is served. A runtime that is no longer
/// driven, as a current-thread one between two `block_on`s, holds up the keys whose batch it has.
///
/// # Fairness
///
/// The items of a key go into batches in the order in which their futures were first polled.
///
/// # Examples
///
/// One item can fail while the others succeed, if the result of an item is a `Result`:
///
/// ```
/// use keylane::Batcher;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let attach = Batcher::new(8, |vm: &str, disks: Vec<u32>| async move {
///     println!("one update of {vm} for {disks:?}");
///     disks.into_iter().map(|disk| if disk == 13 { Err("no such disk") } else { Ok(()) }).collect()
/// })?;
///
/// let (first, second) = tokio::join!(attach.submit("vm-1", 12), attach.submit("vm-1", 13));
/// assert_eq!(first?, Ok(()));
/// assert_eq!(second?, Err("no such disk"));
/// # Ok(())
/// # }
/// ```
pub struct Batcher<K, T, R> {
    backlog: Arc<Backlog<K, T, R>>,
}

impl<K, T, R> Batcher<K, T, R>
where
    K: Hash + Eq + Clone + Send + 'static,
    T: Send + 'static,
    R: Send + 'static,
{
    /// Creates a batcher that starts a call as soon as a key has an item and no call running.
    ///
    /// `call` gets a key and from 1 to `max_batch` items. It returns one result for each item, in
    /// the same order. If it awaits a `submit` for its own key, which would wait for it, that panics.
    ///
    /// # Errors
    ///
    /// Fails if `max_batch` is 0.
    pub fn new<F, Fut>(max_batch: usize, call: F) -> Result<Self, ConfigError>
    where
        F: Fn(K, Vec<T>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Vec<R>> + Send + 'static,
    {
        Self::with_linger(max_batch, Duration::ZERO, call)
    }

    /// As [`new`](Self::new), but a batch that is not full waits for more items, until its oldest
    /// has waited for `linger`. Time spent behind a running call counts.
    ///
    /// A linger other than zero needs the runtime's timer.
    ///
    /// # Errors
    ///
    /// Fails if `max_batch` is 0.
    pub fn with_linger<F, Fut>(
        max_batch: usize,
        linger: Duration,
        call: F,
    ) -> Result<Self, ConfigError>
    where
        F: Fn(K, Vec<T>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Vec<R>> + Send + 'static,
    {
        if max_batch == 0 {
            return Err(ConfigError::new("max_batch", max_batch, "be at least 1"));
        }
        Ok(Self { backlog: Arc::new(Backlog::new(max_batch, linger, driver::spawn, call)) })
    }

    /// Adds `item` to the next batch for `key`, and returns its result when that batch ends.
    ///
    /// # Errors
    ///
    /// Fails if the call for this batch panics or returns the wrong number of results, or if the
    /// runtime that makes the call shuts down. Other batches are untouched.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future before its batch starts withdraws the item. After that the call goes on
    /// with the item in it, and only the result is lost. No other caller is affected.
    ///
    /// A call whose callers have all left may hold up later items, or a [`flush`](Self::flush), until
    /// 60 s after the last of them left. Then its future is dropped, and the next batch starts. That
    /// needs the runtime's timer. A call that holds up nobody is never cancelled.
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime, unless the key has a call running or items waiting. Also panics
    /// inside the key's own call, whose batch then fails with [`BatchError::Panicked`].
    pub async fn submit(&self, key: K, item: T) -> Result<R, BatchError> {
        self.backlog.submit(key, item, Runtime::try_current().ok()).await
    }
}

impl<K, T, R> Batcher<K, T, R> {
    /// Starts the batches that linger, and waits until every item that is in the batcher at the
    /// first poll has been through its call. Await it before the runtime shuts down.
    ///
    /// It does not wait for later items. An item is in the batcher from the first poll of its
    /// [`submit`](Self::submit), and is withdrawn if that is dropped before its batch starts.
    ///
    /// # Cancel safety
    ///
    /// Cancelling stops only the wait: the batches still start.
    pub async fn flush(&self) {
        for key_is_done in self.backlog.flush() {
            let _ = poll_fn(|cx| key_is_done.poll(cx)).await;
        }
    }

    /// How many keys have a call running or items waiting.
    pub fn len(&self) -> usize {
        self.backlog.len()
    }

    /// Whether no call runs and no item waits.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[cfg(feature = "test-hooks")]
    #[doc(hidden)]
    pub fn check_invariants(&self) {
        self.backlog.check_invariants();
    }
}

impl<K, T, R> Clone for Batcher<K, T, R> {
    fn clone(&self) -> Self {
        Self { backlog: Arc::clone(&self.backlog) }
    }
}

impl<K, T, R> fmt::Debug for Batcher<K, T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batcher").field("len", &self.len()).finish_non_exhaustive()
    }
}
