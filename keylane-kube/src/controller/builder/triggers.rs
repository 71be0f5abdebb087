//! The settings for what else triggers a reconcile.

use std::fmt::Debug;

use futures::{Stream, StreamExt};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::ControllerBuilder;
use crate::controller::object::Object;
use crate::controller::source::Source;
use crate::controller::triggers::{self, Trigger};
use crate::controller::watch::{Consumer, Watch, WatchErrors};

/// # Triggers
///
/// A trigger respects the backoff of the object that it names, unless its source says
/// [`ignore_backoff`](Source::ignore_backoff). One for an object that is not in the store is dropped,
/// since that object runs anyway when it arrives.
///
/// | Related objects come from | They are cached | A list of them triggers |
/// |---|---|---|
/// | An `Api`: `owns`, `watches` | no | every object, at low priority |
/// | A stream of your own: `owns_stream`, `watches_stream` | no | the same |
/// | A [`Source`]: `owns_source`, `watches_source` | yes | nothing at first. A relist triggers for what it shows changed, and every object at low priority |
///
/// A relist does not show a child that came and went, so any object may have missed one.
impl<K: Object> ControllerBuilder<K> {
    /// Reconciles an object when a child changes that names it in its owner references.
    ///
    /// Only the children's metadata is fetched. Lists of them act as they do in
    /// [`watches_stream`](Self::watches_stream).
    pub fn owns<Child>(mut self, api: Api<Child>, config: watcher::Config) -> Self
    where
        Child: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let watch = self.watch(api);
        self.owns_stream(watch.metadata(config))
    }

    /// [`owns`](Self::owns), for a watch of your own.
    pub fn owns_stream<Child: Resource>(
        self,
        events: impl Stream<Item = watcher::Result<Event<Child>>> + Send + 'static,
    ) -> Self {
        let dyntype = self.objects.dyntype().clone();
        self.watches_stream(events, move |child: Child| owners_of(&child, &dyntype))
    }

    /// [`owns`](Self::owns), for a [`Source`]. One of `PartialObjectMeta<Child>` caches only the
    /// children's metadata.
    pub fn owns_source<Child: Object>(self, source: Source<Child>) -> Self {
        let dyntype = self.objects.dyntype().clone();
        self.watches_source(source, move |child| owners_of(child, &dyntype))
    }

    /// Reconciles the objects that `mapper` names when an object of another kind changes.
    ///
    /// Lists of that kind act as they do in [`watches_stream`](Self::watches_stream).
    pub fn watches<Other, I>(
        mut self,
        api: Api<Other>,
        config: watcher::Config,
        mapper: impl FnMut(Other) -> I + Send + 'static,
    ) -> Self
    where
        Other: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
        I: IntoIterator<Item = ObjectRef<K>>,
    {
        let watch = self.watch(api);
        self.watches_stream(watch.objects(config, Consumer::Triggers), mapper)
    }

    fn watch<Other>(&mut self, api: Api<Other>) -> Watch<Other>
    where
        Other: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let watch = Watch::new(api);
        self.watched.others.push(watch.state.clone());
        watch
    }

    /// [`watches`](Self::watches), for a [`Source`]. No reconcile starts until its store has filled.
    /// It is [kept fresh](crate::fresh_caches), which takes a client from
    /// [`track_writes`](crate::track_writes). A replica that cannot follow it [makes way](crate::hand_overs).
    ///
    /// `mapper` gets an object's state before a change and after it. For a store that the reconciler
    /// reads and whose changes should trigger nothing, pass `|_| None`.
    pub fn watches_source<Other: Object, I>(
        mut self,
        source: Source<Other>,
        mapper: impl Fn(&Other) -> I + Send + Sync + 'static,
    ) -> Self
    where
        I: IntoIterator<Item = ObjectRef<K>>,
    {
        self.watched.sources.push(source.feed.status.clone());
        self.views.extend(source.feed.views());
        let errors = WatchErrors::new(K::kind(self.objects.dyntype()), "related");
        self.plan.related.push(triggers::from_source(errors, source, mapper));
        self
    }

    /// [`watches`](Self::watches), for a watch of your own. If the reconciler reads a store that it
    /// fills, use [`watches_source`](Self::watches_source): only that store is kept fresh.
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

fn owners_of<K: Object>(child: &impl Resource, dyntype: &K::DynamicType) -> Vec<ObjectRef<K>> {
    let namespace = child.meta().namespace.as_deref();
    let owner = |owner| ObjectRef::from_owner_ref(namespace, owner, dyntype.clone());
    child.owner_references().iter().filter_map(owner).collect()
}
