//! What a throttle says of one key.

use std::fmt;
use std::time::Duration;

use crate::explain::text::Brief;

/// One key of a [`Throttle`](crate::Throttle), from [`explain`](crate::Throttle::explain).
///
/// It displays as one line:
///
/// ```text
/// 0 of 12 left in the throttle "writes", paused for 30s, 40 waiting, a newcomer would wait 10m 15s
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct BudgetStatus {
    /// The throttle's name, if it has one.
    pub throttle_name: Option<String>,
    /// The requests of weight 1 that the budget covers, whether or not a pause holds them back.
    pub remaining: u32,
    /// The most that it can hold: a bucket's `burst`, or a window's `n`.
    pub burst: u32,
    /// The requests in this key's wait queue. One that an earlier key holds up is not yet among them.
    pub waiting: usize,
    /// What is left of a [`pause`](crate::Throttle::pause).
    #[cfg_attr(feature = "serde", serde(with = "crate::explain::seconds"))]
    pub paused_for: Option<Duration>,
    /// How long a new request of weight 1 would wait at the end of the wait queue, as
    /// [`Throttled::wait`](crate::Throttled::wait) says. It is zero if one would pass now.
    #[cfg_attr(feature = "serde", serde(with = "crate::explain::seconds"))]
    pub wait: Duration,
}

impl fmt::Display for BudgetStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} left in the throttle", self.remaining, self.burst)?;
        if let Some(name) = &self.throttle_name {
            write!(f, " {name:?}")?;
        }
        match self.paused_for {
            Some(Duration::MAX) => write!(f, ", paused until it is resumed")?,
            Some(pause) => write!(f, ", paused for {}", Brief(pause))?,
            None => {}
        }
        write!(f, ", {} waiting", self.waiting)?;
        if !self.wait.is_zero() && self.wait != Duration::MAX {
            write!(f, ", a newcomer would wait {}", Brief(self.wait))?;
        }
        Ok(())
    }
}
