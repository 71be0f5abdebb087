//! A controller's settings.

use std::fmt::{self, Display};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use keylane::{ProvisioningLimit, WorkQueue, WorkQueueBuilder};
use kube::Api;
use kube::runtime::WatchStreamExt;
use kube::runtime::reflector::Store;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::{self, Event, watcher};

use super::cluster_slots::ClusterSlots;
use super::objects::Objects;
use super::ownership::{Ownership, Role};
use super::slots::{Slots, Tracked};
use super::tracker::Tracker;
use super::{Controller, Object, Plan, describe};
use crate::{Error, ObjectKey};

const DEFAULT_SLOT_GRACE: Duration = Duration::from_secs(10);

/// The settings of a [`Controller`], from [`Controller::builder`].
#[must_use = "a builder does nothing until it is built and run"]
pub struct ControllerBuilder<K: Object> {
    pub(super) objects: Arc<Objects<K>>,
    pub(super) plan: Plan<K>,
    writer: Writer<K>,
    queue: WorkQueueBuilder<ObjectKey>,
    pub(super) slots: Slots<K>,
}

impl<K: Object> ControllerBuilder<K> {
    pub(super) fn new(api: Api<K>, mut config: watcher::Config, dyntype: K::DynamicType) -> Self {
        let writer = Writer::new(dyntype.clone());
        let kind = K::kind(&dyntype).into_owned();
        let span = move |key: &ObjectKey| tracing::info_span!("reconcile", kind, object = %key, uid = key.uid());
        Self {
            objects: Arc::new(Objects::new(writer.as_reader(), dyntype)),
            plan: Plan {
                api: api.clone(),
                watch: Box::new(move || {
                    let events = watcher(api.clone(), config.clone()).default_backoff().boxed();
                    // A later watch is a new leader's, which must not start from a stale list.
                    config.list_semantic = watcher::ListSemantic::MostRecent;
                    events
                }),
                role: Role::Alone,
                triggers: Vec::new(),
                resync_period: None,
                last_run: None,
                shutdown_triggers: Vec::new(),
                shutdown_on_signal: false,
            },
            writer,
            queue: WorkQueue::builder().span(span),
            slots: Slots {
                tracked: Vec::new(),
                cluster: ClusterSlots::default(),
                grace: DEFAULT_SLOT_GRACE,
            },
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
    /// | was admitted, and never got in flight | released after the [grace](Self::slot_grace) |
    ///
    /// So the limit is exact as long as `in_flight` is true for as long as the work lasts: write
    /// that state first, and start the work after. Decide on the object that the reconciler is
    /// given, not on a newer copy, which the limit has yet to hear of.
    ///
    /// Slots under the keys of objects that this controller never saw are left alone. To share a
    /// limit between controllers, start it at 0 and raise it once all their stores are ready.
    pub fn limit(
        mut self,
        limit: ProvisioningLimit<ObjectKey>,
        in_flight: impl Fn(&K) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.slots.tracked.push(Tracked { limit, in_flight: Box::new(in_flight) });
        self
    }

    /// How long an admitted object that is not in flight keeps its slot after it last asked; 10 s
    /// unless set. This should outlast a write that the server commits after its caller gave up.
    ///
    /// The controller looks once per `grace`. It takes a slot back only between the object's
    /// reconciles, and only once the server confirms, so a lagging watch frees none.
    pub fn slot_grace(mut self, grace: Duration) -> Self {
        self.slots.grace = grace;
        self
    }

    /// Gives each deleted object a last run, with the state that it was last seen in. That covers
    /// an object that a relist no longer shows, and one that stops matching the watch's selectors.
    ///
    /// The last run starts after the object's running reconcile has ended, and is retried with
    /// backoff until it succeeds. Until then the object keeps its slots, and an object re-created
    /// under its name does not start.
    ///
    /// Only memory holds a deleted object, so a delete while no controller runs, or no replica owns
    /// the object, goes unseen. Use a finalizer for cleanup that must happen.
    pub fn on_delete<Fut, E>(
        mut self,
        last_run: impl Fn(Arc<K>) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output = Result<(), E>> + Send + 'static,
        E: Display,
    {
        let boxed = move |object| last_run(object).map(|ended| ended.map_err(describe)).boxed();
        self.plan.last_run = Some(Box::new(boxed));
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
        let mut watch = self.plan.watch;
        self.plan.watch = Box::new(move || wrap(watch()).boxed());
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

    /// Checks the settings. Nothing is sent to the server until [`Controller::run`].
    ///
    /// # Errors
    ///
    /// If a setting of the queue cannot work, or the resync period is zero.
    pub fn build(self) -> Result<Controller<K>, Error> {
        if self.plan.resync_period == Some(Duration::ZERO) {
            return Err(Error::ZeroResyncPeriod);
        }
        let (queue, ownership) = (self.queue.build()?, Ownership::new(&self.plan.role));
        let tracker = Tracker::new(self.objects, self.writer, queue, self.slots, ownership);
        Ok(Controller { tracker: Arc::new(tracker), plan: self.plan })
    }
}

impl<K: Object> fmt::Debug for ControllerBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ControllerBuilder")
            .field("kind", &K::kind(self.objects.dyntype()))
            .field("queue", &self.queue)
            .finish_non_exhaustive()
    }
}
