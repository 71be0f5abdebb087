//! Every request but a watch.

use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};

use super::patch;
use super::request::{Refusal, Request, Verb, parse_body};
use super::selector::Selector;
use super::storage::{Key, Storage, Version};

const MAX_ANNOTATION_BYTES: usize = 256 * 1024;

/// Metadata that no client can change.
const SERVER_FIELDS: [&str; 8] = [
    "name",
    "namespace",
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
];

/// The body of the answer. `lag` is how far the server's cache is behind.
pub(super) fn answer(
    storage: &mut Storage,
    request: &Request,
    bytes: &Bytes,
    lag: Duration,
) -> Result<String, Refusal> {
    let is_json_patch = request.content_type == "application/json-patch+json";
    let mut body = if is_json_patch { Value::Null } else { parse_body(bytes)? };
    if let Some(other) = request.subresource.as_ref().filter(|name| *name != "status") {
        return Err(Refusal::unsupported(format!("the subresource {other}")));
    }
    if request.param("dryRun").is_some() || body.get("dryRun").is_some() {
        return Err(Refusal::unsupported("dry runs"));
    }
    let mut call = Call { storage, request };
    let version = match request.verb {
        Verb::List => return call.list(lag),
        Verb::DeleteCollection => return call.delete_all(),
        Verb::Create if request.resource == "selfsubjectaccessreviews" => {
            body["status"] = json!({"allowed": true});
            return Ok(body.to_string());
        }
        Verb::Create => call.create(body)?,
        Verb::Get => call.current()?,
        Verb::Update => call.update(body)?,
        Verb::Patch => match &*request.content_type {
            _ if is_json_patch => call.patch(|object| patch::json_patch(object, bytes))?,
            "application/merge-patch+json" => call.patch(|object| {
                json_patch::merge(object, &body);
                Ok(())
            })?,
            "application/apply-patch+yaml" => call.apply(body)?,
            other => return Err(Refusal::unsupported(other)),
        },
        Verb::Delete => {
            let current = call.current()?;
            check_preconditions(&body["preconditions"], &current)?;
            call.delete(call.key(), current)
        }
        Verb::Watch => unreachable!("a watch is a stream"),
    };
    Ok(version.json.clone())
}

struct Call<'a> {
    storage: &'a mut Storage,
    request: &'a Request,
}

