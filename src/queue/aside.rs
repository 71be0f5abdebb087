//! Waiting within a run, without its worker.

use std::future::poll_fn;
use std::panic::Location;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use pin_project_lite::pin_project;

use crate::context::{Aside, poll_passive};

/// Awaits `future` in a handler of [`WorkQueue::run`](crate::WorkQueue::run), and lends the run's
/// worker to other keys while it is pending.
///
/// Use it for every wait within a run: a lock, a throttle, a permit, a batch. Otherwise the waiters
/// fill the workers, and keys that could run do not. Do not use it for a call, which would then count
/// against nothing. For a wait between runs there is [`Action::wait_for`](crate::Action::wait_for).
///
/// - **A run lends its worker only while it waits for nothing else.** Beside a pending call it keeps the
///   worker, and its [`timeout`](crate::WorkQueueBuilder::timeout) runs. A timer, a `FuturesUnordered` and a
///   channel count as something else, so write `step_aside(timeout(..))` and not
///   `timeout(step_aside(..))`. [`closed`](crate::WorkQueue::closed), [`superseded`](crate::superseded) and an
///   [`interruption`] do not count.
/// - The key still counts as running, and keeps its room in its group. A future that is ready at
///   once gives nothing up. Nor does a run that is first at a throttle or an adaptive limit, and has
///   lost its last turn there for want of a worker.
/// - The handler is polled only while it has a worker. Once woken, it gets the next one that its priority
///   and its tenant's share allow, ahead of new keys, even while the queue is paused. A run that comes back
///   again and again cannot shut new keys out.
/// - An add at a higher priority raises the run's own, since the key's next run has to wait for it. A run
///   that holds what another key waits for inherits that key's priority, and the turn of a quieter tenant.
/// - Time aside does not count towards the timeout. Time without a worker is no work in the metrics.
/// - [`close`](crate::WorkQueue::close) cancels the run if it has done nothing but wait, and keeps its
///   key in [`unfinished`](crate::WorkQueue::unfinished).
/// - [`explain`](crate::WorkQueue::explain) gives the line of this call, and says what `future` waits for.
///
/// Anywhere else, a task that the handler spawns too, it only awaits `future`. For an item from
/// `get` there is [`Item::step_aside`](crate::Item::step_aside).
///
/// # What it costs
///
/// - Each waiting key is a live task, and any number of them can be started.
/// - What the handler read before the wait may be stale after it.
///
/// # Plain waits
///
/// A run that awaits one of this crate's primitives without stepping aside keeps its worker. If all
/// workers are held that way, the queue lets one more run go on: one that has been woken, or the next key
/// if a run waits for a named slot or a notification. The next key also goes on if a parked key's future has
/// ended with an output that needs a drop, since that may be the guard that all are waiting for. So nothing
/// deadlocks for want of a worker.
///
/// # Examples
///
/// ```
/// use std::sync::Arc;
/// use std::time::Duration;
/// use keylane::{Action, KeyedMutex, WorkQueue, step_aside};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() {
/// let mut queue = WorkQueue::builder().concurrency(2).build().unwrap();
/// queue.extend([("vm-1", 0), ("vm-1", 1), ("vm-1", 2), ("vm-2", 0)]);
/// let (vms, start) = (Arc::new(KeyedMutex::new()), tokio::time::Instant::now());
///
/// let attach = |(vm, _disk)| {
///     let vms = vms.clone();
///     async move {
///         let _vm = step_aside(vms.lock(vm)).await;
///         // The disks that wait for vm-1 do not keep vm-2 waiting.
///         assert!(vm == "vm-1" || start.elapsed().is_zero());
///         tokio::time::sleep(Duration::from_secs(10)).await;
///         Action::done()
///     }
/// };
/// tokio::join!(queue.drain(), queue.run(attach));
/// assert!(queue.is_empty());
/// # }
/// ```
#[track_caller]
pub fn step_aside<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    StepAside { future: future.into_future(), at: Location::caller(), aside: Aside::default() }
}

pin_project! {
    struct StepAside<F> {
        #[pin]
        future: F,
        at: &'static Location<'static>,
        aside: Aside,
    }
}

impl<F: Future> Future for StepAside<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        this.aside.poll(this.at, cx, |cx| this.future.poll(cx))
    }
}

/// Awaits a signal to stop early, such as a cancellation token, in a `select!` beside a handler's work.
///
/// The queue takes any other pending future for a call, beside which [`step_aside`] lends no worker.
/// Outside a handler this only awaits `signal`.
///
/// # Examples
///
/// ```
/// use keylane::{Action, KeyedMutex, interruption, step_aside};
/// use tokio::sync::Notify;
///
/// async fn reconcile(vm: u32, vms: &KeyedMutex<u32>, lost_leadership: &Notify) -> Action {
///     tokio::select! {
///         () = interruption(lost_leadership.notified()) => Action::retry(),
///         _vm = step_aside(vms.lock(vm)) => Action::done(),
///     }
/// }
/// ```
pub async fn interruption<F: IntoFuture>(signal: F) -> F::Output {
    let mut signal = pin!(signal.into_future());
    poll_fn(|cx| poll_passive(cx, |cx| signal.as_mut().poll(cx))).await
}
