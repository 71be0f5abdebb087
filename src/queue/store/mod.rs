//! The entries of a queue, and every structure that points at one.
//!
//! Entries are stored densely, so removing one gives another a new [`Id`]. The store mends its own
//! structures then. The rules keep only names that do not change: a [`RunId`], a [`WaitQueueId`] or a
//! [`Handle`].

mod columns;
mod entry;
mod hash_index;
mod id_map;
mod ring;
mod slab;
mod split_table;
mod timers;
mod wait_queues;

use std::borrow::Borrow;
use std::ops::{Index, IndexMut};

use self::columns::Columns;
pub(super) use self::entry::*;
use self::hash_index::HashIndex;
pub(super) use self::id_map::{IdMap, widen};
use self::ring::Ring;
pub(super) use self::ring::Scan;
use self::slab::Slab;
pub(super) use self::split_table::SplitTable;
use self::timers::Timers;
pub(super) use self::wait_queues::WaitQueueId;
use self::wait_queues::WaitQueues;
use crate::Priority;
use crate::time::Tick;

/// `R` is what the rules keep about a run.
pub(super) struct Store<K, R> {
    entries: Entries<K>,
    index: HashIndex,
    extras: IdMap<(Extra, Option<Handle>)>,
    handles: IdMap<Id>,
    columns: Option<Box<Columns>>,
    timers: Timers,
    queues: WaitQueues,
    runs: Slab<(Id, R)>,
    /// How many entries there are of each activity in each location.
    counts_by_state: [[usize; 5]; 3],
}

impl<K, R: Copy> Store<K, R> {
    pub(super) fn new(keeps_times: bool, has_labels: bool) -> Self {
        Self {
            entries: Ring::new(),
            index: HashIndex::new(),
            extras: IdMap::default(),
            handles: IdMap::default(),
            columns: Columns::new(keeps_times, has_labels),
            timers: Timers::default(),
            queues: WaitQueues::new(),
            runs: Slab::default(),
            counts_by_state: Default::default(),
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Id, &Entry<K>)> {
        self.entries.iter()
    }

    pub(super) fn begin_scan(&self) -> Scan {
        self.entries.begin_scan()
    }

    pub(super) fn scan_part(&self, scan: &mut Scan, count: usize) -> impl Iterator<Item = Id> {
        scan.take(count).filter(|&id| self.entries.contains(id))
    }

    pub(super) fn count(&self, activity: Activity, locations: &[Location]) -> usize {
        locations
            .iter()
            .map(|&location| self.counts_by_state[activity as usize][location as usize])
            .sum()
    }

    #[inline]
    pub(super) fn find<Q>(&self, hash: u32, key: &Q) -> Option<Id>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let same = |entry: &Entry<K>| entry.hash == hash && entry.key.borrow() == key;
        self.index.find(hash, |id| self.entries.contains(id) && same(&self[id]))
    }

    /// The entry's key must not be present.
    #[inline(always)]
    pub(super) fn insert(&mut self, entry: Entry<K>, labels: LabelIds) -> Id {
        let Entry { hash, activity, location, .. } = entry;
        let id = self.entries.push(entry);
        self.index.insert(hash, id, &self.entries);
        self.counts_by_state[activity as usize][location as usize] += 1;
        if let Some(columns) = &mut self.columns {
            columns.push(labels);
        }
        id
    }

    /// As `insert` and then `enqueue`, for an entry that has the newest sequence number and goes in the plain
    /// wait queue of its priority.
    #[inline(always)]
    pub(super) fn append_plain(&mut self, mut entry: Entry<K>) -> Id {
        let priority = entry.priority;
        entry.location = Location::Listed;
        (entry.first_link, entry.second_link) = self.queues.links_at_back(priority);
        let id = self.insert(entry, LabelIds::default());
        self.queues.append_linked(&mut self.entries, priority, id);
        id
    }

