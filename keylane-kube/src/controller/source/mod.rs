//! Where objects come from: a watch with its store, which controllers can share.
//!
//! | Modules | Job |
//! |---|---|
//! | `feed` | What the clones of a source share. It drives the steps below |
//! | `wrappers`, `follower`, `steps` | Pass events through user code, restart a watch on request, and merge the namespaces |
//! | `batch`, `change`, `event` | Compare an event or a list with the store |
//! | `publisher` | Writes the store, and tells the listeners |
//! | `readers`, `index` | The listeners that run an object again when what it has read changes |
//! | `contents`, `status`, `view` | The store, and what others may ask of it |
//! | `mapped` | The small store behind `owns` and `watches` |
//!
//! # Invariants
//!
//! - One batch at a time reaches the store, under the publisher's mutex.
//! - Limits and indexes have a change before the store does, and queues hear of it afterwards.
//! - A watch's progress advances only after the store has the change, so whoever waits for it finds
//!   the change.

mod batch;
mod change;
mod contents;
mod event;
mod feed;
mod follower;
mod index;
pub(super) mod mapped;
mod publisher;
mod readers;
mod status;
mod steps;
mod view;
mod wrappers;

use std::any::TypeId;
use std::fmt::{self, Debug};
use std::hash::Hash;
use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use kube::Api;
use kube::core::{ClusterResourceScope, NamespaceResourceScope, NamespaceScope};
use kube::runtime::Predicate;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::{self, Event};

pub(super) use self::batch::Batch;
pub(super) use self::change::{Cause, Change, Filter, ListKind, UnreadableChange};
pub(super) use self::contents::Contents;
pub(super) use self::event::ObjectEvent;
pub(super) use self::feed::Feed;
pub use self::index::Index;
pub(super) use self::publisher::{Listener, Staged};
pub(super) use self::readers::{Notice, Reader};
pub(super) use self::status::FeedStatus;
pub(super) use self::view::View;
use super::object::Object;
use super::watch::Collection;
use crate::Error;
use crate::key::FullName;
use crate::replicas::is_dns_label;

/// A watch of one kind, its store, and which of its changes trigger a reconcile.
///
/// Give it to [`Controller::for_source`](crate::Controller::for_source) for the objects to
/// reconcile, or to [`reads`](crate::ControllerBuilder::reads),
/// [`owns_source`](crate::ControllerBuilder::owns_source) and
/// [`watches_source`](crate::ControllerBuilder::watches_source) for related ones.
///
/// ```no_run
/// use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
/// use keylane_kube::{Controller, Source};
/// use kube::runtime::{predicates, watcher::Config};
/// use kube::{Api, Client};
///
/// # fn build(client: Client) -> Result<(), keylane_kube::Error> {
/// let client = keylane_kube::track_writes(client);
/// let deployments = Source::new(Api::<Deployment>::all(client.clone()), Config::default());
/// let sets = Source::new(Api::<ReplicaSet>::all(client), Config::default());
/// let store = sets.store(); // for any reconciler's context
///
/// // One watch of the ReplicaSets serves both. Only the first runs when a status changes.
/// let first = Controller::for_source(deployments).owns_source(sets.clone()).build()?;
/// let second = Controller::for_source(sets.predicate(predicates::generation)).build()?;
/// # Ok(())
/// # }
/// ```
///
/// # Sharing
///
/// Clones share one watch and one store. Each has a [`predicate`](Self::predicate) of its own.
///
/// The watch runs while any controller that has the source runs, in the task of one of them. A
/// controller starts no reconcile until each of its sources has listed, and is triggered only once
/// the store has the change. One that starts late finds the store as it is.
/// [`faults`](crate::faults) says what happens if an object does not parse, a namespace is
/// forbidden or a kind is not installed.
#[must_use = "a source does nothing until a controller that has it runs"]
pub struct Source<K: Object> {
    pub(super) feed: Arc<Feed<K>>,
    pub(super) filter: Filter<K>,
    /// Counts this among those that can give out the store.
    handle: Arc<()>,
}

impl<K: Object> Source<K> {
    /// The objects that `api` and `config` select. The watch has a backoff of its own.
    pub fn new(api: Api<K>, config: watcher::Config) -> Self
    where
        K::DynamicType: Default,
    {
        Self::new_with(api, config, Default::default())
    }

