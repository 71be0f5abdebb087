//! What asks for a run.

use std::fmt;
use std::sync::Arc;

use kube::Resource;
use kube::api::ObjectMeta;

use crate::ObjectKey;
use crate::controller::source::{Cause, Change};
use crate::controller::watch::hash_of;
use crate::writes::Reach;

#[derive(Clone)]
pub enum Trigger {
    /// A change of the object or of a related one, by somebody else as far as is known.
    News(Event),
    /// One that the object's own reconcile has made, or seems to have.
    Echo(Event),
    /// `reconcile_on`, or a related stream.
    Stream,
    /// `reconcile_all_on`.
    Signal,
    Handle,
    List,
    RelatedList,
    Resync,
    TakeOver,
}

/// One change of one object.
#[derive(Clone)]
pub struct Event {
    kind: Arc<str>,
    pub(super) object: ObjectKey,
    /// The hash of its new `resourceVersion`.
    pub(super) version: u64,
    pub(super) is_delete: bool,
    /// A list shows only the last of several writes.
    pub(super) is_listed: bool,
    /// No write that reaches less can have made it.
    pub(super) reach: Reach,
}

impl Trigger {
    /// An object has changed in a way that cannot be compared, or is gone.
    pub fn of_metadata(kind: &Arc<str>, meta: &ObjectMeta, cause: Cause, is_delete: bool) -> Self {
        Self::News(Event { is_delete, ..Event::new(kind, meta, cause) })
    }

    pub fn of_change(kind: &Arc<str>, change: &Change<impl Resource>, cause: Cause) -> Self {
        let reach = match &change.before {
            Some(it) if it.meta().generation != change.now.meta().generation => Reach::Anything,
            _ if change.is_edit_for_sure() => Reach::Metadata,
            _ => Reach::Status,
        };
        let event = Event { reach, ..Event::new(kind, change.now.meta(), cause) };
        if change.looks_like_echo { Self::Echo(event) } else { Self::News(event) }
    }

    pub fn cuts_backoff(&self) -> bool {
        matches!(self, Self::News(_) | Self::Stream | Self::Signal | Self::Handle)
    }

    /// Whether a run can cause it, so that it can be part of a loop.
    pub fn may_loop(&self) -> bool {
        matches!(self, Self::News(_) | Self::Echo(_) | Self::Stream | Self::Signal)
    }
}

impl Event {
    fn new(kind: &Arc<str>, meta: &ObjectMeta, cause: Cause) -> Self {
        Self {
            kind: kind.clone(),
            object: ObjectKey::of_metadata(meta),
            version: hash_of(&meta.resource_version),
            is_delete: false,
            is_listed: cause.is_list(),
            reach: Reach::Status,
        }
    }
}

impl fmt::Display for Trigger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::News(Event { kind, object, is_delete: true, .. }) => {
                write!(f, "the delete of {kind} {object}")
            }
            Self::News(Event { kind, object, .. }) => write!(f, "a change of {kind} {object}"),
            Self::Echo(Event { kind, object, .. }) => {
                write!(f, "the echo of a write to {kind} {object}")
            }
            Self::Stream => f.write_str("a stream"),
            Self::Signal => f.write_str("reconcile_all_on"),
            Self::Handle => f.write_str("reconcile_now"),
            Self::List => f.write_str("a list"),
            Self::RelatedList => f.write_str("a list of a related kind"),
            Self::Resync => f.write_str("a resync"),
            Self::TakeOver => f.write_str("a take-over"),
        }
    }
}