    /// Takes out a key that is located nowhere, and has no run and no extra.
    #[inline(always)]
    pub(super) fn remove(&mut self, id: Id) -> K {
        let (Entry { key, hash, activity, location, .. }, moved) = self.entries.remove(id);
        self.counts_by_state[activity as usize][location as usize] -= 1;
        if let Some(columns) = &mut self.columns {
            columns.remove(id);
        }
        if let Some(from) = moved {
            self.index.erase(hash, id);
            self.renumber(from, id);
        }
        self.index.shrink(&self.entries);
        key
    }

    #[inline(always)]
    fn renumber(&mut self, from: Id, id: Id) {
        self.index.renumber(self[id].hash, from, id);
        match self[id].location {
            Location::Nowhere | Location::Held => {}
            Location::Timer => self.timers.renumber(&self.entries, id),
            Location::Listed | Location::Sorted => self.queues.renumber(&mut self.entries, id),
        }
        if let Some(run) = self[id].run() {
            self.runs[run].0 = id;
        }
        if self[id].has_extra() {
            if let Some(handle) = self.extras[from].1 {
                self.handles[handle] = id;
            }
            self.extras.rename(from, id);
        }
    }

    #[inline(always)]
    fn set(&mut self, id: Id, activity: Activity, location: Location) -> &mut Entry<K> {
        let entry = &mut self.entries[id];
        self.counts_by_state[entry.activity as usize][entry.location as usize] -= 1;
        self.counts_by_state[activity as usize][location as usize] += 1;
        (entry.activity, entry.location) = (activity, location);
        entry
    }

    /// Not to `Running`, which `begin_run` sets.
    pub(super) fn set_activity(&mut self, id: Id, activity: Activity) {
        self.set(id, activity, self[id].location);
    }

    /// Takes a key off its timer or out of its wait queue. The caller puts it in any new one.
    #[inline(always)]
    pub(super) fn relocate(&mut self, id: Id, to: Location) {
        match self.set_location(id, to) {
            Location::Nowhere | Location::Held => {}
            Location::Timer => self.timers.remove(&mut self.entries, id),
            from => self.queues.remove(&mut self.entries, id, from),
        }
    }

    /// Returns the location that the key had.
    #[inline(always)]
    fn set_location(&mut self, id: Id, to: Location) -> Location {
        let entry = &mut self.entries[id];
        let counts = &mut self.counts_by_state[entry.activity as usize];
        counts[entry.location as usize] -= 1;
        counts[to as usize] += 1;
        std::mem::replace(&mut entry.location, to)
    }

    #[inline]
    pub(super) fn first_timer(&self) -> Option<(Tick, Id)> {
        self.timers.first()
    }

    pub(super) fn timer(&self, id: Id) -> Option<Tick> {
        (self[id].location == Location::Timer).then(|| self.timers.due(&self.entries, id))
    }

    pub(super) fn set_timer(&mut self, id: Id, due: Tick) {
        self.relocate(id, Location::Timer);
        self.timers.insert(&mut self.entries, id, due);
    }

    pub(super) fn add_queue(&mut self) -> WaitQueueId {
        self.queues.add()
    }

    pub(super) fn remove_empty_queue(&mut self, queue: WaitQueueId) {
        self.queues.remove_empty(queue);
    }

    /// For a key that is on no timer and in no wait queue. Its sequence number must not change while it is queued.
    #[inline]
    pub(super) fn enqueue(&mut self, queue: WaitQueueId, id: Id) {
        let location = self.queues.insert(&mut self.entries, queue, id);
        self.set_location(id, location);
    }

    /// The key with the oldest sequence number.
    #[inline]
    pub(super) fn first_in(&self, queue: WaitQueueId) -> Option<Id> {
        self.queues.first(&self.entries, queue)
    }

    /// For each priority, whether its plain wait queue has a key.
    #[inline]
    pub(super) fn plain_queues_in_use(&self) -> [bool; 3] {
        self.queues.plain_in_use()
    }

