//! Tools that the test binaries share.

#![allow(dead_code, reason = "each test binary uses its own part")]

pub mod trap;
pub mod wakers;

use std::fmt::Debug;
use std::time::Duration;

use arbitrary::{Arbitrary, Unstructured};
use proptest::prelude::{ProptestConfig, Strategy, any};
use proptest::test_runner::RngSeed;

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// One value, decoded from random bytes as the fuzzer would decode it.
pub fn decoded<T: for<'a> Arbitrary<'a> + Debug>() -> impl Strategy<Value = T> {
    any::<[u8; 32]>().prop_filter_map("too few bytes for the value", |bytes| {
        T::arbitrary(&mut Unstructured::new(&bytes)).ok()
    })
}

/// Up to `longest` operations, each decoded by itself so that shrinking can drop any of them.
pub fn sequences<T>(longest: usize) -> impl Strategy<Value = Vec<T>>
where
    T: for<'a> Arbitrary<'a> + Debug,
{
    proptest::collection::vec(decoded(), 0..=longest)
}

/// The same `cases` on every run. The fuzzer is what looks for new ones.
pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}
