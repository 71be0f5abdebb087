//! The future of an [`Action::wait_for`](crate::Action::wait_for), and what polls it.

use std::any::type_name;
use std::mem::needs_drop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};

use crate::context::{RunContext, RunLink};
use crate::sync::{self, Mutex};

/// A ticket wakes its waker only to resolve, so that waker can end the wait, and no task need poll it.
/// Its name is the one way to know a ticket whose key is of any type. If that fails, it gets a task.
const TICKET: &str = "keylane::limit::provisioning::ticket::Ticket<";

type ErasedFuture = Pin<Box<dyn Future<Output = Box<dyn Send>> + Send>>;

/// The future lives here and not in its task, so that the queue drops it at once. Aborting a task
/// drops its future some time later, and a ticket would hold a slot until then.
enum Stage {
    Pending {
        future: ErasedFuture,
        task: Option<Waker>,
    },
    /// The task has taken the future out, since foreign code must not run under the mutex.
    BeingPolled,
    Ended {
        _output: Option<Box<dyn Send>>,
        task: Option<Waker>,
    },
    Cancelled,
}

pub(super) struct Awaited {
    stage: Arc<Mutex<Stage>>,
    is_ticket: bool,
    /// An output that needs no drop holds nothing.
    may_yield_guard: bool,
}

impl Awaited {
    pub(super) fn new<F: Future<Output: Send> + Send + 'static>(future: F) -> Self {
        let future = Box::pin(async move { Box::new(future.await) as Box<dyn Send> });
        let stage = Arc::new(Mutex::new(Stage::Pending { future, task: None }));
        let is_ticket = type_name::<F>().starts_with(TICKET);
        Self { stage, is_ticket, may_yield_guard: needs_drop::<F::Output>() }
    }

    /// For the queue to hold.
    pub(super) fn canceller(&self) -> Box<dyn Send> {
        Box::new(Canceller(self.stage.clone()))
    }

    pub(super) fn watcher<F: Fn()>(self, link: RunLink, on_end: F) -> Watcher<F> {
        if !self.is_ticket {
            let cancel = Arc::new(CancelOnWake(Arc::downgrade(&self.stage)));
            link.set_future(cancel.into(), self.may_yield_guard);
        }
        let (Self { stage, is_ticket, .. }, context) = (self, RunContext::of_parked_key(link));
        Watcher { stage, is_ticket, context, on_end: Some(on_end) }
    }
}

/// Dropping it drops the future or its output, and ends the task.
struct Canceller(Arc<Mutex<Stage>>);

impl Drop for Canceller {
    fn drop(&mut self) {
        let stage = std::mem::replace(&mut *self.0.lock(), Stage::Cancelled);
        if let Stage::Pending { task: Some(task), .. } | Stage::Ended { task: Some(task), .. } =
            stage
        {
            task.wake();
        }
    }
}

/// For the key's next run, if it needs a lock that the future or its output has.
struct CancelOnWake(Weak<Mutex<Stage>>);

impl Wake for CancelOnWake {
    fn wake(self: Arc<Self>) {
        drop(self.0.upgrade().map(Canceller));
    }
}

/// The task, unless the future is a ticket. It lives as long as the future or its output, and takes
/// them with it if its runtime shuts down: they may own a handle to the queue, which would then never
/// be freed. That ends the wait too, so no key is lost.
pub(super) struct Watcher<F: FnOnce()> {
    stage: Arc<Mutex<Stage>>,
    is_ticket: bool,
    context: RunContext,
    /// `None` once the wait has ended, or is cancelled.
    on_end: Option<F>,
}

impl<F: FnOnce()> Watcher<F> {
    /// Swaps the stage, unless the wait is cancelled. Returns whichever stage was left out.
    fn exchange(&self, new: Stage) -> Result<Stage, Stage> {
        match &mut *self.stage.lock() {
            Stage::Cancelled => Err(new),
            stage => Ok(std::mem::replace(stage, new)),
        }
    }
}

impl<F: Fn() + Clone + Unpin + Send + Sync + 'static> Watcher<F> {
    pub(super) fn start(mut self) {
        let Some(on_end) = self.on_end.clone().filter(|_| self.is_ticket) else {
            return drop(sync::spawn(self));
        };
        let _ = self.advance(&mut Context::from_waker(&Arc::new(EndWait(on_end)).into()), None);
        self.on_end = None;
    }
}

struct EndWait<F>(F);

impl<F: Fn()> Wake for EndWait<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

impl<F: FnOnce()> Watcher<F> {
    /// Polls the future unless it has ended. Ready once the wait is cancelled, which wakes `task`.
    fn advance(&mut self, cx: &mut Context<'_>, task: Option<Waker>) -> Poll<()> {
        let (stage, has_ended) = match self.exchange(Stage::BeingPolled) {
            Ok(Stage::Pending { mut future, .. }) => {
                let poll = || self.context.poll_parked(cx, |cx| future.as_mut().poll(cx));
                match catch_unwind(AssertUnwindSafe(poll)) {
                    Ok(Poll::Pending) => (Stage::Pending { future, task }, false),
                    Ok(Poll::Ready(output)) => (Stage::Ended { _output: Some(output), task }, true),
                    Err(_) => {
                        tracing::error!("the future that a key waited for panicked");
                        (Stage::Ended { _output: None, task }, true)
                    }
                }
            }
            Ok(Stage::Ended { _output, .. }) => (Stage::Ended { _output, task }, false),
            _ => (Stage::Cancelled, false),
        };
        if self.exchange(stage).is_err() {
            self.on_end = None;
            return Poll::Ready(());
        }
        if let Some(on_end) = self.on_end.take_if(|_| has_ended) {
            on_end();
        }
        Poll::Pending
    }
}

impl<F: FnOnce() + Unpin> Future for Watcher<F> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let task = cx.waker().clone();
        self.advance(cx, Some(task))
    }
}

impl<F: FnOnce()> Drop for Watcher<F> {
    fn drop(&mut self) {
        // A ticket stays with its queue.
        let _stage = (!self.is_ticket).then(|| self.exchange(Stage::Cancelled));
        if let Some(on_end) = self.on_end.take() {
            on_end();
        }
    }
}
