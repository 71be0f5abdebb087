//! Ending a run, by its action or by a drop.

use std::convert::identity;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::shared::{Inner, Shared};
use crate::explain::text::cut;
use crate::queue::action::Action;
use crate::queue::outcome::{Next, Outcome, Terms, Verdict};
use crate::queue::state::{Finished, Now, Started};
use crate::queue::store::RunId;
use crate::time::Tick;

/// Ends its run as a failure unless it is finished. It is apart from the key, because `run` gives
/// that to the handler.
pub(super) struct RunGuard<K> {
    pub(super) shared: Arc<Shared<K>>,
    run: Option<RunId>,
    pub(super) failures: u32,
}

impl<K: Send + 'static> RunGuard<K> {
    #[inline(always)]
    #[track_caller]
    pub(super) fn finish(&mut self, action: Action) {
        self.finish_then(action, false, |_, _| None);
    }

    /// Unless the time has reached `until`, this guards the run of the next key from the same step on,
    /// and puts that key in `next`, where it outlasts a panic. A panic in the key's `Clone` goes there too,
    /// so that it cannot cut the end of this run short. `time` is set to that of the step.
    #[inline]
    pub(super) fn finish_and_take(
        &mut self,
        action: Action,
        until: Tick,
        time: &mut Tick,
        next: &mut Option<thread::Result<K>>,
    ) where
        K: Clone,
    {
        self.finish_then(action, true, |inner, now| {
            *time = now.get();
            let start = AssertUnwindSafe(|| inner.start_for_task(now));
            let started = (*time < until).then(|| catch_unwind(start))?.transpose()?;
            let run = started.as_ref().ok().map(|started| (started.run, started.failures));
            *next = Some(started.map(|started| started.key));
            run
        });
    }

    #[inline(always)]
    #[track_caller]
    fn finish_then(&mut self, action: Action, starts_next: bool, start_next: impl StartNext<K>) {
        let Some(run) = self.run else { return };
        let Action { next, terms, reason } =
            self.shared.report_end(run, self.failures, action, true);
        let is_success = terms.verdict == Verdict::Success && reason.is_none();
        match next {
            Next::Nothing if is_success && terms.outcome == Outcome::Done => {
                self.finish_done(run, starts_next, start_next);
            }
            Next::Requeue(delay) if is_success => {
                self.finish_requeue(run, delay, terms, start_next);
            }
            next => self.finish_with_more(run, Action { next, terms, reason }, start_next),
        }
    }

    fn finish_done(&mut self, run: RunId, starts_next: bool, start_next: impl StartNext<K>) {
        self.finish_success(run, (None, Terms::of(Outcome::Done)), !starts_next, start_next);
    }

    fn finish_requeue(
        &mut self,
        run: RunId,
        delay: Duration,
        terms: Terms,
        start_next: impl StartNext<K>,
    ) {
        self.finish_success(run, (Some(delay), terms), false, start_next);
    }

    /// Inlined into the two above, so that each keeps only its own case.
    #[inline(always)]
    fn finish_success(
        &mut self,
        run: RunId,
        (delay, terms): (Option<Duration>, Terms),
        may_be_untimed: bool,
        start_next: impl StartNext<K>,
    ) {
        self.run = None;
        // Declared outside the step, so that it is dropped outside the mutex even in a panic.
        let mut _key = None;
        self.shared.quick_step(
            &mut self.shared.now(),
            |state| may_be_untimed && state.can_finish_untimed(run),
            #[inline(always)]
            |inner, now| {
                _key = inner.state.finish_success(run, delay, terms, now);
                if let Some((run, failures)) = start_next(inner, now) {
                    (self.run, self.failures) = (Some(run), failures);
                }
            },
            identity,
        );
    }

    #[track_caller]
    fn finish_with_more(&mut self, run: RunId, action: Action, start_next: impl StartNext<K>) {
        self.run = None;
        let (reason, Action { next, terms, .. }) = (action.reason().map(cut), action);
        let (mut awaited, mut _key, mut watcher) = (None, None, None);
        let next = next.map_wait(|future| awaited.insert(future).canceller());
        let step = |inner: &mut Inner<K>, now: &mut Now<'_>| {
            let wait;
            inner.state.learn_to_box_keys();
            Finished { wait, key: _key } = inner.state.finish(run, next, terms, reason, now);
            // Made within the step, so that a waker that panics after it still ends the wait.
            watcher = wait.and_then(|(wait, link)| {
                let queue = Arc::downgrade(&self.shared);
                Some(awaited.take()?.watcher(link, move || {
                    if let Some(queue) = queue.upgrade() {
                        queue.step(|inner, now| inner.state.end_wait(wait, now));
                    }
                }))
            });
            if let Some((run, failures)) = start_next(inner, now) {
                (self.run, self.failures) = (Some(run), failures);
            }
        };
        self.shared.quick_step(&mut self.shared.now(), |_| false, step, identity);
        if let Some(watcher) = watcher {
            watcher.start();
        }
    }
}

/// Called in the step that ends a run. It may start another, and returns that with its key's failures.
trait StartNext<K>: FnOnce(&mut Inner<K>, &mut Now<'_>) -> Option<(RunId, u32)> {}

impl<K, F: FnOnce(&mut Inner<K>, &mut Now<'_>) -> Option<(RunId, u32)>> StartNext<K> for F {}

impl<K> RunGuard<K> {
    #[inline]
    pub(super) fn new(shared: &Arc<Shared<K>>, run: RunId, failures: u32) -> Self {
        Self { shared: shared.clone(), run: Some(run), failures }
    }

    /// Guards no run until `begin`.
    pub(super) fn idle(shared: &Arc<Shared<K>>) -> Self {
        Self { shared: shared.clone(), run: None, failures: 0 }
    }

    #[inline]
    pub(super) fn begin(&mut self, started: Started<K>) -> K {
        (self.run, self.failures) = (Some(started.run), started.failures);
        started.key
    }

    pub(super) fn run(&self) -> RunId {
        self.run.expect("a run is not used after it has ended")
    }

    #[cold]
    fn abandon(&self, run: RunId) {
        let retry = Next::Retry(Duration::ZERO);
        let outcome = if thread::panicking() { Outcome::Panic } else { Outcome::Cancelled };
        let action = self.shared.report_end(run, self.failures, Action::failure(outcome), false);
        self.shared.step(|inner, now| inner.state.finish(run, retry, action.terms, None, now));
    }
}

impl<K> Drop for RunGuard<K> {
    #[inline]
    fn drop(&mut self) {
        if let Some(run) = self.run {
            self.abandon(run);
        }
    }
}
