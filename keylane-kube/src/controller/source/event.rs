//! One change of one object, whatever its kind.

use std::sync::Arc;

use kube::Resource;
use kube::api::ObjectMeta;

use super::change::{Cause, Change};
use crate::ObjectKey;
use crate::controller::watch::hash_of;
use crate::writes::Reach;

#[derive(Clone)]
pub struct ObjectEvent {
    pub kind: Arc<str>,
    pub object: ObjectKey,
    /// The hash of its new `resourceVersion`.
    pub version: u64,
    pub is_delete: bool,
    /// A list shows only the last of several writes.
    pub is_listed: bool,
    /// No write that reaches less can have made it.
    pub reach: Reach,
    /// As [`Change::looks_like_echo`].
    pub looks_like_echo: bool,
    /// Its spec has changed, and it is not being deleted.
    is_new_intent: bool,
}

impl ObjectEvent {
    /// An object has changed in a way that cannot be compared, or is gone.
    pub fn of_metadata(kind: &Arc<str>, meta: &ObjectMeta, cause: Cause, is_delete: bool) -> Self {
        Self {
            kind: kind.clone(),
            object: ObjectKey::of_metadata(meta),
            version: hash_of(&meta.resource_version),
            is_delete,
            is_listed: cause.is_list(),
            reach: Reach::Status,
            looks_like_echo: false,
            is_new_intent: false,
        }
    }

    pub fn of_change(kind: &Arc<str>, change: &Change<impl Resource>, cause: Cause) -> Self {
        let now = change.now.meta();
        let reach = match &change.before {
            _ if change.has_new_spec => Reach::Anything,
            Some(before) if before.meta().generation != now.generation => Reach::Anything,
            _ if change.is_edit_for_sure() => Reach::Metadata,
            _ => Reach::Status,
        };
        Self {
            reach,
            looks_like_echo: change.looks_like_echo,
            is_new_intent: change.has_new_spec && now.deletion_timestamp.is_none(),
            ..Self::of_metadata(kind, now, cause, false)
        }
    }

    /// Whether it makes a run of `key` out of date, unless that run has caused it.
    pub fn supersedes(&self, key: &ObjectKey) -> bool {
        self.is_new_intent && self.object == *key
    }
}
