//! What the clones of a source share: one watch, which any of their controllers drives.

use std::future::pending;
use std::sync::Arc;

use kube::Api;
use kube::runtime::reflector::Store;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::{self, InitialListStrategy};
use parking_lot::Mutex;

use super::change::{Batch, Cause, Change, ListKind};
use super::follower::{follow, undated};
use super::outlet::{Interest, Outlet, Subscriber};
use super::status::FeedStatus;
use super::steps::{List, Step, Steps};
use super::view::{AnyStore, View};
use crate::controller::object::{Object, find, revision_of};
use crate::controller::watch::{
    Awaited, Collection, Consumer, Events, Moment, Stamp, Watch, WatchErrors, WatchState,
};

type Wrapper<K> = Box<dyn FnMut(Events<K>) -> Events<K> + Send>;

pub struct Feed<K: Object> {
    pub dyntype: K::DynamicType,
    pub store: Store<K>,
    /// One for each namespace, or none for a stream of the user's.
    pub watches: Vec<Watch<K>>,
    /// What each of those selects.
    pub collections: Vec<Collection>,
    pub status: Arc<FeedStatus>,
    /// The state of each watch, or one for the stream.
    states: Vec<Arc<WatchState>>,
    config: watcher::Config,
    stream: Mutex<Option<Events<K>>>,
    /// Innermost first.
    wrappers: Arc<Mutex<Vec<Wrapper<K>>>>,
    /// Held for the whole of a step, the user's closures included.
    outlet: Mutex<Outlet<K>>,
    /// Whoever holds this drives the watch.
    running: tokio::sync::Mutex<Option<Steps<K>>>,
}

impl<K: Object> Feed<K> {
    pub fn watching(
        apis: impl IntoIterator<Item = Api<K>>,
        config: watcher::Config,
        dyntype: K::DynamicType,
    ) -> Self {
        Self::new(apis.into_iter().map(Watch::new).collect(), None, config, dyntype)
    }

    pub fn of_stream(events: Events<K>, dyntype: K::DynamicType) -> Self {
        Self::new(Vec::new(), Some(events), watcher::Config::default(), dyntype)
    }

    fn new(
        watches: Vec<Watch<K>>,
        stream: Option<Events<K>>,
        config: watcher::Config,
        dyntype: K::DynamicType,
    ) -> Self {
        let (writer, kind) = (Writer::new(dyntype.clone()), K::kind(&dyntype).into_owned());
        let mut states: Vec<_> = watches.iter().map(|watch| watch.state.clone()).collect();
        let status = Arc::new(FeedStatus::new(kind, states.clone()));
        states.extend(stream.is_some().then(|| Arc::new(WatchState::new(""))));
        Self {
            store: writer.as_reader(),
            collections: watches.iter().map(|it| Collection::new(&it.api, &config)).collect(),
            watches,
            status,
            states,
            config,
            stream: Mutex::new(stream),
            wrappers: Arc::default(),
            outlet: Mutex::new(Outlet::new(writer)),
            running: tokio::sync::Mutex::new(None),
            dyntype,
        }
    }

    pub fn add_wrapper(&self, wrapper: Wrapper<K>) {
        self.wrappers.lock().push(wrapper);
    }

    pub fn is_wrapped(&self) -> bool {
        !self.wrappers.lock().is_empty()
    }

    /// Whether an object can leave the watch without being deleted.
    pub fn has_selectors(&self) -> bool {
        self.collections.iter().any(Collection::has_selectors)
    }

    /// Gets a watch that is running already off a streaming list, once it has a lease.
    pub fn prepare_for_hand_overs(&self) {
        if self.config.initial_list_strategy == InitialListStrategy::StreamingList {
            self.states.iter().for_each(|state| state.progress.request_relist(Moment::now()));
        }
    }

    /// The store, for code of the user's to read.
    pub fn share_store(&self) -> Store<K> {
        self.status.note_store_shared();
        self.store.clone()
    }

    pub fn views(self: &Arc<Self>) -> Vec<View> {
        let view = |(index, watch): (usize, &Arc<WatchState>)| View {
            group: K::group(&self.dyntype).into_owned(),
            plural: K::plural(&self.dyntype).into_owned(),
            watch: watch.clone(),
            server: self.collections.get(index).cloned(),
            source: self.status.clone(),
            store: self.clone(),
        };
        self.states.iter().enumerate().map(view).collect()
    }

    /// The watch goes on while there is a subscription, as long as one of their owners calls `drive`.
    pub fn subscribe(
        self: &Arc<Self>,
        interest: Interest<K>,
        errors: WatchErrors,
    ) -> Subscription<K> {
        let subscriber = Arc::new(Subscriber { interest, errors });
        self.outlet.lock().add(subscriber.clone(), &self.store);
        Subscription { feed: self.clone(), subscriber }
    }

    async fn drive(&self) {
        let mut running = self.running.lock().await;
        let steps = running.get_or_insert_with(|| self.start());
        let follow = async {
            while let Some(step) = steps.next(|object| self.deduplicate(object)).await {
                match step {
                    Ok(step) => self.apply(step),
                    Err(error) => self.outlet.lock().report(&error),
                }
            }
        };
        tokio::select! {
            biased;
            // Ahead of `follow`, so that a request is never taken for the date of a later list.
            () = self.date_lists() => {}
            () = follow => {}
        }
    }

