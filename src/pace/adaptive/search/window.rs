//! Measuring the latency at one limit.
//!
//! A *window* collects the latencies of calls until their mean is precise enough. It is counted in
//! *rounds*, each of which is the time in which most calls in flight end. No-ops get a weight near zero.

use std::array::from_fn;

use crate::pace::adaptive::call::Calls;

/// Latencies are averaged as this power of themselves. A plain mean would be at the mercy of a few
/// long calls, and a mean of logarithms would take a short queue for a long one.
const POWER: f64 = 0.35;
/// The first round began under another limit, so its calls are left out.
const SETTLING_ROUNDS: u32 = 1;
/// A call under this share of the usual latency is taken for a no-op, within these bounds in seconds.
/// No-ops say nothing about the backend, and would drown what the others say.
const NO_OP_SHARE: f64 = 0.1;
const LONGEST_NO_OP: [f64; 2] = [0.000_25, 0.5];
/// What look like no-ops may be calls that have got faster, so they slowly become what is usual.
const NO_OP_WEIGHT_IN_USUAL: f64 = 1.0 / 64.0;
/// The share of the usual latency's weight that outlasts a window.
const USUAL_MEMORY: f64 = 0.9;
/// A few samples can miss every long call, so the variance is taken to be at least this share of the
/// last window's. And a backend that queues makes successive latencies alike, which hides some more.
const VARIANCE_MEMORY: f64 = 0.75;
const LEAST_VARIANCE: f64 = 0.02;
const FEWEST_SAMPLES: usize = 12;
/// No-ops in a row are a lull once they have taken so many times the longest no-op, or about ten calls.
const LULL: f64 = 100.0;

#[derive(Debug, Clone, Copy)]
pub(super) struct Latency {
    /// The natural logarithm of the latency in seconds, so that a difference is a ratio.
    pub(super) log: f64,
    /// The standard error of `log`. It is above zero.
    pub(super) error: f64,
}

impl Latency {
    /// The best estimate from two measurements of the same latency.
    pub(super) fn merge(self, other: Self) -> Self {
        let both = self.error.hypot(other.error);
        let log = self.log + (other.log - self.log) * (self.error / both).powi(2);
        Self { log, error: self.error * other.error / both }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Measurement {
    pub(super) limit: usize,
    pub(super) latency: Latency,
    pub(super) rounds: u32,
}

#[derive(Debug, Default)]
pub(super) struct Window {
    limit: usize,
    rounds: u32,
    /// The sum of the latencies, in seconds.
    time_in_calls: f64,
    round: Round,
    /// The sum of the latencies since the last that was no no-op.
    time_in_no_ops: f64,
    /// Of the calls that began in this window, and of those up to `last_earlier_call`.
    fresh: WeightedMean,
    earlier: WeightedMean,
    last_earlier_call: u64,
    /// The limit against the last window's.
    growth: f64,
    usual: UsualLatency,
    /// What `usual` took for the longest no-op when the samples began.
    first_longest_no_op: f64,
    /// The logarithm of the last window's latency, and the variance of its samples.
    last: Option<(f64, f64)>,
}

impl Window {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, growth: 1.0, ..Self::default() }
    }

    pub(super) fn limit(&self) -> usize {
        self.limit
    }

    /// The seconds for which it has been measuring. Idle time does not count.
    pub(super) fn age(&self) -> f64 {
        self.time_in_calls / self.limit as f64
    }

    pub(super) fn is_no_op(&self, latency: Latency) -> bool {
        latency.log.exp() < self.usual.longest_no_op()
    }

    /// Whether only no-ops have come for a long time.
    pub(super) fn is_in_lull(&self) -> bool {
        self.time_in_no_ops >= LULL * self.usual.longest_no_op()
    }

    pub(super) fn restart(&mut self, limit: usize, calls: Calls) {
        let samples = Some(self.samples()).filter(|it| it.weight() >= FEWEST_SAMPLES as f64);
        *self = Self {
            last_earlier_call: calls.last_serial,
            growth: limit as f64 / self.limit as f64,
            usual: UsualLatency(self.usual.0.map(|sum| sum * USUAL_MEMORY)),
            first_longest_no_op: self.usual.longest_no_op(),
            last: samples.map(|samples| samples.log_and_variance()).or(self.last),
            ..Self::new(limit)
        };
    }

    /// `latency` is in seconds, and is given only for a call that says what the limit does.
    pub(super) fn note_end(&mut self, serial: u64, latency: Option<f64>, calls: Calls) {
        self.round.note_end(serial);
        // A paused clock gives latencies of zero.
        let Some(latency) = latency.map(|latency| latency.max(1e-6)) else { return };
        let weight = self.usual.weigh(latency);
        self.time_in_no_ops = if weight < 0.5 { self.time_in_no_ops + latency } else { 0.0 };
        self.time_in_calls += latency;
        let longest_no_op = self.usual.longest_no_op();
        if longest_no_op > 2.0 * self.first_longest_no_op {
            // The samples so far may be no-ops that passed for calls, and would drown the rest in variance.
            (self.fresh, self.earlier, self.last) = Default::default();
            self.first_longest_no_op = longest_no_op;
        }
        if self.rounds > SETTLING_ROUNDS {
            let is_earlier = serial <= self.last_earlier_call;
            let samples = if is_earlier { &mut self.earlier } else { &mut self.fresh };
            samples.add(latency.powf(POWER), weight);
        }
        if self.round.is_over() {
            self.round = Round::of(calls);
            self.rounds = self.rounds.saturating_add(1);
        }
    }

