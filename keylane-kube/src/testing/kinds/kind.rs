//! The description of one version of one kind.

use std::fmt;

use serde_json::Value;

use crate::testing::json::{at, text};

/// Holds a CustomResourceDefinition until its objects are gone.
pub(in crate::testing) const CLEANUP_FINALIZER: &str = "customresourcecleanup.apiextensions.k8s.io";

/// What all versions of a kind have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::testing) struct KindId {
    pub group: String,
    pub plural: String,
}

impl KindId {
    pub fn new(group: &str, plural: &str) -> Self {
        Self { group: group.to_owned(), plural: plural.to_owned() }
    }

    pub fn defined_by(definition: &Value) -> Self {
        Self::new(text(at(definition, "spec.group")), text(at(definition, "spec.names.plural")))
    }

    pub fn is_definition(&self) -> bool {
        self.group == "apiextensions.k8s.io"
    }

    /// Whether a ResourceQuota of `resource` may keep an object of this kind out.
    pub fn counts_as(&self, resource: &str) -> bool {
        let is_compute =
            ["cpu", "memory", "ephemeral-storage"].iter().any(|it| resource.ends_with(it));
        match resource.strip_prefix("count/") {
            Some(kind) => kind == self.to_string(),
            None if !self.group.is_empty() => false,
            None if is_compute => self.plural == "pods",
            None if resource.contains("storage") => self.plural == "persistentvolumeclaims",
            None if resource.starts_with("requests.") => self.plural == "pods",
            None => resource.starts_with(&self.plural),
        }
    }
}

impl fmt::Display for KindId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dot = if self.group.is_empty() { "" } else { "." };
        write!(f, "{}{dot}{}", self.plural, self.group)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::testing) enum Trait {
    /// Its objects are in no namespace.
    Global,
    /// It has the subresource `status`.
    Status,
    Generation,
    /// A delete answers with the object, and not with a `Status`.
    ShowsDeleted,
    CreatesOnUpdate,
    /// An update has to name the version that it replaces.
    NeedsVersion,
    /// The name of a finalizer needs no domain.
    AnyFinalizer,
    /// Its definition is being deleted.
    Terminating,
}

#[derive(Clone)]
pub(in crate::testing) enum Origin {
    /// With the function that passes an object through the kind's Rust type.
    BuiltIn(fn(&Value) -> serde_json::Result<Value>),
    /// With the OpenAPI schema.
    Custom(Value),
}

#[derive(Clone)]
pub(in crate::testing) struct Kind {
    pub id: KindId,
    pub version: String,
    /// Empty for an assumed kind until its first object is sent.
    pub name: String,
    pub singular: String,
    pub short_names: Vec<String>,
    pub traits: Vec<Trait>,
    /// What a field selector may name beside the metadata, and what that counts as when absent.
    pub selectable: Vec<(String, String)>,
    pub origin: Origin,
}

impl Kind {
    pub fn api_version(&self) -> String {
        let slash = if self.id.group.is_empty() { "" } else { "/" };
        format!("{}{slash}{}", self.id.group, self.version)
    }

    pub fn has(&self, wanted: Trait) -> bool {
        self.traits.contains(&wanted)
    }

    pub fn is_namespaced(&self) -> bool {
        !self.has(Trait::Global)
    }

    pub fn is_built_in(&self) -> bool {
        self.schema().is_none()
    }

    /// Whether it is the built-in kind of this name. A custom kind may have the same.
    pub fn is(&self, name: &str) -> bool {
        self.is_built_in() && self.name == name
    }

    pub fn schema(&self) -> Option<&Value> {
        match &self.origin {
            Origin::BuiltIn(_) => None,
            Origin::Custom(schema) => Some(schema),
        }
    }

    pub fn typed(&self, mut object: Value) -> Value {
        (object["apiVersion"], object["kind"]) = (self.api_version().into(), (&*self.name).into());
        object
    }
}
