//! The storage of the API server in memory, in place of etcd: the current objects, and a log of every
//! write. One revision counter orders the writes of all kinds.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::kinds::KindId;
use super::refusal::Refusal;
use super::selector::{Key, Selector};

/// One version of an object, without `apiVersion` and `kind`, which depend on who asks.
pub(super) struct Version {
    pub revision: u64,
    pub value: Value,
    pub json: String,
    /// The fields that etcd would store differently from how a read shows them, such as an empty
    /// `labels`. A write stores the object as it was read, so the next one makes a new version even
    /// if it changes nothing visible.
    pub residue: Vec<&'static str>,
}

impl Version {
    pub fn new(mut value: Value, revision: u64) -> Self {
        value["metadata"]["resourceVersion"] = revision.to_string().into();
        Self { revision, json: value.to_string(), value, residue: Vec::new() }
    }
}

#[derive(Clone)]
pub(super) struct Write {
    pub at: Instant,
    /// The name of the client `Link` that made the write.
    pub link: Arc<str>,
    pub key: Key,
    pub before: Option<Arc<Version>>,
    pub after: Arc<Version>,
    pub deleted: bool,
}

/// The objects of one kind.
#[derive(Default)]
pub(super) struct Collection {
    pub objects: BTreeMap<Key, Arc<Version>>,
    pub log: Vec<Write>,
    pub written: Arc<Notify>,
    /// How often the kind's definition has been deleted, which ends its watches.
    pub uninstalls: u64,
}

impl Collection {
    pub fn writes_after(&self, revision: u64) -> &[Write] {
        &self.log[self.log.partition_point(|write| write.after.revision <= revision)..]
    }

    /// The first `count` objects that `selector` matches from `start` on, as they were at
    /// `revision`.
    pub fn objects_at(
        &self,
        revision: u64,
        selector: &Selector,
        start: Bound<Key>,
        count: usize,
    ) -> Vec<(&Key, &Arc<Version>)> {
        // Roll back: each key that was written since maps to its version at `revision`, if any.
        let mut undone = BTreeMap::new();
        for Write { key, before, .. } in self.writes_after(revision) {
            undone.entry(key).or_insert(before);
        }
        let start =
            if start == Bound::Unbounded { Bound::Included(selector.first_key()) } else { start };
        let range = (start, Bound::Unbounded);

        let unchanged =
            self.objects.range(range.clone()).take_while(|(key, _)| selector.reaches(key));
        let unchanged = unchanged.filter(|(key, _)| !undone.contains_key(key));
        let changed = undone.iter().filter(|(key, _)| range.contains(**key));
        let changed = changed.filter_map(|(&key, before)| Some((key, before.as_ref()?)));
        let matches = |(_, version): &(&Key, &Arc<Version>)| selector.matches(&version.value);
        let mut objects =
            Vec::from_iter(unchanged.filter(matches).take(count).chain(changed.filter(matches)));
        objects.sort_by_key(|&(key, _)| key);
        objects.truncate(count);
        objects
    }
}

pub(super) struct Storage {
    pub revision: u64,
    /// How many creates were attempted. Each new object gets its UID from this count.
    pub creates: u64,
    /// The name of the client `Link` whose request is being served.
    pub writer: Arc<str>,
    compacted: u64,
    started: Instant,
    pub collections: BTreeMap<KindId, Collection>,
    /// The writes that the server's own controllers, such as the garbage collector, have yet to
    /// see.
    pub unseen: VecDeque<(KindId, Write)>,
}

impl Storage {
    pub fn new() -> Self {
        let (writer, collections, unseen) = Default::default();
        Self {
            revision: 1,
            creates: 0,
            writer,
            compacted: 0,
            started: Instant::now(),
            collections,
            unseen,
        }
    }

    pub fn of(&mut self, kind: &KindId) -> &mut Collection {
        self.collections.entry(kind.clone()).or_default()
    }

    pub fn get(&self, kind: &KindId, key: &Key) -> Option<Arc<Version>> {
        self.collections.get(kind)?.objects.get(key).cloned()
    }

    pub fn commit(
        &mut self,
        kind: &KindId,
        key: &Key,
        value: Value,
        residue: Vec<&'static str>,
        deleted: bool,
    ) -> Arc<Version> {
        self.revision += 1;
        let after = Arc::new(Version { residue, ..Version::new(value, self.revision) });
        let link = self.writer.clone();
        let collection = self.of(kind);
        let before = if deleted {
            collection.objects.remove(key)
        } else {
            collection.objects.insert(key.clone(), after.clone())
        };
        let (at, key) = (Instant::now(), key.clone());
        let write = Write { at, link, key, before, after: after.clone(), deleted };
        collection.log.push(write.clone());
        collection.written.notify_waiters();
        self.unseen.push_back((kind.clone(), write));
        after
    }

    /// The revision that a watch cache would serve if it were `lag` behind, after waiting to reach
    /// `at_least`.
    pub fn cached_revision(&mut self, kind: &KindId, at_least: u64, lag: Duration) -> u64 {
        let (now, newest, oldest) = (Instant::now(), self.revision, self.compacted.max(at_least));
        let unseen = self.of(kind).log.iter().rev().take_while(|write| write.at + lag > now);
        unseen.last().map_or(newest, |write| oldest.max(write.after.revision - 1))
    }

    pub fn compact(&mut self) {
        self.compacted = self.revision;
    }

    pub fn check_kept(&self, revision: u64) -> Result<(), Refusal> {
        if revision < self.compacted {
            let message = format!("too old resource version: {revision} ({})", self.compacted);
            return Err(Refusal::new(410, message));
        }
        Ok(())
    }

    pub fn check_reached(&self, revision: u64) -> Result<(), Refusal> {
        if revision > self.revision {
            let message =
                format!("Too large resource version: {revision}, current: {}", self.revision);
            return Err(Refusal::new(504, message));
        }
        Ok(())
    }

    /// The server's wall clock, which starts at the Unix epoch and follows tokio's.
    pub fn now(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH + Duration::from_secs(self.started.elapsed().as_secs())
    }

    pub fn timestamp(&self) -> Value {
        self.now().to_string().into()
    }
}
