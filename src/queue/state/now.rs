//! The time of one step.

use std::time::Duration;

use crate::time::{Clock, Tick};

/// Reading a clock costs as much as an add, so it is read only if needed.
pub(crate) struct Now<'a> {
    clock: &'a Clock,
    tick: Option<Tick>,
}

impl<'a> Now<'a> {
    #[inline]
    pub(crate) fn new(clock: &'a Clock) -> Self {
        Self { clock, tick: None }
    }

    #[inline]
    pub(crate) fn get(&mut self) -> Tick {
        *self.tick.get_or_insert_with(|| self.clock.now())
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
