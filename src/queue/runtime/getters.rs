//! Which of those who wait for a key is woken: the callers of `get`, and the idle tasks of `run_owned`.
//!
//! A key wakes one getter. That one takes a step of its own when it is polled or dropped, which wakes the
//! next if there is more to do. So no wake-up is lost, and none becomes a herd.

use std::mem::take;
use std::task::Waker;
use std::time::Duration;

use crate::collections::wait_list::{WaitList, WaiterId, Wakeups};
use crate::queue::state::{Now, Outlook};
use crate::time::Tick;

/// One tick of tokio's timer.
const DEPUTY_LAG: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Getter {
    /// A future of the user's, which may be kept and no longer polled.
    Caller,
    /// A task of ours, on a runtime with so many threads.
    Task { threads: usize },
}

#[derive(Clone, Copy)]
struct Timekeeper {
    id: WaiterId,
    alarm: Tick,
    getter: Getter,
}

/// The getters that sleep.
#[derive(Default)]
pub(super) struct Getters {
    callers: WaitList<Waker>,
    /// A stack, so that one task serves events that come one at a time. There are few.
    tasks: Vec<(WaiterId, Waker)>,
    /// The sleepers, and those that have been woken and not yet polled.
    pending: usize,
    /// The sleeper whose alarm is set for the queue's next deadline.
    timekeeper: Option<Timekeeper>,
    /// The newest other sleeper. Its alarm is a little later, in case the timekeeper is kept but no
    /// longer polled.
    deputy: Option<WaiterId>,
    has_threads: bool,
    wakes_twice: bool,
}

impl Getters {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.callers.is_empty() && self.tasks.is_empty()
    }

    /// Whether somebody would take a key that came free.
    pub(super) fn any_is_pending(&self) -> bool {
        self.pending > 0
    }

    /// For a step whose thread goes on to a handler, which may not yield for long. Tokio keeps the task that
    /// a thread woke last from other threads, so this step has to wake two where it would wake one.
    #[inline]
    pub(super) fn expect_busy_thread(&mut self) {
        self.wakes_twice = self.has_threads && !self.is_empty();
    }

    #[inline]
    pub(super) fn wake_for(&mut self, outlook: Outlook, now: &mut Now<'_>, wakeups: &mut Wakeups) {
        // Its alarm has rung. If it is not being polled, it must not be relied on again.
        if let Some(overdue) = self.timekeeper.filter(|it| it.alarm <= now.get()) {
            self.wake(Some(overdue.id), wakeups);
        }
        let wakes_twice = take(&mut self.wakes_twice);
        match outlook {
            Outlook::SleepUntil(deadline) if self.alarm() <= deadline => return,
            Outlook::SleepUntil(_) => {
                self.wake(self.timekeeper.map(|it| it.id).or(self.next()), wakeups);
                self.wake(self.deputy, wakeups);
            }
            Outlook::Take => self.wake(self.next(), wakeups),
            Outlook::Exhausted => {
                while !self.is_empty() {
                    self.wake(self.next(), wakeups);
                }
            }
        }
        if wakes_twice {
            self.wake(self.next(), wakeups);
        }
    }

    fn alarm(&self) -> Tick {
        self.timekeeper.map_or(Tick::NEVER, |it| it.alarm)
    }

    /// The oldest caller or the newest task, whichever came first. A task that keeps the time is the last of
    /// the tasks, since another would have to set its alarm.
    fn next(&self) -> Option<WaiterId> {
        let mut tasks = self.tasks.iter().rev().map(|&(id, _)| id);
        let timekeeper = self.timekeeper.map(|it| it.id);
        let task = tasks.clone().find(|&id| Some(id) != timekeeper).or(tasks.next());
        self.callers.front().map(|(id, _)| id).into_iter().chain(task).min()
    }

    fn wake(&mut self, sleeper: Option<WaiterId>, wakeups: &mut Wakeups) {
        if let Some(waker) = sleeper.and_then(|id| self.stop_sleeping(id)) {
            wakeups.push(waker);
        }
    }

    /// Returns the sleeper's id, and when it has to wake by itself. Only a getter that `is_new`
    /// replaces the deputy, or all would go on replacing each other at every deadline.
    pub(super) fn join(
        &mut self,
        getter: Getter,
        waker: Waker,
        deadline: Tick,
        is_new: bool,
    ) -> (WaiterId, Tick) {
        let id = match getter {
            Getter::Caller => self.callers.push_back(waker),
            Getter::Task { threads } => {
                let id = self.callers.skip_id();
                self.tasks.push((id, waker));
                self.has_threads |= threads > 1;
                id
            }
        };
        self.pending += 1;
        // A task is always polled. A caller stands by all the same, since the task's runtime may stop.
        let needs_deputy = getter == Getter::Caller
            || self.timekeeper.is_some_and(|it| it.getter == Getter::Caller);
        if deadline < self.alarm() {
            self.timekeeper = Some(Timekeeper { id, alarm: deadline, getter });
            (id, deadline)
        } else if needs_deputy && (is_new || self.deputy.is_none()) {
            self.deputy = Some(id);
            (id, self.alarm().after(DEPUTY_LAG))
        } else {
            (id, Tick::NEVER)
        }
    }

    /// To be called once for each `join`, whether or not the getter has been woken.
    pub(super) fn leave(&mut self, id: WaiterId) -> Option<Waker> {
        self.pending -= 1;
        self.stop_sleeping(id)
    }

    fn stop_sleeping(&mut self, id: WaiterId) -> Option<Waker> {
        self.timekeeper.take_if(|timekeeper| timekeeper.id == id);
        self.deputy.take_if(|deputy| *deputy == id);
        match self.tasks.iter().rposition(|&(task, _)| task == id) {
            Some(position) => Some(self.tasks.remove(position).1),
            None => self.callers.remove(id),
        }
    }
}
