//! Several controllers in one process, which start and stop together.

use std::fmt::{self, Debug};
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, select_all};
use keylane::Action;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::failure::AnyError;
use super::handle::Handle;
use super::object::Object;
use super::run::Controller;
use super::shutdown::{Triggers, abort_when_overdue};
use super::sleep::sleep;
use crate::Error;

/// Runs several controllers as one program. None reconciles until the stores of all have filled,
/// and when one shuts down or fails, all do.
///
/// ```no_run
/// # use std::{sync::Arc, time::Duration};
/// # use k8s_openapi::api::core::v1::{Node, Pod};
/// # use kube::{Api, Client, runtime::watcher::Config};
/// use keylane_kube::replicas::{Election, Replica};
/// use keylane_kube::{Action, Controller, Manager};
///
/// # async fn reconcile_pod(_: Arc<Pod>, _: Arc<()>) -> kube::Result<Action> { Ok(Action::done()) }
/// # async fn reconcile_node(_: Arc<Node>, _: Arc<()>) -> kube::Result<Action> { Ok(Action::done()) }
/// # async fn operate(client: Client, context: Arc<()>) -> Result<(), keylane_kube::Error> {
/// let election = Election::new(&Replica::new(client.clone(), "operators"), "my-operator");
/// let pods = Controller::builder(Api::<Pod>::all(client.clone()), Config::default());
/// let nodes = Controller::builder(Api::<Node>::all(client), Config::default());
/// Manager::new()
///     .add(pods.elected_by(&election).build()?, reconcile_pod, context.clone())
///     .add(nodes.elected_by(&election).build()?, reconcile_node, context)
///     .shutdown_on_signal()
///     .shutdown_timeout(Duration::from_secs(20))
///     .run()
///     .await
/// # }
/// ```
///
/// Controllers with an election or shards take part only once all stores have filled. A manager may
/// mix them with controllers that run on every replica.
#[must_use = "a manager does nothing until it is run"]
pub struct Manager {
    controllers: Vec<BoxFuture<'static, Result<(), Error>>>,
    handles: Vec<Handle>,
    all_synced: CancellationToken,
    sync_timeout: Duration,
    shutdown_triggers: Triggers,
    shutdown_timeout: Option<Duration>,
}

impl Manager {
    /// A manager with no controllers.
    pub fn new() -> Self {
        Self {
            controllers: Vec::new(),
            handles: Vec::new(),
            all_synced: CancellationToken::new(),
            sync_timeout: Duration::from_secs(120),
            shutdown_triggers: Triggers::default(),
            shutdown_timeout: None,
        }
    }

    /// Adds a controller, with the arguments of its [`run`](Controller::run).
    pub fn add<K: Object, Fut, E, Ctx, Form>(
        mut self,
        mut controller: Controller<K>,
        reconcile: impl Fn(Arc<K>, Arc<Ctx>) -> Fut + Send + Sync + 'static,
        context: Arc<Ctx>,
    ) -> Self
    where
        Fut: Future<Output = Result<Action, E>> + Send + 'static,
        E: AnyError<Form> + 'static,
        Form: 'static,
        Ctx: Send + Sync + ?Sized + 'static,
    {
        controller.plan.manager_synced = Some(self.all_synced.clone());
        self.handles.push(controller.handle());
        self.controllers.push(controller.run(reconcile, context).boxed());
        self
    }

    /// The handles of the controllers so far, in the order in which they were added.
    pub fn handles(&self) -> Vec<Handle> {
        self.handles.clone()
    }

    /// How long the stores may take to fill before [`run`](Self::run) fails; 2 minutes unless set.
    /// `Duration::MAX` waits for ever.
    pub fn sync_timeout(mut self, timeout: Duration) -> Self {
        self.sync_timeout = timeout;
        self
    }

    /// Shuts all down gracefully once `trigger` resolves. Of several triggers, the first counts.
    pub fn graceful_shutdown_on(
        mut self,
        trigger: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        self.shutdown_triggers.futures.push(trigger.boxed());
        self
    }

    /// Shuts all down gracefully at Ctrl-C or SIGTERM. A second signal cancels the running
    /// reconciles.
    pub fn shutdown_on_signal(mut self) -> Self {
        self.shutdown_triggers.on_signal = true;
        self
    }

    /// Cancels what still runs `timeout` after the shutdown began. Unless set, a shutdown waits as
    /// long as it takes.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.shutdown_timeout = Some(timeout);
        self
    }

    /// Runs each controller in a task of its own, until all have shut down.
    ///
    /// # Errors
    ///
    /// [`Error::NotSynced`], [`Error::Signals`] or the first error of a controller, once all have
    /// ended.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future stops the watches and cancels the running reconciles.
    ///
    /// # Panics
    ///
    /// If a controller's `run` does.
    pub async fn run(self) -> Result<(), Error> {
        let Self { controllers, handles, all_synced, sync_timeout, .. } = self;
        if handles.is_empty() {
            return Ok(());
        }
        let mut tasks = JoinSet::from_iter(controllers);
        let mut own_error = None;
        let supervise = async {
            let synced = async {
                until_synced(&handles, sync_timeout).await?;
                all_synced.cancel();
                Ok(())
            };
            let obey = async {
                if let Err(error) = tokio::try_join!(synced, self.shutdown_triggers.obey(&handles))
                {
                    own_error = Some(error);
                    handles.iter().for_each(Handle::shutdown);
                }
            };
            let stop_together = async {
                select_all(handles.iter().map(|handle| handle.shutting_down().boxed())).await;
                handles.iter().for_each(Handle::shutdown);
                abort_when_overdue(&handles, self.shutdown_timeout).await;
            };
            tokio::join!(obey, stop_together);
            pending().await
        };
        let join_all = async {
            let mut outcome = Ok(());
            while let Some(ended) = tasks.join_next().await {
                match ended {
                    Ok(ended) => outcome = outcome.and(ended),
                    Err(stopped) if stopped.is_panic() => {
                        std::panic::resume_unwind(stopped.into_panic())
                    }
                    // The runtime is shutting down.
                    Err(_) => {}
                }
            }
            outcome
        };
        let outcome = tokio::select! {
            biased;
            never = supervise => never,
            outcome = join_all => outcome,
        };
        own_error.map_or(outcome, Err)
    }
}

async fn until_synced(handles: &[Handle], timeout: Duration) -> Result<(), Error> {
    let all = async {
        for handle in handles {
            handle.watched.until_synced().await;
        }
    };
    tokio::select! {
        biased;
        () = all => Ok(()),
        () = sleep(timeout) => {
            let late = handles.iter().filter(|handle| !handle.watched.is_synced());
            let controllers = late.map(|it| (it.name().to_owned(), it.health())).collect();
            Err(Error::NotSynced { timeout, controllers })
        }
    }
}

impl Default for Manager {
    fn default() -> Self {
        Self::new()
    }
}

impl Debug for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.handles.iter().map(Handle::name).collect();
        f.debug_struct("Manager").field("controllers", &names).finish_non_exhaustive()
    }
}
