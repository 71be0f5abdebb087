//! The builder's sources of work, besides the watch of the objects themselves.

use std::fmt::Debug;

use futures::{Stream, StreamExt, stream};
use kube::runtime::WatchStreamExt;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::{ControllerBuilder, Object};

pub(super) enum Trigger<K: Object> {
    One(ObjectRef<K>),
    All,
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
        self.owns_stream(watcher::metadata_watcher(api, config).default_backoff())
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
        self.watches_stream(watcher(api, config).default_backoff(), mapper)
    }

    /// [`watches`](Self::watches), for a watch of your own, such as one that fills a store.
    ///
    /// A list does not tell what was deleted before it, so the end of each one triggers every
    /// object, at [`Priority::Low`](keylane::Priority::Low). Errors are logged; give the stream its
    /// own backoff.
    pub fn watches_stream<Other, I>(
        mut self,
        events: impl Stream<Item = watcher::Result<Event<Other>>> + Send + 'static,
        mut mapper: impl FnMut(Other) -> I + Send + 'static,
    ) -> Self
    where
        I: IntoIterator<Item = ObjectRef<K>>,
    {
        let triggers = events.map(move |event| match event {
            Ok(Event::Apply(other) | Event::Delete(other)) => {
                mapper(other).into_iter().map(Trigger::One).collect()
            }
            Ok(Event::InitDone) => vec![Trigger::All],
            Ok(Event::Init | Event::InitApply(_)) => Vec::new(),
            Err(error) => {
                tracing::warn!(%error, "the watch of a related kind failed");
                Vec::new()
            }
        });
        self.plan.triggers.push(triggers.flat_map(stream::iter).boxed());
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
