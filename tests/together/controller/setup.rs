//! The settings of a generated controller, and what happens to it. Every time is a whole number of ticks.

use std::time::Duration;

use arbitrary::Arbitrary;
use keylane::{Adaptive, Backoff, Jitter, Rate, WorkQueue};

pub const TICK: Duration = Duration::from_secs(1);
pub const TIMEOUT: u32 = 12;
pub const LONGEST_BACKOFF: u32 = 4;
/// How long a queue that depends on a run gives it to end a wait that the queue knows nothing of.
pub const PATIENCE: u32 = 30;
/// A queue's rate, and the throttle's, as so many in so many ticks.
pub const RATE: (u32, u32) = (3, 2);
pub const BUDGET: (u32, u32) = (4, 2);
/// The upper bound of the adaptive limit.
pub const ADAPTIVE_CALLS: usize = 2;
pub const TENANTS: u8 = 3;
/// Keys arrive, and disturbances and the shutdown begin, before this tick.
pub const LAST_EVENT: u32 = 24;

/// Two queues that share every lock, throttle and limit.
#[derive(Debug, Clone, Copy, Default, Arbitrary)]
pub struct Setup {
    pub queues: [QueueSetup; 2],
    pub uses_both_queues: bool,
    pub slots: u8,
    pub has_zones: bool,
    pub heavy_demands: bool,
    pub shares_limit: bool,
    pub syncs: Syncs,
    pub disturbances: [Option<(u8, Disturbance)>; 2],
    /// Of the first queue. The second goes on.
    pub shutdown: Option<(u8, Shutdown)>,
}

#[derive(Debug, Clone, Copy, Default, Arbitrary)]
pub struct QueueSetup {
    pub workers: u8,
    pub group_limit: u8,
    pub runner: Runner,
    /// Its eight bits are the settings below, so that a whole setup decodes from a few bytes.
    pub flags: u8,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Arbitrary)]
pub enum Runner {
    #[default]
    Run,
    RunOwned,
    Get,
}

/// How the limit hears what is in flight.
#[derive(Debug, Clone, Copy, Default, PartialEq, Arbitrary)]
pub enum Syncs {
    #[default]
    Never,
    EachTick,
    /// The answer is a tick old when it arrives.
    EachTickLate,
}

/// Begins at a tick, and is over a few ticks later.
#[derive(Debug, Clone, Copy, PartialEq, Arbitrary)]
pub enum Disturbance {
    /// Of the first queue.
    Pause,
    CloseLimit,
    Resync,
    /// A 429, which pauses the throttle.
    TooManyRequests,
    Outage,
}

#[derive(Debug, Clone, Copy, PartialEq, Arbitrary)]
pub enum Shutdown {
    Close,
    Drain,
    Abort,
}

impl Setup {
    pub fn slots(&self) -> usize {
        usize::from(self.slots % 3 + 1) * if self.heavy_demands { 2 } else { 1 }
    }

    pub fn zone_limit(&self) -> usize {
        if self.has_zones { 1 + usize::from(self.heavy_demands) } else { usize::MAX }
    }
}

impl QueueSetup {
    pub const FAIR: u8 = 1;
    pub const WEIGHTED: u8 = 2;
    const DEBOUNCED: u8 = 4;
    const PACED: u8 = 8;
    const TIMES_OUT: u8 = 16;
    pub const KEEPS_WORKERS: u8 = 32;
    pub const ADAPTIVE: u8 = 64 | 128;

    fn has(&self, flags: u8) -> bool {
        self.flags & flags == flags
    }

    pub fn is_fair(&self) -> bool {
        self.has(Self::FAIR)
    }

    pub fn is_paced(&self) -> bool {
        self.has(Self::PACED)
    }

    pub fn is_adaptive(&self) -> bool {
        self.has(Self::ADAPTIVE)
    }

    /// An item has no timeout.
    pub fn times_out(&self) -> bool {
        self.has(Self::TIMES_OUT) && self.runner != Runner::Get
    }

    /// Whether its handlers also wait in the ways that keep a worker. A queue cannot see those of an item.
    pub fn keeps_workers(&self) -> bool {
        self.has(Self::KEEPS_WORKERS) && self.runner != Runner::Get
    }

    /// Beside those that hang for good.
    pub fn workers(&self) -> usize {
        usize::from(self.workers % 4 + 1)
    }

    pub fn group_limit(&self) -> Option<usize> {
        Some(usize::from(self.group_limit % 4).div_ceil(2)).filter(|&limit| limit > 0)
    }

    fn weight_of(&self, tenant: u8) -> u32 {
        if self.has(Self::WEIGHTED) { u32::from(tenant) + 1 } else { 1 }
    }

    /// In which each tenant has one turn.
    pub fn turns_in_a_round(&self) -> u32 {
        if self.is_fair() { (0..TENANTS).map(|tenant| self.weight_of(tenant)).sum() } else { 1 }
    }

    /// `groups` and `tenants` have an entry for each key.
    pub fn build(
        self,
        groups: Vec<Option<u8>>,
        tenants: Vec<u8>,
        concurrency: usize,
    ) -> WorkQueue<usize> {
        let mut builder = WorkQueue::builder()
            .name("together")
            .concurrency(concurrency)
            .jitter(Jitter::none())
            .seed(0)
            .backoff(Backoff::exponential(TICK, LONGEST_BACKOFF * TICK));
        if let Some(limit) = self.group_limit() {
            builder = builder.group_by(move |&key: &usize| groups[key], limit);
        }
        if self.is_fair() {
            builder =
                builder.fair_by_weighted(move |&key| tenants[key], move |&it| self.weight_of(it));
        }
        if self.has(Self::DEBOUNCED) {
            builder = builder.debounce(TICK, 3 * TICK);
        }
        if self.is_paced() {
            builder = builder.rate(Rate::window(RATE.0, RATE.1 * TICK));
        }
        if self.times_out() {
            builder = builder.timeout(TIMEOUT * TICK);
        }
        if self.is_adaptive() {
            // It notices outages, and its concurrency stays one that the backend can check.
            builder = builder.adaptive(Adaptive::between(concurrency, concurrency));
        }
        builder.build().unwrap()
    }
}
