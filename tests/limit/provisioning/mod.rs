mod failures;
mod listings;
mod live_changes;
mod names;
mod permits;
mod scopes;
mod turns;

use std::collections::BTreeMap;

use keylane::{Demand, ProvisioningLimit, Ticket};
use tokio_test::assert_pending;
use tokio_test::task::{Spawn, spawn};

/// A limit whose slots are held by the keys `0..slots`.
fn full(slots: u32) -> ProvisioningLimit<u32> {
    let limit = ProvisioningLimit::new(slots as usize);
    (0..slots).for_each(|key| limit.admit(key).unwrap());
    limit
}

/// Puts a key in line, with a ticket that has been polled.
#[track_caller]
fn join(limit: &ProvisioningLimit<u32>, key: u32) -> Spawn<Ticket<u32>> {
    let mut ticket = spawn(limit.admit(key).unwrap_err());
    assert_pending!(ticket.poll());
    ticket
}

fn holders(limit: &ProvisioningLimit<u32>) -> Vec<u32> {
    let mut keys: Vec<_> = limit.holders().into_iter().map(|holder| holder.key).collect();
    keys.sort_unstable();
    keys
}

fn zone(name: &str) -> Demand {
    Demand::new().scope("zone", name, 1)
}

/// Keys that claim their slot as soon as they are woken.
struct Waiters {
    limit: ProvisioningLimit<u32>,
    waiting: BTreeMap<u32, (Demand, Spawn<Ticket<u32>>)>,
}

impl Waiters {
    fn new(limit: &ProvisioningLimit<u32>) -> Self {
        Self { limit: limit.clone(), waiting: BTreeMap::new() }
    }

    fn ask(&mut self, key: u32, demand: Demand) {
        if let Err(ticket) = self.limit.admit_with(key, demand.clone()) {
            let mut ticket = spawn(ticket);
            assert_pending!(ticket.poll());
            self.waiting.insert(key, (demand, ticket));
        }
    }

    /// The keys that have been woken since the last call, which now hold their slots.
    fn admitted(&mut self) -> Vec<u32> {
        let mut admitted = Vec::new();
        self.waiting.retain(|&key, (demand, ticket)| {
            let is_woken = ticket.is_woken();
            if is_woken {
                assert!(self.limit.try_admit_with(key, demand.clone()), "{key} was woken in vain");
                admitted.push(key);
            }
            !is_woken
        });
        self.limit.check_invariants();
        admitted
    }

    /// Releases a key, and returns those that this admits.
    fn release(&mut self, key: u32) -> Vec<u32> {
        self.limit.release(&key);
        self.waiting.remove(&key);
        self.admitted()
    }
}
