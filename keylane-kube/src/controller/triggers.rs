//! Sources of work besides the watch of the objects themselves.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, Stream, StreamExt};
use kube::api::ObjectMeta;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::{self, Event};
use tokio::task::coop::consume_budget;

use super::causes::Trigger;
use super::closures::Closures;
use super::dispatch::Dispatcher;
use super::object::Object;
use super::sleep::sleep;
use super::source::{Batch, Cause, Feed, Filter, ListKind, Listener, Staged};
use super::watch::{Unreadable, WatchErrors};
use crate::ObjectKey;
use crate::panics::catch;

/// What a stream of the user's asks for.
pub(super) enum Request<K: Object> {
    One(ObjectRef<K>),
    All(Trigger),
}

/// Subscribes a controller to a source of related objects. The future drives that source's watch.
pub(super) type Related<K> = Box<dyn FnOnce(Arc<Dispatcher<K>>) -> BoxFuture<'static, ()> + Send>;

pub(super) type Mapper<From, K> = Box<dyn Fn(&From) -> Vec<ObjectRef<K>> + Send + Sync>;

/// Which objects a change of a related one triggers.
pub(super) struct Relation<K: Object, Other: Object> {
    pub closures: Arc<Closures<Other>>,
    pub filter: Filter<Other>,
    pub mapper: Mapper<Other, K>,
    /// For a version of which only the metadata can be read.
    pub metadata_mapper: Mapper<ObjectMeta, K>,
}

impl<K: Object, Other: Object> Relation<K, Other> {
    pub fn with(self, feed: Arc<Feed<Other>>, errors: WatchErrors) -> Related<K> {
        Box::new(move |dispatcher| {
            let kind = feed.status.kind.as_str().into();
            let listener = Arc::new(Relative { relation: self, kind, dispatcher });
            let subscription = feed.subscribe(listener, errors);
            async move { subscription.drive().await }.boxed()
        })
    }
}

struct Relative<K: Object, Other: Object> {
    relation: Relation<K, Other>,
    kind: Arc<str>,
    dispatcher: Arc<Dispatcher<K>>,
}

/// The mapper is called only once the store has the batch, because it may read that store.
struct Changes<'a, K: Object, Other: Object> {
    relative: &'a Relative<K, Other>,
    changes: Vec<RelatedChange<Other>>,
    gone: Vec<ObjectKey>,
    /// A relist does not show what came and went before it.
    may_hide_others: bool,
}

struct RelatedChange<Other> {
    trigger: Trigger,
    /// A change may take an object from one owner to another, so both its states count.
    states: [Option<Arc<Other>>; 2],
    unreadable: Option<Arc<Unreadable>>,
}

impl<K: Object, Other: Object> Listener<Other> for Relative<K, Other> {
    fn stage(&self, batch: &Batch<Other>) -> Box<dyn Staged + '_> {
        let (Self { relation, kind, .. }, cause) = (self, batch.cause);
        let (changes, gone) = Default::default();
        let mut staged = Changes { relative: self, changes, gone, may_hide_others: false };
        // No controller has a reconcile to repeat.
        if cause == Cause::List(ListKind::First) {
            return Box::new(staged);
        }
        let mut add = |trigger, states, unreadable| {
            staged.changes.push(RelatedChange { trigger, states, unreadable });
        };
        let trigger = |meta, is_delete| Trigger::of_metadata(kind, meta, cause, is_delete);
        for object in &batch.gone {
            add(trigger(object.meta(), true), [Some(object.clone()), None], None);
        }
        for object in &batch.gone_unread {
            add(trigger(&object.meta, true), [None, None], Some(object.clone()));
        }
        for change in batch.unreadable.iter().filter(|it| !it.is_repeat()) {
            let states = [change.before.readable.clone(), None];
            add(trigger(&change.now.meta, false), states, Some(change.now.clone()));
        }
        for change in batch.present.iter().filter(|it| !it.is_repeat()) {
            if relation.closures.move_on(change) | relation.filter.passes(change) {
                let states = [change.before.clone(), Some(change.now.clone())];
                add(Trigger::of_change(kind, change, cause), states, None);
            }
        }
        staged.gone = batch.gone.iter().map(|object| ObjectKey::of(&**object)).collect();
        staged.may_hide_others = cause.is_list();
        Box::new(staged)
    }
}

impl<K: Object, Other: Object> Staged for Changes<'_, K, Other> {
    fn enqueue(&self) {
        let Relative { relation, dispatcher, .. } = self.relative;
        // The states before and after mostly name the same object. A second add could come after the
        // first has started its run, and cause another.
        let mut seen = HashSet::new();
        for RelatedChange { trigger, states, unreadable } in &self.changes {
            let mapped = states.iter().flatten().flat_map(|state| (relation.mapper)(state));
            let by_metadata = unreadable.iter().flat_map(|it| (relation.metadata_mapper)(&it.meta));
            for reference in mapped.chain(by_metadata) {
                if seen.insert((reference.clone(), trigger.cuts_backoff())) {
                    dispatcher.trigger(&reference, trigger);
                }
            }
        }
        self.gone.iter().for_each(|key| relation.closures.forget(key));
        if self.may_hide_others {
            dispatcher.trigger_all(Trigger::RelatedList);
        }
    }
}

/// The requests from a user's watch of a related kind.
pub(super) fn from_stream<K: Object, Other, I: IntoIterator<Item = ObjectRef<K>>>(
    errors: WatchErrors,
    events: impl Stream<Item = watcher::Result<Event<Other>>> + Send + 'static,
    mut mapper: impl FnMut(Other) -> I + Send + 'static,
) -> BoxStream<'static, Request<K>> {
    let requests = events.map(move |event| match event {
        Ok(Event::Apply(other) | Event::Delete(other)) => {
            let map = || mapper(other).into_iter().map(Request::One).collect();
            catch("a mapper", map).unwrap_or_else(|cause| {
                tracing::warn!(cause, "an event of a stream triggers nothing");
                Vec::new()
            })
        }
        Ok(Event::InitDone) => vec![Request::All(Trigger::RelatedList)],
        Ok(Event::Init | Event::InitApply(_)) => Vec::new(),
        Err(error) => {
            errors.report(&error, None);
            Vec::new()
        }
    });
    requests.flat_map(stream::iter).boxed()
}

pub(super) async fn follow<K: Object>(
    dispatcher: &Dispatcher<K>,
    requests: Vec<BoxStream<'static, Request<K>>>,
) {
    let mut requests = stream::select_all(requests);
    while let Some(request) = requests.next().await {
        match request {
            Request::One(reference) => dispatcher.trigger(&reference, &Trigger::Stream),
            Request::All(trigger) => dispatcher.trigger_all(trigger),
        }
        // A stream that is always ready must not starve the rest of the task.
        consume_budget().await;
    }
}

pub(super) async fn resync<K: Object>(dispatcher: &Dispatcher<K>, period: Option<Duration>) {
    let Some(period) = period else { return };
    loop {
        sleep(period).await;
        dispatcher.resync(period).await;
    }
}
