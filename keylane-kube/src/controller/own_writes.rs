//! Keeps an object's next reconcile from seeing a cache that lacks the writes of its last one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kube::Resource;
use kube::api::ObjectMeta;
use kube::runtime::reflector::Store;
use kube::runtime::watcher;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::Object;
use super::hand_over::revision_of;
use super::objects::{Objects, find};
use super::watch::WatchState;
use crate::ObjectKey;
use crate::path::ResourcePath;
use crate::selector::Selector;
use crate::shrink::smaller_capacity;

const LONGEST_WAIT: Duration = Duration::from_secs(30);

tokio::task_local! {
    static RECONCILE: (Arc<OwnWrites>, ObjectKey);
}

/// Makes the next reconcile of the present object wait until the cache shows this write, or a later
/// state. Call it in a reconciler, with what a create, a patch or a replace returned.
///
/// Otherwise a reconciler that writes and returns [`advance`](keylane::Action::advance), or that is
/// triggered meanwhile, can be given the state from before its write, and takes the same step twice.
/// [`track_writes`](crate::track_writes) does the same for every write of a client.
///
/// ```no_run
/// use std::sync::Arc;
/// use k8s_openapi::api::core::v1::Pod;
/// use keylane_kube::{Action, wrote};
/// use kube::{Api, ResourceExt, api::Patch};
///
/// async fn reconcile(pod: Arc<Pod>, pods: Arc<Api<Pod>>) -> kube::Result<Action> {
///     if pod.labels().contains_key("checked") {
///         return Ok(Action::done());
///     }
///     let label = Patch::Merge(serde_json::json!({"metadata": {"labels": {"checked": "yes"}}}));
///     wrote(&pods.patch(&pod.name_any(), &Default::default(), &label).await?);
///     Ok(Action::advance())
/// }
/// ```
///
/// - It covers the object itself, and whatever the controller watches through an `Api` or a
///   [`Source`](crate::Source), also if the reconcile then fails. Any other write is not waited for.
/// - A write that changed nothing, or that took an object out of the watch's selectors, ends the wait
///   as any other does. A write that a field selector may hide, of an object that no store has, is not
///   waited for.
/// - The next run waits as in [`step_aside`](keylane::step_aside): it holds no worker, and keeps its
///   room in its group. After 30 s it logs a warning, and goes on with the cache as it is.
///   [`explain`](crate::Handle::explain) names the wait.
/// - Only this object's next reconcile waits, and only in this process. Against a restart or another
///   replica, write with the `resourceVersion` that you decided on.
///
/// Outside a reconcile it does nothing. That includes a task that the reconciler spawns.
pub fn wrote<K: Resource<DynamicType: Default>>(object: &K) {
    let dyntype = K::DynamicType::default();
    record(&K::group(&dyntype), &K::plural(&dyntype), object.meta());
}

pub(crate) fn is_in_reconcile() -> bool {
    RECONCILE.try_with(|_| ()).is_ok()
}

pub(crate) fn record(group: &str, plural: &str, written: &ObjectMeta) {
    _ = RECONCILE.try_with(|(writes, key)| writes.record(key, group, plural, written));
}

/// Which writes one watch is sure to show.
pub(super) struct Coverage {
    watch: Arc<WatchState>,
    /// `None` if it cannot be read.
    labels: Option<Selector>,
    /// `None` also if it is about more than the name and the namespace.
    fields: Option<Selector>,
    is_stored: Option<IsStored>,
}

type IsStored = Box<dyn Fn(&ObjectMeta) -> bool + Send + Sync>;

impl Coverage {
    pub fn new(watch: Arc<WatchState>, config: &watcher::Config) -> Self {
        let parse = |text: &Option<String>| Selector::parse(text.as_deref().unwrap_or_default());
        let is_of_names = |it: &Selector| {
            it.keys().all(|key| matches!(key, "metadata.name" | "metadata.namespace"))
        };
        let fields = parse(&config.field_selector).filter(is_of_names);
        Self { watch, labels: parse(&config.label_selector), fields, is_stored: None }
    }

    /// Any write to an object in the store is shown, if only as a delete.
    pub fn with_store<K: Object>(self, store: Store<K>, dyntype: &K::DynamicType) -> Self {
        let dyntype = dyntype.clone();
        let is_stored = move |meta: &ObjectMeta| {
            let name = meta.name.as_deref().unwrap_or_default();
            find(&store, &dyntype, meta.namespace.as_deref(), name).is_some()
        };
        Self { is_stored: Some(Box::new(is_stored)), ..self }
    }

