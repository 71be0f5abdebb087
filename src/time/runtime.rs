//! The clock and the timer of a build: tokio's, so that a test can pause them.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::task::coop;
use tokio::time::{Instant, Sleep, sleep_until};

use super::Tick;

/// Tokio's timer wheel spans about two years, so a distant deadline is approached in steps.
const LONGEST_SLEEP: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Debug, Clone, Copy)]
pub(crate) struct Clock {
    start: Instant,
}

impl Clock {
    pub(crate) fn new() -> Self {
        Self { start: Instant::now() }
    }

    /// Orders clocks by their age, with no reading.
    pub(crate) fn start(&self) -> impl Ord + use<> {
        self.start
    }

    #[inline]
    pub(crate) fn now(&self) -> Tick {
        Tick::START.after(Instant::now().saturating_duration_since(self.start))
    }
}

/// A timer that can be moved. It allocates, and needs a runtime, only once it has to wait.
#[derive(Debug, Default)]
pub(crate) struct Alarm {
    timer: Option<Timer>,
}

#[derive(Debug)]
struct Timer {
    set_for: Tick,
    sleep: Pin<Box<Sleep>>,
    /// Whether tokio has taken the last poll's waker. It does not from a task whose budget is spent.
    has_waker: bool,
}

impl Alarm {
    /// As `poll_until`, for an alarm that is always polled by the same task, and whose deadline keeps moving
    /// on and is seldom reached. A timer that is set for an earlier time stays, and wakes the task once in vain.
    #[inline]
    pub(crate) fn poll_lazily(
        &mut self,
        clock: &Clock,
        deadline: Tick,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let will_wake =
            |it: &Timer| it.has_waker && it.set_for <= deadline && !it.sleep.is_elapsed();
        if self.timer.as_ref().is_some_and(will_wake) {
            return Poll::Pending;
        }
        self.poll_until(clock, deadline, cx)
    }

    /// Ready once `clock` has reached `deadline`, which replaces the deadline of the last poll.
    pub(crate) fn poll_until(
        &mut self,
        clock: &Clock,
        deadline: Tick,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        // Sleeping towards it would make a paused clock race through the centuries.
        if deadline == Tick::NEVER {
            self.timer = None;
            return Poll::Pending;
        }
        loop {
            let now = clock.now();
            if now >= deadline {
                return Poll::Ready(());
            }
            let step = deadline.min(now.after(LONGEST_SLEEP));
            let instant = clock.start + step.since(Tick::START);
            let timer = self.timer.get_or_insert_with(|| Timer {
                set_for: step,
                sleep: Box::pin(sleep_until(instant)),
                has_waker: false,
            });
            if timer.set_for != step {
                timer.set_for = step;
                timer.sleep.as_mut().reset(instant);
            }
            timer.has_waker = coop::has_budget_remaining();
            ready!(timer.sleep.as_mut().poll(cx));
        }
    }
}
