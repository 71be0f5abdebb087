//! A whole queue in a bounded size: counts by cause, and the keys that stand out.

use std::collections::BTreeMap;
use std::fmt;

use super::explanation::Explanation;
use super::status::QueueStats;
use crate::explain::Cause;
use crate::explain::text::section;

/// A whole queue, from [`WorkQueue::snapshot`](crate::WorkQueue::snapshot). Each list has at most 10 rows.
///
/// It displays as a table. A key is shown as [`show_key`](crate::WorkQueueBuilder::show_key) says, or
/// else by its `Debug`, and in either case with line breaks and escape codes made harmless.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct QueueSnapshot<K> {
    /// The queue's name, if it has one.
    pub name: Option<String>,
    /// The counts by state.
    pub stats: QueueStats,
    /// How many keys there are for each cause. Those that gave up have left, and are not counted.
    pub causes: BTreeMap<Cause, usize>,
    /// How many keys have left the queue by giving up, since it was made.
    pub give_ups: u64,
    /// The runs that have a worker, and have had one the longest.
    pub longest_running: Vec<ExplainedKey<K>>,
    /// The oldest of the runs that stand aside.
    pub longest_aside: Vec<ExplainedKey<K>>,
    /// The keys that have been ready or waiting the longest. Delayed keys are not among them.
    pub longest_waiting: Vec<ExplainedKey<K>>,
    /// The keys that have waited the longest for a [dependency](crate::KeyedNotify::depend_on). Those whose last run
    /// gave a [reason](crate::Action::because) come first.
    pub longest_dependent: Vec<ExplainedKey<K>>,
    /// The keys with the most failures in a row.
    pub most_failed: Vec<ExplainedKey<K>>,
    /// The keys that gave up last, and have not been added or removed since.
    pub given_up: Vec<ExplainedKey<K>>,
}

/// A row of a [`QueueSnapshot`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ExplainedKey<K> {
    /// The key.
    pub key: K,
    /// What [`WorkQueue::explain`](crate::WorkQueue::explain) says of it.
    pub explanation: Explanation,
    /// The key as [`show_key`](crate::WorkQueueBuilder::show_key) gives it, if that is set.
    pub shown: Option<String>,
}

impl<K: fmt::Debug> fmt::Display for QueueSnapshot<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let QueueStats {
            ready, delayed, waiting, running, aside, concurrency, paused, closed, ..
        } = self.stats;
        f.write_str("queue")?;
        self.name.iter().try_for_each(|name| write!(f, " {name:?}"))?;
        write!(f, ": {ready} ready, {delayed} delayed, {waiting} waiting, {running} running")?;
        write!(f, " ({aside} aside), concurrency {concurrency}")?;
        if self.stats.dependents > 0 {
            write!(f, ", {} with dependencies", self.stats.dependents)?;
        }
        f.write_str(if paused { ", paused" } else { "" })?;
        f.write_str(if closed { ", shut down" } else { "" })?;

        section(f, "by cause", self.causes.iter().map(|(cause, keys)| (cause.to_string(), keys)))?;
        for (title, rows) in [
            ("longest running", &self.longest_running),
            ("longest aside", &self.longest_aside),
            ("longest waiting", &self.longest_waiting),
            ("longest dependent", &self.longest_dependent),
            ("most failed", &self.most_failed),
            (&format!("given up, {} in all", self.give_ups), &self.given_up),
        ] {
            let rows = rows.iter().map(|ExplainedKey { key, explanation, shown }| {
                (shown.clone().unwrap_or_else(|| format!("{key:?}")), explanation)
            });
            section(f, title, rows)?;
        }
        Ok(())
    }
}
