//! How a queue learns what a handler's future is waiting for.
//!
//! A future of this crate that has to wait reports itself to the thread. The queue listens while it
//! polls a future that stands aside or is parked, however deeply ours is nested in it.

use std::cell::Cell;
#[cfg(any(feature = "queue", feature = "limit"))]
use std::sync::Weak;
use std::task::Poll;

#[cfg(any(feature = "queue", feature = "limit"))]
use {
    super::{Cause, Holdup},
    crate::collections::wait_list::WaiterId,
};

#[derive(Debug, Clone)]
pub(crate) enum Blocker {
    /// Such as `"a lock"`.
    Primitive(&'static str),
    #[cfg(any(feature = "queue", feature = "limit"))]
    Line(Weak<dyn Line>, WaiterId),
}

/// A limit's line. Both take the limit's mutex, and give `None` for a place that waits no longer.
#[cfg(any(feature = "queue", feature = "limit"))]
pub(crate) trait Line: Send + Sync {
    fn holdup(&self, place: WaiterId) -> Option<Holdup>;
    /// The cause of the holdup, at a fraction of its cost.
    fn cause(&self, place: WaiterId) -> Option<Cause>;
}

#[derive(Default)]
enum Listener {
    #[default]
    Absent,
    Present(Option<Blocker>),
}

#[cfg(not(test))]
thread_local!(static LISTENER: Cell<Listener> = const { Cell::new(Listener::Absent) });
#[cfg(test)]
loom::thread_local!(static LISTENER: Cell<Listener> = Cell::default());

/// For a future that is about to return `Pending`. It runs no foreign code.
#[inline]
pub(crate) fn report(blocker: impl FnOnce() -> Blocker) {
    if cfg!(feature = "queue") {
        let _ = LISTENER.try_with(|listener| {
            if let Listener::Present(_) = listener.take() {
                listener.set(Listener::Present(Some(blocker())));
            }
        });
    }
}

/// Awaits `future`, and has an explanation call that wait `what` and not "a future".
#[cfg(feature = "queue")]
pub async fn name_wait<F: Future>(what: &'static str, future: F) -> F::Output {
    let mut future = std::pin::pin!(future);
    std::future::poll_fn(|cx| {
        let polled = future.as_mut().poll(cx);
        if polled.is_pending() {
            report(|| Blocker::Primitive(what));
        }
        polled
    })
    .await
}

/// Polls, and also returns the last blocker that was reported if the poll is pending.
pub(crate) fn listen<T>(poll: impl FnOnce() -> Poll<T>) -> (Poll<T>, Option<Blocker>) {
    struct Restore(Listener);

    impl Drop for Restore {
        fn drop(&mut self) {
            let _ = LISTENER.try_with(|listener| listener.set(std::mem::take(&mut self.0)));
        }
    }

    let outer = LISTENER.try_with(|listener| listener.replace(Listener::Present(None)));
    let outer = Restore(outer.unwrap_or_default());
    let polled = poll();
    let heard = match LISTENER.try_with(Cell::take) {
        Ok(Listener::Present(heard)) if polled.is_pending() => heard,
        _ => None,
    };
    drop(outer);
    if let Some(heard) = &heard {
        report(|| heard.clone());
    }
    (polled, heard)
}
