//! Merges the watches of a source's namespaces, and gathers their lists.

use std::mem;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::{BoxStream, FuturesUnordered, StreamFuture};
use kube::runtime::watcher::{self, Event};

use super::follower::{DatedEvents, ListOrigin};

/// What reaches the store in one piece. Each `usize` is the index of a watch.
pub enum Step<K> {
    Apply(usize, K),
    Delete(usize, K),
    /// The first has every watch's list, and a later one that of one watch.
    Lists(Vec<List<K>>),
}

pub struct List<K> {
    pub watch: usize,
    pub origin: ListOrigin,
    pub objects: Vec<Arc<K>>,
}

type Numbered<K> = BoxStream<'static, (usize, (watcher::Result<Event<K>>, ListOrigin))>;

pub struct Steps<K> {
    polled: FuturesUnordered<StreamFuture<Numbered<K>>>,
    /// The watches that wait for the others' first lists, each with its own. `None` once all have listed.
    held: Option<Vec<(Numbered<K>, List<K>)>>,
    /// For each watch, the list that is arriving.
    arriving: Vec<Vec<Arc<K>>>,
}

impl<K: Send + 'static> Steps<K> {
    pub fn new(watches: Vec<DatedEvents<K>>) -> Self {
        let arriving = watches.iter().map(|_| Vec::new()).collect();
        let number = |(index, events): (usize, DatedEvents<K>)| {
            events.map(move |event| (index, event)).boxed().into_future()
        };
        let polled = watches.into_iter().enumerate().map(number).collect();
        Self { polled, held: Some(Vec::new()), arriving }
    }

    /// `None` for good once any watch has ended. Each listed object goes through `keep`. Cancelling
    /// loses nothing.
    pub async fn next(&mut self, keep: impl Fn(K) -> Arc<K>) -> Option<watcher::Result<Step<K>>> {
        loop {
            // A stream that is always ready must not starve the rest of the task.
            tokio::task::coop::consume_budget().await;
            let (next, events) = self.polled.next().await?;
            let Some((watch, (event, origin))) = next else {
                self.polled.clear();
                return None;
            };
            let step = match event {
                Ok(Event::Init) => {
                    self.arriving[watch].clear();
                    None
                }
                Ok(Event::InitApply(object)) => {
                    self.arriving[watch].push(keep(object));
                    None
                }
                Ok(Event::InitDone) => {
                    let list =
                        List { watch, origin, objects: mem::take(&mut self.arriving[watch]) };
                    match self.end_list(events, list) {
                        Some(lists) => return Some(Ok(Step::Lists(lists))),
                        None => continue,
                    }
                }
                Ok(Event::Apply(object)) => Some(Ok(Step::Apply(watch, object))),
                Ok(Event::Delete(object)) => Some(Ok(Step::Delete(watch, object))),
                Err(error) => Some(Err(error)),
            };
            self.polled.push(events.into_future());
            if step.is_some() {
                return step;
            }
        }
    }

    /// Returns the lists that can go into the store now.
    fn end_list(&mut self, events: Numbered<K>, list: List<K>) -> Option<Vec<List<K>>> {
        let mut ended = match &mut self.held {
            None => vec![(events, list)],
            Some(held) => {
                held.push((events, list));
                self.held.take_if(|held| held.len() == self.arriving.len())?
            }
        };
        ended.sort_by_key(|(_, list)| list.watch);
        let resume = |(events, list): (Numbered<K>, _)| {
            self.polled.push(events.into_future());
            list
        };
        Some(ended.into_iter().map(resume).collect())
    }
}
