//! The controllers inside kube-apiserver that establish a CustomResourceDefinition, and that delete
//! its objects when it is deleted.

use serde_json::{Value, json};

use super::json::{items, set};
use super::kinds::{CLEANUP_FINALIZER, KindId, Kinds};
use super::storage::{Storage, Write};
use super::verbs::{DeleteOptions, Target, is_terminating};

pub(super) fn observe(storage: &mut Storage, kinds: &mut Kinds, kind: &KindId, write: &Write) {
    if !kind.is_definition() {
        if write.deleted && kinds.is_terminating(kind) {
            finish_deleting(storage, kinds, kind);
        }
        return;
    }
    let defined = KindId::defined_by(&write.after.value);
    let Some(current) = storage.get(kind, &write.key) else {
        kinds.uninstall(&defined);
        let collection = storage.of(&defined);
        collection.uninstalls += 1;
        return collection.written.notify_waiters();
    };
    kinds.install(&current.value);
    if !is_terminating(&current.value) {
        let established = established(&current.value, &storage.timestamp());
        if established != current.value {
            storage.commit(kind, &write.key, established, Vec::new(), false);
        }
    } else if let Some(custom) = kinds.any_version(&defined) {
        for key in Vec::from_iter(storage.of(&defined).objects.keys().cloned()) {
            _ = Target::new(storage, custom, key).delete(&DeleteOptions::default());
        }
        finish_deleting(storage, kinds, &defined);
    }
}

fn established(definition: &Value, now: &Value) -> Value {
    let mut definition = definition.clone();
    let names = definition["spec"]["names"].clone();
    set(&mut definition, "status.acceptedNames", names);
    if items(&definition["status"]["conditions"]).is_empty() {
        let condition = |name: &str, reason: &str, message: &str| {
            json!({
                "type": name, "status": "True", "lastTransitionTime": now,
                "reason": reason, "message": message,
            })
        };
        definition["status"]["conditions"] = json!([
            condition("NamesAccepted", "NoConflicts", "no conflicts found"),
            condition(
                "Established",
                "InitialNamesAccepted",
                "the initial names have been accepted"
            ),
        ]);
    }
    definition
}

/// A definition goes with the last of its objects.
fn finish_deleting(storage: &mut Storage, kinds: &Kinds, defined: &KindId) {
    if storage.of(defined).objects.is_empty() {
        let key = (String::new(), defined.to_string());
        Target::new(storage, kinds.definitions(), key).remove_finalizer(CLEANUP_FINALIZER);
    }
}
