//! One run of one key: waits until the stores are fresh, and then makes the reconcile or the last
//! run.
//!
//! The key may have been queued long ago, and the wait can be long too. So whether the object
//! exists, is ours and can be read is decided only after the wait, and the object is read from the
//! store last.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Either, select};
use keylane::{Action, AddOptions, Outcome, Priority, name_wait, step_aside};
use tokio_util::sync::CancellationToken;
use tracing::Span;
use tracing::field::display;

use super::dispatch::Dispatcher;
use super::failure::AnyError;
use super::freshness::{Freshness, Unsettled, Wait};
use super::ingest::Ingest;
use super::last_runs::LastRuns;
use super::object::Object;
use super::objects::{Presence, Work};
use super::ownership::{Hold, PendingCleanup, unless_cancelled};
use super::source::{FeedStatus, Reader};
use crate::{ObjectKey, finalizer};

/// The reason of a run that called nothing of the user's, or was cut off with its ownership.
const SKIPPED: &str = "skipped by keylane-kube";

pub(super) fn is_skipped(reason: &str) -> bool {
    reason.starts_with(SKIPPED)
}

/// The reason of a last run that succeeded.
pub(super) const DELETED: &str = "the object is gone, and has had its last run";

/// How long a last run waits for the stores once its replica is stopping. Then it is better made than
/// lost.
const LAST_TRY_MAX_WAIT: Duration = Duration::from_secs(2);

pub(super) type OnDelete<K> =
    Box<dyn Fn(Arc<K>) -> BoxFuture<'static, Result<(), String>> + Send + Sync>;

pub(super) struct Worker<K: Object, R> {
    pub reconcile: R,
    pub on_delete: Option<OnDelete<K>>,
    /// The least time that runs get, once this replica is stopping, before they are cancelled.
    pub time_to_stop: Option<Duration>,
    pub dispatcher: Arc<Dispatcher<K>>,
    pub sources: Arc<[Arc<FeedStatus>]>,
    pub freshness: Arc<Freshness>,
    pub ingest: Arc<Ingest<K>>,
    pub last_runs: Arc<LastRuns<K>>,
    /// Cancels the reconciles and spares the last runs, so it is heeded only where there are any.
    pub cancel_reconciles: CancellationToken,
}

