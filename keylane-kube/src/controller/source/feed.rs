//! What the clones of a source share: one watch, which any of their controllers drives.

use std::any::TypeId;
use std::future::pending;
use std::sync::{Arc, Weak};

use kube::core::NamespaceResourceScope;
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::{self, InitialListStrategy};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::batch::Batch;
use super::change::{Cause, Item, ListKind, is_same_version, meta_of};
use super::contents::Contents;
use super::follower::{follow, without_origin};
use super::publisher::{Listener, Publisher, Subscriber};
use super::readers::{Reader, Readers};
use super::status::FeedStatus;
use super::steps::{List, Step, Steps};
use super::view::{AnyStore, View};
use super::wrappers::Wrappers;
use crate::controller::object::{Object, revision_in};
use crate::controller::watch::{
    Awaited, Collection, Events, Moment, ObjectVersion, Refusal, Watch, WatchErrors, WatchState,
};
use crate::key::FullName;
use crate::writes::Route;

/// Starts a watch, with the arguments of [`Watch::events`].
type Open<K> = Arc<dyn Fn(&Watch, watcher::Config, bool) -> Events<K> + Send + Sync>;

pub struct Feed<K: Object> {
    pub contents: Arc<Contents<K>>,
    /// One for each namespace, in the order of their names, or none for a user's stream.
    pub watches: Vec<Watch>,
    pub status: Arc<FeedStatus>,
    pub(super) readers: Arc<Readers<FullName>>,
    pub(super) open: Open<K>,
    pub(super) wrappers: Arc<Wrappers<K>>,
    /// The state of each watch, or one for the stream.
    states: Vec<Arc<WatchState>>,
    config: watcher::Config,
    stream: Mutex<Option<Events<K>>>,
    /// Held for the whole of a step, the user's closures included.
    publisher: Mutex<Publisher<K>>,
    /// Whoever holds this drives the watch.
    running: tokio::sync::Mutex<Option<Steps<K>>>,
}

impl<K: Object> Feed<K> {
    pub fn watching(
        mut collections: Vec<Collection>,
        config: watcher::Config,
        dyntype: K::DynamicType,
    ) -> Self {
        collections.sort_by(|a, b| a.namespace.cmp(&b.namespace));
        collections.dedup_by(|a, b| a.path == b.path);
        Self::new(collections, None, config, dyntype)
    }

    pub fn of_stream(events: Events<K>, dyntype: K::DynamicType) -> Self {
        Self::new(Vec::new(), Some(events), watcher::Config::default(), dyntype)
    }

    fn new(
        collections: Vec<Collection>,
        stream: Option<Events<K>>,
        config: watcher::Config,
        dyntype: K::DynamicType,
    ) -> Self {
        let (writer, kind) = (Writer::new(dyntype.clone()), K::kind(&dyntype).into_owned());
        let changed = Arc::new(Notify::new());
        let watches: Vec<_> =
            collections.into_iter().map(|it| Watch::new(it, changed.clone())).collect();
        let contents = Arc::new(Contents::new(writer.as_reader(), dyntype, watches.len() > 1));
        let mut states: Vec<_> = watches.iter().map(|watch| watch.state.clone()).collect();
        let unreadables = contents.unreadables.clone();
        let status = Arc::new(FeedStatus::new(kind, states.clone(), unreadables, changed.clone()));
        if stream.is_some() {
            states.push(Arc::new(WatchState::new("", None, Route::default(), changed)));
        }
        let readers = Arc::new(Readers::new(status.clone(), &status.kind));
        let publisher = Mutex::new(Publisher::new(writer, Arc::<Readers<_>>::downgrade(&readers)));
        Self {
            contents,
            readers,
            watches,
            status,
            open: Arc::new(Watch::events),
            wrappers: Arc::new(Wrappers::new()),
            states,
            config,
            stream: Mutex::new(stream),
            publisher,
            running: tokio::sync::Mutex::new(None),
        }
    }

    pub fn is_wrapped(&self) -> bool {
        !self.wrappers.is_empty()
    }

    /// The watch that has the objects of `namespace`.
    pub fn watch_of(&self, namespace: Option<&str>) -> Option<&Watch> {
        Some(&self.watches[self.status.index_of(namespace)?])
    }

    /// Whether an object can leave the watch without being deleted.
    pub fn has_selectors(&self) -> bool {
        self.watches.first().is_some_and(|watch| watch.collection.has_selectors())
    }

    /// Gets a watch that is running already off a streaming list, once it has a lease.
    pub fn prepare_for_hand_overs(&self) {
        if self.config.initial_list_strategy == InitialListStrategy::StreamingList {
            self.states.iter().for_each(|state| state.progress.request_relist(Moment::now()));
        }
    }

