//! Which objects a list or a watch is for.

use serde_json::Value;

use super::request::{Refusal, Request};
use super::storage::Key;
use crate::selector;

pub(super) struct Selector {
    namespace: Option<String>,
    labels: selector::Selector,
    fields: selector::Selector,
}

impl Selector {
    pub fn of(request: &Request) -> Result<Self, Refusal> {
        let parse = |param| {
            let text = request.param(param).unwrap_or_default();
            let unsupported = || Refusal::unsupported(format!("the selector {text:?}"));
            selector::Selector::parse(text).ok_or_else(unsupported)
        };
        let namespace = request.namespace.clone();
        Ok(Self { namespace, labels: parse("labelSelector")?, fields: parse("fieldSelector")? })
    }

    /// With [`reaches`](Self::reaches), it spares a list the other namespaces, and the other names.
    pub fn first_key(&self) -> Key {
        (self.namespace.clone().unwrap_or_default(), self.name().unwrap_or_default().to_owned())
    }

    /// Whether an object from this key on can match.
    pub fn reaches(&self, (namespace, name): &Key) -> bool {
        self.namespace.as_ref().is_none_or(|it| it == namespace)
            && self.name().is_none_or(|it| it == name)
    }

    /// Only within a namespace are the objects in the order of their names.
    fn name(&self) -> Option<&str> {
        self.namespace.as_ref().and(self.fields.only_value("metadata.name"))
    }

    pub fn matches(&self, object: &Value) -> bool {
        let field = |path: &str| path.split('.').fold(object, |parent, key| &parent[key]).as_str();
        self.namespace.as_ref().is_none_or(|it| object["metadata"]["namespace"] == **it)
            && self.labels.matches(|key| object["metadata"]["labels"][key].as_str())
            && self.fields.matches(field)
    }
}
