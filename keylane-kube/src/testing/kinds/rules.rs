//! The steps by which a kind turns an object that is sent into the one that is stored.
//!
//! They come in this order: `check_type`, `parse`, `normalize`, then `prepare_create` or
//! `prepare_update`, and `check`.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use super::built_in::{checks, defaults, encoding, lifecycle};
use super::kind::{Kind, Origin, Trait};
use super::{metadata, schema};
use crate::testing::json::{at, copy, entries, set, take, text};
use crate::testing::refusal::Refusal;

impl Kind {
    /// A built-in kind takes an object that does not state its type, and a custom kind does not.
    pub fn check_type(&self, sent: &Value, code: u16) -> Result<(), Refusal> {
        let (api_version, name) = (self.api_version(), &self.name);
        let [sent_version, sent_name] = ["apiVersion", "kind"].map(|field| text(&sent[field]));
        let fits =
            |sent: &str, own: &str| if sent.is_empty() { self.is_built_in() } else { sent == own };
        let code = match (fits(sent_version, &api_version), fits(sent_name, name)) {
            (true, true) => return Ok(()),
            (true, false) if !self.is_built_in() && !sent_name.is_empty() => 422,
            _ => code,
        };
        Err(Refusal::new(code, format!("the object's type has to be {api_version} {name}")))
    }

    /// Drops the fields that the kind does not have.
    pub fn parse(&self, mut sent: Value) -> Result<Value, String> {
        match &self.origin {
            Origin::BuiltIn(through_type) => {
                encoding::quantities_as_text(&mut sent);
                through_type(&self.typed(sent)).map_err(|error| error.to_string())
            }
            Origin::Custom(schema) => {
                let metadata = take(&mut sent, "metadata");
                let metadata = encoding::through::<Option<ObjectMeta>>(&metadata);
                schema::prune(schema, &mut sent, true);
                set(&mut sent, "metadata", metadata.map_err(|error| format!("metadata: {error}"))?);
                Ok(sent)
            }
        }
    }

    /// Drops the type and what Kubernetes does not tell from an absent field, and fills in
    /// defaults.
    pub fn normalize(&self, object: &mut Value) -> Result<(), Refusal> {
        copy(&Value::Null, object, &["apiVersion", "kind", "metadata.selfLink"]);
        if object["metadata"].is_null() {
            object["metadata"] = json!({});
        }
        encoding::canonicalize(if self.is_built_in() { object } else { &mut object["metadata"] })?;
        self.fill_defaults(object);
        Ok(())
    }

    fn fill_defaults(&self, object: &mut Value) {
        match self.schema() {
            Some(schema) => schema::fill_defaults(schema, object),
            None => defaults::fill(&self.name, object),
        }
    }

    /// What there is of `object` before anybody has set a field.
    pub fn blank(&self, object: &Value) -> Value {
        if self.is_built_in() { encoding::blank(object, false) } else { json!({"metadata": {}}) }
    }

    /// The fields that a write to the object, or to its status, leaves as they are.
    pub fn reset_fields(&self, is_status: bool) -> &'static [&'static str] {
        match is_status {
            false if self.has(Trait::Status) => &["status"],
            false => &[],
            true if self.is("Deployment") => &["spec", "metadata.labels"],
            true if self.is("Pod") => &["spec", "metadata.ownerReferences"],
            true => &["spec"],
        }
    }

    /// `serial` is a number that no other object has.
    pub fn prepare_create(&self, object: &mut Value, serial: u64) -> Result<(), Refusal> {
        // A kubelet registers its Node with the status.
        if !self.is("Node") {
            copy(&Value::Null, object, self.reset_fields(false));
        }
        if self.has(Trait::Generation) {
            object["metadata"]["generation"] = 1.into();
        }
        if self.is_built_in() {
            lifecycle::on_create(&self.name, object, serial)?;
        }
        self.fill_defaults(object);
        Ok(())
    }

    pub fn prepare_update(
        &self,
        old: &Value,
        sent: Value,
        is_status: bool,
    ) -> Result<Value, Refusal> {
        let mut object;
        if is_status && !self.is_built_in() {
            object = old.clone();
            copy(&sent, &mut object, &["status", "metadata.managedFields"]);
        } else {
            object = sent;
            copy(old, &mut object, self.reset_fields(is_status));
        }
        metadata::inherit(&old["metadata"], &mut object["metadata"]);
        if self.is_built_in() {
            lifecycle::on_update(&self.name, old, &mut object, is_status)?;
        }
        self.fill_defaults(&mut object);
        if self.has(Trait::Generation) && !is_status && self.is_new_generation(old, &object) {
            let generation = old["metadata"]["generation"].as_i64().unwrap_or(0);
            object["metadata"]["generation"] = (generation + 1).into();
        }
        Ok(object)
    }

    fn is_new_generation(&self, old: &Value, new: &Value) -> bool {
        let differs = |path| at(old, path) != at(new, path);
        let mut fields = entries(old).chain(entries(new)).map(|(name, _)| name);
        fields.any(|name| {
            name != "metadata"
                && old.get(name) != new.get(name)
                && !(name == "status" && self.has(Trait::Status))
        }) || self.is("Deployment") && differs("metadata.annotations")
            || self.is("EndpointSlice") && differs("metadata.labels")
    }

    pub fn check(&self, object: &Value, old: Option<&Value>) -> Result<(), Refusal> {
        let checked = metadata::check(self, &object["metadata"], old.map(|it| &it["metadata"]));
        let checked = checked.and_then(|()| match self.schema() {
            Some(schema) => schema::check(schema, object, old, ""),
            None => checks::check(self, object, old),
        });
        checked.map_err(|refusal| match refusal.code {
            422 => {
                let (kind, name) = (&self.name, text(&object["metadata"]["name"]));
                Refusal::new(422, format!("{kind} {name:?} is invalid: {}", refusal.message))
            }
            _ => refusal,
        })
    }

    /// The metadata, as a request for that alone gets it.
    pub fn partial_metadata(&self, object: &Value) -> Value {
        let mut metadata = object["metadata"].clone();
        if let (true, Some(Value::Object(all))) =
            (self.is("DaemonSet"), metadata.get_mut("annotations"))
        {
            all.remove(defaults::TEMPLATE_GENERATION);
            if all.is_empty() {
                take(&mut metadata, "annotations");
            }
        }
        metadata
    }

    /// What a field counts as when it is absent, if a selector may name it.
    pub fn selectable(&self, field: &str) -> Result<&str, Refusal> {
        let lacks_namespace =
            self.is("Node") || self.is("Namespace") || !self.is_built_in() && !self.is_namespaced();
        match self.selectable.iter().find(|(path, _)| path == field) {
            Some((_, absent)) => Ok(absent),
            None if field == "metadata.name"
                || field == "metadata.namespace" && !lacks_namespace =>
            {
                Ok("")
            }
            None if matches!(
                (&*self.name, field),
                ("Event", "source") | ("Job", "status.successful") | ("Pod", "spec.host")
            ) =>
            {
                Err(Refusal::unsupported(format!("selecting by {field}")))
            }
            None => Err(Refusal::new(400, format!("field label not supported: {field}"))),
        }
    }
}
