//! For each kind, a valid object and some edits of it, which need not be valid.

use kube::Client;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::eventually;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    pub api_version: String,
    pub kind: String,
    pub plural: String,
    pub namespaced: bool,
    object: Value,
    /// Merge patches.
    pub edits: Vec<Value>,
    /// Field selectors.
    pub selectors: Vec<String>,
}

pub fn all() -> Vec<Sample> {
    serde_json::from_str(include_str!("samples.json")).unwrap()
}

impl Sample {
    /// That of the objects in all namespaces.
    pub fn global_path(&self) -> String {
        format!("{}/{}", self.root(), self.plural)
    }

    pub fn path(&self, namespace: &str) -> String {
        match self.namespaced {
            true => format!("{}/namespaces/{namespace}/{}", self.root(), self.plural),
            false => self.global_path(),
        }
    }

    /// kube-apiserver fills a custom kind's cache at the first request, and cannot replay what is written before.
    pub async fn wait_for_watch_cache(&self, client: &Client) {
        let path = format!("{}?watch=true&resourceVersion=0", self.global_path());
        eventually("the kind can be watched", async || {
            client.request_stream(http::Request::get(&path).body(vec![]).unwrap()).await.is_ok()
        })
        .await;
    }

    fn root(&self) -> String {
        format!("/{}/{}", if self.api_version == "v1" { "api" } else { "apis" }, self.api_version)
    }

    pub fn object(&self, namespace: &str, name: &str) -> Value {
        let text = self.object.to_string().replace("NAMESPACE", namespace);
        let mut object: Value = serde_json::from_str(&text).unwrap();
        object["apiVersion"] = json!(self.api_version);
        object["kind"] = json!(self.kind);
        object["metadata"] = json!({"name": name});
        object
    }
}

/// `Typed` has a schema, `Plain` no status subresource, and `Global` no namespaces. `Assumed` is what
/// the server in memory takes a kind to be that is not installed.
pub async fn install(client: &Client, kinds: &[&str]) {
    for kind in kinds {
        let plural = format!("{}s", kind.to_lowercase());
        let mut version = json!({
            "name": "v1", "served": true, "storage": true, "subresources": {"status": {}},
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
        });
        match *kind {
            "Typed" => {
                version["schema"]["openAPIV3Schema"] = schema();
                version["selectableFields"] = json!([{"jsonPath": ".spec.colour"}]);
            }
            "Plain" => version["subresources"] = Value::Null,
            _ => {}
        }
        let definition = json!({
            "metadata": {"name": format!("{plural}.differential.example")},
            "spec": {
                "group": "differential.example", "names": {"kind": kind, "plural": plural},
                "scope": if *kind == "Global" { "Cluster" } else { "Namespaced" },
                "versions": [version],
            },
        });
        let post = http::Request::post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
        match client.request_text(post.body(definition.to_string().into()).unwrap()).await {
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            created => _ = created.unwrap(),
        }
        eventually("the kind is served", async || {
            let served = client.list_api_group_resources("differential.example/v1").await;
            served.is_ok_and(|it| it.resources.iter().any(|it| it.name == plural))
        })
        .await;
    }
}

fn schema() -> Value {
    let part = json!({"type": "object", "required": ["name"], "properties": {
        "name": {"type": "string"}, "count": {"type": "integer", "default": 1},
    }});
    let spec = json!({"type": "object", "required": ["size"], "properties": {
        "size": {"type": "integer", "format": "int32", "minimum": 0},
        "colour": {"type": "string", "enum": ["red", "blue"], "default": "red"},
        "code": {"type": "string", "pattern": "^[a-z]+$"},
        "note": {"type": "string", "nullable": true},
        "since": {"type": "string", "format": "date-time"},
        "tags": {"type": "array", "items": {"type": "string"}, "x-kubernetes-list-type": "set"},
        "parts": {
            "type": "array", "items": part,
            "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"],
        },
        "more": {"type": "object", "additionalProperties": {"type": "integer"}},
    }});
    let status = json!({"type": "object", "properties": {
        "phase": {"type": "string"}, "count": {"type": "integer"},
    }});
    json!({"type": "object", "properties": {"spec": spec, "status": status}})
}
