//! One watch behind the user's wrappers: records when each of its lists began, and starts it again
//! on request.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use kube::runtime::watcher::{self, Event};
use parking_lot::Mutex;

use crate::controller::watch::{Events, Moment, WatchState};

/// Events, each with the origin of the latest list.
pub type EventsWithOrigin<K> = BoxStream<'static, (watcher::Result<Event<K>>, ListOrigin)>;

#[derive(Clone, Copy, Default)]
pub struct ListOrigin {
    /// The list shows all that was written before this.
    pub began: Moment,
    /// The watch was given up for being behind. It did not break.
    pub was_requested: bool,
}

/// Nothing is known of how fresh the lists of a user's stream are.
pub fn without_origin<K: Send + 'static>(events: Events<K>) -> EventsWithOrigin<K> {
    events.map(|event| (event, ListOrigin::default())).boxed()
}

/// The events of the watch that `open` starts, as `wrap` leaves them.
///
/// A relist on request also calls `wrap` again, because it may be the wrapper that is behind.
pub fn follow<K: Send + 'static>(
    state: Arc<WatchState>,
    open: impl Fn() -> Events<K> + Send + 'static,
    wrap: impl Fn(Events<K>) -> Events<K> + Send + 'static,
) -> EventsWithOrigin<K> {
    let start = move |was_requested| {
        let (origin, starts) =
            (ListOrigin { began: Moment::now(), was_requested }, ListStarts::default());
        let events = wrap(record_list_starts(open(), starts.clone()).boxed());
        Follower { events, starts, origin, is_listing: true }
    };
    let next = |(mut follower, start, state): (Follower<K>, _, Arc<WatchState>)| async move {
        let start: Box<dyn Fn(bool) -> Follower<K> + Send> = start;
        loop {
            // A list that is under way ends first, or a stream of requests would starve them all.
            let may_restart = !follower.is_listing;
            tokio::select! {
                biased;
                () = state.progress.until_relist_wanted(), if may_restart => follower = start(true),
                next = follower.next() => return Some((next?, (follower, start, state))),
            }
        }
    };
    stream::unfold((start(false), Box::new(start) as _, state), next).boxed()
}

/// When each list began whose end has yet to come out of the wrappers, oldest first.
type ListStarts = Arc<Mutex<VecDeque<Moment>>>;

struct Follower<K> {
    events: Events<K>,
    starts: ListStarts,
    origin: ListOrigin,
    is_listing: bool,
}

impl<K> Follower<K> {
    async fn next(&mut self) -> Option<(watcher::Result<Event<K>>, ListOrigin)> {
        let event = self.events.next().await?;
        match event {
            Ok(Event::Init) => {
                self.origin.was_requested &= self.is_listing;
                self.is_listing = true;
            }
            Ok(Event::InitDone) => {
                self.origin.began = self.starts.lock().pop_front().unwrap_or(self.origin.began);
                self.is_listing = false;
            }
            _ => {}
        }
        Some((event, self.origin))
    }
}

/// The request for a list is sent no sooner than its `Init` is asked for.
fn record_list_starts<K>(
    events: Events<K>,
    starts: ListStarts,
) -> impl Stream<Item = watcher::Result<Event<K>>> {
    let next = |(mut events, starts, mut began): (Events<K>, ListStarts, Moment)| async move {
        let asked = Moment::now();
        let event = events.next().await?;
        match event {
            Ok(Event::Init) => began = asked,
            Ok(Event::InitDone) => starts.lock().push_back(began),
            _ => {}
        }
        Some((event, (events, starts, began)))
    };
    stream::unfold((events, starts, Moment::default()), next)
}
