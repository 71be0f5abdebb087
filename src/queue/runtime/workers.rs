//! Running a shared handler in tasks that go on from one key to the next.
//!
//! A task is *idle* while it has no key. At least one always is, so that somebody takes the next key and
//! watches the queue's deadlines. A few more stay, with their timers, so that an event costs no spawn. A task
//! takes a key only while it is being polled, so handlers are called in the queue's order.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::task::{coop, yield_now};
use tracing::{Instrument, Span};

use super::driver::Driver;
use super::getters::Getter;
use super::guard::RunGuard;
use super::runner::{RunScope, Runner};
use super::shared::Shared;
use super::sleeper::{Found, Sleeper};
use super::task::Task;
use crate::collections::wait_list::Wakeups;
use crate::queue::action::IntoAction;
use crate::queue::state::Now;
use crate::queue::store::RunId;
use crate::sync::signal::Signal;
use crate::sync::{self, Mutex};
use crate::time::Tick;

/// A task lets tokio look at its timers and its other tasks after so many runs, or so much time. A task
/// that a run has woken waits for that, since tokio keeps it from other threads.
const RUNS_IN_A_SLICE: u32 = 32;
const SLICE: Duration = Duration::from_micros(100);

/// So many idle tasks are kept: those of the default concurrency, and their spare. The models reach it
/// with few keys.
const IDLE_TASKS: usize = if cfg!(test) { 2 } else { 9 };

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
        idle: Mutex::new(1),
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
    idle: Mutex<usize>,
    threads: usize,
    span: Span,
    /// Fires once no task will wait for a key again.
    stopped: Arc<Signal>,
    /// From taking a key, where `run` would have panicked too.
    panic: Arc<Mutex<Option<Panic>>>,
    scope: Arc<RunScope>,
}

/// What a task may do before it yields.
struct Slice {
    runs_left: u32,
    ends: Tick,
    /// That of the task's last step. No handler has run since, so it also serves the next step or run.
    time: Tick,
}

impl Slice {
    fn new(time: Tick) -> Self {
        Self { runs_left: RUNS_IN_A_SLICE, ends: time.after(SLICE), time }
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
        let shared = &self.shared;
        let (guard, driver) = (RunGuard::idle(shared), Driver::new(shared, RunId::MIN));
        let mut task = pin!(Task::new(None, guard, driver, &self.scope));
        let mut sleeper = Sleeper::new(shared, Getter::Task { threads: self.threads });
        let mut slice = None;
        loop {
            let mut key = None;
            let look = |cx: &mut Context<'_>| {
                self.poll_key(task.as_mut(), &mut sleeper, &mut slice, &mut key, cx)
            };
            match poll_fn(look).await {
                Found::Key => {
                    let (key, slice) = key.zip(slice.as_mut()).expect("a run has begun");
                    self.leave_idle();
                    self.run_from(task.as_mut(), key, slice).await;
                    task.as_mut().rest();
                    if !self.enter_idle() {
                        return;
                    }
                }
                Found::MoreToDo => {
                    slice = None;
                    yield_now().await;
                }
                // It goes on counting as idle, so that no other task takes its place.
                Found::End => return self.stopped.fire(&mut Wakeups::default()),
            }
        }
    }

    /// Leaves the key of a run that it begins in `key`. `slice` is `None` if the task has yielded since its last run.
    fn poll_key(
        &self,
        mut task: Pin<&mut Task<K, Fut>>,
        sleeper: &mut Sleeper<'_, K>,
        slice: &mut Option<Slice>,
        key: &mut Option<K>,
        cx: &mut Context<'_>,
    ) -> Poll<Found> {
        if task.as_mut().poll_cancelled(cx).is_ready() {
            return Poll::Ready(Found::End);
        }
        let clock = &self.shared.clock;
        let present = slice.get_or_insert_with(|| Slice::new(clock.now()));
        let (may_take, guard) = (present.time < present.deadline(), task.as_mut().guard());
        let found = sleeper.poll(cx, &mut Now::at(clock, present.time), |inner, now| {
            present.time = now.get();
            let started = may_take.then(|| inner.start_for_task(now)).flatten();
            *key = started.map(|started| guard.begin(started));
            key.is_some()
        });
        if found.is_pending() {
            *slice = None;
            // A queue that waits for no time must have no timer, or it would move a test's paused clock.
            if !sleeper.has_deadline() {
                task.clear_alarm();
            }
        }
        found
    }

    /// Counts this task as idle, unless enough others are. That is more than there are threads, since one
    /// that has been woken can be stuck behind each handler.
    fn enter_idle(&self) -> bool {
        let mut idle = self.idle.lock();
        let is_needed = *idle < IDLE_TASKS.max(self.threads + 1);
        *idle += usize::from(is_needed);
        is_needed
    }

    fn leave_idle(self: &Arc<Self>) {
        let mut idle = self.idle.lock();
        // Two, because tokio keeps the task that was spawned last from other threads.
        let spares = self.threads.saturating_sub(*idle - 1).min(2);
        *idle = *idle - 1 + spares;
        drop(idle);
        (0..spares).for_each(|_| self.clone().spawn());
    }

    /// Runs one key after another, until none is to be had or it is time to yield.
    async fn run_from(&self, mut task: Pin<&mut Task<K, Fut>>, key: K, slice: &mut Slice) {
        let mut next = Some(Ok(key));
        while let Some(key) = next.take() {
            let key = key.unwrap_or_else(|panic| resume_unwind(panic));
            slice.runs_left -= 1;
            let (span, mut failed) = task.as_mut().call(&self.handler, key, slice.time);
            let run = poll_fn(|cx| {
                let polled =
                    failed.take().map_or_else(|| task.as_mut().poll_action(cx), Poll::Ready);
                let Poll::Ready(action) = polled else {
                    slice.runs_left = RUNS_IN_A_SLICE;
                    return Poll::Pending;
                };
                let until =
                    if self.scope.cancel.has_fired() { Tick::START } else { slice.deadline() };
                // A panic in the last key's `Drop`, or in a waker, must not fail the next key.
                let (guard, time) = (task.as_mut().guard(), &mut slice.time);
                let finish = || guard.finish_and_take(action, until, time, &mut next);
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
