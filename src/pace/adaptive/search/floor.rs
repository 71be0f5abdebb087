//! What the drains have found out: the latency without a queue, and whether others share the backend.

use super::window::Latency;

/// The target queue at a limit of 1. It falls with this power of the limit, so of two clients that see
/// the same queue, the one with the smaller share rises or the other falls.
const TARGET_AT_ONE: f64 = 0.52;
const TARGET_EXPONENT: f64 = -0.37;
/// A change under this is ignored, however precisely it was measured.
const LEAST_CHANGE: f64 = 0.033;
/// The first window's error counts so many times. If it has missed the long calls, it has missed their
/// variance too, and no earlier window tells it so.
const FIRST_ERROR_FACTOR: f64 = 1.5;
/// The backend counts as shared for this many drains after one that showed other clients.
const DRAINS_OF_SHARING: u32 = 20;
/// The lowest of many noisy windows is too low, and no drain would ever reach it. So one that ends above
/// the floor raises it by this share of the way, and by at most the second.
const LEAK: f64 = 0.2;
const LARGEST_LEAK: f64 = 0.025;
/// On a shared backend, thresholds shrink to this share, since one client's drain moves little.
const SENSITIVITY_IF_SHARED: f64 = 0.75;
/// The windows between two drains. Each drain that confirms the floor doubles them.
const SHORTEST_INTERVAL: f64 = 3.0;
const LONGEST_INTERVAL: f64 = 50.0;

/// The queue that a client aims at. Noise raises it, so that noise does not cost throughput.
pub(super) fn target_queue(limit: f64, error: f64) -> f64 {
    TARGET_AT_ONE * limit.powf(TARGET_EXPONENT) + error
}

#[derive(Debug)]
pub(super) struct Floor {
    pub(super) latency: Latency,
    /// For how many more drains the backend counts as shared.
    sharing: u32,
    /// The windows between two drains.
    interval: f64,
}

impl Floor {
    pub(super) fn new(latency: Latency) -> Self {
        let latency = Latency { error: FIRST_ERROR_FACTOR * latency.error, ..latency };
        Self { latency, sharing: 0, interval: SHORTEST_INTERVAL }
    }

    /// The logarithm of a latency over the floor.
    pub(super) fn queue(&self, latency: Latency) -> f64 {
        latency.log - self.latency.log
    }

    pub(super) fn is_shared(&self) -> bool {
        self.sharing > 0
    }

    /// A factor on every threshold.
    pub(super) fn sensitivity(&self) -> f64 {
        if self.is_shared() { SENSITIVITY_IF_SHARED } else { 1.0 }
    }

    /// The least difference of two latencies that counts, if noise could explain `noise` of it.
    pub(super) fn threshold(&self, noise: f64) -> f64 {
        (LEAST_CHANGE + noise) * self.sensitivity()
    }

    pub(super) fn windows_between_drains(&self) -> f64 {
        self.interval
    }

    /// For a drain that found the floor where it was. Its finding weighs as much as all before it.
    pub(super) fn confirm(&mut self, found: Latency) {
        self.latency = Latency { error: found.error, ..self.latency }.merge(found);
        self.interval = (2.0 * self.interval).min(LONGEST_INTERVAL);
        self.sharing = self.sharing.saturating_sub(1);
    }

    /// For a drain that found it elsewhere. That may be noise, so the next comes soon.
    pub(super) fn note_moved(&mut self) {
        self.interval = 2.0 * SHORTEST_INTERVAL;
        self.sharing = self.sharing.saturating_sub(1);
    }

    /// For a drain during which others moved the latency, and kept it above the floor.
    pub(super) fn note_sharing(&mut self, found: Latency) {
        self.latency.log += (LEAK * self.queue(found)).min(LARGEST_LEAK);
        (self.interval, self.sharing) = (SHORTEST_INTERVAL, DRAINS_OF_SHARING);
    }
}
