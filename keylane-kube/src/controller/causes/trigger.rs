//! What asks for a run.

use std::fmt;

use crate::ObjectKey;
use crate::controller::source::ObjectEvent;

#[derive(Clone)]
pub enum Trigger {
    /// A change of the object or of a related one, by somebody else as far as is known.
    News(ObjectEvent),
    /// One that the object's own reconcile has made, or seems to have.
    Echo(ObjectEvent),
    /// `reconcile_on`, or a related stream.
    Stream,
    /// `reconcile_all_on`.
    Signal,
    /// A `KeyedNotify` of the user's.
    Notification,
    Handle,
    List,
    RelatedList,
    Resync,
    TakeOver,
}

impl Trigger {
    pub fn of_event(event: ObjectEvent) -> Self {
        if event.looks_like_echo { Self::Echo(event) } else { Self::News(event) }
    }

    pub fn supersedes(&self, key: &ObjectKey) -> bool {
        matches!(self, Self::News(event) if event.supersedes(key))
    }

    pub fn cuts_backoff(&self) -> bool {
        matches!(
            self,
            Self::News(_) | Self::Stream | Self::Signal | Self::Notification | Self::Handle
        )
    }

    /// Whether a run can cause it, so that it can be part of a loop.
    pub fn may_loop(&self) -> bool {
        matches!(
            self,
            Self::News(_) | Self::Echo(_) | Self::Stream | Self::Signal | Self::Notification
        )
    }
}

impl fmt::Display for Trigger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::News(ObjectEvent { kind, object, is_delete: true, .. }) => {
                write!(f, "the delete of {kind} {object}")
            }
            Self::News(ObjectEvent { kind, object, .. }) => {
                write!(f, "a change of {kind} {object}")
            }
            Self::Echo(ObjectEvent { kind, object, .. }) => {
                write!(f, "the echo of a write to {kind} {object}")
            }
            Self::Stream => f.write_str("a stream"),
            Self::Signal => f.write_str("reconcile_all_on"),
            Self::Notification => f.write_str("a notification"),
            Self::Handle => f.write_str("reconcile_now"),
            Self::List => f.write_str("a list"),
            Self::RelatedList => f.write_str("a list of a related kind"),
            Self::Resync => f.write_str("a resync"),
            Self::TakeOver => f.write_str("a take-over"),
        }
    }
}
