//! Carries one result to one caller. Tokio's oneshot would do, but loom cannot see inside it.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::error::BatchError;
use crate::context;
use crate::explain::blocker::Blocker;
use crate::sync::Mutex;

struct Mailbox<R> {
    result: Option<Result<R, BatchError>>,
    waker: Option<Waker>,
}

pub(super) fn channel<R>() -> (Sender<R>, Receiver<R>) {
    let mailbox = Arc::new(Mutex::new(Mailbox { result: None, waker: None }));
    (Sender(Some(Arc::clone(&mailbox))), Receiver(mailbox))
}

/// Sends [`BatchError::Aborted`] if it is dropped unused, so that no caller waits for ever.
pub(super) struct Sender<R>(Option<Arc<Mutex<Mailbox<R>>>>);

impl<R> Sender<R> {
    pub(super) fn send(mut self, result: Result<R, BatchError>) {
        self.fill(result);
    }

    fn fill(&mut self, result: Result<R, BatchError>) {
        let Some(shared) = self.0.take() else { return };
        let mut mailbox = shared.lock();
        mailbox.result = Some(result);
        let waker = mailbox.waker.take();
        drop(mailbox);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl<R> Drop for Sender<R> {
    fn drop(&mut self) {
        self.fill(Err(BatchError::Aborted));
    }
}

pub(super) struct Receiver<R>(Arc<Mutex<Mailbox<R>>>);

impl<R> Receiver<R> {
    pub(super) fn poll(&self, cx: &mut Context<'_>) -> Poll<Result<R, BatchError>> {
        // The batch makes a call for this run, which a `close` must not cut off from its result.
        context::note_work();
        context::poll_wait(cx, || Blocker::Primitive("a batch"), |cx| self.take(cx.waker()))
    }

    fn take(&self, waker: &Waker) -> Poll<Result<R, BatchError>> {
        let mut mailbox = self.0.lock();
        if let Some(result) = mailbox.result.take() {
            return Poll::Ready(result);
        }
        let _stale_waker = mailbox.waker.replace(waker.clone());
        drop(mailbox);
        Poll::Pending
    }
}

impl<R> Drop for Receiver<R> {
    fn drop(&mut self) {
        // A waker keeps its task's memory alive, and the call may run for a long time yet.
        let _waker = self.0.lock().waker.take();
    }
}
