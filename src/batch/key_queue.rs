//! One key's items, and the state of the task that serves the oldest of them. The caller holds the mutex.
//!
//! Each batch has a task of its own, its *driver*. The batch's oldest item is its *head*. The head's id identifies
//! the driver, and the driver runs on the head's runtime. So no item depends on the runtime of a caller that has
//! been served or has left.

use std::task::Waker;
use std::time::Duration;

use super::reply;
use super::runtime::Runtime;
use crate::collections::wait_list::{WaitList, WaiterId};
use crate::time::Tick;

/// How long a call may hold up others after the last of its callers has left. The docs of
/// `Batcher::submit` state it.
const GRACE_PERIOD: Duration = Duration::from_secs(60);

pub(super) struct PendingItem<T, R> {
    pub(super) item: T,
    pub(super) reply: reply::Sender<R>,
    pub(super) runtime: Runtime,
    /// When its batch must start, full or not.
    pub(super) due: Tick,
}

pub(super) struct KeyQueue<T, R> {
    items: WaitList<PendingItem<T, R>>,
    max_batch: usize,
    driver: Option<DriverState>,
    /// Set while a thread starts a driver, outside the mutex. That thread looks at the queue again.
    pub(super) is_spawning: bool,
    /// For the items of callers that are outside any runtime.
    pub(super) first_runtime: Runtime,
    /// Each waits for the items before its id, and is dropped when their calls have ended.
    flushes: Vec<(WaiterId, reply::Sender<()>)>,
}

struct DriverState {
    /// Identifies the driver. One that finds another id here has been replaced.
    head: WaiterId,
    stage: Stage,
    waker: Option<Waker>,
}

#[derive(Clone, Copy)]
enum Stage {
    /// It has taken no item yet, so its head is still the first in the queue.
    Gathering,
    Calling {
        callers: usize,
    },
    /// Its call goes on, and the last of its callers left at this time.
    Abandoned {
        since: Tick,
    },
}

/// What a driver that is gathering does next.
pub(super) enum Step<T, R> {
    Call(Vec<PendingItem<T, R>>),
    LingerUntil(Tick),
    End,
}

impl<T, R> KeyQueue<T, R> {
    pub(super) fn new(max_batch: usize, first_runtime: Runtime) -> Self {
        let (items, driver, is_spawning, flushes) = Default::default();
        Self { items, max_batch, driver, is_spawning, first_runtime, flushes }
    }

    pub(super) fn push(&mut self, item: PendingItem<T, R>) -> WaiterId {
        self.items.push_back(item)
    }

    pub(super) fn flush(&mut self) -> reply::Receiver<()> {
        let (sender, receiver) = reply::channel();
        self.flushes.push((self.items.unused_id(), sender));
        receiver
    }

    /// Records that a caller has left. Returns its item if no batch has taken that, and the waker of
    /// a driver that has lost its head.
    pub(super) fn withdraw(
        &mut self,
        id: WaiterId,
        now: impl FnOnce() -> Tick,
    ) -> (Option<PendingItem<T, R>>, Option<Waker>) {
        if let Some(item) = self.items.remove(id) {
            // The head's runtime may stop, or never be driven again, so its driver is replaced.
            let replaced = self.driver.take_if(|driver| driver.head == id);
            return (Some(item), replaced.and_then(|driver| driver.waker));
        }
        // Ids before the head belong to earlier batches.
        if let Some(driver) = self.driver.as_mut().filter(|driver| driver.head <= id) {
            driver.stage = match driver.stage {
                Stage::Calling { callers: 1 } => Stage::Abandoned { since: now() },
                Stage::Calling { callers } => Stage::Calling { callers: callers - 1 },
                other => other,
            };
        }
        (None, None)
    }

    pub(super) fn needs_driver(&self) -> bool {
        self.driver.is_none() && !self.is_spawning
    }

