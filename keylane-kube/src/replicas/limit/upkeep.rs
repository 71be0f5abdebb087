//! What a controller needs to keep a limit in step with its objects. None of it waits: the writer
//! makes each change before it admits anyone who asks later.

use std::sync::Weak;
use std::time::Duration;

use super::handle::ClusterLimit;
use super::requests::Message;
use super::shared::IdleCheck;
use crate::replicas::protocol::ledger::{Change, LedgerExtra, Stamp};

/// A slot as it was at one moment.
pub(crate) struct SeenSlot {
    pub name: String,
    /// How long nobody has asked for it, at least.
    pub age: Duration,
    /// An operation of that name has ended since anybody asked for it.
    pub finished: bool,
    stamp: Stamp,
}

impl ClusterLimit {
    /// `number` is what `check` calls this limit.
    pub(crate) fn add_idle_check(&self, check: Weak<dyn IdleCheck>, number: usize) {
        let mut idle_checks = self.shared.idle_checks.lock();
        idle_checks.retain(|(it, _)| it.strong_count() > 0);
        idle_checks.push((check, number));
    }

    /// Says that this handle's slots are for objects of `kind`. Fails with another kind if one was
    /// said before, or if one has used the limit in any process since it was last empty.
    pub(crate) fn bind_kind(&self, kind: &str) -> Result<(), String> {
        let bound = self.shared.kind.get_or_init(|| kind.to_owned());
        let stored = self.shared.store.document().map(|stored| stored.extra::<LedgerExtra>().kinds);
        let mut kinds = std::iter::once(bound).chain(stored.iter().flatten());
        kinds.find(|other| *other != kind).cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn record_in_flight(&self, name: String) {
        self.post(name, Change::AdoptIfAbsent);
    }

    /// Frees the slot if only this replica has asked for it. Another replica may have asked on
    /// the strength of a newer state than we have seen, so such a slot is only marked.
    ///
    /// Returns whether there is such a slot.
    pub(crate) fn record_finished(&self, name: String) -> bool {
        let mut holders = self.shared.holders.lock();
        let by_other = holders.get_mut(&name).filter(|holding| holding.was_stamped_by_other);
        let marked = by_other.map(|holding| holding.finished = true).is_some();
        self.post(name, Change::ReleaseOwn);
        marked
    }

    pub(crate) fn seen_slots(&self) -> Vec<SeenSlot> {
        let holders = self.shared.holders.lock();
        let slots = holders.iter().map(|(name, holding)| SeenSlot {
            name: name.clone(),
            age: holding.stamped_since.elapsed(),
            finished: holding.finished,
            stamp: holding.stamp.clone(),
        });
        slots.collect()
    }

    /// Frees the slot, unless somebody has asked for it since it was seen.
    pub(crate) fn release_seen(&self, slot: SeenSlot) {
        self.post(slot.name, Change::Release(slot.stamp));
    }

    fn post(&self, name: String, change: Change) {
        self.send(Message::Edit { changes: vec![(name, change)], reply: None });
    }
}
