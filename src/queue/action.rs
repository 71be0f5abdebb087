//! What a handler wants to happen to its key next.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use super::outcome::{Next, Outcome, Terms, Verdict};
use super::parked::Awaited;
use crate::Priority;

/// What happens to a key after a run.
///
/// | Action | Next run | Failure count |
/// |---|---|---|
/// | [`done`](Self::done), [`give_up`](Self::give_up) | none | cleared |
/// | [`advance`](Self::advance) | at once, keeping its place in line | cleared |
/// | [`requeue`](Self::requeue) | after jitter, at the back of the line | cleared |
/// | [`wait_for`](Self::wait_for) | when a future ends | kept |
/// | [`retry`](Self::retry), [`overloaded`](Self::overloaded) | after the backoff and jitter | raised |
///
/// [`keep_failures`](Self::keep_failures) and [`count_failure`](Self::count_failure) change the last
/// column. Adds that came during the run merge with the action: the earliest time and the highest priority
/// win, and the key runs once more.
#[must_use = "an action does nothing until it is returned from a handler or passed to `finish`"]
pub struct Action {
    pub(super) next: Next<Awaited>,
    pub(super) terms: Terms,
    pub(super) reason: Option<Cow<'static, str>>,
}

impl Action {
    #[inline]
    const fn new(next: Next<Awaited>, outcome: Outcome) -> Self {
        Self { next, terms: Terms::of(outcome), reason: None }
    }

    /// The key is in its wanted state. It runs again when it is next added.
    #[inline]
    pub const fn done() -> Self {
        Self::new(Next::Nothing, Outcome::Done)
    }

    /// As [`done`](Self::done), but metrics and traces show a failure that no retry can mend.
    pub const fn give_up() -> Self {
        Self::new(Next::Nothing, Outcome::GiveUp)
    }

    /// Runs the key again, behind the keys that are due.
    pub const fn requeue() -> Self {
        Self::requeue_after(Duration::ZERO)
    }

    /// Runs the key again after `delay` plus [`Jitter`](crate::Jitter), behind the keys that are
    /// due by then. This is the action for polling and for periodic work.
    pub const fn requeue_after(delay: Duration) -> Self {
        Self::new(Next::Requeue(delay), Outcome::Requeue)
    }

    /// Takes the next step of a state machine, keeping the key's place in line and its priority.
    ///
    /// Keys that step with [`requeue`](Self::requeue) move in lockstep, so all finish at the very
    /// end. A key that advances goes ahead of those that came due after its first step did, so
    /// they finish one after another. After [`max_advances`](crate::WorkQueueBuilder::max_advances)
    /// in a row, the next goes to the back of the line.
    pub const fn advance() -> Self {
        Self::advance_after(Duration::ZERO)
    }

    /// As [`advance`](Self::advance), after exactly `delay`.
    pub const fn advance_after(delay: Duration) -> Self {
        Self::new(Next::Advance(delay), Outcome::Advance)
    }

    /// Parks the key until `future` ends, and then runs it at [`Priority::High`].
    ///
    /// A parked key holds no worker, and an add still runs it at once; the future then causes no
    /// further run. The future, or its output, lives until the key's next run has ended. Removing
    /// the key or shutting the queue down drops it sooner. A future that panics counts as ended. A
    /// bare [`Ticket`](crate::Ticket) needs no task, and any other future is polled by one of its own.
    ///
    /// # Locks
    ///
    /// A key may wait for a [`KeyedMutex`](crate::KeyedMutex), a [`KeyedRwLock`](crate::KeyedRwLock), a
    /// [`KeyedSemaphore`](crate::KeyedSemaphore) or a [`KeyedMap`](crate::KeyedMap) this way. If its next run
    /// asks for the same key of that lock and cannot have it at once, the future or its output is dropped then,
    /// and what it held of that key goes to the run. Anything else that it held is released. That holds for the
    /// `try_` forms too, and for a permit that the future has taken from a [`ProvisioningLimit`](crate::ProvisioningLimit).
    ///
    /// The run has to ask in its handler, or inside [`Item::step_aside`](crate::Item::step_aside). The queue
    /// cannot tell any other caller from the rest of the program, so that one waits until the run has ended.
    /// For the order of locking, the key takes this lock first: before its room in a group, and its other locks.
    ///
    /// # Tickets
    ///
    /// A key that waits for a [`Ticket`](crate::Ticket) keeps its place in the limit's line across
    /// runs, until one ends without failing and has not asked again, or the key leaves the queue. That holds
    /// too if the ticket is inside a `select!` or a `timeout`, which drop it. No slot is kept for it while it backs off,
    /// its queue is paused or its group is full: the slot goes to the next key that can use it.
    ///
    /// By that rule alone, a group that is always busy would never get a slot. So a key that has lost
    /// one to its full group may keep the next while it waits for room. If it waited 5 s the first
    /// time, it keeps the slot for at most 10 s. One key of a group does so at a time.
    pub fn wait_for<F>(future: F) -> Self
    where
        F: Future + Send + 'static,
        F::Output: Send,
    {
        Self::new(Next::Wait(Awaited::new(future)), Outcome::Wait)
    }

