//! Sources of work besides the watch of the objects themselves.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, Stream, StreamExt};
use kube::Resource;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::{self, Event};
use tokio::task::coop::consume_budget;

use super::hand_over::revision_of;
use super::source::{Interest, Source};
use super::tracker::Tracker;
use super::watch::{Events, WatchErrors, WatchState};
use super::{Object, sleep};

pub(super) enum Trigger<K: Object> {
    One(ObjectRef<K>),
    All,
}

/// Subscribes a controller to a source of related objects. The future drives that source's watch.
pub(super) type Related<K> = Box<dyn FnOnce(Arc<Tracker<K>>) -> BoxFuture<'static, ()> + Send>;

pub(super) fn from_source<K: Object, Other: Object, I: IntoIterator<Item = ObjectRef<K>>>(
    errors: WatchErrors,
    Source { feed, filter }: Source<Other>,
    mapper: impl Fn(&Other) -> I + Send + Sync + 'static,
) -> Related<K> {
    let ignores_backoff = filter.ignores_backoff;
    Box::new(move |tracker| {
        let trigger = Box::new(move |states: &[Arc<Other>]| {
            // The states before and after mostly name the same object. A second add could come after
            // the first has started its run, and cause another.
            let references = states.iter().flat_map(|other| mapper(other));
            let mut seen = HashSet::new();
            for reference in references.filter(|it| seen.insert(it.clone())) {
                tracker.trigger(&reference, ignores_backoff);
            }
        });
        let subscription = feed.subscribe(Interest::Related { filter, trigger }, errors);
        async move { subscription.drive().await }.boxed()
    })
}

/// Counts an event as shown once the next is asked for, and so its triggers have been dealt with.
pub(super) fn with_progress<Other: Resource + Send + 'static>(
    events: Events<Other>,
    watch: Arc<WatchState>,
) -> Events<Other> {
    let next = |(mut events, watch, shown): (Events<Other>, Arc<WatchState>, u64)| async move {
        watch.progress.reach(shown);
        let event = events.next().await?;
        let revision = match &event {
            Ok(Event::Apply(it) | Event::Delete(it) | Event::InitApply(it)) => revision_of(it),
            _ => None,
        };
        Some((event, (events, watch, revision.unwrap_or_default())))
    };
    stream::unfold((events, watch, 0), next).boxed()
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
    tracker: &Tracker<K>,
    triggers: Vec<BoxStream<'static, Trigger<K>>>,
) {
    let mut triggers = stream::select_all(triggers);
    while let Some(trigger) = triggers.next().await {
        match trigger {
            Trigger::One(reference) => tracker.trigger(&reference, false),
            Trigger::All => tracker.trigger_all(),
        }
        // A stream that is always ready must not starve the rest of the task.
        consume_budget().await;
    }
}

pub(super) async fn resync<K: Object>(tracker: &Tracker<K>, period: Option<Duration>) {
    let Some(period) = period else { return };
    loop {
        sleep(period).await;
        tracker.queue.add_spread(tracker.keys_to_reconcile(), period);
    }
}
