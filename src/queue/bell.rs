//! How a run that stands aside claims a worker at the moment at which it is woken.
//!
//! Its task may be polled much later. Meanwhile the run that woke it, by releasing a lock, has ended,
//! and a new key would have taken that worker.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Wake, Waker};

use crate::sync::{AtomicUsize, Mutex};

/// Counts a queue's runs that have been woken and not yet polled. It hands out so many keys fewer.
///
/// A waker adds to it, and takes no mutex of the queue's, since it may be called under anybody's. Only
/// a step takes away from it, so that the getters hear of that.
pub(super) type Claims = Arc<AtomicUsize>;

/// Rung by the wakers of all that one run waits for.
#[derive(Default)]
pub(super) struct Bell(Mutex<Option<(Claims, Waker)>>);

impl Bell {
    /// The next ring adds a claim, and wakes `task`, which has to take that back. It must not be armed.
    pub(super) fn arm(&self, claims: Claims, task: Waker) {
        *self.0.lock() = Some((claims, task));
    }

    /// Says whether it has rung since it was armed.
    pub(super) fn disarm(&self) -> bool {
        let armed = self.0.lock().take();
        armed.is_none()
    }

    /// Returns the task to wake.
    fn ring(&self) -> Option<Waker> {
        let mut armed = self.0.lock();
        let (claims, task) = armed.take()?;
        claims.fetch_add(1, Ordering::Relaxed);
        Some(task)
    }

    /// A waker that rings this, and then passes the wake-up on.
    pub(super) fn relay(self: Arc<Self>, waker: &Waker) -> Waker {
        Arc::new(Relay { bell: self, waker: waker.clone() }).into()
    }
}

struct Relay {
    bell: Arc<Bell>,
    waker: Waker,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        // A combinator's waker need not lead to the task, as when its future has been dropped.
        if let Some(task) = self.bell.ring().filter(|task| !task.will_wake(&self.waker)) {
            task.wake();
        }
        self.waker.wake_by_ref();
    }
}
