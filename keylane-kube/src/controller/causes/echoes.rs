//! Matches events with the writes that reconciles have made.
//!
//! An event and the reply to its write come by different ways, in either order. So a write is
//! remembered for the events that follow it, and an event that comes during a run stays in doubt
//! until the run ends.
//!
//! A write that changes nothing returns the version that somebody else has made, and nothing in its
//! reply says so. To take that edit for an echo costs a whole backoff, and the opposite mistake one
//! run. So a write explains no event that came before it was sent, none that is beyond its
//! [`Reach`], and none at all if it only repeats what its reconciler has written before.

use std::collections::{HashMap, HashSet};

use kube::api::ObjectMeta;

use crate::ObjectKey;
use crate::controller::source::ObjectEvent;
use crate::controller::watch::hash_of;
use crate::moment::Moment;
use crate::writes::{Effect, Intent, Reach, Write};

/// How many events one run keeps in doubt. Any further one counts as news at once.
const MOST_IN_DOUBT: usize = 256;

/// How many requests are remembered for one written object.
const MOST_REQUESTS: usize = 8;

#[derive(Hash)]
enum Shows {
    Version(u64, Reach),
    Delete,
}

/// A hash that identifies one write by the reconcile of `key`. An event is an echo if it has such a
/// mark.
fn mark(key: &ObjectKey, uid: &str, shows: Shows) -> u64 {
    hash_of((key, uid, shows))
}

/// The marks of the writes of which `event` would be an echo.
fn marks_of(key: &ObjectKey, event: &ObjectEvent) -> [Option<u64>; 4] {
    let ObjectEvent { object, version, is_delete, reach, .. } = event;
    let by = |write: Reach| (write >= *reach).then_some(Shows::Version(*version, write));
    let writes = [
        by(Reach::Status),
        by(Reach::Metadata),
        by(Reach::Anything),
        is_delete.then_some(Shows::Delete),
    ];
    writes.map(|shows| Some(mark(key, object.uid(), shows.filter(|_| !event.is_listed)?)))
}

/// The recent writes of all of a controller's reconciles.
#[derive(Default)]
pub struct Written {
    newer: HashSet<u64>,
    older: HashSet<u64>,
}

impl Written {
    /// Whether a recent write by the reconcile of `key` has caused `event`.
    pub fn explain(&self, key: &ObjectKey, event: &ObjectEvent) -> bool {
        let mut marks = marks_of(key, event).into_iter().flatten();
        marks.any(|mark| self.newer.contains(&mark) || self.older.contains(&mark))
    }

    /// Records a write, and clears the events that it explains.
    pub fn add(&mut self, key: &ObjectKey, write: &Write<'_>, in_doubt: &mut InDoubt) {
        let (object, shows) = match write.effect {
            Effect::Stored(object) => {
                let reach = write.intent.map_or(Reach::Anything, |it| it.reach);
                (object, Shows::Version(hash_of(&object.resource_version), reach))
            }
            Effect::Deleted(object) | Effect::Superseded(object) => (object, Shows::Delete),
            _ => return,
        };
        let mark = mark(key, object.uid.as_deref().unwrap_or_default(), shows);
        self.newer.insert(mark);
        in_doubt.0.retain(|(came, event)| {
            *came < write.sent || !marks_of(key, event).contains(&Some(mark))
        });
    }

    /// Forgets the writes from before the last call.
    pub fn age(&mut self) {
        self.older = std::mem::take(&mut self.newer);
    }
}

/// What one run has asked of the objects that it wrote, by the hash of their UID.
#[derive(Default)]
pub struct Requests(HashMap<u64, Asked>);

#[derive(Default)]
struct Asked {
    /// The hash of the version in the latest reply.
    version: u64,
    /// The requests that no later one can have undone, and whether each went to the status.
    in_force: Vec<(u64, bool)>,
}

impl Requests {
    /// Records a request that returned `object`. Returns whether it has changed nothing, unless
    /// somebody else had changed the object first. `earlier` is from the run before.
    pub fn add(&mut self, earlier: &mut Self, intent: &Intent, object: &ObjectMeta) -> bool {
        let (uid, version) = (hash_of(&object.uid), hash_of(&object.resource_version));
        let asked = self.0.entry(uid).or_insert_with(|| earlier.0.remove(&uid).unwrap_or_default());
        let is_unchanged = std::mem::replace(&mut asked.version, version) == version
            || intent.version.is_some() && intent.version == object.resource_version;
        let is_of_status = intent.reach == Reach::Status;
        let request = intent.fingerprint.map(|it| (it, is_of_status));
        if request.is_some_and(|it| asked.in_force.contains(&it)) {
            return true;
        }
        asked.in_force.retain(|other| is_unchanged || other.1 != is_of_status);
        asked.in_force.splice(..0, request);
        asked.in_force.truncate(MOST_REQUESTS);
        is_unchanged
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The events during one run that no write has explained yet, and when each came.
#[derive(Default)]
pub struct InDoubt(Vec<(Moment, ObjectEvent)>);

impl InDoubt {
    /// Returns whether there was room for it.
    pub fn add(&mut self, event: &ObjectEvent) -> bool {
        let has_room = self.0.len() < MOST_IN_DOUBT;
        self.0.extend(has_room.then(|| (Moment::now(), event.clone())));
        has_room
    }

    /// Takes out the new specs of `key`, and returns the last.
    pub fn take_new_intent(&mut self, key: &ObjectKey) -> Option<ObjectEvent> {
        self.0.extract_if(.., |(_, event)| event.supersedes(key)).last().map(|(_, event)| event)
    }

    /// The event to queue as news, now that the run has ended. A new spec goes before any other.
    pub fn into_news(mut self, key: &ObjectKey) -> Option<ObjectEvent> {
        self.take_new_intent(key).or_else(|| self.0.pop().map(|(_, event)| event))
    }
}
