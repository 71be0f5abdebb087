//! What a future calls when it has to wait, so that its run's queue knows.
//!
//! A run may lend its worker while it only *waits*, as for a lock, but not while it has a *call* in flight, as to
//! a backend. To tell them apart, each function here polls its future with a [`Relay`]: a waker that has a
//! [`Role`], and is counted in the run's link until it is woken or dropped. A [`Route`] is what a new relay must
//! pass its wake-up on to. The *frame* is what the thread's context has recorded of the run's waits.

use std::mem;
use std::panic::Location;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::current::{Route, is_set, note_work, with_current};
use super::relay::{KeepWorker, OwnedRelay, Relay, Role};
use crate::explain::blocker::Blocker;

/// Polls a wait on one of this crate's primitives. Call it only once a first try has failed, and
/// under no mutex.
///
/// `poll` has to store the waker that it is given in place of any earlier one, and to drop it when the wait
/// ends or is cancelled: the wait counts as pending for as long as that waker lives and has not been woken.
#[inline]
pub(crate) fn poll_wait<T>(
    cx: &mut Context<'_>,
    blocker: impl FnOnce() -> Blocker,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Poll<T> {
    if !is_set() {
        return poll(cx);
    }
    let blocker = blocker();
    let polled = match Route::of(cx.waker()) {
        Some(Route { link, parent, is_aside }) => {
            let role = Role::Wait { is_aside, is_for_slot: blocker.needs_a_run() };
            let relay = Relay::new(link, parent, role);
            relay.set_pending(true);
            let polled = poll(&mut Context::from_waker(&relay.clone().into()));
            let keeps_worker = with_current(|current| mem::take(&mut current.frame().keeps_worker));
            if polled.is_ready() {
                relay.set_pending(false);
            } else if let Some(request @ Some(_)) = keeps_worker {
                relay.set_keeps_worker(request);
            }
            polled
        }
        None => poll(cx),
    };
    if polled.is_pending() {
        note_wait(blocker);
    }
    polled
}

fn note_wait(blocker: Blocker) {
    with_current(|current| {
        let frame = current.frame();
        (frame.site.blocker, frame.waits_seen) = (Some(blocker), frame.waits_seen.wrapping_add(1));
    });
}

fn waits_seen() -> Option<u32> {
    with_current(|current| current.frame().waits_seen)
}

/// Polls a future that neither keeps a run at work nor lets it lend its worker.
pub(crate) fn poll_passive<T>(
    cx: &mut Context<'_>,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Poll<T> {
    // A run that has no frame has no wait, and is polled again if it comes to have one.
    let has_frame = with_current(|current| current.frame.is_some()) == Some(true);
    match has_frame.then(|| Route::of(cx.waker())).flatten() {
        Some(Route { link, parent, .. }) => {
            poll(&mut Context::from_waker(&Relay::new(link, parent, Role::Passive).into()))
        }
        None => poll(cx),
    }
}

/// Whether the caller is being polled inside a run's `step_aside`.
#[inline]
fn is_aside() -> bool {
    with_current(|current| current.frame.as_ref().is_some_and(|frame| frame.scope_is_aside))
        .unwrap_or(false)
}

/// Within [`poll_wait`], has the run keep its worker until that wait is next woken or polled, although it
/// steps aside. That outlasts a poll of the run in which a combinator leaves the wait out.
/// `is_timed` says that the wait ends at a set time.
pub(crate) fn keep_worker(is_timed: bool) {
    with_current(|current| current.frame().keeps_worker = Some(KeepWorker { is_timed }));
}

/// A wait for any future. Its relay stays the same from poll to poll.
#[derive(Default)]
struct Wait(Option<OwnedRelay>);

impl Wait {
    fn poll<T>(&mut self, route: Route, poll: impl FnOnce(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
        self.0.take_if(|relay| !relay.0.leads_to(&route.link, &route.parent));
        let role = Role::Wait { is_aside: route.is_aside, is_for_slot: false };
        let new = || OwnedRelay(Relay::new(route.link.clone(), route.parent.clone(), role));
        let relay = &self.0.get_or_insert_with(new).0;
        relay.set_pending(true);
        let link = route.link.clone();
        let polled = route.poll_in_scope(relay, poll);
        // If nothing has kept our waker while a call is pending, the future may be just that call, and so is
        // no wait. Any wait on this crate inside it has a relay of its own.
        if Arc::strong_count(relay) == 1 && link.pending().calls > 0 {
            relay.set_pending(false);
        }
        self.0.take_if(|_| polled.is_ready());
        polled
    }
}

/// The state of a `step_aside`.
#[derive(Default)]
pub(crate) struct Aside(Wait);

impl Aside {
    pub(crate) fn poll<T>(
        &mut self,
        at: &'static Location<'static>,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let Some(route) = Route::of(cx.waker()) else { return poll(cx) };
        // Clear the site, or `explain` would name an earlier wait's blocker for this one.
        let earlier = with_current(|current| mem::take(&mut current.frame().site));
        let polled = self.0.poll(Route { is_aside: true, ..route }, poll);
        with_current(|current| {
            let frame = current.frame();
            if polled.is_pending() {
                (frame.has_stepped_aside, frame.site.at) = (true, Some(at));
                frame.waits_seen = frame.waits_seen.wrapping_add(1);
            } else {
                frame.site = earlier.unwrap_or_default();
            }
        });
        polled
    }
}

/// The state of a call that one of this crate's primitives makes for its caller. It is work even
/// inside `step_aside`.
#[derive(Default)]
pub(crate) struct Call(Option<OwnedRelay>);

impl Call {
    #[inline(always)]
    pub(crate) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        if self.0.is_none() && !is_aside() { poll(cx) } else { self.poll_aside(cx, poll) }
    }

    /// For a call that has a waker of its own. The present run counts it, and the waits inside it, as its own.
    pub(crate) fn poll_with<T>(
        &mut self,
        waker: &Waker,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        self.poll_aside(&mut Context::from_waker(waker), poll)
    }

    #[cold]
    fn poll_aside<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        self.0 = None;
        let Some(route) = Route::of(cx.waker()) else { return poll(cx) };
        let mut relay = Relay::new(route.link.clone(), route.parent.clone(), Role::Work);
        let waits_before = waits_seen();
        let polled = Route { is_aside: false, ..route }.poll_in_scope(&relay, poll);
        if polled.is_ready() {
            note_work();
        } else if relay.is_kept() || waits_seen() == waits_before {
            // The call is in flight, unless all that it is pending on is a wait on this crate.
            relay.set_pending(true);
            self.0 = Some(OwnedRelay(relay));
        }
        polled
    }
}

