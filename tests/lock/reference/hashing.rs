//! A hasher that puts keys where a test wants them.

use std::hash::{BuildHasher, Hasher};

use arbitrary::Arbitrary;

/// How far apart the hashes of different keys are.
#[derive(Arbitrary, Debug, Clone, Copy)]
pub enum Hashing {
    Spread,
    SameShard,
    Same,
}

pub struct KeyHasher {
    hashing: Hashing,
    key: u64,
}

impl BuildHasher for Hashing {
    type Hasher = KeyHasher;

    fn build_hasher(&self) -> KeyHasher {
        KeyHasher { hashing: *self, key: 0 }
    }
}

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.key = bytes[0].into();
    }

    fn finish(&self) -> u64 {
        match self.hashing {
            Hashing::Spread => self.key.wrapping_mul(0x9e37_79b9_7f4a_7c15),
            Hashing::SameShard => self.key,
            Hashing::Same => 0,
        }
    }
}
