//! The state machine under its mutex, and who is woken after each step.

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
use crate::queue::state::{Now, State};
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

    /// After a shutdown this is the end of the last run, since no later add is handed out.
    pub(crate) fn next_idle(&self) -> Listener {
        self.step(|inner, _| {
            (inner.idle_is_awaited, inner.is_attended) = (true, true);
            self.idle.next_firing()
        })
    }

    /// The only way to the state. Whatever `step` changes, whoever can now go on is woken, and
    /// wakers, destructors and the metrics recorder run only after the mutex is released.
    #[inline(always)]
    pub(crate) fn step<R>(&self, step: impl FnOnce(&mut Inner<K>, &mut Now<'_>) -> R) -> R {
        self.step_and_wrap(step, |result| result)
    }

    /// As `step`, for a result that `wrap` turns into a guard. That happens before foreign code
    /// runs, so a panic there drops the guard. Where none runs it happens after the unlock, which
    /// lets the compiler keep the result in registers.
    #[inline(always)]
    pub(crate) fn step_and_wrap<T, R>(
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
