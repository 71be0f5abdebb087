//! The slots of a limit, as this replica last saw them.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::replicas::protocol::ledger::{Ledger, Stamp};

/// A name that holds a slot, from [`ClusterLimit::holder_ages`](super::ClusterLimit::holder_ages).
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterHolder {
    /// The name of the slot.
    pub name: String,
    /// How long this replica has seen the slot held. Asking again does not reset it. For a slot
    /// that is older than this handle, it counts from [`open`](super::ClusterLimit::open).
    pub age: Duration,
}

#[derive(Clone, Debug)]
pub struct Holding {
    pub stamp: Stamp,
    /// When this replica first saw the slot.
    pub held_since: Instant,
    /// When it first saw that stamp.
    pub stamped_since: Instant,
    /// A controller has seen the operation end since then.
    pub finished: bool,
    /// Another replica has had a stamp on it, perhaps for an operation that we have yet to see.
    pub was_stamped_by_other: bool,
}

pub type Holders = BTreeMap<String, Holding>;

pub fn update(holders: &mut Holders, ledger: &Ledger, replica: &str) {
    let now = Instant::now();
    holders.retain(|name, _| ledger.slots.contains_key(name));
    for (name, stamp) in &ledger.slots {
        let known = holders.get(name);
        if known.is_none_or(|known| known.stamp != *stamp) {
            let holding = Holding {
                stamp: stamp.clone(),
                held_since: known.map_or(now, |known| known.held_since),
                stamped_since: now,
                finished: false,
                was_stamped_by_other: !stamp.is_by(replica)
                    || known.is_some_and(|known| known.was_stamped_by_other),
            };
            holders.insert(name.clone(), holding);
        }
    }
}
