//! Drives the watch, the other triggers and the reconciler.

use std::convert::Infallible;
use std::fmt::Display;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{BoxStream, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use keylane::Action;

use super::catch_up::CatchUp;
use super::feed::Feed;
use super::limits::Audit;
use super::provenance::Provenance;
use super::roles::{Participant, Role};
use super::shutdown::{obey_signals, wind_down};
use super::tracker::{Intake, Tracker};
use super::triggers::{self, Trigger};
use super::watch::{Health, Source};
use super::worker::{OnDelete, Worker};
use super::{Controller, Handle, Object};
use crate::Error;

/// The settings that only `run` needs.
pub(super) struct Plan<K: Object> {
    pub source: Source<K>,
    pub intake: Intake<K>,
    pub role: Option<Role>,
    pub triggers: Vec<BoxStream<'static, Trigger<K>>>,
    pub resync_period: Option<Duration>,
    pub on_delete: Option<OnDelete<K>>,
    pub shutdown_triggers: Vec<BoxFuture<'static, ()>>,
    pub shutdown_on_signal: bool,
    pub shutdown_timeout: Option<Duration>,
}

impl<K: Object> Plan<K> {
    pub fn new(source: Source<K>, intake: Intake<K>) -> Self {
        Self {
            source,
            intake,
            role: None,
            triggers: Vec::new(),
            resync_period: None,
            on_delete: None,
            shutdown_triggers: Vec::new(),
            shutdown_on_signal: false,
            shutdown_timeout: None,
        }
    }
}

impl<K: Object> Controller<K> {
    /// Calls `reconcile` with the newest cached state of each object that is owed a run, until the
    /// controller is shut down. Each call is a task of its own.
    ///
    /// A call that returns an error, panics or times out is logged, and retried with backoff. A
    /// watch that breaks is logged, and resumed.
    ///
    /// A call that waits in [`step_aside`](keylane::step_aside) lends its worker to other objects. A
    /// shutdown cancels it there. While last runs are owed, that waits until no run has a worker.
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
    /// If a mapper, a stream, or a closure of `group_by` or of a limit panics.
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
        let Self { tracker, handle, mut plan } = self;
        let stop_on_drop = StopOnDrop(&tracker, &handle);
        let Tracker { objects, limits, ownership, queue, .. } = &*tracker;
        let worker = Arc::new(Worker {
            tracker: tracker.clone(),
            reconcile: move |object| reconcile(object, context.clone()),
            on_delete: plan.on_delete,
        });
        let mut handlers = pin!(async {
            let wind_down = async {
                wind_down(&tracker, &handle, plan.shutdown_timeout).await;
                pending().await
            };
            tokio::select! {
                biased;
                never = wind_down => never,
                () = queue.run(move |key| worker.clone().run(key)) => {}
            }
        });

        // All of these go on during a graceful shutdown, so that the last reconciles see a fresh store.
        let (api, list_params) = (&plan.source.api.clone(), plan.source.list_params());
        let feed = &Feed::new(Health::new(plan.role.as_ref().map(Role::lease)));
        let needs_provenance = tracker.hand_over.is_some() && !plan.source.wrappers.is_empty();
        let provenance = needs_provenance.then(|| Provenance::of(&mut plan.source));
        let catch_up = CatchUp { api, list_params, health: &feed.health, provenance };
        let mut membership = None;
        // `Err` ends them all. Unlike `select!`, this takes turns instead of drawing lots.
        let Err(outcome) = tokio::try_join!(
            async {
                (&mut handlers).await;
                Err::<Infallible, _>(Ok(()))
            },
            async {
                feed.run(&tracker, plan.source, plan.intake).await;
                Err::<(), _>(Err(Error::WatchEnded))
            },
            async {
                let Some(role) = plan.role else { return Ok(()) };
                let participant = Participant { role, tracker: &tracker, feed, catch_up };
                Err(Err(participant.run(&mut membership).await.into()))
            },
            async {
                if plan.shutdown_on_signal {
                    obey_signals(&handle).await.map_err(|cause| Err(Error::Signals(cause)))?;
                }
                Ok(())
            },
            async {
                if FuturesUnordered::from_iter(plan.shutdown_triggers).next().await.is_some() {
                    handle.shutdown();
                }
                Ok(())
            },
            triggers::follow(&tracker, plan.triggers).map(Ok),
            triggers::resync(&tracker, plan.resync_period).map(Ok),
            Audit { api, objects, limits, ownership, queue }.run().map(Ok),
        );
        if outcome.is_err() {
            handle.shutdown();
            handlers.await;
        }
        drop(stop_on_drop);
        if let Some(membership) = membership {
            membership.give_up().await;
        }
        outcome
    }
}

/// A handle can keep the queue alive, and with it tickets that would hold places in a limit's line,
/// and duties that would hold up a hand-over.
struct StopOnDrop<'a, K: Object>(&'a Tracker<K>, &'a Handle);

impl<K: Object> Drop for StopOnDrop<'_, K> {
    fn drop(&mut self) {
        let Self(tracker, handle) = self;
        handle.shutdown();
        tracker.queue.close();
        tracker.objects.drop_duties();
    }
}
