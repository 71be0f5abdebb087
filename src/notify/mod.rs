//! [`KeyedNotify`] tells whoever depends on a key that its state has changed.
//!
//! Any task can wait for a key, as below. A queue's handler can instead have its own key run again, with
//! [`depend_on`](KeyedNotify::depend_on).
//!
//! ```
//! use std::cell::Cell;
//! use keylane::KeyedNotify;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! let (networks, state) = (KeyedNotify::new(), Cell::new("down"));
//!
//! let boot_vm = networks.wait_until("net-1", || state.get() == "up");
//! let bring_up = async {
//!     state.set("up"); // Change first, and notify afterwards.
//!     networks.notify("net-1");
//! };
//! tokio::join!(boot_vm, bring_up);
//! # }
//! ```

#[cfg(feature = "queue")]
mod dependency;
#[cfg(test)]
mod models;
#[cfg(feature = "queue")]
mod recent;
mod registry;

use std::borrow::Borrow;
use std::fmt;
use std::future::poll_fn;
use std::hash::Hash;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::task::Poll;

use self::registry::{Registry, Subscription};
use crate::context;
use crate::coop::Yield;
use crate::explain::blocker::Blocker;

/// Tells whoever depends on a key that its state has changed.
///
/// It holds no state of yours, and no graph. Whoever changes something calls [`notify`](Self::notify), after
/// the change. There are two ways to hear of it:
///
/// | In | Call | While it waits |
/// |---|---|---|
/// | A queue's handler | [`depend_on`](Self::depend_on), and return | The key holds no task, and runs again on fresh state |
/// | Any task, on any executor | [`wait_until`](Self::wait_until) | The task is pending |
///
/// Neither loses a wake-up. Clones are handles to the same notifier. A key takes memory only while somebody
/// waits for it or depends on it.
///
/// # Panics
///
/// What [`KeyedMutex`](crate::KeyedMutex) says of keys that panic holds here. If a waker or a queue's closure
/// panics in `notify`, the others are still told.
///
/// # Examples
///
/// ```
/// use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
/// use keylane::KeyedNotify;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let (networks, is_up) = (KeyedNotify::new(), AtomicBool::new(false));
///
/// tokio::join!(networks.wait_until("net-1", || is_up.load(Relaxed)), async {
///     is_up.store(true, Relaxed);
///     networks.notify("net-1");
/// });
/// # }
/// ```
pub struct KeyedNotify<K> {
    registry: Arc<Registry<K>>,
}

// User code runs under its mutex only before anything changes.
impl<K> UnwindSafe for KeyedNotify<K> {}
impl<K> RefUnwindSafe for KeyedNotify<K> {}

impl<K> KeyedNotify<K> {
    /// Creates one that nobody depends on.
    pub fn new() -> Self {
        Self { registry: Arc::new(Registry::new()) }
    }

    /// How many keys somebody waits for or depends on.
    pub fn len(&self) -> usize {
        self.registry.len()
    }

    /// Whether nobody waits for or depends on any key.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<K: Hash + Eq> KeyedNotify<K> {
    /// Says that the state of `key` has changed. Call it after the change, and only if there was one: keys
    /// that depend on each other and notify on every run never come to rest.
    ///
    /// It takes time in proportion to those who depend on `key`, however many depend on others. Like an `add`,
    /// it calls their queues' closures, such as that of `group_by`, so hold no mutex that those take.
    pub fn notify<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.registry.notify(key);
    }

    /// Waits until `condition` returns `true`. It is called at once, after each notification of `key`, and whenever
    /// the future is polled. A state that comes and goes between two polls is not seen.
    ///
    /// In a queue's handler, prefer [`depend_on`](Self::depend_on), or put this in
    /// [`step_aside`](crate::step_aside). The change may have to come from another key's run. So the queue
    /// lets other keys start even if such waits hold every worker, and a shutdown cancels the handler.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses nothing.
    pub async fn wait_until(&self, key: K, mut condition: impl FnMut() -> bool) {
        if !condition() {
            let (subscription, _key) = Subscription::new(&self.registry, key);
            let mut poll = |cx: &mut std::task::Context<'_>| {
                // The waker is stored first. A change that the check below misses is notified later, and wakes it.
                subscription.set_waker(cx.waker());
                if condition() { Poll::Ready(()) } else { Poll::Pending }
            };
            poll_fn(|cx| context::poll_wait(cx, || Blocker::Notification, &mut poll)).await;
        }
        let mut budget = Yield::default();
        poll_fn(|cx| budget.spend(cx)).await;
    }
}

impl<K> Clone for KeyedNotify<K> {
    fn clone(&self) -> Self {
        Self { registry: self.registry.clone() }
    }
}

impl<K> Default for KeyedNotify<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K> fmt::Debug for KeyedNotify<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedNotify").field("len", &self.len()).finish_non_exhaustive()
    }
}
