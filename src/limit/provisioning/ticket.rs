//! A key's place in line, as a future.

use std::fmt;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::names::Reservation;
use super::waiter::Waiter;
use crate::collections::wait_list::WaiterId;
use crate::context;

/// A key's place in line, from a refused [`admit`](crate::ProvisioningLimit::admit).
///
/// It resolves when the key should ask again: a slot has been set aside for it, or it was released
/// or adopted. It borrows nothing, so a queue handler can return it in `Action::wait_for`.
///
/// # In a queue
///
/// No slot is kept for a parked key that cannot run. While its group is full, its queue is paused
/// or it backs off after a failed run, the slot goes to the next waiter and the key keeps its
/// place. A run that fails before it asks again costs the key no place either.
///
/// # Cancel safety
///
/// The key keeps its place for as long as one of its tickets or [`Turn`]s lives, polled or not.
/// Once all are dropped it leaves the line, and a slot that it had not claimed passes on.
///
/// # Panics
///
/// Polling a ticket that has already resolved panics.
#[must_use = "the key loses its place in line once all its tickets are dropped"]
pub struct Ticket<K> {
    /// `None` once it has moved into the turn.
    reservation: Option<Reservation<K>>,
    /// Where this ticket's waker is, among those of its key.
    waker: Option<WaiterId>,
}

/// What a [`Ticket`] resolves to. Keep it until the key has asked again.
///
/// It keeps the slot that was set aside for the key from passing on. Once the key holds the slot,
/// dropping the turn does nothing.
#[must_use = "the slot passes on if the turn is dropped before its key asks again"]
pub struct Turn<K> {
    _reservation: Reservation<K>,
}

impl<K> Ticket<K> {
    pub(super) fn new(reservation: Reservation<K>) -> Self {
        Self { reservation: Some(reservation), waker: None }
    }

    /// Says whether the key is still in line, and if so has `cx` woken when it no longer is.
    fn stay(&mut self, cx: &Context<'_>) -> bool {
        let reservation =
            self.reservation.as_ref().expect("a ticket was polled after it had resolved");
        if let Some(link) = context::run_link().filter(|link| link.status().has_run_ended()) {
            reservation.park(link);
        }
        let mut waker = cx.waker().clone();
        let mut slots = reservation.names.slots.lock();
        let Some(Waiter::Key(wakers)) = slots.waiter(reservation.place) else {
            return false;
        };
        match self.waker.and_then(|id| wakers.get_mut(id)) {
            Some(stored) => mem::swap(stored, &mut waker),
            None => self.waker = Some(wakers.push_back(waker)),
        }
        true
    }
}

impl<K> Future for Ticket<K> {
    type Output = Turn<K>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Turn<K>> {
        let line = self.reservation.as_ref().map(|it| it.names.slots.blocker(it.place, true));
        let line = || line.expect("a ticket was polled after it had resolved");
        let poll =
            |cx: &mut Context<'_>| if self.stay(cx) { Poll::Pending } else { Poll::Ready(()) };
        let waits = context::poll_wait(cx, line, poll).is_pending();
        let reservation = self.reservation.take_if(|_| !waits);
        reservation
            .map_or(Poll::Pending, |reservation| Poll::Ready(Turn { _reservation: reservation }))
    }
}

impl<K> Drop for Ticket<K> {
    fn drop(&mut self) {
        let (Some(reservation), Some(id)) = (&self.reservation, self.waker) else { return };
        let _waker;
        let mut slots = reservation.names.slots.lock();
        if let Some(Waiter::Key(wakers)) = slots.waiter(reservation.place) {
            _waker = wakers.remove(id);
        }
    }
}

impl<K> fmt::Debug for Ticket<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let waiting = self
            .reservation
            .as_ref()
            .is_some_and(|it| it.names.slots.lock().waiter(it.place).is_some());
        f.debug_struct("Ticket").field("waiting", &waiting).finish_non_exhaustive()
    }
}

debug_as_name!(Turn<K>);