    /// Counts a failure, and runs the key again after its [`Backoff`](crate::Backoff) plus jitter.
    ///
    /// If an add had cut the last backoff short, that backoff is repeated and not doubled, so a
    /// storm of events cannot inflate it.
    pub const fn retry() -> Self {
        Self::retry_after(Duration::ZERO)
    }

    /// As [`retry`](Self::retry), but no sooner than `delay`, whatever is added or rescheduled
    /// meanwhile. This is the action for a `Retry-After` header.
    pub const fn retry_after(delay: Duration) -> Self {
        Self::new(Next::Retry(delay), Outcome::Retry)
    }

    /// The backend refused the call for its load, or is away. To the key this is a
    /// [`retry`](Self::retry). It also lowers an [`adaptive`](crate::WorkQueueBuilder::adaptive)
    /// concurrency.
    pub const fn overloaded() -> Self {
        Self::overloaded_after(Duration::ZERO)
    }

    /// As [`overloaded`](Self::overloaded), and to the key a [`retry_after`](Self::retry_after).
    pub const fn overloaded_after(delay: Duration) -> Self {
        Self::new(Next::Retry(delay), Outcome::Overloaded)
    }

    /// Sets the priority of the run that this action asks for.
    ///
    /// Without it, a requeue or a retry keeps [`Priority::Low`], and drops from
    /// [`Priority::High`] to [`Priority::Normal`].
    pub const fn priority(mut self, priority: Priority) -> Self {
        self.terms.priority = Some(priority);
        self
    }

    /// Makes a requeue or an advance no success: the key keeps its failure count and its backoff.
    ///
    /// Use it for the steps that lead up to another try, or a key that always fails at the last step
    /// never reaches a second failure. It changes no other action.
    ///
    /// ```
    /// use keylane::{Action, WorkQueue};
    ///
    /// let queue = WorkQueue::new();
    /// queue.add("host-1");
    /// queue.try_get().unwrap().finish(Action::requeue().count_failure());
    /// queue.try_get().unwrap().finish(Action::advance().keep_failures());
    /// assert_eq!(queue.try_get().unwrap().failures(), 1);
    /// ```
    pub const fn keep_failures(mut self) -> Self {
        if matches!(self.next, Next::Requeue(_) | Next::Advance(_)) {
            self.terms.verdict = Verdict::Undecided;
        }
        self
    }

    /// Makes a requeue, an advance or a wait a failure, with its own delay in place of the backoff.
    ///
    /// A plain add cuts that delay short, as it would a backoff. Nothing cuts short the delay of
    /// [`retry_after`](Self::retry_after). It changes no other action.
    pub const fn count_failure(mut self) -> Self {
        if !matches!(self.next, Next::Nothing) {
            self.terms.verdict = Verdict::Failure;
        }
        self
    }

