//! The settings for what else triggers a reconcile.

use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use kube::api::{DynamicObject, ObjectMeta};
use kube::core::PartialObjectMeta;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

use super::ControllerBuilder;
use crate::controller::causes::{Trigger, TriggerLimit};
use crate::controller::closures::Closures;
use crate::controller::object::Object;
use crate::controller::source::mapped::{self, Mapped, Name};
use crate::controller::source::{Feed, Filter, Source};
use crate::controller::triggers::{self, Mapper, Related, Relation, Request, States};
use crate::controller::watch::{Collection, WatchErrors};

/// # Triggers
///
/// [`dependencies`](crate::dependencies#which-call-to-use) says which of these to use, and
/// [`triggers`](crate::triggers) says which cut a backoff short. A trigger for an object that is
/// not in the store is dropped, since that object runs anyway when it arrives.
impl<K: Object> ControllerBuilder<K> {
    /// Lets the reconciler read `source`, with [`Source::get`] or an [`Index`](crate::Index). A
    /// change then triggers only the objects that have read it. See
    /// [`dependencies`](crate::dependencies).
    ///
    /// No reconcile starts until its store has filled, [unless it
    /// cannot](crate::faults#namespaces-and-kinds). The store is [kept fresh](crate::fresh_caches),
    /// which takes a client from [`track_writes`](crate::track_writes).
    pub fn reads<Other: Object>(self, Source { feed, .. }: Source<Other>) -> Self {
        let closures = Closures::new(feed.contents.clone());
        self.follow(&feed, closures, |errors| triggers::without_triggers(feed.clone(), errors))
    }

    /// Reconciles an object when a child changes that names it in its owner references, or did
    /// before the change. The group and the kind of a reference count, and not its version.
    ///
    /// This is [`watches`](Self::watches) with that mapper, and it fetches only the children's
    /// metadata.
    pub fn owns<Child>(self, api: Api<Child>, config: watcher::Config) -> Self
    where
        Child: Resource + Clone + DeserializeOwned + Send + 'static,
    {
        let owners = self.owners();
        let map = move |child: PartialObjectMeta<DynamicObject>| owners(&child.metadata);
        self.relate_collection(Collection::new(&api, &config), config, map)
    }

    /// [`owns`](Self::owns), for a watch of your own.
    pub fn owns_stream<Child: Resource>(
        self,
        events: impl Stream<Item = watcher::Result<Event<Child>>> + Send + 'static,
    ) -> Self {
        let owners = self.owners();
        self.watches_stream(events, move |child: Child| owners(child.meta()))
    }

    /// [`owns`](Self::owns), for a [`Source`]. One of `PartialObjectMeta<Child>` caches only the
    /// children's metadata.
    pub fn owns_source<Child: Object>(self, source: Source<Child>) -> Self {
        let (owners, of_metadata) = (self.owners(), self.owners());
        self.relate_source(source, move |child| owners(child.meta()), of_metadata)
    }

    fn owners(&self) -> Mapper<ObjectMeta, K> {
        let dyntype = self.objects.dyntype().clone();
        Box::new(move |child| {
            let owners = child.owner_references.iter().flatten().filter(|owner| {
                let group = owner.api_version.rsplit_once('/').map_or("", |(group, _)| group);
                owner.kind == K::kind(&dyntype) && group == K::group(&dyntype)
            });
            owners.map(|owner| reference(&child.namespace, &owner.name, &dyntype)).collect()
        })
    }

    /// Reconciles the objects that `mapper` names when an object of another kind changes.
    ///
    /// This is [`watches_source`](Self::watches_source) with a cache that nothing can read. Of each
    /// object it keeps the name, the labels and the answer of `mapper`. If your code has the
    /// controller's [`store`](Self::store), that answer may change, so it keeps the whole object,
    /// and calls `mapper` only once that store has filled.
    ///
    /// If it reads only metadata, give it an `Api<PartialObjectMeta<Other>>`, and only that is
    /// fetched.
    pub fn watches<Other, I>(
        self,
        api: Api<Other>,
        config: watcher::Config,
        mut mapper: impl FnMut(Other) -> I + Send + 'static,
    ) -> Self
    where
        Other: Resource + Clone + DeserializeOwned + Send + 'static,
        I: IntoIterator<Item = ObjectRef<K>>,
    {
        let map = move |other| Vec::from_iter(mapper(other));
        self.relate_collection(Collection::new(&api, &config), config, map)
    }

