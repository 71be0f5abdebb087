//! Waiting for an item.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::task::coop;

use super::getters::Getter;
use super::item::Item;
use super::shared::Shared;
use super::sleeper::{Found, Sleeper};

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
        let new_sleeper = || Sleeper::new(shared, Getter::Caller);
        // A call asks for tokio's budget once, and spends it only if it ends in that poll. So any
        // number of calls in one task cost a few polls each.
        let mut budget = None;
        if self.sleeper.is_none() {
            let Poll::Ready(granted) = coop::poll_proceed(cx) else {
                self.sleeper = Some(new_sleeper());
                return Poll::Pending;
            };
            if let Ok(item) = Item::take(shared) {
                // Dropping it would refund the budget.
                std::mem::forget(granted);
                return Poll::Ready(Some(item));
            }
            budget = Some(granted);
        }
        let mut item = None;
        ready!(poll_item(self.sleeper.get_or_insert_with(new_sleeper), shared, cx, &mut item));
        std::mem::forget(budget);
        Poll::Ready(item)
    }
}

/// Leaves the item in `item`. Returning it would send the item of a getter that need not wait
/// through memory too, which is measurably slower.
#[inline(never)]
fn poll_item<K: Clone>(
    sleeper: &mut Sleeper<'_, K>,
    shared: &Arc<Shared<K>>,
    cx: &mut Context<'_>,
    item: &mut Option<Item<K>>,
) -> Poll<()> {
    let found = sleeper.poll(cx, &mut shared.now(), |inner, now| {
        *item = inner.state.start(now).map(|started| Item::new(shared, started));
        item.is_some()
    });
    if ready!(found) == Found::MoreToDo {
        cx.waker().wake_by_ref();
        return Poll::Pending;
    }
    Poll::Ready(())
}