    /// Whether some keys are queued, and all of them in the list of the plain `Normal` wait queue.
    #[inline(always)]
    pub(super) fn has_uncontested(&self) -> bool {
        self.queues.uncontested().is_some()
    }

    /// Copies the first key of the plain `Normal` wait queue and begins its run, if every key in a wait queue is
    /// in that wait queue's list and this one has no extra. It does what `relocate` and `begin_run` would, and
    /// looks the entry up once.
    #[inline(always)]
    pub(super) fn begin_uncontested_run(
        &mut self,
        make: impl Fn(Priority, Seq) -> R,
    ) -> Option<(K, RunId)>
    where
        K: Clone,
    {
        let id = self.queues.uncontested()?;
        let entry = Some(&mut self.entries[id]).filter(|entry| !entry.has_extra())?;
        let (key, next) = (entry.key.clone(), entry.second_link);
        let seq = std::mem::replace(&mut entry.seq, NO_SEQ);
        let run = self.runs.add(move || (id, make(Priority::Normal, seq)));
        self.counts_by_state[entry.activity as usize][Location::Listed as usize] -= 1;
        self.counts_by_state[Activity::Running as usize][Location::Nowhere as usize] += 1;
        (entry.activity, entry.location) = (Activity::Running, Location::Nowhere);
        entry.second_link = run.get();
        self.queues.pop_listed(&mut self.entries, Priority::Normal, next);
        Some((key, run))
    }

    /// For a key that is on no timer and in no wait queue. `make` gets its priority and its sequence number.
    #[inline(always)]
    pub(super) fn begin_run(&mut self, id: Id, make: impl Fn(Priority, Seq) -> R) -> RunId {
        let entry = self.set(id, Activity::Running, Location::Nowhere);
        let (priority, seq) = (entry.priority, std::mem::replace(&mut entry.seq, NO_SEQ));
        let run = self.runs.add(move || (id, make(priority, seq)));
        self.entries[id].second_link = run.get();
        run
    }

    /// The caller then removes the key, or sets its activity.
    #[inline(always)]
    pub(super) fn end_run(&mut self, run: RunId) -> R {
        self.runs.remove(run).1
    }

    #[inline(always)]
    pub(super) fn run(&self, run: RunId) -> (Id, &R) {
        let (id, run) = &self.runs[run];
        (*id, run)
    }

    pub(super) fn run_mut(&mut self, run: RunId) -> &mut R {
        &mut self.runs[run].1
    }

    #[inline]
    pub(super) fn running(&self) -> usize {
        self.runs.len()
    }

    pub(super) fn runs(&self) -> impl Iterator<Item = &R> {
        self.runs.values().map(|(_, run)| run)
    }

    pub(super) fn run_ids(&self) -> Vec<RunId> {
        self.runs.ids()
    }

    #[inline]
    pub(super) fn extra(&self, id: Id) -> &Extra {
        if self[id].has_extra() { &self.extras[id].0 } else { &Extra::NONE }
    }

    /// Stores the extra only for as long as it says something.
    pub(super) fn edit_extra<T>(&mut self, id: Id, edit: impl FnOnce(&mut Extra) -> T) -> T {
        let (extra, _) = self.extras.get_or_insert(id, || (Extra::NONE, None));
        let result = edit(extra);
        self.entries[id].set_has_extra(*extra != Extra::NONE);
        if !self[id].has_extra() {
            self.extras.remove(id).and_then(|(_, handle)| self.handles.remove(handle?));
        }
        result
    }

    /// The caller must leave the key with an extra.
    pub(super) fn handle(&mut self, id: Id) -> Handle {
        let (_, handle) = self.extras.get_or_insert(id, || (Extra::NONE, None));
        *handle.get_or_insert_with(|| self.handles.add(0, id))
    }

    pub(super) fn resolve(&self, handle: Handle) -> Id {
        self.handles[handle]
    }

