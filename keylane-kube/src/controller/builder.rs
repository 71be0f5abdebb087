//! A controller's settings.

use std::fmt::{self, Debug, Display};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use keylane::{ProvisioningLimit, WorkQueue, WorkQueueBuilder};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use super::hand_over::HandOver;
use super::limits::{LimitRules, Limits};
use super::objects::Objects;
use super::ownership::{Owned, Ownership};
use super::roles::Role;
use super::run::Plan;
use super::tracker::{Intake, Tracker};
use super::triggers::{self, Trigger};
use super::watch::{Health, Source, WatchErrors, retrying};
use super::{Controller, Handle, Object, describe};
use crate::replicas::{ClusterLimit, Replica};
use crate::{Error, ObjectKey};

/// The settings of a [`Controller`], from [`Controller::builder`].
#[must_use = "a builder does nothing until it is built and run"]
pub struct ControllerBuilder<K: Object> {
    objects: Arc<Objects<K>>,
    plan: Plan<K>,
    queue: WorkQueueBuilder<ObjectKey>,
    limits: Limits<K>,
}

impl<K: Object> ControllerBuilder<K> {
    pub(super) fn new(api: Api<K>, config: watcher::Config, dyntype: K::DynamicType) -> Self {
        let writer = Writer::new(dyntype.clone());
        let kind = K::kind(&dyntype).into_owned();
        let span = move |key: &ObjectKey| tracing::info_span!("reconcile", kind, object = %key, uid = key.uid());
        let source = Source::new(api, config);
        Self {
            objects: Arc::new(Objects::new(writer.as_reader(), dyntype)),
            limits: Limits::new(source.has_selectors()),
            plan: Plan::new(source, Intake::new(writer)),
            queue: WorkQueue::builder().span(span),
        }
    }

    /// The cache of the objects, for a mapper to read. It fills once the controller runs.
    pub fn store(&self) -> Store<K> {
        self.objects.store().clone()
    }

    /// Changes any setting of the work queue: concurrency (8 unless set), backoff, jitter, debounce,
    /// rate, timeout, name and the rest.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # type Builder = keylane_kube::ControllerBuilder<k8s_openapi::api::core::v1::Pod>;
    /// # fn configure(builder: Builder) -> Builder {
    /// builder.queue(|queue| queue.name("pods").concurrency(16).timeout(Duration::from_secs(60)))
    /// # }
    /// ```
    pub fn queue(
        mut self,
        configure: impl FnOnce(WorkQueueBuilder<ObjectKey>) -> WorkQueueBuilder<ObjectKey>,
    ) -> Self {
        self.queue = configure(self.queue);
        self
    }

    /// Reconciles at most `concurrency` objects of one group at once, such as those on one node.
    /// Objects that wait for their group hold no worker, and one whose group is `None` never waits.
    ///
    /// An object's group is read again at each of its events. Its last run counts in the group
    /// that it was last seen in.
    pub fn group_by<G>(
        self,
        group_of: impl Fn(&K) -> Option<G> + Send + Sync + 'static,
        concurrency: usize,
    ) -> Self
    where
        G: Hash + Eq + Send + 'static,
    {
        let objects = self.objects.clone();
        let group_of_key = move |key: &ObjectKey| group_of(&*objects.live_or_deleted(key)?);
        self.queue(|queue| queue.group_by(group_of_key, concurrency))
    }

    /// Keeps `limit` in step with the objects for which `in_flight` is true. Call it once for each
    /// limit.
    ///
    /// The reconciler only has to [`admit`](ProvisioningLimit::admit) an object, under its
    /// [`ObjectKey`], before it writes the state that puts it in flight. The controller does the
    /// rest:
    ///
    /// | When an object | Its slot is |
    /// |---|---|
    /// | is in flight, in the first list or later | adopted, before any reconcile sees that state |
    /// | stops being in flight | released |
    /// | is deleted | released after its [last run](Self::on_delete) |
    /// | leaves the watch's selectors | kept until the server shows it gone or not in flight, or this process ends |
    /// | was admitted, and never got in flight | released after the [grace](Self::slot_grace) |
    ///
    /// So the limit is exact as long as `in_flight` is true for as long as the work lasts: write
    /// that state first, and start the work after. Decide on the object that the reconciler is
    /// given, not on a newer copy, which the limit has yet to hear of.
    ///
    /// Slots under the keys of objects that this controller never saw are left alone. To share a
    /// limit between controllers, start it at 0 and raise it once all their stores are ready.
    pub fn limit(
        self,
        limit: ProvisioningLimit<ObjectKey>,
        in_flight: impl Fn(&K) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.limit_with(limit, LimitRules::new(in_flight))
    }

