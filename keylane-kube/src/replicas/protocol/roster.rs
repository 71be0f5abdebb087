//! What the Lease of a set of shards stores, and the changes that can be made to it.
//!
//! Heartbeats and ownership share one Lease. So one compare-and-swap both proves that a member has
//! stayed silent and takes its shards, and no shard is ever listed twice.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Watermarks, by shard.
pub type Watermarks = BTreeMap<u8, u64>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Roster {
    pub members: BTreeMap<String, Entry>,
    /// What each shard's last owner left for the next. It goes when that one gives the shard up.
    #[serde(skip)]
    pub watermarks: Watermarks,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Entry {
    /// Grows with every request by this member.
    pub beat: u64,
    pub lease_duration_seconds: u32,
    /// It wins no shards, and only keeps those that are still in use.
    pub leaving: bool,
    pub shards: BTreeSet<u8>,
}

/// The entry that a member wants. It is what a side Lease of the shards stores.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proposal {
    /// Of its shards, the member gets those that no other lists.
    pub entry: Entry,
    /// The member is not in the roster. No other proposal brings back one that was removed.
    pub joins: bool,
    /// For the shards that it gives up.
    #[serde(rename = "notes")]
    pub watermarks: Watermarks,
}

/// The extra annotation of the Lease.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct RosterExtra {
    #[serde(rename = "notes")]
    watermarks: Watermarks,
    /// The first release keeps this annotation while it moves shards. A digest of the members
    /// shows that it has written since.
    digest: String,
}

/// What applying a proposal did.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Applied {
    Nothing,
    Heartbeat,
    /// A member or a shard came or went, so somebody is waiting for it.
    Move,
}

impl Roster {
    pub fn with_extra(mut self, extra: RosterExtra) -> Self {
        if !extra.watermarks.is_empty() && extra.digest == self.digest() {
            self.watermarks = extra.watermarks;
        }
        self
    }

    pub fn extra(&self) -> RosterExtra {
        let digest = if self.watermarks.is_empty() { String::new() } else { self.digest() };
        RosterExtra { watermarks: self.watermarks.clone(), digest }
    }

    fn digest(&self) -> String {
        let json = serde_json::to_vec(self).expect("the members have strings as keys");
        Sha256::digest(json)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub fn is_listed(&self, shard: u8) -> bool {
        self.members.values().any(|entry| entry.shards.contains(&shard))
    }

    /// Any member may apply another's proposal, at any time and any number of times.
    pub fn apply(&mut self, member: &str, proposal: &Proposal) -> Applied {
        match self.members.get(member) {
            Some(stored) if stored.beat < proposal.entry.beat => {}
            None if proposal.joins => {}
            _ => return Applied::Nothing,
        }
        let stored = self.members.remove(member);
        let mut entry = proposal.entry.clone();
        let had = |shard: &u8| stored.as_ref().is_some_and(|stored| stored.shards.contains(shard));
        entry.shards.retain(|shard| had(shard) || !self.is_listed(*shard));
        for shard in stored.iter().flat_map(|stored| stored.shards.difference(&entry.shards)) {
            self.watermarks.remove(shard);
            self.watermarks.extend(proposal.watermarks.get_key_value(shard));
        }
        let is_same =
            |stored: Entry| (stored.leaving, &stored.shards) == (entry.leaving, &entry.shards);
        let applied = if stored.is_some_and(is_same) { Applied::Heartbeat } else { Applied::Move };
        if !(entry.leaving && entry.shards.is_empty()) {
            self.members.insert(member.to_owned(), entry);
        }
        applied
    }

    pub fn evict(&mut self, member: &str) {
        for shard in self.members.remove(member).into_iter().flat_map(|entry| entry.shards) {
            self.watermarks.remove(&shard);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proposal(beat: u64, shards: &[u8], watermarks: &[(u8, u64)]) -> Proposal {
        let shards = shards.iter().copied().collect();
        let entry = Entry { beat, lease_duration_seconds: 15, leaving: false, shards };
        Proposal { entry, joins: beat == 1, watermarks: watermarks.iter().copied().collect() }
    }

    #[test]
    fn a_late_proposal_undoes_nothing_and_revives_nobody() {
        let mut roster = Roster::default();
        assert_eq!(roster.apply("a", &proposal(1, &[1], &[])), Applied::Move);
        assert_eq!(roster.apply("a", &proposal(3, &[1, 2], &[])), Applied::Move);
        assert_eq!(roster.apply("a", &proposal(2, &[1], &[])), Applied::Nothing);
        assert_eq!(roster.apply("a", &proposal(4, &[1, 2], &[])), Applied::Heartbeat);
        roster.evict("a");
        assert_eq!(roster.apply("a", &proposal(5, &[1, 2], &[])), Applied::Nothing);
        assert!(roster.members.is_empty());
    }

    #[test]
    fn a_watermark_reaches_the_next_owner_and_no_later_one() {
        let mut roster = Roster::default();
        roster.apply("a", &proposal(1, &[1, 2, 3], &[]));
        roster.apply("a", &proposal(2, &[], &[(1, 10), (2, 20), (3, 30)]));
        roster.apply("b", &proposal(1, &[1, 2, 3], &[]));
        assert_eq!(roster.watermarks, [(1, 10), (2, 20), (3, 30)].into());
        roster.apply("b", &proposal(2, &[3], &[(1, 11)]));
        roster.apply("a", &proposal(3, &[], &[(1, 10), (2, 20), (3, 30)]));
        roster.evict("b");
        assert_eq!(roster.watermarks, [(1, 11)].into());

        let reread =
            |members| Roster { members, watermarks: Watermarks::new() }.with_extra(roster.extra());
        assert_eq!(reread(roster.members.clone()).watermarks, roster.watermarks);
        assert!(
            reread(BTreeMap::new()).watermarks.is_empty(),
            "a writer that knows no watermarks was here"
        );
    }
}