    /// The store, for user code to read.
    pub fn share_store(&self) -> Store<K> {
        self.status.record_store_shared();
        self.contents.store.clone()
    }

    /// The store's answer for `object`. Where that says nothing of the server, the present run
    /// fails.
    pub(super) fn read(&self, object: &ObjectRef<K>) -> Option<Arc<K>> {
        let (namespace, name) = (object.namespace.as_deref(), &object.name);
        // Read the store last. It is written before a watch stops being left behind or an object
        // stops being unreadable, so the opposite order could pair an old answer with no reason to
        // doubt it.
        let is_behind = self.watches.len() > 1
            && self.status.index_of(namespace).is_some()
            && self.status.left_behind(namespace).next().is_some();
        let unreadable = self.contents.unreadables.named(&[namespace, None], name);
        let stored = self.contents.store.get(object);
        let is_namespaced = TypeId::of::<K::Scope>() == TypeId::of::<NamespaceResourceScope>();
        let cause = match (&stored, &unreadable) {
            _ if is_behind => "its namespace cannot be listed",
            (None, Some(unreadable)) => &unreadable.cause,
            (None, _) if is_namespaced && namespace.is_none() => "it lacks `.within(namespace)`",
            _ => return stored,
        };
        Reader::fail(format!(
            "cannot read {} {:?}: {cause}",
            self.status.kind,
            FullName::new(namespace, name)
        ));
        stored
    }

    pub fn views(self: &Arc<Self>) -> Vec<View> {
        let view = |(index, watch): (usize, &Arc<WatchState>)| View {
            group: K::group(&self.contents.dyntype).into_owned(),
            plural: K::plural(&self.contents.dyntype).into_owned(),
            watch: watch.clone(),
            server: self.watches.get(index).map(|watch| watch.collection.clone()),
            source: self.status.clone(),
            store: self.clone(),
        };
        self.states.iter().enumerate().map(view).collect()
    }

    /// The watch goes on while there is a subscription, as long as one of their owners calls
    /// `drive`.
    pub fn subscribe(
        self: &Arc<Self>,
        listener: Arc<dyn Listener<K>>,
        errors: WatchErrors,
    ) -> Subscription<K> {
        let subscriber = Arc::new(Subscriber { listener, errors });
        self.publisher.lock().add(subscriber.clone(), &self.contents);
        Subscription { feed: self.clone(), subscriber }
    }

    /// `follower` hears of each change after `catch_up`, during which the store does not change.
    pub(super) fn add_follower(&self, follower: Weak<dyn Listener<K>>, catch_up: impl FnOnce()) {
        let mut publisher = self.publisher.lock();
        catch_up();
        publisher.followers.push(follower);
    }

    async fn drive(&self) {
        let mut running = self.running.lock().await;
        let steps = running.get_or_insert_with(|| self.start());
        let follow = async {
            while let Some(step) = steps.next(|object| self.deduplicate(object)).await {
                let publisher = &mut *self.publisher.lock();
                match step {
                    Step::Apply(watch, item) => self.apply(publisher, watch, item, false),
                    Step::Delete(watch, item) => self.apply(publisher, watch, item, true),
                    Step::Lists(lists) => self.apply_lists(publisher, lists),
                    Step::Failure(watch, error) => self.record_failure(publisher, watch, &error),
                }
            }
        };
        tokio::select! {
            biased;
            // Polled before `follow`. Otherwise the version of an old watch request could be
            // reported after a newer list, and be taken for that list's.
            () = self.report_resume_versions() => {}
            () = follow => {}
        }
    }

    fn start(&self) -> Steps<K> {
        let (began, feeds_store) = (Moment::now(), !self.is_wrapped());
        let follow = |watch: &Watch| {
            let (watch, config, wrappers) =
                (watch.clone(), self.config.clone(), self.wrappers.clone());
            let (state, open) = (watch.state.clone(), self.open.clone());
            let open = move || open(&watch, config.clone(), feeds_store);
            follow(state, open, move |events| wrappers.wrap(events))
        };
        let stream =
            self.stream.lock().take().map(|events| without_origin(self.wrappers.wrap(events)));
        let watches = self.watches.iter().map(follow).chain(stream).collect();
        Steps::new(self.status.clone(), began, watches)
    }

    /// No event tells the revision of a list, but the request for the next watch does.
    async fn report_resume_versions(&self) {
        let [watch] = &self.watches[..] else { return pending().await };
        loop {
            watch.state.requested.notified().await;
            let Some((_, latest)) = *watch.state.watched_from.lock() else { continue };
            self.publisher.lock().record_resume_version(latest);
        }
    }

