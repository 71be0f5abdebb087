mod listings;
mod names;
mod permits;

use keylane::{ProvisioningLimit, Ticket};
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