impl<K: Object, R, Fut> Worker<K, R>
where
    R: Fn(Arc<K>) -> Fut + Sync,
    Fut: Future<Output = Result<Action, String>>,
{
    pub async fn run(self: Arc<Self>, key: ObjectKey) -> Result<Action, String> {
        self.dispatcher.long_runs.time(&key, pin!(self.work(&key))).await
    }

    async fn work(&self, key: &ObjectKey) -> Result<Action, String> {
        // A run that will call nothing of the user's has no need of fresh stores.
        let mut may_run = match self.dispatcher.objects().presence_of(key) {
            Presence::Live => self.dispatcher.ownership().may_reconcile(key),
            Presence::Deleted { has_cleanup } => has_cleanup,
            Presence::Blocked => false,
        };
        let mut has_new_intent = None;
        // Boxed, so that the task of a run that need not wait does not carry room for it.
        let until_fresh = may_run.then(|| {
            let wait = self.freshness.wait(key);
            has_new_intent = wait.as_ref().map(|wait| wait.has_new_intent.clone());
            let has_to_wait = wait.is_some() || self.last_runs.awaited_replay(key).is_some();
            has_to_wait.then(|| self.until_fresh(key, wait).boxed())
        });
        if let Some(until_fresh) = until_fresh.flatten() {
            may_run = until_fresh.await;
        }
        // The object's failures are those of its old spec. Only a superseding add forgets them, and
        // that would tell this run to stop, so a new run takes its place.
        let queue = &self.dispatcher.queue;
        if may_run
            && has_new_intent.is_some_and(|it| it.load(Ordering::Relaxed))
            && queue.status(key).is_some_and(|it| it.failures > 0)
        {
            queue.add_with(key.clone(), AddOptions::new().supersede());
            return Ok(start_over());
        }
        // Its group was read at its last add, and its own write may have moved it since.
        if queue.has_left_its_group(key) {
            let priority = queue.status(key).map(|it| it.priority).unwrap_or_default();
            queue.add_with(key.clone(), AddOptions::new().priority(priority));
            return Ok(start_over());
        }
        // Before the store is read, so that this never takes an old version for a mended one.
        let objects = self.dispatcher.objects();
        if let Some(cause) = objects.why_set_aside(key).filter(|_| !objects.is_owed_last_run(key)) {
            return Ok(set_aside(&cause));
        }
        match self.last_runs.work_for(key) {
            // If `may_run` was false and the object has become ours since, it has been added again.
            // This run has not waited for the stores, so it must not reconcile.
            Some((Work::Reconcile(object), Some(hold))) if may_run => {
                if object.meta().deletion_timestamp.is_none() {
                    self.check_children(key)?;
                }
                self.reconcile(key, object, hold).await
            }
            Some((Work::LastRun { object, cleanup, is_last_try }, _)) => {
                self.last_run(key, object, cleanup, is_last_try).await
            }
            _ => Ok(skipped()),
        }
    }

    /// Asks the server on its worker, so that the concurrency bounds those requests too, and waits
    /// for the watches without it. Returns `false` if this replica begins to stop first.
    async fn until_fresh(&self, key: &ObjectKey, mut wait: Option<Wait<'_>>) -> bool {
        let stop = || async {
            self.dispatcher.ownership().until_stopping().await;
            // The object may have been deleted during the wait.
            if matches!(
                self.dispatcher.objects().presence_of(key),
                Presence::Deleted { has_cleanup: true }
            ) {
                let half_the_time = self.time_to_stop.unwrap_or(Duration::MAX) / 2;
                tokio::time::sleep(LAST_TRY_MAX_WAIT.min(half_the_time)).await;
            }
        };
        if let Some(wait) = &mut wait {
            match select(pin!(wait.ask()), pin!(stop())).await {
                Either::Left((true, _)) if self.last_runs.awaited_replay(key).is_none() => {
                    return true;
                }
                Either::Left(_) => {}
                Either::Right(_) => return false,
            }
        }
        step_aside(async {
            let may_start = async {
                if let Some(wait) = wait {
                    name_wait("the cache to show the last reconcile's writes", wait.finish()).await;
                }
                if let Some(replay) = self.last_runs.awaited_replay(key) {
                    name_wait("the final state of the deleted object", replay).await;
                }
                // To the queue this run has begun, so a pause would not hold it back.
                name_wait("the end of a pause", self.dispatcher.until_not_paused()).await;
            };
            matches!(select(pin!(may_start), pin!(stop())).await, Either::Left(_))
        })
        .await
    }

    /// Keeps the next owner, or the next process, from starting before a late commit.
    fn keep(&self, hold: &Hold) -> impl Fn(Unsettled) {
        let ownership = self.dispatcher.ownership();
        move |Unsettled { until, is_cut_short }| {
            // A shutdown that cancels runs is out of time, and with no Lease nothing is left to
            // hand over.
            if ownership.is_shared() || !(is_cut_short && ownership.is_stopping()) {
                hold.keep_until(until);
            }
        }
    }

    /// Fails if a child of `key` is missing from a store because it does not parse. The reconciler
    /// would create another, which would not parse either.
    fn check_children(&self, key: &ObjectKey) -> Result<(), String> {
        for source in self.sources.iter().filter(|source| source.is_readable()) {
            if let Some(child) = source.unreadables.missing_child_of(key) {
                return Err(format!("its {} {child}", source.kind));
            }
        }
        Ok(())
    }

    fn reader(&self, is_last_run: bool) -> Arc<Reader> {
        Reader::new(self.sources.clone(), is_last_run)
    }

    async fn reconcile(
        &self,
        key: &ObjectKey,
        object: Arc<K>,
        hold: Hold,
    ) -> Result<Action, String> {
        let Dispatcher { causes, queue, .. } = &*self.dispatcher;
        let reconcile = finalizer::USED.scope(self.last_runs.finalizers.clone(), async {
            let is_low = queue.status(key).is_some_and(|it| it.priority == Priority::Low);
            match (
                causes.begin_run(key, is_low, self.freshness.is_tracked_for(key)),
                Span::current(),
            ) {
                (Some(trigger), span) => _ = span.record("trigger", display(trigger)),
                (None, span) => _ = span.record("trigger", display("its last run")),
            }
            let mut end = EndReconcile { dispatcher: &self.dispatcher, key, advance: None };
            let outcome = self.reader(false).run(async { (self.reconcile)(object).await }).await;
            let advance = outcome.as_ref().ok().filter(|it| it.outcome() == Outcome::Advance);
            end.advance = advance.and_then(Action::delay);
            outcome
        });
        let dispatcher = self.dispatcher.clone();
        let echoes =
            Some(causes.observer(key, move |key, policy| dispatcher.add_news(key, policy)));
        let run = pin!(hold.run(self.freshness.run(key, echoes, self.keep(&hold), reconcile)));
        let outcome = match self.on_delete {
            Some(_) => unless_cancelled(&self.cancel_reconciles, run).await.flatten(),
            None => run.await,
        };
        outcome.unwrap_or_else(|| Ok(skipped()))
    }

    async fn last_run(
        &self,
        key: &ObjectKey,
        object: Arc<K>,
        mut cleanup: Option<Arc<PendingCleanup>>,
        is_last_try: bool,
    ) -> Result<Action, String> {
        let mut retire =
            Retire { ingest: &self.ingest, key, made_here: is_last_try.then_some(false) };
        if let Some(warn) = self.last_runs.warn_of_finalizer(key, &object) {
            warn.await;
        }
        let Some(on_delete) = &self.on_delete else {
            retire.made_here = Some(self.dispatcher.ownership().owns(key));
            return Ok(skipped());
        };
        let object = self.freshness.with_last_write(self.last_runs.final_state(key, object));
        while let Some(current) = cleanup {
            let make = async {
                let is_due = self.last_runs.is_due(key).await.map_err(|error| {
                    format!("cannot tell whether the object is deleted: {}", error.with_causes())
                })?;
                if !is_due {
                    return Ok(skipped());
                }
                let run = self.reader(true).run(async { on_delete(object.clone()).await });
                self.freshness.run(key, None, self.keep(&current.hold), run).await?;
                self.last_runs.record_made(key);
                Ok::<_, String>(Action::done().because(DELETED))
            };
            if let Some(action) = Box::pin(current.run(make)).await? {
                self.last_runs.forget_final_state(key);
                retire.made_here = Some(true);
                return Ok(action);
            }
            cleanup = self.last_runs.interrupt(&object, &current);
        }
        retire.made_here = Some(false);
        Ok(skipped())
    }
}