    #[inline]
    pub(super) fn stamps_of(&self, id: Id) -> Option<Stamps> {
        Some(self.columns.as_ref()?.stamps.as_ref()?[id])
    }

    #[inline]
    pub(super) fn stamps_mut(&mut self, id: Id) -> Option<&mut Stamps> {
        Some(&mut self.columns.as_mut()?.stamps.as_mut()?[id])
    }

    #[inline(always)]
    pub(super) fn labels(&self, id: Id) -> LabelIds {
        let labels = self.columns.as_ref().and_then(|columns| columns.labels.as_ref());
        labels.map_or(LabelIds::default(), |labels| labels[id])
    }

    /// For a key that is in no wait queue. `None` in a queue that has neither groups nor tenants.
    #[inline(always)]
    pub(super) fn labels_mut(&mut self, id: Id) -> Option<&mut LabelIds> {
        Some(&mut self.columns.as_mut()?.labels.as_mut()?[id])
    }

    /// Returns the keys of each wait queue.
    pub(super) fn check_invariants(&self) -> Vec<(WaitQueueId, Vec<Id>)> {
        let mut counts_by_state = [[0; 5]; 3];
        for (id, entry) in self.iter() {
            counts_by_state[entry.activity as usize][entry.location as usize] += 1;
            assert_eq!(entry.has_extra(), *self.extra(id) != Extra::NONE, "an empty extra is kept");
            assert!(entry.run().is_none_or(|run| self.runs[run].0 == id), "a run lost its key");
        }
        assert_eq!(counts_by_state, self.counts_by_state);
        assert_eq!(
            counts_by_state[Activity::Running as usize].iter().sum::<usize>(),
            self.runs.len()
        );
        assert_eq!(self.iter().filter(|(_, entry)| entry.has_extra()).count(), self.extras.len());
        assert!(self.handles.iter().all(|(handle, &id)| self.extras[id].1 == Some(handle)));
        self.columns.iter().for_each(|columns| columns.check_len(self.len()));
        self.index.check_invariants(&self.entries);
        self.timers.check_invariants(&self.entries);
        self.queues.check_invariants(&self.entries)
    }
}

impl<K, R> Index<Id> for Store<K, R> {
    type Output = Entry<K>;

    #[inline]
    fn index(&self, id: Id) -> &Entry<K> {
        &self.entries[id]
    }
}

impl<K, R> IndexMut<Id> for Store<K, R> {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut Entry<K> {
        &mut self.entries[id]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const KEYS: u32 = 400;

    /// Long enough to take the ids round many times, past records that were left stale.
    fn agrees_with_a_set(hash: fn(u32) -> u32) {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut keys, mut expected) = (Store::<_, ()>::new(false, false), BTreeSet::new());
        for _ in 0..100 {
            let (wanted_len, in_order) = (rng.usize(..KEYS as usize) >> rng.u8(..8), rng.bool());
            for _ in 0..500 {
                let key = match keys.iter().next() {
                    Some((_, oldest)) if in_order && keys.len() > wanted_len => oldest.key,
                    _ => rng.u32(..KEYS),
                };
                let found = keys.find(hash(key), &key);
                assert_eq!(found.is_some(), expected.contains(&key));
                match found {
                    Some(id) => assert_eq!(Some(keys.remove(id)), expected.take(&key)),
                    None if keys.len() > wanted_len => {}
                    None => {
                        keys.insert(Entry::new(key, hash(key)), LabelIds::default());
                        expected.insert(key);
                    }
                }
            }
            keys.check_invariants();
            assert_eq!(BTreeSet::from_iter(keys.iter().map(|(_, entry)| entry.key)), expected);
        }
    }

    #[test]
    fn keys_are_found_with_a_good_hash() {
        agrees_with_a_set(|key| key.wrapping_mul(0x9e37_79b9));
    }

    #[test]
    fn keys_are_found_when_many_share_a_hash() {
        agrees_with_a_set(|key| (key % 40) << 24);
        agrees_with_a_set(|_| 0);
    }
}
