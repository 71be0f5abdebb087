//! Looking for the limit that keeps a short queue in the backend.
//!
//! A client cannot go by its own throughput, since on a shared backend it gains by taking the share of
//! the others. It goes by latency, which all clients have in common. The *floor* is the latency of a
//! backend in which nothing waits, and the *queue* is the logarithm of the latency over the floor.
//!
//! In a `cruise` the limit is steered towards a target queue. The hard part is the floor, because a
//! backend that has slowed down looks like one that others have filled. So now and then, and whenever
//! the latency moves, a `drain` lowers the limit until the latency stops falling. One client among
//! many cannot empty the queue, but its drain moves the latency, so the others drain too.
//!
//! The floor falls on any evidence. It rises only if the latency has held still through a drain and
//! for a while after it. Otherwise each client would take the queue of the others for its floor and
//! add its own on top, without end.

mod cruise;
mod drain;
mod floor;
mod window;

use self::cruise::Cruise;
use self::drain::{Drain, Outcome};
use self::floor::Floor;
use self::window::{Measurement, Window};
use super::bounds::Adaptive;
use super::call::Calls;

/// A window ends once its standard error is down to this. Doubling needs less precision.
const ERROR: f64 = 0.06;
const ERROR_WHILE_RAMPING: f64 = 0.07;
/// Levels are rounded down more often than up, since among small limits one more is a long queue.
const ROUNDING: f64 = 0.33;

#[derive(Debug)]
pub(super) struct Search {
    /// Steps of less than one call add up here.
    exact_level: f64,
    level: usize,
    start: usize,
    window: Window,
    floor: Option<Floor>,
    phase: Phase,
}

#[derive(Debug)]
enum Phase {
    Cruising(Cruise),
    Draining(Drain),
}

impl Search {
    pub(super) fn new(level: usize) -> Self {
        let (window, phase) = (Window::new(level), Phase::Cruising(Cruise::ramp()));
        Self { exact_level: level as f64, level, start: level, window, floor: None, phase }
    }

    #[inline]
    pub(super) fn level(&self) -> usize {
        self.level
    }

    /// `limit` is the one in force, which a ceiling may hold under the level.
    pub(super) fn note_end(
        &mut self,
        serial: u64,
        latency: Option<f64>,
        limit: usize,
        calls: Calls,
        bounds: Adaptive,
    ) {
        if latency.is_some() && limit.abs_diff(self.window.limit()) > self.window.limit() / 10 {
            // The ceiling has moved.
            self.window.restart(limit, calls);
        }
        self.window.note_end(serial, latency, calls);
        let is_ramping = matches!(&self.phase, Phase::Cruising(cruise) if cruise.is_ramping());
        let error = if is_ramping { ERROR_WHILE_RAMPING } else { ERROR };
        let Some(measured) = self.window.measurement().filter(|it| it.latency.error <= error)
        else {
            return;
        };
        // No-ops end first. So the first floor may be theirs, and then the ramp so far is void.
        if self.floor.take_if(|floor| is_ramping && self.window.is_no_op(floor.latency)).is_some() {
            (self.level, self.exact_level) = (self.start, self.start as f64);
            self.phase = Phase::Cruising(Cruise::ramp());
            return self.window.restart(self.start, calls);
        }
        let exact_level = self.next_level(Measurement { limit, ..measured }, bounds);
        self.exact_level = exact_level.clamp(bounds.min as f64, bounds.max as f64);
        let level = bounds.clamp((self.exact_level + ROUNDING) as usize);
        self.window.restart(if level == self.level { limit } else { level }, calls);
        self.level = level;
    }

    fn next_level(&mut self, measured: Measurement, bounds: Adaptive) -> f64 {
        let floor = self.floor.get_or_insert_with(|| Floor::new(measured.latency));
        match &mut self.phase {
            Phase::Cruising(cruise) => {
                let is_under_ceiling = measured.limit < self.level;
                let is_capped = is_under_ceiling || measured.limit == bounds.max;
                match cruise.step(measured, is_capped, floor) {
                    // Under a ceiling, the latency says nothing about the level.
                    Some(_) if is_under_ceiling => self.exact_level,
                    Some(factor) => self.exact_level * factor,
                    None => {
                        let (drain, level) =
                            Drain::begin(self.exact_level, cruise, measured, floor);
                        self.phase = Phase::Draining(drain);
                        level
                    }
                }
            }
            Phase::Draining(drain) => match drain.step(measured, bounds, floor) {
                Outcome::Deeper(level) => level,
                Outcome::Over { level, higher_floor } => {
                    self.phase = Phase::Cruising(Cruise::after_drain(higher_floor));
                    level
                }
            },
        }
    }
}
