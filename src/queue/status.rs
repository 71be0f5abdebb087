//! What a queue reports about itself.

use std::time::Duration;

use crate::Priority;

/// What a key in a [`WorkQueue`](crate::WorkQueue) is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum KeyState {
    /// Due, and waiting for a worker, for room in its group, for the rate or for a pause to end.
    Ready,
    /// Due later: after a delay, a backoff or a debounce.
    Delayed,
    /// Parked by [`Action::wait_for`](crate::Action::wait_for). It may have a timer as well. In an
    /// [`Explanation`](crate::Explanation), also a key that only depends on something.
    Waiting,
    /// Handed out, and not finished. It may be [standing aside](crate::step_aside).
    Running,
    /// It has left the queue with [`Action::give_up`](crate::Action::give_up). Only an
    /// [`Explanation`](crate::Explanation) has this state.
    GivenUp,
}

/// One key, as seen by [`WorkQueue::status`](crate::WorkQueue::status).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct KeyStatus {
    /// What the key is doing.
    pub state: KeyState,
    /// The priority of its present run, or else of its next.
    pub priority: Priority,
    /// How many times it has failed since it last succeeded.
    pub failures: u32,
    /// How long until its next run is due: zero if it is, `Duration::MAX` if that is too far away
    /// ever to come, and `None` for a running or waiting key that has no time set.
    #[cfg_attr(feature = "serde", serde(with = "crate::explain::seconds"))]
    pub due_in: Option<Duration>,
}

/// A whole queue, as seen by [`WorkQueue::stats`](crate::WorkQueue::stats). Each key counts in
/// exactly one [`KeyState`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct QueueStats {
    /// Keys that are due and not running.
    pub ready: usize,
    /// Keys that come due later.
    pub delayed: usize,
    /// Keys that wait for a future.
    pub waiting: usize,
    /// Keys that are handed out.
    pub running: usize,
    /// Those of the running keys that [stand aside](crate::step_aside), and hold no worker.
    pub aside: usize,
    /// Keys that [depend on](crate::KeyedNotify::depend_on) something, whether they are owed a run or not.
    pub dependents: usize,
    /// The most keys that may hold a worker at once.
    pub concurrency: usize,
    /// Whether the queue is [paused](crate::WorkQueue::pause).
    pub paused: bool,
    /// Whether `close`, `drain` or `abort` has been called.
    pub closed: bool,
}
