//! Which parts of an object can have an owner of their own.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use crate::testing::json::{items, text};
use crate::testing::kinds::{Kind, has_type};

/// What is known about one position in an object.
#[derive(Clone, Copy)]
pub(in crate::testing) enum Shape<'a> {
    /// In a built-in kind, and in any metadata, the name of a field decides.
    BuiltIn { kind: &'a str, merge: Merge },
    /// The schema is null inside a field that takes any value.
    Custom { schema: &'a Value, is_root: bool },
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::testing) enum Merge {
    /// An object by its fields, and a list as a whole.
    Plain,
    Whole,
    /// A list by these fields of its items, or by their values if there are none.
    ByKeys(&'static [&'static str]),
}

/// A field of an object, or an item of a list that merges.
pub struct Part<'a, 'v> {
    /// As `managedFields` writes it: `f:name`, `k:{"name":"a"}` or `v:"a"`.
    pub step: String,
    pub shape: Shape<'a>,
    pub value: &'v Value,
}

impl<'a> Shape<'a> {
    pub fn of(kind: &'a Kind) -> Self {
        match kind.schema() {
            Some(schema) => Self::Custom { schema, is_root: true },
            None => Self::BuiltIn { kind: &kind.name, merge: Merge::Plain },
        }
    }

    pub fn field(self, name: &str) -> Self {
        match self {
            Self::BuiltIn { .. } | Self::Custom { is_root: true, .. } if name == "metadata" => {
                Self::BuiltIn { kind: "ObjectMeta", merge: Merge::Plain }
            }
            Self::BuiltIn { kind, .. } => Self::BuiltIn { kind, merge: merge_of(kind, name) },
            Self::Custom { schema, .. } => {
                let schema =
                    schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]);
                Self::Custom { schema, is_root: false }
            }
        }
    }

    fn item(self) -> Self {
        match self {
            // An owner reference is the one item that has a key and yet is owned whole.
            Self::BuiltIn { kind: "ObjectMeta", .. } => {
                Self::BuiltIn { kind: "", merge: Merge::Whole }
            }
            Self::BuiltIn { kind, .. } => Self::BuiltIn { kind, merge: Merge::Plain },
            Self::Custom { schema, .. } => {
                Self::Custom { schema: &schema["items"], is_root: false }
            }
        }
    }

    /// Whether the schema names this part, unlike an entry of a map or an item of a list.
    pub(super) fn declares(self, step: &str) -> bool {
        step.strip_prefix("f:").is_some_and(|name| match self {
            Self::BuiltIn { .. } => true,
            Self::Custom { schema, is_root } => {
                schema["properties"].get(name).is_some() || is_root && name == "metadata"
            }
        })
    }

    /// `None` for a value that is owned whole.
    pub(super) fn parts<'v>(self, value: &'v Value) -> Option<Vec<Part<'a, 'v>>> {
        match value {
            Value::Object(fields) if !self.is_whole() => {
                let part = |(name, value): (&String, _)| Part {
                    step: format!("f:{name}"),
                    shape: self.field(name),
                    value,
                };
                Some(fields.iter().map(part).collect())
            }
            Value::Array(items) => {
                let (keys, shape) = (self.keys()?, self.item());
                Some(
                    items
                        .iter()
                        .map(|value| Part { step: shape.step(&keys, value), shape, value })
                        .collect(),
                )
            }
            _ => None,
        }
    }

    fn is_whole(self) -> bool {
        match self {
            Self::BuiltIn { merge, .. } => merge == Merge::Whole,
            Self::Custom { schema, .. } => schema["x-kubernetes-map-type"] == "atomic",
        }
    }

    fn keys(self) -> Option<Vec<&'a str>> {
        match self {
            Self::BuiltIn { merge: Merge::ByKeys(keys), .. } => Some(keys.to_vec()),
            Self::BuiltIn { .. } => None,
            Self::Custom { schema, .. } => {
                matches!(text(&schema["x-kubernetes-list-type"]), "set" | "map").then(|| {
                    items(&schema["x-kubernetes-list-map-keys"]).iter().map(text).collect()
                })
            }
        }
    }

    fn step(self, keys: &[&str], item: &Value) -> String {
        if keys.is_empty() {
            return format!("v:{item}");
        }
        let default = |key| match self.field(key) {
            Self::BuiltIn { .. } => (key == "protocol").then(|| "TCP".into()),
            Self::Custom { schema, .. } => schema.get("default").cloned(),
        };
        let mut key = Map::from_iter(keys.iter().filter_map(|&key| {
            Some((key.to_owned(), item.get(key).cloned().or_else(|| default(key))?))
        }));
        key.sort_keys();
        format!("k:{}", Value::Object(key))
    }

    /// What an apply demands of its body: the right types, and items that can be told apart.
    pub fn check(self, value: &Value) -> Result<(), String> {
        if let Self::Custom { schema, .. } = self
            && !value.is_null()
            && !has_type(schema, value)
        {
            return Err(format!("expected a value of the type {}", schema["type"]));
        }
        let mut seen = BTreeSet::new();
        for Part { step, shape, value } in self.parts(value).unwrap_or_default() {
            shape.check(value).map_err(|fault| format!("{step} {fault}"))?;
            if step == "k:{}" || seen.contains(&step) {
                return Err(format!("the key {step} is empty or repeated"));
            }
            seen.insert(step);
        }
        Ok(())
    }

    /// Whether a strategic merge patch treats this field otherwise than a merge patch does.
    pub fn is_special_in_a_strategic_patch(self, name: &str, value: &Value) -> bool {
        match self {
            Self::BuiltIn { kind: "PodDisruptionBudget", .. } if name == "selector" => true,
            _ => value.is_array() && (self.keys().is_some() || name == "conditions"),
        }
    }
}

