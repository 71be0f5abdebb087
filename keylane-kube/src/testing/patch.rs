//! What a JSON patch and a server-side apply make of an object.

use json_patch::{Patch, PatchOperation};
use serde_json::Value;

use super::request::Refusal;

pub(super) fn json_patch(object: &mut Value, body: &[u8]) -> Result<(), Refusal> {
    let Patch(operations) = serde_json::from_slice(body)
        .map_err(|error| Refusal::new(400, format!("the body is not a JSON patch: {error}")))?;
    for operation in operations {
        // To Kubernetes, unlike RFC 6902, an absent field equals null. kube's `finalizer` needs that.
        let tests_absence = matches!(&operation, PatchOperation::Test(test)
            if test.value.is_null() && object.pointer(test.path.as_str()).is_none());
        if !tests_absence {
            json_patch::patch(object, &[operation])
                .map_err(|error| Refusal::new(422, error.to_string()))?;
        }
    }
    if !object.get("metadata").is_some_and(Value::is_object) {
        return Err(Refusal::new(422, "the patch leaves no metadata"));
    }
    Ok(())
}

/// Merges `applied` in, and removes what its manager applied `before` and has now left out.
pub(super) fn apply(object: &mut Value, before: &Value, applied: &Value) {
    remove_left_out(object, before, applied);
    json_patch::merge(object, applied);
}

fn remove_left_out(object: &mut Value, before: &Value, applied: &Value) {
    let (Some(fields), Some(before)) = (object.as_object_mut(), before.as_object()) else { return };
    for (name, earlier) in before {
        let Some(field) = fields.get_mut(name) else { continue };
        remove_left_out(field, earlier, &applied[name]);
        // An object stays for the sake of what others have put in it.
        if applied[name].is_null() && field.as_object().is_none_or(|rest| rest.is_empty()) {
            fields.remove(name);
        }
    }
}