    /// Once it has a whole round after the settling, and enough samples to judge their variance.
    pub(super) fn measurement(&self) -> Option<Measurement> {
        let (limit, rounds, count) =
            (self.limit, self.rounds, self.fresh.weight() + self.earlier.weight());
        if rounds < SETTLING_ROUNDS + 2 || count < FEWEST_SAMPLES.max(limit / 2) as f64 {
            return None;
        }
        let (log, variance) = self.samples().log_and_variance();
        let last_variance = self.last.map_or(0.0, |(_, variance)| variance);
        let variance = variance.max(VARIANCE_MEMORY * last_variance).max(LEAST_VARIANCE);
        Some(Measurement {
            limit,
            latency: Latency { log, error: (variance / count).sqrt() },
            rounds,
        })
    }

    /// The earlier calls that end here are the long ones, so they are weighed as if they had begun at the
    /// present rate. The rate follows the limit only as far as the latency does not.
    fn samples(&self) -> WeightedMean {
        let samples = self.fresh.with(self.earlier, self.growth);
        match self.last {
            Some((last, _)) if self.growth != 1.0 && samples.weight() > 0.0 => {
                let rate = self.growth * (last - samples.log_and_variance().0).exp();
                self.fresh
                    .with(self.earlier, rate.clamp(self.growth.min(1.0), self.growth.max(1.0)))
            }
            _ => samples,
        }
    }
}

/// The geometric mean of the latencies, each weighed by its own length, so that no share of no-ops
/// can outvote the calls. It holds the sums of the weights, and of the weighed logarithms.
#[derive(Debug, Clone, Copy, Default)]
struct UsualLatency([f64; 2]);

impl UsualLatency {
    fn longest_no_op(&self) -> f64 {
        let [weights, logs] = self.0;
        let usual = if weights > 0.0 { (logs / weights).exp() } else { 0.0 };
        (NO_OP_SHARE * usual).clamp(LONGEST_NO_OP[0], LONGEST_NO_OP[1])
    }

    /// Adds a latency, and returns its weight as a sample: 1 for a call, and near 0 for a no-op.
    fn weigh(&mut self, latency: f64) -> f64 {
        let ([weights, logs], weight) = (self.0, (latency / self.longest_no_op()).min(1.0).powi(4));
        let time = latency * weight.max(NO_OP_WEIGHT_IN_USUAL);
        self.0 = [weights + time, logs + time * latency.ln()];
        weight
    }
}

/// Of latencies to the `POWER`.
#[derive(Debug, Clone, Copy, Default)]
struct WeightedMean {
    /// The sums of weight times 1 and x.
    sums: [f64; 2],
    /// The sums of squared weight times 1, x and x squared.
    squares: [f64; 3],
}

impl WeightedMean {
    fn add(&mut self, x: f64, weight: f64) {
        self.sums = [self.sums[0] + weight, self.sums[1] + weight * x];
        self.squares
            .iter_mut()
            .zip([1.0, x, x * x])
            .for_each(|(sum, term)| *sum += weight * weight * term);
    }

    fn weight(&self) -> f64 {
        self.sums[0]
    }

    /// Both together, with the other's weights times `factor`.
    fn with(self, other: Self, factor: f64) -> Self {
        Self {
            sums: from_fn(|at| self.sums[at] + factor * other.sums[at]),
            squares: from_fn(|at| self.squares[at] + factor * factor * other.squares[at]),
        }
    }

    /// The variance is that of one sample, on the scale of the logarithm.
    fn log_and_variance(&self) -> (f64, f64) {
        let (mean, [one, x, xx]) = (self.sums[1] / self.sums[0], self.squares);
        let variance = (xx - 2.0 * mean * x + mean * mean * one).max(0.0) / one;
        (mean.ln() / POWER, variance / (mean * POWER).powi(2))
    }
}

/// The time in which most of the calls that were in flight at its start have ended. A count of calls
/// would not do, since a few long ones can hold all the workers while many short ones go by.
#[derive(Debug, Default)]
struct Round {
    last_serial: u64,
    left: usize,
    /// So that calls which hang cannot make it last for ever.
    ends_left: usize,
}

impl Round {
    fn of(calls: Calls) -> Self {
        let left = calls.in_flight - calls.in_flight / 4;
        Self { last_serial: calls.last_serial, left, ends_left: left.saturating_mul(50) }
    }

    fn note_end(&mut self, serial: u64) {
        if self.is_over() {
            return;
        }
        self.left = self.left.saturating_sub(usize::from(serial <= self.last_serial));
        self.ends_left = self.ends_left.saturating_sub(1);
    }

    fn is_over(&self) -> bool {
        self.left == 0 || self.ends_left == 0
    }
}
