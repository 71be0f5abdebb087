//! The format of `metadata.managedFields`.

use serde_json::{Value, json};

use super::set::{FieldSet, Path};
use crate::testing::json::{entries, items, set, text};

pub struct Entry {
    pub manager: String,
    pub is_apply: bool,
    pub api_version: String,
    pub subresource: String,
    pub time: Value,
    pub fields: FieldSet,
}

impl Entry {
    /// An updater has an entry for each version of the API, and an applier one for all.
    pub fn is_by_same_writer(&self, other: &Self) -> bool {
        (&self.manager, self.is_apply, &self.subresource)
            == (&other.manager, other.is_apply, &other.subresource)
            && (self.is_apply || self.api_version == other.api_version)
    }
}

/// `None` if it is not valid.
pub fn read(record: &Value) -> Option<Vec<Entry>> {
    let read_entry = |entry: &Value| {
        let mut fields = FieldSet::new();
        read_fields(&entry["fieldsV1"], &mut Path::new(), &mut fields);
        (entry["fieldsType"] == "FieldsV1").then_some(Entry {
            manager: text(&entry["manager"]).to_owned(),
            is_apply: ["Update", "Apply"].iter().position(|it| entry["operation"] == *it)? == 1,
            api_version: entry["apiVersion"].as_str()?.to_owned(),
            subresource: text(&entry["subresource"]).to_owned(),
            time: entry["time"].clone(),
            fields,
        })
    };
    items(record).iter().map(read_entry).collect()
}

/// A node is in the set if it has no children, or the child `.`.
fn read_fields(node: &Value, path: &mut Path, fields: &mut FieldSet) {
    for (step, child) in entries(node).filter(|(step, _)| *step != ".") {
        path.push(step.clone());
        if child.get(".").is_some() || entries(child).next().is_none() {
            fields.insert(path.clone());
        }
        read_fields(child, path, fields);
        path.pop();
    }
}

/// Null if nobody owns anything.
pub fn write(mut record: Vec<Entry>) -> Value {
    fn rank(it: &Entry) -> impl Ord {
        (!it.is_apply, text(&it.time), &it.manager, &it.api_version, &it.subresource)
    }
    record.retain(|entry| !entry.fields.is_empty());
    record.sort_by(|a, b| rank(a).cmp(&rank(b)));
    if record.is_empty() { Value::Null } else { record.into_iter().map(write_entry).collect() }
}

fn write_entry(entry: Entry) -> Value {
    let mut tree = json!({});
    // In reverse order, a node comes after its children.
    for path in entry.fields.iter().rev() {
        match path.iter().fold(&mut tree, |node, step| &mut node[step]) {
            leaf @ Value::Null => *leaf = json!({}),
            branch => branch["."] = json!({}),
        }
    }
    let mut written = json!({
        "manager": entry.manager,
        "operation": if entry.is_apply { "Apply" } else { "Update" },
        "apiVersion": entry.api_version,
        "fieldsType": "FieldsV1",
    });
    written["fieldsV1"] = tree;
    set(&mut written, "time", entry.time);
    set(&mut written, "subresource", json!(Some(entry.subresource).filter(|it| !it.is_empty())));
    written
}