    /// [`watches`](Self::watches), for a [`Source`]. `mapper` gets an object's state before a
    /// change and after it. To run only the objects that have read one, use [`reads`](Self::reads).
    ///
    /// No reconcile starts until the store has filled, [unless it
    /// cannot](crate::faults#namespaces-and-kinds). A store that your code can read is [kept
    /// fresh](crate::fresh_caches), which takes a client from
    /// [`track_writes`](crate::track_writes), and a replica that cannot follow it [steps
    /// down](crate::hand_overs).
    pub fn watches_source<Other: Object, I>(
        self,
        source: Source<Other>,
        mapper: impl Fn(&Other) -> I + Send + Sync + 'static,
    ) -> Self
    where
        I: IntoIterator<Item = ObjectRef<K>>,
    {
        self.relate_source(
            source,
            move |other| Vec::from_iter(mapper(other)),
            Box::new(|_| Vec::new()),
        )
    }

    fn relate_collection<Other: Resource + Clone + DeserializeOwned + Send + 'static>(
        self,
        collection: Collection,
        config: watcher::Config,
        mut mapper: impl FnMut(Other) -> Vec<ObjectRef<K>> + Send + 'static,
    ) -> Self {
        let map =
            move |other| mapper(other).into_iter().map(|it| (it.namespace, it.name)).collect();
        let feed = Arc::new(mapped::feed(collection, config, self.plan.feed.status.clone(), map));
        let dyntype = self.objects.dyntype().clone();
        let mapper = Box::new(move |States { before, now, .. }: &States<Mapped>| {
            let names = before.iter().chain(now).flat_map(|it| it.names.iter().map(|it| &**it));
            let names =
                names.chain(now.iter().flat_map(|it| it.names_before.iter().map(|it| &**it)));
            let to_reference = |(namespace, name): &Name| reference(namespace, name, &dyntype);
            names.map(to_reference).collect()
        });
        let closures = Closures::new(feed.contents.clone());
        self.relate(feed, Relation { closures, filter: Filter(None), mapper })
    }

    /// `metadata_mapper` is for a version of which only the metadata can be read.
    fn relate_source<Other: Object>(
        self,
        Source { feed, filter, .. }: Source<Other>,
        mapper: impl Fn(&Other) -> Vec<ObjectRef<K>> + Send + Sync + 'static,
        metadata_mapper: Mapper<ObjectMeta, K>,
    ) -> Self {
        let closures = Closures::new(feed.contents.clone());
        let (filter, mapper) = (closures.guard_filter(filter), closures.guard("a mapper", mapper));
        let mapper = Box::new(move |States { before, now, unreadable }: &States<Other>| {
            let mapped = before.iter().chain(now).filter_map(|state| mapper(state));
            mapped.chain(unreadable.iter().map(|it| metadata_mapper(&it.meta))).flatten().collect()
        });
        self.relate(feed, Relation { closures, filter, mapper })
    }

    fn relate<Other: Object>(self, feed: Arc<Feed<Other>>, relation: Relation<K, Other>) -> Self {
        self.follow(&feed, relation.closures.clone(), |errors| relation.with(feed.clone(), errors))
    }

    fn follow<Other: Object>(
        mut self,
        feed: &Arc<Feed<Other>>,
        closures: Arc<Closures<Other>>,
        subscribe: impl FnOnce(WatchErrors) -> Related<K>,
    ) -> Self {
        self.watched.add(feed.status.clone(), closures);
        self.views.extend(feed.views());
        self.plan.related.push(subscribe(self.related_errors()));
        self
    }

    fn related_errors(&self) -> WatchErrors {
        WatchErrors::new(K::kind(self.objects.dyntype()), "related")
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
        self.plan.requests.push(triggers::from_stream(self.related_errors(), events, mapper));
        self
    }

    /// Reconciles each object that `references` yields: for webhooks, or a backend's own events.
    pub fn reconcile_on(
        mut self,
        references: impl Stream<Item = ObjectRef<K>> + Send + 'static,
    ) -> Self {
        self.plan.requests.push(references.map(Request::One).boxed());
        self
    }

    /// Reconciles every object, at [`Priority::Low`](keylane::Priority::Low), whenever `signals`
    /// yields.
    pub fn reconcile_all_on(mut self, signals: impl Stream<Item = ()> + Send + 'static) -> Self {
        self.plan.requests.push(signals.map(|()| Request::All(Trigger::Signal)).boxed());
        self
    }

    /// Gives an object `burst` runs from triggers in a row, and after that one in each `period`: 50
    /// and 2 s unless set. That slows [a loop](crate::triggers#loops), and loses no trigger. A
    /// period of zero slows nothing.
    pub fn trigger_limit(mut self, burst: u32, period: Duration) -> Self {
        self.trigger_limit = TriggerLimit { burst, period };
        self
    }
}

fn reference<K: Object>(
    namespace: &Option<String>,
    name: &str,
    dyntype: &K::DynamicType,
) -> ObjectRef<K> {
    let mut reference = ObjectRef::new_with(name, dyntype.clone());
    reference.namespace.clone_from(namespace);
    reference
}
