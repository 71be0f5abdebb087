//! The three ways to shut a queue down, and waiting for it to fall quiet.

use std::future::poll_fn;
use std::pin::Pin;

use super::WorkQueue;
use crate::collections::wait_list::Wakeups;
use crate::context::poll_passive;
use crate::queue::state::Phase;

impl<K> WorkQueue<K> {
    /// Hands out nothing more. It cuts no work in half: a run that has awaited a call, passed a throttle
    /// or submitted to a batch finishes, also in a pause. A handler that has done nothing but
    /// [stand aside](crate::step_aside) is cancelled.
    ///
    /// Every way of shutting down cancels a handler that waits for a named slot or a notification, since the key that
    /// it needs may never run again.
    ///
    /// No way of shutting down discards a key: see [`unfinished`](Self::unfinished).
    pub fn close(&self) {
        self.shut_down(Phase::Closed, false);
    }

    /// Hands out the keys that are due now, and nothing after them.
    ///
    /// Those are the keys that are ready, and the running keys that have been added again. The
    /// queue shuts down at the call. The future only waits until they have all finished, which
    /// needs a [`run`](Self::run) or a [`get`](Self::get) to take them. A later
    /// [`close`](Self::close) or [`abort`](Self::abort) cuts the backlog short, and the future then
    /// waits only for the keys that run.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future does not stop the drain. `select!` evaluates even a disabled branch, so
    /// there write `async { queue.drain().await }`.
    pub fn drain(&self) -> impl Future<Output = ()> + Send + use<K> {
        self.shut_down(Phase::Draining, false);
        self.shared.next_idle()
    }

    /// Closes the queue, and cancels the handlers of [`run`](Self::run), which counts as
    /// [`Action::retry`](crate::Action::retry).
    ///
    /// That happens at the call. The future only waits until nothing runs, which includes the
    /// items from [`get`](Self::get), as they cannot be cancelled.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future does not undo the abort. `select!` evaluates even a disabled branch, so
    /// there write `async { queue.abort().await }`.
    pub fn abort(&self) -> impl Future<Output = ()> + Send + use<K> {
        self.shut_down(Phase::Closed, true);
        self.shared.next_idle()
    }

    /// Waits until [`close`](Self::close), [`drain`](Self::drain) or [`abort`](Self::abort) has
    /// been called. A long handler can select on it to stop early, and still lends its worker when it
    /// [steps aside](crate::step_aside).
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses nothing.
    pub async fn closed(&self) {
        let mut closed = self.shared.closed.first_firing();
        poll_fn(|cx| poll_passive(cx, |cx| Pin::new(&mut closed).poll(cx))).await;
    }

    /// Waits until the queue is empty, or has shut down and will run nothing more.
    ///
    /// It returns if that was so at any moment after its first poll, even if keys were added since.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses nothing.
    pub async fn idle(&self) {
        self.shared.next_idle().await;
    }

    fn shut_down(&self, phase: Phase, cancels_handlers: bool) {
        let mut wakeups = Wakeups::default();
        self.shared.step(|inner, _| {
            inner.state.shut_down(phase);
            self.shared.closed.fire(&mut wakeups);
            if phase == Phase::Closed {
                self.shared.halted.fire(&mut wakeups);
            }
            if cancels_handlers {
                inner.runners.iter().for_each(|cancel| cancel.fire(&mut wakeups));
            }
        });
    }
}
