//! Drives the watch, the other triggers and the reconciler.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{BoxStream, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use keylane::Action;
use tokio_util::sync::CancellationToken;

use super::catch_up::CatchUp;
use super::failure::AnyError;
use super::limits::Audit;
use super::roles::{Participant, Role};
use super::shutdown::{self, wind_down};
use super::source::{Feed, Interest};
use super::tracker::Tracker;
use super::triggers::{self, Related, Trigger};
use super::watch::WatchErrors;
use super::worker::{OnDelete, Worker};
use super::{Controller, Handle, Object};
use crate::Error;

/// The settings that only `run` needs.
pub(super) struct Plan<K: Object> {
    pub feed: Arc<Feed<K>>,
    pub role: Option<Role>,
    pub related: Vec<Related<K>>,
    pub triggers: Vec<BoxStream<'static, Trigger<K>>>,
    pub resync_period: Option<Duration>,
    pub on_delete: Option<OnDelete<K>>,
    /// Fires once the stores of all of a manager's controllers have filled.
    pub manager_synced: Option<CancellationToken>,
    pub shutdown_triggers: shutdown::Triggers,
    pub shutdown_timeout: Option<Duration>,
    #[cfg(feature = "metrics")]
    pub metrics: super::metrics::Metrics,
}

impl<K: Object> Plan<K> {
    pub fn new(feed: Arc<Feed<K>>) -> Self {
        Self {
            feed,
            role: None,
            related: Vec::new(),
            triggers: Vec::new(),
            resync_period: None,
            on_delete: None,
            manager_synced: None,
            shutdown_triggers: shutdown::Triggers::default(),
            shutdown_timeout: None,
            #[cfg(feature = "metrics")]
            metrics: Default::default(),
        }
    }
}

impl<K: Object> Controller<K> {
    /// Calls `reconcile` with the newest cached state of each object that is owed a run, until the
    /// controller is shut down. Calls that overlap are in tasks of their own.
    ///
    /// A call that returns an error, panics or times out is logged, and retried with backoff. A
    /// watch that breaks is logged, and resumed.
    ///
    /// The error may be any `std::error::Error`, an `anyhow::Error`, a `Box<dyn Error>` or a string. The
    /// log names the object, and has the error's causes. The compiler infers `Form` from the error.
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
    /// If a mapper, a predicate, a stream, or a closure of `group_by` or of a limit panics. That may
    /// be one of another controller, with which this one shares a [`Source`](crate::Source).
    pub async fn run<Fut, E, Ctx, Form>(
        self,
        reconcile: impl Fn(Arc<K>, Arc<Ctx>) -> Fut + Send + Sync + 'static,
        context: Arc<Ctx>,
    ) -> Result<(), Error>
    where
        Fut: Future<Output = Result<Action, E>> + Send + 'static,
        E: AnyError<Form> + 'static,
        Ctx: Send + Sync + ?Sized + 'static,
    {
        let Self { tracker, handle, plan } = self;
        let stop_on_drop = StopOnDrop(&tracker, &handle);
        let Tracker { objects, limits, ownership, queue, .. } = &*tracker;
        let worker = Arc::new(Worker {
            tracker: tracker.clone(),
            reconcile: move |object| {
                reconcile(object, context.clone()).map(|ended| ended.map_err(|it| it.with_causes()))
            },
            on_delete: plan.on_delete,
        });
        let feed = &plan.feed;
        // Our own source comes first, and needs no wait while its store is empty: that gives no work.
        // One that is not may be left from a watch that has stopped.
        let awaited = &handle.watched.sources[usize::from(feed.store.is_empty())..];
        let errors = WatchErrors::new(&feed.status.kind, "own");
        let own = feed.subscribe(Interest::Own(tracker.clone()), errors);
        let mut related: FuturesUnordered<_> =
            plan.related.into_iter().map(|it| it(tracker.clone())).collect();
        let synced = async {
            for source in awaited {
                source.until_listed().await;
            }
            if let Some(manager_synced) = &plan.manager_synced {
                manager_synced.cancelled().await;
            }
        }
        .shared();

        let mut handlers = pin!(async {
            let wind_down = async {
                wind_down(&tracker, &handle, plan.shutdown_timeout).await;
                pending().await
            };
            let work = async {
                handle.shutdown.run_until_cancelled(synced.clone()).await;
                queue.run_owned(move |key| worker.clone().run(key)).await;
            };
            tokio::select! {
                biased;
                never = wind_down => never,
                () = work => {}
            }
        });

        // All of these go on during a graceful shutdown, so that the last reconciles see a fresh store.
        let (watches, is_wrapped) = (&feed.watches, feed.is_wrapped());
        let catch_up = CatchUp { watches, list_params: feed.list_params(), is_wrapped };
        let mut membership = None;
        // `Err` ends them all. Unlike `select!`, this takes turns instead of drawing lots.
        let Err(outcome) = tokio::try_join!(
            async {
                (&mut handlers).await;
                Err::<Infallible, _>(Ok(()))
            },
            async {
                own.drive().await;
                Err::<(), _>(Err(Error::WatchEnded))
            },
            async { related.next().await.map_or(Ok(()), |()| Err(Err(Error::WatchEnded))) },
            async {
                let Some(role) = plan.role else { return Ok(()) };
                let participant =
                    Participant { role, tracker: &tracker, watched: &handle.watched, catch_up };
                Err(Err(participant.run(synced.clone(), &mut membership).await.into()))
            },
            plan.shutdown_triggers.obey(std::slice::from_ref(&handle)).map(|it| it.map_err(Err)),
            async {
                #[cfg(feature = "metrics")]
                plan.metrics.sample_workers(queue).await;
                Ok(())
            },
            triggers::follow(&tracker, plan.triggers).map(Ok),
            triggers::resync(&tracker, plan.resync_period).map(Ok),
            Audit { watches, objects, limits, ownership, queue }.run().map(Ok),
        );
        // Unpolled, these would keep a shared source from the other controllers.
        drop(related);
        if outcome.is_err() {
            handle.shutdown();
            handlers.await;
        }
        drop((own, stop_on_drop));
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
