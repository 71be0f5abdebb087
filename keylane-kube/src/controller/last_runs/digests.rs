//! Tells how far an owner had got, where no revision can: by the set of objects that it had.
//!
//! The *digest* of a partition is the XOR of its objects' hashes. An owner has made no last run for
//! an object in its store, and has built no successor of one. So if the next owner has passed
//! through the set that a watermark stands for, the last runs of just those objects are left to it.
//!
//! Each namespace of a list has a watch of its own, so two replicas may see their changes in
//! another order. A set also counts as passed through if it joins one namespace at one time with
//! the others at another.
//!
//! The hash and the mark are part of the stored format.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::iter::once;
use std::time::Duration;

use sha2::{Digest, Sha256};
use tokio::time::Instant;

use crate::ObjectKey;
use crate::controller::ownership::Partition;
use crate::replicas::SlotName;

/// Marks a watermark as a digest. A release that knows none takes it for a revision that is yet to
/// come, and so goes by a list of its own.
const MARK: u64 = 1 << 62;

/// Bounds the time of a search by namespace, and the odds that it meets a digest by chance.
const MOST_STEPS: usize = 1 << 17;

pub fn is_digest(watermark: u64) -> bool {
    watermark >= MARK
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
    /// Oldest first.
    changes: VecDeque<Change>,
}

/// An object that came or went lately.
struct Change {
    at: Instant,
    hash: u64,
    /// A hash of its namespace.
    namespace: u64,
}

/// The objects that are in only one of two sets.
pub struct Difference(HashSet<u64>);

impl Difference {
    fn of(changes: impl Iterator<Item = u64>) -> Self {
        let mut difference = HashSet::new();
        for hash in changes {
            if !difference.remove(&hash) {
                difference.insert(hash);
            }
        }
        Self(difference)
    }

    /// Finds a prefix of each series such that their hashes XOR to `sum`, and returns the
    /// difference that those changes make.
    fn find(
        sum: u64,
        one: impl Iterator<Item = u64> + Clone,
        other: impl Iterator<Item = u64> + Clone,
    ) -> Option<Self> {
        let counts: HashMap<_, _> = running_sums(one.clone()).zip(0..).collect();
        let (of_one, of_other) = running_sums(other.clone())
            .zip(0..)
            .find_map(|(part, count)| Some((*counts.get(&(sum ^ part))?, count)))?;
        Some(Self::of(one.take(of_one).chain(other.take(of_other))))
    }

    pub fn contains(&self, key: &ObjectKey) -> bool {
        self.0.contains(&hash(key))
    }
}

/// The XOR of none of `hashes`, of the first, of the first two, and so on.
fn running_sums(hashes: impl Iterator<Item = u64>) -> impl Iterator<Item = u64> {
    once(0).chain(hashes).scan(0, |sum, hash| {
        *sum ^= hash;
        Some(*sum)
    })
}

impl Digests {
    /// Records that `key` has entered the store, or has left it. Unless it `is_remembered`, no
    /// earlier set can be found any more.
    pub fn toggle(&mut self, partition: Partition, key: &ObjectKey, is_remembered: bool) {
        let (history, hash) = (self.0.entry(partition).or_default(), hash(key));
        history.digest ^= hash;
        if is_remembered {
            let namespace = BuildHasherDefault::<DefaultHasher>::new().hash_one(key.namespace());
            history.changes.push_back(Change { at: Instant::now(), hash, namespace });
        } else {
            history.changes.clear();
        }
    }

    pub fn watermark(&self, partition: Partition) -> u64 {
        MARK | self.0.get(&partition).map_or(0, |it| it.digest)
    }

    /// How the store differs from the set that `watermark` stands for, if it has had that set
    /// lately.
    pub fn since(&self, partition: Partition, watermark: u64) -> Option<Difference> {
        let newest_first = self.0.get(&partition).into_iter().flat_map(|it| &it.changes).rev();
        let (sum, all) =
            (self.watermark(partition) ^ watermark, newest_first.clone().map(|it| it.hash));
        if let Some(count) = running_sums(all.clone()).position(|it| it == sum) {
            return Some(Difference::of(all.take(count)));
        }
        let namespaces = BTreeSet::from_iter(newest_first.clone().map(|it| it.namespace));
        namespaces.iter().find_map(|namespace| {
            let [inside, outside] = [true, false].map(|is_inside| {
                let latest = newest_first.clone().take(MOST_STEPS / namespaces.len());
                latest.filter(move |it| (it.namespace == *namespace) == is_inside).map(|it| it.hash)
            });
            Difference::find(sum, inside, outside)
        })
    }

    pub fn forget_older_than(&mut self, age: Duration) {
        for History { changes, .. } in self.0.values_mut() {
            while changes.pop_front_if(|it| it.at.elapsed() >= age).is_some() {}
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
    fn a_set_has_the_same_watermark_for_good() {
        let mut digests = Digests::default();
        ["a", "b"].into_iter().for_each(|name| digests.toggle(0, &key(name), false));
        assert_eq!(digests.watermark(0), 7223648363770455471);
    }

    #[test]
    fn an_object_that_came_and_went_on_either_side_of_a_watermark_is_not_left_by_it() {
        let mut digests = Digests::default();
        let mut toggle = |names: &[&str]| {
            names.iter().for_each(|name| digests.toggle(0, &key(name), true));
            digests.watermark(0)
        };
        let watermark = toggle(&["left", "before", "before"]);
        toggle(&["after", "left", "after"]);
        let difference = digests.since(0, watermark).unwrap();
        let is_left = ["left", "before", "after"].map(|name| difference.contains(&key(name)));
        assert_eq!(is_left, [true, false, false]);
        assert!(digests.since(0, watermark ^ 1).is_none());
    }
}
