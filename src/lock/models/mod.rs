//! Loom models of the locks. A lost wake-up shows as a deadlock, and an overlap as a data race.

mod flight;
mod map;
mod mutex;
mod rwlock;
mod semaphore;

use std::pin::Pin;
use std::sync::Arc;

use loom::cell::UnsafeCell;

use crate::sync::{beside, poll_once};

/// What a lock protects. Loom fails the model if a write is not ordered with every other access.
#[derive(Default)]
struct Resource(UnsafeCell<()>);

impl Resource {
    fn read(&self) {
        self.0.with(|_| ());
    }

    fn write(&self) {
        self.0.with_mut(|_| ());
    }
}

/// A lock and its resource, to share among threads.
fn guarded<L>(lock: L) -> (Arc<L>, Arc<Resource>) {
    (Arc::new(lock), Arc::default())
}

/// Polls `future` once, which must put it in line.
fn in_line<F: Future>(future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(poll_once(future.as_mut()).is_pending());
    future
}
