//! The four kinds of patch.

use json_patch::{AddOperation, Patch, PatchOperation};
use serde_json::{Value, json};

use super::target::{Outcome, Target};
use crate::testing::fields::Shape;
use crate::testing::json::{dropped_field, entries, items, take};
use crate::testing::refusal::{Refusal, require};
use crate::testing::request::Request;

pub(super) const JSON_PATCH: &str = "application/json-patch+json";
const MERGE: &str = "application/merge-patch+json";
const STRATEGIC: &str = "application/strategic-merge-patch+json";
const APPLY: &str = "application/apply-patch+yaml";

impl Target<'_> {
    pub(super) fn patch(&mut self, request: &Request, patch: Value) -> Result<Outcome, Refusal> {
        let media_type = &*request.content_type;
        match media_type {
            APPLY => return self.apply(request, &patch),
            JSON_PATCH | MERGE => {}
            STRATEGIC if self.kind.is_built_in() => check_is_plain(Shape::of(self.kind), &patch)?,
            _ => return Err(Refusal::new(415, format!("{} takes no {media_type}", self.kind.id))),
        }
        require(request.param("force").is_none(), "force", "only an apply takes it")?;
        self.edit(|object| match media_type {
            JSON_PATCH => json_patch(object, patch),
            _ => {
                json_patch::merge(object, &patch);
                Ok(())
            }
        })
    }

    fn edit(
        &mut self,
        edit: impl FnOnce(&mut Value) -> Result<(), Refusal>,
    ) -> Result<Outcome, Refusal> {
        let current = self.current()?;
        let mut object = self.kind.typed(current.value.clone());
        edit(&mut object)?;
        let mut object = self.decode(object, 422)?;
        self.writer().track(Some(&current.value), &mut object)?;
        self.check_address(&mut object)?;
        self.create_or_update(Some(current), object)
    }

    /// For the server's own controllers, which have nothing to do if the object is gone.
    pub fn edit_metadata(&mut self, edit: impl FnOnce(&mut Value)) {
        _ = self.edit(|object| {
            edit(&mut object["metadata"]);
            Ok(())
        });
    }

    pub fn remove_finalizer(&mut self, name: &str) {
        self.edit_metadata(|metadata| {
            let others = items(&metadata["finalizers"]).iter().filter(|it| *it != name);
            metadata["finalizers"] = others.cloned().collect();
        });
    }

    fn apply(&mut self, request: &Request, applied: &Value) -> Result<Outcome, Refusal> {
        require(request.param("fieldManager").is_some(), "fieldManager", "an apply needs one")?;
        let current = self.current_or_none(true)?;
        let (api_version, name) = (self.kind.api_version(), &self.kind.name);
        if applied["apiVersion"] != api_version || applied["kind"] != *name || name.is_empty() {
            let message = format!("an apply has to state the type, {api_version} {name}");
            return Err(Refusal::new(400, message));
        }
        if !applied["metadata"]["managedFields"].is_null() {
            return Err(Refusal::new(400, "metadata.managedFields must be nil"));
        }
        let untyped =
            |fault| Refusal::unclassified(format!("failed to create typed patch object: {fault}"));
        let parsed = self.kind.parse(applied.clone()).map_err(untyped)?;
        if let Some(field) = dropped_field(applied, &parsed) {
            return Err(untyped(format!("{field}: field not declared in schema")));
        }
        Shape::of(self.kind).check(applied).map_err(untyped)?;

        let live = current.as_ref().map(|it| &it.value);
        let merged = self.writer().apply(live, applied, request.flag("force"))?;
        if !self.kind.is_built_in() && !self.is_status {
            // Only an apply stores empty metadata as it is.
            let is_empty = |name: &&str| {
                merged["metadata"].get(name).is_some_and(|it| *it == json!({}) || *it == json!([]))
            };
            let fields = ["annotations", "finalizers", "labels", "ownerReferences"];
            self.residue = fields.into_iter().filter(is_empty).collect();
        }
        let mut object = self.decode(merged, 422)?;
        if current.is_none() && !object["metadata"]["uid"].is_null() {
            return Err(self.conflict("uid"));
        }
        if current.is_none() && self.shares_labels(applied) {
            take(&mut object, "metadata.labels");
        }
        self.check_address(&mut object)?;
        self.create_or_update(current, object)
    }
}

/// A strategic merge patch is a merge patch, unless it has a directive or a list that merges.
fn check_is_plain(shape: Shape<'_>, patch: &Value) -> Result<(), Refusal> {
    for (name, value) in entries(patch) {
        let shape = shape.field(name);
        if name.starts_with('$') || shape.is_special_in_a_strategic_patch(name, value) {
            return Err(Refusal::unsupported(format!("a strategic merge patch of {name}")));
        }
        check_is_plain(shape, value)?;
    }
    Ok(())
}

fn json_patch(object: &mut Value, patch: Value) -> Result<(), Refusal> {
    let Patch(operations) = serde_json::from_value(patch)
        .map_err(|error| Refusal::new(400, format!("the body is not a JSON patch: {error}")))?;
    for mut operation in operations {
        // To Kubernetes, unlike RFC 6902, an absent field of an object is null: it passes a test
        // for null, which kube's `finalizer` needs, and it can be replaced.
        let (parent, _) = operation.path().as_str().rsplit_once('/').unwrap_or_default();
        let is_absent = object.pointer(parent).is_some_and(Value::is_object)
            && object.pointer(operation.path().as_str()).is_none();
        match &operation {
            PatchOperation::Test(test) if is_absent && test.value.is_null() => continue,
            PatchOperation::Replace(it) if is_absent => {
                let (path, value) = (it.path.clone(), it.value.clone());
                operation = PatchOperation::Add(AddOperation { path, value });
            }
            _ => {}
        }
        json_patch::patch(object, &[operation]).map_err(|error| Refusal::new(422, error))?;
    }
    require(object["metadata"].is_object(), "metadata", "the patch leaves none")
}
