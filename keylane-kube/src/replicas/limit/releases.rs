//! The names that this replica has released, which a listing that lags must not bring back.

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

#[derive(Default)]
pub struct Releases {
    of_holders: VecDeque<(String, Mark)>,
    /// Kept apart, or a handler that releases on every run would push the holders' releases out.
    of_others: VecDeque<(String, Mark)>,
    count: u64,
}

impl Releases {
    pub fn mark(&self) -> Mark {
        Mark { releases_before: self.count, at: Instant::now() }
    }

    pub fn record(&mut self, name: String, has_slot: bool) {
        let mark = self.mark();
        let latest = if has_slot { &mut self.of_holders } else { &mut self.of_others };
        if latest.len() == REMEMBERED {
            latest.pop_front();
        }
        latest.push_back((name, mark));
        self.count += 1;
    }

    /// The names that were released after `mark`, or less than `grace` before it.
    pub fn since(&self, mark: Mark, grace: Duration) -> BTreeSet<String> {
        let recent = self.of_holders.iter().chain(&self.of_others).filter(|(_, release)| {
            release.releases_before >= mark.releases_before
                || mark.at.duration_since(release.at) < grace.min(LONGEST_GRACE)
        });
        recent.map(|(name, _)| name.clone()).collect()
    }
}
