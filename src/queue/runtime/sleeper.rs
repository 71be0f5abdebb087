//! One getter's sleep until there is a key to take.

use std::convert::identity;
use std::task::{Context, Poll, ready};

use super::getters::Getter;
use super::shared::{Inner, Shared};
use crate::collections::wait_list::WaiterId;
use crate::queue::state::{Now, Outlook};
use crate::time::{Alarm, Tick};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Found {
    Key,
    /// It has taken no key, but must not sleep. It should yield, and look again.
    MoreToDo,
    /// Nothing will be handed out again.
    End,
}

pub(super) struct Sleeper<'a, K> {
    shared: &'a Shared<K>,
    getter: Getter,
    /// Kept after being woken, until the wake-up has been used or passed on.
    id: Option<WaiterId>,
    alarm: Alarm,
    has_deadline: bool,
}

impl<'a, K> Sleeper<'a, K> {
    #[inline]
    pub(super) fn new(shared: &'a Shared<K>, getter: Getter) -> Self {
        Self { shared, getter, id: None, alarm: Alarm::default(), has_deadline: false }
    }

    /// Whether the queue was waiting for a time when this went to sleep.
    pub(super) fn has_deadline(&self) -> bool {
        self.has_deadline
    }

    /// `take` runs under the mutex, and says whether it has begun a run. It must leave that run with a guard,
    /// since a waker may panic before this returns.
    #[inline]
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        now: &mut Now<'_>,
        mut take: impl FnMut(&mut Inner<K>, &mut Now<'_>) -> bool,
    ) -> Poll<Found> {
        loop {
            let (mut waker, mut stale_waker) = (Some(cx.waker().clone()), None);
            let mut alarm = Tick::NEVER;
            let step = |inner: &mut Inner<K>, now: &mut Now<'_>| {
                let is_new = self.id.is_none();
                stale_waker = self.id.take().and_then(|id| inner.getters.leave(id));
                if take(inner, now) {
                    return Some(Found::Key);
                }
                let deadline = match inner.state.outlook(now) {
                    Outlook::Take => return Some(Found::MoreToDo),
                    Outlook::Exhausted => return Some(Found::End),
                    Outlook::SleepUntil(deadline) => deadline,
                };
                self.has_deadline = deadline != Tick::NEVER;
                let (id, waker) = (&mut self.id, waker.take().expect("just cloned"));
                let joined = inner.getters.join(self.getter, waker, deadline, is_new);
                (*id, alarm, inner.is_attended) = (Some(joined.0), joined.1, true);
                None
            };
            if let Some(found) = self.shared.quick_step(now, |_| false, step, identity) {
                // Dropping a waker may panic, so all go while the guard can still give its key back.
                drop((waker, stale_waker, std::mem::take(&mut self.alarm)));
                return Poll::Ready(found);
            }
            ready!(self.alarm.poll_until(&self.shared.clock, alarm, cx));
            now.forget();
        }
    }
}

impl<K> Drop for Sleeper<'_, K> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.shared.step(|inner, _| inner.getters.leave(id));
        }
    }
}
