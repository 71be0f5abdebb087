//! One of the two servers, with what it has shown of each object.
//!
//! Replies are compared whole, but for what cannot be the same. Times, addresses and generated names
//! are masked. A UID or a version becomes its number in the order of first sight, so that a write
//! which makes a new version on one server alone is a difference. Of a refusal, the code and the
//! reason count.

use std::collections::BTreeMap;
use std::fmt;

use futures::{AsyncBufReadExt, StreamExt};
use kube::Client;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::samples::Sample;
use crate::support::PATIENCE;

pub const MERGE: &str = "application/merge-patch+json";

pub struct Call {
    pub method: &'static str,
    pub path: String,
    pub body: Value,
    pub content_type: &'static str,
    pub accept: &'static str,
}

impl Call {
    pub fn new(method: &'static str, path: impl Into<String>, body: Value) -> Self {
        let json = "application/json";
        Self { method, path: path.into(), body, content_type: json, accept: json }
    }

    pub fn patch(content_type: &'static str, path: String, body: Value) -> Self {
        Self { content_type, ..Self::new("PATCH", path, body) }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { method, path, body, content_type, .. } = self;
        write!(f, "{method} {path} ({content_type}) {body}")
    }
}

pub struct Reply {
    pub code: u16,
    pub text: String,
    pub comparable: Value,
    pub is_refusal_by_name: bool,
    /// Some writes change nothing but a time in `managedFields`, which counts whole seconds. Whether
    /// such a write makes a new version depends on the server's clock.
    pub has_only_new_times: bool,
}

pub struct Side {
    client: Client,
    /// It also begins each name, which keeps the objects that have no namespace apart.
    pub namespace: String,
    /// Each state of each object that a reply has shown.
    pub seen: BTreeMap<String, Vec<Value>>,
    /// That of the last page.
    pub continue_token: String,
    uids_and_versions: Vec<String>,
    /// The last `managedFields` of each object, and apart from them their times.
    records: BTreeMap<String, (Vec<Value>, Value)>,
}

impl Side {
    pub fn new(client: Client, namespace: &str) -> Self {
        let (seen, continue_token, uids_and_versions, records) = Default::default();
        Self {
            client,
            namespace: namespace.to_owned(),
            seen,
            continue_token,
            uids_and_versions,
            records,
        }
    }

    pub fn name(&self, short: &str) -> String {
        format!("{}-{short}", self.namespace)
    }

    /// Of an object that a watch for the web tier sees too.
    pub fn marker(&self, sample: &Sample, short: &str) -> Call {
        let mut object = sample.object(&self.namespace, &self.name(short));
        object["metadata"]["labels"] = json!({"tier": "web"});
        Call::new("POST", sample.path(&self.namespace), object)
    }

    pub async fn send(&mut self, call: &Call) -> Reply {
        let body = if call.body.is_null() { String::new() } else { call.body.to_string() };
        let request = http::Request::builder().method(call.method).uri(&call.path);
        let request =
            request.header("content-type", call.content_type).header("accept", call.accept);
        let reply =
            self.client.send(request.body(body.into_bytes().into()).unwrap()).await.unwrap();
        let code = reply.status().as_u16();
        let text =
            String::from_utf8(reply.into_body().collect_bytes().await.unwrap().into()).unwrap();
        let mut body: Value = serde_json::from_str(&text).unwrap_or(json!({"reason": "NotFound"}));
        let is_refusal_by_name = code == 400 && text.contains("in memory does not support");
        let mut has_only_new_times = false;
        if body.get("items") == Some(&Value::Null) {
            body["items"] = json!([]);
        }
        if code >= 400 {
            body = json!(body["reason"].as_str().unwrap_or_default());
        } else if let Some(items) = body.get_mut("items").and_then(Value::as_array_mut) {
            items.retain(|item| self.is_ours(item));
            items.iter_mut().for_each(|item| self.mask(item));
            let token = body["metadata"]["continue"].as_str().unwrap_or_default();
            if !token.is_empty() {
                self.continue_token = token.to_owned();
            }
            body["metadata"] = json!({"continues": !token.is_empty()});
        } else {
            if let (Some(name), false) =
                (body["metadata"]["name"].as_str(), call.accept.contains("as="))
            {
                self.seen.entry(name.to_owned()).or_default().push(body.clone());
            }
            has_only_new_times =
                !call.path.contains("dryRun") && self.has_only_new_times(&body["metadata"]);
            self.mask(&mut body);
        }
        Reply {
            code,
            text,
            comparable: json!({"code": code, "body": body}),
            is_refusal_by_name,
            has_only_new_times,
        }
    }

