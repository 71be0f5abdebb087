//! A call that belongs to its flight, and not to the caller that began it.
//!
//! Any of those who wait for it may be the only one that is still polled. So each wake-up of the call wakes
//! them all, and the first to come polls it. That one is the *carrier* until the next wake-up: in a queue's
//! handler it keeps its worker, and the others may lend theirs.
//!
//! A call that panics, or that is cancelled while others still wait, is *abandoned*. For the same reason it
//! does not hand its lane to the first in line. It wakes them all, and the first to come takes over.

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
    /// The place under which it holds its lane, if that has one.
    pub(super) holder: Option<WaiterId>,
    state: Mutex<State<V>>,
}

// A call that has panicked is never polled again.
impl<V> UnwindSafe for OwnedCall<V> {}
impl<V> RefUnwindSafe for OwnedCall<V> {}

struct State<V> {
    /// `None` while it is being polled, and once it has ended.
    call: Option<BoxedCall<V>>,
    carrier: Option<WaiterId>,
    /// How often it had been woken when its last poll began.
    polled_at: usize,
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
            carrier: None,
            polled_at: 0,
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

    /// Makes the caller at `place` the carrier, unless another is and the call has not been woken since.
    fn take(&self, place: WaiterId) -> Option<BoxedCall<V>> {
        let (mut state, firings) = (self.state.lock(), self.woken.firings());
        let is_due = state.polled_at != firings || state.carrier.is_none_or(|it| it == place);
        let call = state.call.take_if(|_| is_due)?;
        (state.carrier, state.polled_at) = (Some(place), firings);
        Some(call)
    }

    /// For the carrier. If it is ready, the call has been dropped. A call that panics is abandoned.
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
                let was_woken = state.polled_at != self.woken.firings();
                drop(state);
                // Those whom that woke may have come while the call was out, and gone back to sleep.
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
pub(super) struct Sharer<V> {
    pub(super) call: Arc<OwnedCall<V>>,
    place: WaiterId,
    has_begun_it: bool,
    wake_up: Option<Listener>,
    work: Call,
    /// The run that has last carried the call through this.
    run: Option<RunLink>,
}

// As for the call.
impl<V> UnwindSafe for Sharer<V> {}
impl<V> RefUnwindSafe for Sharer<V> {}

impl<V> Sharer<V> {
    pub(super) fn new(call: Arc<OwnedCall<V>>, place: WaiterId, has_begun_it: bool) -> Box<Self> {
        Box::new(Self {
            call,
            place,
            has_begun_it,
            wake_up: None,
            work: Call::default(),
            run: None,
        })
    }

    /// Polls the call if it is due, and otherwise waits until it is. Returns what `poll_lane` and the call
    /// have said.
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
        let Some(call) = self.call.take(self.place) else {
            self.work = Call::default();
            return (context::poll_wait(cx, blocker, listen), Poll::Pending);
        };
        self.run = context::run_link();
        let polled = self.call.poll(call, &mut self.work);
        // The call alone says whether the run is at work. It holds the lane, which therefore has nothing to say.
        let _ = context::poll_passive(cx, listen);
        (Poll::Pending, polled)
    }

    /// The call, if this carrier's run has timed out on it. Callers that retry would otherwise keep a call that
    /// hangs alive for ever.
    pub(super) fn take_if_timed_out(&self) -> Option<BoxedCall<V>> {
        let has_timed_out = self.run.as_ref().is_some_and(RunLink::has_timed_out);
        let State { call, carrier, has_owner, .. } = &mut *self.call.state.lock();
        call.take_if(|_| {
            has_timed_out && *carrier == Some(self.place) && (self.has_begun_it || !*has_owner)
        })
    }

    /// The call's panic, if this is the caller that began it.
    pub(super) fn own_panic(&self) -> Option<Panic> {
        self.has_begun_it.then(|| self.call.state.lock().panic.take())?
    }
}

/// If it was the carrier, another has to take over.
impl<V> Drop for Sharer<V> {
    fn drop(&mut self) {
        self.wake_up = None;
        let mut state = self.call.state.lock();
        state.has_owner &= !self.has_begun_it;
        if state.carrier.take_if(|it| *it == self.place).is_some() {
            drop(state);
            self.call.wake_all();
        }
    }
}
