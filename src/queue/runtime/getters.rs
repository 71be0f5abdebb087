//! Which of the callers of `get` is woken.

use std::task::Waker;
use std::time::Duration;

use crate::collections::wait_list::{WaitList, WaiterId, Wakeups};
use crate::queue::state::{Now, Outlook};
use crate::time::Tick;

/// One tick of tokio's timer.
const DEPUTY_LAG: Duration = Duration::from_millis(1);

/// The getters that sleep.
///
/// A key wakes one. That getter takes a step of its own when it is polled or dropped, which wakes
/// the next if there is more to do. So no wake-up is lost, and none becomes a herd.
#[derive(Default)]
pub(super) struct Getters {
    sleepers: WaitList<Waker>,
    /// The sleepers, and those that have been woken and not yet polled.
    pending: usize,
    /// The sleeper whose alarm is set for the queue's next deadline.
    timekeeper: Option<(WaiterId, Tick)>,
    /// The newest other sleeper. Its alarm is a little later, in case the timekeeper is kept but no
    /// longer polled.
    deputy: Option<WaiterId>,
}

impl Getters {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.sleepers.is_empty()
    }

    /// Whether somebody would take a key that came free.
    pub(super) fn any_is_pending(&self) -> bool {
        self.pending > 0
    }

    pub(super) fn wake_for(&mut self, outlook: Outlook, now: &mut Now<'_>, wakeups: &mut Wakeups) {
        // Its alarm has rung. If it is not being polled, it must not be relied on again.
        if let Some((overdue, _)) = self.timekeeper.filter(|&(_, alarm)| alarm <= now.get()) {
            self.wake(Some(overdue), wakeups);
        }
        match outlook {
            Outlook::SleepUntil(deadline) if self.alarm() <= deadline => {}
            Outlook::SleepUntil(_) => {
                self.wake(self.timekeeper.map(|(id, _)| id).or(self.oldest()), wakeups);
                self.wake(self.deputy, wakeups);
            }
            Outlook::Take => self.wake(self.oldest(), wakeups),
            Outlook::Exhausted => {
                while !self.is_empty() {
                    self.wake(self.oldest(), wakeups);
                }
            }
        }
    }

    fn alarm(&self) -> Tick {
        self.timekeeper.map_or(Tick::NEVER, |(_, alarm)| alarm)
    }

    fn oldest(&self) -> Option<WaiterId> {
        self.sleepers.front().map(|(id, _)| id)
    }

    fn wake(&mut self, sleeper: Option<WaiterId>, wakeups: &mut Wakeups) {
        if let Some(waker) = sleeper.and_then(|id| self.stop_sleeping(id)) {
            wakeups.push(waker);
        }
    }

    /// Returns the sleeper's place, and when it has to wake by itself. Only a getter that `is_new`
    /// replaces the deputy, or all would go on replacing each other at every deadline.
    pub(super) fn join(&mut self, waker: Waker, deadline: Tick, is_new: bool) -> (WaiterId, Tick) {
        let id = self.sleepers.push_back(waker);
        self.pending += 1;
        if deadline < self.alarm() {
            self.timekeeper = Some((id, deadline));
            (id, deadline)
        } else if is_new || self.deputy.is_none() {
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
        self.timekeeper.take_if(|(timekeeper, _)| *timekeeper == id);
        self.deputy.take_if(|deputy| *deputy == id);
        self.sleepers.remove(id)
    }
}
