//! A whole queue in a bounded size: counts by cause, and the keys that stand out.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::hash::Hash;

use super::explanation::Explanation;
use super::handle::WorkQueue;
use super::status::{KeyState, QueueStats};
use crate::explain::Cause;
use crate::explain::shortlist::Shortlist;
use crate::explain::text::{cut, section};

/// A whole queue, from [`WorkQueue::snapshot`]. Each list has at most 10 rows.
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
    /// What [`WorkQueue::explain`] says of it.
    pub explanation: Explanation,
    /// The key as [`show_key`](crate::WorkQueueBuilder::show_key) gives it, if that is set.
    pub shown: Option<String>,
}

impl<K: Hash + Eq + Clone> WorkQueue<K> {
    /// Counts the keys by [`Cause`], and explains those that stand out.
    ///
    /// It visits every key, a few hundred each time that it takes the mutex. So the queue works on
    /// meanwhile, and the counts are exact only for one that stands still. With very many keys, call
    /// it in `spawn_blocking`. In a queue that [keeps no times](crate::WorkQueueBuilder::keep_times),
    /// keys rank by the order in which they came due, after any that are waiting.
    ///
    /// ```
    /// use keylane::{Cause, WorkQueue};
    ///
    /// let mut queue = WorkQueue::builder().concurrency(1).build()?;
    /// queue.extend(["host-1", "host-2", "host-3"]);
    /// let _running = queue.try_get();
    ///
    /// let snapshot = queue.snapshot();
    /// assert_eq!(snapshot.causes[&Cause::NoWorker], 2);
    /// assert_eq!(snapshot.longest_waiting[0].key, "host-2");
    /// println!("{snapshot}");
    /// # Ok::<(), keylane::ConfigError>(())
    /// ```
    pub fn snapshot(&self) -> QueueSnapshot<K> {
        let [mut running, mut aside, mut waiting] = [(); 3].map(|()| Shortlist::new());
        let (mut failed, mut given_up) = (Shortlist::new(), Shortlist::new());
        let (mut scan, stats, give_ups) = self.shared.step(|inner, _| {
            inner.state.given_up().for_each(|(id, key)| given_up.offer(id, key));
            (inner.state.begin_scan(), inner.state.stats(), inner.state.give_ups())
        });

        let (mut causes, mut glances) = (BTreeMap::new(), Vec::new());
        // Every age is taken at one moment, so that the parts compare.
        let start = self.shared.clock.now();
        while !scan.is_finished() {
            self.shared.step(|inner, _| {
                for (key, glance) in inner.state.scan_part(&mut scan, start) {
                    let age = (glance.worked.or(glance.elapsed), Reverse(glance.place));
                    match (glance.state, glance.cause) {
                        (KeyState::Running, Cause::Running) => running.offer(age, key),
                        (KeyState::Running, _) => aside.offer(age, key),
                        (KeyState::Ready | KeyState::Waiting, _) => waiting.offer(age, key),
                        _ => {}
                    }
                    if glance.failures > 0 {
                        failed.offer(glance.failures, key);
                    }
                    glances.push(glance);
                }
            });
            glances.drain(..).for_each(|glance| *causes.entry(glance.settle()).or_default() += 1);
            [&mut running, &mut aside, &mut waiting].into_iter().for_each(Shortlist::trim);
            failed.trim();
        }

        QueueSnapshot {
            name: self.shared.hooks.name.as_deref().map(cut),
            stats,
            causes,
            give_ups,
            longest_running: self.rows(running, |it| it.cause == Cause::Running),
            longest_aside: self.rows(aside, |it| it.state == KeyState::Running),
            longest_waiting: self
                .rows(waiting, |it| matches!(it.state, KeyState::Ready | KeyState::Waiting)),
            most_failed: self.rows(failed, |it| it.failures > 0),
            given_up: self.rows(given_up, |it| it.state == KeyState::GivenUp),
        }
    }

    /// Leaves out the keys that have moved on since the scan saw them.
    fn rows<S: Ord + Copy>(
        &self,
        keys: Shortlist<S, K>,
        belongs: impl Fn(&Explanation) -> bool,
    ) -> Vec<ExplainedKey<K>> {
        let row = |(_, key): (S, K)| {
            let explanation = self.explain(&key).filter(&belongs)?;
            let shown = self.shared.hooks.show_key.as_ref().map(|show| cut(&show(&key)));
            Some(ExplainedKey { key, explanation, shown })
        };
        keys.finish().filter_map(row).collect()
    }
}

impl<K: fmt::Debug> fmt::Display for QueueSnapshot<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let QueueStats { ready, delayed, waiting, running, aside, concurrency, paused, closed } =
            self.stats;
        f.write_str("queue")?;
        self.name.iter().try_for_each(|name| write!(f, " {name:?}"))?;
        write!(f, ": {ready} ready, {delayed} delayed, {waiting} waiting, {running} running")?;
        write!(f, " ({aside} aside), concurrency {concurrency}")?;
        f.write_str(if paused { ", paused" } else { "" })?;
        f.write_str(if closed { ", shut down" } else { "" })?;

        section(f, "by cause", self.causes.iter().map(|(cause, keys)| (cause.to_string(), keys)))?;
        for (title, rows) in [
            ("longest running", &self.longest_running),
            ("longest aside", &self.longest_aside),
            ("longest waiting", &self.longest_waiting),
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
