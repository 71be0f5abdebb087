//! Who depends on what, and so is added by a notification.

use std::collections::{BTreeMap, BTreeSet};

use super::ops::{Key, Subject};

#[derive(Default)]
pub struct Dependencies {
    /// Oldest first, which is the order in which a notification adds them.
    edges: Vec<(Key, Subject)>,
    /// Of the keys that run, and have not been removed.
    runs: BTreeMap<Key, Run>,
}

#[derive(Default)]
struct Run {
    stated: BTreeSet<Subject>,
    notified: BTreeSet<Subject>,
}

impl Dependencies {
    pub fn start(&mut self, key: Key) {
        self.runs.insert(key, Run::default());
    }

    /// Says whether the key has missed a notification, and has to be added.
    pub fn depend_on(&mut self, key: Key, subject: Subject) -> bool {
        let Some(run) = self.runs.get_mut(&key) else { return false };
        run.stated.insert(subject);
        let is_new = !self.edges.contains(&(key, subject));
        self.edges.extend(is_new.then_some((key, subject)));
        is_new && run.notified.contains(&subject)
    }

    /// The keys to add.
    pub fn notify(&mut self, subject: Subject) -> Vec<Key> {
        self.runs.values_mut().for_each(|run| _ = run.notified.insert(subject));
        self.edges.iter().filter(|edge| edge.1 == subject).map(|edge| edge.0).collect()
    }

    pub fn finish(&mut self, key: Key, has_failed: bool) {
        if let Some(run) = self.runs.remove(&key).filter(|_| !has_failed) {
            self.edges.retain(|(of, subject)| *of != key || run.stated.contains(subject));
        }
    }

    /// Says whether the key depended on anything.
    pub fn remove(&mut self, key: Key) -> bool {
        let had_any = self.count_of(key) > 0;
        self.runs.remove(&key);
        self.edges.retain(|edge| edge.0 != key);
        had_any
    }

    pub fn count_of(&self, key: Key) -> usize {
        self.edges.iter().filter(|edge| edge.0 == key).count()
    }

    /// How many keys depend on something, and how many subjects have a dependent.
    pub fn sizes(&self) -> (usize, usize) {
        let (keys, subjects): (BTreeSet<_>, BTreeSet<_>) = self.edges.iter().copied().unzip();
        (keys.len(), subjects.len())
    }
}
