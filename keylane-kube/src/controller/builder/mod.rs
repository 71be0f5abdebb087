//! A controller's settings.

mod replicas;
mod triggers;

use std::fmt::{self, Debug};
use std::hash::Hash;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures::FutureExt;
use keylane::{ProvisioningLimit, WorkQueue, WorkQueueBuilder};
use kube::runtime::reflector::Store;
use kube::{Api, runtime::watcher};
use tokio_util::sync::CancellationToken;

use super::causes::{Causes, TriggerLimit};
use super::dispatch::Dispatcher;
use super::failure::AnyError;
use super::freshness::Freshness;
use super::handle::Handle;
use super::ingest::Ingest;
use super::last_runs::LastRuns;
use super::limits::{LimitRules, LimitSettings};
use super::long_runs::LongRuns;
use super::object::Object;
use super::objects::Objects;
use super::ownership::{Owned, Ownership};
use super::roles::Role;
use super::run::{Controller, Plan};
use super::source::{Filter, Source, View};
use super::watched::Watched;
use crate::{Error, ObjectKey};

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

    /// [`builder`](Self::builder), for a [`Source`]: one with a predicate or a list of namespaces,
    /// one that other controllers share, or a stream of your own.
    pub fn for_source(source: Source<K>) -> ControllerBuilder<K> {
        ControllerBuilder::new(source)
    }
}

/// The settings of a [`Controller`], from [`Controller::builder`] or [`Controller::for_source`].
#[must_use = "a builder does nothing until it is built and run"]
pub struct ControllerBuilder<K: Object> {
    objects: Arc<Objects<K>>,
    filter: Filter<K>,
    plan: Plan<K>,
    queue: WorkQueueBuilder<ObjectKey>,
    limits: LimitSettings<K>,
    /// The first of the sources is that of the objects themselves.
    watched: Watched,
    /// Those of the related sources.
    views: Vec<View>,
    trigger_limit: TriggerLimit,
}

impl<K: Object> ControllerBuilder<K> {
    fn new(source: Source<K>) -> Self {
        let feed = &source.feed;
        let kind = feed.status.kind.clone();
        let show_key = {
            let kind = kind.clone();
            move |key: &ObjectKey| format!("{kind} {key}")
        };
        let span = move |key: &ObjectKey| {
            let trigger = tracing::field::Empty;
            tracing::info_span!("reconcile", kind, object = %key, uid = key.uid(), trigger)
        };
        let (objects, mut watched) =
            (Arc::new(Objects::new(feed.contents.clone())), Watched::default());
        watched.add(feed.status.clone(), objects.closures.clone());
        Self {
            filter: objects.closures.guard_filter(source.filter.clone()),
            plan: Plan::new(feed.clone()),
            queue: WorkQueue::builder().span(span).show_key(show_key).keep_times(),
            limits: LimitSettings::new(objects.closures.clone()),
            objects,
            watched,
            views: Vec::new(),
            trigger_limit: TriggerLimit::default(),
        }
    }

    /// The cache of the objects, for a mapper to read. It fills once the controller runs.
    pub fn store(&self) -> Store<K> {
        self.plan.feed.share_store()
    }

