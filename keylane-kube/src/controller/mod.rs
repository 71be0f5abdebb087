//! The controller. Events flow from `watch` through `feed` to `tracker`, which updates `limits`,
//! `objects` and the queue; `worker` does what each key is owed. `roles` gains and gives up what
//! `ownership` records, `hand_over` divides the last runs among replicas, and `run` drives it all.

mod builder;
mod catch_up;
mod feed;
mod hand_over;
mod handle;
mod limits;
mod objects;
mod ownership;
mod provenance;
mod roles;
mod run;
mod shutdown;
mod tracker;
mod triggers;
mod watch;
mod worker;

use std::fmt::{self, Debug, Display};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use kube::runtime::reflector::Store;
use kube::runtime::watcher;
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

pub use builder::ControllerBuilder;
pub use handle::Handle;
pub use limits::LimitRules;
use run::Plan;
use tracker::Tracker;

/// A kind of Kubernetes object that a [`Controller`] can watch and cache.
///
/// This is only a short name for its bounds. The built-in kinds, derived custom resources and
/// `DynamicObject` all meet them.
pub trait Object:
    Resource<DynamicType: Eq + Hash + Clone + Send + Sync>
    + Clone
    + DeserializeOwned
    + Debug
    + Send
    + Sync
    + 'static
{
}

impl<K> Object for K where
    K: Resource<DynamicType: Eq + Hash + Clone + Send + Sync>
        + Clone
        + DeserializeOwned
        + Debug
        + Send
        + Sync
        + 'static
{
}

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
/// Controller::builder(Api::<Deployment>::all(client.clone()), watcher::Config::default())
///     .owns(Api::<ReplicaSet>::all(client.clone()), watcher::Config::default())
///     .shutdown_on_signal()
///     .build()?
///     .run(reconcile, Arc::new(client))
///     .await
/// # }
/// ```
///
/// # Fairness
///
/// | Cause of a run | Priority | Waits out a backoff |
/// |---|---|---|
/// | The object is new, its generation changed, or its deletion began | normal | no |
/// | Any other change of it, such as its status | normal | yes |
/// | A related object, or [`reconcile_on`](ControllerBuilder::reconcile_on) | normal | yes |
/// | The first list, or a relist | low | unless the first row applies |
/// | A resync, or [`reconcile_all_on`](ControllerBuilder::reconcile_all_on) | low | yes |
/// | It is gone ([`on_delete`](ControllerBuilder::on_delete)) | normal | no |
///
/// A run at low priority stays low even if it brings the object's own timer forward.
///
/// A kind without a generation, such as `ConfigMap`, waits out its backoff at every edit.
///
/// No object is triggered before the store has it, and no two objects of one name run at once.
#[must_use = "a controller does nothing until it is run"]
pub struct Controller<K: Object> {
    tracker: Arc<Tracker<K>>,
    handle: Handle,
    plan: Plan<K>,
}

impl<K: Object> Controller<K> {
    /// Starts to set up a controller for the objects that `api` and `config` select.
    pub fn builder(api: Api<K>, config: watcher::Config) -> ControllerBuilder<K>
    where
        K::DynamicType: Default,
    {
        Self::builder_with(api, config, Default::default())
    }

    /// [`builder`](Self::builder), for a kind that is known only at run time.
    pub fn builder_with(
        api: Api<K>,
        config: watcher::Config,
        dyntype: K::DynamicType,
    ) -> ControllerBuilder<K> {
        ControllerBuilder::new(api, config, dyntype)
    }

    /// The cache of the objects. It fills once the controller runs.
    pub fn store(&self) -> Store<K> {
        self.tracker.objects.store().clone()
    }

    /// A handle to read and steer the controller while it runs.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }
}

impl<K: Object> Debug for Controller<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Controller")
            .field("kind", &K::kind(self.tracker.objects.dyntype()))
            .field("queue", &self.tracker.queue)
            .finish_non_exhaustive()
    }
}

/// The alternate form makes `anyhow` and `eyre` print the causes too.
fn describe(error: impl Display) -> String {
    format!("{error:#}")
}

/// Sleeps a day at a time, because tokio's timers do not reach arbitrarily far.
async fn sleep(mut left: Duration) {
    while !left.is_zero() {
        let step = left.min(Duration::from_secs(24 * 60 * 60));
        tokio::time::sleep(step).await;
        left -= step;
    }
}
