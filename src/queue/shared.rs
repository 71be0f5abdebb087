//! The state machine under its mutex, and who is woken after each step.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tracing::Span;

use super::getters::Getters;
use super::metrics::Series;
use super::run_end::RunEnd;
use super::signal::Signal;
use super::state::{Label, Now, State};
use super::store::RunId;
use crate::DefaultHashBuilder;
use crate::collections::wait_list::{WaitList, Wakeups};
use crate::sync::{Mutex, MutexGuard};
use crate::time::Clock;

pub(super) type GroupFn<K> = Box<dyn Fn(&K) -> Option<Label> + Send + Sync>;
/// Gives a tenant and its weight.
pub(super) type TenantFn<K> = Box<dyn Fn(&K) -> (Label, u32) + Send + Sync>;
pub(super) type SpanFn<K> = Box<dyn Fn(&K) -> Span + Send + Sync>;
pub(super) type ShowFn<K> = Box<dyn Fn(&K) -> String + Send + Sync>;
pub(super) type RunEndFn<K> = Box<dyn Fn(&RunEnd<'_, K>) + Send + Sync>;

/// The name, and the closures that run outside the mutex.
pub(super) struct Hooks<K> {
    pub(super) name: Option<String>,
    pub(super) group_of: Option<GroupFn<K>>,
    pub(super) tenant_of: Option<TenantFn<K>>,
    pub(super) span_of: Option<SpanFn<K>>,
    pub(super) show_key: Option<ShowFn<K>>,
    pub(super) on_run_end: Vec<RunEndFn<K>>,
    /// For those two. The end of a run knows no bounds on `K`, and its handler owns the other copy.
    pub(super) clone_key: Option<fn(&K) -> K>,
}

pub(super) struct Shared<K> {
    inner: Mutex<Inner<K>>,
    hasher: DefaultHashBuilder,
    pub(super) clock: Clock,
    pub(super) hooks: Hooks<K>,
    pub(super) timeout: Option<Duration>,
    series: Option<Series>,
    /// Fires when the queue is first told to shut down.
    pub(super) closed: Arc<Signal>,
    /// Fires at a `close` or an `abort`, which cancel the runs that stand aside.
    pub(super) halted: Arc<Signal>,
    /// Fires when the queue is idle, if `idle_is_awaited`.
    pub(super) idle: Arc<Signal>,
}

pub(super) struct Inner<K> {
    pub(super) state: State<K>,
    pub(super) getters: Getters,
    /// The runs that stood aside and want a worker. None is free while there are any.
    pub(super) returning: WaitList<(RunId, Waker)>,
    /// For each call of `run`, what cancels its handlers.
    pub(super) cancellers: WaitList<Arc<Signal>>,
    pub(super) idle_is_awaited: bool,
    /// Whether anybody may wait or observe, so that a step has to be followed up. Whoever begins to
    /// wait sets it.
    pub(super) is_attended: bool,
}

impl<K> Inner<K> {
    #[inline]
    fn has_waiters(&self) -> bool {
        !self.getters.is_empty() || !self.returning.is_empty() || self.idle_is_awaited
    }
}

impl<K> Shared<K> {
    pub(super) fn new(
        state: State<K>,
        hooks: Hooks<K>,
        timeout: Option<Duration>,
        series: Option<Series>,
    ) -> Self {
        Self {
            inner: Mutex::new(Inner {
                state,
                getters: Getters::default(),
                returning: WaitList::default(),
                cancellers: WaitList::default(),
                idle_is_awaited: false,
                is_attended: series.is_some(),
            }),
            hasher: DefaultHashBuilder::default(),
            clock: Clock::new(),
            hooks,
            timeout,
            series,
            closed: Arc::default(),
            halted: Arc::default(),
            idle: Arc::default(),
        }
    }

    #[inline]
    pub(super) fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> u32 {
        self.hasher.hash_one(key) as u32
    }

    /// The only way to the state. Whatever `step` changes, whoever can now go on is woken, and
    /// wakers, destructors and the metrics recorder run only after the mutex is released.
    #[inline(always)]
    pub(super) fn step<R>(&self, step: impl FnOnce(&mut Inner<K>, &mut Now<'_>) -> R) -> R {
        self.step_and_wrap(step, |result| result)
    }

    /// As `step`, for a result that `wrap` turns into a guard. That happens before foreign code
    /// runs, so a panic there drops the guard. Where none runs it happens after the unlock, which
    /// lets the compiler keep the result in registers.
    #[inline(always)]
    pub(super) fn step_and_wrap<T, R>(
        &self,
        step: impl FnOnce(&mut Inner<K>, &mut Now<'_>) -> T,
        wrap: impl FnOnce(T) -> R,
    ) -> R {
        let mut now = Now::new(&self.clock);
        let mut inner = self.inner.lock();
        inner.state.catch_up(&mut now);
        let result = step(&mut inner, &mut now);
        if !inner.is_attended && inner.state.discards.is_empty() {
            drop(inner);
            return wrap(result);
        }
        let result = wrap(result);
        self.follow_up(inner, &mut now);
        result
    }

    #[inline(never)]
    fn follow_up(&self, mut guard: MutexGuard<'_, Inner<K>>, now: &mut Now<'_>) {
        // With metrics on, every step comes here, and most have nobody to wake.
        let is_quiet = !guard.has_waiters() && guard.state.discards.is_empty();
        if let Some(series) = self.series.as_ref().filter(|_| is_quiet) {
            let report = guard.state.take_report(now);
            drop(guard);
            return report.into_iter().for_each(|report| series.publish(&report));
        }
        self.wake_and_publish(guard, now);
    }

    #[inline(never)]
    fn wake_and_publish(&self, guard: MutexGuard<'_, Inner<K>>, now: &mut Now<'_>) {
        let mut wakeups = Wakeups::default();
        // Bound again after the wakers, so that it is released before them even in a panic.
        let mut guard = guard;
        let inner = &mut *guard;
        while !inner.returning.is_empty() && inner.state.has_free_worker() {
            let (run, waker) = inner.returning.pop_front().expect("the list is not empty");
            inner.state.return_to_work(run, now);
            wakeups.push(waker);
        }
        if !inner.getters.is_empty() {
            inner.getters.wake_for(inner.state.outlook(now), now, &mut wakeups);
        }
        if inner.idle_is_awaited && inner.state.is_idle() {
            inner.idle_is_awaited = false;
            self.idle.fire(&mut wakeups);
        }
        let report = inner.state.take_report(now);
        inner.is_attended = inner.has_waiters() || report.is_some();
        let _discards = std::mem::take(&mut inner.state.discards);
        drop(guard);

        if let (Some(report), Some(series)) = (report, &self.series) {
            series.publish(&report);
        }
    }
}

impl<K> Drop for Shared<K> {
    fn drop(&mut self) {
        if let Some(series) = &self.series {
            // Nothing runs, since an item keeps its queue alive. The step publishes what a panic left.
            series.withdraw(self.step(|inner, _| inner.state.stats().ready));
        }
    }
}
