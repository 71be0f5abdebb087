//! How a run hears that it is out of date.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;

use crate::context::{RunLink, poll_passive, run_link};

/// In a handler of [`WorkQueue::run`](crate::WorkQueue::run): ends once the handler's key has been added with
/// [`supersede`](crate::AddOptions::supersede) since the run began. No other add ends it.
///
/// Nothing is cancelled for you. Select on it where the run may stop, and return: the add has already asked
/// for the next run. Beside it, [`step_aside`](crate::step_aside) still lends the worker.
///
/// It belongs to the run in which it was made, or else first polled, so it can be moved into a task. Anywhere
/// else it is pending for ever. For an item from `get` there is [`Item::superseded`](crate::Item::superseded).
///
/// # Cancel safety
///
/// Cancelling loses nothing. Once it has ended, each later call in the same run ends at once.
///
/// # Examples
///
/// ```
/// use std::time::Duration;
/// use keylane::{Action, AddOptions, WorkQueue, step_aside, superseded};
/// use tokio::time::{Instant, sleep};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() {
/// let (queue, start) = (WorkQueue::new(), Instant::now());
/// tokio::spawn(queue.run_owned(|_vm| async {
///     tokio::select! {
///         () = superseded() => {}
///         () = step_aside(sleep(Duration::from_secs(600))) => { /* it has booted */ }
///     }
///     Action::done()
/// }));
///
/// queue.add("vm-1");
/// sleep(Duration::from_secs(5)).await;
/// queue.add_with("vm-1", AddOptions::new().supersede());
/// queue.idle().await;
/// assert_eq!(start.elapsed().as_secs(), 605);
/// # }
/// ```
pub fn superseded() -> impl Future<Output = ()> + Send + Unpin + 'static {
    of_run(run_link())
}

pub(super) fn of_run(run: Option<RunLink>) -> impl Future<Output = ()> + Send + Unpin + 'static {
    let listen = |run: RunLink| run.superseded().first_firing();
    let mut listener = run.map(listen);
    poll_fn(move |cx| {
        listener = listener.take().or_else(|| run_link().map(listen));
        let Some(listener) = &mut listener else { return Poll::Pending };
        poll_passive(cx, |cx| Pin::new(listener).poll(cx))
    })
}
