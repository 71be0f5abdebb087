//! What a limit's Lease stores, and the changes that can be made to it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ledger {
    pub slots: BTreeMap<String, Stamp>,
    /// The replicas that have waiters. Free slots are dealt to them in turn, from the front.
    pub line: Vec<String>,
}

/// Who last asked for a slot. No two requests have the same stamp, so a release that names one can
/// be repeated or come late, and still not free a slot that somebody has been promised since.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stamp {
    pub by: String,
    pub serial: u64,
}

/// A change that needs no free slot.
#[derive(Debug)]
pub enum Change {
    /// Gives the name a slot, or stamps the one that it has.
    Adopt,
    /// Gives the name a slot if it has none.
    AdoptIfAbsent,
    /// Frees the name's slot if it still has this stamp.
    Release(Stamp),
    /// Frees the name's slot if this replica was the last to ask for it, before this change.
    ReleaseOwn,
}

impl Ledger {
    /// Makes the change that was given `stamp`. Returns whether it did anything.
    pub fn apply(&mut self, name: &str, change: &Change, stamp: &Stamp) -> bool {
        let current = self.slots.get(name);
        let applies = match change {
            Change::Adopt => true,
            Change::AdoptIfAbsent => current.is_none(),
            Change::Release(judged) => current == Some(judged),
            Change::ReleaseOwn => {
                current.is_some_and(|it| it.by == stamp.by && it.serial < stamp.serial)
            }
        };
        match change {
            _ if !applies => None,
            Change::Adopt | Change::AdoptIfAbsent => self.slots.insert(name.into(), stamp.clone()),
            Change::Release(_) | Change::ReleaseOwn => self.slots.remove(name),
        };
        applies
    }

    /// How many of `free` slots fall to `replica`, which joins the line if it is not in it.
    pub fn share_of(&mut self, replica: &str, free: usize) -> usize {
        let position = self.line.iter().position(|it| it == replica).unwrap_or_else(|| {
            self.line.push(replica.to_owned());
            self.line.len() - 1
        });
        free / self.line.len() + usize::from(position < free % self.line.len())
    }

    pub fn leave_line(&mut self, replica: &str) {
        self.line.retain(|it| it != replica);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp(by: &str, serial: u64) -> Stamp {
        Stamp { by: by.into(), serial }
    }

    #[test]
    fn free_slots_are_dealt_in_turn_and_none_twice() {
        let mut ledger =
            Ledger { line: vec!["a".into(), "b".into(), "c".into()], ..<_>::default() };
        let mut shares = |free| ["a", "b", "c"].map(|replica| ledger.share_of(replica, free));
        assert_eq!(shares(0), [0, 0, 0]);
        assert_eq!(shares(1), [1, 0, 0]);
        assert_eq!(shares(20), [7, 7, 6]);
        assert_eq!(shares(usize::MAX).iter().sum::<usize>(), usize::MAX);
    }

    #[test]
    fn a_release_spares_a_slot_that_was_asked_for_since() {
        let mut ledger = Ledger::default();
        ledger.apply("host", &Change::Adopt, &stamp("a", 5));
        assert!(!ledger.apply("host", &Change::Release(stamp("a", 4)), &stamp("b", 9)));
        assert!(!ledger.apply("host", &Change::ReleaseOwn, &stamp("a", 4)));
        assert!(!ledger.apply("host", &Change::ReleaseOwn, &stamp("b", 9)));
        assert!(ledger.apply("host", &Change::ReleaseOwn, &stamp("a", 6)));
        assert!(ledger.slots.is_empty());
    }
}
