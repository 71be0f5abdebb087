//! What two runs have to agree on: the objects, none of which may have been created more often.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

use super::point::{full_name, is_ignored};
use crate::panics::one_line;
use crate::testing::storage::{Storage, Write};

/// A resource and a JSON pointer, in which `*` stands for any key or index.
pub type Mask = (String, String);

/// What depends on the order of the writes, whatever the operator does.
const VOLATILE: [(&str, &str); 7] = [
    ("*", "/metadata/generation"),
    ("*", "/metadata/managedFields"),
    ("services", "/spec/clusterIP"),
    ("services", "/spec/clusterIPs"),
    ("services", "/spec/healthCheckNodePort"),
    ("services", "/spec/ports/*/nodePort"),
    ("customresourcedefinitions", "/status"),
];

/// The lists that are sets.
const UNORDERED: [&str; 3] = ["conditions", "finalizers", "ownerReferences"];

/// How many letters the server adds to a `generateName`.
const SUFFIX: usize = 5;

static TIME: LazyLock<Regex> = LazyLock::new(|| {
    let pattern =
        "[0-9]{4}(-[0-9]{2}){2}[T ]([0-9]{2}:){2}[0-9]{2}(\\.[0-9]+)?(Z| UTC| ?[+-][0-9:]{4,5})?";
    Regex::new(pattern).expect("it is valid")
});
/// Versions begin here, so that one is known wherever an operator has copied it.
pub const FIRST_REVISION: u64 = 990_990_000_000;

static VERSION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("990990[0-9]{6}").expect("it is valid"));
static UID: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}").expect("it is valid"));

pub struct Snapshot {
    pub revision: u64,
    /// By resource and name. The objects of one `generateName` share a name.
    objects: BTreeMap<String, Objects>,
}

#[derive(Default)]
struct Objects {
    created: usize,
    deleted: usize,
    live: Vec<Value>,
}

impl Snapshot {
    pub fn take(storage: &Storage, masks: &[Mask]) -> Self {
        let (names, mut all) = (Names::of(storage), BTreeMap::<_, Objects>::new());
        for (kind, collection) in &storage.collections {
            let resource = &kind.plural;
            if !counts(resource, masks) {
                continue;
            }
            let name = |(namespace, name): &(String, String)| {
                names.replace(&format!("{resource} {}", full_name(Some(namespace), name)))
            };
            for write in collection.log.iter().filter(|it| it.before.is_none() || it.deleted) {
                let objects = all.entry(name(&write.key)).or_default();
                *if write.deleted { &mut objects.deleted } else { &mut objects.created } += 1;
            }
            for (key, version) in &collection.objects {
                let object = masked(resource, &version.value, masks, &|text| names.replace(text));
                all.entry(name(key)).or_default().live.push(object);
            }
        }
        all.values_mut().for_each(|it| it.live.sort_by_cached_key(Value::to_string));
        Self { revision: storage.revision, objects: all }
    }

    /// One line for each way in which this differs from `expected`.
    pub fn differences(&self, expected: &Self) -> Vec<String> {
        let (none, mut lines) = (Objects::default(), Vec::new());
        for name in BTreeSet::from_iter(self.objects.keys().chain(expected.objects.keys())) {
            let [is, was] = [self, expected].map(|it| it.objects.get(name).unwrap_or(&none));
            // An operator that has missed a state of the user's has rightly not built it.
            if is.created <= was.created && is.live.len() == was.live.len() {
                for (is, was) in is.live.iter().zip(&was.live) {
                    compare(is, was, &format!("{name}: "), &mut lines);
                }
            } else {
                let [is, was] = [is, was]
                    .map(|it| format!("{} created and {} deleted", it.created, it.deleted));
                lines.push(format!("{name}: {is}, in place of {was}"));
            }
        }
        lines
    }
}

/// Whether a write has changed anything that counts.
pub fn is_significant(resource: &str, write: &Write, masks: &[Mask]) -> bool {
    let masked = |value| masked(resource, value, masks, &str::to_owned);
    let before = write.before.as_ref().filter(|_| !write.deleted);
    counts(resource, masks)
        && before.is_none_or(|it| masked(&it.value) != masked(&write.after.value))
}

fn counts(resource: &str, masks: &[Mask]) -> bool {
    !is_ignored(resource) && !masks.iter().any(|it| it.0 == resource && it.1.is_empty())
}

