//! The names that were released, which a listing that lags must not bring back. Such a slot would be past the
//! limit, and would let its name start anew.
//!
//! The Lease does not say why a name has left it, so a slot that another replica's listing freed by mistake counts
//! as released too. That keeps it from being adopted here for one grace. The replica that freed it records nothing,
//! and adopts it at its next listing.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

/// About as many as a Lease has slots. It is a count and not a time, because the grace is known only
/// when a listing finishes.
const REMEMBERED: usize = 4096;
/// Or a grace that means "never free a slot" would also mean "never adopt a name again".
const LONGEST_GRACE: Duration = Duration::from_secs(60 * 60);

/// When something happened. The count gives the order, since a clock can stand still.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    releases_before: u64,
    pub at: Instant,
}

/// Each kind is remembered apart, or a handler that releases on every run, or a busy replica, would push the
/// others out.
#[derive(Clone, Copy)]
pub enum Release {
    OfHolder,
    WithoutSlot,
    ByOtherReplica,
}

#[derive(Default)]
pub struct Releases {
    by_kind: [VecDeque<(String, Mark)>; 3],
    count: u64,
}

impl Releases {
    pub fn mark(&self) -> Mark {
        Mark { releases_before: self.count, at: Instant::now() }
    }

    pub fn record(&mut self, name: String, kind: Release) {
        let mark = self.mark();
        let latest = &mut self.by_kind[kind as usize];
        if latest.len() == REMEMBERED {
            latest.pop_front();
        }
        latest.push_back((name, mark));
        self.count += 1;
    }

    /// The names that were released after `mark`, or less than `grace` before it.
    pub fn since(&self, mark: Mark, grace: Duration) -> BTreeSet<String> {
        let recent = self.by_kind.iter().flatten().filter(|(_, release)| {
            release.releases_before >= mark.releases_before
                || mark.at.duration_since(release.at) < grace.min(LONGEST_GRACE)
        });
        recent.map(|(name, _)| name.clone()).collect()
    }
}
