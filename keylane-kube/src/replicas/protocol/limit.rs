//! The limit: which of a replica's requests go into its next write.
//!
//! Every request can be applied twice, so a write of unknown fate is simply made again.

use std::collections::BTreeSet;

use super::ledger::{Change, Draft, Ledger, NoRoom, Stamp};

/// The names that wait for a slot on this replica.
pub trait Waiters {
    fn len(&self) -> usize;
    fn contains(&self, name: &str) -> bool;
    /// In the order in which they are served.
    fn names(&self) -> impl Iterator<Item = &str>;
}

/// A request for a slot. Its name is among the waiters, unless it does not want to wait.
pub struct Ask {
    pub name: String,
    pub stamp: Stamp,
    /// A controller on this replica has the object, and it is not in flight.
    pub is_start: bool,
}

/// Changes that are made together, or not at all.
pub struct Edit {
    pub changes: Vec<(String, Change)>,
    pub stamp: Stamp,
}

/// All that one replica wants of the limit.
pub struct Wants<'a, W> {
    pub replica: &'a str,
    pub limit: usize,
    pub waiters: &'a W,
    pub edits: Vec<&'a Edit>,
    pub asks: Vec<&'a Ask>,
    /// The replicas ahead in the wait queue have left a free slot unused for too long.
    pub pass_over: bool,
}

/// The next ledger, and what it means once it is stored.
pub struct Plan {
    pub ledger: Ledger,
    /// For each edit, whether it does anything.
    pub edits: Vec<Result<bool, NoRoom>>,
    /// For each ask.
    pub asks: Vec<Result<Admission, NoRoom>>,
    /// The waiters that would get a slot if they asked. Nothing is written for them, so one that
    /// has changed its mind, or died, leaves nothing behind.
    pub due: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Admission {
    Refused,
    NewSlot,
    /// The name has a slot already, under this ask's own stamp: an earlier write took effect.
    OwnSlot,
    /// It has one from another request.
    EarlierSlot,
}

/// `room` is the bytes that the Lease of `stored` has left.
pub fn plan(stored: &Ledger, room: usize, wants: &Wants<'_, impl Waiters>) -> Plan {
    let Wants { replica, limit, waiters, .. } = *wants;
    let mut draft = Draft::new(stored.clone(), room);
    // Edits come first, so that no waiter gets a slot that an adoption needs.
    let edits = wants.edits.iter().map(|edit| draft.apply(&edit.changes, &edit.stamp)).collect();
    // A lagging replica may have adopted a slot for an operation that has ended. An object that
    // starts anew must not get past the limit on that slot, so it gives it up and queues.
    for ask in wants.asks.iter().filter(|ask| ask.is_start) {
        if draft.ledger.slots.get(&ask.name).is_some_and(Stamp::is_presumed) {
            draft.free(&ask.name);
        }
    }

    let ledger = &mut draft.ledger;
    let waiting = waiters.len() - ledger.slots.keys().filter(|it| waiters.contains(it)).count();
    let free = limit.saturating_sub(ledger.slots.len());
    if wants.pass_over && (waiting > 0 || !wants.asks.is_empty()) {
        // Those that are alive join again.
        ledger.wait_queue.drain(..ledger.position_of(replica));
    }
    let share = if waiting > 0 { ledger.share_of(replica, free) } else { 0 };
    let without_slot = waiters.names().filter(|name| !ledger.slots.contains_key(*name));
    let front: Vec<&str> = without_slot.take(share).collect();
    let mut due: BTreeSet<&str> = front.iter().copied().collect();
    // Another replica in the wait queue may have any number of waiters.
    let is_alone = ledger.wait_queue.iter().all(|it| it == replica);
    let mut unwanted = if is_alone { free.saturating_sub(waiting) } else { 0 };

    let admit = |ask: &&Ask| {
        let admission = match draft.ledger.slots.get(&ask.name) {
            Some(stamp) if *stamp == ask.stamp => Admission::OwnSlot,
            Some(stamp) if stamp.is_presumed() => {
                let restamped = draft.stamp(&ask.name, &ask.stamp.presumed());
                return restamped.map(|()| Admission::EarlierSlot);
            }
            Some(_) => Admission::EarlierSlot,
            None if due.remove(&*ask.name) => Admission::NewSlot,
            None if unwanted > 0 => {
                unwanted -= 1;
                Admission::NewSlot
            }
            None => return Ok(Admission::Refused),
        };
        // Also for a holder: our copy may be stale, and only a write proves that it is not.
        draft.stamp(&ask.name, &ask.stamp).map(|()| admission)
    };
    let asks = wants.asks.iter().map(admit).collect();

    let (mut ledger, served) = (draft.ledger, front.len() - due.len());
    if served > 0 || waiting == 0 {
        ledger.wait_queue.retain(|it| it != replica);
        if waiting > served {
            ledger.wait_queue.push(replica.to_owned());
        }
    }
    let due = front.into_iter().filter(|name| due.contains(name)).map(str::to_owned).collect();
    Plan { ledger, edits, asks, due }
}
