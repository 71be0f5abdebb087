//! The state machine under its mutex, and who is woken after each step.
//!
//! A *step* is one hold of the mutex. It catches up with the clock, makes one call of the state machine, and
//! works out who can now go on. Invariants:
//!
//! - Whoever waits has set `is_attended` under the mutex, so no later step can miss it.
//! - Wakers, destructors and the metrics recorder run only after the mutex is released. Any of them may call
//!   back into the queue, or panic.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::getters::Getters;
use super::hooks::Hooks;
use super::metrics::Series;
use crate::DefaultHashBuilder;
use crate::collections::wait_list::{WaitList, Wakeups};
use crate::context::{Dependent, Dependents, Queue, RunLink};
use crate::queue::options::AddOptions;
use crate::queue::state::{Now, Started, State};
use crate::queue::store::RunId;
use crate::sync::signal::{Listener, Signal};
use crate::sync::{Mutex, MutexGuard};
use crate::time::Clock;

pub(crate) struct Shared<K> {
    inner: Mutex<Inner<K>>,
    hasher: DefaultHashBuilder,
    pub(crate) clock: Clock,
    pub(crate) hooks: Hooks<K>,
    pub(crate) timeout: Option<Duration>,
    series: Option<Series>,
    is_timed: bool,
    is_adaptive: bool,
    /// Fires when the queue is first told to shut down.
    pub(crate) closed: Arc<Signal>,
    /// Fires at a `close` or an `abort`, which cancel the runs that have done nothing but wait.
    pub(crate) halted: Arc<Signal>,
    /// Fires when the queue is idle, if `idle_is_awaited`.
    pub(crate) idle: Arc<Signal>,
    /// The state's own flag, which a throttle reads without the mutex.
    holds_calls_back: Arc<AtomicBool>,
    /// Fires when the runs that were held back from a call should ask again.
    calls_allowed: Arc<Signal>,
}

pub(crate) struct Inner<K> {
    pub(in crate::queue) state: State<K>,
    pub(super) getters: Getters,
    /// For each call of `run` or `run_owned`, what cancels its handlers.
    pub(crate) runners: WaitList<Arc<Signal>>,
    pub(crate) idle_is_awaited: bool,
    /// Whether anybody may wait or observe, so that a step has to be followed up. Whoever begins to
    /// wait sets it.
    pub(crate) is_attended: bool,
}

impl<K> Inner<K> {
    #[inline]
    fn has_waiters(&self) -> bool {
        !self.getters.is_empty() || self.state.has_stalled_runs() || self.idle_is_awaited
    }

    /// Whether somebody will take the next key, and watches the queue's deadlines. Only then may a woken
    /// run be made to wait for either.
    fn has_taker(&self) -> bool {
        self.getters.any_is_pending() || !self.runners.is_empty()
    }

