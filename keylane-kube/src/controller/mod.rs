//! The controller. Events flow from `watch` through a `source` to `tracker`, which updates `limits`,
//! `objects` and the queue; `worker` does what each key is owed, once the cache has its `own_writes`.
//! `roles` gains and gives up what `ownership` records, `hand_over` divides the last runs among
//! replicas, `run` drives it all, and a `manager` runs several.

mod builder;
mod catch_up;
mod failure;
mod give_ups;
mod hand_over;
mod handle;
mod health;
mod limits;
mod manager;
#[cfg(feature = "metrics")]
mod metrics;
mod objects;
pub(crate) mod own_writes;
mod ownership;
mod roles;
mod run;
mod shutdown;
mod source;
mod tracker;
mod triggers;
mod watch;
mod watched;
mod worker;

use std::fmt::{self, Debug};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use kube::runtime::reflector::Store;
use kube::runtime::watcher;
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

pub use builder::ControllerBuilder;
pub use failure::with_error_policy;
pub use handle::{Handle, NotReconciled};
pub use health::{FailingRequest, Health};
pub use limits::LimitRules;
pub use manager::Manager;
pub use own_writes::wrote;
use run::Plan;
pub use source::Source;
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
/// | The object is new, or its generation changed | normal | no |
/// | Its deletion began, or it is gone ([`on_delete`](ControllerBuilder::on_delete)) | normal | no, nor a [`retry_after`](keylane::Action::retry_after) |
/// | Any other change of it, such as its status | normal | yes |
/// | A related object, or [`reconcile_on`](ControllerBuilder::reconcile_on) | normal | yes |
/// | [`Handle::reconcile_now`] | high | no |
/// | The first list, or a relist | low | unless one of the first two rows applies |
/// | A resync, or [`reconcile_all_on`](ControllerBuilder::reconcile_all_on) | low | yes |
///
/// A run at low priority stays low even if it brings the object's own timer forward.
///
/// A kind without a generation, such as `ConfigMap`, waits out its backoff at every edit.
/// [`Source::ignore_backoff`] lets any change cut a backoff short, and [`Source::predicate`] keeps a
/// change from triggering at all.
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
        Self::for_source(Source::new_with(api, config, dyntype))
    }

    /// [`builder`](Self::builder), for a [`Source`]: one with a predicate or a list of namespaces, one
    /// that other controllers share, or a stream of your own.
    pub fn for_source(source: Source<K>) -> ControllerBuilder<K> {
        ControllerBuilder::new(source)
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

/// Sleeps a day at a time, because tokio's timers do not reach arbitrarily far.
async fn sleep(mut left: Duration) {
    while !left.is_zero() {
        let step = left.min(Duration::from_secs(24 * 60 * 60));
        tokio::time::sleep(step).await;
        left -= step;
    }
}
