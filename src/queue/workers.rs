//! Running a shared handler in tasks that go on from one key to the next.
//!
//! A task is *idle* while it has no key. At least one always is, and waits in `get` if there is
//! nothing to take. A task takes a key only while it is being polled, so handlers are called in the
//! queue's order.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use tracing::{Instrument, Span};

use super::action::IntoAction;
use super::get::Get;
use super::handle::WorkQueue;
use super::item::Item;
use super::run::{CancelOnDrop, keep_metrics_fresh_until};
use super::shared::Shared;
use super::signal::Signal;
use super::task::{RunScope, Task};
use crate::collections::wait_list::Wakeups;
use crate::coop::{Yield, spend_without_yielding};
use crate::sync::{self, AtomicUsize, Mutex};

type Panic = Box<dyn Any + Send>;

impl<K: Clone + Send + 'static> WorkQueue<K> {
    /// As [`run`](Self::run), for a handler that tasks can share. The future borrows nothing, so it
    /// can be passed to `tokio::spawn`.
    ///
    /// A task that has finished one key takes the next in the same step, where `run` spawns a task
    /// for each key. That makes this several times as fast for short handlers, so prefer it. Runs that
    /// overlap are still in tasks of their own, and all else that `run` promises holds.
    ///
    /// # Cancel safety
    ///
    /// Dropping this future cancels its handlers, as with `run`.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime with timers enabled.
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
        let shared = self.shared.clone();
        async move {
            let (cancel, ended) = (Arc::<Signal>::default(), Arc::<Signal>::default());
            let _cancel_on_drop = CancelOnDrop::new(&shared, &cancel);
            let (stopped, panic) = (Arc::<Signal>::default(), Arc::<Mutex<_>>::default());
            let workers = Workers {
                handler,
                shared: shared.clone(),
                idle: AtomicUsize::new(1),
                threads: sync::runtime_threads(),
                span: Span::current(),
                stopped: stopped.clone(),
                panic: panic.clone(),
                scope: Arc::new(RunScope { cancel, ended: ended.clone() }),
            };
            Arc::new(workers).spawn();

            stopped.first_firing().await;
            let panic = panic.lock().take();
            if let Some(panic) = panic {
                resume_unwind(panic);
            }
            keep_metrics_fresh_until(&shared, ended.first_firing()).await;
        }
    }
}

/// Fields are dropped in order, so the handler is gone before the scope lets `run_owned` return.
struct Workers<K, F> {
    handler: F,
    shared: Arc<Shared<K>>,
    /// Only a count. Whether a key waits is always decided under the queue's mutex.
    idle: AtomicUsize,
    threads: usize,
    span: Span,
    /// Fires once no task will wait for a key again.
    stopped: Arc<Signal>,
    /// From taking a key, where `run` would have panicked too.
    panic: Arc<Mutex<Option<Panic>>>,
    scope: Arc<RunScope>,
}

impl<K, F> Drop for Workers<K, F> {
    /// For a runtime that has dropped the tasks.
    fn drop(&mut self) {
        self.stopped.fire(&mut Wakeups::default());
    }
}

impl<K, F, Fut> Workers<K, F>
where
    K: Clone + Send + 'static,
    F: Fn(K) -> Fut + Send + Sync + 'static,
    Fut: Future<Output: IntoAction> + Send + 'static,
{
    /// The caller has counted the task as idle.
    fn spawn(self: Arc<Self>) {
        let span = self.span.clone();
        let work = async move {
            if let Err(panic) = caught(pin!(self.work())).await {
                let _earlier = self.panic.lock().replace(panic);
                self.stopped.fire(&mut Wakeups::default());
            }
        };
        sync::spawn(work.instrument(span));
    }

    async fn work(self: &Arc<Self>) {
        while let Some(item) = self.next_item().await {
            // Two, because tokio keeps the task that was spawned last from other threads.
            let others = self.idle.fetch_sub(1, Relaxed) - 1;
            for _ in 0..self.threads.saturating_sub(others).min(2) {
                self.idle.fetch_add(1, Relaxed);
                self.clone().spawn();
            }
            // A panic in a key's `Drop` or a waker would end only one task of `run`.
            let _ = caught(pin!(self.run_from(item))).await;
            self.idle.fetch_add(1, Relaxed);

            let mut budget = Yield::default();
            poll_fn(|cx| budget.spend(cx)).await;
        }
    }

    /// `None` if this task is to end.
    async fn next_item(&self) -> Option<Item<K>> {
        if !self.scope.cancel.has_fired() {
            if let Some(item) = Item::take(&self.shared) {
                return Some(item);
            }
        }
        let one_fewer = |idle: usize| (idle > 1).then(|| idle - 1);
        if self.idle.fetch_update(Relaxed, Relaxed, one_fewer).is_ok() {
            return None;
        }
        let (mut cancelled, mut get) = (self.scope.cancel.first_firing(), Get::new(&self.shared));
        let item = poll_fn(|cx| match Pin::new(&mut cancelled).poll(cx) {
            Poll::Ready(()) => Poll::Ready(None),
            Poll::Pending => Pin::new(&mut get).poll(cx),
        });
        let item = item.await;
        if item.is_none() {
            // It stays counted, so that no other task takes its place.
            self.stopped.fire(&mut Wakeups::default());
        }
        item
    }

    /// Runs one key after another, until none is to be had or tokio's budget is spent.
    async fn run_from(&self, Item { guard, key }: Item<K>) {
        let (mut task, mut next) = (pin!(Task::new(None, guard, &self.scope)), Some(key));
        while let Some(key) = next {
            let (span, mut failed) = task.as_mut().call(&self.handler, key);
            let run = poll_fn(|cx| {
                let action = match failed.take() {
                    Some(action) => action,
                    None => std::task::ready!(task.as_mut().poll_action(cx)),
                };
                spend_without_yielding();
                let goes_on = !Yield::default().is_due() && !self.scope.cancel.has_fired();
                Poll::Ready(task.as_mut().guard().finish_and_take(action, goes_on))
            });
            next = run.instrument(span).await;
        }
    }
}

fn caught<F: Future>(mut future: Pin<&mut F>) -> impl Future<Output = Result<F::Output, Panic>> {
    poll_fn(move |cx| match catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(cx))) {
        Ok(polled) => polled.map(Ok),
        Err(panic) => Poll::Ready(Err(panic)),
    })
}
