//! The settings that a seed stands for.

use std::time::Duration;

use fastrand::Rng;
use keylane::Backoff;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// One process at a time, and no Lease of its own.
    Alone,
    Elected,
    Sharded,
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub replicas: usize,
    pub mode: Mode,
    /// No faults, only rolling restarts, in which no last run may be lost.
    pub is_calm: bool,
    pub has_last_runs: bool,
    /// Each job takes a cluster lock that it shares with others.
    pub has_locks: bool,
    /// The controllers ask for lists that may be stale.
    pub allows_stale_lists: bool,
    pub lease: Duration,
    pub jobs: usize,
    pub limit: usize,
    pub concurrency: usize,
    /// How long the faults and the edits go on.
    pub duration: Duration,
    /// A job asks for its slot also while it runs.
    pub asks_again: bool,
    /// Two jobs get all the edits, so a replica that lags can be several runs behind.
    pub has_hot_jobs: bool,
    /// A manager runs a second controller, of tenants, in the same mode.
    pub has_tenants: bool,
    /// Or else a local one, which shards cannot have.
    pub has_cluster_limit: bool,
    /// The operator's client comes from `track_writes`.
    pub is_tracked: bool,
    pub calls_wrote: bool,
    /// Each replica's watches are always behind, by up to this long.
    pub steady_lag: Duration,
    /// A manager also runs a controller of gadgets, with faults that never heal.
    pub has_gadgets: bool,
    /// A tenant's reconcile gives up on a write sooner than a late one may commit.
    pub is_impatient: bool,
    /// A bug in the operator that no seed draws, to show that a leak is found.
    pub forgets_machines: bool,
}

impl Scenario {
    pub fn from_seed(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        // The cost of shards grows with the square of their members, so large sets are rare.
        let (replicas, mode) = match seed {
            _ if seed % 500 == 499 => (50, Mode::Sharded),
            _ if matches!(seed % 500, 399 | 449) => (rng.usize(10..50), Mode::Sharded),
            _ if seed % 200 == 50 => (50, Mode::Elected),
            _ if seed % 200 == 150 => (rng.usize(10..50), Mode::Elected),
            _ if seed % 40 == 24 => (rng.usize(5..10), Mode::Sharded),
            _ if seed % 10 == 7 => (1, Mode::Alone),
            _ => (
                [1, 2, 2, 2, 2, 3, 3, 4][rng.usize(..8)],
                if rng.bool() { Mode::Sharded } else { Mode::Elected },
            ),
        };
        let (lease, is_calm) = (Duration::from_secs([9, 15, 30][rng.usize(..3)]), rng.u8(..5) == 0);
        Self {
            seed,
            has_gadgets: seed % 4 == 3 && !is_calm && replicas < 5,
            replicas,
            mode,
            is_calm,
            has_last_runs: is_calm || rng.u8(..4) > 0,
            has_locks: rng.u8(..4) == 0,
            allows_stale_lists: rng.bool(),
            lease,
            jobs: rng.usize(3..8) + replicas / 2,
            limit: rng.usize(1..4) + replicas / 5,
            concurrency: rng.usize(1..5),
            duration: lease * rng.u32(2..if replicas >= 10 { 4 } else { 6 }),
            asks_again: rng.u8(..4) == 0,
            has_hot_jobs: rng.u8(..4) == 0,
            has_tenants: rng.bool(),
            has_cluster_limit: rng.u8(..4) == 0 || mode == Mode::Sharded,
            is_tracked: rng.bool(),
            calls_wrote: rng.u8(..4) == 0,
            steady_lag: if rng.u8(..3) == 0 { lease / 5 } else { Duration::ZERO },
            is_impatient: !is_calm && rng.bool(),
            forgets_machines: false,
        }
    }

    /// Whether it has each of the facilities that every mode is to be seen with.
    pub fn facilities(&self) -> [(&'static str, bool); 11] {
        [
            ("tenants on a tracked client", self.has_tenants && self.is_tracked),
            ("tenants on an untracked client", self.has_tenants && !self.is_tracked),
            (
                "impatience on a tracked client",
                self.has_tenants && self.is_impatient && self.is_tracked,
            ),
            (
                "impatience on an untracked client",
                self.has_tenants && self.is_impatient && !self.is_tracked,
            ),
            ("no faults", self.is_calm),
            ("last runs", self.has_last_runs),
            ("locks", self.has_locks),
            ("gadgets", self.has_gadgets),
            ("a cluster limit", self.has_cluster_limit),
            ("wrote", self.calls_wrote),
            ("steady lag", !self.steady_lag.is_zero()),
        ]
    }

    /// The replicas and the server take turns to run for this long.
    pub fn tick(&self) -> Duration {
        self.lease / 150
    }

    pub fn backoff(&self) -> Backoff {
        Backoff::exponential(self.lease / 30, self.lease / 3)
    }

    /// By when everything is done once the faults and the edits have stopped: a watch's longest
    /// backoff, time to fail over and to take back leaked slots, and the work itself.
    pub fn settling_bound(&self) -> Duration {
        let at_once = if self.has_locks { 1 } else { self.limit.min(self.concurrency) };
        let hangs = if self.has_gadgets { crate::gadgets::HANG_BOUND } else { Duration::ZERO };
        Duration::from_secs(60) + hangs + self.lease * (6 + self.jobs.div_ceil(at_once) as u32)
    }
}

/// A whole number of milliseconds, up to `longest`.
pub fn up_to(longest: Duration, rng: &mut Rng) -> Duration {
    Duration::from_millis(rng.u64(..=longest.as_millis() as u64))
}
