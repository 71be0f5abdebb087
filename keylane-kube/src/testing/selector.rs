//! Which objects a list or a watch is for.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::Value;

use super::json::at;
use super::kinds::{Kind, names};
use super::refusal::Refusal;
use super::request::Request;
use crate::selector;

/// The namespace, which may be empty, and the name.
pub(super) type Key = (String, String);

#[derive(Default)]
pub(super) struct Selector {
    namespace: Option<String>,
    labels: selector::Selector,
    fields: selector::Selector,
    /// What each selected field counts as when it is absent.
    absent: BTreeMap<String, String>,
}

impl Selector {
    pub fn of(request: &Request, kind: &Kind) -> Result<Self, Refusal> {
        let [labels, fields] =
            ["labelSelector", "fieldSelector"].map(|name| request.param(name).unwrap_or_default());
        let parse = |text| {
            let unsupported = || Refusal::unsupported(format!("the selector {text:?}"));
            selector::Selector::parse(text).ok_or_else(unsupported)
        };
        let mut selector = Self {
            namespace: request.namespace.clone(),
            labels: parse(labels)?,
            fields: parse(fields)?,
            absent: BTreeMap::new(),
        };
        let is_word = |word: &str| {
            names::is_label_value(word) || selector.labels.keys().any(|key| key == word)
        };
        if !selector.labels.keys().all(names::is_qualified)
            || !labels.split([',', '(', ')', '=', '!', ' ']).all(is_word)
        {
            return Err(Refusal::new(400, format!("the label selector {labels:?} is not valid")));
        }
        if !fields.split(',').all(|term| term.is_empty() || term.contains('=')) {
            return Err(Refusal::new(400, format!("the field selector {fields:?} is not valid")));
        }
        for field in selector.fields.keys() {
            selector.absent.insert(field.to_owned(), kind.selectable(field)?.to_owned());
        }
        Ok(selector)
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
        let fields = Vec::from_iter(self.absent.iter().map(|(path, absent)| {
            let value: Cow<'_, str> = match at(object, path) {
                Value::Null => absent.into(),
                Value::String(text) => text.into(),
                other => other.to_string().into(),
            };
            (path, value)
        }));
        let field = |path: &str| fields.iter().find(|it| it.0 == path).map(|it| &*it.1);
        self.namespace.as_ref().is_none_or(|it| object["metadata"]["namespace"] == **it)
            && self.labels.matches(|key| object["metadata"]["labels"][key].as_str())
            && self.fields.matches(field)
    }
}