    /// Says why, for [`explain`](crate::WorkQueue::explain),
    /// [`add_and_wait`](crate::WorkQueue::add_and_wait) and
    /// [`on_run_end`](crate::WorkQueueBuilder::on_run_end). The queue keeps the first 512 bytes, until
    /// the key's next run ends or the key leaves. Beside an [error](Self::after_error), it goes in front.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let action = keylane::Action::requeue_after(Duration::from_secs(30)).because("still booting");
    /// assert_eq!(action.reason(), Some("still booting"));
    /// ```
    pub fn because(mut self, reason: impl Into<Cow<'static, str>>) -> Self {
        self.reason = Some(match self.reason.filter(|_| self.terms.has_error) {
            Some(error) => format!("{}: {error}", reason.into()).into(),
            None => reason.into(),
        });
        self
    }

    /// Says that the run failed with `error`, and that this is what to do about it.
    ///
    /// The next run is as the action has it. Otherwise it is as if the handler had returned `Err(error)`:
    /// it is logged, it is the reason, it [counts](Self::count_failure) as a failure, and the outcome
    /// is [`Outcome::Error`], unless it was `GiveUp` or `Overloaded`. The error is formatted with `{:#}`,
    /// for which anyhow and eyre give its whole chain of causes.
    ///
    /// ```
    /// use std::time::Duration;
    /// use keylane::{Action, Outcome};
    ///
    /// let action = Action::requeue_after(Duration::from_secs(60)).after_error("quota exceeded");
    /// assert_eq!((action.outcome(), action.reason()), (Outcome::Error, Some("quota exceeded")));
    /// ```
    pub fn after_error(mut self, error: impl fmt::Display) -> Self {
        if !matches!(self.terms.outcome, Outcome::GiveUp | Outcome::Overloaded) {
            self.terms.outcome = Outcome::Error;
        }
        let context = self.reason.replace(format!("{error:#}").into());
        self.terms.has_error = true;
        context.into_iter().fold(self.count_failure(), Self::because)
    }

    /// What [`because`](Self::because) was given, or the error that this was made from.
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }

    /// Which kind of action this is. With [`delay`](Self::delay), it lets a test check a handler.
    ///
    /// ```
    /// use std::time::Duration;
    /// use keylane::{Action, Outcome};
    ///
    /// let action = Action::requeue_after(Duration::from_secs(5));
    /// assert_eq!(action.outcome(), Outcome::Requeue);
    /// assert_eq!(action.delay(), Some(Duration::from_secs(5)));
    /// ```
    pub const fn outcome(&self) -> Outcome {
        self.terms.outcome
    }

    /// The delay that a requeue, an advance or a retry was given, before any backoff or jitter.
    /// The other actions have none.
    pub const fn delay(&self) -> Option<Duration> {
        match self.next {
            Next::Requeue(delay) | Next::Advance(delay) | Next::Retry(delay) => Some(delay),
            Next::Nothing | Next::Wait(_) => None,
        }
    }

    pub(super) const fn failure(outcome: Outcome) -> Self {
        Self::new(Next::Retry(Duration::ZERO), outcome)
    }
}

impl fmt::Debug for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut action = f.debug_struct("Action");
        action.field("kind", &self.outcome());
        if let Some(delay) = self.delay() {
            action.field("delay", &delay);
        }
        if self.terms.verdict != Terms::of(self.outcome()).verdict {
            action.field("verdict", &self.terms.verdict);
        }
        if let Some(reason) = &self.reason {
            action.field("reason", reason);
        }
        action.field("priority", &self.terms.priority).finish()
    }
}

/// What a handler of [`WorkQueue::run`](crate::WorkQueue::run) may return.
pub trait IntoAction {
    /// The action that this value stands for.
    fn into_action(self) -> Action;
}

impl IntoAction for Action {
    #[inline]
    fn into_action(self) -> Action {
        self
    }
}

/// An error counts as [`Action::retry`], and is its reason. It is logged through `tracing` when the
/// run ends.
impl<E: fmt::Display> IntoAction for Result<Action, E> {
    #[inline]
    fn into_action(self) -> Action {
        self.unwrap_or_else(|error| Action::retry().after_error(error))
    }
}

/// `Ok(())` is [`Action::done`]. An error is logged, and counts as [`Action::retry`].
impl<E: fmt::Display> IntoAction for Result<(), E> {
    #[inline]
    fn into_action(self) -> Action {
        self.map(|()| Action::done()).into_action()
    }
}
