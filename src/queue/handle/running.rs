//! The two ways to have a handler called for each key.

use super::WorkQueue;
use crate::queue::action::IntoAction;
use crate::queue::runtime::{dispatch, workers};

impl<K: Clone + Send + 'static> WorkQueue<K> {
    /// Calls `handler` for each key that comes due, until the queue has shut down and the
    /// handlers have ended.
    ///
    /// Each future that `handler` returns runs in a task of its own, inside a
    /// [span](crate::WorkQueueBuilder::span), and yields an [`Action`](crate::Action), or a `Result` of one or of `()`. An
    /// error, a panic and a [timeout](crate::WorkQueueBuilder::timeout) are logged through
    /// `tracing`, and count as [`Action::retry`](crate::Action::retry) for that key alone.
    ///
    /// For a handler that is `Fn + Send + Sync + 'static`, [`run_owned`](Self::run_owned) is faster.
    ///
    /// # Cancel safety
    ///
    /// Dropping this future cancels its handlers, which counts as [`Action::retry`](crate::Action::retry) and loses no
    /// key. A key is free to run again only once its handler has really been dropped.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime with timers enabled, or if a key's `Clone` panics as the key is handed
    /// out. No key is lost.
    ///
    /// # Examples
    ///
    /// ```
    /// use keylane::{Action, WorkQueue};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let queue = WorkQueue::new();
    /// queue.add("host-1");
    /// let drained = queue.drain();
    /// queue.run(|host| async move {
    ///     println!("reconciling {host}");
    ///     Action::done()
    /// })
    /// .await;
    /// drained.await;
    /// # }
    /// ```
    pub async fn run<F, Fut>(&self, handler: F)
    where
        F: FnMut(K) -> Fut,
        Fut: Future + Send + 'static,
        Fut::Output: IntoAction,
    {
        dispatch::run(&self.shared, handler).await;
    }

    /// As [`run`](Self::run), for a handler that tasks can share. The future borrows nothing, so it
    /// can be passed to `tokio::spawn`.
    ///
    /// A task that has finished one key takes the next in the same step, where `run` spawns a task
    /// for each key. That makes this several times as fast for short handlers, so prefer it. Runs that
    /// overlap are still in tasks of their own, and all else that `run` promises holds. The handler is called
    /// in those tasks, so it does not see the task-locals of whoever awaits this.
    ///
    /// # Cancel safety
    ///
    /// Dropping this future cancels its handlers, as with `run`. A task on another thread that has just
    /// taken a key may still call the handler, and drops its future without a poll.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime with timers enabled, or if a key's `Clone` panics as the key is handed
    /// out. No key is lost.
    ///
    /// # Examples
    ///
    /// ```
    /// use keylane::{Action, WorkQueue};
    ///
    /// # #[tokio::main]
    /// # async fn main() {
    /// let queue = WorkQueue::new();
    /// let controller = tokio::spawn(queue.run_owned(|host| async move {
    ///     println!("reconciling {host}");
    ///     Action::done()
    /// }));
    ///
    /// queue.add("host-1");
    /// queue.drain().await;
    /// controller.await.unwrap();
    /// # }
    /// ```
    pub fn run_owned<F, Fut>(&self, handler: F) -> impl Future<Output = ()> + Send + use<K, F, Fut>
    where
        F: Fn(K) -> Fut + Send + Sync + 'static,
        Fut: Future + Send + 'static,
        Fut::Output: IntoAction,
    {
        workers::run(self.shared.clone(), handler)
    }
}