/// The facts are those of kube-apiserver's OpenAPI document.
fn merge_of(kind: &str, field: &str) -> Merge {
    Merge::ByKeys(match (kind, field) {
        ("ObjectMeta", "finalizers") | ("Node", "podCIDRs") => &[],
        ("ObjectMeta", "ownerReferences") => &["uid"],
        ("Job", "succeeded" | "failed") => &[],
        ("Job", "conditions") | ("ServiceAccount", "imagePullSecrets") => return Merge::Plain,
        ("Endpoints" | "EndpointSlice", "ports") => return Merge::Plain,
        ("Service", "ports") => &["port", "protocol"],
        (_, "ports") => &["containerPort", "protocol"],
        (_, "conditions") | ("Node", "addresses") => &["type"],
        (_, "containers" | "initContainers" | "ephemeralContainers" | "env" | "volumes") => {
            &["name"]
        }
        (_, "imagePullSecrets" | "secrets" | "claims" | "resourceClaims") => &["name"],
        (_, "resourceClaimStatuses" | "schedulingGates") => &["name"],
        (_, "hostAliases" | "podIPs") => &["ip"],
        (_, "volumeMounts") => &["mountPath"],
        (_, "volumeDevices") => &["devicePath"],
        (_, "topologySpreadConstraints") => &["topologyKey", "whenUnsatisfiable"],
        ("ControllerRevision", "data") => return Merge::Whole,
        ("PersistentVolume", "claimRef") => return Merge::Plain,
        ("Ingress", "port" | "resource") | ("PersistentVolume", "required") => return Merge::Whole,
        (_, "involvedObject" | "regarding" | "related" | "dataSource") => return Merge::Whole,
        (_, "requiredDuringSchedulingIgnoredDuringExecution") => return Merge::Whole,
        (_, "scaleTargetRef" | "dataSourceRef") => return Merge::Plain,
        (_, name) if name == "selector" || name.ends_with("Selector") || name.ends_with("Ref") => {
            return Merge::Whole;
        }
        _ => return Merge::Plain,
    })
}
