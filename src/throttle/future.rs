//! The wait for several keys, as a type that borrows nothing of the caller's iterator.

use std::hash::Hash;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::error::Overweight;
use super::request::Request;

/// The future of [`Throttle::acquire_all`](crate::Throttle::acquire_all).
///
/// # Panics
///
/// Polling it after it has resolved panics.
#[must_use = "nothing is charged unless this is awaited"]
pub struct AcquireBudgets<'a, K> {
    /// Dropped as it resolves, since a request that fails is still in its wait queues.
    pub(super) request: Option<Request<'a, K>>,
}

// No key is ever pinned.
impl<K> Unpin for AcquireBudgets<'_, K> {}

impl<K: Hash + Eq + Clone> Future for AcquireBudgets<'_, K> {
    type Output = Result<(), Overweight>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let request =
            self.request.as_mut().expect("`acquire_all` was polled after it had resolved");
        let outcome = ready!(request.poll(cx));
        self.request = None;
        Poll::Ready(outcome)
    }
}

debug_as_name!(AcquireBudgets<'a, K>);
