//! A value whose changes several controllers wait for.
//!
//! It replaces tokio's `watch`, which wakes its receivers in a random order. `Notify` wakes them in a
//! fixed order, so a seeded test of controllers that share a source or an election can be replayed.

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

#[derive(Default)]
pub(crate) struct Observable<T> {
    value: Mutex<T>,
    changed: Notify,
}

impl<T: Clone> Observable<T> {
    pub fn get(&self) -> T {
        self.value.lock().clone()
    }

    pub fn set(&self, value: T) {
        self.modify(|old| *old = value);
    }

    pub fn modify(&self, change: impl FnOnce(&mut T)) {
        change(&mut self.value.lock());
        self.changed.notify_waiters();
    }

    /// Ends at the first change after the call, even one before the first poll.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    pub async fn until(&self, condition: impl Fn(T) -> bool) {
        loop {
            let changed = self.changed();
            if condition(self.get()) {
                return;
            }
            changed.await;
        }
    }
}
