//! What a request asks for. Its reply does not tell whether it has changed anything.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use http::Method;
use http::request::Parts;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::path::ResourcePath;

/// How much of an object a write can change.
#[derive(Clone, Copy, Hash, PartialEq, PartialOrd)]
pub(crate) enum Reach {
    Status,
    /// It cannot raise the generation.
    Metadata,
    Anything,
}

pub(crate) struct Intent {
    /// The same for a request that is made again. `None` if that would change the object again.
    pub fingerprint: Option<u64>,
    pub reach: Reach,
    /// The version that it is conditional on.
    pub version: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    resource_version: Option<String>,
    annotations: Option<IgnoredAny>,
}

/// One step of a JSON patch.
#[derive(Deserialize)]
struct Operation {
    op: String,
    path: String,
}

impl Operation {
    fn is_idempotent(&self) -> bool {
        let last = self.path.rsplit('/').next().unwrap_or_default();
        let is_in_list = last == "-" || last.parse::<usize>().is_ok();
        match &*self.op {
            "test" | "replace" => true,
            "add" | "remove" => !is_in_list,
            _ => false,
        }
    }
}

impl Intent {
    pub(super) fn of(head: &Parts, path: &ResourcePath<'_>, body: &[u8]) -> Self {
        let mut hasher = DefaultHasher::new();
        (&head.method, &head.uri, body).hash(&mut hasher);
        // A JSON patch has operations, and every other body has fields.
        let operations: Vec<Operation> = serde_json::from_slice(body).unwrap_or_default();
        let fingerprint = operations.iter().all(Operation::is_idempotent).then(|| hasher.finish());
        let fields: HashMap<&str, &RawValue> = serde_json::from_slice(body).unwrap_or_default();
        let metadata = fields.get("metadata").and_then(|it| serde_json::from_str(it.get()).ok());
        let patches_metadata = |metadata: &Metadata| {
            head.method == Method::PATCH
                && fields.keys().all(|it| matches!(*it, "apiVersion" | "kind" | "metadata"))
                // A Deployment's generation rises with its annotations.
                && (path.plural != "deployments" || metadata.annotations.is_none())
        };
        let is_in_metadata = |Operation { op, path: field }: &Operation| {
            op == "test"
                || op != "move"
                    && field.starts_with("/metadata/")
                    && !(path.plural == "deployments" && field.starts_with("/metadata/annotations"))
        };
        let reach = match path.subresource {
            Some("status") => Reach::Status,
            None if metadata.as_ref().is_some_and(patches_metadata) => Reach::Metadata,
            None if !operations.is_empty() && operations.iter().all(is_in_metadata) => {
                Reach::Metadata
            }
            _ => Reach::Anything,
        };
        let version = metadata.and_then(|it| it.resource_version);
        Self { fingerprint, reach, version }
    }
}
