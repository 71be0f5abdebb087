//! How much of the workers' time one tenant has had at one priority.

use std::time::Duration;

use crate::time::nanos;

/// What a run is expected to take until one of its tenant's has ended.
const FIRST_ESTIMATE: Duration = Duration::from_secs(1);
/// The most that their ages make runs be expected to take, on average. Without a bound, a hung run would count
/// one and a half times.
const LONGEST_GUESS: Duration = Duration::from_secs(60);

/// Usage is in whole milliseconds for each unit of weight, so that tenants whose runs are very short take
/// turns and are not ordered by noise. The clock is the rotation's, in nanoseconds.
pub(super) struct Usage {
    /// It only grows.
    spent: u64,
    /// The nanoseconds that have not made a whole unit yet.
    remainder: u64,
    as_of: u64,
    workers: u64,
    /// Those of them whose runs wait for a slot. They are not charged, or the tenant could never run the holder.
    pub(super) exempt: u64,
    /// A moving mean of its runs' times, in nanoseconds.
    estimate: u64,
    /// About how long its present runs have had their workers, in all. It is too low after the end of a run that
    /// had much of its time while nobody waited.
    ages: u64,
    work_seen: Option<u128>,
    has_run: bool,
}

impl Default for Usage {
    fn default() -> Self {
        Self {
            spent: 0,
            remainder: 0,
            as_of: 0,
            workers: 0,
            exempt: 0,
            estimate: nanos(FIRST_ESTIMATE),
            ages: 0,
            work_seen: None,
            has_run: false,
        }
    }
}

fn unit(weight: u32) -> u64 {
    1_000_000 * u64::from(weight.max(1))
}

/// What so many nanoseconds of a worker's time add, rounded up.
pub(super) fn of(nanos: u64, weight: u32) -> u64 {
    nanos.div_ceil(unit(weight))
}

impl Usage {
    pub(super) fn spent(&self) -> u64 {
        self.spent
    }

    /// What it has spent, and what its present runs can be expected to add. Without the latter, a tenant that
    /// is just behind would take every free worker before any of them had cost it anything. Runs that
    /// have outlasted the estimate are judged by their age.
    pub(super) fn committed(&self, weight: u32) -> u64 {
        let by_age = self.ages.min(self.workers.saturating_mul(nanos(LONGEST_GUESS)));
        let expected = self.workers.saturating_mul(self.estimate).max(by_age);
        self.spent.saturating_add(expected / 2 / unit(weight))
    }

    pub(super) fn is_new(&self) -> bool {
        self.work_seen.is_none()
    }

    pub(super) fn workers(&self) -> u64 {
        self.workers
    }

    pub(super) fn has_run(&self) -> bool {
        self.has_run
    }

    pub(super) fn estimate(&self) -> Duration {
        Duration::from_nanos(self.estimate)
    }

    /// Whether a charge until now would make another whole unit.
    #[inline]
    pub(super) fn is_stale(&self, clock: u64, weight: u32) -> bool {
        self.uncharged(clock).saturating_add(self.remainder) >= unit(weight)
    }

    #[inline]
    fn uncharged(&self, clock: u64) -> u64 {
        (clock - self.as_of).saturating_mul(self.workers.saturating_sub(self.exempt))
    }

    pub(super) fn charge_until(&mut self, clock: u64, weight: u32) {
        let time = self.uncharged(clock);
        self.charge(time, weight);
        self.ages = self.ages.saturating_add(time);
        self.as_of = clock;
    }

    pub(super) fn charge(&mut self, nanos: u64, weight: u32) {
        let time = nanos.saturating_add(self.remainder);
        self.spent = self.spent.saturating_add(time / unit(weight));
        self.remainder = time % unit(weight);
    }

    /// For a tenant that has wanted no worker since `note_work`. It loses what it has saved up, or others would
    /// have to wait for all of that. One that was only held up at a budget passes the `work` that all have done,
    /// and loses no more than was done meanwhile. So a moment's gap there costs it no share that it is owed.
    pub(super) fn forfeit(&mut self, floor: u64, work: Option<u128>) {
        let since = work.zip(self.work_seen).map(|(work, seen)| work - seen);
        let missed = since.map_or(u128::MAX, |work| work.div_ceil(unit(1).into()));
        let most = self.spent.saturating_add(u64::try_from(missed).unwrap_or(u64::MAX));
        self.spent = floor.clamp(self.spent, most);
    }

    pub(super) fn note_work(&mut self, work: u128) {
        self.work_seen = Some(work);
    }

    /// It must have been charged until now. `took` is the nanoseconds of a run that has ended.
    pub(super) fn count_worker(&mut self, is_taken: bool, took: Option<u64>) {
        self.has_run = true;
        if !is_taken {
            let age = took.filter(|_| self.workers > 1).unwrap_or(self.ages / self.workers);
            self.ages = self.ages.saturating_sub(age);
        }
        self.workers = if is_taken { self.workers + 1 } else { self.workers - 1 };
        if let Some(took) = took {
            self.estimate = self.estimate / 2 + took / 2;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    #[test]
    fn present_runs_count_for_half_of_the_estimate_or_of_their_age_up_to_a_minute() {
        let expected = |usage: &Usage| usage.committed(1) - usage.spent();
        let mut usage = Usage::default();
        (0..3).for_each(|_| usage.count_worker(true, None));
        assert_eq!((expected(&usage), usage.committed(3)), (1500, 500));
        usage.charge_until(10 * SECOND, 1);
        assert_eq!(expected(&usage), 15_000);
        // A run that steps aside takes the mean age with it, one that ends its own, and the last all that is left.
        usage.count_worker(false, None);
        assert_eq!(expected(&usage), 10_000);
        usage.count_worker(false, Some(3 * SECOND));
        assert_eq!(expected(&usage), 8500);
        usage.count_worker(false, Some(2 * SECOND));
        usage.count_worker(true, None);
        assert_eq!((usage.estimate(), expected(&usage)), (Duration::from_secs(2), 1000));
        usage.charge_until(3600 * SECOND, 1);
        assert_eq!(expected(&usage), 30_000);
    }
}
