//! Merges the watches of a source's namespaces, and gathers their lists.
//!
//! The first lists reach the store together, so that it is whole when it first counts as filled.
//! Only a watch that is out of reach is left behind.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::{BoxStream, FuturesUnordered, StreamFuture};
use kube::runtime::watcher::{self, Event};

use super::change::Item;
use super::follower::{EventsWithOrigin, ListOrigin};
use super::status::FeedStatus;
use crate::controller::watch::{Moment, Unreadable};

/// What reaches the store in one piece. Each `usize` is the index of a watch.
pub enum Step<K> {
    Apply(usize, Item<K>),
    Delete(usize, Item<K>),
    /// The first has the list of every watch within reach, and a later one that of one watch.
    Lists(Vec<List<K>>),
    Failure(usize, watcher::Error),
}

pub struct List<K> {
    pub watch: usize,
    pub origin: ListOrigin,
    pub items: Vec<Item<K>>,
}

type Numbered<K> = BoxStream<'static, (usize, (watcher::Result<Event<K>>, ListOrigin))>;

pub struct Steps<K> {
    status: Arc<FeedStatus>,
    began: Moment,
    polled: FuturesUnordered<StreamFuture<Numbered<K>>>,
    /// The watches that wait for the others' first lists, each with its own.
    held: Vec<(Numbered<K>, List<K>)>,
    /// The watches whose first list has yet to end.
    awaited: BTreeSet<usize>,
    /// For each watch, the list that is arriving.
    arriving: Vec<Option<Vec<Item<K>>>>,
}

impl<K: Send + 'static> Steps<K> {
    /// `began` is from before any of the watches was started.
    pub fn new(status: Arc<FeedStatus>, began: Moment, watches: Vec<EventsWithOrigin<K>>) -> Self {
        let arriving = watches.iter().map(|_| None).collect();
        let awaited = (0..watches.len()).collect();
        let number = |(index, events): (usize, EventsWithOrigin<K>)| {
            events.map(move |event| (index, event)).boxed().into_future()
        };
        let polled = watches.into_iter().enumerate().map(number).collect();
        Self { status, began, polled, held: Vec::new(), awaited, arriving }
    }

    /// `None` for good once any watch has ended. Each listed object goes through `keep`. Cancelling
    /// loses nothing.
    pub async fn next(&mut self, keep: impl Fn(K) -> Arc<K>) -> Option<Step<K>> {
        loop {
            // A stream that is always ready must not starve the rest of the task.
            tokio::task::coop::consume_budget().await;
            let awaited = &self.awaited;
            let none_in_reach = self.status.until(|status| {
                awaited.iter().all(|watch| status.watches[*watch].is_out_of_reach())
            });
            let (next, events) = tokio::select! {
                biased;
                () = none_in_reach, if !self.held.is_empty() => return Some(self.release_lists()),
                next = self.polled.next() => next?,
            };
            let Some((watch, (event, origin))) = next else {
                self.polled.clear();
                return None;
            };
            let arriving = &mut self.arriving[watch];
            let step = match event.map_err(Unreadable::from_error) {
                Ok(Event::Init) => {
                    *arriving = Some(Vec::new());
                    None
                }
                Ok(Event::InitApply(object)) => {
                    arriving.get_or_insert_default().push(Ok(keep(object)));
                    None
                }
                Ok(Event::InitDone) => {
                    let items = arriving.take().unwrap_or_default();
                    self.held.push((events, List { watch, origin, items }));
                    self.awaited.remove(&watch);
                    continue;
                }
                Ok(Event::Apply(object)) => Some(Step::Apply(watch, Ok(Arc::new(object)))),
                Ok(Event::Delete(object)) => Some(Step::Delete(watch, Ok(Arc::new(object)))),
                Err(Ok(unreadable)) => match arriving {
                    Some(items) => {
                        items.push(Err(unreadable.into()));
                        None
                    }
                    None if unreadable.is_deleted => {
                        Some(Step::Delete(watch, Err(unreadable.into())))
                    }
                    None => Some(Step::Apply(watch, Err(unreadable.into()))),
                },
                Err(Err(error)) => Some(Step::Failure(watch, error)),
            };
            self.polled.push(events.into_future());
            if step.is_some() {
                return step;
            }
        }
    }

    fn release_lists(&mut self) -> Step<K> {
        for watch in mem::take(&mut self.awaited) {
            self.status.watches[watch].progress.leave_behind(self.began);
        }
        let mut ended = mem::take(&mut self.held);
        ended.sort_by_key(|(_, list)| list.watch);
        let resume = |(events, list): (Numbered<K>, _)| {
            self.polled.push(events.into_future());
            list
        };
        Step::Lists(ended.into_iter().map(resume).collect())
    }
}
