//! Steering a controller while it runs.

use std::fmt;
use std::sync::{Arc, Weak};

use keylane::{
    AddOptions, Cause, ConfigError, Explanation, KeyStatus, LastRun, NotRun, Priority,
    QueueSnapshot, QueueStats, WorkQueue,
};
use tokio_util::sync::CancellationToken;

use super::causes::Trigger;
use super::dispatch::Dispatcher;
use super::health::Health;
use super::long_runs::LongRuns;
use super::object::Object;
use super::watched::Watched;
use super::worker::{DELETED, is_skipped};
use crate::ObjectKey;

/// Reads and steers a running [`Controller`](crate::Controller). Clones are cheap.
///
/// ```no_run
/// # fn tune(controller: keylane_kube::Controller<k8s_openapi::api::core::v1::Pod>) {
/// let handle = controller.handle();
/// if handle.stats().ready > 1000 {
///     handle.set_concurrency(32).expect("32 is not zero");
/// }
/// # }
/// ```
#[derive(Clone)]
pub struct Handle {
    name: Arc<str>,
    queue: WorkQueue<ObjectKey>,
    pub(super) shutdown: CancellationToken,
    pub(super) watched: Arc<Watched>,
    long_runs: Arc<LongRuns>,
    /// Weak, so that a handle does not keep the store of a controller that has ended.
    dispatcher: Weak<dyn AnyDispatcher>,
}

/// What a handle, which has no kind, asks of the dispatcher.
trait AnyDispatcher: Send + Sync {
    fn find(&self, namespace: Option<&str>, name: &str) -> Option<ObjectKey>;
    fn is_leading(&self) -> bool;
    fn notify_resume(&self);
    fn obstacle(&self, key: &ObjectKey) -> Option<NotReconciled>;
    fn record_request(&self, key: &ObjectKey);
    fn explain_trigger(&self, key: &ObjectKey) -> Option<String>;
}

impl<K: Object> AnyDispatcher for Dispatcher<K> {
    fn find(&self, namespace: Option<&str>, name: &str) -> Option<ObjectKey> {
        self.objects().key_of(namespace, name)
    }

    fn record_request(&self, key: &ObjectKey) {
        self.causes.record(key, &Trigger::Handle);
    }

    fn explain_trigger(&self, key: &ObjectKey) -> Option<String> {
        self.causes.explain(key).filter(|_| self.objects().why_set_aside(key).is_none())
    }

    fn notify_resume(&self) {
        Self::notify_resume(self);
    }

    fn is_leading(&self) -> bool {
        self.ownership().owns_any()
    }

    fn obstacle(&self, key: &ObjectKey) -> Option<NotReconciled> {
        if self.objects().why_set_aside(key).is_some() {
            return Some(NotReconciled::SetAside);
        }
        if self.objects().live(key).is_none() {
            return Some(NotReconciled::NotFound);
        }
        (!self.ownership().may_reconcile(key)).then_some(NotReconciled::NotOwned)
    }
}

/// Why [`Handle::reconcile_now`] got no reconcile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NotReconciled {
    /// The store does not have the object, or no longer.
    #[error("the object is not in the controller's store")]
    NotFound,
    /// This replica stands by, or lacks the object's shard.
    #[error("the object is not this replica's to reconcile")]
    NotOwned,
    /// Something else had to come first: the last run of an earlier object of its name, a
    /// hand-over, a new spec, the start of its deletion, or the end of the very reconcile that asks.
    /// The object will be reconciled without another call.
    #[error("the object cannot be reconciled just now, and will be as soon as it can")]
    Deferred,
    /// The controller is shutting down, or has ended.
    #[error("the controller has shut down")]
    ShutDown,
    /// It does not parse, or a closure panics on it. [`Handle::explain`] has the cause.
    #[error("the object is set aside until it changes")]
    SetAside,
}

impl Handle {
    pub(super) fn new<K: Object>(
        dispatcher: &Arc<Dispatcher<K>>,
        shutdown: CancellationToken,
        watched: Watched,
    ) -> Self {
        let queue = dispatcher.queue.clone();
        let kind = || K::kind(dispatcher.objects().dyntype()).to_lowercase().into();
        let name = queue.name().map_or_else(kind, Arc::from);
        let long_runs = dispatcher.long_runs.clone();
        let dispatcher: Weak<Dispatcher<K>> = Arc::downgrade(dispatcher);
        Self { name, queue, shutdown, watched: Arc::new(watched), long_runs, dispatcher }
    }

    /// The name of the controller's queue, or else its kind in lower case.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the stores have filled, the watches and the Leases work, the work goes on, and this
    /// replica leads. It asks the server nothing, so a probe may call it as often as it likes.
    pub fn health(&self) -> Health {
        let leading = self.dispatcher.upgrade().is_some_and(|dispatcher| dispatcher.is_leading());
        let mut health = Health::new(leading, self.shutdown.is_cancelled());
        self.long_runs.report(&mut health);
        self.watched.report(&mut health);
        health
    }

    /// The key of the object with this name, even one that is set aside.
    pub fn find(&self, namespace: Option<&str>, name: &str) -> Option<ObjectKey> {
        self.dispatcher.upgrade()?.find(namespace, name)
    }

