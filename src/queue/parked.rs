//! The future of an [`Action::wait_for`](crate::Action::wait_for), and the task that polls it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use crate::explain::blocker;
use crate::park_link::ParkLink;
use crate::sync::Mutex;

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
        task: Waker,
    },
    Cancelled,
}

pub(super) struct Awaited(Arc<Mutex<Stage>>);

impl Awaited {
    pub(super) fn new(future: impl Future<Output: Send> + Send + 'static) -> Self {
        let future = Box::pin(async move { Box::new(future.await) as Box<dyn Send> });
        Self(Arc::new(Mutex::new(Stage::Pending { future, task: None })))
    }

    /// For the queue to hold.
    pub(super) fn canceller(&self) -> Box<dyn Send> {
        Box::new(Canceller(self.0.clone()))
    }

    pub(super) fn watcher<F: FnOnce()>(self, link: ParkLink, on_end: F) -> Watcher<F> {
        Watcher { stage: self.0, link, on_end: Some(on_end) }
    }
}

/// Dropping it drops the future or its output, and ends the task.
struct Canceller(Arc<Mutex<Stage>>);

impl Drop for Canceller {
    fn drop(&mut self) {
        let stage = std::mem::replace(&mut *self.0.lock(), Stage::Cancelled);
        if let Stage::Pending { task: Some(task), .. } | Stage::Ended { task, .. } = stage {
            task.wake();
        }
    }
}

/// The task. It lives as long as the future or its output, and takes them with it if its runtime
/// shuts down: they may own a handle to the queue, which would then never be freed. That ends the
/// wait too, so no key is lost.
pub(super) struct Watcher<F: FnOnce()> {
    stage: Arc<Mutex<Stage>>,
    link: ParkLink,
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

impl<F: FnOnce() + Unpin> Future for Watcher<F> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let task = cx.waker().clone();
        let (stage, has_ended) = match self.exchange(Stage::BeingPolled) {
            Ok(Stage::Pending { mut future, .. }) => {
                let poll = AssertUnwindSafe(|| {
                    let (polled, blocker) = blocker::listen(|| future.as_mut().poll(cx));
                    self.link.set_blocker(blocker);
                    polled
                });
                match self.link.enter(|| catch_unwind(poll)) {
                    Ok(Poll::Pending) => (Stage::Pending { future, task: Some(task) }, false),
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

impl<F: FnOnce()> Drop for Watcher<F> {
    fn drop(&mut self) {
        let _stage = self.exchange(Stage::Cancelled);
        if let Some(on_end) = self.on_end.take() {
            on_end();
        }
    }
}
