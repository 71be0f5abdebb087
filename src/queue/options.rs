//! What a caller says when adding a key, and hears when that is refused.

use std::fmt;
use std::time::Duration;

use crate::Priority;

/// How [`WorkQueue::add_with`](crate::WorkQueue::add_with) adds a key.
///
/// ```
/// use keylane::{AddOptions, Priority, WorkQueue};
///
/// let queue = WorkQueue::new();
/// queue.add_with("host-1", AddOptions::new().priority(Priority::Low).respect_backoff());
/// assert_eq!(queue.status("host-1").unwrap().priority, Priority::Low);
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[must_use]
pub struct AddOptions {
    pub(super) delay: Duration,
    pub(super) spread: Duration,
    pub(super) priority: Priority,
    pub(super) respects_backoff: bool,
    pub(super) is_resync: bool,
    pub(super) supersedes: bool,
}

impl AddOptions {
    /// What [`add`](crate::WorkQueue::add) does: at once, at [`Priority::Normal`], cutting any
    /// backoff short.
    #[inline]
    pub const fn new() -> Self {
        Self {
            delay: Duration::ZERO,
            spread: Duration::ZERO,
            priority: Priority::Normal,
            respects_backoff: false,
            is_resync: false,
            supersedes: false,
        }
    }

    /// Makes the key due after exactly `delay`, with no jitter.
    pub const fn after(mut self, delay: Duration) -> Self {
        self.delay = delay;
        self
    }

    /// Makes the key due at a random time within `over`, counted from the end of any delay.
    pub const fn spread(mut self, over: Duration) -> Self {
        self.spread = over;
        self
    }

    /// Asks for at least this priority.
    pub const fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Lets a failing key wait out its backoff, also one that its present run is about to earn.
    ///
    /// Use it for events that the handler itself may cause, such as a write to a status. A plain add
    /// runs the key at once, and after that at least every 10 s while the events go on.
    pub const fn respect_backoff(mut self) -> Self {
        self.respects_backoff = true;
        self
    }

    /// Adds at [`Priority::Low`], and borrows no priority. Use it for a resync or a relist.
    ///
    /// Otherwise, an add that brings a timer forward keeps that timer's priority, so a resync of
    /// periodic keys would go ahead of events. With this, such a key is `Low` until its timer would
    /// have run out, or until it is added in another way.
    pub const fn resync(mut self) -> Self {
        (self.priority, self.is_resync) = (Priority::Low, true);
        self
    }

    /// Says that the key's wanted state has changed, such as by a new spec or a deletion.
    ///
    /// A run that is under way hears of it through [`superseded`](crate::superseded), at once even if the
    /// add is delayed. The key's failures are forgotten, with that run's, so its backoff starts anew. Only a
    /// [`retry_after`](crate::Action::retry_after) stays, since the backend has asked for it, and the
    /// spacing of a key that fails again after each add.
    pub const fn supersede(mut self) -> Self {
        self.supersedes = true;
        self
    }

    #[inline]
    pub(super) fn is_delayed(&self) -> bool {
        !(self.delay.is_zero() && self.spread.is_zero())
    }
}

/// Why [`WorkQueue::try_add`](crate::WorkQueue::try_add) did not take a key.
#[derive(Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refused<K> {
    /// The key is new, and the queue holds [`max_keys`](crate::WorkQueueBuilder::max_keys).
    Full(K),
    /// The queue has shut down.
    ShutDown(K),
}

impl<K> Refused<K> {
    /// Gives the key back.
    pub fn into_key(self) -> K {
        match self {
            Self::Full(key) | Self::ShutDown(key) => key,
        }
    }
}

impl<K> fmt::Debug for Refused<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full(_) => "Full(..)",
            Self::ShutDown(_) => "ShutDown(..)",
        })
    }
}

impl<K> fmt::Display for Refused<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full(_) => "the work queue is full: it already holds max_keys keys",
            Self::ShutDown(_) => "the work queue has shut down",
        })
    }
}

impl<K> std::error::Error for Refused<K> {}
