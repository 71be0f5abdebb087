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

use super::dispatch::Dispatcher;
use super::object::Object;
use super::sleep::sleep;
use super::source::{Interest, RelatedChange, Source};
use super::watch::WatchErrors;

pub(super) enum Trigger<K: Object> {
    One(ObjectRef<K>),
    All,
}

/// Subscribes a controller to a source of related objects. The future drives that source's watch.
pub(super) type Related<K> = Box<dyn FnOnce(Arc<Dispatcher<K>>) -> BoxFuture<'static, ()> + Send>;

pub(super) fn from_source<K: Object, Other: Object, I: IntoIterator<Item = ObjectRef<K>>>(
    errors: WatchErrors,
    Source { feed, filter, .. }: Source<Other>,
    mapper: impl Fn(&Other) -> I + Send + Sync + 'static,
) -> Related<K> {
    let ignores_backoff = filter.ignores_backoff;
    Box::new(move |dispatcher| {
        let trigger =
            Box::new(move |RelatedChange { states, may_hide_others }: RelatedChange<Other>| {
                // The states before and after mostly name the same object. A second add could come after
                // the first has started its run, and cause another.
                let references = states.iter().flat_map(|other| mapper(other));
                let mut seen = HashSet::new();
                for reference in references.filter(|it| seen.insert(it.clone())) {
                    dispatcher.trigger(&reference, ignores_backoff);
                }
                if may_hide_others {
                    dispatcher.trigger_all();
                }
            });
        let subscription = feed.subscribe(Interest::Related { filter, trigger }, errors);
        async move { subscription.drive().await }.boxed()
    })
}

/// The triggers from a watch of a related kind.
pub(super) fn from_watch<K: Object, Other, I: IntoIterator<Item = ObjectRef<K>>>(
    errors: WatchErrors,
    events: impl Stream<Item = watcher::Result<Event<Other>>> + Send + 'static,
    mut mapper: impl FnMut(Other) -> I + Send + 'static,
) -> BoxStream<'static, Trigger<K>> {
    let triggers = events.map(move |event| match event {
        Ok(Event::Apply(other) | Event::Delete(other)) => {
            mapper(other).into_iter().map(Trigger::One).collect()
        }
        Ok(Event::InitDone) => vec![Trigger::All],
        Ok(Event::Init | Event::InitApply(_)) => Vec::new(),
        Err(error) => {
            errors.report(&error);
            Vec::new()
        }
    });
    triggers.flat_map(stream::iter).boxed()
}

pub(super) async fn follow<K: Object>(
    dispatcher: &Dispatcher<K>,
    triggers: Vec<BoxStream<'static, Trigger<K>>>,
) {
    let mut triggers = stream::select_all(triggers);
    while let Some(trigger) = triggers.next().await {
        match trigger {
            Trigger::One(reference) => dispatcher.trigger(&reference, false),
            Trigger::All => dispatcher.trigger_all(),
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
