//! What one store has to show before a run may read it.

use std::time::Duration;

use tokio::time::Instant;

use crate::ObjectKey;
use crate::controller::source::View;
use crate::controller::watch::{Awaited, Moment, ObjectVersion};

/// How long the server is given to commit a write that it has not answered.
const LATE_COMMIT: Duration = Duration::from_secs(5);

/// Past these, one comparison of the whole collection is cheaper than following each object.
const MOST_OBJECTS: usize = 256;
const MOST_QUESTIONS: usize = 16;

/// Conditions that all have to hold at once. A store that covers `since` meets them, whatever they
/// are.
#[derive(Clone, Default)]
pub struct Needs {
    /// A moment after the writes that all this stands for.
    pub since: Moment,
    /// The revision that the watch has to reach.
    pub revision: u64,
    /// At most one for each name.
    pub objects: Vec<(ObjectKey, Expected)>,
    /// Any object may have been written before this moment.
    pub everything: Option<Moment>,
    /// Nothing that the server says before this time is final.
    pub unsettled_until: Option<Instant>,
}

/// What the store has to have under one name.
#[derive(Clone, PartialEq)]
pub enum Expected {
    /// Only the server can tell what to expect, unless the store shows the version that may have
    /// been `written`.
    Unknown { written: Option<String> },
    /// This version, which is no number.
    Version(String),
    /// Anything but a version of the key's object from before this revision. An empty UID stands
    /// for any object of that name.
    NoneOlder(u64),
}

impl Expected {
    pub const GONE: Self = Self::NoneOlder(u64::MAX);
    pub const UNKNOWN: Self = Self::Unknown { written: None };

    pub fn is_met(&self, key: &ObjectKey, view: &View) -> bool {
        let stored = || view.version_of(key.namespace(), key.name());
        let is_stored = |version| stored().is_some_and(|it| it.version.as_ref() == Some(version));
        match self {
            Self::Unknown { written: None } => false,
            Self::Unknown { written: Some(version) } => match version.parse::<u64>() {
                Ok(revision) => view.progress().reached() >= revision,
                Err(_) => is_stored(version),
            },
            Self::Version(version) => is_stored(version),
            Self::NoneOlder(revision) => {
                let is_meant = |it: &ObjectVersion| key.uid().is_empty() || it.key == *key;
                stored().filter(is_meant).is_none_or(|it| it.revision() >= Some(*revision))
            }
        }
    }

    pub fn is_unknown(&self) -> bool {
        matches!(self, Self::Unknown { .. })
    }
}

impl Needs {
    pub fn of(&self, key: &ObjectKey) -> Option<&Expected> {
        let entry = self.objects.iter().find(|(other, _)| other.full_name() == key.full_name());
        entry.map(|(_, expected)| expected)
    }

    /// The watch will show `key` at `revision`, and by then any earlier write to it.
    pub fn reach(&mut self, key: &ObjectKey, revision: u64) {
        self.revision = self.revision.max(revision);
        // A write that is unsettled may yet come after this one.
        if self.unsettled_until.is_none() {
            self.remove(key);
        }
    }

    /// Takes the place of what an earlier write to that name made us expect.
    pub fn expect(&mut self, key: ObjectKey, mut expected: Expected) {
        if self.unsettled_until.is_some() && self.of(&key) == Some(&Expected::UNKNOWN) {
            expected = Expected::UNKNOWN;
        }
        self.remove(&key);
        self.objects.push((key, expected));
    }

    fn remove(&mut self, key: &ObjectKey) {
        self.objects.retain(|(other, _)| other.full_name() != key.full_name());
    }

    pub fn expect_late_commit(&mut self) {
        self.unsettled_until = Some(Instant::now() + LATE_COMMIT);
    }

    /// Gives up following single objects, for a comparison.
    pub fn widen(&mut self) {
        self.objects = Vec::new();
        self.everything = Some(self.since);
    }

    /// Keeps the memory and the requests that these cost bounded, however much is written.
    pub fn bound(&mut self, view: &View) {
        let is_too_much = |needs: &Self| {
            let questions = needs.objects.iter().filter(|(_, it)| it.is_unknown()).count();
            needs.objects.len() > MOST_OBJECTS || questions > MOST_QUESTIONS
        };
        if is_too_much(self) && !self.prune(view) && is_too_much(self) {
            self.widen();
        }
    }

    /// Adds the needs of another series of writes. Their order is not known, so the server is asked
    /// about an object that both have written.
    pub fn merge(&mut self, other: &Self) {
        self.since = self.since.max(other.since);
        self.revision = self.revision.max(other.revision);
        self.everything = self.everything.max(other.everything);
        self.unsettled_until = self.unsettled_until.max(other.unsettled_until);
        for (key, expected) in &other.objects {
            let is_alone = self.of(key).is_none();
            self.expect(key.clone(), if is_alone { expected.clone() } else { Expected::UNKNOWN });
        }
    }

    /// Drops what the store meets for good. Returns whether that was all.
    pub fn prune(&mut self, view: &View) -> bool {
        // The write may have been committed at any time until now, so only a list from now on
        // covers it.
        if self.unsettled_until.take_if(|until| *until <= Instant::now()).is_some() {
            self.since = Moment::now();
            self.everything = self.everything.map(|_| self.since);
        }
        if self.unsettled_until.is_some() {
            return false;
        }
        let progress = view.progress();
        if progress.covers(self.since) {
            *self = Self::default();
        }
        self.everything.take_if(|moment| progress.covers(*moment));
        // Until then, an object that the store lacks may only have yet to arrive.
        if progress.reached() >= self.revision {
            self.revision = 0;
            self.objects.retain(|(key, expected)| !expected.is_met(key, view));
        }
        self.revision == 0 && self.objects.is_empty() && self.everything.is_none()
    }

    /// The next thing to wait for, of the revision and the objects.
    pub fn awaited(&self, view: &View) -> Option<Awaited> {
        if view.progress().covers(self.since) {
            return None;
        }
        if view.progress().reached() < self.revision {
            return Some(Awaited::Revision(self.revision));
        }
        let (key, _) = self.objects.iter().find(|(key, expected)| !expected.is_met(key, view))?;
        Some(Awaited::object(key.namespace(), key.name()))
    }
}