    /// Makes an object due at the call, ahead of any backlog and cutting any backoff short, and
    /// waits for the end of its first reconcile that starts after the call. One that fails is an
    /// answer too: see its [`outcome`](LastRun::outcome).
    ///
    /// The run is given what the cache has, which may lack a write that you have just made. It may
    /// be held back, as by a pause or a [`retry_after`](keylane::Action::retry_after), so a request
    /// handler should set a timeout.
    ///
    /// ```no_run
    /// # async fn example(handle: keylane_kube::Handle) -> anyhow::Result<()> {
    /// if let Some(key) = handle.find(Some("shop"), "web") {
    ///     let run = handle.reconcile_now(&key).await?;
    ///     println!("{:?} {:?}", run.outcome, run.reason);
    /// }
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// If the reconcile will not happen on this replica, or not now.
    ///
    /// # Cancel safety
    ///
    /// Drop the future to trigger the object without waiting.
    pub fn reconcile_now(
        &self,
        key: &ObjectKey,
    ) -> impl Future<Output = Result<LastRun, NotReconciled>> + Send + use<> {
        let (handle, key) = (self.clone(), key.clone());
        let urgent = AddOptions::new().priority(Priority::High);
        let add = || {
            self.dispatcher.upgrade().inspect(|dispatcher| dispatcher.record_request(&key));
            Ok(self.queue.add_and_wait_with(key.clone(), urgent))
        };
        let run = self.obstacle(&key).map_or_else(add, Err);
        async move {
            match run?.await {
                Ok(run)
                    if !run.reason.as_deref().is_some_and(|it| is_skipped(it) || it == DELETED) =>
                {
                    Ok(run)
                }
                Err(NotRun::ShutDown) => Err(NotReconciled::ShutDown),
                _ => Err(handle.obstacle(&key).unwrap_or(NotReconciled::Deferred)),
            }
        }
    }

    fn obstacle(&self, key: &ObjectKey) -> Option<NotReconciled> {
        match self.dispatcher.upgrade() {
            Some(dispatcher) if !self.shutdown.is_cancelled() => dispatcher.obstacle(key),
            _ => Some(NotReconciled::ShutDown),
        }
    }

    /// Why an object is not running, or what its run waits for, with its last error and its
    /// trigger. `None` if it is owed no run on this replica, unless it gave up lately or depends on
    /// something.
    pub fn explain(&self, key: &ObjectKey) -> Option<Explanation> {
        let mut explanation = self.queue.explain(key)?;
        self.add_details(key, &mut explanation);
        Some(explanation)
    }

    /// Adds what the queue does not know.
    fn add_details(&self, key: &ObjectKey, Explanation { detail, cause, .. }: &mut Explanation) {
        let missing = self.watched.missing_for(key.namespace()).filter(|_| *cause == Cause::Aside);
        let missing = missing.map(|(path, error)| format!("{path} cannot be followed: {error}"));
        let trigger = self.dispatcher.upgrade().and_then(|it| it.explain_trigger(key));
        for part in [missing, trigger].into_iter().flatten() {
            *detail += if detail.is_empty() { "" } else { "; " };
            *detail += &part;
        }
    }

    /// Counts the objects by what holds them up, and explains those that stand out. It prints as a
    /// table, and serializes. See [`WorkQueue::snapshot`] for its cost.
    pub fn snapshot(&self) -> QueueSnapshot<ObjectKey> {
        let mut snapshot = self.queue.snapshot();
        let QueueSnapshot {
            longest_running,
            longest_aside,
            longest_waiting,
            longest_dependent,
            most_failed,
            ..
        } = &mut snapshot;
        for row in [longest_running, longest_aside, longest_waiting, longest_dependent, most_failed]
            .into_iter()
            .flatten()
        {
            self.add_details(&row.key, &mut row.explanation);
        }
        snapshot
    }

    /// Starts no reconcile and no last run until [`resume`](Self::resume). The watches, the limits
    /// and the runs that have begun go on, and the replica keeps what it leads. A shutdown ends a
    /// pause.
    pub fn pause(&self) {
        self.queue.pause();
        // The shutdown may have resumed the queue just before.
        if self.shutdown.is_cancelled() {
            self.resume();
        }
    }

    /// Ends a [`pause`](Self::pause), however many times that was called.
    pub fn resume(&self) {
        self.queue.resume();
        if let Some(dispatcher) = self.dispatcher.upgrade() {
            dispatcher.notify_resume();
        }
    }

    /// Changes how many objects are reconciled at once. Lowering it interrupts nothing. From then
    /// on a run counts against it [however long it takes](crate::faults#reconciles-that-hang).
    ///
    /// # Errors
    ///
    /// If `concurrency` is zero.
    pub fn set_concurrency(&self, concurrency: usize) -> Result<(), ConfigError> {
        self.long_runs.set_concurrency(concurrency)
    }

    /// How many objects are ready, delayed, waiting and running.
    pub fn stats(&self) -> QueueStats {
        self.queue.stats()
    }

    /// Where one object stands in the queue, or `None` if it is owed no run.
    pub fn status(&self, key: &ObjectKey) -> Option<KeyStatus> {
        self.queue.status(key)
    }

    /// Starts no more reconciles. [`run`](crate::Controller::run) returns when those under way have
    /// ended, and each [last run](crate::ControllerBuilder::on_delete) that is owed has had a try.
    pub fn shutdown(&self) {
        self.shutdown.cancel();
    }

    /// Shuts down, and cancels the reconciles under way.
    pub fn abort(&self) {
        self.shutdown();
        // The queue acts at the call; `run` is what waits for the handlers to stop.
        drop(self.queue.abort());
    }

    /// Resolves once a shutdown has begun, for a long reconcile to select on.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses nothing.
    pub async fn shutting_down(&self) {
        self.shutdown.cancelled().await;
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle")
            .field("name", &self.name)
            .field("queue", &self.queue)
            .finish_non_exhaustive()
    }
}
