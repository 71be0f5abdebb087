//! Matches events with the writes that reconciles have made.
//!
//! An event and the reply to its write come by different ways, in either order. So a write is remembered
//! for the events that follow it, and an event that comes during a run stays in doubt until the run ends.
//!
//! A write that changes nothing returns the version that somebody else has made. So a write explains no
//! event that came before it was sent, and one to a status explains no change of anything else.

use std::collections::HashSet;

use super::trigger::Event;
use crate::ObjectKey;
use crate::controller::watch::hash_of;
use crate::moment::Moment;
use crate::writes::{Effect, Write};

/// Past this, an event counts as news at once.
const MOST_IN_DOUBT: usize = 256;

#[derive(Hash)]
enum Shows {
    Version(u64),
    StatusVersion(u64),
    Delete,
}

/// Stands for one write by the reconcile of `key`.
fn mark(key: &ObjectKey, uid: &str, shows: Shows) -> u64 {
    hash_of((key, uid, shows))
}

/// The marks of the writes of which `event` would be an echo.
fn marks_of(key: &ObjectKey, event: &Event) -> [Option<u64>; 3] {
    let Event { object, version, is_delete, is_edit, .. } = event;
    let writes = [
        Some(Shows::Version(*version)),
        (!is_edit).then_some(Shows::StatusVersion(*version)),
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
    pub fn explain(&self, key: &ObjectKey, event: &Event) -> bool {
        let mut marks = marks_of(key, event).into_iter().flatten();
        marks.any(|mark| self.newer.contains(&mark) || self.older.contains(&mark))
    }

    /// Takes in a write, and clears the events that it explains.
    pub fn add(&mut self, key: &ObjectKey, write: &Write<'_>, in_doubt: &mut InDoubt) {
        let (object, shows) = match write.effect {
            Effect::Stored(object) => {
                let shows = if write.is_of_status { Shows::StatusVersion } else { Shows::Version };
                (object, shows(hash_of(&object.resource_version)))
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

/// The events during one run that no write has explained yet, and when each came.
#[derive(Default)]
pub struct InDoubt(Vec<(Moment, Event)>);

impl InDoubt {
    /// Returns whether there was room for it.
    pub fn add(&mut self, event: &Event) -> bool {
        let has_room = self.0.len() < MOST_IN_DOUBT;
        self.0.extend(has_room.then(|| (Moment::now(), event.clone())));
        has_room
    }

    pub fn into_news(mut self) -> Option<Event> {
        self.0.pop().map(|(_, event)| event)
    }
}
