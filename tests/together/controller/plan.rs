//! What a generated controller is made of. Every time is a whole number of ticks.

use std::time::Duration;

use arbitrary::Arbitrary;
use keylane::{Backoff, Demand, Jitter, Priority, Rate, WorkQueue};

pub const TICK: Duration = Duration::from_millis(10);
pub const TIMEOUT: u32 = 6;
pub const LONGEST_BACKOFF: u32 = 4;
/// The queue's rate, and the throttle's, as so many in so many ticks.
pub const RATE: (u32, u32) = (3, 2);
pub const BUDGET: (u32, u32) = (4, 2);
const TENANTS: u8 = 3;

#[derive(Debug, Clone, Copy, Arbitrary)]
pub struct Setup {
    workers: u8,
    group_limit: u8,
    slots: u8,
    zone_limit: u8,
    fair: bool,
    weighted: bool,
    debounced: bool,
    pub paced: bool,
    pub times_out: bool,
    pub heavy_demands: bool,
    shares_limit: bool,
    pub disturbance: Option<(u8, Disturbance)>,
    pub keeps_tasks: bool,
}

/// Begins at a tick, and is over a few ticks later.
#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum Disturbance {
    Pause,
    LowerLimit,
    Resync,
    Listing,
}

impl Setup {
    /// Beside those that hang for good.
    pub fn workers(&self) -> usize {
        usize::from(self.workers % 4 + 1)
    }

    pub fn group_limit(&self) -> Option<usize> {
        Some(usize::from(self.group_limit % 4).div_ceil(2).min(2)).filter(|&limit| limit > 0)
    }

    fn weight_of(&self, tenant: u8) -> u32 {
        if self.weighted { u32::from(tenant) + 1 } else { 1 }
    }

    /// In which each tenant has one turn.
    pub fn hand_outs_in_a_round(&self) -> u32 {
        if self.fair { (0..TENANTS).map(|tenant| self.weight_of(tenant)).sum() } else { 1 }
    }

    pub fn slots(&self) -> usize {
        usize::from(self.slots % 3 + 1) * if self.heavy_demands { 2 } else { 1 }
    }

    pub fn zone_limit(&self) -> usize {
        if self.zone_limit % 2 == 0 { usize::MAX } else { 1 + usize::from(self.heavy_demands) }
    }

    /// Whether permits come from the limit that has the named slots. The guide warns against that
    /// beside groups: a run that waits for a permit keeps the room that a holder needs to release.
    pub fn shares_limit(&self) -> bool {
        self.shares_limit && self.group_limit().is_none()
    }

    pub fn queue(self, objects: Vec<Object>, concurrency: usize) -> WorkQueue<usize> {
        let mut builder = WorkQueue::builder()
            .name("together")
            .concurrency(concurrency)
            .jitter(Jitter::none())
            .backoff(Backoff::exponential(TICK, LONGEST_BACKOFF * TICK));
        if let Some(limit) = self.group_limit() {
            let groups = Vec::from_iter(objects.iter().map(Object::group));
            builder = builder.group_by(move |&key: &usize| groups[key], limit);
        }
        if self.fair {
            let weight_of = move |&tenant: &u8| self.weight_of(tenant);
            builder =
                builder.fair_by_weighted(move |&key| objects[key].tenant % TENANTS, weight_of);
        }
        if self.debounced {
            builder = builder.debounce(TICK, 3 * TICK);
        }
        if self.paced {
            builder = builder.rate(Rate::window(RATE.0, RATE.1 * TICK));
        }
        if self.times_out {
            builder = builder.timeout(TIMEOUT * TICK);
        }
        builder.build().unwrap()
    }
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub struct Object {
    role: u8,
    group: u8,
    tenant: u8,
    priority: u8,
    arrival: u8,
    call: u8,
    lock: u8,
    weight: u8,
    slot: u8,
    failures: u8,
    pub failure: Failure,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    /// Is done after a few runs.
    Finite,
    /// The same, but its flight fails and spends the failure budget for a while.
    Breaks,
    RemovedAt(u32),
    RequeuesForEver,
    HangsForEver,
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum Failure {
    Retry,
    Counted,
    Error,
    Panic,
    /// Until the timeout, if there is one.
    Hang,
}

impl Object {
    pub fn role(&self) -> Role {
        match self.role % 16 {
            0 => Role::HangsForEver,
            1..=3 => Role::RequeuesForEver,
            4 => Role::RemovedAt(self.arrival() + u32::from(self.role / 16)),
            5 => Role::Breaks,
            _ => Role::Finite,
        }
    }

    pub fn is_endless(&self) -> bool {
        matches!(self.role(), Role::RequeuesForEver | Role::HangsForEver)
    }

    pub fn group(&self) -> Option<u8> {
        Some(self.group % 4).filter(|&group| group < 3)
    }

    pub fn priority(&self) -> Priority {
        [Priority::Low, Priority::Normal, Priority::High][usize::from(self.priority % 3)]
    }

    pub fn arrival(&self) -> u32 {
        u32::from(self.arrival % 8)
    }

    /// How many ticks a call takes.
    pub fn call(&self) -> u32 {
        [1, 1, 2, 5][usize::from(self.call % 4)]
    }

    pub fn lock(&self) -> Option<u8> {
        Some(self.lock % 4).filter(|&lock| lock < 2)
    }

    pub fn takes_permit(&self) -> bool {
        self.lock >= 192
    }

    /// Against the throttle.
    pub fn weight(&self) -> u32 {
        [0, 0, 1, BUDGET.0][usize::from(self.weight % 4)]
    }

    /// How many ticks it holds a named slot.
    pub fn flight(&self) -> Option<u32> {
        (self.slot % 3 != 0 && !self.is_endless()).then_some(u32::from(self.slot / 64 + 1))
    }

    pub fn zone(&self) -> usize {
        usize::from(self.tenant / 128)
    }

    pub fn slots(&self, setup: &Setup) -> usize {
        1 + usize::from(setup.heavy_demands && self.slot % 3 == 2)
    }

    pub fn demand(&self, setup: &Setup) -> Demand {
        let (demand, slots) = (Demand::new().priority(self.priority()), self.slots(setup));
        demand.weight(slots).scope("zone", self.zone().to_string(), slots)
    }

    /// Runs that fail before they do anything else. All but the first come after it has parked, if
    /// it does.
    pub fn failures(&self) -> u32 {
        u32::from(self.failures % 8).saturating_sub(4)
    }
}