impl Call<'_> {
    fn key(&self) -> Key {
        let Request { namespace, name, .. } = self.request;
        (namespace.clone().unwrap_or_default(), name.clone().unwrap_or_default())
    }

    fn current(&mut self) -> Result<Arc<Version>, Refusal> {
        let (key, resource) = (self.key(), &self.request.resource);
        let found = self.storage.of(self.request).objects.get(&key).cloned();
        found.ok_or_else(|| Refusal::new(404, format!("{resource} {:?} not found", key.1)))
    }

    fn list(&mut self, lag: Duration) -> Result<String, Refusal> {
        let (request, selector) = (self.request, Selector::of(self.request)?);
        if request.param("resourceVersionMatch") == Some("Exact") {
            return Err(Refusal::unsupported("resourceVersionMatch=Exact"));
        }
        let (revision, start): (u64, Bound<Key>) = match request.param("continue") {
            Some(token) => serde_json::from_str(token)
                .map_err(|_| Refusal::new(400, "the continue token is not valid"))?,
            None => (self.storage.revision_for(request, lag), Bound::Unbounded),
        };
        self.storage.check_kept(revision)?;
        let limit = request.number("limit")?.filter(|limit| *limit > 0);

        let limit = limit.map_or(usize::MAX, |limit| limit as usize);
        let objects = self.storage.of(request).objects_at(
            revision,
            &selector,
            start,
            limit.saturating_add(1),
        );
        let (page, rest) = objects.split_at(limit.min(objects.len()));
        let mut metadata = json!({"resourceVersion": revision.to_string()});
        if let (Some((last, _)), [_, ..]) = (page.last(), rest) {
            metadata["continue"] = json!((revision, Bound::Excluded(last))).to_string().into();
        }
        Ok(list_body(&metadata, page.iter().map(|(_, version)| &***version)))
    }

    fn create(&mut self, mut object: Value) -> Result<Arc<Version>, Refusal> {
        let (request, serial) = (self.request, self.storage.revision + 1);
        let has_generation = object.get("spec").is_some() && request.resource != "leases";
        let metadata = &mut object["metadata"];
        let name = match (metadata["name"].as_str(), metadata["generateName"].as_str()) {
            (Some(name), _) => name.to_owned(),
            (None, Some(prefix)) => format!("{prefix}{serial:05}"),
            (None, None) => return Err(Refusal::new(422, "name or generateName is required")),
        };
        let key = (self.key().0, name);
        if self.storage.of(request).objects.contains_key(&key) {
            let message = format!("{} {:?} already exists", request.resource, key.1);
            return Err(Refusal { reason: "AlreadyExists", ..Refusal::new(409, message) });
        }
        let assigned = json!({
            "name": key.1,
            "namespace": request.namespace,
            "uid": format!("00000000-0000-0000-0000-{serial:012}"),
            "generation": has_generation.then_some(1),
            "creationTimestamp": self.storage.timestamp(),
        });
        copy_fields(&assigned, metadata, &SERVER_FIELDS);
        copy_fields(&Value::Null, &mut object, &["status"]);
        check_size(&object)?;
        Ok(self.storage.commit(request, key, object, false))
    }

    fn update(&mut self, object: Value) -> Result<Arc<Version>, Refusal> {
        let metadata = &object["metadata"];
        match self.current() {
            // An update can create a Lease, unless it names a UID.
            Err(_) if self.request.resource == "leases" => match metadata["uid"] {
                Value::Null => self.create(object),
                _ => {
                    Err(Refusal::new(409, "precondition failed: the object with that UID is gone"))
                }
            },
            // Only the core kinds take an update without a precondition.
            Ok(_) if metadata["resourceVersion"].is_null() && !self.request.group.is_empty() => {
                Err(Refusal::new(422, "metadata.resourceVersion must be specified for an update"))
            }
            current => self.replace(current?, object),
        }
    }

    fn patch(
        &mut self,
        edit: impl FnOnce(&mut Value) -> Result<(), Refusal>,
    ) -> Result<Arc<Version>, Refusal> {
        let current = self.current()?;
        let mut object = current.value.clone();
        edit(&mut object)?;
        self.replace(current, object)
    }

    fn apply(&mut self, mut applied: Value) -> Result<Arc<Version>, Refusal> {
        let request = self.request;
        let manager = request.param("fieldManager");
        let manager = manager.ok_or_else(|| Refusal::new(422, "an apply needs a fieldManager"))?;
        let record_of = |version: &Version| {
            let uid = version.value["metadata"]["uid"].to_string();
            (uid, manager.to_owned(), request.subresource.clone())
        };
        applied["metadata"]["name"] = self.key().1.into();
        let version = match self.current() {
            Err(_) if request.subresource.is_none() => self.create(applied.clone())?,
            current => {
                let current = current?;
                let before = self.storage.of(request).applied.get(&record_of(&current));
                let mut object = current.value.clone();
                patch::apply(&mut object, before.unwrap_or(&Value::Null), &applied);
                self.replace(current, object)?
            }
        };
        self.storage.of(request).applied.insert(record_of(&version), applied);
        Ok(version)
    }

    fn replace(&mut self, current: Arc<Version>, sent: Value) -> Result<Arc<Version>, Refusal> {
        check_preconditions(&sent["metadata"], &current)?;
        let mut object;
        if self.request.subresource.is_some() {
            object = current.value.clone();
            copy_fields(&sent, &mut object, &["status"]);
        } else {
            object = sent;
            copy_fields(&current.value, &mut object, &["status"]);
            copy_fields(&current.value["metadata"], &mut object["metadata"], &SERVER_FIELDS);
        }
        if object == current.value {
            return Ok(current);
        }
        check_size(&object)?;
        if object["spec"] != current.value["spec"] {
            bump_generation(&mut object);
        }
        let deleted = is_terminating(&object) && !has_finalizers(&object);
        Ok(self.storage.commit(self.request, self.key(), object, deleted))
    }

    fn delete(&mut self, key: Key, current: Arc<Version>) -> Arc<Version> {
        if is_terminating(&current.value) {
            return current;
        }
        let mut object = current.value.clone();
        let deleted = !has_finalizers(&object);
        if !deleted {
            object["metadata"]["deletionTimestamp"] = self.storage.timestamp();
            object["metadata"]["deletionGracePeriodSeconds"] = 0.into();
            bump_generation(&mut object);
        }
        self.storage.commit(self.request, key, object, deleted)
    }

    fn delete_all(&mut self) -> Result<String, Refusal> {
        let selector = Selector::of(self.request)?;
        let mut objects = self.storage.of(self.request).objects.clone();
        objects.retain(|_, version| selector.matches(&version.value));
        let gone: Vec<_> = objects.into_iter().map(|(key, it)| self.delete(key, it)).collect();
        Ok(list_body(&json!({}), gone.iter().map(|version| &**version)))
    }
}

fn list_body<'a>(metadata: &Value, items: impl Iterator<Item = &'a Version>) -> String {
    let items = items.map(|version| &*version.json).collect::<Vec<_>>().join(",");
    format!(r#"{{"apiVersion":"v1","kind":"List","metadata":{metadata},"items":[{items}]}}"#)
}

/// Makes these fields of `to` what they are in `from`, where they may be absent.
fn copy_fields(from: &Value, to: &mut Value, fields: &[&str]) {
    for field in fields {
        match &from[field] {
            Value::Null => _ = to.as_object_mut().and_then(|to| to.remove(*field)),
            value => to[field] = value.clone(),
        }
    }
}

fn check_preconditions(wanted: &Value, current: &Version) -> Result<(), Refusal> {
    for field in ["uid", "resourceVersion"] {
        if !wanted[field].is_null() && wanted[field] != current.value["metadata"][field] {
            return Err(Refusal::new(409, format!("the object has another {field} by now")));
        }
    }
    Ok(())
}

fn check_size(object: &Value) -> Result<(), Refusal> {
    let annotations = object["metadata"]["annotations"].as_object().into_iter().flatten();
    let sizes = annotations.map(|(key, value)| key.len() + value.as_str().map_or(0, str::len));
    if sizes.sum::<usize>() > MAX_ANNOTATION_BYTES {
        let message = format!("metadata.annotations: Too long: over {MAX_ANNOTATION_BYTES} bytes");
        return Err(Refusal::new(422, message));
    }
    Ok(())
}

fn bump_generation(object: &mut Value) {
    if let Some(generation) = object["metadata"]["generation"].as_u64() {
        object["metadata"]["generation"] = (generation + 1).into();
    }
}

fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

fn has_finalizers(object: &Value) -> bool {
    object["metadata"]["finalizers"].as_array().is_some_and(|all| !all.is_empty())
}
