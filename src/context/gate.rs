//! How a budget obeys a queue's pause and outage.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::current::with_current;
use crate::sync::signal::Listener;

/// Holds a run back from a call while its queue is paused, or is in an outage and it is no probe.
///
/// It keeps a waker while it is pending, so drop it under no mutex.
#[derive(Default)]
pub(crate) struct CallGate(Option<Listener>);

impl CallGate {
    /// Whether [`poll_open`](Self::poll_open) would be ready. It takes no mutex, and may say no
    /// where that would still find the run to be a probe.
    #[inline]
    pub(crate) fn is_open() -> bool {
        with_current(|current| current.queue.as_ref().is_none_or(|it| !it.holds_calls_back()))
            .unwrap_or(true)
    }

    /// Ready if the caller may make a call now. Otherwise its run counts as stalled until its next poll.
    /// Call it under no mutex.
    pub(crate) fn poll_open(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            self.0 = None;
            if Self::is_open() {
                return Poll::Ready(());
            }
            let run = with_current(|it| it.queue.clone().zip(Some(it.frame().link.clone())));
            let Some(Err(change)) = run.flatten().map(|(queue, link)| queue.allow_call(&link))
            else {
                return Poll::Ready(());
            };
            ready!(Pin::new(self.0.insert(change)).poll(cx));
        }
    }
}
