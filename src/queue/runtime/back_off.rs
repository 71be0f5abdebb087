//! How a client that repeats a refused call tells an adaptive concurrency of the refusal.

use crate::Adaptive;
use crate::context::adaptive_run;

/// # For a client that repeats its calls
impl Adaptive {
    /// Whether the caller is a run of a queue that is [`adaptive`](crate::WorkQueueBuilder::adaptive).
    pub fn governs_this_run() -> bool {
        adaptive_run().is_some()
    }

    /// Reports that the backend has just refused this run's call for its load, and awaits `wait`.
    /// Repeat the call afterwards.
    ///
    /// To the rule it is as if the run had returned [`Action::overloaded`](crate::Action::overloaded), and its
    /// key had run again. But the handler goes on where it was, and the key has not failed. Unless the queue
    /// is adaptive, this only waits.
    ///
    /// If the call is not to be repeated, drop this future before `wait` has ended.
    ///
    /// The run keeps its worker. A client cannot know what its caller holds, and runs that wait for another crate's
    /// mutex would never give the worker back. To lend it, put [`step_aside`](crate::step_aside) around `wait`.
    ///
    /// ```
    /// use std::time::Duration;
    /// use keylane::Adaptive;
    ///
    /// # async fn send() -> u16 { 200 }
    /// async fn send_until_accepted() {
    ///     while send().await == 429 {
    ///         Adaptive::back_off(tokio::time::sleep(Duration::from_secs(1))).await;
    ///     }
    /// }
    /// ```
    pub async fn back_off<F: IntoFuture>(wait: F) -> F::Output {
        let run = adaptive_run();
        run.iter().for_each(|(queue, link)| queue.note_refusal(link));
        let output = wait.await;
        run.iter().for_each(|(queue, link)| queue.note_repeat(link));
        output
    }
}
