//! A drain: lowering the limit for a few windows, to find the latency without a queue.
//!
//! It steps down while the latency falls, and ends in one of four ways:
//!
//! | The latency | Conclusion |
//! |---|---|
//! | Reaches the floor | The floor is confirmed |
//! | Ends below the floor | The floor was too high, and falls at once |
//! | Ends above it, and has held still | The backend has slowed down. The higher floor goes on probation |
//! | Ends above it, and has moved | Other clients keep a queue. This one gives up some of its level |

use super::cruise::Cruise;
use super::floor::{Floor, target_queue};
use super::window::{Latency, Measurement};

/// A step takes away the queue and this much more, on the same scale, but at most half of the limit.
/// On a shared backend it has to make up for clients that do not join.
const DEPTH: f64 = 0.25;
const DEPTH_IF_SHARED: f64 = 0.38;
const SMALLEST_FACTOR: f64 = 0.5;
/// Above the floor it takes this many steps even if the latency does not fall, so that others can join.
/// A client of a shared backend takes one more, under the second level.
const FEWEST_STEPS: u32 = 2;
const ONE_OF_MANY: f64 = 16.0;
/// Those steps go no lower than this share of the level. Windows get longer as the limit falls, and a
/// client with a small share would spend its life in them.
const DEEPEST_WAIT: f64 = 0.3;
/// A lone client takes a latency within this many standard errors for the floor, since each further step
/// costs throughput. Among others that would let the floor creep.
const ERRORS_AT_THE_FLOOR: f64 = 1.6;
/// A *thorough* drain goes on past the floor while the latency falls. Clients whose floors all include the
/// same queue would otherwise confirm them to each other for ever. It costs throughput, so a drain is
/// thorough only after a cruise of so many windows, and only in windows of few rounds.
const LONG_CRUISE: f64 = 24.0;
const SHORT_WINDOW: u32 = 6;
/// At a latency of over this many seconds such a cruise takes too long, so at a small level every drain is thorough.
const LONG_LATENCY: f64 = 3.0;
const SMALL_LEVEL: f64 = 64.0;
/// The latency has held still if all its windows lie within this many standard errors.
const ERRORS_IN_STILLNESS: f64 = 2.0;
/// A latency that stops falling this near the floor is no sign of other clients. It may miss by the second
/// share of its fall as well.
const NEAR_MISS: f64 = 0.11;
const NEAR_MISS_OF_FALL: f64 = 0.1;
/// A client that others kept from the floor returns to its level times `(SMALL_LIMIT / level)` to the
/// power of `YIELDING`. So the largest give up the most, whatever they take the floor to be.
const SMALL_LIMIT: f64 = 4.0;
const YIELDING: f64 = 0.08;
const SMALLEST_YIELD_FACTOR: f64 = 0.7;
/// It does so only from this many target queues on, which spares a client with a small share.
const TOLERATED_QUEUE: f64 = 1.5;
/// The most by which a drain raises the level, as a logarithm.
const LARGEST_RISE: f64 = 0.16;
/// The share of a drain's error that is added to the target, since merging has reduced it.
const ERROR_IN_TARGET: f64 = 0.7;

/// Latencies are logarithms.
#[derive(Debug)]
pub(super) struct Drain {
    /// The level before the drain, and the latency at that level.
    level_before: f64,
    latency_before: f64,
    /// `lowest` leaves out the window before the drain once it has another. That one may straddle the
    /// change that it showed.
    lowest: f64,
    highest: f64,
    steps: u32,
    is_thorough: bool,
}

pub(super) enum Outcome {
    /// The drain goes on, at this level.
    Deeper(f64),
    Over {
        level: f64,
        higher_floor: Option<Latency>,
    },
}

impl Drain {
    /// Also returns the level of its first step.
    pub(super) fn begin(
        level_before: f64,
        cruise: &Cruise,
        last: Measurement,
        floor: &Floor,
    ) -> (Self, f64) {
        let log = last.latency.log;
        let latency_before = log.max(cruise.usual_latency(last));
        let is_thorough = cruise.windows() >= LONG_CRUISE
            || (log.exp() > LONG_LATENCY && level_before < SMALL_LEVEL);
        let drain =
            Self { level_before, latency_before, lowest: log, highest: log, steps: 0, is_thorough };
        (drain, step_down(last.limit, floor.queue(last.latency).max(0.0), floor))
    }

