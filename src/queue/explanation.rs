//! Why one key is where it is, for programs and for people.

use std::fmt;
use std::time::Duration;

use super::outcome::Outcome;
use super::status::KeyState;
use crate::Priority;
use crate::explain::text::Brief;
use crate::explain::{Cause, Holdup};

/// Why a key is where it is, from [`WorkQueue::explain`](crate::WorkQueue::explain).
///
/// It displays as one line, whatever a user's text contains. The wording may change.
///
/// ```text
/// waiting for 1h 58m: number 14 of 980 in line for the limit "ironic", whose zone "eu-1" has 3 of 3 in use
/// delayed, due in 12m: failed 24 times, last with "quota exceeded"
/// ready: its group is full
/// waiting: depends on "net-1" (notified 2 times)
/// running for 4m 10s: standing aside at src/hosts.rs:88:20, for a lock
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Explanation {
    /// What the key is doing.
    pub state: KeyState,
    /// What keeps it there.
    pub cause: Cause,
    /// How long it has been in that state, if the queue [keeps times](crate::WorkQueueBuilder::keep_times).
    /// Every queue knows it for a key that is waiting or has given up. A wait that an add interrupts,
    /// and that the run takes up again, counts as one.
    #[cfg_attr(feature = "serde", serde(with = "crate::explain::seconds"))]
    pub elapsed: Option<Duration>,
    /// As [`KeyStatus::due_in`](crate::KeyStatus::due_in).
    #[cfg_attr(feature = "serde", serde(with = "crate::explain::seconds"))]
    pub due_in: Option<Duration>,
    /// As [`KeyStatus::priority`](crate::KeyStatus::priority).
    pub priority: Priority,
    /// How many times it has failed since it last succeeded, or before it gave up.
    pub failures: u32,
    /// Its place in a limit's line, if it is parked or stands aside for one.
    pub holdup: Option<Holdup>,
    /// Its last run, unless it has had none since it entered the queue.
    pub last_run: Option<LastRun>,
    /// The first 10 of the keys that it [depends on](crate::KeyedNotify::depend_on), in words.
    pub depends_on: Vec<String>,
    /// The cause and the last run in words: what is displayed after the colon.
    pub detail: String,
}

/// How a run ended, in an [`Explanation`] or from [`WorkQueue::add_and_wait`](crate::WorkQueue::add_and_wait).
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct LastRun {
    /// Its action, or how it failed.
    pub outcome: Outcome,
    /// What it gave [`Action::because`](crate::Action::because), its error, or its panic's message.
    /// At most 512 bytes are kept, which end in `…` if there were more.
    pub reason: Option<String>,
    /// How long before this report it ended, if the queue
    /// [keeps times](crate::WorkQueueBuilder::keep_times).
    #[cfg_attr(feature = "serde", serde(with = "crate::explain::seconds"))]
    pub ago: Option<Duration>,
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.state {
            KeyState::Ready => "ready",
            KeyState::Delayed => "delayed",
            KeyState::Waiting => "waiting",
            KeyState::Running => "running",
            KeyState::GivenUp => "given up",
        })?;
        match self.elapsed.map(Brief) {
            Some(elapsed) if self.state == KeyState::GivenUp => write!(f, " {elapsed} ago")?,
            Some(elapsed) => write!(f, " for {elapsed}")?,
            None => {}
        }
        match self.due_in {
            None | Some(Duration::ZERO) => {}
            Some(Duration::MAX) => f.write_str(", never due")?,
            Some(due_in) => write!(f, ", due in {}", Brief(due_in))?,
        }
        if self.detail.is_empty() { Ok(()) } else { write!(f, ": {}", self.detail) }
    }
}
