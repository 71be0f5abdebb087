//! Putting into words why one key is where it is.

use std::borrow::Borrow;
use std::fmt::Write;
use std::hash::Hash;

use super::WorkQueue;
use crate::Priority;
use crate::explain::blocker::Blocker;
use crate::explain::text::cut;
use crate::explain::{Cause, Holdup};
use crate::queue::explanation::{Explanation, LastRun};
use crate::queue::outcome::Outcome;
use crate::queue::state::{KeyDetail, KeySummary};
use crate::queue::status::{KeyState, KeyStatus};

/// How many of a key's dependencies are named.
const LISTED: usize = 10;

/// # Explaining
impl<K> WorkQueue<K> {
    /// Why `key` is not running, or what its run waits for. It is `None` for a key that is owed
    /// nothing, unless it depends on something, or is among the latest 100 that gave up.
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
        self.shared.step(|inner, now| inner.state.detail(hash, key, now)).map(Explanation::new)
    }
}

impl KeySummary {
    /// Asks the limit for a more exact cause. That takes the limit's mutex, so the caller must not hold
    /// the queue's.
    pub(super) fn exact_cause(&self) -> Cause {
        let Some(Blocker::Line { line, place, .. }) = &self.blocker else { return self.cause };
        self.given(line.upgrade().and_then(|line| line.cause(*place)))
    }

    fn given(&self, of_limit: Option<Cause>) -> Cause {
        match of_limit.filter(|_| self.cause != Cause::Running) {
            Some(Cause::CannotRun) => self.if_passed_over,
            of_limit => of_limit.unwrap_or(self.cause),
        }
    }
}

impl Explanation {
    fn new(key: KeyDetail) -> Self {
        let holdup = match &key.summary.blocker {
            Some(Blocker::Line { line, place, .. }) => {
                line.upgrade().and_then(|line| line.holdup(*place))
            }
            _ => None,
        };
        let cause = key.summary.given(holdup.as_ref().map(|holdup| holdup.cause));
        let (depends_on, count) =
            key.dependent.as_ref().map(|it| it.describe(LISTED)).unwrap_or_default();
        let parts = [
            what_blocks(cause, holdup.as_ref(), &key),
            history(&key),
            dependencies(&depends_on, count),
        ];
        let detail = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("; ");

        let KeyDetail { status, summary, last_run, .. } = key;
        let (KeyStatus { state, priority, failures, due_in }, elapsed) = (status, summary.elapsed);
        Self {
            state,
            cause,
            elapsed,
            due_in,
            priority,
            failures,
            holdup,
            last_run,
            depends_on,
            detail,
        }
    }
}

/// Empty where the state and the last run say all.
fn what_blocks(cause: Cause, holdup: Option<&Holdup>, key: &KeyDetail) -> String {
    let KeyDetail { status, summary, site, concurrency, .. } = key;
    let aside_at = site.at;
    let busy = if key.is_worker_kept {
        "the last free worker is kept for a tenant with quicker runs".to_owned()
    } else {
        format!("every worker is busy, at a concurrency of {concurrency}")
    };
    let awaited = match &summary.blocker {
        Some(Blocker::Primitive(name)) => *name,
        Some(Blocker::Notification) => "a notification",
        Some(Blocker::Budget(kind, Some(name))) => &format!("the {kind} {:?}", cut(name)),
        Some(Blocker::Budget(kind, None)) if kind.starts_with('a') => &format!("an {kind}"),
        Some(Blocker::Budget(kind, None)) => &format!("a {kind}"),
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
    if (summary.blocker.is_some() || aside_at.is_some()) && cause == Cause::Running {
        let wait = holdup.map_or_else(|| format!("for {awaited}"), |it| format!("as {it}"));
        return match aside_at {
            Some(at) if site.keeps_worker => format!(
                "standing aside at {at}, {wait}; it keeps its worker, having lost its last turn for want of one"
            ),
            Some(at) => format!(
                "standing aside at {at}, {wait}, but it keeps its worker, since it also waits for \
                 something else; put a `timeout`, `select!` or fan-out inside `step_aside` to lend it"
            ),
            None => format!("waiting {wait}, and it keeps its worker; use `step_aside` to lend it"),
        };
    }
    match (aside_at, holdup) {
        (Some(at), Some(holdup)) => format!("standing aside at {at}, as {holdup}"),
        (Some(at), None) => format!("standing aside at {at}, for {awaited}"),
        (None, Some(holdup)) if in_queue.is_empty() => holdup.to_string(),
        (None, Some(holdup)) => format!("{in_queue}; {holdup}"),
        (None, None) => in_queue.to_owned(),
    }
}

fn dependencies(listed: &[String], count: usize) -> String {
    match count - listed.len() {
        _ if listed.is_empty() => String::new(),
        0 => format!("depends on {}", listed.join(", ")),
        more => format!("depends on {}, and {more} more", listed.join(", ")),
    }
}

/// The failures and the last run's reason.
fn history(KeyDetail { status, last_run, .. }: &KeyDetail) -> String {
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
