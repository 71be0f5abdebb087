//! A refused name's place in the wait queue.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};

use keylane::{KeyedNotify, name_wait};
use tokio::sync::{mpsc, oneshot};

use super::requests::Message;

/// Ends when it is worth asking a [`ClusterLimit`](super::ClusterLimit) again. Hand it to
/// [`Action::wait_for`](keylane::Action::wait_for).
///
/// # Cancel safety
///
/// A name loses its place in the wait queue once all its tickets and turns are dropped.
#[derive(Debug)]
#[must_use = "the name loses its place in the wait queue when the ticket is dropped"]
pub struct ClusterTicket {
    pub(super) called: oneshot::Receiver<()>,
    pub(super) turn: Option<ClusterTurn>,
}

impl ClusterTicket {
    /// Waits as for a notification. A work queue then knows that it may take another key's run to end
    /// the wait, and lets one start even if such waits hold every worker.
    pub(super) async fn wait_in_run(mut self) -> ClusterTurn {
        let called = KeyedNotify::new();
        let waker = Waker::from(Arc::new(NotifyOnWake(called.clone())));
        let mut turn = Poll::Pending;
        let has_ended = || {
            turn = Pin::new(&mut self).poll(&mut Context::from_waker(&waker));
            turn.is_ready()
        };
        name_wait("a slot of a cluster limit", called.wait_until((), has_ended)).await;
        let Poll::Ready(turn) = turn else { unreachable!("the wait ends with the ticket") };
        turn
    }
}

struct NotifyOnWake(KeyedNotify<()>);

impl Wake for NotifyOnWake {
    fn wake(self: Arc<Self>) {
        self.0.notify(&());
    }
}

impl Future for ClusterTicket {
    type Output = ClusterTurn;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<ClusterTurn> {
        _ = ready!(Pin::new(&mut self.called).poll(cx));
        Poll::Ready(self.turn.take().expect("a ticket is not polled after it has ended"))
    }
}

/// Keeps a name's place in the wait queue from the end of its [`ClusterTicket`] until it has asked
/// again.
#[must_use = "the name loses its place in the wait queue when the turn is dropped"]
pub struct ClusterTurn {
    pub(super) name: String,
    pub(super) ticket: u64,
    pub(super) writer: mpsc::UnboundedSender<Message>,
}

impl Drop for ClusterTurn {
    fn drop(&mut self) {
        let name = std::mem::take(&mut self.name);
        _ = self.writer.send(Message::DropTicket { name, ticket: self.ticket });
    }
}

impl fmt::Debug for ClusterTurn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ClusterTurn").field(&self.name).finish()
    }
}
