//! The task that gathers one batch and makes its call.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::backlog::Backlog;
use super::error::BatchError;
use super::key_queue::{PendingItem, Step};
use super::runtime::Runtime;
use crate::collections::addressed_map::Address;
use crate::collections::wait_list::WaiterId;
use crate::sync::reentry::CallId;
use crate::time::Alarm;

pub(super) fn spawn<K, T, R>(
    runtime: &Runtime,
    backlog: Arc<Backlog<K, T, R>>,
    address: Address,
    head: WaiterId,
) where
    K: Clone + Send + 'static,
    T: Send + 'static,
    R: Send + 'static,
{
    let driver = Driver { backlog, address, head, alarm: Alarm::default(), has_timer: true };
    runtime.spawn(driver.run());
}

/// However it ends, its destructor starts the next driver. By then its call has been dropped.
struct Driver<K, T, R> {
    backlog: Arc<Backlog<K, T, R>>,
    address: Address,
    head: WaiterId,
    alarm: Alarm,
    /// Until its runtime turns out to have none.
    has_timer: bool,
}

impl<K: Clone, T, R> Driver<K, T, R> {
    async fn run(mut self) {
        let Some(batch) = poll_fn(|cx| self.poll_batch(cx)).await else { return };
        let (items, replies): (Vec<_>, Vec<_>) =
            batch.into_iter().map(|PendingItem { item, reply, .. }| (item, reply)).unzip();
        let mut results = catch_panic(self.call(items)).await.map(Vec::into_iter);
        for reply in replies {
            let result = match &mut results {
                Ok(results) => Ok(results.next().expect("the results were counted")),
                Err(error) => Err(error.clone()),
            };
            // One caller's waker, or the `Drop` of a result that nobody waits for, must not
            // cost the other callers theirs. The panic hook has reported it.
            let _ = catch_unwind(AssertUnwindSafe(|| reply.send(result)));
        }
    }

    fn poll_batch(&mut self, cx: &mut Context<'_>) -> Poll<Option<Vec<PendingItem<T, R>>>> {
        loop {
            match self.backlog.gather(self.address, self.head, cx.waker()) {
                Step::Call(batch) => return Poll::Ready(Some(batch)),
                Step::LingerUntil(due) => {
                    ready!(self.alarm.poll_until(&self.backlog.clock, due, cx))
                }
                Step::End => return Poll::Ready(None),
            }
        }
    }

    async fn call(&mut self, items: Vec<T>) -> Result<Vec<R>, BatchError> {
        let count = items.len();
        let mut call = (self.backlog.call)(self.backlog.key(self.address), items);
        let id = CallId::new(&*self.backlog, self.address);
        let results = poll_fn(|cx| match id.enter(|| call.as_mut().poll(cx)) {
            Poll::Ready(results) => Poll::Ready(Ok(results)),
            Poll::Pending => self.poll_deadline(cx).map(|()| Err(BatchError::Aborted)),
        })
        .await?;
        if results.len() != count {
            return Err(BatchError::WrongCount { items: count, results: results.len() });
        }
        Ok(results)
    }

    /// Ready once the call has no caller left, and has held up others for long enough.
    fn poll_deadline(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.has_timer {
            return Poll::Pending;
        }
        let deadline = self.backlog.watch_call(self.address, cx.waker());
        // Tokio tells that a runtime has no timer only by a panic. That must not cancel a sound call.
        let wait = || self.alarm.poll_until(&self.backlog.clock, deadline, cx);
        let poll = catch_unwind(AssertUnwindSafe(wait));
        self.has_timer = poll.is_ok();
        poll.unwrap_or(Poll::Pending)
    }
}

impl<K, T, R> Drop for Driver<K, T, R> {
    fn drop(&mut self) {
        self.backlog.remove_driver(self.address, self.head);
    }
}

async fn catch_panic<V>(
    call: impl Future<Output = Result<V, BatchError>>,
) -> Result<V, BatchError> {
    let mut call = pin!(call);
    poll_fn(|cx| {
        catch_unwind(AssertUnwindSafe(|| call.as_mut().poll(cx)))
            .unwrap_or_else(|payload| Poll::Ready(Err(BatchError::panicked(&*payload))))
    })
    .await
}
