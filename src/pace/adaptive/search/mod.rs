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
//!
//! How much a measurement takes depends on what calls cost. Slow ones are scarce, so it settles for less
//! precision. Very fast ones may be no-ops, so a ramp asks for many of them.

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
/// Where calls are few, that precision would take hours. So in a window that is older than this many seconds,
/// the error allowed grows with the root of its age, up to these factors.
const OLD_WINDOW: f64 = 600.0;
const MOST_LENIENCE: f64 = 2.5;
const MOST_LENIENCE_WHILE_RAMPING: f64 = 4.0;
/// A resync of no-ops looks like a fast backend without a limit. So a step of a ramp takes the first number
/// of runs if they are under `SURELY_A_CALL` seconds, and more by the square if under `SELDOM_A_CALL`.
const SHORT_RUNS_IN_A_STEP: f64 = 1000.0;
const CALLS_IN_A_STEP: f64 = 8.0;
const SURELY_A_CALL: f64 = 0.05;
const SELDOM_A_CALL: f64 = 0.01;
/// Levels are rounded down more often than up, since among small limits one more is a long queue.
const ROUNDING: f64 = 0.33;

#[derive(Debug)]
pub(super) struct Search {
    /// Steps of less than one call add up here.
    exact_level: f64,
    level: usize,
    start: usize,
    /// The share of the runs that the next step of a ramp takes, which have ended.
    progress: f64,
    /// Calls up to this serial began before the search last started over.
    last_stale_call: u64,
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
        Self {
            exact_level: level as f64,
            level,
            start: level,
            progress: 0.0,
            last_stale_call: 0,
            window,
            floor: None,
            phase,
        }
    }

    #[inline]
    pub(super) fn level(&self) -> usize {
        self.level
    }

    /// `latency` is in seconds, and is given only for a call that says what the limit does. `limit` is the
    /// one in force, which a ceiling may hold under the level.
    #[inline]
    pub(super) fn note_end(
        &mut self,
        serial: u64,
        latency: Option<f64>,
        limit: usize,
        calls: Calls,
        bounds: Adaptive,
    ) {
        let Some(latency) = latency.filter(|_| serial > self.last_stale_call) else {
            return self.window.note_end(serial, None, calls);
        };
        if limit.abs_diff(self.window.limit()) > self.window.limit() / 10 {
            // The ceiling has moved.
            self.window.restart(limit, calls);
        }
        self.window.note_end(serial, Some(latency), calls);
        self.progress += progress_of(latency);
        if self.is_floor_of_no_ops() {
            self.start_over(calls);
        } else if let Some(measured) = self.finished_measurement() {
            self.step(measured, limit, calls, bounds);
        } else if let (Phase::Draining(drain), true) = (&self.phase, self.window.is_in_lull()) {
            // Without calls to measure, the drain would keep the limit low for as long as the lull lasts.
            self.set_level(drain.level_before(), limit, calls, bounds);
            self.phase = Phase::Cruising(Cruise::after_drain(None));
        }
    }

    fn is_ramping(&self) -> bool {
        matches!(&self.phase, Phase::Cruising(cruise) if cruise.is_ramping())
    }

    /// No-ops end first, and a controller begins with a resync of them, so the floor may be theirs. On a
    /// shared backend a floor far below the latency is more likely to show the queue of the others.
    fn is_floor_of_no_ops(&self) -> bool {
        self.floor.as_ref().is_some_and(|floor| {
            let has_climbed_alone = self.level > self.start && !floor.is_shared();
            (self.is_ramping() || has_climbed_alone) && self.window.is_no_op(floor.latency)
        })
    }

    /// The calls in flight may be a burst with a long queue of its own, so they must not set the next floor.
    fn start_over(&mut self, calls: Calls) {
        (self.level, self.exact_level) = (self.start, self.start as f64);
        (self.floor, self.phase) = (None, Phase::Cruising(Cruise::ramp()));
        self.last_stale_call = calls.last_serial;
        self.window.restart(self.start, calls);
    }

    fn finished_measurement(&self) -> Option<Measurement> {
        let (error, most_lenience) = match self.is_ramping() {
            true if self.progress < 1.0 => return None,
            true => (ERROR_WHILE_RAMPING, MOST_LENIENCE_WHILE_RAMPING),
            false => (ERROR, MOST_LENIENCE),
        };
        let lenience = (self.window.age() / OLD_WINDOW).sqrt().clamp(1.0, most_lenience);
        self.window.measurement().filter(|it| it.latency.error <= error * lenience)
    }

    fn step(&mut self, measured: Measurement, limit: usize, calls: Calls, bounds: Adaptive) {
        self.progress = 0.0;
        let exact_level = self.next_level(Measurement { limit, ..measured }, bounds);
        self.set_level(exact_level, limit, calls, bounds);
    }

    fn set_level(&mut self, exact_level: f64, limit: usize, calls: Calls, bounds: Adaptive) {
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
            Phase::Draining(drain) => match drain.step(measured, floor) {
                Outcome::Deeper(level) => level,
                Outcome::Over { level, higher_floor } => {
                    self.phase = Phase::Cruising(Cruise::after_drain(higher_floor));
                    level
                }
            },
        }
    }
}

/// What one run adds to `Search::progress`.
fn progress_of(latency: f64) -> f64 {
    if latency >= SURELY_A_CALL {
        1.0 / CALLS_IN_A_STEP
    } else {
        (latency / SELDOM_A_CALL).min(1.0).powi(2) / SHORT_RUNS_IN_A_STEP
    }
}
