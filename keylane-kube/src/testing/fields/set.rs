//! Sets of fields: those that a value states, and those in which two values differ.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::shape::{Part, Shape};

/// The steps from the root of an object to one of its parts.
pub type Path = Vec<String>;
pub type FieldSet = BTreeSet<Path>;

#[derive(Default)]
pub struct Change {
    /// Added or modified.
    pub set: FieldSet,
    pub removed: FieldSet,
}

/// Calls `visit` with each part of `value` at any depth, its path, and the shape of its parent.
pub fn walk<'a>(
    shape: Shape<'a>,
    value: &Value,
    path: &mut Path,
    visit: &mut impl FnMut(&Path, Shape<'a>, &Part<'a, '_>),
) {
    for part in shape.parts(value).unwrap_or_default() {
        path.push(part.step.clone());
        visit(path, shape, &part);
        walk(part.shape, part.value, path, visit);
        path.pop();
    }
}

/// What an applier of `value` owns. That is not a declared field which only holds others.
pub fn stated(shape: Shape<'_>, value: &Value) -> FieldSet {
    let mut fields = FieldSet::new();
    walk(shape, value, &mut Path::new(), &mut |path, parent, part| {
        let is_leaf =
            part.shape.parts(part.value).is_none_or(|it| it.is_empty() && part.value.is_object());
        if is_leaf || !parent.declares(&part.step) {
            fields.insert(path.clone());
        }
    });
    fields
}

pub fn compare(shape: Shape<'_>, old: &Value, new: &Value) -> Change {
    let mut change = Change::default();
    compare_at(shape, Some(old), Some(new), &mut Path::new(), &mut change);
    change
}

fn compare_at(
    shape: Shape<'_>,
    old: Option<&Value>,
    new: Option<&Value>,
    path: &mut Path,
    change: &mut Change,
) {
    if old == new || *path == ["f:metadata", "f:managedFields"] {
        return;
    }
    let [before, after] = [old, new].map(|value| shape.parts(value?));
    let is_only_a_parent = match (old, new) {
        (Some(Value::Null), _) => after.as_ref().is_some_and(|parts| !parts.is_empty()),
        (_, Some(Value::Null)) => before.as_ref().is_some_and(|parts| !parts.is_empty()),
        _ => before.is_some() && after.is_some(),
    };
    if new.is_none() {
        change.removed.insert(path.clone());
    } else if old.is_none() || !is_only_a_parent {
        change.set.insert(path.clone());
    }
    let mut pairs = BTreeMap::<_, (_, [Vec<_>; 2])>::new();
    for (side, parts) in [before, after].into_iter().enumerate() {
        for Part { step, shape, value } in parts.unwrap_or_default() {
            pairs.entry(step).or_insert((shape, Default::default())).1[side].push(value);
        }
    }
    for (step, (shape, [old, new])) in pairs {
        path.push(step);
        if old.len() <= 1 && new.len() <= 1 {
            compare_at(shape, old.first().copied(), new.first().copied(), path, change);
        } else if old != new {
            // An update may repeat a key. The items that share it are owned as one.
            change.removed.extend((!old.is_empty()).then(|| path.clone()));
            change.set.extend((!new.is_empty()).then(|| path.clone()));
        }
        path.pop();
    }
}

/// Whether `path` is the field `dotted`, such as `metadata.labels`, or lies inside it.
pub fn is_within(path: &Path, dotted: &str) -> bool {
    let mut steps = path.iter();
    dotted.split('.').all(|name| steps.next().and_then(|it| it.strip_prefix("f:")) == Some(name))
}

pub fn describe(path: &Path) -> String {
    let step = |step: &String| match step.split_once(':') {
        Some(("f", name)) => format!(".{name}"),
        _ => format!("[{}]", step.get(2..).unwrap_or_default()),
    };
    path.iter().map(step).collect()
}
