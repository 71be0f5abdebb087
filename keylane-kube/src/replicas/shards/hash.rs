//! Which shard a key is in, and which member should have a shard.
//!
//! Both are part of the stored format: replicas of different releases have to agree on them.

use sha2::{Digest, Sha256};

pub const SHARDS: usize = 256;

pub fn shard_of(key: &[u8]) -> u8 {
    Sha256::digest(key)[0]
}

/// Rendezvous hashing: a member that joins or leaves moves only the shards that it wins or won.
pub fn winner<'a>(shard: u8, members: &[&'a str]) -> Option<&'a str> {
    let weight = |member: &&str| -> [u8; 32] {
        Sha256::new().chain_update([shard]).chain_update(member).finalize().into()
    };
    members.iter().copied().max_by_key(weight)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn winners<'a>(members: &[&'a str]) -> Vec<&'a str> {
        (0..=u8::MAX).map(|shard| winner(shard, members).unwrap()).collect()
    }

    // The expected values in these two come from Python's hashlib.
    #[test]
    fn keys_stay_in_their_shards_for_good() {
        let keys = ["", "abc", "default/host-0001", "/node-7", "métal/ホスト"];
        assert_eq!(keys.map(|key| shard_of(key.as_bytes())), [227, 186, 68, 219, 130]);
    }

    #[test]
    fn shards_go_to_the_same_members_for_good() {
        let winners = winners(&["a", "b", "c"]).concat();
        assert_eq!(&winners[..32], "caaaccbacacbbccabccaabbbbacbcccb");
        assert_eq!(&winners[224..], "aacbbaccbbacbbbbbbbcabcbccbccacc");
    }

    #[test]
    fn a_new_member_takes_about_its_share_and_nothing_else_moves() {
        let (before, after) = (winners(&["a", "b", "c"]), winners(&["d", "c", "a", "b"]));
        let moved: Vec<_> = before.iter().zip(&after).filter(|(old, new)| old != new).collect();
        assert!(moved.iter().all(|(_, new)| **new == "d"));
        assert!((48..=80).contains(&moved.len()), "{} of 256 moved", moved.len());
    }
}
