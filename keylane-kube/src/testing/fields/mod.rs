//! Who owns which field of an object, and server-side apply.
//!
//! The record is the object's own `metadata.managedFields`, so a client can read it and reset it.
//! An update takes over the fields that it changes. An apply owns exactly the fields that it
//! states: it conflicts if it changes another manager's, and a field that it no longer states goes
//! unless another manager owns it too.

mod merge;
mod record;
mod set;
mod shape;

use serde_json::{Value, json};

use self::record::Entry;
use self::set::{Change, FieldSet};
pub(super) use self::shape::Shape;
use super::json::{copy, entries, items, set, take};
use super::kinds::Kind;
use super::refusal::Refusal;

/// Beyond so many, kube-apiserver merges the oldest.
const MAX_UPDATERS: usize = 10;

/// Who writes.
pub(super) struct Writer<'a> {
    pub kind: &'a Kind,
    pub manager: &'a str,
    pub is_status: bool,
    pub now: Value,
}

impl Writer<'_> {
    /// Records a create or an update in `object`.
    pub fn track(&self, live: Option<&Value>, object: &mut Value) -> Result<(), Refusal> {
        let sent = take(object, "metadata.managedFields");
        let stored = || live.and_then(|it| record::read(&it["metadata"]["managedFields"]));
        let mut record = match &sent {
            _ if self.is_status => stored(),
            Value::Array(all) if all.is_empty() || *all == [json!({})] => None,
            sent => record::read(sent).filter(|it| !it.is_empty()).or_else(stored),
        }
        .unwrap_or_default();
        // An object that has no record gets one only with its next apply.
        if live.is_none() || !record.is_empty() {
            self.update(&mut record, self.manager, live, object);
        }
        if record.iter().filter(|entry| !entry.is_apply).count() > MAX_UPDATERS {
            return Err(Refusal::unsupported(format!("over {MAX_UPDATERS} updaters of an object")));
        }
        set(object, "metadata.managedFields", record::write(record));
        Ok(())
    }

    fn update(&self, record: &mut Vec<Entry>, manager: &str, live: Option<&Value>, object: &Value) {
        let change = match live {
            Some(live) => self.change(live, object),
            None => self.change(&self.kind.blank(object), object),
        };
        take_over(record, &change);
        if !change.set.is_empty() {
            let mut ours = self.take_entry(record, manager, false);
            ours.fields.extend(change.set);
            record.push(Entry { time: self.now.clone(), ..ours });
        }
    }

    /// The object that an apply makes of `live`.
    pub fn apply(
        &self,
        live: Option<&Value>,
        applied: &Value,
        force: bool,
    ) -> Result<Value, Refusal> {
        let shape = Shape::of(self.kind);
        let mut old = self.kind.typed(live.cloned().unwrap_or_else(|| json!({"metadata": {}})));
        let mut record =
            record::read(&take(&mut old, "metadata.managedFields")).unwrap_or_default();
        if record.is_empty() && live.is_some() {
            self.update(&mut record, "before-first-apply", None, &old);
        }
        let mut ours = self.take_entry(&mut record, self.manager, true);
        let before = std::mem::replace(&mut ours.fields, self.ownable(set::stated(shape, applied)));

        let mut object = merge::merge(shape, &old, applied);
        let owned = record.iter().chain([&ours]).flat_map(|entry| &entry.fields);
        merge::remove_unowned(shape, &mut object, &before, &owned.cloned().collect());
        let change = self.change(&old, &object);
        let mut conflicts = record.iter().flat_map(|entry| {
            let fields = entry.fields.intersection(&change.set);
            fields.map(|path| format!("conflict with {:?}: {}", entry.manager, set::describe(path)))
        });
        if let (false, Some(conflict)) = (force, conflicts.next()) {
            return Err(Refusal::new(409, format!("Apply failed with a {conflict}")));
        }
        take_over(&mut record, &change);
        if object != old {
            ours.time = self.now.clone();
        }
        record.push(ours);
        set(&mut object, "metadata.managedFields", record::write(record));
        Ok(object)
    }

    /// A write that would change nothing but the times in the record is no write.
    pub fn keep_times_if_unchanged(old: &Value, object: &mut Value) {
        let [before, after] = [old, &*object].map(|it| &it["metadata"]["managedFields"]);
        let same_but_for = |a: &Value, b: &Value, field: &str| {
            let others = |it| entries(it).filter(|(name, _)| *name != field);
            others(a).eq(others(b))
        };
        if same_but_for(old, object, "metadata")
            && same_but_for(&old["metadata"], &object["metadata"], "managedFields")
            && items(before).len() == items(after).len()
            && items(before).iter().zip(items(after)).all(|(a, b)| same_but_for(a, b, "time"))
        {
            copy(old, object, &["metadata.managedFields"]);
        }
    }

    fn take_entry(&self, record: &mut Vec<Entry>, manager: &str, is_apply: bool) -> Entry {
        let new = Entry {
            manager: manager.to_owned(),
            is_apply,
            api_version: self.kind.api_version(),
            subresource: if self.is_status { "status" } else { "" }.to_owned(),
            time: Value::Null,
            fields: FieldSet::new(),
        };
        match record.iter().position(|entry| entry.is_by_same_writer(&new)) {
            Some(index) => Entry { api_version: new.api_version, ..record.remove(index) },
            None => new,
        }
    }

    fn change(&self, old: &Value, new: &Value) -> Change {
        let Change { set, removed } = set::compare(Shape::of(self.kind), old, new);
        Change { set: self.ownable(set), removed: self.ownable(removed) }
    }

    /// Leaves out what nobody owns, and what this write cannot change.
    fn ownable(&self, mut fields: FieldSet) -> FieldSet {
        const UNOWNED: [&str; 10] = [
            "apiVersion",
            "kind",
            "metadata.name",
            "metadata.namespace",
            "metadata.uid",
            "metadata.generation",
            "metadata.resourceVersion",
            "metadata.creationTimestamp",
            "metadata.managedFields",
            "metadata.selfLink",
        ];
        let ignored = UNOWNED.iter().chain(self.kind.reset_fields(self.is_status));
        fields.retain(|path| {
            *path != ["f:metadata"] && !ignored.clone().any(|it| set::is_within(path, it))
        });
        fields
    }
}

fn take_over(record: &mut [Entry], change: &Change) {
    for entry in record {
        entry.fields.retain(|path| !change.set.contains(path) && !change.removed.contains(path));
    }
}
