//! Creates and updates. A patch ends in one of the two.

use std::sync::Arc;

use serde_json::{Value, json};

use super::target::{Outcome, Target, is_terminating, uncommitted};
use crate::testing::fields::Writer;
use crate::testing::json::{at, copy, dropped_field, entries, set, take, text};
use crate::testing::kinds::{KindId, Trait};
use crate::testing::refusal::{Refusal, require};
use crate::testing::storage::Version;

/// etcd's default limit.
const MAX_OBJECT_BYTES: usize = 1536 * 1024;

impl Target<'_> {
    pub(super) fn post(&mut self, body: Value) -> Result<Outcome, Refusal> {
        let shares_labels = self.shares_labels(&body);
        let mut object = self.decode(body, 400)?;
        self.check_namespace(&mut object)?;
        let metadata = &mut object["metadata"];
        copy(&Value::Null, metadata, &["deletionTimestamp", "deletionGracePeriodSeconds"]);
        self.writer().track(None, &mut object)?;
        if shares_labels {
            take(&mut object, "metadata.labels");
        }
        self.create(object)
    }

    pub(super) fn put(&mut self, body: Value) -> Result<Outcome, Refusal> {
        let mut object = self.decode(body, 400)?;
        self.check_address(&mut object)?;
        let current = self.current_or_none(self.kind.has(Trait::CreatesOnUpdate))?;
        let (uid, live) = (&object["metadata"]["uid"], current.as_ref().map(|it| &it.value));
        if !uid.is_null() && live.is_none_or(|live| live["metadata"]["uid"] != *uid) {
            return Err(self.conflict("uid"));
        }
        self.writer().track(live, &mut object)?;
        self.create_or_update(current, object)
    }

    /// `None` if the object is absent, and this request may create it.
    pub(super) fn current_or_none(
        &self,
        may_create: bool,
    ) -> Result<Option<Arc<Version>>, Refusal> {
        match self.current() {
            Err(_) if self.is_status && self.kind.has(Trait::CreatesOnUpdate) => {
                Err(Refusal::unsupported("creating an object through its status"))
            }
            Err(_) if may_create && !self.is_status => Ok(None),
            current => current.map(Some),
        }
    }

    /// A new Job with no labels shares its template's, and so gets those that are added there.
    pub(super) fn shares_labels(&self, sent: &Value) -> bool {
        let has_labels = entries(at(sent, "metadata.labels")).next().is_some();
        self.kind.is("Job") && at(sent, "metadata.name").is_string() && !has_labels
    }

    pub(super) fn writer(&self) -> Writer<'_> {
        let Self { kind, manager, is_status, .. } = *self;
        Writer { kind, manager, is_status, now: self.storage.timestamp() }
    }

    /// What the server makes of an object that it is sent. `code` refuses one that does not parse.
    pub(super) fn decode(&self, mut sent: Value, code: u16) -> Result<Value, Refusal> {
        self.kind.check_type(&sent, code)?;
        let managed = take(&mut sent, "metadata.managedFields");
        let original = self.is_strict.then(|| sent.clone());
        let mut object = self.kind.parse(sent).map_err(|fault| Refusal::new(code, fault))?;
        if let Some(field) = original.and_then(|sent| dropped_field(&sent, &object)) {
            return Err(Refusal::new(
                code,
                format!("strict decoding error: unknown field {field}"),
            ));
        }
        self.kind.normalize(&mut object)?;
        set(&mut object, "metadata.managedFields", managed);
        Ok(object)
    }

    fn check_namespace(&self, object: &mut Value) -> Result<(), Refusal> {
        let (sent, namespace) = (text(&object["metadata"]["namespace"]), &self.key.0);
        if !sent.is_empty() && !namespace.is_empty() && sent != namespace {
            let message =
                format!("the object's namespace is {sent:?}, and the path's {namespace:?}");
            return Err(Refusal::new(400, message));
        }
        set(object, "metadata.namespace", json!((!namespace.is_empty()).then_some(namespace)));
        Ok(())
    }

    pub(super) fn check_address(&self, object: &mut Value) -> Result<(), Refusal> {
        let (sent, name) = (text(&object["metadata"]["name"]), &self.key.1);
        if sent != name {
            let message = format!("the object's name is {sent:?}, and the path's {name:?}");
            return Err(Refusal::new(400, message));
        }
        self.check_namespace(object)
    }

    pub(super) fn create_or_update(
        &mut self,
        current: Option<Arc<Version>>,
        mut object: Value,
    ) -> Result<Outcome, Refusal> {
        match current {
            Some(current) => self.update(current, object).map(Outcome::Current),
            None => {
                take(&mut object, "metadata.resourceVersion");
                self.create(object)
            }
        }
    }

    fn create(&mut self, mut object: Value) -> Result<Outcome, Refusal> {
        self.admit()?;
        self.storage.creates += 1;
        let (serial, now) = (self.storage.creates, self.storage.timestamp());
        let metadata = &mut object["metadata"];
        if let (None, Some(prefix)) = (metadata.get("name"), metadata["generateName"].as_str()) {
            let prefix: String = prefix.chars().take(58).collect();
            metadata["name"] = format!("{prefix}{}", suffix(serial)).into();
        }
        self.key.1 = text(&metadata["name"]).to_owned();
        metadata["uid"] = format!("00000000-0000-0000-0000-{serial:012}").into();
        metadata["creationTimestamp"] = now;
        self.kind.prepare_create(&mut object, serial)?;
        self.kind.check(&object, None)?;

        if !matches!(text(&object["metadata"]["resourceVersion"]), "" | "0") && !self.is_dry_run {
            let message = "resourceVersion should not be set on objects to be created";
            return Err(Refusal::unclassified(message));
        }
        if self.current().is_ok() {
            let message = format!("{} {:?} already exists", self.kind.id, self.key.1);
            return Err(Refusal { reason: "AlreadyExists", ..Refusal::new(409, message) });
        }
        check_size(&object)?;
        self.residue.extend(self.kind.is("PersistentVolumeClaim").then_some("status.phase"));
        Ok(Outcome::Created(self.commit(object, false)))
    }

    /// Whether the kind and the namespace take a new object.
    fn admit(&mut self) -> Result<(), Refusal> {
        let (kind, namespace) = (&self.kind.id, &self.key.0);
        if self.kind.has(Trait::Terminating) {
            return Err(Refusal::new(403, format!("the definition of {kind} is being deleted")));
        }
        let found =
            self.storage.get(&KindId::new("", "namespaces"), &(String::new(), namespace.clone()));
        if found.is_some_and(|it| is_terminating(&it.value)) {
            return Err(Refusal::new(
                403,
                format!("the namespace {namespace} is being terminated"),
            ));
        }
        let quotas = &self.storage.of(&KindId::new("", "resourcequotas")).objects;
        let quotas = quotas.range((namespace.clone(), String::new())..);
        let quotas = quotas.take_while(|(key, _)| key.0 == *namespace);
        let mut limits = quotas.flat_map(|(_, quota)| entries(at(&quota.value, "spec.hard")));
        match limits.find(|(resource, _)| kind.counts_as(resource)) {
            Some((resource, _)) => Err(Refusal::unsupported(format!("a quota of {resource}"))),
            None => Ok(()),
        }
    }

    fn update(&mut self, current: Arc<Version>, sent: Value) -> Result<Arc<Version>, Refusal> {
        let old = &current.value;
        match text(&sent["metadata"]["resourceVersion"]) {
            "" | "0" => {
                let is_optional = !self.kind.has(Trait::NeedsVersion);
                require(
                    is_optional,
                    "metadata.resourceVersion",
                    "must be specified for an update",
                )?;
            }
            version => match version.parse::<u64>() {
                Ok(version) if version == current.revision => {}
                Ok(_) => return Err(self.conflict("resourceVersion")),
                Err(error) => {
                    return Err(Refusal::unclassified(format!("resourceVersion: {error}")));
                }
            },
        }
        let mut object = self.kind.prepare_update(old, sent, self.is_status)?;
        self.kind.check(&object, Some(old))?;
        if self.residue.is_empty() {
            Writer::keep_times_if_unchanged(old, &mut object);
        }

        let has_grace = old["metadata"]["deletionGracePeriodSeconds"].as_i64() > Some(0);
        if is_terminating(old) && !has_grace && !self.is_held(&object) {
            // The write that removes the last finalizer is never stored. Watches see the object go
            // as it was, and the reply has the version from before.
            self.commit(old.clone(), true);
            return Ok(uncommitted(object));
        }
        if object == *old && self.residue == current.residue {
            return Ok(current);
        }
        check_size(&object)?;
        Ok(self.commit(object, false))
    }
}

/// Five letters of those that Kubernetes draws from, which differ for the first 14 million serials.
fn suffix(serial: u64) -> String {
    const LETTERS: &[u8; 27] = b"2456789bcdfghjklmnpqrstvwxz";
    (0..5)
        .rev()
        .map(|place| char::from(LETTERS[(serial / 27_u64.pow(place) % 27) as usize]))
        .collect()
}

fn check_size(object: &Value) -> Result<(), Refusal> {
    fn bytes(value: &Value) -> usize {
        match value {
            Value::String(text) => text.len() + 3,
            Value::Array(items) => items.iter().map(bytes).sum(),
            Value::Object(fields) => {
                fields.iter().map(|(name, it)| name.len() + 3 + bytes(it)).sum()
            }
            _ => 2,
        }
    }
    if bytes(object) > MAX_OBJECT_BYTES {
        return Err(Refusal::unclassified("etcdserver: request is too large"));
    }
    Ok(())
}