    pub(super) fn level_before(&self) -> f64 {
        self.level_before
    }

    pub(super) fn step(
        &mut self,
        Measurement { latency, limit, rounds }: Measurement,
        floor: &mut Floor,
    ) -> Outcome {
        let (queue, threshold) = (floor.queue(latency), floor.threshold(latency.error));
        // It goes on at the minimum too, where the latency falls as other clients join the drain.
        let is_falling = self.lowest - latency.log > threshold;
        self.lowest = if self.steps == 0 { latency.log } else { self.lowest.min(latency.log) };
        self.highest = self.highest.max(latency.log);
        self.steps += 1;

        let errors = if floor.is_shared() { 1.0 } else { ERRORS_AT_THE_FLOOR };
        let is_at_floor = queue.abs() < floor.threshold(errors * latency.error);
        if is_at_floor && !(self.is_thorough && is_falling && rounds <= SHORT_WINDOW) {
            floor.confirm(latency);
            return self.return_to_target(floor.latency.log, latency.error, LARGEST_RISE, None);
        }
        let next = step_down(limit, queue.abs(), floor);
        let is_one_of_many = floor.is_shared() && self.level_before < ONE_OF_MANY;
        let fewest_steps = FEWEST_STEPS + u32::from(is_one_of_many);
        if is_falling {
            return Outcome::Deeper(next);
        } else if queue > 0.0 && self.steps < fewest_steps {
            return Outcome::Deeper(next.max(DEEPEST_WAIT * self.level_before).min(limit as f64));
        }

        // The lowest of several noisy windows is too low, by about one error.
        let found = Latency { log: latency.log.min(self.lowest + latency.error), ..latency };
        let stillness = floor.threshold(ERRORS_IN_STILLNESS * latency.error);
        // The client's own queue has gone, and the floor that it had was a little too low.
        let near = NEAR_MISS + NEAR_MISS_OF_FALL * (self.latency_before - found.log);
        let is_near_miss = floor.queue(found) < near;
        if floor.queue(found) < 0.0 {
            floor.note_moved();
            floor.latency = found;
            self.return_to_target(found.log, found.error, 0.0, None)
        } else if self.highest - self.lowest < stillness || is_near_miss {
            floor.note_moved();
            self.return_to_target(found.log, found.error, 0.0, Some(found))
        } else {
            floor.note_sharing(found);
            let (queue, target) = (
                self.latency_before - floor.latency.log,
                target_queue(self.level_before, latency.error),
            );
            let factor = if queue > TOLERATED_QUEUE * target {
                (SMALL_LIMIT / self.level_before).powf(YIELDING).clamp(SMALLEST_YIELD_FACTOR, 1.0)
            } else {
                (target - queue).clamp(0.0, LARGEST_RISE).exp()
            };
            Outcome::Over { level: self.level_before * factor, higher_floor: None }
        }
    }

    /// Latency is proportional to the load once there is a queue. So if all clients take the queue
    /// out of their levels, together they are at the capacity. Then each adds its target.
    fn return_to_target(
        &self,
        floor: f64,
        error: f64,
        largest_rise: f64,
        higher_floor: Option<Latency>,
    ) -> Outcome {
        let queue = (self.latency_before - floor).max(0.0);
        let target = target_queue(self.level_before * (-queue).exp(), ERROR_IN_TARGET * error);
        Outcome::Over {
            level: self.level_before * (target - queue).min(largest_rise).exp(),
            higher_floor,
        }
    }
}

fn step_down(limit: usize, queue: f64, floor: &Floor) -> f64 {
    let (limit, depth) = (limit as f64, if floor.is_shared() { DEPTH_IF_SHARED } else { DEPTH });
    (limit * (-queue - depth).exp().max(SMALLEST_FACTOR)).round().min(limit - 1.0)
}
