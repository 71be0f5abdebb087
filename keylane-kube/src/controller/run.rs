//! A controller that is built, and the loop that drives its watches, triggers and reconciler.

use std::convert::Infallible;
use std::fmt::{self, Debug};
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{BoxStream, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use keylane::Action;
use kube::runtime::reflector::Store;
use tokio_util::sync::CancellationToken;

use super::dispatch::Dispatcher;
use super::failure::AnyError;
use super::freshness::Freshness;
use super::handle::Handle;
use super::ingest::Ingest;
use super::last_runs::LastRuns;
use super::limits::{Audit, Limits};
use super::object::Object;
use super::roles::{MembershipGuard, Participant, Role};
use super::shutdown::{self, wind_down};
use super::source::Feed;
use super::triggers::{self, Related, Request};
use super::watch::WatchErrors;
use super::worker::{OnDelete, Worker};
use crate::Error;

/// Watches one kind of object, and reconciles each through a [`WorkQueue`](keylane::WorkQueue).
///
/// ```no_run
/// use std::sync::Arc;
/// use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
/// use keylane_kube::{Action, Controller};
/// use kube::{Api, Client, runtime::watcher};
///
/// async fn reconcile(_: Arc<Deployment>, _: Arc<Client>) -> Result<Action, kube::Error> {
///     Ok(Action::done())
/// }
///
/// # async fn operate(client: Client) -> Result<(), keylane_kube::Error> {
/// let client = keylane_kube::track_writes(client);
/// Controller::builder(Api::<Deployment>::all(client.clone()), watcher::Config::default())
///     .owns(Api::<ReplicaSet>::all(client.clone()), watcher::Config::default())
///     .shutdown_on_signal()
///     .build()?
///     .run(reconcile, Arc::new(client))
///     .await
/// # }
/// ```
///
/// No reconcile sees a state from before the last one of its object: see
/// [`fresh_caches`](crate::fresh_caches).
///
/// # Fairness
///
/// New and changed objects go ahead of lists and resyncs. A change by somebody else cuts a failing
/// object's backoff short, its own writes do not, and a loop of triggers is slowed.
/// [`triggers`](crate::triggers) has the priority of each cause of a run.
///
/// No object is triggered before the store has it, and no two objects of one name run at once.
#[must_use = "a controller does nothing until it is run"]
pub struct Controller<K: Object> {
    pub(super) ingest: Arc<Ingest<K>>,
    pub(super) dispatcher: Arc<Dispatcher<K>>,
    pub(super) freshness: Arc<Freshness>,
    pub(super) last_runs: Arc<LastRuns<K>>,
    pub(super) limits: Arc<Limits<K>>,
    pub(super) handle: Handle,
    pub(super) plan: Plan<K>,
}

/// The settings that only `run` needs.
pub(super) struct Plan<K: Object> {
    pub feed: Arc<Feed<K>>,
    pub role: Option<Role>,
    pub related: Vec<Related<K>>,
    pub requests: Vec<BoxStream<'static, Request<K>>>,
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
            requests: Vec::new(),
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
    /// The cache of the objects. It fills once the controller runs.
    pub fn store(&self) -> Store<K> {
        self.plan.feed.share_store()
    }

    /// A handle to read and steer the controller while it runs.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Calls `reconcile` with the newest cached state of each object that is owed a run, until the
    /// controller is shut down. Calls that overlap are in tasks of their own.
    ///
    /// A call that returns an error, panics or times out is logged, and retried with backoff. A
    /// watch that breaks is logged, and resumed. For other faults see [`faults`](crate::faults).
    ///
    /// The error may be any `std::error::Error`, an `anyhow::Error`, a `Box<dyn Error>` or a
    /// string. The log names the object, and has the error's causes. The compiler infers `Form`
    /// from the error.
    ///
    /// A call that waits in [`step_aside`](keylane::step_aside) lends its worker to other objects.
    /// A shutdown cancels it there. While last runs are owed, that waits until no run has a worker.
    ///
    /// If the server may still commit a write that a run gave up on, this returns up to 5 s after
    /// that run's end, so that the next process sees the write. See
    /// [`hand_overs`](crate::hand_overs).
    ///
    /// # Errors
    ///
    /// [`Error::UntrackedClient`], after the first lists and before any reconcile.
    /// [`Error::WatchEnded`], [`Error::Signals`] or [`Error::Replicas`], once the running
    /// reconciles have ended.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future stops the watches and cancels the running reconciles.
    ///
    /// # Panics
    ///
    /// If a stream of yours panics, or a wrapper does on no object. That may be one of another
    /// controller, with which this one shares a [`Source`](crate::Source).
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
        let Self { ingest, dispatcher, freshness, last_runs, limits, handle, plan } = self;
        // Dropped last, when no new hold can be taken.
        let mut membership_guard =
            MembershipGuard { membership: None, ownership: dispatcher.ownership() };
        if plan.on_delete.is_some() {
            freshness.prepare_for_last_runs::<K>(&plan.feed.contents.dyntype);
        }
        let stop_on_drop = StopOnDrop(&dispatcher, &last_runs, &handle);
        let (queue, cancel_reconciles) = (&dispatcher.queue, CancellationToken::new());
        let worker = Arc::new(Worker {
            reconcile: move |object| {
                reconcile(object, context.clone()).map(|ended| ended.map_err(|it| it.with_causes()))
            },
            on_delete: plan.on_delete,
            time_to_stop: plan.role.iter().map(Role::grace).chain(plan.shutdown_timeout).min(),
            dispatcher: dispatcher.clone(),
            sources: handle.watched.sources(),
            freshness: freshness.clone(),
            ingest: ingest.clone(),
            last_runs: last_runs.clone(),
            cancel_reconciles: cancel_reconciles.clone(),
        });
        let feed = &plan.feed;
        // An empty store gives no work, so there is no need to wait for our own list. One that has
        // objects may be left from a watch that has stopped, and be stale.
        let awaits_own = !feed.contents.store.is_empty();
        let errors = WatchErrors::new(&feed.status.kind, "own");
        let own = feed.subscribe(ingest, errors);
        let mut related: FuturesUnordered<_> =
            plan.related.into_iter().map(|it| it(dispatcher.clone())).collect();
        let may_start = CancellationToken::new();
        let prepare = async {
            if awaits_own {
                feed.status.until(|own| own.has_listed()).await;
            }
            handle.watched.until_related_synced().await;
            limits.account_for_namespaces();
            if let Some(kind) = freshness.unprotected_kind().await {
                return Err(Error::UntrackedClient { kind: kind.into() });
            }
            if let Some(manager_synced) = &plan.manager_synced {
                manager_synced.cancelled().await;
            }
            may_start.cancel();
            Ok(())
        };

        let mut handlers = pin!(async {
            let wind_down = async {
                wind_down(&dispatcher, &handle, &cancel_reconciles, plan.shutdown_timeout).await;
                pending().await
            };
            let work = async {
                handle.shutdown.run_until_cancelled(may_start.cancelled()).await;
                queue.run_owned(move |key| worker.clone().run(key)).await;
            };
            tokio::select! {
                biased;
                never = wind_down => never,
                () = work => {}
            }
        });

        // All of these go on during a graceful shutdown, so that the last reconciles see a fresh
        // store. The first `Err` ends them all, and holds the result of `run`. Unlike `select!`,
        // `try_join!` polls in an order that is not random, so a simulation can be replayed.
        let Err(outcome) = tokio::try_join!(
            async {
                (&mut handlers).await;
                Err::<Infallible, _>(Ok(()))
            },
            prepare.map(|it| it.map_err(Err)),
            async {
                own.drive().await;
                Err::<(), _>(Err(Error::WatchEnded))
            },
            async { related.next().await.map_or(Ok(()), |()| Err(Err(Error::WatchEnded))) },
            async {
                let Some(role) = plan.role else { return Ok(()) };
                let participant = Participant {
                    role,
                    dispatcher: &dispatcher,
                    freshness: &freshness,
                    last_runs: &last_runs,
                    limits: &limits,
                    watched: &handle.watched,
                };
                Err(Err(participant
                    .run(may_start.cancelled(), &mut membership_guard.membership)
                    .await
                    .into()))
            },
            plan.shutdown_triggers.obey(std::slice::from_ref(&handle)).map(|it| it.map_err(Err)),
            async {
                #[cfg(feature = "metrics")]
                plan.metrics.sample(&handle).await;
                Ok(())
            },
            triggers::follow(&dispatcher, plan.requests).map(Ok),
            triggers::resync(&dispatcher, plan.resync_period).map(Ok),
            dispatcher.serve_triggers_of_all().map(Ok),
            dispatcher.causes.clean_up(|key| queue.status(key).is_some()).map(Ok),
            dispatcher.long_runs.watch().map(Ok),
            Audit { feed, limits: &limits, queue }.run().map(Ok),
        );
        // Unpolled, these would keep a shared source from the other controllers.
        drop(related);
        if outcome.is_err() {
            handle.shutdown();
            handlers.await;
        }
        drop((own, stop_on_drop));
        membership_guard.leave().await;
        outcome
    }
}

impl<K: Object> Debug for Controller<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Controller")
            .field("kind", &self.plan.feed.status.kind)
            .field("queue", &self.dispatcher.queue)
            .finish_non_exhaustive()
    }
}

/// Stops the queue when `run` ends or is dropped. A handle could otherwise keep it alive, with
/// tickets that hold places in a limit's wait queue and pending cleanups that hold up a hand-over.
struct StopOnDrop<'a, K: Object>(&'a Dispatcher<K>, &'a LastRuns<K>, &'a Handle);

impl<K: Object> Drop for StopOnDrop<'_, K> {
    fn drop(&mut self) {
        let Self(dispatcher, last_runs, handle) = self;
        handle.shutdown();
        dispatcher.queue.close();
        last_runs.abandon();
    }
}
