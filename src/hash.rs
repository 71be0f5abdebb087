//! The default hasher, wrapped so that its crate is no part of our API.

use std::hash::{BuildHasher, Hasher};

// The `fast` variant saves a multiplication, but under some seeds it sends consecutive integers to a
// few shards. Shards and tables each take their own bits of a hash, so all bits have to be mixed.
use foldhash::quality::FoldHasher;

#[cfg(not(test))]
type Seed = foldhash::quality::RandomState;
// Loom replays a model many times and needs every key to land in the same shard each time.
#[cfg(test)]
type Seed = foldhash::quality::FixedState;

/// The hasher that keyed types use unless they are given another.
///
/// It is fast and randomly seeded, but not cryptographic. Where an adversary chooses the keys and
/// can time the calls, give [`std::hash::RandomState`] to the `with_hasher` of a type in
/// [`lock`](crate::lock). The other types always use this one: wrap such keys in a type whose
/// `Hash` writes a keyed digest.
#[derive(Clone, Default)]
pub struct DefaultHashBuilder(Seed);

impl BuildHasher for DefaultHashBuilder {
    type Hasher = DefaultHasher;

    #[inline(always)]
    fn build_hasher(&self) -> DefaultHasher {
        DefaultHasher(self.0.build_hasher())
    }
}

debug_as_name!(DefaultHashBuilder);

/// The [`Hasher`] that [`DefaultHashBuilder`] builds. Its output differs between runs and versions.
#[derive(Clone)]
pub struct DefaultHasher(FoldHasher<'static>);

impl Hasher for DefaultHasher {
    #[inline(always)]
    fn finish(&self) -> u64 {
        self.0.finish()
    }

    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        self.0.write(bytes);
    }

    // The provided integer methods go through `write`, which misses foldhash's fast path.
    #[inline(always)]
    fn write_u8(&mut self, n: u8) {
        self.0.write_u8(n);
    }

    #[inline(always)]
    fn write_u16(&mut self, n: u16) {
        self.0.write_u16(n);
    }

    #[inline(always)]
    fn write_u32(&mut self, n: u32) {
        self.0.write_u32(n);
    }

    #[inline(always)]
    fn write_u64(&mut self, n: u64) {
        self.0.write_u64(n);
    }

    #[inline(always)]
    fn write_u128(&mut self, n: u128) {
        self.0.write_u128(n);
    }

    #[inline(always)]
    fn write_usize(&mut self, n: usize) {
        self.0.write_usize(n);
    }
}

debug_as_name!(DefaultHasher);
