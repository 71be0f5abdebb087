//! The answer to those who await a key's next run.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use super::explanation::LastRun;
use crate::collections::wait_list::Wakeups;
use crate::context;
use crate::sync::signal::Signal;

/// Why the run that [`WorkQueue::add_and_wait`](crate::WorkQueue::add_and_wait) asked for will not happen,
/// or cannot be awaited.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum NotRun {
    /// The key was [removed](crate::WorkQueue::remove) before the run started.
    Removed,
    /// The queue has shut down or been dropped, and will not hand the key out.
    ShutDown,
    /// The caller is the key's own run, which would wait for itself. The add still counts.
    OwnRun,
}

impl fmt::Display for NotRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Removed => "the key was removed from the work queue before it ran",
            Self::ShutDown => "the work queue shut down before the key ran",
            Self::OwnRun => "a run cannot wait for a run of its own key",
        })
    }
}

impl std::error::Error for NotRun {}

/// The callers' end.
#[derive(Default, Clone)]
pub(super) struct Answer {
    result: Arc<OnceLock<Result<LastRun, NotRun>>>,
    signal: Arc<Signal>,
}

impl Answer {
    pub(super) async fn wait(self) -> Result<LastRun, NotRun> {
        let mut fired = self.signal.first_firing();
        poll_fn(|cx| match Pin::new(&mut fired).poll(cx) {
            Poll::Ready(()) => {
                Poll::Ready(self.result.get().cloned().unwrap_or(Err(NotRun::ShutDown)))
            }
            // Asked at the poll, since a handler may give the future to another task.
            Poll::Pending if context::holds_up_reply(self.address()) => {
                Poll::Ready(Err(NotRun::OwnRun))
            }
            Poll::Pending => Poll::Pending,
        })
        .await
    }

    fn address(&self) -> usize {
        Arc::as_ptr(&self.result).addr()
    }
}

/// The queue's end, which serves all who wait for one run. Dropping it wakes them.
#[derive(Default)]
pub(super) struct Reply(Answer);

impl Reply {
    pub(super) fn answer(&self) -> Answer {
        self.0.clone()
    }

    /// Tells it from every other reply that somebody awaits.
    pub(super) fn address(&self) -> usize {
        self.0.address()
    }

    /// Returns what to drop outside the queue's mutex.
    pub(super) fn send(self, result: Result<LastRun, NotRun>) -> Box<dyn Send> {
        self.0.result.get_or_init(|| result);
        Box::new(self)
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.0.signal.fire(&mut Wakeups::default());
    }
}
