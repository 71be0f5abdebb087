//! The error for a request that could never be met.

use std::fmt;

/// A request for more permits than a key of a [`KeyedSemaphore`](crate::KeyedSemaphore) has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct TooManyPermits {
    /// How many permits were asked for.
    pub requested: usize,
    /// How many each key has.
    pub permits_per_key: usize,
}

impl TooManyPermits {
    #[inline]
    pub(super) fn check(requested: usize, permits_per_key: usize) -> Result<(), Self> {
        if requested > permits_per_key { Err(Self { requested, permits_per_key }) } else { Ok(()) }
    }
}

impl fmt::Display for TooManyPermits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { requested, permits_per_key } = self;
        write!(f, "cannot acquire {requested} permits: permits_per_key is {permits_per_key}")
    }
}

impl std::error::Error for TooManyPermits {}
