//! A key that has been handed out.

use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::Arc;
use std::thread;

use super::action::Action;
use super::aside::step_item_aside;
use super::outcome::{Next, Outcome};
use super::shared::{Inner, Shared};
use super::state::{Finished, Now, Started};
use super::store::RunId;
use crate::explain::text::cut;
use crate::sync;
use crate::time::Tick;

/// A key that is being worked on, from [`WorkQueue::get`](crate::WorkQueue::get).
///
/// While it exists, the key is not handed out again, and takes up one of the queue's concurrency.
/// Dropping it unfinished counts as [`Action::retry`].
#[must_use = "dropping an item unfinished counts as a failure"]
pub struct Item<K> {
    pub(super) guard: RunGuard<K>,
    pub(super) key: K,
}

impl<K: Clone> Item<K> {
    #[inline(always)]
    pub(super) fn take(shared: &Arc<Shared<K>>) -> Option<Self> {
        shared.step_and_wrap(
            #[inline(always)]
            |inner, now| inner.state.start(now),
            |started| started.map(|started| Self::new(shared, started)),
        )
    }
}

impl<K> Item<K> {
    #[inline]
    pub(super) fn new(shared: &Arc<Shared<K>>, started: Started<K>) -> Self {
        let Started { key, run, failures } = started;
        Self { guard: RunGuard { shared: shared.clone(), run: Some(run), failures }, key }
    }

    /// The key to work on.
    pub fn key(&self) -> &K {
        &self.key
    }

    /// How many times the key has failed since it last succeeded.
    pub fn failures(&self) -> u32 {
        self.guard.failures
    }

    /// Awaits `future`, and lends this item's worker to other keys while it is pending. `future` is
    /// polled only while the item has a worker. See [`step_aside`](crate::step_aside). To wait for
    /// several things at once, put the `join` inside.
    ///
    /// Unlike a handler, an item is not cancelled by a shutdown. Select on
    /// [`closed`](crate::WorkQueue::closed) inside `future` for that.
    ///
    /// # Cancel safety
    ///
    /// If this is dropped while it waits, the item counts against the concurrency again at once, even
    /// if that is more than it allows. So put a timeout inside it, not around it.
    ///
    /// Once `future` has woken it, a worker is kept for it until it is polled or dropped, as a
    /// semaphore keeps a permit. So go on polling it while you wait in `get`.
    #[track_caller]
    pub fn step_aside<F: IntoFuture>(&mut self, future: F) -> impl Future<Output = F::Output> {
        let at = Location::caller();
        step_item_aside(&self.guard.shared, self.guard.run(), at, future.into_future())
    }
}

impl<K: Send + 'static> Item<K> {
    /// Ends the run, and says what happens to the key next.
    ///
    /// # Panics
    ///
    /// For an [`Action::wait_for`] outside a tokio runtime, which has nowhere to poll the future.
    /// The key is not lost: its wait counts as ended.
    #[inline(always)]
    #[track_caller]
    pub fn finish(mut self, action: Action) {
        self.guard.finish(action);
    }
}

impl<K: fmt::Debug> fmt::Debug for Item<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Item").field("key", &self.key).field("failures", &self.failures()).finish()
    }
}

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
        self.finish_then(action, |_, _| None);
    }

    /// Unless the time has reached `until`, this guards the run of the next key from the same step on,
    /// and puts that key in `next`, where it outlasts a panic. A panic in the key's `Clone` goes there too,
    /// so that it cannot cut the end of this run short.
    #[inline]
    pub(super) fn finish_and_take(
        &mut self,
        action: Action,
        until: Tick,
        next: &mut Option<thread::Result<K>>,
    ) where
        K: Clone,
    {
        self.finish_then(action, |inner, now| {
            // A run that stood aside gets the worker first.
            let may_start = inner.returning.is_empty() && !now.has_reached(until);
            let start = AssertUnwindSafe(|| inner.state.start(now));
            let started = may_start.then(|| catch_unwind(start))?.transpose()?;
            let run = started.as_ref().ok().map(|started| (started.run, started.failures));
            *next = Some(started.map(|started| started.key));
            run
        });
    }

    #[inline(always)]
    #[track_caller]
    fn finish_then(&mut self, action: Action, start_next: impl StartNext<K>) {
        let Some(run) = self.run else { return };
        let has_no_audience = self.shared.hooks.on_run_end.is_empty();
        match action {
            Action { next: Next::Nothing, terms, reason: None }
                if terms.outcome == Outcome::Done && has_no_audience =>
            {
                self.finish_done(run, start_next);
            }
            // Taken apart, so that the short path need not build the action in memory.
            Action { next, terms, reason } => {
                self.finish_with_more(run, Action { next, terms, reason }, start_next);
            }
        }
    }

    fn finish_done(&mut self, run: RunId, start_next: impl StartNext<K>) {
        self.run = None;
        // Declared outside the step, so that it is dropped outside the mutex even in a panic.
        let mut _key = None;
        self.shared.step(
            #[inline(always)]
            |inner, now| {
                _key = inner.state.finish_done(run, now);
                if let Some((run, failures)) = start_next(inner, now) {
                    (self.run, self.failures) = (Some(run), failures);
                }
            },
        );
    }

    #[track_caller]
    fn finish_with_more(&mut self, run: RunId, action: Action, start_next: impl StartNext<K>) {
        self.shared.report_end(run, self.failures, &action, true);
        self.run = None;
        let (reason, Action { next, terms, .. }) = (action.reason().map(cut), action);
        let (mut awaited, mut _key, mut watcher) = (None, None, None);
        let next = next.map_wait(|future| awaited.insert(future).canceller());
        self.shared.step(|inner, now| {
            let wait;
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
        });
        if let Some(watcher) = watcher {
            sync::spawn(watcher);
        }
    }
}

/// Called in the step that ends a run. It may start another, and returns that with its key's failures.
trait StartNext<K>: FnOnce(&mut Inner<K>, &mut Now<'_>) -> Option<(RunId, u32)> {}

impl<K, F: FnOnce(&mut Inner<K>, &mut Now<'_>) -> Option<(RunId, u32)>> StartNext<K> for F {}

impl<K> RunGuard<K> {
    pub(super) fn run(&self) -> RunId {
        self.run.expect("a run is not used after it has ended")
    }

    #[cold]
    fn abandon(&self, run: RunId) {
        let retry = Next::Retry(std::time::Duration::ZERO);
        let outcome = if thread::panicking() { Outcome::Panic } else { Outcome::Cancelled };
        let action = Action::failure(outcome);
        self.shared.report_end(run, self.failures, &action, false);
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
