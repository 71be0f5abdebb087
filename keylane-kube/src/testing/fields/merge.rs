//! What an apply does to the values in an object.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde_json::Value;

use super::set::{FieldSet, Path, walk};
use super::shape::{Part, Shape};

pub fn merge(shape: Shape<'_>, live: &Value, applied: &Value) -> Value {
    let Some(old) = shape.parts(live).filter(|parts| !parts.is_empty()) else {
        return applied.clone();
    };
    let new = match shape.parts(applied) {
        Some(parts) if applied.is_array() == live.is_array() => parts,
        _ if applied.is_null() => return live.clone(),
        _ => return applied.clone(),
    };
    let live_values = BTreeMap::from_iter(old.iter().map(|part| (&part.step, part.value)));
    let merged = interleave(&old, &new).into_iter().map(|part| {
        let live = live_values.get(&part.step).copied().unwrap_or(&Value::Null);
        (&*part.step, merge(part.shape, live, part.value))
    });
    assemble(live, merged)
}

/// The applied parts in their order. A live part that is not applied stays in front of the applied
/// one that it preceded.
fn interleave<'p, 'a, 'v>(
    live: &'p [Part<'a, 'v>],
    applied: &'p [Part<'a, 'v>],
) -> Vec<&'p Part<'a, 'v>> {
    let steps = |parts: &'p [Part<'a, 'v>]| BTreeSet::from_iter(parts.iter().map(|it| &it.step));
    let (is_live, is_applied) = (steps(live), steps(applied));
    let mut shared = VecDeque::from_iter(applied.iter().filter(|it| is_live.contains(&it.step)));
    let (mut live, mut merged) = (live.iter().peekable(), Vec::new());
    for part in applied {
        let is_next_shared =
            |it: &&Part<'_, '_>| shared.front().is_some_and(|next| next.step == it.step);
        while let Some(passed) = live.next_if(|it| !is_next_shared(it)) {
            merged.extend((!is_applied.contains(&passed.step)).then_some(passed));
        }
        if shared.pop_front_if(|next| next.step == part.step).is_some() {
            live.next();
        }
        merged.push(part);
    }
    merged.extend(live.filter(|it| !is_applied.contains(&it.step)));
    merged
}

/// Removes what a manager owned `before`, unless it is still `owned` by anybody.
pub fn remove_unowned(shape: Shape<'_>, object: &mut Value, before: &FieldSet, owned: &FieldSet) {
    let mut unowned = FieldSet::new();
    walk(shape, object, &mut Path::new(), &mut |path, parent, part| {
        // To own a part of a declared field is to have a share in that field.
        let covers = |fields: &FieldSet| match parent.declares(&part.step) {
            true => has_within(fields, path),
            false => fields.contains(path),
        };
        if covers(before) && !covers(owned) && *path != ["f:metadata"] {
            unowned.insert(path.clone());
        }
    });
    *object = without(shape, object, &mut Path::new(), &unowned);
}

fn has_within(fields: &FieldSet, path: &Path) -> bool {
    fields.range::<Path, _>(path..).next().is_some_and(|first| first.starts_with(path))
}

/// An object or a list that loses its last part becomes null.
fn without(shape: Shape<'_>, value: &Value, path: &mut Path, unowned: &FieldSet) -> Value {
    let Some(parts) = shape.parts(value).filter(|_| has_within(unowned, path)) else {
        return value.clone();
    };
    let mut kept = Vec::new();
    for part in &parts {
        path.push(part.step.clone());
        if !unowned.contains(path) {
            kept.push((&*part.step, without(part.shape, part.value, path, unowned)));
        }
        path.pop();
    }
    if kept.is_empty() { Value::Null } else { assemble(value, kept.into_iter()) }
}

fn assemble<'s>(like: &Value, parts: impl Iterator<Item = (&'s str, Value)>) -> Value {
    match like {
        Value::Array(_) => parts.map(|(_, value)| value).collect(),
        _ => parts.map(|(step, value)| (&step["f:".len()..], value)).collect(),
    }
}
