//! Waiting for a change of somebody else's state: [`KeyedNotify`].

#[cfg(feature = "queue")]
mod dependency;
#[cfg(test)]
mod models;
#[cfg(feature = "queue")]
mod recent;
mod subjects;

use std::borrow::Borrow;
use std::fmt;
use std::future::poll_fn;
use std::hash::Hash;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::task::Poll;

use self::subjects::{Subjects, Subscription};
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
    subjects: Arc<Subjects<K>>,
}

// User code runs under its mutex only before anything changes.
impl<K> UnwindSafe for KeyedNotify<K> {}
impl<K> RefUnwindSafe for KeyedNotify<K> {}

impl<K> KeyedNotify<K> {
    /// Creates one that nobody depends on.
    pub fn new() -> Self {
        Self { subjects: Arc::new(Subjects::new()) }
    }

    /// How many keys somebody waits for or depends on.
    pub fn len(&self) -> usize {
        self.subjects.len()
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
        self.subjects.notify(key);
    }

    /// Waits until `is_so` returns `true`. It is asked at once, after each notification of `key`, and whenever
    /// the future is polled. A state that comes and goes between two polls is not seen.
    ///
    /// In a queue's handler, prefer [`depend_on`](Self::depend_on), or put this in
    /// [`step_aside`](crate::step_aside). The change may have to come from another key's run. So the queue
    /// lets other keys start even if such waits hold every worker, and a shutdown cancels the handler.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses nothing.
    pub async fn wait_until(&self, key: K, mut is_so: impl FnMut() -> bool) {
        if !is_so() {
            let (subscription, _key) = Subscription::new(&self.subjects, key);
            let mut poll = |cx: &mut std::task::Context<'_>| {
                // The waker comes first, so a change after the look below finds it.
                subscription.set_waker(cx.waker());
                if is_so() { Poll::Ready(()) } else { Poll::Pending }
            };
            poll_fn(|cx| context::poll_wait(cx, || Blocker::Notification, &mut poll)).await;
        }
        let mut budget = Yield::default();
        poll_fn(|cx| budget.spend(cx)).await;
    }
}

impl<K> Clone for KeyedNotify<K> {
    fn clone(&self) -> Self {
        Self { subjects: self.subjects.clone() }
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
