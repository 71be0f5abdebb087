//! The garbage collector, which deletes objects by their owner references, and lets go of a deleted
//! claim that no Pod uses.
//!
//! It keeps an index from each owner to its dependents. A write makes suspects of the object, of
//! its owners, and of its dependents if it is going, so the work grows with the writes and not with
//! the number of objects. A suspect is judged by the storage as it is then, not as the write left
//! it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde_json::Value;

use super::json::{items, items_mut, text};
use super::kinds::{KindId, Kinds};
use super::selector::Key;
use super::storage::{Storage, Write};
use super::verbs::{DeleteOptions, Propagation, Target, has_finalizer, is_terminating};

type Address = (KindId, Key);

const CLAIMS: &str = "persistentvolumeclaims";
const CLAIM_PROTECTION: &str = "kubernetes.io/pvc-protection";

#[derive(Default)]
pub(super) struct Collector {
    /// By UID.
    addresses: BTreeMap<String, Address>,
    /// By the UID of the owner, which may be gone.
    dependents: BTreeMap<String, BTreeSet<Address>>,
    suspects: VecDeque<Address>,
}

#[derive(PartialEq)]
enum Owner {
    Alive,
    /// It is being deleted in the foreground.
    Waiting,
    Gone,
}

impl Collector {
    pub fn start(storage: &mut Storage, kinds: &Kinds) -> Self {
        let mut collector = Self::default();
        for (kind, collection) in &storage.collections {
            for (key, version) in &collection.objects {
                collector.add(&(kind.clone(), key.clone()), &version.value);
            }
        }
        collector.collect(storage, kinds);
        collector
    }

    pub fn observe(&mut self, kind: &KindId, write: &Write) {
        let (address, object) = ((kind.clone(), write.key.clone()), &write.after.value);
        for reference in write.before.iter().flat_map(|before| references(&before.value)) {
            let owner = text(&reference["uid"]);
            self.dependents.get_mut(owner).map(|all| all.remove(&address));
            self.suspects.extend(self.addresses.get(owner).cloned());
        }
        if write.deleted || is_terminating(object) {
            self.suspects.extend(self.dependents_of(object));
        }
        if write.deleted && kind.plural == "pods" {
            let claim =
                |name: &str| (KindId::new("", CLAIMS), (write.key.0.clone(), name.to_owned()));
            self.suspects.extend(claims_of(object).map(claim));
        }
        if write.deleted {
            self.addresses.remove(uid(object));
        } else {
            self.add(&address, object);
        }
    }

    fn add(&mut self, address: &Address, object: &Value) {
        self.addresses.insert(uid(object).to_owned(), address.clone());
        for reference in references(object) {
            let owner = text(&reference["uid"]).to_owned();
            self.dependents.entry(owner).or_default().insert(address.clone());
        }
        self.suspects.push_back(address.clone());
    }

    /// Stops once it has written, so that the index takes the write in before the next suspect.
    pub fn collect(&mut self, storage: &mut Storage, kinds: &Kinds) {
        while storage.unseen.is_empty() {
            let Some(address) = self.suspects.pop_front() else { return };
            let Some(current) = storage.get(&address.0, &address.1) else { continue };
            if is_terminating(&current.value) {
                self.finalize(storage, kinds, &address, &current.value);
            } else {
                self.check_owners(storage, kinds, &address, &current.value);
            }
        }
    }

    fn dependents_of(&self, owner: &Value) -> Vec<Address> {
        self.dependents.get(uid(owner)).into_iter().flatten().cloned().collect()
    }

    fn finalize(&self, storage: &mut Storage, kinds: &Kinds, address: &Address, owner: &Value) {
        let is_ours = |reference: &Value| reference["uid"] == uid(owner);
        let blocks = |(kind, key): &Address| {
            let is_blocking = |it: &Value| is_ours(it) && it["blockOwnerDeletion"] == true;
            storage.get(kind, key).is_some_and(|it| references(&it.value).iter().any(is_blocking))
        };
        let finalizer = if has_finalizer(owner, Propagation::ORPHAN) {
            for dependent in self.dependents_of(owner) {
                remove_references(storage, kinds, &dependent, is_ours);
            }
            Propagation::ORPHAN
        } else if is_waiting(owner)
            && !self.dependents.get(uid(owner)).into_iter().flatten().any(blocks)
        {
            Propagation::FOREGROUND
        } else if has_finalizer(owner, CLAIM_PROTECTION) && !is_claim_in_use(storage, &address.1) {
            CLAIM_PROTECTION
        } else {
            return;
        };
        if let Some(mut target) = target(storage, kinds, address) {
            target.remove_finalizer(finalizer);
        }
    }

