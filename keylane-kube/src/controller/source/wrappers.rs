//! Passes a watch's events through the wrappers of the user's, and outlives their panics.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::{StreamExt, stream};
use kube::Resource;
use kube::api::ObjectMeta;
use kube::runtime::watcher::{self, Event};
use parking_lot::Mutex;

use crate::controller::object::slim_metadata;
use crate::controller::watch::{Events, Unreadable};
use crate::panics::catch;

pub type Wrapper<K> = Box<dyn FnMut(Events<K>) -> Events<K> + Send>;

/// Innermost first.
pub struct Wrappers<K>(Mutex<Vec<Wrapper<K>>>);

/// The events before the wrappers.
struct Input<K> {
    events: Events<K>,
    /// The metadata of the object that they took last, and whether that was its delete.
    latest: Option<(ObjectMeta, bool)>,
}

impl<K: Resource + Send + 'static> Wrappers<K> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn add(&self, wrapper: Wrapper<K>) {
        self.0.lock().push(wrapper);
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// A panic is put down to the object that the wrappers took last, which then counts as
    /// unreadable.
    ///
    /// They are polled on, so that nothing which they hold is lost. One that cannot go on after a
    /// panic shows that with a second, and is made anew.
    pub fn wrap(self: &Arc<Self>, events: Events<K>) -> Events<K> {
        if self.is_empty() {
            return events;
        }
        let (wrappers, input) =
            (self.clone(), Arc::new(Mutex::new(Input { events, latest: None })));
        let (mut output, mut has_panicked) = (wrappers.around(&input), false);
        let poll = move |cx: &mut Context<'_>| loop {
            let cause = match catch("a wrapper of its source", || output.poll_next_unpin(cx)) {
                Ok(polled) => return polled,
                Err(cause) => cause,
            };
            let latest = input.lock().latest.take();
            if let Some((meta, is_deleted)) = latest {
                has_panicked = true;
                return Poll::Ready(Some(Err(Unreadable::new(meta, cause).into_error(is_deleted))));
            }
            assert!(std::mem::take(&mut has_panicked), "{cause}");
            output = wrappers.around(&input);
        };
        stream::poll_fn(poll).boxed()
    }

    fn around(&self, input: &Arc<Mutex<Input<K>>>) -> Events<K> {
        let input = input.clone();
        let events = stream::poll_fn(move |cx| input.lock().poll_next(cx)).boxed();
        self.0.lock().iter_mut().fold(events, |events, wrap| wrap(events))
    }
}

impl<K: Resource> Input<K> {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<watcher::Result<Event<K>>>> {
        let event = ready!(self.events.poll_next_unpin(cx));
        self.latest = match &event {
            Some(Ok(Event::Apply(it) | Event::InitApply(it))) => {
                Some((essentials(it.meta()), false))
            }
            Some(Ok(Event::Delete(it))) => Some((essentials(it.meta()), true)),
            _ => None,
        };
        Poll::Ready(event)
    }
}

/// What is needed to set an object aside. This is copied for every event, so it is kept small.
fn essentials(meta: &ObjectMeta) -> ObjectMeta {
    ObjectMeta {
        finalizers: meta.finalizers.clone(),
        owner_references: meta.owner_references.clone(),
        ..slim_metadata(meta)
    }
}
