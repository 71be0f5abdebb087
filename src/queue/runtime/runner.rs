//! What one call of `run` or `run_owned` shares with its tasks.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, ready};

use super::shared::Shared;
use crate::collections::wait_list::{WaiterId, Wakeups};
use crate::sync::signal::Signal;
use crate::time::Alarm;

/// The tasks' end. The last of them to end drops it.
pub(super) struct RunScope {
    pub(super) cancel: Arc<Signal>,
    ended: Arc<Signal>,
}

impl Drop for RunScope {
    fn drop(&mut self) {
        self.ended.fire(&mut Wakeups::default());
    }
}

/// The caller's end. Dropping it cancels the handlers.
pub(super) struct Runner<'a, K> {
    shared: &'a Shared<K>,
    id: WaiterId,
    ended: Arc<Signal>,
}

impl<'a, K> Runner<'a, K> {
    /// The queue holds the cancel signal, so that `abort` works even if `run` is not being polled.
    pub(super) fn new(shared: &'a Shared<K>) -> (Self, Arc<RunScope>) {
        let (cancel, ended) = (Arc::<Signal>::default(), Arc::<Signal>::default());
        let id = shared.step(|inner, _| inner.runners.push_back(cancel.clone()));
        (Self { shared, id, ended: ended.clone() }, Arc::new(RunScope { cancel, ended }))
    }

    /// Until a shutdown, the alarm of the waiting getter refreshes the metrics' ages of stuck handlers.
    /// After it there is no getter, so this does.
    pub(super) async fn until_tasks_end(self) {
        let (mut alarm, mut ended) = (Alarm::default(), self.ended.first_firing());
        poll_fn(|cx| {
            while Pin::new(&mut ended).poll(cx).is_pending() {
                let refresh = self.shared.step(|inner, now| inner.state.next_refresh(now));
                ready!(alarm.poll_until(&self.shared.clock, refresh, cx));
            }
            Poll::Ready(())
        })
        .await;
    }
}

impl<K> Drop for Runner<'_, K> {
    fn drop(&mut self) {
        if let Some(cancel) = self.shared.step(|inner, _| inner.runners.remove(self.id)) {
            cancel.fire(&mut Wakeups::default());
        }
    }
}
