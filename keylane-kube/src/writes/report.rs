//! What is known of one write, and who hears of it.

use std::sync::{Arc, Weak};

use kube::Resource;
use kube::api::ObjectMeta;
use parking_lot::Mutex;

use super::intent::Intent;
use crate::ObjectKey;
use crate::moment::Moment;
use crate::path::ResourcePath;

tokio::task_local! {
    static RUN: Arc<dyn Observer>;
}

/// Reports a write that went through a client other than the controller's tracked one. Call it in a
/// reconciler, with what a create, a patch or a replace returned.
///
/// The object's next reconcile then waits until the stores show that write, or a later state. Most
/// programs never need this: [`track_writes`](crate::track_writes) reports every write, and on an
/// untracked client the controller asks the server about the object anyway. It is for a second
/// client, such as one that impersonates a user, and for [a stream](crate::Source::from_stream).
///
/// ```no_run
/// use std::sync::Arc;
/// use k8s_openapi::api::core::v1::Pod;
/// use keylane_kube::{Action, wrote};
/// use kube::{Api, ResourceExt, api::Patch};
///
/// async fn reconcile(pod: Arc<Pod>, as_tenant: Arc<Api<Pod>>) -> kube::Result<Action> {
///     if pod.labels().contains_key("checked") {
///         return Ok(Action::done());
///     }
///     let label = Patch::Merge(serde_json::json!({"metadata": {"labels": {"checked": "yes"}}}));
///     wrote(&as_tenant.patch(&pod.name_any(), &Default::default(), &label).await?);
///     Ok(Action::advance())
/// }
/// ```
///
/// The write may have gone to another cluster. So unless the watch has shown it by the next
/// reconcile, the controller asks its own server about that object, in one small request.
///
/// Outside a reconcile or a last run it does nothing. That includes a task that the reconciler
/// spawns.
pub fn wrote<K: Resource<DynamicType: Default>>(object: &K) {
    let dyntype = K::DynamicType::default();
    report(&K::group(&dyntype), &K::plural(&dyntype), object.meta());
}

/// [`wrote`], for a kind that is known by its path.
pub(crate) fn report(group: &str, plural: &str, written: &ObjectMeta) {
    let (namespace, name) = (written.namespace.as_deref(), written.name.as_deref());
    let (effect, client, reply, cached_before) = (Effect::of(written), None, None, None);
    let write = Write {
        group,
        plural,
        namespace,
        name,
        effect,
        client,
        reply,
        cached_before,
        sent: Moment::default(),
        intent: None,
    };
    _ = RUN.try_with(|run| run.observe(&write));
}

/// Gives the writes of `run` to `observer`, and to nobody else.
pub(crate) fn scope<F: Future>(
    observer: Arc<dyn Observer>,
    run: F,
) -> impl Future<Output = F::Output> {
    RUN.scope(observer, run)
}

/// The observer of the run that the calling task is in.
pub(super) fn present_run() -> Option<Arc<dyn Observer>> {
    RUN.try_with(Arc::clone).ok()
}

/// The objects that an observer's stores have under one name, each with its own number for the
/// store.
pub(crate) type Cached = Vec<(usize, ObjectKey)>;

/// One request that may have changed one object, or some in one namespace.
pub(crate) struct Write<'a> {
    pub group: &'a str,
    pub plural: &'a str,
    pub namespace: Option<&'a str>,
    /// `None` if it is not known which objects it was about.
    pub name: Option<&'a str>,
    pub effect: Effect<'a>,
    /// `None` for a write that the user reported.
    pub client: Option<&'a Arc<TrackedClient>>,
    /// The JSON of what was stored. It is not the whole object after a write of metadata or of a
    /// scale.
    pub reply: Option<&'a [u8]>,
    /// What the stores had when the request was sent, if it may have taken an object out of them.
    pub cached_before: Option<&'a Cached>,
    /// A moment before the request was sent.
    pub sent: Moment,
    /// `None` for a write that the user reported, or whose reply is not read.
    pub intent: Option<&'a Intent>,
}

#[derive(Clone, Copy)]
pub(crate) enum Effect<'a> {
    /// The server has the object in this version.
    Stored(&'a ObjectMeta),
    /// This object is gone. If the answer was a `Status`, only its UID is known.
    Deleted(&'a ObjectMeta),
    /// The object is no longer in this version: it is gone, or its deletion has begun.
    Superseded(&'a ObjectMeta),
    /// A create met an object of its name. It may be its own, if the client sent it twice.
    Exists,
    /// There is no such object. For the same reason, this request may have deleted it.
    Missing,
    /// The request is over, and its answer does not tell what it did.
    Unknown,
    /// There was no answer, so the server may even commit it later.
    Unanswered,
}

impl<'a> Effect<'a> {
    /// The effect of the write that returned `object`.
    pub fn of(object: &'a ObjectMeta) -> Self {
        // The write that removes the last finalizer deletes the object, and returns its old
        // version.
        let is_gone = object.deletion_grace_period_seconds == Some(0)
            && object.finalizers.as_ref().is_none_or(Vec::is_empty);
        if is_gone && object.uid.is_some() { Self::Deleted(object) } else { Self::Stored(object) }
    }
}

pub(crate) trait Observer: Send + Sync {
    /// Whether it has a cache of this kind. Other writes are not even read: a run hears of one only
    /// if it is [`Effect::Unanswered`].
    fn follows(&self, group: &str, plural: &str) -> bool;
    fn cached(&self, path: &ResourcePath<'_>) -> Cached;
    /// Records that a request is about to be sent, and again once all of it has been observed.
    fn record_in_flight(&self, _: &ResourcePath<'_>, _is_in_flight: bool) {}
    fn observe(&self, write: &Write<'_>);
}

/// The identity of one client from [`track_writes`](crate::track_writes).
#[derive(Default)]
pub(crate) struct TrackedClient {
    /// They hear of the writes that belong to no run, as those of a spawned task do.
    observers: Mutex<Vec<Weak<dyn Observer>>>,
}

impl TrackedClient {
    pub fn subscribe(&self, observer: Weak<dyn Observer>) {
        let mut observers = self.observers.lock();
        observers.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&observer));
        observers.push(observer);
    }

    /// Those who are to hear of a write that the calling task makes to this kind.
    pub(super) fn observers(&self, group: &str, plural: &str) -> Vec<Arc<dyn Observer>> {
        let mut observers = match present_run() {
            Some(run) => vec![run],
            None => self.observers.lock().iter().filter_map(Weak::upgrade).collect(),
        };
        observers.retain(|observer| observer.follows(group, plural));
        observers
    }
}

/// The tracked clients that a watch's requests pass through.
///
/// kube's `Client` has no identity. So a watch sends this along as an extension of its requests,
/// and each tracked client on the way signs it.
#[derive(Clone, Default)]
pub(crate) struct Route(Arc<Mutex<Vec<Arc<TrackedClient>>>>);

impl Route {
    pub(super) fn sign(&self, client: &Arc<TrackedClient>) {
        if !self.passes(client) {
            self.0.lock().push(client.clone());
        }
    }

    pub fn passes(&self, client: &Arc<TrackedClient>) -> bool {
        self.0.lock().iter().any(|signed| Arc::ptr_eq(signed, client))
    }

    /// Known once the watch has listed.
    pub fn is_tracked(&self) -> bool {
        !self.0.lock().is_empty()
    }

    pub fn clients(&self) -> Vec<Arc<TrackedClient>> {
        self.0.lock().clone()
    }
}
