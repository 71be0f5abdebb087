//! What an adaptive limit says of one backend.

use std::fmt;
use std::time::Duration;

use crate::explain::text::Brief;

/// One backend of an [`AdaptiveLimit`](crate::AdaptiveLimit), from
/// [`explain`](crate::AdaptiveLimit::explain).
///
/// It displays as one line:
///
/// ```text
/// 0 of 1 in flight under the adaptive limit "regions", 40 waiting, in an outage, the next probe in 4s
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct BackendStatus {
    /// The limit's name, if it has one.
    pub limit_name: Option<String>,
    /// How many calls may be in flight now.
    pub limit: usize,
    /// How many are. That is more than the limit just after it has fallen.
    pub in_flight: usize,
    /// The callers that are waiting.
    pub waiting: usize,
    /// Whether overloads keep the limit or the rate lower than it would be.
    pub is_overloaded: bool,
    /// Whether the backend seems to be away, so that it gets only probes.
    pub is_in_outage: bool,
    /// In an outage or under a small quota, how long no call may start.
    #[cfg_attr(feature = "serde", serde(with = "crate::explain::seconds"))]
    pub paused_for: Option<Duration>,
}

impl fmt::Display for BackendStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} in flight under the adaptive limit", self.in_flight, self.limit)?;
        if let Some(name) = &self.limit_name {
            write!(f, " {name:?}")?;
        }
        write!(f, ", {} waiting", self.waiting)?;
        if self.is_in_outage {
            write!(f, ", in an outage")?;
        } else if self.is_overloaded {
            write!(f, ", lowered by overloads")?;
        }
        let next = if self.is_in_outage { "probe" } else { "call" };
        self.paused_for.map_or(Ok(()), |pause| write!(f, ", the next {next} in {}", Brief(pause)))
    }
}
