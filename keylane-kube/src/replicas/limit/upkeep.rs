//! What a controller needs to keep a limit in step with its objects. None of it waits: the clerk
//! makes each change before it admits anyone who asks later.

use std::time::Duration;

use super::ClusterLimit;
use super::clerk::Message;
use super::ledger::{Change, Stamp};

/// A slot as it was at one moment.
pub(crate) struct SeenSlot {
    pub name: String,
    /// How long nobody has asked for it, at least.
    pub age: Duration,
    /// An operation of that name has ended since anybody asked for it.
    pub landed: bool,
    stamp: Stamp,
}

impl ClusterLimit {
    pub(crate) fn note_in_flight(&self, name: String) {
        self.post(name, Change::AdoptIfAbsent);
    }

    /// Frees the slot if this replica was the last to ask for it. Another replica may have asked on
    /// the strength of a newer state than we have seen, so its slot is only marked.
    ///
    /// Returns whether there is such a slot.
    pub(crate) fn note_landed(&self, name: String) -> bool {
        let mut holders = self.shared.holders.lock();
        let foreign = holders.get_mut(&name).filter(|holding| holding.stamp.by != self.shared.id);
        let marked = foreign.map(|holding| holding.landed = true).is_some();
        self.post(name, Change::ReleaseOwn);
        marked
    }

    pub(crate) fn seen_slots(&self) -> Vec<SeenSlot> {
        let holders = self.shared.holders.lock();
        let slots = holders.iter().map(|(name, holding)| SeenSlot {
            name: name.clone(),
            age: holding.since.elapsed(),
            landed: holding.landed,
            stamp: holding.stamp.clone(),
        });
        slots.collect()
    }

    /// Frees the slot, unless somebody has asked for it since it was seen.
    pub(crate) fn release_seen(&self, slot: SeenSlot) {
        self.post(slot.name, Change::Release(slot.stamp));
    }

    fn post(&self, name: String, change: Change) {
        self.send(Message::Change { name, change, reply: None });
    }
}
