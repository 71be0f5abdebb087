//! Spacing the calls of an outage.

use std::time::Duration;

use crate::time::Tick;

const SHORTEST_GAP: Duration = Duration::from_millis(50);
const LONGEST_GAP: Duration = Duration::from_millis(4500);

/// Only an overload makes others wait. A probe that ends in any other way gives its turn back, so
/// no-ops and errors cannot keep the probes from the backend.
#[derive(Debug)]
pub(super) struct Probes {
    gap: Duration,
    next: Tick,
    /// The serial of the call that `next` waits for, if it does not wait for an overload to pass.
    pending: Option<u64>,
}

impl Probes {
    pub(super) fn new() -> Self {
        Self { gap: SHORTEST_GAP / 2, next: Tick::START, pending: None }
    }

    #[inline]
    pub(super) fn next(&self) -> Tick {
        self.next
    }

    pub(super) fn note_start(&mut self, serial: u64, now: Tick) {
        (self.next, self.pending) = (now.after(self.gap), Some(serial));
    }

    /// The gap grows to the share `certainty` of the longest.
    pub(super) fn note_overload(&mut self, certainty: f64, now: Tick) {
        self.set_gap((2 * self.gap).min(LONGEST_GAP.mul_f64(certainty)), now);
    }

    /// Its call may still come, so it gives back only half. Many in a row give back nearly all.
    pub(super) fn note_pause(&mut self, serial: u64, now: Tick) {
        if self.pending == Some(serial) {
            self.set_gap(self.gap / 2, now);
        }
    }

    pub(super) fn note_other_end(&mut self, serial: u64) {
        if self.pending.take_if(|pending| *pending == serial).is_some() {
            self.next = Tick::START;
        }
    }

    fn set_gap(&mut self, gap: Duration, now: Tick) {
        self.gap = gap.clamp(SHORTEST_GAP, LONGEST_GAP);
        (self.next, self.pending) = (now.after(self.gap), None);
    }
}
