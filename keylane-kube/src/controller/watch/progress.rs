//! How far a watch has got, for those who wait to see a write.

use std::collections::BTreeMap;
use std::mem;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// A watch delivers its collection's writes in the order of their revisions, so one number tells
/// which of them it has shown.
#[derive(Default)]
pub struct Progress(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    reached: u64,
    /// By the revision that each waits for, so that an event wakes only its own. Dropping one wakes it.
    waiters: BTreeMap<(u64, u64), oneshot::Sender<()>>,
    next_serial: u64,
}

impl Progress {
    pub fn reach(&self, revision: u64) {
        self.update(|reached| reached.max(revision));
    }

    /// A list may be older than the events before it.
    pub fn restart_at(&self, revision: u64) {
        self.update(|_| revision);
    }

    fn update(&self, change: impl FnOnce(u64) -> u64) {
        let mut inner = self.0.lock();
        inner.reached = change(inner.reached);
        let last = (inner.reached, u64::MAX);
        if inner.waiters.first_key_value().is_some_and(|(first, _)| *first <= last) {
            let later = inner.waiters.split_off(&last);
            let woken = mem::replace(&mut inner.waiters, later);
            drop((inner, woken));
        }
    }

    pub async fn until(&self, revision: u64) {
        struct Leave<'a>(&'a Progress, (u64, u64));

        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                let _waiter = self.0.0.lock().waiters.remove(&self.1);
            }
        }

        let (waiter, woken) = oneshot::channel();
        let _leave = {
            let mut inner = self.0.lock();
            if inner.reached >= revision {
                return;
            }
            let place = (revision, inner.next_serial);
            inner.next_serial += 1;
            inner.waiters.insert(place, waiter);
            Leave(self, place)
        };
        _ = woken.await;
    }
}
