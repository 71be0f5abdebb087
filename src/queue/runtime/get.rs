//! Waiting for an item.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::task::coop;

use super::item::Item;
use super::shared::Shared;
use crate::collections::wait_list::WaiterId;
use crate::queue::state::Outlook;
use crate::time::{Alarm, Tick};

/// The next item, or `None` once the queue is exhausted.
pub(crate) struct Get<'a, K> {
    shared: &'a Arc<Shared<K>>,
    /// A getter that need not wait clones no waker, and has nothing to clean up.
    sleeper: Option<Sleeper<'a, K>>,
}

impl<'a, K> Get<'a, K> {
    #[inline]
    pub(crate) fn new(shared: &'a Arc<Shared<K>>) -> Self {
        Self { shared, sleeper: None }
    }
}

impl<K: Clone> Future for Get<'_, K> {
    type Output = Option<Item<K>>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Item<K>>> {
        let shared = self.shared;
        let new_sleeper = || Sleeper { shared, place: None, alarm: Alarm::default() };
        // A call asks for tokio's budget once, and spends it only if it ends in that poll. So any
        // number of calls in one task cost a few polls each.
        let mut budget = None;
        if self.sleeper.is_none() {
            let Poll::Ready(granted) = coop::poll_proceed(cx) else {
                self.sleeper = Some(new_sleeper());
                return Poll::Pending;
            };
            if let Some(item) = Item::take(shared) {
                // Dropping it would refund the budget.
                std::mem::forget(granted);
                return Poll::Ready(Some(item));
            }
            budget = Some(granted);
        }
        let mut item = None;
        ready!(self.sleeper.get_or_insert_with(new_sleeper).poll(cx, &mut item));
        std::mem::forget(budget);
        Poll::Ready(item)
    }
}

struct Sleeper<'a, K> {
    shared: &'a Arc<Shared<K>>,
    /// Kept after being woken, until the wake-up has been used or passed on.
    place: Option<WaiterId>,
    alarm: Alarm,
}

impl<K: Clone> Sleeper<'_, K> {
    /// Leaves the item in `item`. Returning it would send the item of a getter that need not wait
    /// through memory too, which is measurably slower.
    #[inline(never)]
    fn poll(&mut self, cx: &mut Context<'_>, item: &mut Option<Item<K>>) -> Poll<()> {
        loop {
            let (mut waker, mut stale_waker) = (Some(cx.waker().clone()), None);
            let mut alarm = Tick::NEVER;
            self.shared.step(|inner, now| {
                let is_new = self.place.is_none();
                stale_waker = self.place.take().and_then(|id| inner.getters.leave(id));
                *item = inner.state.start(now).map(|started| Item::new(self.shared, started));
                if let (None, Outlook::SleepUntil(deadline)) = (&*item, inner.state.outlook(now)) {
                    let id;
                    (id, alarm) =
                        inner.getters.join(waker.take().expect("just cloned"), deadline, is_new);
                    (self.place, inner.is_attended) = (Some(id), true);
                }
            });
            if self.place.is_none() {
                // Dropping a waker may panic, so all go while the item can still give its key back.
                drop((waker, stale_waker, std::mem::take(&mut self.alarm)));
                return Poll::Ready(());
            }
            ready!(self.alarm.poll_until(&self.shared.clock, alarm, cx));
        }
    }
}

impl<K> Drop for Sleeper<'_, K> {
    fn drop(&mut self) {
        if let Some(id) = self.place {
            self.shared.step(|inner, _| inner.getters.leave(id));
        }
    }
}
