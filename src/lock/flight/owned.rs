//! A call that belongs to its key, and not to the caller that began it, who is its *owner*.
//!
//! Nothing is spawned, so the callers have to poll it, and any one of them may be the only one that is still polled.
//! So each wake-up of the call wakes them all, and the first to come polls it. That one is the *poller* until the
//! next wake-up. In a queue's handler the poller keeps its worker, and the others may lend theirs.
//!
//! A call that panics, or that is cancelled while others still wait, is *abandoned*. For the same reason, it does
//! not hand its lane to the first waiter. It wakes them all, and the first to come takes over.
//!
//! The future is taken out of the mutex to be polled. So one caller polls it at a time, and no user code runs under
//! the mutex.

use std::any::Any;
use std::panic::{AssertUnwindSafe, RefUnwindSafe, UnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::context::{self, Call, RunLink};
use crate::explain::blocker::Blocker;
use crate::sync::Mutex;
use crate::sync::reentry::CallId;
use crate::sync::signal::{Listener, Signal};

pub(super) type BoxedCall<V> = Pin<Box<dyn Future<Output = V> + Send>>;
pub(super) type Panic = Box<dyn Any + Send>;

pub(super) struct OwnedCall<V> {
    id: CallId,
    /// The call's waker.
    woken: Arc<Signal>,
    /// The id of the claim with which the call holds its lane, if that claim has one.
    pub(super) holder: Option<WaiterId>,
    state: Mutex<State<V>>,
}

// A call that has panicked is never polled again.
impl<V> UnwindSafe for OwnedCall<V> {}
impl<V> RefUnwindSafe for OwnedCall<V> {}

struct State<V> {
    /// `None` while it is being polled, and once it has ended.
    call: Option<BoxedCall<V>>,
    poller: Option<WaiterId>,
    /// How often it had been woken when its last poll began.
    wakes_at_last_poll: usize,
    /// The caller that began it still waits. It has no other call to make.
    has_owner: bool,
    /// It has been dropped without a result.
    is_abandoned: bool,
    /// For the caller that began it.
    panic: Option<Panic>,
}

impl<V> OwnedCall<V> {
    pub(super) fn new(call: BoxedCall<V>, id: CallId, holder: Option<WaiterId>) -> Arc<Self> {
        let state = State {
            call: Some(call),
            poller: None,
            wakes_at_last_poll: 0,
            has_owner: true,
            is_abandoned: false,
            panic: None,
        };
        Arc::new(Self { id, woken: Arc::default(), holder, state: Mutex::new(state) })
    }

    /// Make it before `take`, so that a wake-up after that is not missed.
    fn next_wake_up(&self) -> Listener {
        self.woken.next_firing()
    }

    /// Makes the caller at `id` the poller, unless another is and the call has not been woken since.
    fn take(&self, id: WaiterId) -> Option<BoxedCall<V>> {
        let (mut state, firings) = (self.state.lock(), self.woken.firings());
        let is_due = state.wakes_at_last_poll != firings || state.poller.is_none_or(|it| it == id);
        let call = state.call.take_if(|_| is_due)?;
        (state.poller, state.wakes_at_last_poll) = (Some(id), firings);
        Some(call)
    }

    /// For the poller. If it is ready, the call has been dropped. A call that panics is abandoned.
    fn poll(&self, mut call: BoxedCall<V>, work: &mut Call) -> Poll<V> {
        let waker = Waker::from(self.woken.clone());
        let poll = || match work.poll_with(&waker, |cx| self.id.enter(|| call.as_mut().poll(cx))) {
            Poll::Ready(result) => {
                drop(call);
                Ok(result)
            }
            Poll::Pending => Err(call),
        };
        match catch_unwind(AssertUnwindSafe(poll)) {
            Ok(Ok(result)) => Poll::Ready(result),
            Ok(Err(call)) => {
                let mut state = self.state.lock();
                state.call = Some(call);
                let was_woken = state.wakes_at_last_poll != self.woken.firings();
                drop(state);
                // A wake-up came during the poll. Callers that it woke may have found the future taken, and gone back
                // to sleep, and this caller may never be polled again. So wake them once more.
                if was_woken {
                    waker.wake();
                }
                Poll::Pending
            }
            Err(panic) => {
                self.state.lock().panic = Some(panic);
                self.abandon(&mut Wakeups::default());
                Poll::Pending
            }
        }
    }

    /// The call must have been dropped.
    pub(super) fn abandon(&self, wakeups: &mut Wakeups) {
        self.state.lock().is_abandoned = true;
        self.woken.fire(wakeups);
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.state.lock().is_abandoned
    }

    fn wake_all(&self) {
        Waker::from(self.woken.clone()).wake();
    }

    /// For the last caller to leave, which then drops the call.
    pub(super) fn cancel(&self) -> Option<BoxedCall<V>> {
        self.state.lock().call.take()
    }
}

/// One follower's part in an owned call.
pub(super) struct Participant<V> {
    pub(super) call: Arc<OwnedCall<V>>,
    id: WaiterId,
    is_owner: bool,
    wake_up: Option<Listener>,
    work: Call,
    /// The queue's run in which this participant last polled the call.
    run: Option<RunLink>,
}

// A call that has panicked is never polled again.
impl<V> UnwindSafe for Participant<V> {}
impl<V> RefUnwindSafe for Participant<V> {}

impl<V> Participant<V> {
    pub(super) fn new(call: Arc<OwnedCall<V>>, id: WaiterId, is_owner: bool) -> Box<Self> {
        Box::new(Self { call, id, is_owner, wake_up: None, work: Call::default(), run: None })
    }

    /// Polls the call if it needs a poll, and otherwise waits until it does. Returns the results of
    /// `poll_lane` and of the call.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        blocker: fn() -> Blocker,
        poll_lane: &mut impl FnMut(&mut Context<'_>) -> Poll<()>,
    ) -> (Poll<()>, Poll<V>) {
        let wake_up = self.wake_up.insert(self.call.next_wake_up());
        let listen = |cx: &mut Context<'_>| {
            if Pin::new(&mut *wake_up).poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
            poll_lane(cx)
        };
        let Some(call) = self.call.take(self.id) else {
            self.work = Call::default();
            return (context::poll_wait(cx, blocker, listen), Poll::Pending);
        };
        self.run = context::run_link();
        let polled = self.call.poll(call, &mut self.work);
        // The poller listens too, but that must not count as a wait of its run, which is at work on the call.
        // The lane cannot be ready, since the call holds it.
        let _ = context::poll_passive(cx, listen);
        (Poll::Pending, polled)
    }

    /// The call, if this poller's run has timed out on it. Callers that retry would otherwise keep a call that
    /// hangs alive for ever.
    pub(super) fn take_if_timed_out(&self) -> Option<BoxedCall<V>> {
        let has_timed_out = self.run.as_ref().is_some_and(RunLink::has_timed_out);
        let State { call, poller, has_owner, .. } = &mut *self.call.state.lock();
        call.take_if(|_| {
            has_timed_out && *poller == Some(self.id) && (self.is_owner || !*has_owner)
        })
    }

    /// The call's panic, if this is the caller that began it.
    pub(super) fn own_panic(&self) -> Option<Panic> {
        self.is_owner.then(|| self.call.state.lock().panic.take())?
    }
}

/// If it was the poller, another has to take over.
impl<V> Drop for Participant<V> {
    fn drop(&mut self) {
        self.wake_up = None;
        let mut state = self.call.state.lock();
        state.has_owner &= !self.is_owner;
        if state.poller.take_if(|it| *it == self.id).is_some() {
            drop(state);
            self.call.wake_all();
        }
    }
}
