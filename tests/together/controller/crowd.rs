//! A crowd of keys waits for one thing, and then comes a key that the queue's order favours.

use arbitrary::Arbitrary;
use keylane::Priority;

use super::object::{Object, Shape, Slot, SlotWait};
use super::setup::{ADAPTIVE_CALLS, BUDGET, QueueSetup, Runner, Setup};

/// Several times the most that may go ahead of the favoured key.
const SIZE: usize = 150;

#[derive(Debug, Clone, Copy, Arbitrary)]
pub struct Crowd {
    workers: u8,
    slots: u8,
    arrival: u8,
    is_low: bool,
    is_in_another_queue: bool,
    runner: Runner,
    shape: Shape,
    waits_for: Wait,
    favours: Favoured,
}

/// A lock is not among these, since it is strictly first in, first out.
#[derive(Debug, Clone, Copy, Arbitrary)]
enum Wait {
    Worker,
    Throttle,
    AdaptiveLimit,
    Permit,
    Slot(SlotWait),
    SlotThenThrottle(SlotWait),
}

#[derive(Debug, Clone, Copy, PartialEq, Arbitrary)]
enum Favoured {
    HighKey,
    QuietTenant,
}

impl Crowd {
    pub fn setup(&self) -> Setup {
        let fair = if self.favours == Favoured::QuietTenant { QueueSetup::FAIR } else { 0 };
        let flags = fair | QueueSetup::KEEPS_WORKERS;
        let queue =
            QueueSetup { workers: self.workers, runner: self.runner, flags, group_limit: 0 };
        Setup { queues: [queue; 2], slots: self.slots, ..Setup::default() }
    }

    /// The favoured key is the last.
    pub fn objects(&self) -> Vec<Object> {
        let priority = if self.is_low { Priority::Low } else { Priority::Normal };
        let shape = self.shape.within(&self.setup().queues[0]);
        let mut member = Object { priority, shape, call: 1, ..Object::default() };
        let slot = |wait, starts_slowly| {
            Some(Slot { wait, weight: 1, zone: 0, states_priority: false, starts_slowly, ticks: 2 })
        };
        match self.waits_for {
            Wait::Worker => {}
            Wait::Throttle => member.weight = BUDGET.0,
            Wait::AdaptiveLimit => member.is_adaptive = true,
            Wait::Permit => member.takes_permit = true,
            Wait::Slot(wait) => member.slot = slot(wait, false),
            Wait::SlotThenThrottle(wait) => {
                (member.slot, member.weight) = (slot(wait, true), BUDGET.0)
            }
        }
        let (queue, arrival) =
            (usize::from(self.is_in_another_queue), 1 + u32::from(self.arrival % 16));
        let favoured = match self.favours {
            Favoured::HighKey => Object { priority: Priority::High, queue, arrival, ..member },
            Favoured::QuietTenant => Object { tenant: 1, queue, arrival, ..member },
        };
        [vec![member; SIZE], vec![favoured]].concat()
    }

    /// How many of the crowd may be served between the favoured key's arrival and its own turn.
    pub fn most_ahead(&self) -> usize {
        let setup = self.setup();
        let (waits, holders) = match self.waits_for {
            Wait::Worker => (0, 0),
            Wait::Throttle | Wait::Permit => (1, 1),
            Wait::AdaptiveLimit => (1, ADAPTIVE_CALLS),
            Wait::Slot(_) => (1, setup.slots()),
            Wait::SlotThenThrottle(_) => (2, setup.slots()),
        };
        // It needs a worker to start, and for each wait its turn there and a worker again. Each time, those
        // that already have a worker or the budget go first, and one whose turn it is in the round.
        let (workers, turn) = (setup.queues[0].workers() + 1, 1);
        let for_one_try = (workers + turn) + waits * ((holders + turn) + (workers + turn));
        // A shape with a timeout joins the line twice.
        let gives_up = matches!(self.shape, Shape::TimeoutInside | Shape::TimeoutOutside);
        for_one_try * (1 + usize::from(gives_up))
    }
}