fn masked(
    resource: &str,
    object: &Value,
    masks: &[Mask],
    replace: &dyn Fn(&str) -> String,
) -> Value {
    let mut object = object.clone();
    for (of, pointer) in masks.iter().map(|it| (&*it.0, &*it.1)).chain(VOLATILE) {
        if of == resource || of == "*" {
            remove(&mut object, &Vec::from_iter(pointer.split('/').skip(1)));
        }
    }
    normalize(&mut object, &|text| {
        replace(&VERSION.replace_all(&TIME.replace_all(text, "<a time>"), "<a version>"))
    });
    object
}

fn remove(value: &mut Value, pointer: &[&str]) {
    let [first, rest @ ..] = pointer else { return *value = Value::Null };
    let wanted = first.replace("~1", "/").replace("~0", "~");
    let is_wanted = |key: &str| wanted == "*" || key == wanted;
    match value {
        Value::Object(fields) => {
            fields.iter_mut().filter(|it| is_wanted(it.0)).for_each(|it| remove(it.1, rest));
        }
        Value::Array(items) => {
            let items = items.iter_mut().enumerate().filter(|it| is_wanted(&it.0.to_string()));
            items.for_each(|it| remove(it.1, rest));
        }
        _ => {}
    }
}

/// Drops generations, and the fields that are empty, which a writer may as well leave out.
fn normalize(value: &mut Value, replace: &dyn Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = replace(text),
        Value::Array(items) => items.iter_mut().for_each(|item| normalize(item, replace)),
        Value::Object(fields) => {
            for (key, mut field) in std::mem::take(fields) {
                normalize(&mut field, replace);
                if let Some(set) = field.as_array_mut().filter(|_| UNORDERED.contains(&&*key)) {
                    set.sort_by_cached_key(Value::to_string);
                }

                let is_empty = field.is_null()
                    || field.as_array().is_some_and(Vec::is_empty)
                    || field.as_object().is_some_and(|it| it.is_empty());
                if key != "observedGeneration" && !is_empty {
                    fields.insert(replace(&key), field);
                }
            }
        }
        _ => {}
    }
}

fn compare(is: &Value, was: &Value, path: &str, lines: &mut Vec<String>) {
    let keys = |value: &Value| {
        Vec::from_iter(value.as_object().into_iter().flat_map(|it| it.keys().cloned()))
    };
    match (is, was) {
        _ if is == was => {}
        (Value::Object(_) | Value::Null, Value::Object(_) | Value::Null) => {
            for key in BTreeSet::from_iter([keys(is), keys(was)].concat()) {
                let step = key.replace('~', "~0").replace('/', "~1");
                compare(&is[&key], &was[&key], &format!("{path}/{step}"), lines);
            }
        }
        (Value::Array(is), Value::Array(was)) if is.len() == was.len() => {
            for (index, (is, was)) in is.iter().zip(was).enumerate() {
                compare(is, was, &format!("{path}/{index}"), lines);
            }
        }
        _ => {
            let show = |it: &Value| {
                if it.is_null() { "nothing".into() } else { one_line(&it.to_string()) }
            };
            lines.push(format!("{} is {}, in place of {}", one_line(path), show(is), show(was)));
        }
    }
}

/// The names and the UIDs that the server has made up.
#[derive(Default)]
struct Names {
    /// By their suffix, which no two share.
    generated: HashMap<String, String>,
    deleted_uids: HashSet<String>,
}

impl Names {
    fn of(storage: &Storage) -> Self {
        let mut names = Self::default();
        for write in storage.collections.values().flat_map(|collection| &collection.log) {
            let (metadata, name) = (&write.after.value["metadata"], &write.key.1);
            if write.deleted {
                names.deleted_uids.extend(metadata["uid"].as_str().map(str::to_owned));
            } else if write.before.is_none()
                && let Some((start, suffix)) =
                    name.split_at_checked(name.len().saturating_sub(SUFFIX))
                && metadata["generateName"].as_str().is_some_and(|it| it.starts_with(start))
            {
                names.generated.insert(suffix.to_owned(), start.to_owned());
            }
        }
        names
    }

    /// A reference to an object that is gone stays apart from one to its successor.
    fn replace(&self, text: &str) -> String {
        let uid = |found: &Captures<'_>| match self.deleted_uids.contains(&found[0]) {
            true => "<the UID of a deleted object>",
            false => "<a UID>",
        };
        let text = UID.replace_all(text, uid);
        let mut replaced = text.to_string();
        for start in (0..text.len()).filter(|_| !self.generated.is_empty()) {
            let prefix = text.get(start..start + SUFFIX).and_then(|it| self.generated.get(it));
            if prefix.is_some_and(|prefix| text[..start].ends_with(prefix)) {
                replaced.replace_range(start..start + SUFFIX, &"*".repeat(SUFFIX));
            }
        }
        replaced
    }
}
