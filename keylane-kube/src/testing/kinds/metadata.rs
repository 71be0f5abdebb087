//! The rules for the metadata of an object of any kind.

use serde_json::Value;

use super::kind::{Kind, Trait};
use super::names;
use crate::testing::json::{copy, entries, items, text};
use crate::testing::refusal::{Refusal, require};

const MAX_ANNOTATION_BYTES: usize = 256 * 1024;

/// Gives an update the fields that only the server sets. What it still has wrong, `check` refuses.
pub fn inherit(old: &Value, new: &mut Value) {
    copy(old, new, &["resourceVersion", "generation", "creationTimestamp"]);
    if !old["deletionTimestamp"].is_null() {
        copy(old, new, &["deletionTimestamp"]);
    }
    for field in ["uid", "deletionGracePeriodSeconds"] {
        if new[field].is_null() {
            copy(old, new, &[field]);
        }
    }
}

pub fn check(kind: &Kind, new: &Value, old: Option<&Value>) -> Result<(), Refusal> {
    match old {
        None => check_names(kind, new)?,
        Some(old) => check_change(old, new)?,
    }
    check_labels(new)?;
    check_owners(items(&new["ownerReferences"]))?;
    let finalizers = Vec::from_iter(items(&new["finalizers"]).iter().map(text));
    for name in &finalizers {
        let is_standard = ["kubernetes", "orphan", "foregroundDeletion"].contains(name);
        let has_domain = name.contains('/') || is_standard || kind.has(Trait::AnyFinalizer);
        let fault = format_args!("{name:?} is not a qualified name, such as example.com/name");
        require(names::is_qualified(name) && has_domain, "metadata.finalizers", fault)?;
    }
    let has_both = finalizers.contains(&"orphan") && finalizers.contains(&"foregroundDeletion");
    require(!has_both, "metadata.finalizers", "orphan and foregroundDeletion exclude each other")
}

fn check_names(kind: &Kind, metadata: &Value) -> Result<(), Refusal> {
    let is_valid = |name: &str| match &*kind.name {
        _ if !kind.is_built_in() => names::is_subdomain(name),
        "Service" => names::is_dns_label(name) && name.starts_with(char::is_alphabetic),
        "Namespace" | "StatefulSet" => names::is_dns_label(name),
        "Job" => names::is_subdomain(name) && name.len() <= 63,
        "CronJob" => names::is_subdomain(name) && name.len() <= 52,
        "Event" if kind.id.group.is_empty() => names::is_path_segment(name),
        "PodDisruptionBudget" => names::is_path_segment(name),
        _ if kind.id.group == "rbac.authorization.k8s.io" => names::is_path_segment(name),
        _ => names::is_subdomain(name),
    };
    let (name, namespace) = (text(&metadata["name"]), text(&metadata["namespace"]));
    require(!name.is_empty(), "metadata.name", "name or generateName is required")?;
    require(is_valid(name), "metadata.name", "it is not a valid name for this kind")?;
    if kind.is_namespaced() && !names::is_dns_label(namespace) {
        return Err(Refusal::new(404, format!("namespaces {namespace:?} not found")));
    }
    Ok(())
}

fn check_change(old: &Value, new: &Value) -> Result<(), Refusal> {
    for field in ["uid", "deletionTimestamp", "deletionGracePeriodSeconds"] {
        require(old[field] == new[field], format_args!("metadata.{field}"), "field is immutable")?;
    }
    let is_new = |name| !items(&old["finalizers"]).contains(name);
    let may_stand =
        old["deletionTimestamp"].is_null() || !items(&new["finalizers"]).iter().any(is_new);
    let fault = "no new finalizers can be added if the object is being deleted";
    require(may_stand, "metadata.finalizers", fault)
}

/// Those of an object, or of a template. Annotations too.
pub fn check_labels(metadata: &Value) -> Result<(), Refusal> {
    for (key, value) in entries(&metadata["labels"]) {
        let is_valid = names::is_qualified(key) && names::is_label_value(text(value));
        require(
            is_valid,
            "metadata.labels",
            format_args!("{key:?}: {value} is not a valid label"),
        )?;
    }
    let mut bytes = 0;
    for (key, value) in entries(&metadata["annotations"]) {
        let is_valid = names::is_qualified(&key.to_lowercase());
        require(is_valid, "metadata.annotations", format_args!("{key:?} is not a valid key"))?;
        bytes += key.len() + text(value).len();
    }
    let fault = format_args!("Too long: over {MAX_ANNOTATION_BYTES} bytes");
    require(bytes <= MAX_ANNOTATION_BYTES, "metadata.annotations", fault)
}

fn check_owners(references: &[Value]) -> Result<(), Refusal> {
    for field in ["apiVersion", "kind", "name", "uid"] {
        let is_stated = references.iter().all(|reference| !text(&reference[field]).is_empty());
        require(is_stated, format_args!("metadata.ownerReferences.{field}"), "must not be empty")?;
    }
    let controllers = references.iter().filter(|reference| reference["controller"] == true);
    require(controllers.count() <= 1, "metadata.ownerReferences", "only one can be the controller")
}
