//! Awaiting a key's next run.

use std::fmt;
use std::hash::Hash;
use std::sync::{Arc, OnceLock};

use super::explanation::LastRun;
use super::handle::WorkQueue;
use super::options::AddOptions;
use super::signal::Signal;
use crate::collections::wait_list::Wakeups;

/// Why the run that [`WorkQueue::add_and_wait`] asked for will not happen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum NotRun {
    /// The key was [removed](WorkQueue::remove) before the run started.
    Removed,
    /// The queue has shut down or been dropped, and will not hand the key out.
    ShutDown,
}

impl fmt::Display for NotRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Removed => "the key was removed from the work queue before it ran",
            Self::ShutDown => "the work queue shut down before the key ran",
        })
    }
}

impl std::error::Error for NotRun {}

impl<K: Hash + Eq + Clone> WorkQueue<K> {
    /// [Adds](Self::add) `key` at the call, and waits for the end of its first run that starts after
    /// the call. A run that is already under way may have read stale state, and does not count.
    ///
    /// A run that fails, panics, times out or is cancelled is an answer too: see its
    /// [`outcome`](LastRun::outcome). The run may be held back by a backlog, a pause or a
    /// [`retry_after`](crate::Action::retry_after), so a request handler should set a timeout. The
    /// key's own handler must not await this, since its next run cannot start before it ends.
    ///
    /// # Errors
    ///
    /// As soon as it is certain that the run will not start.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future does not undo the add, and leaves nothing behind that grows with the
    /// number of callers. The future does not keep the queue alive.
    ///
    /// # Examples
    ///
    /// To be ready once every listed key has run:
    ///
    /// ```
    /// use keylane::{Action, Outcome, WorkQueue};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), keylane::NotRun> {
    /// let queue = WorkQueue::new();
    /// let first_runs = ["host-1", "host-2"].map(|host| queue.add_and_wait(host));
    ///
    /// let worker = queue.clone();
    /// tokio::spawn(async move { worker.run(|_host| async { Action::done() }).await });
    ///
    /// for run in first_runs {
    ///     assert_eq!(run.await?.outcome, Outcome::Done);
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn add_and_wait(
        &self,
        key: K,
    ) -> impl Future<Output = Result<LastRun, NotRun>> + Send + 'static + use<K> {
        self.add_and_wait_with(key, AddOptions::new())
    }

    /// As [`add_and_wait`](Self::add_and_wait), with the options of [`add_with`](Self::add_with).
    ///
    /// For somebody who asks to reconcile now, add at [`Priority::High`](crate::Priority::High), which
    /// goes ahead of a backlog.
    pub fn add_and_wait_with(
        &self,
        key: K,
        options: AddOptions,
    ) -> impl Future<Output = Result<LastRun, NotRun>> + Send + 'static + use<K> {
        let Answer { result, signal } = self.arrive(key, |arrival| {
            self.shared.step(|inner, now| inner.state.request_reply(arrival, options, now))
        });
        async move {
            signal.first_firing().await;
            result.get().cloned().unwrap_or(Err(NotRun::ShutDown))
        }
    }
}

/// The callers' end.
#[derive(Default, Clone)]
pub(super) struct Answer {
    result: Arc<OnceLock<Result<LastRun, NotRun>>>,
    signal: Arc<Signal>,
}

/// The queue's end, which serves all who wait for one run. Dropping it wakes them.
#[derive(Default)]
pub(super) struct Reply(Answer);

impl Reply {
    pub(super) fn answer(&self) -> Answer {
        self.0.clone()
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
