//! What a limit's Lease stores, and the changes that can be made to it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// The bytes of a Lease that are kept free of slots, for the wait queue and the extra annotation.
const RESERVED_BYTES: usize = 8 * 1024;

/// Past this size, a limit needs the room in its Lease more than people need to see who asked.
const LARGE_LIMIT: usize = 1000;

/// Ends the `by` of a slot that is [presumed](Stamp::is_presumed).
const PRESUMED: char = '?';

/// A receipt is lost once this many other replicas have left one.
const RECEIPTS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ledger {
    pub slots: BTreeMap<String, Stamp>,
    /// The replicas that have waiters. Free slots go to them in turn, from the front.
    #[serde(rename = "line")]
    pub wait_queue: Vec<String>,
}

/// Who last asked for a slot. No two requests have the same stamp, so a release that names one can
/// be repeated or come late, and still not free a slot that somebody has been promised since.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stamp {
    pub by: String,
    pub serial: u64,
}

impl Stamp {
    pub fn new(replica: &str, serial: u64, limit: usize) -> Self {
        let by = if limit > LARGE_LIMIT { suffix(replica) } else { replica };
        Self { by: by.to_owned(), serial }
    }

    /// Either side may have just the random part of the ID.
    pub fn is_by(&self, replica: &str) -> bool {
        let by = self.by.trim_end_matches(PRESUMED);
        by == replica || by == suffix(replica) || suffix(by) == replica
    }

    /// Whether the slot was adopted without an admission: a controller saw the operation in flight,
    /// and counted it even past the limit. What it saw may have been old, so the slot does not
    /// allow a new operation to start.
    pub fn is_presumed(&self) -> bool {
        self.by.ends_with(PRESUMED)
    }

    pub fn presumed(&self) -> Self {
        Self { by: format!("{}{PRESUMED}", self.by), serial: self.serial }
    }
}

/// The extra annotation of a limit's Lease.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LedgerExtra {
    /// The revision of the last reservation that was served or passed over.
    #[serde(rename = "turn")]
    pub last_served: u64,
    /// Each replica's last write for a caller's release, oldest first. After a lost reply, this
    /// tells the replica whether it freed the slot or another did.
    receipts: Vec<(String, u64)>,
    /// The kinds of object whose controllers have written since the limit was last empty.
    pub kinds: BTreeSet<String>,
}

impl LedgerExtra {
    pub fn receipt_of(&self, replica: &str) -> Option<u64> {
        self.receipts.iter().find(|(by, _)| by == suffix(replica)).map(|(_, write)| *write)
    }

    pub fn add_receipt(&mut self, replica: &str, write: u64) {
        self.receipts.retain(|(by, _)| by != suffix(replica));
        self.receipts.push((suffix(replica).to_owned(), write));
        self.receipts.drain(..self.receipts.len().saturating_sub(RECEIPTS));
    }
}

/// The random part of a replica's ID, which is short whatever its identity.
fn suffix(replica: &str) -> &str {
    replica.rsplit_once('/').map_or(replica, |(_, suffix)| suffix)
}

/// A change that needs no free slot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    /// Gives the name a slot, or stamps the one that it has.
    Adopt,
    /// Gives the name a presumed slot if it has none.
    AdoptIfAbsent,
    /// Frees the name's slot if it still has this stamp.
    Release(Stamp),
    /// Frees the name's slot if this replica was the last to ask for it, before this change.
    ReleaseOwn,
}

impl Change {
    pub fn adopts(&self) -> bool {
        matches!(self, Self::Adopt | Self::AdoptIfAbsent)
    }
}

/// The Lease has no room for what was asked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NoRoom;

/// A ledger that is being changed, and that cannot outgrow its Lease.
#[derive(Clone)]
pub struct Draft {
    pub ledger: Ledger,
    /// The bytes that the Lease has left.
    room: usize,
}

impl Draft {
    pub fn new(ledger: Ledger, room: usize) -> Self {
        Self { ledger, room }
    }

    /// Makes all the changes of the request with `stamp`, or none. Returns whether one did
    /// anything.
    pub fn apply(&mut self, changes: &[(String, Change)], stamp: &Stamp) -> Result<bool, NoRoom> {
        let undo = (changes.len() > 1).then(|| self.clone());
        let applied = changes
            .iter()
            .try_fold(false, |any, (name, change)| Ok(self.apply_one(name, change, stamp)? || any));
        if let (Err(NoRoom), Some(undo)) = (applied, undo) {
            *self = undo;
        }
        applied
    }

