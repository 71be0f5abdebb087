//! A key's place in the wait queue, as a future.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::names::Reservation;
use super::scheduler::Handle;
use crate::context;

/// A key's place in the wait queue, from a refused [`admit`](crate::ProvisioningLimit::admit).
///
/// It resolves when the key should ask again: a slot has been set aside for it, or it was released
/// or adopted. It borrows nothing, so a queue handler can return it in `Action::wait_for`.
///
/// # In a queue
///
/// Once a key has parked, its place belongs to the key and not to the ticket. So the ticket may be
/// inside a `select!` or a `timeout`, its [`Turn`] may be dropped, and a later run may fail. The place
/// goes when a run of the key succeeds without asking again, or the key leaves its queue.
///
/// No slot is kept for a parked key that cannot run. While its group is full, its queue is paused
/// or it backs off after a failed run, the slot goes to the next waiter and the key keeps its place.
///
/// # Cancel safety
///
/// A key that has not parked keeps its place for as long as one of its tickets or turns lives, polled
/// or not. Once all are dropped it leaves the wait queue, and a slot that it had not claimed passes on.
///
/// # Panics
///
/// Polling a ticket that has already resolved panics.
#[must_use = "the key loses its place in the wait queue once all its tickets are dropped"]
pub struct Ticket<K> {
    /// `None` once it has moved into the turn.
    reservation: Option<Reservation<K>>,
}

/// What a [`Ticket`] resolves to. Keep it until the key has asked again.
///
/// It keeps the slot that was set aside for the key from passing on. That slot is still taken back if a
/// lower cap, an adoption or a halt leaves no room for it, and the key then waits in its old place.
/// Once the key holds the slot, dropping the turn does nothing.
#[must_use = "the slot passes on if the turn is dropped before its key asks again"]
pub struct Turn<K> {
    _reservation: Reservation<K>,
}

impl<K> Ticket<K> {
    pub(super) fn new(reservation: Reservation<K>) -> Self {
        Self { reservation: Some(reservation) }
    }
}

impl<K> Future for Ticket<K> {
    type Output = Turn<K>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Turn<K>> {
        const RESOLVED: &str = "a ticket was polled after it had resolved";
        let Reservation { names, waiter_id, handle, .. } =
            self.reservation.as_mut().expect(RESOLVED);
        let (slots, waiter_id) = (&names.slots, *waiter_id);
        if let Some(run) = context::run_link() {
            // An item from `get` asks outside any context, so its queue first shows here.
            let is_first_poll = *handle == Handle::Pending(None);
            if is_first_poll && slots.read(|scheduler| scheduler.lacks_link(waiter_id, &run)) {
                slots.change_and_wake(|scheduler| slots.link(scheduler, waiter_id, &run));
            }
            slots.follow_standing(waiter_id, &run);
        }
        ready!(context::poll_wait(
            cx,
            || slots.blocker(waiter_id, true),
            |cx| {
                let mut waker = Some(cx.waker().clone());
                slots.read(|scheduler| scheduler.poll(waiter_id, handle, &mut waker));
                if *handle == Handle::Turn { Poll::Ready(()) } else { Poll::Pending }
            }
        ));
        Poll::Ready(Turn { _reservation: self.reservation.take().expect(RESOLVED) })
    }
}

impl<K> fmt::Debug for Ticket<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let waits =
            |it: &Reservation<K>| it.names.slots.read(|slots| slots.is_waiting(it.waiter_id));
        let waiting = self.reservation.as_ref().is_some_and(waits);
        f.debug_struct("Ticket").field("waiting", &waiting).finish_non_exhaustive()
    }
}

debug_as_name!(Turn<K>);
