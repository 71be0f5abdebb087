//! Drives the watch, the other triggers and the reconciler.

use std::fmt::Display;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, FuturesUnordered};
use futures::{Stream, StreamExt};
use keylane::{Action, WorkQueue};
use kube::runtime::watcher::{self, Event};
use tokio::task::coop::consume_budget;

use super::objects::Work;
use super::shutdown::obey_signals;
use super::tracker::Tracker;
use super::triggers::Trigger;
use super::{Controller, LastRun, Object, describe, sleep};
use crate::{Error, ObjectKey};

impl<K: Object> Controller<K> {
    /// Calls `reconcile` with the newest cached state of each object that is owed a run, until the
    /// controller is shut down. Each call is a task of its own.
    ///
    /// A call that returns an error, panics or times out is logged, and retried with backoff. A
    /// watch that breaks is logged, and resumed.
    ///
    /// # Errors
    ///
    /// [`Error::WatchEnded`], [`Error::Signals`] or [`Error::Replicas`], once the running reconciles
    /// have ended.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future stops the watches and cancels the running reconciles.
    ///
    /// # Panics
    ///
    /// If a mapper, a stream, or the closure of `group_by` or `limit` panics.
    pub async fn run<Fut, E, Ctx>(
        self,
        reconcile: impl Fn(Arc<K>, Arc<Ctx>) -> Fut + Send + Sync + 'static,
        context: Arc<Ctx>,
    ) -> Result<(), Error>
    where
        Fut: Future<Output = Result<Action, E>> + Send + 'static,
        E: Display + 'static,
        Ctx: Send + Sync + ?Sized + 'static,
    {
        let Self { tracker, plan } = self;
        let queue = &tracker.queue;
        let _close_on_drop = CloseOnDrop(queue);
        let worker = Arc::new(Worker {
            tracker: tracker.clone(),
            reconcile: move |object| reconcile(object, context.clone()),
            last_run: plan.last_run,
        });
        let mut handlers = pin!(queue.run(move |key| worker.clone().run(key)));

        // These go on during a graceful shutdown, so that the last reconciles see a fresh store.
        let chores = async {
            tokio::join!(
                tracker.follow_triggers(plan.triggers),
                tracker.resync(plan.resync_period),
                tracker.slots.audit_forever(&plan.api, &tracker.objects, queue),
                tracker.audit_cluster_slots(&plan.api),
                tracker.close_on(plan.shutdown_triggers),
            )
        };
        let mut seat = None;
        let outcome = tokio::select! {
            () = &mut handlers => Ok(()),
            error = tracker.play(plan.role, plan.watch, &mut seat) => Err(error),
            Err(cause) = obey_signals(queue), if plan.shutdown_on_signal => {
                Err(Error::Signals(cause))
            }
            _ = chores => unreachable!("the audit never ends"),
        };
        if outcome.is_err() {
            queue.close();
            handlers.await;
        }
        if let Some(seat) = seat {
            seat.give_up().await;
        }
        outcome
    }
}

/// A handle can keep the queue alive, and with it tickets that would hold places in a limit's line.
struct CloseOnDrop<'a>(&'a WorkQueue<ObjectKey>);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Does what one key is owed.
struct Worker<K: Object, R> {
    tracker: Arc<Tracker<K>>,
    reconcile: R,
    last_run: Option<LastRun<K>>,
}

impl<K: Object, R, Fut, E> Worker<K, R>
where
    R: Fn(Arc<K>) -> Fut,
    Fut: Future<Output = Result<Action, E>>,
    E: Display,
{
    async fn run(self: Arc<Self>, key: ObjectKey) -> Result<Action, String> {
        let ownership = &self.tracker.ownership;
        match self.tracker.objects.work_for(&key) {
            Work::Reconcile(object) => {
                let reconcile = async { (self.reconcile)(object).await.map_err(describe) };
                ownership.run(&key, reconcile).await.unwrap_or(Ok(Action::done()))
            }
            Work::LastRun(object) => {
                let last_run = async {
                    match &self.last_run {
                        Some(last_run) => last_run(object).await,
                        None => Ok(()),
                    }
                };
                let made_here = ownership.run(&key, last_run).await.transpose()?.is_some();
                self.tracker.finish_last_run(&key, made_here);
                Ok(Action::done())
            }
            Work::Nothing => Ok(Action::done()),
        }
    }
}

// The loops spend tokio's budget, so that a stream that is always ready cannot starve the rest.
impl<K: Object> Tracker<K> {
    pub(super) async fn follow_watch(
        &self,
        mut events: impl Stream<Item = watcher::Result<Event<K>>> + Unpin,
    ) {
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => self.apply(event),
                Err(error) => {
                    let kind = K::kind(self.objects.dyntype());
                    tracing::warn!(%kind, %error, "the watch failed, and will resume");
                }
            }
            consume_budget().await;
        }
    }

    async fn follow_triggers(&self, triggers: Vec<BoxStream<'static, Trigger<K>>>) {
        let mut triggers = stream::select_all(triggers);
        while let Some(trigger) = triggers.next().await {
            match trigger {
                Trigger::One(reference) => self.trigger(&reference),
                Trigger::All => self.trigger_all(),
            }
            consume_budget().await;
        }
    }

    async fn resync(&self, period: Option<Duration>) {
        let Some(period) = period else { return };
        loop {
            sleep(period).await;
            let keys = self.objects.live_keys().into_iter();
            self.queue.add_spread(keys.filter(|key| self.ownership.owns(key)), period);
        }
    }

    async fn close_on(&self, triggers: Vec<BoxFuture<'static, ()>>) {
        if FuturesUnordered::from_iter(triggers).next().await.is_some() {
            self.queue.close();
        }
    }
}
