//! Between two drains: steering the limit towards the target queue, and watching for a change.
//!
//! The backend *has room* while its queue is well under the target. Each step up is then twice the last,
//! and once the steps are large the cruise is a *ramp*. Without room the limit moves a little towards
//! the target. The cruise ends when the latency moves, when a ramp finds a queue, or when a drain is due.

use super::floor::{Floor, target_queue};
use super::window::{Latency, Measurement};

/// Under this share of the target, the backend has room. A ramp goes on to the second, and so
/// does a limit that cannot rise.
const ROOM: f64 = 0.42;
const ROOM_WHILE_RAMPING: f64 = 0.9;
/// A queue under this many standard errors may be noise. A ramp asks for more, since one that ends
/// early takes long to make up for.
const ERRORS_IN_A_QUEUE: f64 = 2.0;
const ERRORS_WHILE_RAMPING: f64 = 3.0;
/// While there is room, each step up is twice the last. They are measured in target queues.
const FIRST_STRIDE: f64 = 0.3;
const RAMPING_STRIDE: f64 = 1.0;
const LONGEST_STRIDE: f64 = 20.0;
const LARGEST_FACTOR: f64 = 2.0;
/// Without room, a step is this share of the distance to the target. That is bounded, so that a stale
/// floor does little harm before the next drain.
const GAIN: f64 = 0.15;
const LARGEST_DISTANCE: f64 = 0.13;
/// The latency has moved if it is this many standard errors from the usual one.
const ERRORS_IN_A_MOVE: f64 = 1.8;
/// A rise calls for a drain only if it ends at more than this many target queues.
const LONG_QUEUE: f64 = 1.45;
/// The weight of the last window in the usual latency.
const SMOOTHING: f64 = 0.25;
/// How long the latency must hold still after a drain, for a higher floor to be believed.
const ROUNDS_OF_PROBATION: u32 = 9;
/// A window counts for less if a drain has little to find: with room that the limit may not use, or
/// with a short queue on a shared backend, where a drain would only give away a share.
const QUIET_WINDOW: f64 = 0.15;

#[derive(Debug, Default)]
pub(super) struct Cruise {
    windows: f64,
    /// The size of the last step up, or zero if there was no room.
    stride: f64,
    /// The logarithm of the recent latency.
    usual: Option<f64>,
    /// The logarithm of the limit at which that was measured.
    usual_limit: Option<f64>,
    /// A higher floor on probation, and the rounds that it has lasted.
    higher_floor: Option<(Latency, u32)>,
}

impl Cruise {
    /// Doubles the limit from the start.
    pub(super) fn ramp() -> Self {
        Self { stride: LONGEST_STRIDE, ..Self::default() }
    }

    pub(super) fn after_drain(higher_floor: Option<Latency>) -> Self {
        Self { higher_floor: higher_floor.map(|floor| (floor, 0)), ..Self::default() }
    }

    pub(super) fn is_ramping(&self) -> bool {
        self.stride > RAMPING_STRIDE
    }

    /// Those in which a drain had little to find count for less.
    pub(super) fn windows(&self) -> f64 {
        self.windows
    }

    pub(super) fn usual_latency(&self, measured: Measurement) -> f64 {
        self.usual.unwrap_or(measured.latency.log)
    }

    /// The factor by which to change the limit, or `None` if it is time to drain. A limit that
    /// `is_capped` cannot rise.
    pub(super) fn step(
        &mut self,
        measured: Measurement,
        is_capped: bool,
        floor: &mut Floor,
    ) -> Option<f64> {
        let Measurement { latency, limit, rounds } = measured;
        let error = latency.error.hypot(floor.latency.error);
        let (queue, target) = (floor.queue(latency), target_queue(limit as f64, error));
        let room = if self.is_ramping() || is_capped { ROOM_WHILE_RAMPING } else { ROOM };
        let noise =
            error * if self.is_ramping() { ERRORS_WHILE_RAMPING } else { ERRORS_IN_A_QUEUE };
        // A queue that may be an error in the floor must not keep a lone client from rising.
        let has_room = queue < room * target || (queue < noise && !floor.is_shared());

        // A ramp has to refine the floor, which began as one window. After that only a lower latency
        // does, or the floor would creep after a queue that grows slowly.
        let is_the_floor = self.is_ramping() && self.usual.is_none();
        if !is_the_floor && queue < if self.is_ramping() { noise } else { 0.0 } {
            floor.latency = floor.latency.merge(latency);
        }

        let usual = self.usual_latency(measured);
        let (rise, threshold) = (latency.log - usual, floor.threshold(ERRORS_IN_A_MOVE * error));
        // Among small limits, one call more or less is enough to move the latency. That calls for no drain.
        let log_limit = (limit as f64).ln();
        let own_fall = self.usual_limit.unwrap_or(log_limit) - log_limit;
        let has_risen = rise > threshold + (-own_fall).max(0.0)
            && queue > LONG_QUEUE * floor.sensitivity() * target;
        let has_moved = has_risen || -rise > threshold + own_fall.max(0.0);
        // A ramp ends where its queue begins, or in noise. Only a drain can tell which. Until then its
        // latency is near the floor, and a move calls for none.
        let is_doubling = self.is_ramping() && !is_capped;
        let needs_drain = (has_moved && !is_doubling) || (self.is_ramping() && !has_room);
        self.windows += match (has_room, is_capped) {
            (true, true) => QUIET_WINDOW,
            (true, false) if self.is_ramping() => 0.0,
            _ if floor.is_shared() && queue < target => QUIET_WINDOW,
            _ => 1.0,
        };
        if needs_drain || self.windows >= floor.windows_between_drains() {
            return None;
        }
        self.usual = Some(usual + SMOOTHING * rise);
        self.usual_limit = Some(log_limit + (1.0 - SMOOTHING) * own_fall);

        if let Some((higher, lasted)) = self.higher_floor.take() {
            match lasted.saturating_add(rounds) {
                ROUNDS_OF_PROBATION.. => floor.latency = higher,
                lasted => self.higher_floor = Some((higher, lasted)),
            }
            Some(1.0)
        } else if has_room && is_capped {
            // The ceiling may lift, and must not let a doubling through.
            self.stride = self.stride.min(FIRST_STRIDE);
            Some(1.0)
        } else if has_room {
            self.stride = (2.0 * self.stride).clamp(FIRST_STRIDE, LONGEST_STRIDE);
            Some((self.stride * target).exp().min(LARGEST_FACTOR))
        } else {
            self.stride = 0.0;
            Some((GAIN * (target - queue).clamp(-LARGEST_DISTANCE, LARGEST_DISTANCE)).exp())
        }
    }
}