    /// Changes any setting of the work queue: concurrency, backoff, jitter, debounce, rate,
    /// timeout, name and the rest. Unless set, the concurrency is 8, apart from the runs that [take
    /// over 30 s](crate::faults#reconciles-that-hang).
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
        let group_of = objects.closures.guard("the closure of group_by", group_of);
        let group_of_key = move |key: &ObjectKey| group_of(&*objects.live_or_deleted(key)?)?;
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
    /// | [cannot be read](crate::faults#limits) | kept, and taken if it may be in flight |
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
    /// an object that a relist no longer shows.
    ///
    /// An object that only stops matching the watch's selectors gets none, now or when it is
    /// deleted later. With selectors, telling the two apart takes one small request before each
    /// last run.
    ///
    /// The last run starts after the object's running reconcile has ended, and is retried with
    /// backoff until it succeeds. Until then the object keeps its slots, and an object re-created
    /// under its name does not start.
    ///
    /// A graceful shutdown or hand-over gives each last run that is owed one more try, and logs one
    /// that fails as lost. Among replicas it is made at most once: see
    /// [`hand_overs`](crate::hand_overs).
    ///
    /// Only memory holds a deleted object, so a delete while no controller runs, or around a crash,
    /// gets no last run. Use a finalizer for cleanup that must happen.
    pub fn on_delete<Fut, E, Form>(
        mut self,
        last_run: impl Fn(Arc<K>) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output = Result<(), E>> + Send + 'static,
        E: AnyError<Form>,
    {
        let boxed = move |object| {
            last_run(object).map(|ended| ended.map_err(|it| it.with_causes())).boxed()
        };
        self.plan.on_delete = Some(Box::new(boxed));
        self
    }

    /// Reconciles every object once per `period`, each at a random time within it, at
    /// [`Priority::Low`](keylane::Priority::Low). This reads the store. On an untracked client it
    /// lists the objects' metadata once, and otherwise asks the server nothing.
    pub fn resync_every(mut self, period: Duration) -> Self {
        self.plan.resync_period = Some(period);
        self
    }

    /// Starts no more reconciles once `trigger` resolves, and lets those under way end. Of several
    /// triggers, the first counts.
    pub fn graceful_shutdown_on(
        mut self,
        trigger: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        self.plan.shutdown_triggers.futures.push(trigger.boxed());
        self
    }

    /// Shuts down gracefully at Ctrl-C or SIGTERM. A second signal cancels the running reconciles.
    pub fn shutdown_on_signal(mut self) -> Self {
        self.plan.shutdown_triggers.on_signal = true;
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
    /// If a setting of the queue cannot work, the resync period or the burst of triggers is zero, a
    /// cluster limit counts objects of another kind, a sharded controller has a
    /// [`limit`](Self::limit), or a [`Source`] lacks an `Api` that it needs.
    pub fn build(self) -> Result<Controller<K>, Error> {
        let Self { objects, filter, plan, queue, limits, mut watched, mut views, trigger_limit } =
            self;
        let (feed, role, makes_last_runs) = (&plan.feed, &plan.role, plan.on_delete.is_some());
        if plan.resync_period == Some(Duration::ZERO) {
            return Err(Error::ZeroResyncPeriod);
        }
        if trigger_limit.burst == 0 {
            return Err(Error::ZeroTriggerBurst);
        }
        let is_sharded = matches!(role, Some(Role::Shards { .. }));
        if is_sharded && limits.has_local() {
            return Err(Error::ShardedLimitRules);
        }
        if feed.watches.is_empty() && (role.is_some() && makes_last_runs || !limits.is_empty()) {
            return Err(Error::SourceWithoutApi);
        }
        #[cfg(feature = "metrics")]
        let queue = plan.metrics.hook(queue);
        let notified = Arc::new(OnceLock::<Weak<Dispatcher<K>>>::new());
        let queue = queue.on_notify({
            let dispatcher = notified.clone();
            move |key| dispatcher.get()?.upgrade()?.on_notify(key)
        });
        let has_default_concurrency = queue.has_default_concurrency();
        let (queue, shutdown) = (queue.build()?, CancellationToken::new());
        #[cfg(feature = "metrics")]
        plan.metrics.register(&queue);

        let owned = if role.is_some() { Owned::Nothing } else { Owned::Everything };
        let ownership = Arc::new(Ownership::new(owned, is_sharded, shutdown.clone()));
        let limits = limits.build(
            objects.clone(),
            ownership.clone(),
            feed.status.clone(),
            feed.has_selectors(),
        )?;
        if let Some(role) = role {
            watched.add_lease(role.lease());
            watched.leases.push(role.replica().failures().clone());
            feed.prepare_for_hand_overs();
        }
        watched.leases.extend(limits.lease_failures());
        let election = role.as_ref().and_then(Role::election).cloned();
        let last_runs = Arc::new(LastRuns::new(
            feed.clone(),
            objects.clone(),
            ownership.clone(),
            makes_last_runs,
            election,
        ));
        let (kind, own_views) = (Arc::<str>::from(&*feed.status.kind), feed.views());
        let kinds = own_views.iter().chain(&views).map(|it| (it.group.clone(), it.plural.clone()));
        let causes = Causes::new(kind.clone(), trigger_limit, kinds.collect());
        // A store that nothing reads cannot mislead a run.
        views.retain(|view| view.source.is_readable());
        let freshness = Arc::new(Freshness::new(own_views, views));
        let long_runs = LongRuns::new(kind, queue.clone(), has_default_concurrency);
        let dispatcher = Arc::new(Dispatcher::new(
            queue,
            objects.clone(),
            ownership,
            freshness.clone(),
            causes,
            long_runs,
        ));
        notified.get_or_init(|| Arc::downgrade(&dispatcher));
        let ingest = Arc::new(Ingest::new(
            filter,
            limits.clone(),
            last_runs.clone(),
            objects,
            dispatcher.clone(),
        ));
        let handle = Handle::new(&dispatcher, shutdown, watched);
        Ok(Controller { ingest, dispatcher, freshness, last_runs, limits, handle, plan })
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
