//! The clock and the timer of a build: tokio's, so that a test can pause them.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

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
    sleep: Option<(Tick, Pin<Box<Sleep>>)>,
}

impl Alarm {
    /// Ready once `clock` has reached `deadline`, which replaces the deadline of the last poll.
    pub(crate) fn poll_until(
        &mut self,
        clock: &Clock,
        deadline: Tick,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        // Sleeping towards it would make a paused clock race through the centuries.
        if deadline == Tick::NEVER {
            self.sleep = None;
            return Poll::Pending;
        }
        loop {
            let now = clock.now();
            if now >= deadline {
                return Poll::Ready(());
            }
            let step = deadline.min(now.after(LONGEST_SLEEP));
            let instant = clock.start + step.since(Tick::START);
            let (set_for, sleep) =
                self.sleep.get_or_insert_with(|| (step, Box::pin(sleep_until(instant))));
            if *set_for != step {
                *set_for = step;
                sleep.as_mut().reset(instant);
            }
            ready!(sleep.as_mut().poll(cx));
        }
    }
}
