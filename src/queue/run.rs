//! Running a handler for each item, in a task of its own.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, ready};

use tracing::Instrument;

use super::action::IntoAction;
use super::get::Get;
use super::handle::WorkQueue;
use super::item::Item;
use super::shared::Shared;
use super::signal::{Listener, Signal};
use super::task::{RunScope, Task, call_in_span, deadline};
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::sync::{self, JoinHandle};
use crate::time::Alarm;

/// How many handles `run` keeps of the tasks that it spawned last. A short task is then freed by
/// `run`, which allocated it, so the workers do not contend with `run` for the allocator's lock.
const RECENT_TASKS: usize = 32;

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
    pub async fn run<F, Fut>(&self, mut handler: F)
    where
        F: FnMut(K) -> Fut,
        Fut: Future + Send + 'static,
        Fut::Output: IntoAction,
    {
        let (cancel, ended) = (Arc::<Signal>::default(), Arc::<Signal>::default());
        let _cancel_on_drop = CancelOnDrop::new(&self.shared, &cancel);
        let scope = Arc::new(RunScope { cancel, ended: ended.clone() });

        let mut recent_tasks = VecDeque::with_capacity(RECENT_TASKS);
        while let Some(item) = Get::new(&self.shared).await {
            recent_tasks.truncate(RECENT_TASKS - 1);
            if let Some(task) = dispatch(item, &mut handler, &scope) {
                recent_tasks.push_front(task);
            }
        }
        drop(scope);
        keep_metrics_fresh_until(&self.shared, ended.first_firing()).await;
    }
}

/// Until a shutdown, the alarm of the waiting getter refreshes the ages of stuck handlers. After it
/// there is no getter.
pub(super) async fn keep_metrics_fresh_until<K>(shared: &Shared<K>, mut event: Listener) {
    let mut alarm = Alarm::default();
    poll_fn(|cx| {
        while Pin::new(&mut event).poll(cx).is_pending() {
            let refresh = shared.step(|inner, now| inner.state.next_refresh(now));
            ready!(alarm.poll_until(&shared.clock, refresh, cx));
        }
        Poll::Ready(())
    })
    .await;
}

fn dispatch<K, Fut>(
    item: Item<K>,
    handler: &mut impl FnMut(K) -> Fut,
    scope: &Arc<RunScope>,
) -> Option<JoinHandle<()>>
where
    K: Send + 'static,
    Fut: Future<Output: IntoAction> + Send + 'static,
{
    let Item { mut guard, key } = item;
    let deadline = deadline(&guard.shared);
    let (span, called) = call_in_span(&guard, handler, key);
    match called {
        Ok(future) => {
            let task = Task::new(Some((future, deadline)), guard, scope);
            Some(sync::spawn(task.instrument(span)))
        }
        Err(action) => {
            span.in_scope(|| guard.finish(action));
            None
        }
    }
}

/// Lends the signal to the queue, so that `abort` works even if `run` is not being polled.
pub(super) struct CancelOnDrop<'a, K> {
    shared: &'a Shared<K>,
    id: WaiterId,
}

impl<'a, K> CancelOnDrop<'a, K> {
    pub(super) fn new(shared: &'a Shared<K>, cancel: &Arc<Signal>) -> Self {
        Self { shared, id: shared.step(|inner, _| inner.cancellers.push_back(cancel.clone())) }
    }
}

impl<K> Drop for CancelOnDrop<'_, K> {
    fn drop(&mut self) {
        if let Some(cancel) = self.shared.step(|inner, _| inner.cancellers.remove(self.id)) {
            cancel.fire(&mut Wakeups::default());
        }
    }
}
