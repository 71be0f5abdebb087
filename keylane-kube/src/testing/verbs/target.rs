//! The object that a request is about, and the steps that all verbs share.

use std::sync::Arc;

use serde_json::Value;

use crate::testing::json::items;
use crate::testing::kinds::Kind;
use crate::testing::refusal::Refusal;
use crate::testing::selector::Key;
use crate::testing::storage::{Storage, Version};

pub(in crate::testing) struct Target<'a> {
    pub storage: &'a mut Storage,
    pub kind: &'a Kind,
    /// The name is empty in a create, and in a request about the whole collection.
    pub key: Key,
    pub is_status: bool,
    pub is_dry_run: bool,
    /// An unknown field is an error, and is not just dropped.
    pub is_strict: bool,
    pub manager: &'a str,
    /// That of the version which this request writes.
    pub residue: Vec<&'static str>,
}

pub(in crate::testing) enum Outcome {
    Created(Arc<Version>),
    Current(Arc<Version>),
    /// The `Status` with which most kinds answer a delete.
    Gone(Value),
}

impl<'a> Target<'a> {
    /// As the cluster's own controllers ask.
    pub fn new(storage: &'a mut Storage, kind: &'a Kind, key: Key) -> Self {
        let (is_status, is_dry_run, is_strict) = (false, false, false);
        let manager = "kube-controller-manager";
        Self { storage, kind, key, is_status, is_dry_run, is_strict, manager, residue: Vec::new() }
    }

    pub(super) fn current(&self) -> Result<Arc<Version>, Refusal> {
        self.storage.get(&self.kind.id, &self.key).ok_or_else(|| self.not_found())
    }

    pub(super) fn not_found(&self) -> Refusal {
        Refusal::new(404, format!("{} {:?} not found", self.kind.id, self.key.1))
    }

    pub(super) fn commit(&mut self, object: Value, deleted: bool) -> Arc<Version> {
        if self.is_dry_run {
            return uncommitted(object);
        }
        self.storage.commit(&self.kind.id, &self.key, object, self.residue.clone(), deleted)
    }

    pub(super) fn conflict(&self, field: &str) -> Refusal {
        let (kind, name) = (&self.kind.id, &self.key.1);
        Refusal::new(409, format!("{kind} {name:?} has been modified: it has another {field}"))
    }

    /// Whether something keeps a terminating object from going.
    pub(super) fn is_held(&self, object: &Value) -> bool {
        !items(&object["metadata"]["finalizers"]).is_empty()
            || self.kind.is("Namespace") && !items(&object["spec"]["finalizers"]).is_empty()
    }
}

/// For a reply that shows what no revision holds.
pub(super) fn uncommitted(value: Value) -> Arc<Version> {
    Arc::new(Version { revision: 0, json: value.to_string(), value, residue: Vec::new() })
}

pub(in crate::testing) fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

pub(in crate::testing) fn has_finalizer(object: &Value, name: &str) -> bool {
    items(&object["metadata"]["finalizers"]).iter().any(|it| it == name)
}
