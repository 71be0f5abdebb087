//! How a client that repeats a refused call tells an adaptive concurrency of the refusal.

use std::panic::Location;
use std::pin::pin;

use crate::Adaptive;
use crate::context::{Aside, adaptive_run};

/// # For a client that repeats its calls
impl Adaptive {
    /// Whether the caller is a run of a queue that is [`adaptive`](crate::WorkQueueBuilder::adaptive).
    pub fn governs_this_run() -> bool {
        adaptive_run().is_some()
    }

    /// Reports that the backend has just refused this run's call for its load, and awaits `wait` as
    /// [`step_aside`](crate::step_aside) does. Repeat the call afterwards.
    ///
    /// To the rule it is as if the run had returned [`Action::overloaded`](crate::Action::overloaded), and its
    /// key had run again. But the handler goes on where it was, and the key has not failed. Unless the queue
    /// is adaptive, this only steps aside.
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
    #[track_caller]
    pub fn back_off<F: IntoFuture>(wait: F) -> impl Future<Output = F::Output> {
        let at = Location::caller();
        async move {
            let (mut wait, mut aside, run) =
                (pin!(wait.into_future()), Aside::default(), adaptive_run());
            run.iter().for_each(|(queue, link)| queue.note_refusal(link));
            let output =
                std::future::poll_fn(|cx| aside.poll(at, cx, |cx| wait.as_mut().poll(cx))).await;
            run.iter().for_each(|(queue, link)| queue.note_repeat(link));
            output
        }
    }
}
