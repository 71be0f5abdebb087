//! How stored objects are shown to one request.

use std::sync::Arc;

use serde_json::{Value, json};

use super::kinds::{Kind, Kinds};
use super::refusal::Refusal;
use super::request::Request;
use super::storage::Version;

const META: &str = "meta.k8s.io/v1";

pub(super) struct View {
    pub kind: Arc<Kind>,
    is_metadata: bool,
}

impl View {
    pub fn of(request: &Request, kind: Arc<Kind>) -> Result<Self, Refusal> {
        let preferred = request.accept.split(',').next().unwrap_or_default();
        let is_metadata = preferred.starts_with("application/json;as=PartialObjectMetadata");
        if !is_metadata && !matches!(preferred, "" | "*/*" | "application/json") {
            return Err(Refusal::unsupported(format!("replies as {preferred}")));
        }
        Ok(Self { kind, is_metadata })
    }

    /// A watch may begin before the first create tells what an assumed kind is called.
    pub fn learn_name(&mut self, kinds: &Kinds) {
        if let (true, Some(known)) = (self.kind.name.is_empty(), kinds.any_version(&self.kind.id)) {
            self.kind = Arc::new(Kind { name: known.name.clone(), ..Kind::clone(&self.kind) });
        }
    }

    pub fn object(&self, version: &Version) -> String {
        if self.is_metadata {
            let partial = json!({"metadata": self.kind.partial_metadata(&version.value)});
            return typed(META, "PartialObjectMetadata", &partial.to_string());
        }
        typed(&self.kind.api_version(), &self.kind.name, &version.json)
    }

    pub fn list<'a>(
        &self,
        metadata: &Value,
        items: impl Iterator<Item = &'a Arc<Version>>,
    ) -> String {
        // The items of a built-in kind do not state their type.
        let is_bare = self.kind.is_built_in() && !self.is_metadata;
        let items = items.map(|it| if is_bare { it.json.clone() } else { self.object(it) });
        let items = items.collect::<Vec<_>>().join(",");
        let list = format!(r#"{{"metadata":{metadata},"items":[{items}]}}"#);
        if self.is_metadata {
            return typed(META, "PartialObjectMetadataList", &list);
        }
        typed(&self.kind.api_version(), &format!("{}List", self.kind.name), &list)
    }
}

/// Adds the type to a JSON object that has at least one field.
pub(super) fn typed(api_version: &str, kind: &str, object: &str) -> String {
    format!(r#"{{"apiVersion":{},"kind":{},{}"#, json!(api_version), json!(kind), &object[1..])
}
