//! Running a shared handler in tasks that go on from one key to the next.
//!
//! A task is *idle* while it has no key. At least one always is, and one waits in `get` if there is
//! nothing to take. A task takes a key only while it is being polled, so handlers are called in the
//! queue's order.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use tokio::task::{coop, yield_now};
use tracing::{Instrument, Span};

use super::driver::Driver;
use super::get::Get;
use super::item::Item;
use super::runner::{RunScope, Runner};
use super::shared::Shared;
use super::task::Task;
use crate::collections::wait_list::Wakeups;
use crate::queue::action::IntoAction;
use crate::sync::signal::Signal;
use crate::sync::{self, Mutex};
use crate::time::{Clock, Tick};

/// A task lets tokio look at its timers and its other tasks after so many runs, or so much time. A task
/// that a run has woken waits for that, since tokio keeps it from other threads.
const RUNS_IN_A_SLICE: u32 = 32;
const SLICE: Duration = Duration::from_micros(100);

type Panic = Box<dyn Any + Send>;

pub(crate) async fn run<K, F, Fut>(shared: Arc<Shared<K>>, handler: F)
where
    K: Clone + Send + 'static,
    F: Fn(K) -> Fut + Send + Sync + 'static,
    Fut: Future<Output: IntoAction> + Send + 'static,
{
    let (runner, scope) = Runner::new(&shared);
    let (stopped, panic) = (Arc::<Signal>::default(), Arc::<Mutex<_>>::default());
    let workers = Workers {
        handler,
        shared: shared.clone(),
        idle: Mutex::new(Idle { tasks: 1, one_waits: false }),
        threads: sync::runtime_threads(),
        span: Span::current(),
        stopped: stopped.clone(),
        panic: panic.clone(),
        scope,
    };
    Arc::new(workers).spawn();

    stopped.first_firing().await;
    let panic = panic.lock().take();
    if let Some(panic) = panic {
        resume_unwind(panic);
    }
    runner.until_tasks_end().await;
}

/// Fields are dropped in order, so the handler is gone before the scope lets `run_owned` return.
struct Workers<K, F> {
    handler: F,
    shared: Arc<Shared<K>>,
    idle: Mutex<Idle>,
    threads: usize,
    span: Span,
    /// Fires once no task will wait for a key again.
    stopped: Arc<Signal>,
    /// From taking a key, where `run` would have panicked too.
    panic: Arc<Mutex<Option<Panic>>>,
    scope: Arc<RunScope>,
}

struct Idle {
    tasks: usize,
    /// Only then may another end. One that has not been polled yet can be stuck behind a handler.
    one_waits: bool,
}

/// What a task may do before it yields.
struct Slice {
    runs_left: u32,
    ends: Tick,
}

impl Slice {
    fn new(clock: &Clock) -> Self {
        Self { runs_left: RUNS_IN_A_SLICE, ends: clock.now().after(SLICE) }
    }

    /// No run begins from then on. Once the slice is used up, that is a moment long past.
    fn deadline(&self) -> Tick {
        if self.runs_left > 0 && coop::has_budget_remaining() { self.ends } else { Tick::START }
    }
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
        let clock = &self.shared.clock;
        let mut slice = Slice::new(clock);
        while let Some(item) = self.next_item().await {
            self.run_from(item, &mut slice).await;
            self.idle.lock().tasks += 1;
            if slice.deadline() <= clock.now() {
                yield_now().await;
                slice = Slice::new(clock);
            }
        }
    }

    /// `None` if this task is to end.
    async fn next_item(self: &Arc<Self>) -> Option<Item<K>> {
        let cancel = &self.scope.cancel;
        if let Some(item) = (!cancel.has_fired()).then(|| Item::take(&self.shared)).flatten() {
            self.leave_idle(false);
            return Some(item);
        }
        if !self.begin_to_wait() {
            return None;
        }
        let (mut cancelled, mut get) = (cancel.first_firing(), Get::new(&self.shared));
        let item = poll_fn(|cx| match Pin::new(&mut cancelled).poll(cx) {
            Poll::Ready(()) => Poll::Ready(None),
            Poll::Pending => Pin::new(&mut get).poll(cx),
        });
        let item = item.await;
        match item {
            Some(_) => self.leave_idle(true),
            // It goes on counting as the one that waits, so that no other task takes its place.
            None => self.stopped.fire(&mut Wakeups::default()),
        }
        item
    }

    /// If another waits already, this task counts no longer, and has to end.
    fn begin_to_wait(&self) -> bool {
        let mut idle = self.idle.lock();
        let another_waits = std::mem::replace(&mut idle.one_waits, true);
        idle.tasks -= usize::from(another_waits);
        !another_waits
    }

    fn leave_idle(self: &Arc<Self>, has_waited: bool) {
        let mut idle = self.idle.lock();
        // Two, because tokio keeps the task that was spawned last from other threads.
        let spares = self.threads.saturating_sub(idle.tasks - 1).min(2);
        *idle = Idle { tasks: idle.tasks - 1 + spares, one_waits: idle.one_waits && !has_waited };
        drop(idle);
        (0..spares).for_each(|_| self.clone().spawn());
    }

    /// Runs one key after another, until none is to be had or it is time to yield.
    async fn run_from(&self, Item { guard, key }: Item<K>, slice: &mut Slice) {
        let driver = Driver::new(&self.shared, guard.run());
        let (mut task, mut next) =
            (pin!(Task::new(None, guard, driver, &self.scope)), Some(Ok(key)));
        while let Some(key) = next.take() {
            let key = key.unwrap_or_else(|panic| resume_unwind(panic));
            slice.runs_left -= 1;
            let (span, mut failed) = task.as_mut().call(&self.handler, key);
            let run = poll_fn(|cx| {
                let action = match failed.take() {
                    Some(action) => action,
                    None => ready!(task.as_mut().poll_action(cx)),
                };
                let until =
                    if self.scope.cancel.has_fired() { Tick::START } else { slice.deadline() };
                // A panic in the last key's `Drop`, or in a waker, must not fail the next key.
                let finish = || task.as_mut().guard().finish_and_take(action, until, &mut next);
                let _ = catch_unwind(AssertUnwindSafe(finish));
                Poll::Ready(())
            });
            run.instrument(span).await;
        }
    }
}

fn caught<F: Future>(mut future: Pin<&mut F>) -> impl Future<Output = Result<F::Output, Panic>> {
    poll_fn(move |cx| match catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(cx))) {
        Ok(polled) => polled.map(Ok),
        Err(panic) => Poll::Ready(Err(panic)),
    })
}