    fn apply_one(&mut self, name: &str, change: &Change, stamp: &Stamp) -> Result<bool, NoRoom> {
        let current = self.ledger.slots.get(name);
        let applies = match change {
            Change::Adopt => true,
            Change::AdoptIfAbsent => current.is_none(),
            Change::Release(judged) => current == Some(judged),
            Change::ReleaseOwn => {
                current.is_some_and(|it| it.is_by(&stamp.by) && it.serial < stamp.serial)
            }
        };
        match change {
            _ if !applies => {}
            Change::Adopt => self.stamp(name, stamp)?,
            Change::AdoptIfAbsent => self.stamp(name, &stamp.presumed())?,
            Change::Release(_) | Change::ReleaseOwn => self.free(name),
        }
        Ok(applies)
    }

    pub fn free(&mut self, name: &str) {
        if let Some(freed) = self.ledger.slots.remove(name) {
            self.room += bytes_of(name, &freed);
        }
    }

    /// Gives `name` a slot, or stamps the one that it has.
    pub fn stamp(&mut self, name: &str, stamp: &Stamp) -> Result<(), NoRoom> {
        let old = self.ledger.slots.get(name).map(|old| bytes_of(name, old));
        // A holder that asks again may use some of the reserve, since a stamp can be longer.
        let reserve = if old.is_some() { RESERVED_BYTES / 2 } else { RESERVED_BYTES };
        let room = (self.room + old.unwrap_or(0)).checked_sub(bytes_of(name, stamp));
        self.room = room.filter(|room| *room >= reserve.min(self.room)).ok_or(NoRoom)?;
        self.ledger.slots.insert(name.to_owned(), stamp.clone());
        Ok(())
    }
}

/// A byte more than the slot takes in the ledger's JSON.
fn bytes_of(name: &str, stamp: &Stamp) -> usize {
    serde_json::to_vec(&(name, stamp)).expect("strings and numbers are JSON").len()
}

impl Ledger {
    /// A replica that is not in the wait queue would join at the back.
    pub fn position_of(&self, replica: &str) -> usize {
        self.wait_queue.iter().position(|it| it == replica).unwrap_or(self.wait_queue.len())
    }

    /// How many of `free` slots fall to `replica`, which joins the wait queue if it is not in it.
    pub fn share_of(&mut self, replica: &str, free: usize) -> usize {
        let position = self.position_of(replica);
        if position == self.wait_queue.len() {
            self.wait_queue.push(replica.to_owned());
        }
        free / self.wait_queue.len() + usize::from(position < free % self.wait_queue.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp(by: &str, serial: u64) -> Stamp {
        Stamp { by: by.into(), serial }
    }

    #[test]
    fn free_slots_are_shared_in_turn_and_none_twice() {
        let mut ledger =
            Ledger { wait_queue: vec!["a".into(), "b".into(), "c".into()], ..<_>::default() };
        let mut shares = |free| ["a", "b", "c"].map(|replica| ledger.share_of(replica, free));
        assert_eq!(shares(0), [0, 0, 0]);
        assert_eq!(shares(1), [1, 0, 0]);
        assert_eq!(shares(20), [7, 7, 6]);
        assert_eq!(shares(usize::MAX).iter().sum::<usize>(), usize::MAX);
    }

    #[test]
    fn a_release_spares_a_slot_that_was_asked_for_since() {
        let mut draft = Draft::new(Ledger::default(), 1 << 20);
        let mut apply = |change, stamp| draft.apply(&[("host".into(), change)], &stamp).unwrap();
        assert!(apply(Change::Adopt, stamp("a", 5)));
        assert!(!apply(Change::Release(stamp("a", 4)), stamp("b", 9)));
        assert!(!apply(Change::ReleaseOwn, stamp("a", 4)));
        assert!(!apply(Change::ReleaseOwn, stamp("b", 9)));
        assert!(apply(Change::ReleaseOwn, stamp("a", 6)));
        assert!(draft.ledger.slots.is_empty());
    }

    #[test]
    fn a_replica_knows_its_own_stamps_after_its_limit_has_changed_size() {
        let mut draft = Draft::new(Ledger::default(), 1 << 20);
        let mut apply = |change, stamp| draft.apply(&[("host".into(), change)], &stamp).unwrap();
        for (before, after) in [(20, 2000), (2000, 20), (2000, 2000)] {
            assert!(apply(Change::Adopt, Stamp::new("pod/a", 1, before)));
            assert!(!apply(Change::ReleaseOwn, Stamp::new("pod/b", 2, after)));
            assert!(apply(Change::ReleaseOwn, Stamp::new("pod/a", 2, after)));
        }
    }

    #[test]
    fn only_the_latest_receipts_are_kept_and_one_for_each_replica() {
        let mut extra = LedgerExtra::default();
        extra.add_receipt("pod/quiet", 1);
        (0..1000).for_each(|write| extra.add_receipt("pod/busy", write));
        assert_eq!(["pod/quiet", "pod/busy"].map(|it| extra.receipt_of(it)), [Some(1), Some(999)]);
        (0..1000).for_each(|n| extra.add_receipt(&format!("pod/{n:016x}"), u64::MAX));
        assert!(serde_json::to_vec(&extra).unwrap().len() < RESERVED_BYTES / 2);
    }
}