/// Awaits `future`, and tells the queue that is polling it that this is a wait for `what`.
///
/// This crate's primitives do so by themselves. Use it for those of other crates, and never for a call.
/// [`explain`](crate::WorkQueue::explain) then says "for the database lock" in place of "for a future",
/// and the queue [prevents deadlocks](crate::step_aside#plain-waits) around it as around its own locks.
/// Outside a handler or a parked future it only awaits `future`.
///
/// # Examples
///
/// ```
/// use keylane::{Action, WorkQueue, name_wait};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let queue = WorkQueue::new();
/// let (_network_is_up, wait) = tokio::sync::oneshot::channel::<()>();
/// queue.add("vm-1");
/// queue.try_get().unwrap().finish(Action::wait_for(name_wait("its network", wait)));
/// tokio::task::yield_now().await;
/// assert_eq!(queue.explain("vm-1").unwrap().detail, "parked for its network");
/// # }
/// ```
#[cfg(feature = "queue")]
pub async fn name_wait<F: IntoFuture>(what: &'static str, future: F) -> F::Output {
    let (mut future, mut wait) = (std::pin::pin!(future.into_future()), Wait::default());
    std::future::poll_fn(|cx| {
        let polled = match Route::of(cx.waker()) {
            Some(route) => wait.poll(route, |cx| future.as_mut().poll(cx)),
            None => future.as_mut().poll(cx),
        };
        if polled.is_pending() {
            note_wait(Blocker::Primitive(what));
        }
        polled
    })
    .await
}
