//! The task of one run: its handler, with a timeout and a way to cancel it.

use std::any::Any;
use std::borrow::Cow;
use std::mem::replace;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tracing::Span;

use super::driver::Driver;
use super::guard::RunGuard;
use super::runner::RunScope;
use super::shared::Shared;
use crate::context::Waits;
use crate::queue::action::{Action, IntoAction};
use crate::queue::outcome::Outcome;
use crate::queue::store::RunId;
use crate::sync::signal::Listener;
use crate::time::{Alarm, Tick};

const CANCELLED: Poll<Action> = Poll::Ready(Action::failure(Outcome::Cancelled));

fn panicked(panic: Box<dyn Any + Send>) -> Action {
    let message = panic.downcast::<String>().map(|message| Cow::Owned(*message));
    let message = message.or_else(|panic| panic.downcast::<&str>().map(|it| Cow::Borrowed(*it)));
    Action { reason: message.ok(), ..Action::failure(Outcome::Panic) }
}

/// When a run times out.
#[inline]
pub(super) fn deadline<K>(shared: &Shared<K>, began: impl FnOnce() -> Tick) -> Tick {
    shared.timeout.map_or(Tick::NEVER, |timeout| began().after(timeout))
}

/// Makes the run's span, and calls the handler in it. The error is the action for a panic.
#[inline(always)]
pub(super) fn call_in_span<K, Fut>(
    guard: &RunGuard<K>,
    driver: &mut Driver,
    handler: impl FnOnce(K) -> Fut,
    key: K,
) -> (Span, Result<Fut, Action>) {
    let (hooks, mut span) = (&guard.shared.hooks, Span::none());
    let called = catch_unwind(AssertUnwindSafe(|| {
        span = match &hooks.span_of {
            Some(span_of) => span_of(&key),
            None => tracing::info_span!("run", queue = hooks.name, failures = guard.failures),
        };
        let _entered = span.enter();
        driver.enter(|| handler(key))
    }));
    (span, called.map_err(panicked))
}

pin_project! {
    // Fields are dropped in order. The handler must have stopped before the guard frees its key,
    // and the key must be free before the scope lets `run` return.
    pub(super) struct Task<K, Fut> {
        #[pin]
        future: Option<Fut>,
        driver: Driver,
        guard: RunGuard<K>,
        deadline: Tick,
        alarm: Alarm,
        has_been_pending: bool,
        cancelled: Option<Listener>,
        scope: Arc<RunScope>,
    }
}

impl<K, Fut: Future<Output: IntoAction>> Task<K, Fut> {
    /// `handler` is its future and its deadline. Without them, the task needs a `call`.
    #[inline]
    pub(super) fn new(
        handler: Option<(Fut, Tick)>,
        guard: RunGuard<K>,
        driver: Driver,
        scope: &Arc<RunScope>,
    ) -> Self {
        let (future, deadline) = handler.map_or((None, Tick::NEVER), |it| (Some(it.0), it.1));
        let (scope, alarm) = (scope.clone(), Alarm::default());
        Self {
            future,
            driver,
            guard,
            deadline,
            alarm,
            has_been_pending: false,
            cancelled: None,
            scope,
        }
    }

    #[inline]
    pub(super) fn guard(self: Pin<&mut Self>) -> &mut RunGuard<K> {
        self.project().guard
    }

    /// Begins the run that the guard now holds. It has an action at once if the handler panicked.
    #[inline]
    pub(super) fn call(
        self: Pin<&mut Self>,
        handler: impl FnOnce(K) -> Fut,
        key: K,
        began: Tick,
    ) -> (Span, Option<Action>) {
        let mut this = self.project();
        *this.deadline = deadline(&this.guard.shared, || began);
        *this.has_been_pending = false;
        this.driver.restart(this.guard.run());
        let (span, called) = call_in_span(this.guard, this.driver, handler, key);
        (span, called.map(|future| this.future.set(Some(future))).err())
    }

    /// Lets go of the last run's context, for a task that now has no run.
    #[inline]
    pub(super) fn rest(self: Pin<&mut Self>) {
        self.project().driver.restart(RunId::MIN);
    }

    pub(super) fn clear_alarm(self: Pin<&mut Self>) {
        *self.project().alarm = Alarm::default();
    }

    /// Ready once the call of `run` or `run_owned` has been cancelled.
    #[inline]
    pub(super) fn poll_cancelled(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.project();
        Pin::new(this.cancelled.get_or_insert_with(|| this.scope.cancel.first_firing())).poll(cx)
    }

    /// Ready once the handler has ended and been dropped.
    #[inline]
    pub(super) fn poll_action(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Action> {
        let mut polled = match catch_unwind(AssertUnwindSafe(|| self.as_mut().poll_handler(cx))) {
            Ok(Poll::Pending) => return Poll::Pending,
            Ok(ready) => ready,
            Err(panic) => Poll::Ready(panicked(panic)),
        };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.project().future.set(None))) {
            polled = Poll::Ready(panicked(panic));
        }
        polled
    }

    #[inline(always)]
    fn poll_handler(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Action> {
        if self.scope.cancel.has_fired() {
            return CANCELLED;
        }
        if self.driver.is_resting() && self.as_mut().poll_worker(cx).is_pending() {
            return self.unless_cut_by_shutdown();
        }
        let (this, mut waits) = (self.as_mut().project(), None);
        let mut future = this.future.as_pin_mut().expect("a task is not polled after it has ended");
        match this.driver.poll(cx, &mut waits, |cx| future.as_mut().poll(cx)) {
            Poll::Ready(output) => Poll::Ready(output.into_action()),
            Poll::Pending => self.while_pending(waits, cx),
        }
    }

    #[inline(never)]
    fn poll_worker(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.project();
        let aside_for = ready!(this.driver.poll_worker(&this.guard.shared, cx));
        *this.deadline = this.deadline.after(aside_for);
        Poll::Ready(())
    }

    /// Ready if the run is cancelled or has timed out.
    #[inline(never)]
    fn while_pending(
        mut self: Pin<&mut Self>,
        waits: Option<Waits>,
        cx: &mut Context<'_>,
    ) -> Poll<Action> {
        if self.as_mut().poll_cancelled(cx).is_ready() {
            return CANCELLED;
        }
        let this = self.as_mut().project();
        let shared = &this.guard.shared;
        // Tokio looks at its timers only now and then, which is too late for a handler that keeps waking itself.
        let is_overdue = replace(this.has_been_pending, true)
            && *this.deadline != Tick::NEVER
            && *this.deadline <= shared.clock.now();
        if is_overdue || this.alarm.poll_lazily(&shared.clock, *this.deadline, cx).is_ready() {
            this.driver.note_timeout();
            return Poll::Ready(Action::failure(Outcome::Timeout));
        }
        if this.driver.record_pending(shared, waits, cx) {
            *this.alarm = Alarm::default();
        }
        self.unless_cut_by_shutdown()
    }

    fn unless_cut_by_shutdown(&self) -> Poll<Action> {
        if self.driver.is_cut_by_shutdown(&self.guard.shared) { CANCELLED } else { Poll::Pending }
    }
}

impl<K: Send + 'static, Fut: Future<Output: IntoAction>> Future for Task<K, Fut> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let action = ready!(self.as_mut().poll_action(cx));
        self.guard().finish(action);
        Poll::Ready(())
    }
}
