//! A key that has been handed out.

use std::fmt;
use std::sync::Arc;

use super::action::Outcome;
use super::parked::Awaited;
use super::shared::Shared;
use super::state::{Finished, Next, RunId, Started};
use super::{Action, Priority};

/// A key that is being worked on, from [`WorkQueue::get`](crate::WorkQueue::get).
///
/// While it exists, the key is not handed out again, and takes up one of the queue's concurrency.
/// Dropping it unfinished counts as [`Action::retry`].
#[must_use = "dropping an item unfinished counts as a failure"]
pub struct Item<K> {
    pub(super) claim: Claim<K>,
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
        Self { claim: Claim { shared: shared.clone(), run: Some(run), failures }, key }
    }

    /// Undoes `new`. The caller takes over the duty to end the run.
    pub(super) fn into_started(self) -> Started<K> {
        let Self { mut claim, key } = self;
        let run = claim.run.take().expect("an item that exists is unfinished");
        Started { key, run, failures: claim.failures }
    }

    /// The key to work on.
    pub fn key(&self) -> &K {
        &self.key
    }

    /// How many times the key has failed since it last succeeded.
    pub fn failures(&self) -> u32 {
        self.claim.failures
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
        self.claim.finish(action);
    }
}

impl<K: fmt::Debug> fmt::Debug for Item<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Item").field("key", &self.key).field("failures", &self.failures()).finish()
    }
}

/// The duty to end a run, apart from the key, which `run` gives to the handler.
pub(super) struct Claim<K> {
    pub(super) shared: Arc<Shared<K>>,
    run: Option<RunId>,
    pub(super) failures: u32,
}

impl<K: Send + 'static> Claim<K> {
    #[inline(always)]
    #[track_caller]
    pub(super) fn finish(&mut self, Action { next, priority, outcome }: Action) {
        let Some(run) = self.run.take() else { return };
        let _key = match next {
            Next::Nothing => self.finish_done(run),
            next => self.finish_with_more(run, next, priority),
        };
        self.report(outcome);
    }

    fn finish_done(&self, run: RunId) -> Option<K> {
        self.shared.step(
            #[inline(always)]
            |inner, now| inner.state.finish_done(run, now),
        )
    }

    #[track_caller]
    fn finish_with_more(
        &self,
        run: RunId,
        next: Next<Awaited>,
        priority: Option<Priority>,
    ) -> Option<K> {
        let mut watcher = None;
        let next = next.map_wait(|awaited| watcher.insert(awaited.watch(&self.shared)).canceller());
        let key = self.shared.step(|inner, now| {
            let Finished { wait, key } = inner.state.finish(run, next, priority, now);
            if let Some(watcher) = &mut watcher {
                watcher.wait = wait;
            }
            key
        });
        if let Some(watcher) = watcher {
            watcher.spawn();
        }
        key
    }
}

impl<K> Claim<K> {
    #[inline]
    fn report(&self, outcome: Outcome) {
        #[cold]
        fn log_give_up(queue: Option<&str>) {
            tracing::error!(queue, "the handler gave up on its key");
        }

        if outcome == Outcome::GiveUp {
            log_give_up(self.shared.hooks.name.as_deref());
        }
        if let Some(metrics) = &self.shared.metrics {
            metrics.count_run(outcome);
        }
    }

    #[cold]
    fn abandon(&self, run: RunId) {
        let retry = Next::Retry(std::time::Duration::ZERO);
        self.shared.step(|inner, now| inner.state.finish(run, retry, None, now));
        self.report(if std::thread::panicking() { Outcome::Panic } else { Outcome::Cancelled });
    }
}

impl<K> Drop for Claim<K> {
    #[inline]
    fn drop(&mut self) {
        if let Some(run) = self.run {
            self.abandon(run);
        }
    }
}
