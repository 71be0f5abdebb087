//! Walking a whole queue for a snapshot.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::Hash;

use super::WorkQueue;
use crate::explain::Cause;
use crate::explain::shortlist::{KEYS_PER_LOCK, Shortlist};
use crate::explain::text::cut;
use crate::queue::explanation::Explanation;
use crate::queue::snapshot::{ExplainedKey, QueueSnapshot};
use crate::queue::status::KeyState;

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

        let (mut causes, mut summaries) = (BTreeMap::new(), Vec::new());
        // Every age is taken at one moment, so that the parts compare.
        let start = self.shared.clock.now();
        while !scan.is_finished() {
            self.shared.step(|inner, _| {
                for (key, summary) in inner.state.scan_part(&mut scan, start) {
                    let age = (summary.worked.or(summary.elapsed), Reverse(summary.seq));
                    match (summary.state, summary.cause) {
                        (KeyState::Running, Cause::Running) => running.offer(age, key),
                        (KeyState::Running, _) => aside.offer(age, key),
                        (KeyState::Ready | KeyState::Waiting, _) => waiting.offer(age, key),
                        _ => {}
                    }
                    if summary.failures > 0 {
                        failed.offer(summary.failures, key);
                    }
                    summaries.push(summary);
                }
            });
            summaries
                .drain(..)
                .for_each(|summary| *causes.entry(summary.exact_cause()).or_default() += 1);
            [&mut running, &mut aside, &mut waiting].into_iter().for_each(Shortlist::trim);
            failed.trim();
        }

        let mut dependent = Shortlist::new();
        let tombstones =
            self.shared.step(|inner, _| Vec::from_iter(inner.state.resting_dependents()));
        for part in tombstones.chunks(KEYS_PER_LOCK) {
            self.shared.step(|inner, _| {
                for (key, rank) in
                    part.iter().filter_map(|id| inner.state.resting_dependent(*id, start))
                {
                    dependent.offer(rank, key);
                    *causes.entry(Cause::Dependency).or_default() += 1;
                }
            });
            dependent.trim();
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
            longest_dependent: self.rows(dependent, |it| it.cause == Cause::Dependency),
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