    /// For a queue that needs a driver. Returns the next batch's head and runtime, or `None` if no item is left.
    pub(super) fn assign_driver(
        &mut self,
        flushed: &mut Vec<reply::Sender<()>>,
    ) -> Option<(WaiterId, Runtime)> {
        let (head, oldest) = self.items.front()?;
        let finished = self.flushes.partition_point(|&(end, _)| end <= head);
        flushed.extend(self.flushes.drain(..finished).map(|(_, sender)| sender));
        self.driver = Some(DriverState { head, stage: Stage::Gathering, waker: None });
        Some((head, oldest.runtime.clone()))
    }

    /// Records the end of a driver. If that never took its head, the head's runtime cannot serve it,
    /// and the item is returned to be failed. Otherwise drivers would be started for it for ever.
    pub(super) fn remove_driver(
        &mut self,
        head: WaiterId,
    ) -> (Option<PendingItem<T, R>>, Option<Waker>) {
        let removed = self.driver.take_if(|driver| driver.head == head);
        (self.items.remove(head), removed.and_then(|driver| driver.waker))
    }

    /// Takes the batch if it is due. Otherwise it swaps `waker` with the stored one, for the caller to drop.
    pub(super) fn gather(
        &mut self,
        head: WaiterId,
        now: Tick,
        waker: &mut Option<Waker>,
    ) -> Step<T, R> {
        let is_worth_lingering = self.is_worth_lingering();
        let Some(driver) = self.driver.as_mut().filter(|driver| driver.head == head) else {
            return Step::End;
        };
        let due = self.items.front().expect("the head is queued").1.due;
        if now < due && is_worth_lingering {
            std::mem::swap(&mut driver.waker, waker);
            return Step::LingerUntil(due);
        }
        let batch = std::iter::from_fn(|| self.items.pop_front()).take(self.max_batch);
        let batch = Vec::from_iter(batch);
        driver.stage = Stage::Calling { callers: batch.len() };
        Step::Call(batch)
    }

    /// When the running call is to be cancelled, as things stand. It swaps `waker` as `gather` does.
    pub(super) fn watch_call(&mut self, waker: &mut Option<Waker>) -> Tick {
        let deadline = self.call_deadline();
        if let Some(driver) = self.driver.as_mut().filter(|_| deadline.is_none()) {
            std::mem::swap(&mut driver.waker, waker);
        }
        deadline.unwrap_or(Tick::NEVER)
    }

    /// The driver's waker, if the driver has something new to act on.
    pub(super) fn take_due_waker(&mut self) -> Option<Waker> {
        let should_wake = self.should_wake_driver();
        self.driver.as_mut().filter(|_| should_wake)?.waker.take()
    }

    fn should_wake_driver(&self) -> bool {
        self.driver.as_ref().is_some_and(|driver| match driver.stage {
            Stage::Gathering => !self.is_worth_lingering(),
            Stage::Calling { .. } | Stage::Abandoned { .. } => self.call_deadline().is_some(),
        })
    }

    fn is_worth_lingering(&self) -> bool {
        self.flushes.is_empty() && self.items.len() < self.max_batch
    }

    /// A call that holds up nobody is left alone, since it may yet finish its work.
    fn call_deadline(&self) -> Option<Tick> {
        let Stage::Abandoned { since } = self.driver.as_ref()?.stage else { return None };
        let is_in_the_way = !self.items.is_empty() || !self.flushes.is_empty();
        is_in_the_way.then(|| since.after(GRACE_PERIOD))
    }

    pub(super) fn check_invariants(&self) {
        let Some(driver) = &self.driver else { return };
        assert!(driver.waker.is_none() || !self.should_wake_driver(), "a driver was not woken");
        let is_head_queued = self.items.front().is_some_and(|(first, _)| first == driver.head);
        let is_gathering = matches!(driver.stage, Stage::Gathering);
        assert_eq!(is_head_queued, is_gathering, "only a gathering driver's head is queued");
    }
}
