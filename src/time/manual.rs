//! The clock and the timer of a loom model: time moves only when the model says so.

use std::cell::{Cell, RefCell};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::Tick;

// Loom runs all the threads of a model on one real thread, so these are shared by the model alone.
thread_local! {
    static NOW: Cell<Tick> = const { Cell::new(Tick::START) };
    static SLEEPERS: RefCell<Vec<(Tick, Waker)>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn reset() {
    NOW.set(Tick::START);
    // Wakers left by a model that failed belong to an execution that no longer exists.
    std::mem::forget(SLEEPERS.take());
}

/// Moves the clock, and wakes the alarms that it passes.
pub(crate) fn advance(by: Duration) {
    let now = NOW.get().after(by);
    NOW.set(now);
    while let Some(waker) = take_sleeper(|&(deadline, _)| deadline <= now) {
        waker.wake();
    }
}

fn take_sleeper(wanted: impl Fn(&(Tick, Waker)) -> bool) -> Option<Waker> {
    SLEEPERS.with_borrow_mut(|all| all.iter().position(wanted).map(|at| all.remove(at).1))
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Clock;

impl Clock {
    pub(crate) fn new() -> Self {
        Self
    }

    /// The real clock returns its start, to order clocks by age. A model has one time, so all its
    /// clocks compare equal.
    pub(crate) fn start(&self) -> impl Ord + use<> {}

    pub(crate) fn now(&self) -> Tick {
        NOW.get()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Alarm {
    /// Identifies the entry of this alarm in `SLEEPERS`: its deadline, and the address of its
    /// waker.
    set: Option<(Tick, usize)>,
}

impl Alarm {
    /// The real alarm saves timer updates here. This one has no timer, so it is just `poll_until`.
    pub(crate) fn poll_lazily(
        &mut self,
        clock: &Clock,
        deadline: Tick,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        self.poll_until(clock, deadline, cx)
    }

    pub(crate) fn poll_until(
        &mut self,
        clock: &Clock,
        deadline: Tick,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        // Cloning and dropping a loom waker may switch threads, so both come before the check.
        let waker = cx.waker().clone();
        self.clear();
        if clock.now() >= deadline {
            return Poll::Ready(());
        }
        self.set = Some((deadline, waker.data().addr()));
        SLEEPERS.with_borrow_mut(|all| all.push((deadline, waker)));
        Poll::Pending
    }

    fn clear(&mut self) {
        if let Some(set) = self.set.take() {
            take_sleeper(|(deadline, waker)| (*deadline, waker.data().addr()) == set);
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.clear();
    }
}
