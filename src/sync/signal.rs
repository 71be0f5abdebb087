//! An event that any number of tasks can wait for.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Wake, Waker};

use crate::collections::wait_list::{WaitList, WaiterId, Wakeups};
use crate::sync::{AtomicUsize, Mutex};

#[derive(Default)]
pub(crate) struct Signal {
    /// Written only under the mutex, so a listener that checks it there cannot miss a firing.
    firings: AtomicUsize,
    listeners: Mutex<WaitList<Waker>>,
}

impl Signal {
    pub(crate) fn fire(&self, wakeups: &mut Wakeups) {
        let mut listeners = self.listeners.lock();
        self.firings.fetch_add(1, Ordering::Release);
        while let Some(waker) = listeners.pop_front() {
            wakeups.push(waker);
        }
    }

    #[inline]
    pub(crate) fn firings(&self) -> usize {
        self.firings.load(Ordering::Acquire)
    }

    #[inline]
    pub(crate) fn has_fired(&self) -> bool {
        self.firings() != 0
    }

    /// Ends once the signal has ever fired.
    pub(crate) fn first_firing(self: &Arc<Self>) -> Listener {
        Listener { signal: self.clone(), firings: 0, registration: None }
    }

    /// Ends once the signal fires after this call.
    pub(crate) fn next_firing(self: &Arc<Self>) -> Listener {
        Listener { signal: self.clone(), firings: self.firings(), registration: None }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.fire(&mut Wakeups::default());
    }
}

pub(crate) struct Listener {
    signal: Arc<Signal>,
    firings: usize,
    /// With a copy of the waker, so that polling again from the same task takes no mutex.
    registration: Option<(WaiterId, Waker)>,
}

impl Listener {
    fn has_fired(&self) -> bool {
        self.signal.firings() != self.firings
    }

    fn leave(&mut self) {
        if let Some((id, _)) = self.registration.take() {
            // Bound to a name, so that it is dropped after the guard.
            let _waker = self.signal.listeners.lock().remove(id);
        }
    }
}

impl Future for Listener {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.has_fired() {
            return Poll::Ready(());
        }
        if self.registration.as_ref().is_some_and(|(_, waker)| waker.will_wake(cx.waker())) {
            return Poll::Pending;
        }
        self.leave();
        let (stored, copy) = (cx.waker().clone(), cx.waker().clone());
        let mut listeners = self.signal.listeners.lock();
        // A firing since the check above has already emptied the list, and would never wake this waker.
        if self.has_fired() {
            return Poll::Ready(());
        }
        let id = listeners.push_back(stored);
        drop(listeners);
        self.registration = Some((id, copy));
        Poll::Pending
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.leave();
    }
}
