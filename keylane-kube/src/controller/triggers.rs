//! Sources of work besides the watch of the objects themselves.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, Stream, StreamExt};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::{self, Event};
use tokio::task::coop::consume_budget;

use super::causes::Trigger;
use super::closures::Closures;
use super::dispatch::Dispatcher;
use super::object::Object;
use super::sleep::sleep;
use super::source::{Batch, Cause, Feed, Filter, ListKind, Listener, ObjectEvent, Staged};
use super::watch::{Unreadable, WatchErrors};
use crate::ObjectKey;
use crate::panics::catch;

/// What a user's stream asks for.
pub(super) enum Request<K: Object> {
    One(ObjectRef<K>),
    /// A list names it. That may hide a fix, which the trigger at the list's end would not try at
    /// once.
    IfFailing(ObjectRef<K>),
    All(Trigger),
}

/// Subscribes a controller to a source of related objects. The future drives that source's watch.
pub(super) type Related<K> = Box<dyn FnOnce(Arc<Dispatcher<K>>) -> BoxFuture<'static, ()> + Send>;

pub(super) type Mapper<From, K> = Box<dyn Fn(&From) -> Vec<ObjectRef<K>> + Send + Sync>;

/// Which objects a change of a related one triggers.
pub(super) struct Relation<K: Object, Other: Object> {
    pub closures: Arc<Closures<Other>>,
    pub filter: Filter<Other>,
    pub mapper: Mapper<States<Other>, K>,
}

impl<K: Object, Other: Object> Relation<K, Other> {
    pub fn with(self, feed: Arc<Feed<Other>>, errors: WatchErrors) -> Related<K> {
        Box::new(move |dispatcher| {
            let listener = Arc::new(RelatedListener { relation: self, dispatcher });
            subscribe(&feed, listener, errors)
        })
    }
}

/// For a source that is only read. It tells its readers by itself.
pub(super) fn without_triggers<K: Object, Other: Object>(
    feed: Arc<Feed<Other>>,
    errors: WatchErrors,
) -> Related<K> {
    Box::new(move |_| subscribe(&feed, Arc::new(NoTriggers), errors))
}

fn subscribe<Other: Object>(
    feed: &Arc<Feed<Other>>,
    listener: Arc<dyn Listener<Other>>,
    errors: WatchErrors,
) -> BoxFuture<'static, ()> {
    let subscription = feed.subscribe(listener, errors);
    async move { subscription.drive().await }.boxed()
}

struct NoTriggers;

impl<Other> Listener<Other> for NoTriggers {
    fn stage(&self, _: &Batch<Other>) -> Box<dyn Staged + '_> {
        Box::new(Self)
    }
}

impl Staged for NoTriggers {
    fn enqueue(&self) {}
}

struct RelatedListener<K: Object, Other: Object> {
    relation: Relation<K, Other>,
    dispatcher: Arc<Dispatcher<K>>,
}

/// The mapper is called only once the store has the batch, because it may read that store.
struct Changes<'a, K: Object, Other: Object> {
    listener: &'a RelatedListener<K, Other>,
    changes: Vec<(Trigger, States<Other>)>,
    gone: Vec<ObjectKey>,
    /// A relist does not show what came and went before it.
    may_hide_others: bool,
}

/// A change may take an object from one owner to another, so both its states count.
pub(super) struct States<Other> {
    pub before: Option<Arc<Other>>,
    /// `None` if it is gone, or if only its metadata can be read.
    pub now: Option<Arc<Other>>,
    pub unreadable: Option<Arc<Unreadable>>,
}

impl<K: Object, Other: Object> Listener<Other> for RelatedListener<K, Other> {
    fn stage(&self, batch: &Batch<Other>) -> Box<dyn Staged + '_> {
        let (relation, cause) = (&self.relation, batch.cause);
        let (changes, gone) = Default::default();
        let mut staged = Changes { listener: self, changes, gone, may_hide_others: false };
        // No controller has a reconcile to repeat.
        if cause == Cause::List(ListKind::First) {
            return Box::new(staged);
        }
        let mut add = |event: &ObjectEvent, [before, now]: [_; 2], unreadable| {
            staged
                .changes
                .push((Trigger::of_event(event.clone()), States { before, now, unreadable }));
        };
        let events = batch.events();
        for (object, event) in batch.gone.iter().zip(&events.gone) {
            add(event, [Some(object.clone()), None], None);
        }
        for (object, event) in batch.gone_unread.iter().zip(&events.gone_unread) {
            add(event, [None, None], Some(object.clone()));
        }
        for (change, event) in batch.unreadable.iter().zip(&events.unreadable) {
            let Some(event) = event else { continue };
            add(event, [change.before.readable.clone(), None], Some(change.now.clone()));
        }
        for (change, event) in batch.present.iter().zip(&events.present) {
            let Some(event) = event else { continue };
            if relation.closures.move_on(change) | relation.filter.passes(change) {
                add(event, [change.before.clone(), Some(change.now.clone())], None);
            }
        }
        staged.gone = events.gone.iter().map(|event| event.object.clone()).collect();
        staged.may_hide_others = cause.is_list();
        Box::new(staged)
    }
}

impl<K: Object, Other: Object> Staged for Changes<'_, K, Other> {
    fn enqueue(&self) {
        let RelatedListener { relation, dispatcher, .. } = self.listener;
        // The states before and after mostly name the same object. A second add could come after
        // the first has started its run, and cause another.
        let mut seen = HashSet::new();
        for (trigger, states) in &self.changes {
            for reference in (relation.mapper)(states) {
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
    let mut map = move |other, request: fn(_) -> _| {
        let map = || mapper(other).into_iter().map(request).collect();
        catch("a mapper", map).unwrap_or_else(|cause| {
            tracing::warn!(cause, "an event of a stream triggers nothing");
            Vec::new()
        })
    };
    let requests = events.map(move |event| match event {
        Ok(Event::Apply(other) | Event::Delete(other)) => map(other, Request::One),
        Ok(Event::Init) => Vec::new(),
        Ok(Event::InitApply(other)) => map(other, Request::IfFailing),
        Ok(Event::InitDone) => vec![Request::All(Trigger::RelatedList)],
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
            Request::IfFailing(reference) => {
                let object = dispatcher.objects().store().get(&reference);
                let status = object.and_then(|it| dispatcher.queue.status(&ObjectKey::of(&*it)));
                if status.is_some_and(|status| status.failures > 0) {
                    dispatcher.trigger(&reference, &Trigger::Stream);
                }
            }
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
