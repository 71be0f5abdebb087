//! The future of an [`Action::wait_for`](crate::Action::wait_for), and the task that polls it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use super::shared::Shared;
use super::state::WaitId;
use crate::sync::{self, Mutex};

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
        _output: Box<dyn Send>,
    },
    Cancelled,
}

pub(super) struct Awaited(Arc<Mutex<Stage>>);

impl Awaited {
    pub(super) fn new(future: impl Future<Output: Send> + Send + 'static) -> Self {
        let future = Box::pin(async move { Box::new(future.await) as Box<dyn Send> });
        Self(Arc::new(Mutex::new(Stage::Pending { future, task: None })))
    }

    pub(super) fn watch<K>(self, shared: &Arc<Shared<K>>) -> Watcher<K> {
        Watcher { stage: self.0, shared: Arc::downgrade(shared), wait: None }
    }
}

/// Held by the queue. Dropping it drops the future or its output, and ends the task.
struct Canceller(Arc<Mutex<Stage>>);

impl Drop for Canceller {
    fn drop(&mut self) {
        let stage = std::mem::replace(&mut *self.0.lock(), Stage::Cancelled);
        if let Stage::Pending { task: Some(task), .. } = stage {
            task.wake();
        }
    }
}

/// The task. It ends the wait when it is dropped, so a runtime that shuts down loses no key.
pub(super) struct Watcher<K> {
    stage: Arc<Mutex<Stage>>,
    shared: Weak<Shared<K>>,
    /// `None` if the queue has no use for the future.
    pub(super) wait: Option<WaitId>,
}

impl<K: Send + 'static> Watcher<K> {
    pub(super) fn canceller(&self) -> Box<dyn Send> {
        Box::new(Canceller(self.stage.clone()))
    }

    #[track_caller]
    pub(super) fn spawn(self) {
        if self.wait.is_some() {
            sync::spawn(self);
        }
    }
}

impl<K> Watcher<K> {
    /// Swaps the stage, unless the wait is cancelled. Returns whichever stage was left out.
    fn exchange(&self, new: Stage) -> Result<Stage, Stage> {
        match &mut *self.stage.lock() {
            Stage::Cancelled => Err(new),
            stage => Ok(std::mem::replace(stage, new)),
        }
    }
}

impl<K> Future for Watcher<K> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Ok(Stage::Pending { mut future, .. }) = self.exchange(Stage::BeingPolled) else {
            self.wait = None;
            return Poll::Ready(());
        };
        match catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(cx))) {
            Ok(Poll::Pending) => {
                if self.exchange(Stage::Pending { future, task: Some(cx.waker().clone()) }).is_ok()
                {
                    return Poll::Pending;
                }
            }
            Ok(Poll::Ready(output)) => drop(self.exchange(Stage::Ended { _output: output })),
            Err(_) => tracing::error!("the future that a key waited for panicked"),
        }
        Poll::Ready(())
    }
}

impl<K> Drop for Watcher<K> {
    fn drop(&mut self) {
        if let (Some(wait), Some(shared)) = (self.wait, self.shared.upgrade()) {
            shared.step(|inner, now| inner.state.end_wait(wait, now));
        }
    }
}
