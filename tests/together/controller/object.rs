//! The keys of a generated controller, and what their handlers do.
//!
//! Any bytes decode to a program that the docs allow. What they warn against is left out here, each with
//! its reason, so that the checks need no exception for it.

use arbitrary::Arbitrary;
use keylane::{Demand, Priority};

use super::setup::{BUDGET, QueueSetup, Runner, Setup, TENANTS};

/// One key, and what its handler does.
#[derive(Debug, Clone, Copy, Default)]
pub struct Object {
    pub queue: usize,
    pub role: Role,
    pub group: Option<u8>,
    pub tenant: u8,
    pub priority: Priority,
    pub arrival: u32,
    /// How it waits until the key before it is done, if it has to.
    pub need: Option<Need>,
    /// Until this tick, its runs wait for what a wrong spec never gets.
    pub corrected_at: Option<u32>,
    /// Runs that fail before they do anything else. All but the first come after it has parked, if it does.
    pub failures: u32,
    pub failure: Failure,
    pub slot: Option<Slot>,
    /// Whether it makes a call before its first wait, which a `close` then has to respect.
    pub calls_first: bool,
    /// How each of its waits is written.
    pub shape: Shape,
    /// Of branches that each make all the waits below, and the call.
    pub fan_out: FanOut,
    /// Within one wait for the throttle, a shared call or a batch.
    pub inner_fan_out: FanOut,
    pub takes_permit: bool,
    pub lock: Option<u8>,
    pub shares_call: bool,
    /// Against the throttle.
    pub weight: u32,
    pub is_adaptive: bool,
    /// How many ticks its call takes.
    pub call: u32,
    /// Whether a wait that has lost a `select!` is still alive during the call.
    pub keeps_lost_wait: bool,
    /// Whether it records the call through a batch.
    pub submits: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Role {
    /// Is done after a few runs.
    #[default]
    Finite,
    /// The same, but its operation fails and spends the failure budget for a while.
    Breaks,
    RemovedAt(u32),
    RequeuesForEver,
    /// In one run, which steps aside to sleep between its calls.
    PollsForEver,
    HangsForEver,
}

#[derive(Debug, Clone, Copy, Default, Arbitrary)]
pub enum Failure {
    #[default]
    Retry,
    Counted,
    Error,
    Panic,
    /// Until the timeout, if there is one.
    Hang,
    /// The same, while another branch stands aside.
    HangBesideWait,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Need {
    DependOn,
    /// The same, with a call between the look at the state and `depend_on`.
    DependOnLate,
    /// `wait_until`, in the object's shape.
    InRun,
}

/// An operation that holds a named slot.
#[derive(Debug, Clone, Copy)]
pub struct Slot {
    pub wait: SlotWait,
    pub weight: usize,
    pub zone: usize,
    pub states_priority: bool,
    /// Whether the run makes its waits and its call after it is admitted, before a listing shows anything.
    pub starts_slowly: bool,
    /// How many ticks the operation takes.
    pub ticks: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Arbitrary)]
pub enum SlotWait {
    BareTicket,
    TicketInSelect,
    TicketUnderTimeout,
    /// `wait_for_slot`, in the object's shape.
    InRun,
}

/// The ways to write a wait. `step_aside` is outermost in the first three.
#[derive(Debug, Clone, Copy, Default, PartialEq, Arbitrary)]
pub enum Shape {
    #[default]
    Aside,
    TimeoutInside,
    SelectInside,
    BesideInterruption,
    BesideClosed,
    Plain,
    TimeoutOutside,
    BesideToken,
    /// In a `select!` loop that reports on a timer that it is still waiting.
    BesideHeartbeat,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum FanOut {
    #[default]
    None,
    Join,
    JoinAll,
    Unordered,
}

impl Shape {
    /// The nearest shape that this queue's handlers use.
    pub fn within(self, queue: &QueueSetup) -> Self {
        match self {
            Self::Aside | Self::TimeoutInside | Self::SelectInside => self,
            _ if queue.runner == Runner::Get => Self::Aside,
            Self::BesideInterruption | Self::BesideClosed => self,
            _ if queue.keeps_workers() => self,
            _ => Self::Aside,
        }
    }
}

impl FanOut {
    fn of(byte: u8) -> Self {
        *[Self::Join, Self::JoinAll, Self::Unordered]
            .get(usize::from(byte % 8))
            .unwrap_or(&Self::None)
    }
}

impl Role {
    pub fn is_endless(self) -> bool {
        matches!(self, Self::RequeuesForEver | Self::PollsForEver | Self::HangsForEver)
    }
}

impl Object {
    pub fn demand(&self) -> Demand {
        let slot = self.slot.expect("only an object with a slot has a demand");
        let demand = Demand::new().weight(slot.weight);
        let demand = demand.scope("zone", slot.zone.to_string(), slot.weight);
        if slot.states_priority { demand.priority(self.priority) } else { demand }
    }
}

/// The bytes from which an [`Object`] is made, once the setup is known.
#[derive(Debug, Clone, Copy, Arbitrary)]
pub struct Seed {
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
    fan_outs: u8,
    extras: u8,
    twins: u8,
    failure: Failure,
    shape: Shape,
    slot_wait: SlotWait,
    need: u8,
    correction: u8,
}

impl Seed {
    /// Keys that do the same at the same time are what makes a line.
    pub fn twins(self) -> usize {
        [1, 1, 2, 4][usize::from(self.twins % 4)]
    }

