//! A key that has been handed out.

use std::fmt;
use std::hash::Hash;
use std::panic::Location;
use std::sync::Arc;

use super::driver::step_item_aside;
use super::guard::RunGuard;
use super::shared::Shared;
use crate::KeyedNotify;
use crate::context::{Queue, RunLink};
use crate::queue::action::Action;
use crate::queue::state::{Started, State};
use crate::queue::superseded;

/// A key that is being worked on, from [`WorkQueue::get`](crate::WorkQueue::get).
///
/// While it exists, the key is not handed out again, and takes up one of the queue's concurrency.
/// Dropping it unfinished counts as [`Action::retry`].
#[must_use = "dropping an item unfinished counts as a failure"]
pub struct Item<K> {
    pub(super) guard: RunGuard<K>,
    pub(super) key: K,
}

impl<K: Clone> Item<K> {
    /// The error says whether the queue is behind with its timers, so that another try may succeed.
    #[inline(always)]
    pub(crate) fn take(shared: &Arc<Shared<K>>) -> Result<Self, bool> {
        shared.quick_step(
            &mut shared.now(),
            State::can_start_untimed,
            #[inline(always)]
            |inner, now| inner.state.start(now).ok_or(inner.state.is_behind()),
            |started| started.map(|started| Self::new(shared, started)),
        )
    }
}

impl<K> Item<K> {
    #[inline]
    pub(super) fn new(shared: &Arc<Shared<K>>, started: Started<K>) -> Self {
        let Started { key, run, failures } = started;
        Self { guard: RunGuard::new(shared, run, failures), key }
    }

    /// The key to work on.
    pub fn key(&self) -> &K {
        &self.key
    }

    /// How many times the key has failed since it last succeeded.
    pub fn failures(&self) -> u32 {
        self.guard.failures
    }
}

impl<K: Send + 'static> Item<K> {
    /// Awaits `future`, and lends this item's worker to other keys while it is pending. `future` is
    /// polled only while the item has a worker. See [`step_aside`](crate::step_aside). To wait for
    /// several things at once, put the `join` inside.
    ///
    /// The queue does not poll an item's holder, so only inside this do a throttle and a limit see the
    /// item's priority and tenant, and its queue's pause.
    ///
    /// Unlike a handler, an item is not cancelled by a shutdown. Select on
    /// [`closed`](crate::WorkQueue::closed) inside `future` for that.
    ///
    /// # Cancel safety
    ///
    /// If this is dropped while it waits, the item counts against the concurrency again at once, even
    /// if that is more than it allows. So put a timeout inside it, not around it.
    ///
    /// Once `future` has woken it, a worker is kept for it until it is polled or dropped, as a
    /// semaphore keeps a permit. So go on polling it while you wait in `get`.
    #[track_caller]
    pub fn step_aside<F: IntoFuture>(&mut self, future: F) -> impl Future<Output = F::Output> {
        let at = Location::caller();
        step_item_aside(&self.guard.shared, self.guard.run(), at, future.into_future())
    }

    /// Has this item's key added again whenever `key` is notified. See [`KeyedNotify::depend_on`].
    pub fn depend_on<D>(&self, changes: &KeyedNotify<D>, key: D)
    where
        D: Hash + Eq + Clone + fmt::Debug + Send + 'static,
    {
        changes.add_dependent(&self.link(), key);
    }

    /// Ends once a new intent has made this item out of date. See [`superseded`](crate::superseded).
    pub fn superseded(&self) -> impl Future<Output = ()> + Send + Unpin + 'static + use<K> {
        superseded::of_run(Some(self.link()))
    }

    fn link(&self) -> RunLink {
        self.guard.shared.clone().link(self.guard.run())
    }

    /// Ends the run, and says what happens to the key next.
    ///
    /// # Panics
    ///
    /// For an [`Action::wait_for`] of anything but a ticket outside a tokio runtime, which has nowhere
    /// to poll the future. The key is not lost: its wait counts as ended.
    #[inline(always)]
    #[track_caller]
    pub fn finish(mut self, action: Action) {
        self.guard.finish(action);
    }
}

impl<K: fmt::Debug> fmt::Debug for Item<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Item").field("key", &self.key).field("failures", &self.failures()).finish()
    }
}