    /// Those between the two markers.
    pub async fn events(&mut self, sample: &Sample, query: &str) -> Value {
        let version_of =
            |object: &Value| object["metadata"]["resourceVersion"].as_str().map(str::to_owned);
        let mut version = version_of(&self.seen[&self.name("first")][0]).unwrap();
        let (client, path, mut events) =
            (self.client.clone(), sample.path(&self.namespace), Vec::new());
        // The real server may end a watch at any time, as when its reader is slow.
        loop {
            let request =
                http::Request::get(format!("{path}?watch=true&resourceVersion={version}{query}"));
            let stream = client.request_stream(request.body(vec![]).unwrap()).await;
            let mut lines = Box::pin(stream.unwrap().lines());
            while let Some(line) = timeout(PATIENCE, lines.next()).await.expect("the last event") {
                let mut event: Value = serde_json::from_str(&line.unwrap()).unwrap();
                assert_ne!(event["type"], "ERROR", "a watch of {path} failed: {event}");
                version = version_of(&event["object"]).unwrap();
                if event["object"]["metadata"]["name"] == self.name("last") {
                    return events.into();
                }
                if self.is_ours(&event["object"]) {
                    self.mask(&mut event["object"]);
                    events.push(event);
                }
            }
        }
    }

    /// The real server has few addresses for Services, and other tests list Nodes.
    pub async fn clean_up(&mut self, sample: &Sample) {
        for name in Vec::from_iter(self.seen.keys().cloned()) {
            let path = format!("{}/{name}", sample.path(&self.namespace));
            let options = json!({"propagationPolicy": "Background", "gracePeriodSeconds": 0});
            self.send(&Call::patch(MERGE, path.clone(), json!({"metadata": {"finalizers": null}})))
                .await;
            self.send(&Call::new("DELETE", path, options)).await;
        }
    }

    fn has_only_new_times(&mut self, metadata: &Value) -> bool {
        let Some(name) = metadata["name"].as_str() else { return false };
        let mut record = metadata["managedFields"].as_array().cloned().unwrap_or_default();
        record.sort_by_key(writer);
        let times = record.iter_mut().map(|entry| entry["time"].take()).collect();
        let now = (record, times);
        let before = self.records.insert(name.to_owned(), now.clone());
        before.is_some_and(|before| before.0 == now.0 && before.1 != now.1)
    }

    fn is_ours(&self, object: &Value) -> bool {
        object["metadata"]["name"].as_str().is_some_and(|name| name.contains(&self.name("")))
    }

    fn mask(&mut self, object: &mut Value) {
        let metadata = &object["metadata"];
        if let (Some(name), Some(prefix)) =
            (metadata["name"].as_str(), metadata["generateName"].as_str())
        {
            let masked = format!("{prefix}{}", "x".repeat(name.len() - prefix.len()));
            *object = serde_json::from_str(&object.to_string().replace(name, &masked)).unwrap();
        }
        let is_custom = object["apiVersion"] == "differential.example/v1";
        self.mask_fields(object, is_custom);
        if let Some(entries) =
            object["metadata"].get_mut("managedFields").and_then(Value::as_array_mut)
        {
            entries.sort_by_key(writer);
        }
    }

    fn mask_fields(&mut self, value: &mut Value, keeps_nulls: bool) {
        let fields = match value {
            Value::Array(items) => {
                return items.iter_mut().for_each(|it| self.mask_fields(it, keeps_nulls));
            }
            Value::Object(fields) => fields,
            _ => return,
        };
        // Go writes some absent fields as null.
        fields.retain(|_, field| keeps_nulls || !field.is_null());
        for (name, field) in fields {
            match (&**name, field.as_str()) {
                (name, Some(text)) if name.ends_with("uid") || name == "resourceVersion" => {
                    let known = self.uids_and_versions.iter().position(|it| it == text);
                    if known.is_none() {
                        self.uids_and_versions.push(text.to_owned());
                    }
                    *field = known.unwrap_or(self.uids_and_versions.len() - 1).into();
                }
                (
                    "time" | "creationTimestamp" | "deletionTimestamp" | "lastPhaseTransitionTime",
                    _,
                ) => {
                    *field = "TIME".into();
                }
                ("clusterIP", Some("None")) => {}
                ("clusterIP" | "clusterIPs" | "nodePort", _) => *field = "ADDRESS".into(),
                _ => self.mask_fields(field, keeps_nulls),
            }
        }
    }
}

/// The servers sort the entries of `managedFields` by time.
fn writer(entry: &Value) -> [String; 3] {
    ["manager", "operation", "subresource"].map(|field| entry[field].to_string())
}

pub fn first_difference(ours: &Value, theirs: &Value) -> Option<String> {
    fn at(path: String, ours: Option<&Value>, theirs: Option<&Value>) -> Option<String> {
        match (ours, theirs) {
            _ if ours == theirs => None,
            (Some(Value::Object(a)), Some(Value::Object(b))) => a
                .keys()
                .chain(b.keys())
                .find_map(|it| at(format!("{path}.{it}"), a.get(it), b.get(it))),
            (Some(Value::Array(a)), Some(Value::Array(b))) => (0..a.len().max(b.len()))
                .find_map(|it| at(format!("{path}[{it}]"), a.get(it), b.get(it))),
            _ => {
                let [ours, theirs] =
                    [ours, theirs].map(|it| it.map_or("absent".into(), Value::to_string));
                Some(format!("{path} is {ours} in memory, and really {theirs}"))
            }
        }
    }
    at(String::new(), Some(ours), Some(theirs))
}
