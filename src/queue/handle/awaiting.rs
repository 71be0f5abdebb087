//! Awaiting a key's next run.

use std::hash::Hash;

use super::WorkQueue;
use crate::queue::explanation::LastRun;
use crate::queue::options::AddOptions;
use crate::queue::reply::NotRun;

impl<K: Hash + Eq + Clone> WorkQueue<K> {
    /// [Adds](Self::add) `key` at the call, and waits for the end of its first run that starts after
    /// the call. A run that is already under way may have read stale state, and does not count.
    ///
    /// A run that fails, panics, times out or is cancelled is an answer too: see its
    /// [`outcome`](LastRun::outcome). The run may be held back by a backlog, a pause or a
    /// [`retry_after`](crate::Action::retry_after), so a request handler should set a timeout.
    ///
    /// # Errors
    ///
    /// As soon as it is certain that the run will not start. The key's own handler gets
    /// [`NotRun::OwnRun`], since the run cannot end before the handler does.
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
        let answer = self.arrive(key, |arrival| {
            self.shared.step(|inner, now| inner.state.request_reply(arrival, options, now))
        });
        answer.wait()
    }
}
