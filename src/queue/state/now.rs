//! The time of one step.

use std::time::Duration;

use crate::time::{Clock, Tick};

/// Reading a clock costs as much as an add, so it is read only if needed, and then once.
pub(crate) struct Now<'a> {
    clock: &'a Clock,
    tick: Option<Tick>,
}

impl<'a> Now<'a> {
    #[inline]
    pub(crate) fn new(clock: &'a Clock) -> Self {
        Self { clock, tick: None }
    }

    /// For a caller that has read the clock before it takes the mutex.
    #[inline]
    pub(crate) fn at(clock: &'a Clock, tick: Tick) -> Self {
        Self { clock, tick: Some(tick) }
    }

    /// Keeps time from going backwards. Between a reading and its step, another thread may have taken a
    /// step with a later one.
    #[inline(always)]
    pub(super) fn get_no_earlier_than(&mut self, latest: Tick) -> Tick {
        let tick = self.get().max(latest);
        *self.tick.insert(tick)
    }

    #[inline]
    pub(crate) fn get(&mut self) -> Tick {
        *self.tick.get_or_insert_with(|| self.clock.now())
    }

    /// Has the next `get` read the clock again.
    pub(crate) fn forget(&mut self) {
        self.tick = None;
    }

    /// [`Tick::START`] stands for "at once".
    #[inline]
    pub(super) fn after(&mut self, delay: Duration) -> Tick {
        if delay.is_zero() { Tick::START } else { self.get().after(delay) }
    }

    #[inline]
    pub(crate) fn has_reached(&mut self, moment: Tick) -> bool {
        moment == Tick::START || moment <= self.get()
    }
}