    /// [`new`](Self::new), for a kind that is known only at run time.
    pub fn new_with(api: Api<K>, config: watcher::Config, dyntype: K::DynamicType) -> Self {
        Self::of(Feed::watching(vec![Collection::new(&api, &config)], config, dyntype))
    }

    /// [`new`](Self::new), with a watch for each of `namespaces` in place of the scope of `api`.
    /// That needs permissions only there.
    ///
    /// The store fills once all have listed, and [goes without](crate::faults#namespaces-and-kinds)
    /// one that is forbidden or keeps failing. Among replicas, a hand-over may lose last runs: see
    /// [`hand_overs`](crate::hand_overs).
    ///
    /// # Errors
    ///
    /// If the list is empty, or has a name that no namespace can have, such as `"a,b"`, `" b"` or
    /// `""`.
    pub fn in_namespaces(
        api: Api<K>,
        config: watcher::Config,
        namespaces: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, Error>
    where
        K::Scope: NamespaceScope,
        K::DynamicType: Default,
    {
        Self::in_namespaces_with(api, config, namespaces, Default::default())
    }

    /// [`in_namespaces`](Self::in_namespaces), for a kind that is known only at run time. If `api`
    /// knows that the kind has no namespaces, all its objects are watched.
    ///
    /// # Errors
    ///
    /// As for [`in_namespaces`](Self::in_namespaces).
    pub fn in_namespaces_with(
        api: Api<K>,
        config: watcher::Config,
        namespaces: impl IntoIterator<Item: AsRef<str>>,
        dyntype: K::DynamicType,
    ) -> Result<Self, Error>
    where
        K::Scope: NamespaceScope,
    {
        let kind = K::kind(&dyntype).into_owned();
        let mut collections = Vec::new();
        for name in namespaces {
            let name = name.as_ref();
            if !is_dns_label(name) {
                return Err(Error::InvalidNamespace { kind, name: name.to_owned() });
            }
            collections.push(Collection::new(&api.clone().constrain(name), &config));
        }
        if collections.is_empty() {
            return Err(Error::NoNamespaces { kind });
        }
        Ok(Self::of(Feed::watching(collections, config, dyntype)))
    }

    /// The objects of a stream of your own, which has to begin with a list, as kube's `watcher`
    /// does.
    ///
    /// Prefer [`new`](Self::new) and [`wrap`](Self::wrap) where you can, because with no `Api` the
    /// controller cannot ask the server:
    ///
    /// - A reconcile waits only for the writes that [`track_writes`](crate::track_writes) or
    ///   [`wrote`](crate::wrote) report with a numeric version, and for deletes. A new leader or
    ///   shard owner starts from the store as it is.
    /// - An object that leaves the stream's selectors counts as deleted.
    /// - A controller for these objects cannot have a limit, nor `on_delete` among replicas.
    /// - An object that does not parse is for the stream to deal with.
    /// - Its errors are logged, but give it a backoff yourself. They count neither in
    ///   [`Health`](crate::Health) nor towards stepping down.
    pub fn from_stream(
        events: impl Stream<Item = watcher::Result<Event<K>>> + Send + 'static,
    ) -> Self
    where
        K::DynamicType: Default,
    {
        Self::from_stream_with(events, Default::default())
    }

    /// [`from_stream`](Self::from_stream), for a kind that is known only at run time.
    pub fn from_stream_with(
        events: impl Stream<Item = watcher::Result<Event<K>>> + Send + 'static,
        dyntype: K::DynamicType,
    ) -> Self {
        Self::of(Feed::of_stream(events.boxed(), dyntype))
    }

    fn of(feed: Feed<K>) -> Self {
        let handle = feed.status.handles.clone();
        Self { feed: Arc::new(feed), filter: Filter(None), handle }
    }

    /// Passes the watch's events through `wrap` on their way to the store, to trim or observe them.
    ///
    /// It acts for all clones, so call it before any controller is built. `wrap` is called for each
    /// namespace, and again whenever the watch is replaced for being behind.
    ///
    /// Pass every event on, in order, with its name, UID and `resourceVersion`: a reconcile that
    /// waits for an event which never comes costs 10 s and a relist. Pass the errors on too, and
    /// add no backoff, since one of them stands for each object that does not parse. To drop a
    /// trigger, use [`predicate`](Self::predicate), and to drop objects, a selector. Never merge
    /// another watch in, since the end of either list would make the other's objects look deleted.
    ///
    /// ```
    /// # type Source = keylane_kube::Source<k8s_openapi::api::core::v1::Pod>;
    /// # fn trim(pods: Source) -> Source {
    /// use kube::runtime::WatchStreamExt;
    ///
    /// pods.wrap(|events| events.modify(|pod| pod.metadata.managed_fields = None))
    /// # }
    /// ```
    pub fn wrap<S>(
        self,
        mut wrap: impl FnMut(BoxStream<'static, watcher::Result<Event<K>>>) -> S + Send + 'static,
    ) -> Self
    where
        S: Stream<Item = watcher::Result<Event<K>>> + Send + 'static,
    {
        self.feed.wrappers.add(Box::new(move |events| wrap(events).boxed()));
        self
    }

    /// Lets a change trigger only if it changes the value of `predicate`, or that has none. The
    /// store, the limits and those who [`get`](Self::get) the object still see every change.
    ///
    /// It takes [kube's predicates](kube::runtime::predicates), their combinations, and any
    /// `Fn(&K) -> Option<u64>`, and replaces an earlier one. An object that is new, is gone, begins
    /// its deletion or loses a finalizer before that always triggers. A relist triggers only what
    /// passes.
    pub fn predicate(mut self, predicate: impl Predicate<K> + Send + Sync + 'static) -> Self {
        self.filter = Filter(Some(Arc::new(move |object| predicate.hash_property(object))));
        self
    }

    /// The cache of the objects. It fills once a controller that has this source runs.
    ///
    /// For related objects, the source's client has to be from
    /// [`track_writes`](crate::track_writes).
    pub fn store(&self) -> Store<K> {
        self.feed.share_store()
    }

    /// The cached object of this name.
    ///
    /// In a reconcile it also depends on that object, present or absent: the reconciled object runs
    /// again when it comes, changes or goes. [`dependencies`](crate::dependencies) has the rules
    /// and an example.
    ///
    /// If the object has never parsed, its namespace cannot be listed now, or `object` lacks a
    /// namespace, the answer may be wrong. The reconcile is then cancelled at its next `.await`,
    /// and fails with that cause.
    ///
    /// # Panics
    ///
    /// In a reconcile of a controller that was not given this source, and anywhere if no controller
    /// was. The store would be empty or stale, and an object would seem to be missing.
    #[track_caller]
    pub fn get(&self, object: &ObjectRef<K>) -> Option<Arc<K>> {
        self.feed.readers.add(|| {
            // kube's store finds an object of the whole cluster under any namespace.
            let (scope, namespace) = (TypeId::of::<K::Scope>(), object.namespace.as_deref());
            let own = namespace.filter(|_| scope != TypeId::of::<ClusterResourceScope>());
            let may_have_none = own.is_some() && scope != TypeId::of::<NamespaceResourceScope>();
            let namespaces = [own].into_iter().chain(may_have_none.then_some(None));
            namespaces.map(|namespace| FullName::new(namespace, &object.name))
        });
        self.feed.read(object)
    }

    /// Indexes the objects by the values that `values_of` gives for each: none, one or many, such
    /// as in an `Option` or a `Vec`. Make it once, and keep it in the reconciler's context.
    ///
    /// ```
    /// # use k8s_openapi::api::core::v1::Pod;
    /// # use keylane_kube::Source;
    /// # use kube::ResourceExt;
    /// # fn count(pods: Source<Pod>) {
    /// let by_team = pods.index(|pod| pod.labels().get("team").cloned());
    /// println!("storage has {} Pods", by_team.get("storage").len());
    /// # }
    /// ```
    pub fn index<V, I>(&self, values_of: impl Fn(&K) -> I + Send + Sync + 'static) -> Index<K, V>
    where
        I: IntoIterator<Item = V>,
        V: Hash + Eq + Clone + Debug + Send + Sync + 'static,
    {
        Index::new(&self.feed, Box::new(move |object| Vec::from_iter(values_of(object))))
    }
}

impl<K: Object> Clone for Source<K> {
    fn clone(&self) -> Self {
        Self { feed: self.feed.clone(), filter: self.filter.clone(), handle: self.handle.clone() }
    }
}

impl<K: Object> Debug for Source<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source").field("kind", &self.feed.status.kind).finish_non_exhaustive()
    }
}
