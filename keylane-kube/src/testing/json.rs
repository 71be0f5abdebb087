//! Reads and edits of JSON in which a field may be absent or of another type.

use serde_json::Value;

/// The value at a path such as `spec.nodeName`, or null.
pub(super) fn at<'a>(value: &'a Value, path: &str) -> &'a Value {
    path.split('.').fold(value, |parent, name| &parent[name])
}

/// Sets the value at a path. Null removes it.
pub(super) fn set(value: &mut Value, path: &str, new: Value) {
    match path.split_once('.') {
        Some((name, _)) if new.is_null() && value[name].is_null() => {}
        Some((name, rest)) => set(&mut value[name], rest, new),
        None if new.is_null() => _ = value.as_object_mut().map(|fields| fields.remove(path)),
        None => value[path] = new,
    }
}

/// Removes the value at a path.
pub(super) fn take(value: &mut Value, path: &str) -> Value {
    let (parents, name) = path.rsplit_once('.').unwrap_or(("", path));
    let parent = parents.split_terminator('.').try_fold(value, |it, name| it.get_mut(name));
    parent.and_then(|it| it.as_object_mut()?.remove(name)).unwrap_or_default()
}

/// Makes these paths of `to` what they are in `from`, where they may be absent.
pub(super) fn copy(from: &Value, to: &mut Value, paths: &[&str]) {
    for path in paths {
        set(to, path, at(from, path).clone());
    }
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn items_mut<'a>(value: &'a mut Value, name: &str) -> &'a mut [Value] {
    value.get_mut(name).and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
}

pub(super) fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// Appends to the list at a path, which may be absent.
pub(super) fn push(value: &mut Value, path: &str, item: Value) {
    let list = items(at(value, path)).iter().cloned().chain([item]).collect();
    set(value, path, list);
}

/// The first field of `sent` that `kept` lacks, unless it is null.
pub(super) fn dropped_field(sent: &Value, kept: &Value) -> Option<String> {
    let in_field = entries(sent).find_map(|(name, value)| match kept.get(name) {
        None => (!value.is_null()).then(|| format!(".{name}")),
        Some(kept) => dropped_field(value, kept).map(|rest| format!(".{name}{rest}")),
    });
    let mut pairs = items(sent).iter().zip(items(kept));
    in_field.or_else(|| pairs.find_map(|(sent, kept)| dropped_field(sent, kept)))
}