    /// [`limit`](Self::limit), with [rules](LimitRules) that also say what each object demands,
    /// whether it has failed, and which sizes are a share of the objects.
    pub fn limit_with(mut self, limit: ProvisioningLimit<ObjectKey>, rules: LimitRules<K>) -> Self {
        self.limits.track_local(limit, rules);
        self
    }

    /// How long an admitted object that is not in flight keeps its slot after it last asked; 10 s
    /// unless set. This should outlast a write that the server commits after its caller gave up.
    ///
    /// The controller looks once per `grace`. It takes a slot back only between the object's
    /// reconciles, and only once the server confirms, so a lagging watch frees none.
    pub fn slot_grace(mut self, grace: Duration) -> Self {
        self.limits.grace = grace;
        self
    }

    /// Gives each deleted object a last run, with the state that it was last seen in. That covers
    /// an object that a relist no longer shows, and one that stops matching the watch's selectors.
    ///
    /// The last run starts after the object's running reconcile has ended, and is retried with
    /// backoff until it succeeds. Until then the object keeps its slots, and an object re-created
    /// under its name does not start.
    ///
    /// A graceful shutdown or hand-over gives each last run that is owed one more try, and logs one
    /// that fails as lost. Among replicas it is made at most once: see [`hand_overs`](crate::hand_overs).
    ///
    /// Only memory holds a deleted object, so a delete while no controller runs, or around a crash,
    /// gets no last run. Use a finalizer for cleanup that must happen.
    pub fn on_delete<Fut, E>(
        mut self,
        last_run: impl Fn(Arc<K>) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output = Result<(), E>> + Send + 'static,
        E: Display,
    {
        let boxed = move |object| last_run(object).map(|ended| ended.map_err(describe)).boxed();
        self.plan.on_delete = Some(Box::new(boxed));
        self
    }

    /// Reconciles every object once per `period`, each at a random time within it, at
    /// [`Priority::Low`](keylane::Priority::Low). This reads the store, and asks the server nothing.
    pub fn resync_every(mut self, period: Duration) -> Self {
        self.plan.resync_period = Some(period);
        self
    }

    /// Passes the watch's events through `wrap` on their way to the store, to trim or observe them.
    ///
    /// ```
    /// # type Builder = keylane_kube::ControllerBuilder<k8s_openapi::api::core::v1::Pod>;
    /// # fn configure(builder: Builder) -> Builder {
    /// use kube::runtime::WatchStreamExt;
    ///
    /// builder.wrap_watch(|events| events.modify(|pod| pod.metadata.managed_fields = None))
    /// # }
    /// ```
    pub fn wrap_watch<S>(
        mut self,
        mut wrap: impl FnMut(BoxStream<'static, watcher::Result<Event<K>>>) -> S + Send + 'static,
    ) -> Self
    where
        S: Stream<Item = watcher::Result<Event<K>>> + Send + 'static,
    {
        self.plan.source.wrappers.push(Box::new(move |events| wrap(events).boxed()));
        self
    }

    /// Starts no more reconciles once `trigger` resolves, and lets those under way end. Of several
    /// triggers, the first counts.
    pub fn graceful_shutdown_on(
        mut self,
        trigger: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        self.plan.shutdown_triggers.push(trigger.boxed());
        self
    }

    /// Shuts down gracefully at Ctrl-C or SIGTERM. A second signal cancels the running reconciles.
    pub fn shutdown_on_signal(mut self) -> Self {
        self.plan.shutdown_on_signal = true;
        self
    }

    /// Cancels what still runs `timeout` after a shutdown began, so that one reconcile that hangs
    /// cannot keep the next replica waiting. Unless set, a shutdown waits as long as it takes.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.plan.shutdown_timeout = Some(timeout);
        self
    }

    /// Checks the settings. Nothing is sent to the server until [`Controller::run`].
    ///
    /// # Errors
    ///
    /// If a setting of the queue cannot work, the resync period is zero, a cluster limit counts
    /// objects of another kind, or a sharded controller has [`LimitRules`].
    pub fn build(self) -> Result<Controller<K>, Error> {
        let Self { objects, mut plan, queue, limits } = self;
        if plan.resync_period == Some(Duration::ZERO) {
            return Err(Error::ZeroResyncPeriod);
        }
        let (queue, shutdown) = (queue.build()?, CancellationToken::new());
        limits.bind_kind(objects.dyntype())?;
        let (has_replicas, makes_last_runs) = (plan.role.is_some(), plan.on_delete.is_some());
        // A stale list would pass a limit, or make a live object look deleted.
        if has_replicas || makes_last_runs || !limits.is_empty() {
            plan.source.insist_on_fresh_lists();
        }
        let owned = if has_replicas { Owned::Nothing } else { Owned::Everything };
        let is_sharded = plan.role.as_ref().is_some_and(|role| role.is_sharded);
        if is_sharded && limits.has_rules() {
            return Err(Error::ShardedLimitRules);
        }
        let tracker = Arc::new(Tracker {
            objects,
            queue: queue.clone(),
            limits,
            ownership: Ownership::new(owned, is_sharded, shutdown.clone()),
            makes_last_runs,
            cancel_reconciles: CancellationToken::new(),
            hand_over: (has_replicas && makes_last_runs).then(|| Mutex::new(HandOver::new())),
            committing: Mutex::new(()),
        });
        tracker.limits.add_witness(&tracker);
        Ok(Controller { tracker, handle: Handle { queue, shutdown }, plan })
    }
}

/// # Triggers
///
/// Every trigger respects the backoff of the object that it names. One for an object that is not
/// in the store is dropped, since that object runs anyway when it arrives.
impl<K: Object> ControllerBuilder<K> {
    /// Reconciles an object when a child changes that names it in its owner references.
    ///
    /// Only the children's metadata is fetched. Lists of them act as they do in
    /// [`watches_stream`](Self::watches_stream).
    pub fn owns<Child>(self, api: Api<Child>, config: watcher::Config) -> Self
    where
        Child: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        #[allow(deprecated, reason = "its successor cannot be reached from an Api<Child>")]
        let start = move || watcher::metadata_watcher(api.clone(), config.clone());
        self.owns_stream(retrying(Health::new(None), start))
    }

