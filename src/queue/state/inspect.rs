//! Questions about the state, and its invariants.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::time::Duration;

use super::State;
use super::labels::Label;
use super::messages::Phase;
use super::now::Now;
use crate::queue::status::{KeyState, KeyStatus, QueueStats};
use crate::queue::store::{Activity, Id, LabelIds, Location, NO_SEQ};

impl<K> State<K> {
    pub(crate) fn len(&self) -> usize {
        self.keys.len()
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    /// Whether nothing will be handed out again. Once true, it stays true.
    #[inline]
    pub(super) fn is_exhausted(&self) -> bool {
        match self.phase {
            Phase::Open => false,
            Phase::Draining => self.count_stopped(&Location::QUEUED) + self.owed_to_drain == 0,
            Phase::Closed => true,
        }
    }

    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.keys.len() == 0 || (self.keys.running() == 0 && self.is_exhausted())
    }

    pub(crate) fn stats(&self) -> QueueStats {
        QueueStats {
            ready: self.count_stopped(&Location::QUEUED) + self.count_stopped(&[Location::Held]),
            delayed: self.keys.count(Activity::Resting, &[Location::Timer]),
            waiting: self.keys.count(Activity::Parked, &[Location::Nowhere, Location::Timer]),
            running: self.keys.running(),
            aside: self.suspended,
            dependents: self.dependents.len(),
            concurrency: self.settings.concurrency,
            paused: self.is_paused,
            closed: !self.is_open(),
        }
    }

    pub(crate) fn status<Q>(&self, hash: u32, key: &Q, now: &mut Now<'_>) -> Option<KeyStatus>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        Some(self.status_of(self.keys.find(hash, key)?, now))
    }

    /// Whether `key` has a run that counts against another group than `group`.
    pub(crate) fn runs_outside(&self, hash: u32, key: &K, group: Option<&Label>) -> bool
    where
        K: Eq,
    {
        let run = self.keys.find(hash, key).and_then(|id| self.keys[id].run());
        run.is_some_and(|run| self.order.groups.find(group) != Some(self.keys.run(run).1.group))
    }

    pub(super) fn status_of(&self, id: Id, now: &mut Now<'_>) -> KeyStatus {
        let (entry, extra) = (&self.keys[id], self.keys.extra(id));
        let priority = match (entry.run(), extra.wait) {
            (Some(run), _) => self.keys.run(run).1.priority,
            (None, Some(wait)) if entry.location() == Location::Nowhere => {
                self.waits[wait].priority
            }
            _ => entry.priority,
        };
        let due_in = match self.keys.timer(id) {
            Some(due) => Some(due.since(now.get())),
            None => entry.location().is_due().then_some(Duration::ZERO),
        };
        KeyStatus { state: self.state_of(id), priority, failures: extra.failures.count, due_in }
    }

    #[inline]
    pub(super) fn state_of(&self, id: Id) -> KeyState {
        match self.keys[id].activity() {
            Activity::Running => KeyState::Running,
            _ if self.keys[id].location().is_due() => KeyState::Ready,
            Activity::Parked => KeyState::Waiting,
            Activity::Resting => KeyState::Delayed,
        }
    }

    pub(crate) fn unfinished(&self) -> impl Iterator<Item = &K> {
        let entries = self.keys.iter().map(|(_, entry)| entry);
        entries
            .filter(|e| e.location() != Location::Nowhere || e.activity() == Activity::Parked)
            .map(|e| &e.key)
            .chain(self.resting_dependents().filter_map(|id| Some(&self.tombstones.get(id)?.key)))
    }

    /// Counts the keys in these locations that are not running.
    fn count_stopped(&self, locations: &[Location]) -> usize {
        self.keys.count(Activity::Resting, locations) + self.keys.count(Activity::Parked, locations)
    }

    pub(crate) fn check_invariants(&self) {
        let runs = Vec::from_iter(self.keys.runs());
        let labels = runs.iter().map(|run| LabelIds { group: run.group, tenant: run.tenant });
        self.order.check_invariants(&self.keys, &Vec::from_iter(labels));
        self.check_offers();
        self.check_overtakers();
        self.check_attachments();
        self.check_links();
        self.check_dependents();

        let mut numbers = BTreeSet::new();
        for (id, entry) in self.keys.iter() {
            let extra = self.keys.extra(id);
            let running = entry.activity() == Activity::Running;
            let owed_nothing =
                (entry.activity(), entry.location()) == (Activity::Resting, Location::Nowhere);
            assert!(!owed_nothing, "a key is kept for no reason");
            assert!(
                !(running && Location::QUEUED.contains(&entry.location())),
                "a running key is queued"
            );
            assert!(
                entry.location() != Location::Held || running || !self.is_open(),
                "a key is held back"
            );
            assert!(
                entry.seq != NO_SEQ || !entry.location().is_due(),
                "a due key has no sequence number"
            );
            assert!(
                entry.seq == NO_SEQ || numbers.insert(entry.seq),
                "a sequence number is shared"
            );
            assert!(extra.wait.is_none_or(|wait| self.keys.resolve(self.waits[wait].key) == id));
            assert!(entry.activity() != Activity::Parked || extra.wait.is_some());
            assert!(extra.debounce_limit.is_none() || entry.location() == Location::Timer);
        }
        assert_eq!(runs.iter().filter(|run| run.owed_to_drain).count(), self.owed_to_drain);
        let extras = || self.keys.iter().map(|(id, _)| self.keys.extra(id));
        assert_eq!(extras().filter(|extra| extra.wait.is_some()).count(), self.waits.len());
        assert_eq!(extras().filter(|it| it.promotion.is_some()).count(), self.promotions.len());
    }
}
