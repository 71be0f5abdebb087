//! A FIFO of waiters, and wakers that are woken after a mutex is released.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::task::Waker;

use crate::collections::shrink::smaller_capacity;

/// Identifies a waiter in one [`WaitList`]. Ids are ordered by arrival and never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct WaiterId(NonZeroU64);

impl WaiterId {
    pub(crate) const MIN: Self = Self(NonZeroU64::MIN);

    #[inline]
    pub(crate) fn get(self) -> u64 {
        self.0.get()
    }

    #[inline]
    pub(crate) fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

/// A first-in, first-out queue that a waiter may leave at any time.
///
/// A waiter that leaves from the middle leaves a gap, so that nobody has to move. Invariants: ids
/// rise from front to back, the front is no gap, and gaps never outnumber waiters.
#[derive(Debug)]
pub(crate) struct WaitList<T> {
    slots: VecDeque<(WaiterId, Option<T>)>,
    len: usize,
    next_id: WaiterId,
}

impl<T> Default for WaitList<T> {
    fn default() -> Self {
        Self { slots: VecDeque::new(), len: 0, next_id: WaiterId::MIN }
    }
}

impl<T> WaitList<T> {
    /// An id in the order of arrival, for somebody who does not join.
    pub(crate) fn skip_id(&mut self) -> WaiterId {
        let id = self.next_id;
        self.next_id = id.next();
        id
    }

    /// Later than every id that has been given out.
    pub(crate) fn unused_id(&self) -> WaiterId {
        self.next_id
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn push_back(&mut self, waiter: T) -> WaiterId {
        let id = self.skip_id();
        self.slots.push_back((id, Some(waiter)));
        self.len += 1;
        id
    }

    pub(crate) fn front(&self) -> Option<(WaiterId, &T)> {
        let (id, waiter) = self.slots.front()?;
        Some((*id, waiter.as_ref()?))
    }

    #[inline]
    pub(crate) fn pop_front(&mut self) -> Option<T> {
        let (_, waiter) = self.slots.pop_front()?;
        self.after_removal();
        waiter
    }

    pub(crate) fn pop_back(&mut self) -> Option<(WaiterId, T)> {
        let mut slots = std::iter::from_fn(|| self.slots.pop_back());
        let last = slots.find_map(|(id, waiter)| Some((id, waiter?)))?;
        self.after_removal();
        Some(last)
    }

    /// `None` once the waiter has left the list.
    pub(crate) fn get_mut(&mut self, id: WaiterId) -> Option<&mut T> {
        let position = self.position(id)?;
        self.slots[position].1.as_mut()
    }

    /// `None` if the waiter had already left the list.
    pub(crate) fn remove(&mut self, id: WaiterId) -> Option<T> {
        let position = self.position(id)?;
        let waiter = self.slots[position].1.take()?;
        self.after_removal();
        Some(waiter)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().filter_map(|(_, waiter)| waiter.as_ref())
    }

    pub(crate) fn into_waiters(self) -> impl Iterator<Item = T> {
        self.slots.into_iter().filter_map(|(_, waiter)| waiter)
    }

    fn position(&self, id: WaiterId) -> Option<usize> {
        // Ids are consecutive until gaps are closed, so the first guess is nearly always right.
        let guess = usize::try_from(id.0.get().checked_sub(self.slots.front()?.0.0.get())?).ok();
        guess
            .filter(|&guess| self.slots.get(guess).is_some_and(|slot| slot.0 == id))
            .or_else(|| self.slots.binary_search_by_key(&id, |slot| slot.0).ok())
    }

    /// Restores the invariants after a waiter has left.
    #[inline]
    fn after_removal(&mut self) {
        self.len -= 1;
        if self.slots.len() > self.len {
            self.close_gaps();
        }
        if let Some(capacity) = smaller_capacity(self.slots.len(), self.slots.capacity()) {
            self.slots.shrink_to(capacity);
        }
    }

    fn close_gaps(&mut self) {
        while self.slots.front().is_some_and(|slot| slot.1.is_none()) {
            self.slots.pop_front();
        }
        if self.slots.len() > 2 * self.len {
            self.slots.retain(|slot| slot.1.is_some());
        }
    }
}

/// Wakers gathered under a mutex, and woken when this is dropped.
///
/// Declare it before the mutex guard, so that it is dropped after it: a waker is user code, and
/// may call back. If one of them panics, the others are still woken.
#[derive(Debug, Default)]
pub(crate) struct Wakeups {
    /// One waker is the common case, and needs no allocation.
    first: Option<WakeOnDrop>,
    rest: Vec<WakeOnDrop>,
}

impl Wakeups {
    #[inline]
    pub(crate) fn push(&mut self, waker: Waker) {
        let waker = WakeOnDrop(Some(waker));
        match self.first {
            None => self.first = Some(waker),
            Some(_) => self.rest.push(waker),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// Adds `count` wakers with at most one allocation.
    pub(crate) fn extend(&mut self, count: usize, wakers: impl Iterator<Item = Waker>) {
        self.rest.reserve(count.saturating_sub(1));
        wakers.for_each(|waker| self.push(waker));
    }
}

#[derive(Debug)]
struct WakeOnDrop(Option<Waker>);

impl Drop for WakeOnDrop {
    #[inline]
    fn drop(&mut self) {
        if let Some(waker) = self.0.take() {
            waker.wake();
        }
    }
}
