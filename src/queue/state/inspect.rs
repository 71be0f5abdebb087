//! Questions about the state, and its invariants.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::time::Duration;

use super::entry::{Activity, NO_PLACE, Spot};
use super::{Now, Phase, State};
use crate::queue::{KeyStatus, QueueStats};

impl<K> State<K> {
    pub(in crate::queue) fn len(&self) -> usize {
        self.keys.len()
    }

    #[inline]
    pub(in crate::queue) fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    /// Whether nothing will be handed out again. Once true, it stays true.
    #[inline]
    pub(super) fn is_exhausted(&self) -> bool {
        match self.phase {
            Phase::Open => false,
            Phase::Draining => self.count_stopped(&Spot::IN_LINE) + self.owed_to_drain == 0,
            Phase::Closed => true,
        }
    }

    #[inline]
    pub(in crate::queue) fn is_idle(&self) -> bool {
        self.keys.len() == 0 || (self.runs.is_empty() && self.is_exhausted())
    }

    pub(in crate::queue) fn stats(&self) -> QueueStats {
        QueueStats {
            ready: self.count_stopped(&Spot::IN_LINE) + self.count_stopped(&[Spot::Held]),
            delayed: self.keys.count(Activity::Resting, &[Spot::Timer]),
            waiting: self.keys.count(Activity::Parked, &[Spot::Nowhere, Spot::Timer]),
            running: self.runs.len(),
            concurrency: self.settings.concurrency,
            closed: !self.is_open(),
        }
    }

    pub(in crate::queue) fn status<Q>(
        &self,
        hash: u32,
        key: &Q,
        now: &mut Now<'_>,
    ) -> Option<KeyStatus>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let id = self.keys.find(hash, key)?;
        let (entry, extra) = (&self.keys[id], self.keys.extra(id));
        let priority = match (entry.run(), extra.wait) {
            (Some(run), _) => self.runs[run].priority,
            (None, Some(wait)) if entry.spot == Spot::Nowhere => self.waits[wait].priority,
            _ => entry.priority,
        };
        let due_in = match self.timer(id) {
            Some(due) => Some(due.since(now.get())),
            None => entry.spot.is_due().then_some(Duration::ZERO),
        };
        Some(KeyStatus { state: entry.state(), priority, failures: extra.failures.count, due_in })
    }

    pub(in crate::queue) fn unfinished(&self) -> impl Iterator<Item = &K> {
        let entries = self.keys.iter().map(|(_, entry)| entry);
        entries
            .filter(|e| e.spot != Spot::Nowhere || e.activity == Activity::Parked)
            .map(|e| &e.key)
    }

    /// Counts the keys in these spots that are not running.
    fn count_stopped(&self, spots: &[Spot]) -> usize {
        self.keys.count(Activity::Resting, spots) + self.keys.count(Activity::Parked, spots)
    }

    pub(in crate::queue) fn check_invariants(&self) {
        self.keys.check_invariants();
        self.timers.check_invariants(&self.keys);
        self.lines.check_invariants(&self.keys);

        let mut places = BTreeSet::new();
        for (id, entry) in self.keys.iter() {
            let extra = self.keys.extra(id);
            let running = entry.activity == Activity::Running;
            let owed_nothing = (entry.activity, entry.spot) == (Activity::Resting, Spot::Nowhere);
            assert!(!owed_nothing, "a key is kept for no reason");
            assert!(!(running && Spot::IN_LINE.contains(&entry.spot)), "a running key is in line");
            assert!(entry.spot != Spot::Held || running || !self.is_open(), "a key is held back");
            assert!(entry.place != NO_PLACE || !entry.spot.is_due(), "a due key has no place");
            assert!(entry.place == NO_PLACE || places.insert(entry.place), "a place is shared");
            assert!(entry.run().is_none_or(|run| self.runs[run].id == id), "a run lost its key");
            assert!(extra.wait.is_none_or(|wait| self.waits[wait].id == id), "a wait lost its key");
            assert!(entry.activity != Activity::Parked || extra.wait.is_some());
            assert!(extra.debounce_limit.is_none() || entry.spot == Spot::Timer);
        }
        let runs = Vec::from_iter(self.runs.ids().into_iter().map(|id| (id, self.runs[id])));
        assert_eq!(runs.len(), self.runs.len());
        assert!(runs.iter().all(|&(id, run)| self.keys[run.id].run() == Some(id)));
        assert_eq!(runs.iter().filter(|(_, run)| run.owed_to_drain).count(), self.owed_to_drain);
        assert!(self.waits.iter().all(|(id, wait)| self.keys.extra(wait.id).wait == Some(id)));

        for (id, group) in self.lines.groups.by_id.iter() {
            let runs = runs.iter().filter(|(_, run)| run.group == Some(id)).count();
            let keys = self.keys.iter().filter(|(key, _)| self.keys.extra(*key).group == Some(id));
            assert_eq!((group.running, group.members), (runs, runs + keys.count()));
            assert!(group.members > 0, "an empty group is kept");
        }
    }
}
