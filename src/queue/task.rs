//! The task of one run: its handler, with a timeout, a way to cancel it, and its time aside.

use std::any::Any;
use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tokio::task::coop;
use tracing::Span;

use super::action::{Action, IntoAction};
use super::aside::{Absence, Marks};
use super::item::RunGuard;
use super::outcome::Outcome;
use super::shared::Shared;
use super::signal::{Listener, Signal};
use crate::collections::wait_list::Wakeups;
use crate::time::{Alarm, Tick};

/// What the tasks of one call of `run` share. The last of them to end drops it.
pub(super) struct RunScope {
    pub(super) cancel: Arc<Signal>,
    pub(super) ended: Arc<Signal>,
}

impl Drop for RunScope {
    fn drop(&mut self) {
        self.ended.fire(&mut Wakeups::default());
    }
}

fn panicked(panic: Box<dyn Any + Send>) -> Action {
    let message = panic.downcast::<String>().map(|message| Cow::Owned(*message));
    let message = message.or_else(|panic| panic.downcast::<&str>().map(|it| Cow::Borrowed(*it)));
    Action { reason: message.ok(), ..Action::failure(Outcome::Panic) }
}

/// When a run that begins now times out.
#[inline]
pub(super) fn deadline<K>(shared: &Shared<K>) -> Tick {
    shared.timeout.map_or(Tick::NEVER, |timeout| shared.clock.now().after(timeout))
}

/// Makes the run's span, and calls the handler in it. The error is the action for a panic.
#[inline]
pub(super) fn call_in_span<K, Fut>(
    guard: &RunGuard<K>,
    handler: impl FnOnce(K) -> Fut,
    key: K,
) -> (Span, Result<Fut, Action>) {
    let (hooks, mut span) = (&guard.shared.hooks, Span::none());
    let called = catch_unwind(AssertUnwindSafe(|| {
        span = match &hooks.span_of {
            Some(span_of) => span_of(&key),
            None => tracing::info_span!("run", queue = hooks.name, failures = guard.failures),
        };
        span.in_scope(|| handler(key))
    }));
    (span, called.map_err(panicked))
}

pin_project! {
    // Fields are dropped in order. The handler must have stopped before the guard frees its key,
    // and the key must be free before the scope lets `run` return.
    pub(super) struct Task<K, Fut> {
        #[pin]
        future: Option<Fut>,
        aside: Option<Box<Aside<K>>>,
        guard: RunGuard<K>,
        marks: Marks,
        deadline: Tick,
        alarm: Alarm,
        cancelled: Option<Listener>,
        scope: Arc<RunScope>,
    }
}

/// Boxed, so that a handler that never steps aside does not pay for it.
struct Aside<K> {
    absence: Absence<K>,
    since: Tick,
    halted: Listener,
}

impl<K, Fut: Future<Output: IntoAction>> Task<K, Fut> {
    /// `handler` is its future and its deadline. Without them, the task needs a `call`.
    #[inline]
    pub(super) fn new(
        handler: Option<(Fut, Tick)>,
        guard: RunGuard<K>,
        scope: &Arc<RunScope>,
    ) -> Self {
        let (future, deadline) = handler.map_or((None, Tick::NEVER), |it| (Some(it.0), it.1));
        let (scope, marks, alarm) = (scope.clone(), Marks::default(), Alarm::default());
        Self { future, aside: None, guard, marks, deadline, alarm, cancelled: None, scope }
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
    ) -> (Span, Option<Action>) {
        let mut this = self.project();
        (*this.deadline, *this.marks) = (deadline(&this.guard.shared), Marks::default());
        let (span, called) = call_in_span(this.guard, handler, key);
        (span, called.map(|future| this.future.set(Some(future))).err())
    }

    /// Ready once the handler has ended and been dropped.
    #[inline]
    pub(super) fn poll_action(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Action> {
        let polled = catch_unwind(AssertUnwindSafe(|| self.as_mut().poll_handler(cx)));
        let action = ready!(polled.unwrap_or_else(|panic| Poll::Ready(panicked(panic))));

        let mut this = self.project();
        let dropped = catch_unwind(AssertUnwindSafe(|| this.future.set(None)));
        // It refers to the run, so it must not outlast it.
        *this.aside = None;
        Poll::Ready(dropped.map_or_else(panicked, |()| action))
    }

    fn poll_handler(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Action> {
        const CANCELLED: Poll<Action> = Poll::Ready(Action::failure(Outcome::Cancelled));

        let this = self.project();
        let shared = &this.guard.shared;
        if this.scope.cancel.has_fired() {
            return CANCELLED;
        }
        if let Some(aside) = this.aside {
            if Pin::new(&mut aside.halted).poll(cx).is_ready() {
                return CANCELLED;
            }
            ready!(aside.absence.poll_end(cx));
            *this.deadline = this.deadline.after(shared.clock.now().since(aside.since));
            *this.aside = None;
        }

        let future = this.future.as_pin_mut().expect("a task is not polled after it has ended");
        if let Poll::Ready(output) = this.marks.collect(|| future.poll(cx)) {
            return Poll::Ready(output.into_action());
        }
        let cancelled = this.cancelled.get_or_insert_with(|| this.scope.cancel.first_firing());
        if Pin::new(cancelled).poll(cx).is_ready() {
            return CANCELLED;
        }

        let steps_aside = this.marks.latest().map(|wait| (wait, shared.clock.now()));
        if let Some((wait, since)) = steps_aside.filter(|(_, now)| now < this.deadline) {
            // The future may be ready, and only have yielded. The next poll tells.
            if !coop::has_budget_remaining() {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            *this.alarm = Alarm::default();
            let absence = Absence::begin(shared, this.guard.run(), wait, cx.waker(), false);
            let halted = shared.halted.first_firing();
            let aside = this.aside.insert(Box::new(Aside { absence, since, halted }));
            ready!(Pin::new(&mut aside.halted).poll(cx));
            return CANCELLED;
        }
        ready!(this.alarm.poll_until(&shared.clock, *this.deadline, cx));
        Poll::Ready(Action::failure(Outcome::Timeout))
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