    /// The store's copy of a listed object that has not changed, so that a relist doubles no
    /// memory.
    fn deduplicate(&self, object: K) -> Arc<K> {
        let stored = self.contents.entry_like(object.meta()).readable;
        let same = stored.filter(|stored| is_same_version(stored.meta(), object.meta()));
        same.unwrap_or_else(|| Arc::new(object))
    }

    fn namespace_of(&self, watch: usize) -> Option<&str> {
        self.states[watch].namespace.as_deref()
    }

    fn apply(&self, publisher: &mut Publisher<K>, watch: usize, item: Item<K>, is_delete: bool) {
        let (state, meta) = (&self.states[watch], meta_of(&item));
        let name = meta.name.as_deref().unwrap_or_default();
        let (awaited, revision) =
            (Awaited::object(meta.namespace.as_deref(), name), revision_in(meta));
        if is_delete {
            self.publish(publisher, Batch::deleted(&self.contents, state, item));
        } else if !revision.is_some_and(|revision| state.progress.is_outdated(revision)) {
            self.publish(publisher, Batch::applied(&self.contents, state, item));
        }
        // Only now that the store has the event, since this wakes the runs that wait for it.
        state.progress.reach(revision.unwrap_or_default());
        state.progress.record_event(awaited);
    }

    fn apply_lists(&self, publisher: &mut Publisher<K>, lists: Vec<List<K>>) {
        // A controller may have started without it.
        let is_late = || self.status.all_watches(WatchState::has_been_out_of_reach);
        let kind = match self.status.has_listed() {
            false if !is_late() => ListKind::First,
            true if lists.iter().all(|list| list.origin.was_requested) => ListKind::Requested,
            _ => ListKind::AfterBreak,
        };
        let (mut batch, mut summaries) =
            (Batch::new(&self.contents, Cause::List(kind)), Vec::new());
        for List { watch, origin, items } in lists {
            let newest = items.iter().filter_map(|item| revision_in(meta_of(item))).max();
            summaries.push((watch, newest.unwrap_or_default(), origin.began));
            batch.add_list(&self.contents, &self.states[watch], self.namespace_of(watch), items);
        }
        self.publish(publisher, batch);
        for (watch, newest, began) in summaries {
            self.states[watch].progress.record_list(newest, began);
        }
        self.status.set_listed(true);
    }

    fn publish(&self, publisher: &mut Publisher<K>, batch: Batch<K>) {
        for change in batch.unreadable.iter().filter(|it| it.before.unreadable.is_none()) {
            let (kind, object, cause) = (&self.status.kind, &change.now.key, &change.now.cause);
            tracing::warn!(kind, %object, cause, "an object is set aside until it changes");
        }
        publisher.publish(&self.contents, batch);
    }

    fn record_failure(&self, publisher: &Publisher<K>, watch: usize, error: &watcher::Error) {
        let state = &self.states[watch];
        publisher.report(error, state);
        // A store with no objects of a kind that is not installed is up to date. One that has some
        // keeps them: the server may only have stopped to serve this version of the kind.
        if let Some(Refusal::NotInstalled(began)) = state.refusal()
            && self.contents.entries(self.namespace_of(watch)).is_empty()
        {
            state.record_not_installed(began);
        }
    }
}

impl<K: Object> AnyStore for Feed<K> {
    fn version_of(&self, namespace: Option<&str>, name: &str) -> Option<ObjectVersion> {
        self.contents.version_of(namespace, name)
    }

    fn versions(&self, namespace: Option<&str>) -> Vec<ObjectVersion> {
        let entries = self.contents.entries(namespace);
        entries.iter().filter_map(|entry| entry.meta().map(ObjectVersion::of_metadata)).collect()
    }

    fn between_events(&self, change: &dyn Fn()) {
        let _no_step = self.publisher.lock();
        change();
    }
}

pub struct Subscription<K: Object> {
    feed: Arc<Feed<K>>,
    subscriber: Arc<Subscriber<K>>,
}

impl<K: Object> Subscription<K> {
    /// Follows the watch, or stands by while another subscriber does. Returns if a stream ends,
    /// which only one of the user's can.
    pub async fn drive(&self) {
        self.feed.drive().await;
    }
}

impl<K: Object> Drop for Subscription<K> {
    fn drop(&mut self) {
        let Feed { publisher, running, watches, status, .. } = &*self.feed;
        let mut publisher = publisher.lock();
        publisher.subscribers.retain(|other| !Arc::ptr_eq(other, &self.subscriber));
        // A stream of the user's could not be started again.
        if publisher.subscribers.is_empty()
            && !watches.is_empty()
            && let Ok(mut running) = running.try_lock()
        {
            *running = None;
            status.set_listed(false);
        }
    }
}