    fn start(&self) -> Steps<K> {
        let consumer = if self.is_wrapped() { Consumer::WrappedStore } else { Consumer::Store };
        let wrappers = self.wrappers.clone();
        let wrap = move |events| wrappers.lock().iter_mut().fold(events, |it, wrap| wrap(it));
        let follow = |watch: &Watch<K>| {
            let (watch, state, config) = (watch.clone(), watch.state.clone(), self.config.clone());
            let open = move || {
                let mut config = config.clone();
                // A streaming list does not show its revision, which a hand-over needs.
                if watch.state.lease().is_some() {
                    config.initial_list_strategy = InitialListStrategy::ListWatch;
                }
                watch.objects(config, consumer)
            };
            follow(state, open, wrap.clone())
        };
        let stream = self.stream.lock().take().map(|events| undated(wrap(events)));
        Steps::new(self.watches.iter().map(follow).chain(stream).collect())
    }

    /// kube's watcher tells the revision of a list only to the server, in its next request.
    async fn date_lists(&self) {
        let [watch] = &self.watches[..] else { return pending().await };
        loop {
            watch.state.requested.notified().await;
            let Some((_, latest)) = *watch.state.watched_from.lock() else { continue };
            self.outlet.lock().date_list(latest);
        }
    }

    /// The store's copy of a listed object that has not changed, so that a relist doubles no memory.
    fn deduplicate(&self, object: K) -> Arc<K> {
        let change = Change::new(&self.store, &self.dyntype, Arc::new(object));
        if change.is_repeat() { change.before.unwrap_or(change.now) } else { change.now }
    }

    fn apply(&self, step: Step<K>) {
        let (outlet, store, dyntype) = (&mut *self.outlet.lock(), &self.store, &self.dyntype);
        let (index, object, is_delete) = match step {
            Step::Apply(index, object) => (index, object, false),
            Step::Delete(index, object) => (index, object, true),
            Step::Lists(lists) => return self.apply_lists(outlet, lists),
        };
        let (progress, meta) = (&self.states[index].progress, object.meta());
        let name = meta.name.as_deref().unwrap_or_default();
        let (awaited, revision) =
            (Awaited::object(meta.namespace.as_deref(), name), revision_of(&object));
        if is_delete {
            outlet.publish(Batch::deleted(store, dyntype, object));
        } else if !revision.is_some_and(|revision| progress.is_outdated(revision)) {
            outlet.publish(Batch::applied(store, dyntype, object));
        }
        progress.reach(revision.unwrap_or_default());
        progress.note_event(awaited);
    }

    fn apply_lists(&self, outlet: &mut Outlet<K>, lists: Vec<List<K>>) {
        let namespace = match &lists[..] {
            [only] if self.watches.len() > 1 => self.watches[only.watch].api.namespace(),
            _ => None,
        };
        let kind = match self.status.has_listed() {
            false => ListKind::First,
            true if lists.iter().all(|list| list.origin.was_requested) => ListKind::Requested,
            true => ListKind::AfterBreak,
        };
        let summary = |list: &List<K>| {
            let newest = list.objects.iter().filter_map(|it| revision_of(&**it)).max();
            (list.watch, newest.unwrap_or_default(), list.origin.began)
        };
        let summaries: Vec<_> = lists.iter().map(summary).collect();
        let objects = lists.into_iter().flat_map(|list| list.objects).collect();
        let cause = Cause::List(kind);
        outlet.publish(Batch::listed(&self.store, &self.dyntype, cause, objects, namespace));
        for (watch, newest, began) in summaries {
            self.states[watch].progress.note_list(newest, began);
        }
        self.status.set_listed(true);
    }
}

impl<K: Object> AnyStore for Feed<K> {
    fn stamp(&self, namespace: Option<&str>, name: &str) -> Option<Stamp> {
        find(&self.store, &self.dyntype, namespace, name).map(|object| Stamp::of(&*object))
    }

    fn stamps(&self, namespace: Option<&str>) -> Vec<Stamp> {
        let is_in_scope =
            |it: &K| namespace.is_none() || it.meta().namespace.as_deref() == namespace;
        self.store.state_filter(is_in_scope).iter().map(|object| Stamp::of(&**object)).collect()
    }

    fn between_events(&self, change: &dyn Fn()) {
        let _no_step = self.outlet.lock();
        change();
    }
}

pub struct Subscription<K: Object> {
    feed: Arc<Feed<K>>,
    subscriber: Arc<Subscriber<K>>,
}

impl<K: Object> Subscription<K> {
    /// Follows the watch, or stands by while another subscriber does. Returns if a stream ends, which
    /// only one of the user's can.
    pub async fn drive(&self) {
        self.feed.drive().await;
    }
}

impl<K: Object> Drop for Subscription<K> {
    fn drop(&mut self) {
        let Feed { outlet, running, watches, status, .. } = &*self.feed;
        let mut outlet = outlet.lock();
        outlet.subscribers.retain(|other| !Arc::ptr_eq(other, &self.subscriber));
        // A stream of the user's could not be started again.
        if outlet.subscribers.is_empty()
            && !watches.is_empty()
            && let Ok(mut running) = running.try_lock()
        {
            *running = None;
            status.set_listed(false);
        }
    }
}
