//! Merges the watches of a source's namespaces, and gathers their lists.

use std::mem;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::{BoxStream, FuturesUnordered, StreamFuture};
use kube::runtime::watcher::{self, Event};

use crate::controller::watch::Events;

/// What reaches the store in one piece. Each `usize` is the index of a watch.
pub enum Step<K> {
    Apply(usize, K),
    Delete(usize, K),
    /// The first has every watch's list, and a later one that of one watch.
    List(Vec<(usize, Vec<Arc<K>>)>),
}

type Numbered<K> = BoxStream<'static, (usize, watcher::Result<Event<K>>)>;

pub struct Steps<K> {
    polled: FuturesUnordered<StreamFuture<Numbered<K>>>,
    /// The watches that wait for the others' first lists. `None` once all have listed.
    held: Option<Vec<Numbered<K>>>,
    /// For each watch, the list that is arriving.
    lists: Vec<Vec<Arc<K>>>,
}

impl<K: Send + 'static> Steps<K> {
    pub fn new(watches: Vec<Events<K>>) -> Self {
        let lists = watches.iter().map(|_| Vec::new()).collect();
        let number = |(index, events): (usize, Events<K>)| {
            events.map(move |event| (index, event)).boxed().into_future()
        };
        let polled = watches.into_iter().enumerate().map(number).collect();
        Self { polled, held: Some(Vec::new()), lists }
    }

    /// `None` for good once any watch has ended. Cancelling loses nothing.
    pub async fn next(&mut self) -> Option<watcher::Result<Step<K>>> {
        loop {
            // A stream that is always ready must not starve the rest of the task.
            tokio::task::coop::consume_budget().await;
            let (next, events) = self.polled.next().await?;
            let Some((index, event)) = next else {
                self.polled.clear();
                return None;
            };
            if let (Ok(Event::InitDone), Some(held)) = (&event, &mut self.held) {
                held.push(events);
                if held.len() < self.lists.len() {
                    continue;
                }
                self.polled
                    .extend(self.held.take().into_iter().flatten().map(StreamExt::into_future));
                return Some(Ok(Step::List(
                    self.lists.iter_mut().map(mem::take).enumerate().collect(),
                )));
            }
            self.polled.push(events.into_future());
            let list = &mut self.lists[index];
            match event {
                Ok(Event::Init) => list.clear(),
                Ok(Event::InitApply(object)) => list.push(Arc::new(object)),
                Ok(Event::InitDone) => return Some(Ok(Step::List(vec![(index, mem::take(list))]))),
                Ok(Event::Apply(object)) => return Some(Ok(Step::Apply(index, object))),
                Ok(Event::Delete(object)) => return Some(Ok(Step::Delete(index, object))),
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