    fn shows(&self, group: &str, plural: &str, written: &ObjectMeta) -> bool {
        let ObjectMeta { name, namespace, labels, .. } = written;
        let is_in_collection = ResourcePath::parse(&self.watch.path).is_some_and(|it| {
            (it.group, it.plural) == (group, plural)
                && (it.namespace.is_none() || it.namespace == namespace.as_deref())
        });
        let label = |key: &str| labels.as_ref()?.get(key).map(String::as_str);
        let field = |key: &str| if key == "metadata.name" { name } else { namespace }.as_deref();
        let is_selected = || {
            self.labels.as_ref().is_some_and(|selector| selector.matches(label))
                && self.fields.as_ref().is_some_and(|selector| selector.matches(field))
        };
        is_in_collection && (is_selected() || self.is_stored.as_ref().is_some_and(|it| it(written)))
    }
}

/// The writes of one controller's reconciles that its caches may lack.
pub(super) struct OwnWrites {
    watches: Vec<Coverage>,
    unseen: Mutex<HashMap<ObjectKey, Unseen>>,
}

#[derive(Default)]
struct Unseen {
    /// The revision that the object itself has to reach, or zero.
    own: u64,
    /// The same for watches, by their index.
    related: Vec<(usize, u64)>,
    /// Of the run that waits.
    object_changed: Option<Arc<Notify>>,
}

impl OwnWrites {
    pub fn new(watches: Vec<Coverage>) -> Self {
        Self { watches, unseen: Mutex::default() }
    }

    /// Takes the writes of `reconcile` to be those of `key`.
    pub fn scope<F: Future>(
        self: &Arc<Self>,
        key: &ObjectKey,
        reconcile: F,
    ) -> impl Future<Output = F::Output> + use<F> {
        RECONCILE.scope((self.clone(), key.clone()), reconcile)
    }

    fn record(&self, key: &ObjectKey, group: &str, plural: &str, written: &ObjectMeta) {
        let Some(Ok(revision)) = written.resource_version.as_deref().map(str::parse::<u64>) else {
            return;
        };
        if written.uid.as_deref() == Some(key.uid()) {
            // The write that removes the last finalizer deletes the object, and returns its old revision.
            let is_gone = written.deletion_grace_period_seconds == Some(0)
                && written.finalizers.as_ref().is_none_or(Vec::is_empty);
            let mut unseen = self.unseen.lock();
            let own = &mut unseen.entry(key.clone()).or_default().own;
            *own = revision.saturating_add(is_gone.into()).max(*own);
            return;
        }
        for (index, _) in
            self.watches.iter().enumerate().filter(|(_, it)| it.shows(group, plural, written))
        {
            let mut unseen = self.unseen.lock();
            let related = &mut unseen.entry(key.clone()).or_default().related;
            match related.iter_mut().find(|(watch, _)| *watch == index) {
                Some((_, earlier)) => *earlier = revision.max(*earlier),
                None => related.push((index, revision)),
            }
        }
    }

    /// Takes in that the store has a new state of `key`. Returns whether a run of it is waiting, which
    /// will see that state and so stands for any that it would trigger.
    pub fn note_change(&self, key: &ObjectKey, revision: Option<u64>) -> bool {
        let mut unseen = self.unseen.lock();
        let Some(writes) = unseen.get(key) else { return false };
        if let Some(object_changed) = writes.object_changed.clone() {
            drop(unseen);
            object_changed.notify_one();
            return true;
        }
        if writes.related.is_empty() && revision >= Some(writes.own) {
            remove(&mut unseen, key);
        }
        false
    }

    pub fn is_waiting(&self, key: &ObjectKey) -> bool {
        self.unseen.lock().get(key).is_some_and(|writes| writes.object_changed.is_some())
    }

    /// What a run of `key` has to wait for before it reads its object, if anything.
    pub fn wait<'a, K: Object>(
        &'a self,
        key: &'a ObjectKey,
        objects: &'a Objects<K>,
    ) -> Option<impl Future<Output = ()>> {
        let mut unseen = self.unseen.lock();
        let Unseen { own, related, object_changed } = unseen.get_mut(key)?;
        let (own, related) = (*own, std::mem::take(related));
        let object_changed = object_changed.insert(Arc::default()).clone();
        let forget = Forget(self, key);
        Some(async move {
            let _forget = forget;
            let shown = async {
                let is_behind = |object: Arc<K>| revision_of(&*object).is_some_and(|it| it < own);
                while objects.live(key).is_some_and(is_behind) {
                    object_changed.notified().await;
                }
                for (index, revision) in related {
                    self.watches[index].watch.progress.until(revision).await;
                }
            };
            if timeout(LONGEST_WAIT, shown).await.is_err() {
                tracing::warn!(object = %key, "the cache still lacks the last reconcile's writes after {LONGEST_WAIT:?}, and is used as it is");
            }
        })
    }
}

struct Forget<'a>(&'a OwnWrites, &'a ObjectKey);

impl Drop for Forget<'_> {
    fn drop(&mut self) {
        remove(&mut self.0.unseen.lock(), self.1);
    }
}

fn remove(unseen: &mut HashMap<ObjectKey, Unseen>, key: &ObjectKey) {
    unseen.remove(key);
    if let Some(capacity) = smaller_capacity(unseen.len(), unseen.capacity()) {
        unseen.shrink_to(capacity);
    }
}