    /// [`owns`](Self::owns), for a watch of your own.
    pub fn owns_stream<Child: Resource>(
        self,
        events: impl Stream<Item = watcher::Result<Event<Child>>> + Send + 'static,
    ) -> Self {
        let dyntype = self.objects.dyntype().clone();
        self.watches_stream(events, move |child: Child| {
            let namespace = child.meta().namespace.as_deref();
            let owner = |owner| ObjectRef::from_owner_ref(namespace, owner, dyntype.clone());
            child.owner_references().iter().filter_map(owner).collect::<Vec<_>>()
        })
    }

    /// Reconciles the objects that `mapper` names when an object of another kind changes.
    ///
    /// Lists of that kind act as they do in [`watches_stream`](Self::watches_stream).
    pub fn watches<Other, I>(
        self,
        api: Api<Other>,
        config: watcher::Config,
        mapper: impl FnMut(Other) -> I + Send + 'static,
    ) -> Self
    where
        Other: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
        I: IntoIterator<Item = ObjectRef<K>>,
    {
        let start = move || watcher(api.clone(), config.clone());
        self.watches_stream(retrying(Health::new(None), start), mapper)
    }

    /// [`watches`](Self::watches), for a watch of your own, such as one that fills a store.
    ///
    /// A list does not tell what was deleted before it, so the end of each one triggers every
    /// object, at [`Priority::Low`](keylane::Priority::Low). Errors are logged; give the stream its
    /// own backoff.
    pub fn watches_stream<Other, I>(
        mut self,
        events: impl Stream<Item = watcher::Result<Event<Other>>> + Send + 'static,
        mapper: impl FnMut(Other) -> I + Send + 'static,
    ) -> Self
    where
        I: IntoIterator<Item = ObjectRef<K>>,
    {
        let errors = WatchErrors::new(K::kind(self.objects.dyntype()), "related");
        self.plan.triggers.push(triggers::from_watch(errors, events, mapper));
        self
    }

