//! Why one key is where it is, for programs and for people.

use std::borrow::Borrow;
use std::fmt::{self, Write};
use std::hash::Hash;
use std::time::Duration;

use super::handle::WorkQueue;
use super::outcome::Outcome;
use super::state::{Glance, Sighting};
use super::status::{KeyState, KeyStatus};
use crate::Priority;
use crate::explain::blocker::Blocker;
use crate::explain::text::Brief;
use crate::explain::{Cause, Holdup};

/// Why a key is where it is, from [`WorkQueue::explain`].
///
/// It displays as one line, whatever a user's text contains. The wording may change.
///
/// ```text
/// waiting for 1h 58m: number 14 of 980 in line for the limit "ironic", whose zone "eu-1" has 3 of 3 in use
/// delayed, due in 12m: failed 24 times, last with "quota exceeded"
/// ready: its group is full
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
    /// As [`KeyStatus::due_in`].
    #[cfg_attr(feature = "serde", serde(with = "crate::explain::seconds"))]
    pub due_in: Option<Duration>,
    /// As [`KeyStatus::priority`].
    pub priority: Priority,
    /// How many times it has failed since it last succeeded, or before it gave up.
    pub failures: u32,
    /// Its place in a limit's line, if it is parked or stands aside for one.
    pub holdup: Option<Holdup>,
    /// Its last run, unless it has had none since it entered the queue.
    pub last_run: Option<LastRun>,
    /// The cause and the last run in words: what is displayed after the colon.
    pub detail: String,
}

/// How a run ended, in an [`Explanation`] or from [`WorkQueue::add_and_wait`].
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

/// # Explaining
impl<K> WorkQueue<K> {
    /// Why `key` is not running, or what its run waits for. It is `None` for a key that is owed
    /// nothing, unless it is among the latest 100 that gave up.
    ///
    /// Asking changes nothing. [`snapshot`](Self::snapshot) finds the keys to ask about.
    ///
    /// ```
    /// use keylane::{Action, Cause, WorkQueue};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() {
    /// let queue = WorkQueue::new();
    /// queue.add("host-1");
    /// queue.try_get().unwrap().finish(Action::retry().because("quota exceeded"));
    ///
    /// let why = queue.explain("host-1").unwrap();
    /// assert_eq!(why.cause, Cause::Backoff);
    /// assert_eq!(why.to_string(), r#"delayed, due in 5ms: failed once, with "quota exceeded""#);
    /// # }
    /// ```
    pub fn explain<Q>(&self, key: &Q) -> Option<Explanation>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.shared.hash(key);
        self.shared.step(|inner, now| inner.state.sight(hash, key, now)).map(Explanation::new)
    }
}

impl Glance {
    /// The cause, once a limit has said its part. That takes the limit's mutex, so not under the
    /// queue's.
    pub(super) fn settle(&self) -> Cause {
        let Some(Blocker::Line(line, place)) = &self.blocker else { return self.cause };
        self.given(line.upgrade().and_then(|line| line.cause(*place)))
    }

    fn given(&self, of_limit: Option<Cause>) -> Cause {
        match of_limit {
            Some(Cause::CannotRun) => self.if_passed_over,
            of_limit => of_limit.unwrap_or(self.cause),
        }
    }
}

impl Explanation {
    pub(super) fn new(sighting: Sighting) -> Self {
        let holdup = match &sighting.glance.blocker {
            Some(Blocker::Line(line, place)) => line.upgrade().and_then(|line| line.holdup(*place)),
            _ => None,
        };
        let cause = sighting.glance.given(holdup.as_ref().map(|holdup| holdup.cause));
        let parts = [what_blocks(cause, holdup.as_ref(), &sighting), history(&sighting)];
        let detail = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("; ");

        let Sighting { status, glance, last_run, .. } = sighting;
        let (KeyStatus { state, priority, failures, due_in }, elapsed) = (status, glance.elapsed);
        Self { state, cause, elapsed, due_in, priority, failures, holdup, last_run, detail }
    }
}

/// Empty where the state and the last run say all.
fn what_blocks(cause: Cause, holdup: Option<&Holdup>, sighting: &Sighting) -> String {
    let Sighting { status, glance, aside_at, concurrency, .. } = sighting;
    let busy = format!("every worker is busy, at a concurrency of {concurrency}");
    let awaited = match glance.blocker {
        Some(Blocker::Primitive(name)) => name,
        _ => "a future",
    };
    let in_queue = match cause {
        Cause::ShutDown => "the queue has shut down",
        Cause::Paused => "the queue is paused",
        Cause::GroupFull => "its group is full",
        Cause::Overloaded if status.state == KeyState::Delayed => "the backend is overloaded",
        Cause::Overloaded => {
            &format!("the backend is overloaded, so the concurrency is down to {concurrency}")
        }
        Cause::TenantsTurn => &format!("it is another tenant's turn, and {busy}"),
        Cause::NoWorker if status.state == KeyState::Running => {
            &format!("it stood aside and has been woken, but {busy}")
        }
        Cause::NoWorker if status.priority == Priority::Low => {
            &format!("{busy}, and its priority is low")
        }
        Cause::NoWorker => &busy,
        Cause::Rate => "the queue's rate allows no run yet",
        Cause::NotTaken => "a worker is free, but no `run` or `get` has taken it",
        Cause::Future => &format!("parked for {awaited}"),
        _ => "",
    };
    match (aside_at, holdup) {
        (Some(at), Some(holdup)) => format!("standing aside at {at}, as {holdup}"),
        (Some(at), None) => format!("standing aside at {at}, for {awaited}"),
        (None, Some(holdup)) if in_queue.is_empty() => holdup.to_string(),
        (None, Some(holdup)) => format!("{in_queue}; {holdup}"),
        (None, None) => in_queue.to_owned(),
    }
}

/// The failures and the last run's reason.
fn history(Sighting { status, last_run, .. }: &Sighting) -> String {
    let (mut text, last) = match status.failures {
        0 => (String::new(), ""),
        1 => ("failed once".to_owned(), ", with"),
        failures => (format!("failed {failures} times"), ", last with"),
    };
    let Some(LastRun { outcome, reason, .. }) = last_run else { return text };
    let after = if text.is_empty() { "" } else { "; " };
    let _ = match (outcome, reason) {
        (Outcome::Timeout, _) => write!(text, "{last} a timeout"),
        (Outcome::Cancelled, _) => write!(text, "{last} a cancelled run"),
        (Outcome::Panic, None) => write!(text, "{last} a panic"),
        (Outcome::Panic, Some(message)) => write!(text, "{last} the panic {message:?}"),
        (Outcome::Error | Outcome::Retry | Outcome::Overloaded, Some(error))
            if status.failures > 0 =>
        {
            write!(text, "{last} {error:?}")
        }
        (_, Some(reason)) => write!(text, "{after}its last run said {reason:?}"),
        (_, None) => Ok(()),
    };
    text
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
