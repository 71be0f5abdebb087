//! What the clones of a source share: one watch, which any of their controllers drives.

use std::future::pending;
use std::sync::Arc;

use kube::Api;
use kube::api::ListParams;
use kube::runtime::reflector::Store;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::{self, InitialListStrategy, ListSemantic};
use parking_lot::Mutex;

use super::outlet::{Extent, Interest, Outlet, Subscriber};
use super::steps::{Step, Steps};
use super::{Batch, Cause, FeedStatus};
use crate::controller::Object;
use crate::controller::hand_over::revision_of;
use crate::controller::own_writes::Coverage;
use crate::controller::watch::{Events, Watch, WatchErrors};

type Wrapper<K> = Box<dyn FnMut(Events<K>) -> Events<K> + Send>;

pub struct Feed<K: Object> {
    pub dyntype: K::DynamicType,
    pub store: Store<K>,
    /// One for each namespace, or none for a stream of the user's.
    pub watches: Vec<Watch<K>>,
    pub status: Arc<FeedStatus>,
    config: watcher::Config,
    origin: Mutex<Origin<K>>,
    /// Held for the whole of a step, the user's closures included. Only subscribing waits for it.
    outlet: Mutex<Outlet<K>>,
    /// The running watch, and the number of its start. Whoever holds this drives it.
    running: tokio::sync::Mutex<Option<(u64, Steps<K>)>>,
}

struct Origin<K> {
    stream: Option<Events<K>>,
    /// Innermost first.
    wrappers: Vec<Wrapper<K>>,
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
        let states = watches.iter().map(|watch| watch.state.clone()).collect();
        Self {
            store: writer.as_reader(),
            watches,
            status: Arc::new(FeedStatus::new(kind, states, config != with_fresh_lists(&config))),
            config,
            origin: Mutex::new(Origin { stream, wrappers: Vec::new() }),
            outlet: Mutex::new(Outlet::new(writer)),
            running: tokio::sync::Mutex::new(None),
            dyntype,
        }
    }

    pub fn add_wrapper(&self, wrapper: Wrapper<K>) {
        self.origin.lock().wrappers.push(wrapper);
    }

    pub fn is_wrapped(&self) -> bool {
        !self.origin.lock().wrappers.is_empty()
    }

    /// Whether an object can leave the watch without being deleted.
    pub fn has_selectors(&self) -> bool {
        self.config.label_selector.is_some() || self.config.field_selector.is_some()
    }

    /// The first page of a fresh list of the watched objects.
    pub fn list_params(&self) -> ListParams {
        let config = &self.config;
        ListParams {
            label_selector: config.label_selector.clone(),
            field_selector: config.field_selector.clone(),
            limit: config.page_size,
            ..ListParams::default()
        }
    }

    pub fn coverage(&self) -> Vec<Coverage> {
        let cover = |watch: &Watch<K>| {
            Coverage::new(watch.state.clone(), &self.config)
                .with_store(self.store.clone(), &self.dyntype)
        };
        self.watches.iter().map(cover).collect()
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
        let starts = &self.status.starts;
        loop {
            let wanted = starts.get().wanted;
            running.take_if(|(start, _)| *start != wanted);
            let (_, steps) = running.get_or_insert_with(|| (wanted, self.start()));
            let follow = async {
                while let Some(step) = steps.next().await {
                    match step {
                        Ok(step) => self.apply(step, wanted),
                        Err(error) => self.outlet.lock().report(&error),
                    }
                }
            };
            tokio::select! {
                biased;
                () = starts.until(|it| it.wanted != wanted) => {}
                // Ahead of `follow`, so that a request is never taken for the date of a later list.
                () = self.date_lists() => {}
                () = follow => return,
            }
        }
    }

    fn start(&self) -> Steps<K> {
        let config = match self.status.allows_stale_lists() {
            true => self.config.clone(),
            false => with_fresh_lists(&self.config),
        };
        let Origin { stream, wrappers } = &mut *self.origin.lock();
        let is_unbuffered = wrappers.is_empty();
        let own = self.watches.iter().map(|watch| watch.objects(config.clone(), is_unbuffered));
        let wrap = |events| wrappers.iter_mut().fold(events, |events, wrap| wrap(events));
        Steps::new(own.chain(stream.take()).map(wrap).collect())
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

    fn apply(&self, step: Step<K>, start: u64) {
        let (outlet, store, dyntype) = (&mut *self.outlet.lock(), &self.store, &self.dyntype);
        let (index, batch) = match step {
            Step::Apply(index, object) => (index, Batch::applied(store, dyntype, object)),
            Step::Delete(index, object) => (index, Batch::deleted(store, dyntype, object)),
            Step::List(lists) => {
                self.apply_lists(outlet, lists);
                return self.status.starts.modify(|starts| starts.listed = Some(start));
            }
        };
        let cause = batch.cause;
        outlet.publish(batch, Extent::Part);
        if let (Some(watch), Cause::Event(Some(revision))) = (self.watches.get(index), cause) {
            watch.state.progress.reach(revision);
        }
    }

    fn apply_lists(&self, outlet: &mut Outlet<K>, lists: Vec<(usize, Vec<Arc<K>>)>) {
        let (extent, namespace) = match &lists[..] {
            [(index, _)] if self.watches.len() > 1 => {
                (Extent::Part, self.watches[*index].api.namespace())
            }
            _ if self.status.has_listed() => (Extent::WholeList, None),
            _ => (Extent::FirstList, None),
        };
        let newest = |(index, objects): &(usize, Vec<Arc<K>>)| {
            let revision = objects.iter().filter_map(|it| revision_of(&**it)).max();
            Some((self.watches.get(*index)?, revision.unwrap_or_default()))
        };
        let reached: Vec<_> = lists.iter().filter_map(newest).collect();
        let objects = lists.into_iter().flat_map(|(_, objects)| objects).collect();
        outlet.publish(Batch::listed(&self.store, &self.dyntype, objects, namespace), extent);
        for (watch, revision) in reached {
            watch.state.progress.restart_at(revision);
        }
    }
}

/// kube asks for a streaming list at any resource version, so that may be stale too.
fn with_fresh_lists(config: &watcher::Config) -> watcher::Config {
    let mut config = config.clone();
    config.list_semantic = ListSemantic::MostRecent;
    config.initial_list_strategy = InitialListStrategy::ListWatch;
    config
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
            status.starts.modify(|starts| starts.listed = None);
        }
    }
}