    fn check_owners(
        &self,
        storage: &mut Storage,
        kinds: &Kinds,
        address: &Address,
        object: &Value,
    ) {
        let look_up =
            |it| Some((text(Value::get(it, "uid")?), owner(storage, kinds, address, it)?));
        // An object with a reference that cannot be resolved is never collected.
        let Some(owners) = references(object).iter().map(look_up).collect::<Option<Vec<_>>>()
        else {
            return;
        };
        let any = |state: Owner| owners.iter().any(|(_, owner)| *owner == state);
        if !any(Owner::Waiting) && !any(Owner::Gone) {
            return;
        }
        if any(Owner::Alive) {
            let is_going = |it: &Value| !owners.contains(&(text(&it["uid"]), Owner::Alive));
            return remove_references(storage, kinds, address, is_going);
        }
        let dependents = self.dependents_of(object);
        let propagation = if any(Owner::Waiting) && !dependents.is_empty() {
            // Objects that own each other in a circle would wait for each other for ever.
            let waits = |(kind, key): &Address| {
                storage.get(kind, key).is_some_and(|it| is_waiting(&it.value))
            };
            if dependents.iter().any(waits) {
                edit(storage, kinds, address, |metadata| {
                    for reference in items_mut(metadata, "ownerReferences") {
                        if reference["blockOwnerDeletion"] == true {
                            reference["blockOwnerDeletion"] = false.into();
                        }
                    }
                });
            }
            Propagation::Foreground
        } else {
            Propagation::asked_by(object).unwrap_or(Propagation::Background)
        };
        let options = DeleteOptions { propagation_policy: Some(propagation), ..Default::default() };
        if let Some(mut target) = target(storage, kinds, address) {
            _ = target.delete(&options);
        }
    }
}

/// `None` if the kind is unknown, or if an object with no namespace names an owner that has one.
fn owner(storage: &Storage, kinds: &Kinds, (_, key): &Address, reference: &Value) -> Option<Owner> {
    let kind = kinds.named(text(&reference["apiVersion"]), text(&reference["kind"]))?;
    let namespace = match kind.is_namespaced() {
        true => Some(key.0.clone()).filter(|namespace| !namespace.is_empty())?,
        false => String::new(),
    };
    let found = storage.get(&kind.id, &(namespace, text(&reference["name"]).to_owned()));
    Some(match found.filter(|owner| reference["uid"] == uid(&owner.value)) {
        None => Owner::Gone,
        Some(owner) if is_waiting(&owner.value) => Owner::Waiting,
        Some(_) => Owner::Alive,
    })
}

fn target<'a>(storage: &'a mut Storage, kinds: &'a Kinds, address: &Address) -> Option<Target<'a>> {
    Some(Target::new(storage, kinds.any_version(&address.0)?, address.1.clone()))
}

fn edit(storage: &mut Storage, kinds: &Kinds, address: &Address, edit: impl FnOnce(&mut Value)) {
    if let Some(mut target) = target(storage, kinds, address) {
        target.edit_metadata(edit);
    }
}

fn remove_references(
    storage: &mut Storage,
    kinds: &Kinds,
    address: &Address,
    is_unwanted: impl Fn(&Value) -> bool,
) {
    edit(storage, kinds, address, |metadata| {
        let kept = items(&metadata["ownerReferences"]).iter().filter(|it| !is_unwanted(it));
        metadata["ownerReferences"] = kept.cloned().collect();
    });
}

fn claims_of(pod: &Value) -> impl Iterator<Item = &str> {
    items(&pod["spec"]["volumes"])
        .iter()
        .filter_map(|it| it["persistentVolumeClaim"]["claimName"].as_str())
}

fn is_claim_in_use(storage: &mut Storage, (namespace, name): &Key) -> bool {
    let mut pods = storage.of(&KindId::new("", "pods")).objects.iter();
    pods.any(|(key, pod)| key.0 == *namespace && claims_of(&pod.value).any(|it| it == name))
}

fn is_waiting(object: &Value) -> bool {
    is_terminating(object) && has_finalizer(object, Propagation::FOREGROUND)
}

fn uid(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

fn references(object: &Value) -> &[Value] {
    items(&object["metadata"]["ownerReferences"])
}