/// Parks an object, so that `explain` has the cause for as long as it holds.
fn set_aside(cause: &str) -> Action {
    let change = name_wait("a version of it that can be used", pending::<()>());
    Action::wait_for(change).because(format!("{SKIPPED}, as it is set aside: {cause}"))
}

/// Ends a reconcile for its triggers, also one that panics or is cancelled.
struct EndReconcile<'a, K: Object> {
    dispatcher: &'a Dispatcher<K>,
    key: &'a ObjectKey,
    advance: Option<Duration>,
}

impl<K: Object> Drop for EndReconcile<'_, K> {
    fn drop(&mut self) {
        self.dispatcher.end_reconcile(self.key, self.advance);
    }
}

/// Ends a run that has called nothing, so that another follows at once. Unlike [`skipped`], it is
/// no success, and leaves the object's backoff as it is.
fn start_over() -> Action {
    Action::advance().keep_failures().because(SKIPPED)
}

fn skipped() -> Action {
    Action::done().because(SKIPPED)
}

/// Retires a deleted object when its last run is over. A last try is over also if it fails, panics
/// or is cancelled, so that the next object of its name does not wait out a backoff.
struct Retire<'a, K: Object> {
    ingest: &'a Ingest<K>,
    key: &'a ObjectKey,
    /// `None` while it would be tried again.
    made_here: Option<bool>,
}

impl<K: Object> Drop for Retire<'_, K> {
    fn drop(&mut self) {
        if let Some(made_here) = self.made_here {
            self.ingest.retire(self.key, made_here);
        }
    }
}
