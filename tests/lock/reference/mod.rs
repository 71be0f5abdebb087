//! The simplest versions that are plainly right, run beside the real ones.
//!
//! The fuzz target includes these too, so they use nothing from the other tests.

#[cfg(feature = "batch")]
pub mod batcher;
pub mod flight;
mod hashing;
pub mod locks;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures::future::LocalBoxFuture;
pub use hashing::Hashing;

/// A future that is polled by hand, with a new waker each time, so that a stale one is noticed.
struct Task<'a, T> {
    future: LocalBoxFuture<'a, T>,
    woken: Arc<Flag>,
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl<'a, T> Task<'a, T> {
    fn new(future: impl Future<Output = T> + 'a) -> Self {
        Self { future: Box::pin(future), woken: Arc::default() }
    }

    fn poll(&mut self) -> Poll<T> {
        self.woken = Arc::default();
        self.future.as_mut().poll(&mut Context::from_waker(&Waker::from(self.woken.clone())))
    }

    fn is_woken(&self) -> bool {
        self.woken.0.load(Ordering::Relaxed)
    }
}
