//! Finds the kind that a request is about.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value, json};

use super::built_in::{self, is_built_in_group};
use super::kind::{Kind, KindId, Origin, Trait};
use crate::testing::json::{at, items, text};
use crate::testing::refusal::Refusal;
use crate::testing::request::{Request, Verb};

pub(in crate::testing) struct Kinds {
    /// The versions of each kind.
    served: BTreeMap<KindId, Vec<Arc<Kind>>>,
    /// The kinds that have or have had a definition. Nothing is assumed about them.
    defined: BTreeSet<KindId>,
    /// The group through which Events were first used.
    events: Option<String>,
}

impl Kinds {
    pub fn new() -> Self {
        let served = built_in::all().iter().map(|kind| (kind.id.clone(), vec![kind.clone()]));
        Self { served: served.collect(), defined: BTreeSet::new(), events: None }
    }

    /// Every version of every kind whose name is known.
    pub fn all(&self) -> impl Iterator<Item = &Kind> {
        self.served.values().flatten().map(|kind| &**kind).filter(|kind| !kind.name.is_empty())
    }

    pub fn any_version(&self, id: &KindId) -> Option<&Kind> {
        self.served.get(id)?.first().map(|kind| &**kind)
    }

    pub fn named(&self, api_version: &str, name: &str) -> Option<&Kind> {
        self.all().find(|kind| kind.name == name && kind.api_version() == api_version)
    }

    pub fn definitions(&self) -> &Kind {
        self.all().find(|kind| kind.id.is_definition()).expect("it is built in")
    }

    pub fn is_terminating(&self, id: &KindId) -> bool {
        self.any_version(id).is_some_and(|kind| kind.has(Trait::Terminating))
    }

    pub fn install(&mut self, definition: &Value) {
        let (id, spec) = (KindId::defined_by(definition), &definition["spec"]);
        let served = items(&spec["versions"]).iter().filter(|version| version["served"] == true);
        let versions = served.map(|version| {
            let traits = [
                (Trait::Global, spec["scope"] == "Cluster"),
                (Trait::Status, !at(version, "subresources.status").is_null()),
                (Trait::Terminating, !at(definition, "metadata.deletionTimestamp").is_null()),
            ];
            let traits = traits.into_iter().filter_map(|(it, applies)| applies.then_some(it));
            let selectable = items(&version["selectableFields"]).iter();
            let selectable = selectable.map(|it| text(&it["jsonPath"]).trim_start_matches('.'));
            let names = &spec["names"];
            Arc::new(Kind {
                singular: text(&names["singular"]).to_owned(),
                short_names: items(&names["shortNames"]).iter().map(|it| text(it).into()).collect(),
                selectable: selectable.map(|path| (path.to_owned(), String::new())).collect(),
                origin: Origin::Custom(at(version, "schema.openAPIV3Schema").clone()),
                ..custom(&id, text(&version["name"]), text(&names["kind"]), traits)
            })
        });
        self.served.insert(id.clone(), versions.collect());
        self.defined.insert(id);
    }

    pub fn uninstall(&mut self, id: &KindId) {
        self.served.remove(id);
    }

    /// Also checks that the kind has this path, and takes this verb there.
    pub fn resolve(&mut self, request: &Request, body: &Value) -> Result<Arc<Kind>, Refusal> {
        let id = KindId::new(&request.group, &request.resource);
        let mut versions = self.served.get(&id).into_iter().flatten();
        let known = versions.find(|kind| kind.version == request.version()).cloned();
        let not_found = |why: &str| {
            Refusal::new(
                404,
                format!("the server could not find the requested resource: {id} {why}"),
            )
        };
        let kind = match known {
            Some(kind) if !kind.name.is_empty() => kind,
            _ if is_built_in_group(&id.group) => {
                return Err(Refusal::unsupported(format!("{id} in version {}", request.version())));
            }
            _ if self.defined.contains(&id) => {
                return Err(not_found("is not installed in this version"));
            }
            _ => self.assume(&id, request, body),
        };

        match (&request.namespace, kind.is_namespaced(), request.verb) {
            (Some(_), false, _) => return Err(not_found("has no namespaces")),
            (None, true, Verb::Create | Verb::DeleteCollection) if kind.is_built_in() => {
                return Err(Refusal::new(405, format!("this request for {id} needs a namespace")));
            }
            (None, true, verb) if !matches!(verb, Verb::List | Verb::Watch) => {
                return Err(not_found("is in namespaces, and the path names none"));
            }
            (.., Verb::DeleteCollection) if kind.is("Namespace") => {
                return Err(Refusal::new(405, "namespaces are deleted one by one"));
            }
            _ => {}
        }
        match request.subresource.as_deref() {
            Some("status") if !kind.has(Trait::Status) => return Err(not_found("has no status")),
            Some("status") if request.verb == Verb::Create => {
                return Err(Refusal::new(405, "a status cannot be created"));
            }
            None | Some("status") => {}
            Some(other) => return Err(Refusal::unsupported(format!("the subresource {other}"))),
        }
        // To Kubernetes, the two are views of the same objects.
        if kind.is("Event") && *self.events.get_or_insert_with(|| id.group.clone()) != id.group {
            return Err(Refusal::unsupported("Events through both of their API groups"));
        }
        Ok(kind)
    }

    fn assume(&mut self, id: &KindId, request: &Request, body: &Value) -> Arc<Kind> {
        let earlier = self.any_version(id);
        let is_global = match earlier {
            Some(kind) => !kind.is_namespaced(),
            None => request.namespace.is_none() && at(body, "metadata.namespace").is_null(),
        };
        let name = earlier.map(|kind| &*kind.name).filter(|name| !name.is_empty());
        let sent = matches!(request.verb, Verb::Create | Verb::Patch).then(|| text(&body["kind"]));
        let traits = [Trait::Status].into_iter().chain(is_global.then_some(Trait::Global));
        let kind = Arc::new(custom(id, request.version(), name.or(sent).unwrap_or(""), traits));
        // A read with no namespace may be one of all namespaces, so it tells nothing.
        if !kind.name.is_empty() || request.namespace.is_some() {
            let versions = self.served.entry(id.clone()).or_default();
            versions.retain(|other| !other.name.is_empty());
            versions.push(kind.clone());
        }
        kind
    }
}

fn custom(id: &KindId, version: &str, name: &str, traits: impl Iterator<Item = Trait>) -> Kind {
    Kind {
        id: id.clone(),
        version: version.to_owned(),
        name: name.to_owned(),
        singular: name.to_lowercase(),
        short_names: Vec::new(),
        traits: traits
            .chain([Trait::Generation, Trait::NeedsVersion, Trait::AnyFinalizer])
            .collect(),
        selectable: Vec::new(),
        origin: Origin::Custom(json!({"x-kubernetes-preserve-unknown-fields": true})),
    }
}
