//! The ways in which a handler can write a wait.

use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use keylane::{Item, WorkQueue, interruption, step_aside};
use tokio::sync::Notify;
use tokio::time::timeout;

const MILLISECOND: Duration = Duration::from_millis(1);

/// Another thread often steals the task, so the wake-up comes at any point of the caller's poll.
pub async fn reply_from_another_task() {
    let spins = fastrand::u32(..256);
    let _ = tokio::spawn(async move { (0..spins).for_each(|_| std::hint::spin_loop()) }).await;
}

pub struct Waiter<'a> {
    pub queue: &'a WorkQueue<usize>,
    pub may_block: bool,
    pub item: Option<&'a mut Item<usize>>,
}

impl Waiter<'_> {
    /// Outside `step_aside`, where a queue cannot see what an item waits for.
    pub fn may_block_outside(&self) -> bool {
        self.may_block && self.item.is_none()
    }

    pub async fn aside<F: Future>(&mut self, future: F) -> F::Output {
        match &mut self.item {
            Some(item) => item.step_aside(future).await,
            None => step_aside(future).await,
        }
    }

    /// Waits in a random shape. One that gives up asks again, with no timer that would wake it.
    pub async fn wait<F: Future>(&mut self, wait: impl Fn() -> F) -> F::Output {
        let (queue, token) = (self.queue, Notify::new());
        let first_try = match fastrand::u8(..8) {
            0 => self.aside(timeout(MILLISECOND, wait())).await.ok(),
            1 => self.aside(unless(wait(), reply_from_another_task())).await,
            2 => unless(self.aside(wait()), interruption(token.notified())).await,
            3 if self.item.is_none() => unless(self.aside(wait()), queue.closed()).await,
            4 if self.may_block_outside() => Some(wait().await),
            5 if self.may_block_outside() => timeout(MILLISECOND, self.aside(wait())).await.ok(),
            6 if self.may_block_outside() => {
                unless(self.aside(wait()), reply_from_another_task()).await
            }
            _ => None,
        };
        match first_try {
            Some(output) => output,
            None => self.aside(wait()).await,
        }
    }

    /// As `wait`, often for a fan-out of the same wait.
    pub async fn wait_for_several<F: Future<Output = ()>>(&mut self, wait: impl Fn() -> F) {
        let several = || (0..3).map(|_| wait());
        match fastrand::u8(..4) {
            0 => _ = self.wait(|| join_all(several())).await,
            1 => self.aside(FuturesUnordered::from_iter(several()).collect()).await,
            _ => self.wait(&wait).await,
        }
    }
}

async fn unless<F: Future>(future: F, other: impl Future) -> Option<F::Output> {
    tokio::select! {
        output = future => Some(output),
        _ = other => None,
    }
}