    /// Reconciles each object that `references` yields: for webhooks, or a backend's own events.
    pub fn reconcile_on(
        mut self,
        references: impl Stream<Item = ObjectRef<K>> + Send + 'static,
    ) -> Self {
        self.plan.triggers.push(references.map(Trigger::One).boxed());
        self
    }

    /// Reconciles every object, at [`Priority::Low`](keylane::Priority::Low), whenever `signals`
    /// yields.
    pub fn reconcile_all_on(mut self, signals: impl Stream<Item = ()> + Send + 'static) -> Self {
        self.plan.triggers.push(signals.map(|()| Trigger::All).boxed());
        self
    }
}

/// # Replicas
///
/// The [`replicas`](crate::replicas) module has the guide, and the permissions that these need. A
/// replica that cannot list or watch the objects makes way for the others: see
/// [`hand_overs`](crate::hand_overs).
impl<K: Object> ControllerBuilder<K> {
    /// Reconciles only while this replica leads the election called `name`. It replaces
    /// [`sharded`](Self::sharded).
    ///
    /// A new leader lists the objects afresh and brings each [`limit`](Self::limit) in line with
    /// them before its first reconcile. A leader that may have lost its Lease cancels its
    /// reconciles and stands by again; one that shuts down hands over as soon as they have ended.
    /// Each reconcile finds its fencing token through
    /// [`Fence::current`](crate::replicas::Fence::current).
    pub fn leader_election(mut self, replica: &Replica, name: impl Into<String>) -> Self {
        self.plan.role =
            Some(Role { replica: replica.clone(), name: name.into(), is_sharded: false });
        self
    }

    /// Divides the objects, by namespace and name, among the replicas that use `name`. It replaces
    /// [`leader_election`](Self::leader_election).
    ///
    /// An object moves only once its running reconcile has ended, or its replica has expired. A
    /// replica that may have expired cancels its reconciles, and joins again when it can. Each
    /// reconcile finds its fencing token through
    /// [`Fence::current`](crate::replicas::Fence::current).
    ///
    /// Every replica still caches all objects. Concurrency, rate, groups and
    /// [`limit`](Self::limit) count within one replica; [`cluster_limit`](Self::cluster_limit)
    /// counts across them.
    pub fn sharded(mut self, replica: &Replica, name: impl Into<String>) -> Self {
        self.plan.role =
            Some(Role { replica: replica.clone(), name: name.into(), is_sharded: true });
        self
    }

    /// [`limit`](Self::limit), for a limit that all replicas share. Use it with
    /// [`sharded`](Self::sharded).
    ///
    /// The reconciler only has to [`admit`](ClusterLimit::admit) an object under its
    /// [`ObjectKey`], and then write the state that puts it in flight, with the resource version
    /// that it decided on. A slot that another replica took is freed once the server confirms that
    /// its object is done or gone.
    ///
    /// A limit serves one kind of object, and [`build`](Self::build) refuses a second. Slots whose
    /// names are not object keys are left alone. A cluster limit is a plain count: scopes, weights
    /// and failures need [`limit_with`](Self::limit_with) and a leader.
    pub fn cluster_limit(
        mut self,
        limit: ClusterLimit,
        in_flight: impl Fn(&K) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.limits.track_cluster(limit, in_flight);
        self
    }
}

impl<K: Object> Debug for ControllerBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ControllerBuilder")
            .field("kind", &K::kind(self.objects.dyntype()))
            .field("queue", &self.queue)
            .finish_non_exhaustive()
    }
}
