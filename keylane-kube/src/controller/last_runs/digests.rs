//! Tells how far an owner had got, where no revision can: by the set of objects that it had.
//!
//! The *digest* of a partition is the XOR of its objects' hashes. An owner has made no last run for an
//! object in its store, and has built no successor of one. So if the next owner has passed through the
//! set that a note stands for, the last runs of just those objects are left to it.
//!
//! The hash and the mark are part of the stored format.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::time::Duration;

use sha2::{Digest, Sha256};
use tokio::time::Instant;

use crate::ObjectKey;
use crate::controller::ownership::Partition;
use crate::replicas::SlotName;

/// Marks a note as a digest. A release that knows none takes it for a revision that is yet to come,
/// and so goes by a list of its own.
const MARK: u64 = 1 << 62;

pub fn is_digest(note: u64) -> bool {
    note >= MARK
}

fn hash(key: &ObjectKey) -> u64 {
    let bytes: [u8; 32] = Sha256::digest(key.slot_name()).into();
    u64::from_be_bytes(*bytes.first_chunk().expect("32 is more than 8")) % MARK
}

#[derive(Default)]
pub struct Digests(BTreeMap<Partition, History>);

#[derive(Default)]
struct History {
    digest: u64,
    /// The hash of each object that came or went lately, oldest first.
    changes: VecDeque<(Instant, u64)>,
}

/// The objects that are in only one of two sets.
pub struct Difference(HashSet<u64>);

impl Difference {
    pub fn contains(&self, key: &ObjectKey) -> bool {
        self.0.contains(&hash(key))
    }
}

impl Digests {
    /// Takes in that `key` has entered the store, or has left it. Unless it `is_remembered`, no
    /// earlier set can be found any more.
    pub fn toggle(&mut self, partition: Partition, key: &ObjectKey, is_remembered: bool) {
        let (history, hash) = (self.0.entry(partition).or_default(), hash(key));
        history.digest ^= hash;
        if is_remembered {
            history.changes.push_back((Instant::now(), hash));
        } else {
            history.changes.clear();
        }
    }

    pub fn note(&self, partition: Partition) -> u64 {
        MARK | self.0.get(&partition).map_or(0, |it| it.digest)
    }

    /// How the store differs from the set that `note` stands for, if it has had that set lately.
    pub fn since(&self, partition: Partition, note: u64) -> Option<Difference> {
        let changes = self.0.get(&partition).into_iter().flat_map(|it| &it.changes);
        let newest_first = changes.rev().map(|(_, hash)| *hash);
        let (mut earlier, mut undone) = (self.note(partition), newest_first.clone());
        let mut count = 0;
        while earlier != note {
            earlier ^= undone.next()?;
            count += 1;
        }
        let mut difference = HashSet::new();
        for hash in newest_first.take(count) {
            if !difference.remove(&hash) {
                difference.insert(hash);
            }
        }
        Some(Difference(difference))
    }

    pub fn forget_older_than(&mut self, age: Duration) {
        for History { changes, .. } in self.0.values_mut() {
            while changes.pop_front_if(|(at, _)| at.elapsed() >= age).is_some() {}
            changes.shrink_to(2 * changes.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(name: &str) -> ObjectKey {
        ObjectKey::new(Some("shop"), name, "uid")
    }

    // The expected value comes from Python's hashlib.
    #[test]
    fn a_set_has_the_same_note_for_good() {
        let mut digests = Digests::default();
        ["a", "b"].into_iter().for_each(|name| digests.toggle(0, &key(name), false));
        assert_eq!(digests.note(0), 7223648363770455471);
    }

    #[test]
    fn an_object_that_came_and_went_on_either_side_of_a_note_is_not_left_by_it() {
        let mut digests = Digests::default();
        let mut toggle = |names: &[&str]| {
            names.iter().for_each(|name| digests.toggle(0, &key(name), true));
            digests.note(0)
        };
        let note = toggle(&["left", "before", "before"]);
        toggle(&["after", "left", "after"]);
        let difference = digests.since(0, note).unwrap();
        let is_left = ["left", "before", "after"].map(|name| difference.contains(&key(name)));
        assert_eq!(is_left, [true, false, false]);
        assert!(digests.since(0, note ^ 1).is_none());
    }
}