    /// For a task of `run_owned`, which goes on to call the handler.
    #[inline(always)]
    pub(super) fn start_for_task(&mut self, now: &mut Now<'_>) -> Option<Started<K>>
    where
        K: Clone,
    {
        let started = self.state.start(now)?;
        self.getters.expect_busy_thread();
        Some(started)
    }

    pub(super) fn resume_runs(&mut self, now: &mut Now<'_>) {
        self.state.resume_runs(self.has_taker(), now);
    }
}

impl<K> Shared<K> {
    pub(in crate::queue) fn new(
        state: State<K>,
        hooks: Hooks<K>,
        timeout: Option<Duration>,
        series: Option<Series>,
    ) -> Self {
        Self {
            holds_calls_back: state.holds_calls_back(),
            calls_allowed: Arc::default(),
            is_timed: state.is_timed(),
            is_adaptive: state.is_adaptive(),
            inner: Mutex::new(Inner {
                state,
                getters: Getters::default(),
                runners: WaitList::default(),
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
    pub(crate) fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> u32 {
        self.hasher.hash_one(key) as u32
    }

    #[cfg(all(feature = "test-hooks", not(test)))]
    pub(crate) fn is_locked(&self) -> bool {
        self.inner.is_locked()
    }

    /// After a shutdown this is the end of the last run, since no later add is handed out.
    pub(crate) fn next_idle(&self) -> Listener {
        self.step(|inner, _| {
            (inner.idle_is_awaited, inner.is_attended) = (true, true);
            self.idle.next_firing()
        })
    }

    /// The time for a step. Where nearly every step needs it, it is read before the mutex is taken.
    #[inline(always)]
    pub(crate) fn now(&self) -> Now<'_> {
        if self.is_timed { Now::at(&self.clock, self.clock.now()) } else { Now::new(&self.clock) }
    }

    /// The way to the state, which has fired every timer that has run out. Whatever `step` changes, whoever
    /// can now go on is woken. Wakers, destructors and the metrics recorder run after the mutex is released.
    #[inline(always)]
    pub(crate) fn step<R>(&self, step: impl FnOnce(&mut Inner<K>, &mut Now<'_>) -> R) -> R {
        let now = &mut self.now();
        let mut inner = self.lock(now, |_| false, false);
        let result = step(&mut inner, now);
        self.unlock(inner, now, || result)
    }

    /// As `step`, for an add, a hand-out or the end of a run. Those need not wait for a backlog of timers, and
    /// `is_untimed` says whether this one can do without the clock.
    ///
    /// `wrap` may turn the result into a guard. That happens before user code runs, so a panic there drops
    /// the guard. Where none runs it happens after the unlock, which keeps the result in registers.
    #[inline(always)]
    pub(in crate::queue) fn quick_step<T, R>(
        &self,
        now: &mut Now<'_>,
        is_untimed: impl FnOnce(&State<K>) -> bool,
        step: impl FnOnce(&mut Inner<K>, &mut Now<'_>) -> T,
        wrap: impl FnOnce(T) -> R,
    ) -> R {
        let mut inner = self.lock(now, is_untimed, true);
        let result = step(&mut inner, now);
        self.unlock(inner, now, || wrap(result))
    }

    /// Reads what no timer can change. It is no step, so it fires none and wakes nobody.
    #[inline]
    pub(super) fn look<R>(&self, look: impl FnOnce(&State<K>, &mut Now<'_>) -> R) -> R {
        let now = &mut self.now();
        look(&self.inner.lock().state, now)
    }

    /// Takes the mutex, and catches up with the clock unless the step `is_untimed`. If that takes more than one
    /// part, it lets other callers in between them, or leaves the rest if the step `may_lag`.
    #[inline(always)]
    fn lock(
        &self,
        now: &mut Now<'_>,
        is_untimed: impl FnOnce(&State<K>) -> bool,
        may_lag: bool,
    ) -> MutexGuard<'_, Inner<K>> {
        let mut inner = self.inner.lock();
        if inner.state.has_deadlines() && (inner.is_attended || !is_untimed(&inner.state)) {
            inner.state.catch_up(now);
            if inner.state.is_behind() && !(may_lag && inner.state.may_lag()) {
                return self.catch_up_fully(inner, now);
            }
        }
        inner
    }

    #[cold]
    fn catch_up_fully<'a>(
        &'a self,
        mut inner: MutexGuard<'a, Inner<K>>,
        now: &mut Now<'_>,
    ) -> MutexGuard<'a, Inner<K>> {
        while inner.state.is_behind() {
            drop(inner);
            inner = self.inner.lock();
            inner.state.catch_up(now);
        }
        inner
    }

    #[inline(always)]
    fn unlock<R>(
        &self,
        inner: MutexGuard<'_, Inner<K>>,
        now: &mut Now<'_>,
        result: impl FnOnce() -> R,
    ) -> R {
        if !inner.is_attended && inner.state.discards.is_empty() {
            drop(inner);
            return result();
        }
        let result = result();
        self.follow_up(inner, now);
        result
    }

    #[inline(never)]
    fn follow_up(&self, mut guard: MutexGuard<'_, Inner<K>>, now: &mut Now<'_>) {
        // With metrics on, or during a drain, every step comes here, and most have nobody to wake.
        let Inner { state, getters, idle_is_awaited, .. } = &*guard;
        let may_wake =
            !getters.is_empty() || state.has_stalled_runs() || !state.discards.is_empty();
        if may_wake || (*idle_is_awaited && state.is_idle()) {
            return self.wake_and_publish(guard, now);
        }
        let Some(series) = &self.series else {
            guard.is_attended = *idle_is_awaited;
            return;
        };
        let report = guard.state.take_report(now);
        drop(guard);
        report.into_iter().for_each(|report| series.publish(&report));
    }

    #[inline(never)]
    fn wake_and_publish(&self, guard: MutexGuard<'_, Inner<K>>, now: &mut Now<'_>) {
        let mut wakeups = Wakeups::default();
        // Bound again after the wakers, so that it is released before them even in a panic.
        let mut guard = guard;
        let inner = &mut *guard;
        if inner.state.has_stalled_runs() {
            inner.resume_runs(now);
            if inner.state.release_held_calls(inner.has_taker(), now) {
                self.calls_allowed.fire(&mut wakeups);
            }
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

impl<K: Send + 'static> Queue for Shared<K> {
    fn link(self: Arc<Self>, run: RunId) -> RunLink {
        // No step, since the caller may hold a mutex that a step's wake-ups would take.
        self.inner.lock().state.link(run, Arc::<Self>::downgrade(&self))
    }

    fn wake(&self, link: &RunLink) {
        self.step(|inner, now| {
            inner.is_attended = true;
            inner.state.wake(link, now);
            inner.resume_runs(now);
            inner.state.mark_if_stalled(link);
        });
    }

    fn dependent(self: Arc<Self>, link: &RunLink) -> Option<Arc<Dependent>> {
        self.inner.lock().state.dependent_of_run(link, Arc::<Self>::downgrade(&self))
    }

    fn holds_calls_back(&self) -> bool {
        self.holds_calls_back.load(Ordering::Relaxed)
    }

    fn allow_call(&self, link: &RunLink) -> Result<(), Listener> {
        self.step(|inner, now| {
            inner.is_attended = true;
            let is_allowed = inner.state.allow_call(link, inner.has_taker(), now);
            if is_allowed { Ok(()) } else { Err(self.calls_allowed.next_firing()) }
        })
    }

    fn holds_up_reply(&self, run: RunId, reply: usize) -> bool {
        self.inner.lock().state.holds_up_reply(run, reply)
    }

    fn is_adaptive(&self) -> bool {
        self.is_adaptive
    }

    fn note_refusal(&self, link: &RunLink) {
        self.step(|inner, now| inner.state.set_refused(link, true, now));
    }

    fn note_repeat(&self, link: &RunLink) {
        self.step(|inner, now| inner.state.set_refused(link, false, now));
    }
}

impl<K: Send + 'static> Dependents for Shared<K> {
    fn add(&self, dependent: &Dependent, relabels: bool) {
        let (hooks, mut labels, mut options) = (&self.hooks, None, Some(AddOptions::new()));
        let relabels = relabels && hooks.has_labels();
        let needs_key = relabels || hooks.on_notify.is_some();
        if let Some(clone_key) = hooks.clone_key.get().filter(|_| needs_key) {
            let Some(key) = self.step(|inner, _| inner.state.key_of(dependent).map(clone_key))
            else {
                return;
            };
            options = hooks.on_notify.as_ref().map_or(options, |hook| hook(&key));
            labels = options.filter(|_| relabels).map(|_| hooks.labels_of(&key));
        }
        // The dependent is looked up again, so a key that has been removed meanwhile does not come back.
        if let Some(options) = options {
            self.step(|inner, now| {
                inner.state.add_dependent(dependent, labels.as_mut(), options, now)
            });
        }
    }

    fn release(&self, dependent: &Dependent) {
        self.step(|inner, _| inner.state.release_dependent(dependent));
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