    pub fn object(self, setup: &Setup) -> Object {
        let queue = usize::from(setup.uses_both_queues && self.group >= 128);
        let settings = &setup.queues[queue];
        let (is_item, arrival) = (settings.runner == Runner::Get, u32::from(self.arrival % 8));
        let role = match self.role % 16 {
            // A queue takes a hung run for one that will free its worker, and lets nobody else go on.
            0 if settings.times_out() || !settings.keeps_workers() => Role::HangsForEver,
            1..=2 => Role::RequeuesForEver,
            3 => Role::PollsForEver,
            4 => Role::RemovedAt(arrival + u32::from(self.role / 16)),
            5 => Role::Breaks,
            _ => Role::Finite,
        };
        let slot = (self.slot % 4 >= 2 && !role.is_endless()).then_some(Slot {
            wait: self.slot_wait,
            weight: 1 + usize::from(setup.heavy_demands && self.slot % 4 == 3),
            zone: usize::from(self.tenant / 128),
            states_priority: self.priority >= 128,
            // A limit cannot see how long an item lives.
            starts_slowly: self.slot & 32 != 0 && !is_item,
            ticks: u32::from(self.slot / 64 + 1),
        });
        // A holder that waits for a second slot of the same limit may wait for itself.
        let takes_permit = self.lock >= 192 && !(setup.shares_limit && slot.is_some());
        let needs = [Need::DependOn, Need::DependOnLate, Need::InRun];
        let need = needs.get(usize::from(self.need % 16)).copied().filter(|_| !role.is_endless());
        let is_corrected = self.correction % 8 == 0 && role == Role::Finite;
        // A run keeps its room in its group while it waits, and the key that it waits for may need that room.
        let keeps_room = role == Role::PollsForEver
            || need == Some(Need::InRun)
            || (takes_permit && setup.shares_limit)
            || slot.is_some_and(|slot| slot.wait == SlotWait::InRun);
        let has_group = self.group % 4 < 3 && settings.group_limit().is_some() && !keeps_room;
        let fan_out = match FanOut::of(self.fan_outs) {
            // An item steps aside for one future at a time.
            _ if is_item => FanOut::None,
            FanOut::Unordered if !settings.keeps_workers() => FanOut::JoinAll,
            fan_out => fan_out,
        };
        let has = |bits: u8| self.extras & bits == bits;
        Object {
            queue,
            role,
            group: has_group.then_some(self.group % 4),
            tenant: self.tenant % TENANTS,
            priority: [Priority::Low, Priority::Normal, Priority::High]
                [usize::from(self.priority % 3)],
            arrival,
            need,
            corrected_at: is_corrected.then_some(arrival + u32::from(self.correction / 16)),
            failures: u32::from(self.failures % 8).saturating_sub(4),
            failure: self.failure,
            slot,
            calls_first: has(0b11),
            shape: self.shape.within(settings),
            fan_out,
            inner_fan_out: FanOut::of(self.fan_outs / 8),
            takes_permit,
            lock: Some(self.lock % 4).filter(|&lock| lock < 2),
            shares_call: has(0b1100),
            weight: [0, 0, 1, BUDGET.0][usize::from(self.weight % 4)],
            is_adaptive: self.weight >= 192,
            call: [1, 1, 2, 5][usize::from(self.call % 4)],
            keeps_lost_wait: has(0b11_0000) && !is_item,
            submits: has(0b1100_0000),
        }
    }
}
