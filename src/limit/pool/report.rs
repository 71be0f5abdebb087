//! What a pool tells its callers.

use std::fmt;
use std::time::Duration;

/// Where a member of a [`Pool`](crate::Pool) is in its life. Phases are ordered as they occur.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// Asked for, and not yet able to work.
    Requested,
    /// Able to work.
    Running,
    /// On its way out. It does no work, and the backend still counts it.
    Stopping,
}

/// A member of a [`Pool`](crate::Pool), as it was when the pool was asked.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Member<K> {
    /// Its name.
    pub key: K,
    /// How much demand it serves, and how much it counts against the bounds.
    pub weight: u32,
    /// Its phase.
    pub phase: Phase,
    /// How long it has been in that phase.
    pub age: Duration,
}

/// The total weight in each phase of a [`Pool`](crate::Pool), and its settings.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The weight that is [`Phase::Requested`].
    pub requested: u64,
    /// The weight that is [`Phase::Running`]: all that serves.
    pub running: u64,
    /// The weight that is [`Phase::Stopping`].
    pub stopping: u64,
    /// The least that should be running.
    pub min: u64,
    /// The cap on [`supply`](Self::supply).
    pub max: u64,
    /// The cap on [`total`](Self::total).
    pub quota: u64,
    /// What is started beyond a demand that is not yet served.
    pub spare: u64,
}

impl PoolStats {
    /// The weight that is requested or running.
    pub fn supply(&self) -> u64 {
        self.requested + self.running
    }

    /// The weight in all three phases.
    pub fn total(&self) -> u64 {
        self.supply() + self.stopping
    }
}

/// Why [`Pool::request`](crate::Pool::request) was refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum PoolError {
    /// The requested and running members would pass `max`.
    #[non_exhaustive]
    OverMax {
        /// The weight that was asked for.
        weight: u32,
        /// The pool's `max`.
        max: u64,
    },
    /// The members of all phases would pass `quota`. A finished stop makes room.
    #[non_exhaustive]
    OverQuota {
        /// The weight that was asked for.
        weight: u32,
        /// The pool's `quota`.
        quota: u64,
    },
    /// A member with this key is still stopping.
    StillStopping,
}

impl fmt::Display for PoolError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OverMax { weight, max } => {
                write!(f, "a member of weight {weight} would take the pool past its max of {max}")
            }
            Self::OverQuota { weight, quota } => write!(
                f,
                "a member of weight {weight} would take the pool past its quota of {quota}, \
                 which counts stopping members too"
            ),
            Self::StillStopping => f.write_str("a member with this key is still stopping"),
        }
    }
}

impl std::error::Error for PoolError {}
