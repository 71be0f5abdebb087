//! What etcd would hold: the objects, and every write under one growing revision.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::request::{Refusal, Request};
use super::selector::Selector;

/// The namespace, which may be empty, and the name.
pub(super) type Key = (String, String);

/// One version of an object.
pub(super) struct Version {
    pub revision: u64,
    pub value: Value,
    pub json: String,
}

impl Version {
    pub fn new(mut value: Value, revision: u64) -> Arc<Self> {
        value["metadata"]["resourceVersion"] = revision.to_string().into();
        Arc::new(Self { revision, json: value.to_string(), value })
    }
}

pub(super) struct Write {
    pub at: Instant,
    key: Key,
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
    /// What was last applied, by UID, field manager and subresource.
    pub applied: BTreeMap<(String, String, Option<String>), Value>,
}

impl Collection {
    pub fn writes_after(&self, revision: u64) -> &[Write] {
        &self.log[self.log.partition_point(|write| write.after.revision <= revision)..]
    }

    /// The first `count` objects that `selector` matches from `start` on, as they were at `revision`.
    pub fn objects_at(
        &self,
        revision: u64,
        selector: &Selector,
        start: Bound<Key>,
        count: usize,
    ) -> Vec<(&Key, &Arc<Version>)> {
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
    compacted: u64,
    started: Instant,
    /// By group and plural.
    collections: BTreeMap<(String, String), Collection>,
}

impl Storage {
    pub fn new() -> Self {
        Self { revision: 1, compacted: 0, started: Instant::now(), collections: BTreeMap::new() }
    }

    pub fn collection(&mut self, group: &str, plural: &str) -> &mut Collection {
        self.collections.entry((group.to_owned(), plural.to_owned())).or_default()
    }

    pub fn of(&mut self, request: &Request) -> &mut Collection {
        self.collection(&request.group, &request.resource)
    }

    pub fn commit(
        &mut self,
        request: &Request,
        key: Key,
        value: Value,
        deleted: bool,
    ) -> Arc<Version> {
        self.revision += 1;
        let after = Version::new(value, self.revision);
        let collection = self.of(request);
        let before = if deleted {
            collection.objects.remove(&key)
        } else {
            collection.objects.insert(key.clone(), after.clone())
        };
        let write = Write { at: Instant::now(), key, before, after: after.clone(), deleted };
        collection.log.push(write);
        collection.written.notify_waiters();
        after
    }

    /// The revision to serve a list from. A request that accepts any revision gets the state of
    /// `lag` ago.
    pub fn revision_for(&mut self, request: &Request, lag: Duration) -> u64 {
        let (now, newest, oldest) = (Instant::now(), self.revision, self.compacted);
        if request.param("resourceVersion") != Some("0") {
            return newest;
        }
        let unseen = self.of(request).log.iter().rev().take_while(|write| write.at + lag > now);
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

    /// The server's wall clock, which starts at the Unix epoch and follows tokio's.
    pub fn timestamp(&self) -> Value {
        let seconds = Duration::from_secs(self.started.elapsed().as_secs());
        (Timestamp::UNIX_EPOCH + seconds).to_string().into()
    }
}
