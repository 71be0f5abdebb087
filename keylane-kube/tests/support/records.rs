//! What the server itself recorded: every revision in etcd, and every request in the audit log.
//! Both outlive a restart of the API server, and neither relies on the code under test.

use std::collections::HashSet;

use futures::{AsyncBufReadExt, StreamExt};
use k8s_openapi::ByteString;
use kube::{Client, Config, Resource, ResourceExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Host, Namespace};

/// One write that the server committed.
#[derive(Clone, Debug)]
pub struct Revision<K> {
    /// Its place in the order of all writes, of every kind. This is the `resourceVersion`.
    pub number: u64,
    /// The object as written, or as it last was if `deleted`.
    pub object: K,
    pub deleted: bool,
}

/// One request that the server answered.
#[derive(Clone, Debug)]
pub struct Request {
    /// `get`, `list`, `watch`, `create`, `update`, `patch` or `delete`.
    pub verb: String,
    /// For example `hosts` or `leases`, also for a subresource.
    pub resource: String,
    /// Empty unless the client sets the header.
    pub user_agent: String,
    pub code: u64,
}

#[derive(Deserialize)]
struct WatchReply {
    result: WatchResult,
}

#[derive(Deserialize)]
struct WatchResult {
    header: Header,
    #[serde(default)]
    events: Vec<Event>,
}

#[derive(Deserialize)]
struct Header {
    revision: String,
}

#[derive(Deserialize)]
struct Event {
    kv: KeyValue,
}

#[derive(Deserialize)]
struct KeyValue {
    key: ByteString,
    mod_revision: String,
    /// Absent from a delete.
    value: Option<ByteString>,
}

impl Namespace {
    /// Every write so far to an object of kind `K` in this namespace, in the order of commit.
    pub async fn history<K>(&self) -> Vec<Revision<K>>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned,
    {
        self.history_in(&format!("/{}/{}/", K::plural(&()), self.name)).await
    }

    /// The same for any folder of etcd, since this namespace was created.
    pub async fn history_in<K>(&self, folder: &str) -> Vec<Revision<K>>
    where
        K: Resource + Clone + DeserializeOwned,
    {
        let mut history = Vec::<Revision<K>>::new();
        for KeyValue { key, mod_revision, value } in self.all_writes().await {
            let key = String::from_utf8(key.0).unwrap();
            let Some((_, name)) = key.split_once(folder) else { continue };
            let object = match &value {
                Some(json) => serde_json::from_slice(&json.0).unwrap(),
                None => {
                    let last = history.iter().rfind(|past| past.object.name_any() == name);
                    last.expect("a deleted object was once created").object.clone()
                }
            };
            let number = mod_revision.parse().unwrap();
            history.push(Revision { number, object, deleted: value.is_none() });
        }
        history
    }

    /// Replays all keys, because only then does the newest revision show where to stop.
    async fn all_writes(&self) -> Vec<KeyValue> {
        let url = std::fs::read_to_string(self.cluster_folder.join("etcd-url")).unwrap();
        let etcd = Client::try_from(Config::new(url.trim().parse().unwrap())).unwrap();
        let all_keys = ByteString(vec![0]);
        let watch = json!({"create_request": {
            "key": all_keys, "range_end": all_keys, "start_revision": self.created_at_revision,
            // Other tests write large objects, and etcd's gateway passes no reply of over 4 MB.
            "fragment": true,
        }});
        let request = http::Request::post("/v3/watch").body(watch.to_string().into()).unwrap();
        let mut lines = Box::pin(etcd.request_stream(request).await.unwrap().lines());
        let mut next_reply = async || {
            let line = lines.next().await.expect("etcd keeps the watch open").unwrap();
            serde_json::from_str::<WatchReply>(&line).unwrap().result
        };

        let newest: u64 = next_reply().await.header.revision.parse().unwrap();
        let mut writes = Vec::<KeyValue>::new();
        while writes.last().is_none_or(|last| last.mod_revision.parse::<u64>().unwrap() < newest) {
            writes.extend(next_reply().await.events.into_iter().map(|event| event.kv));
        }
        writes
    }

    /// Every request so far in this namespace. A watch counts once, when it starts.
    pub fn requests(&self) -> Vec<Request> {
        let log = std::fs::read_to_string(self.cluster_folder.join("audit.log")).unwrap();
        let here = format!(r#""namespace":"{}""#, self.name);
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        log.lines()
            .filter(|line| line.contains(&here))
            // The last line may be half written.
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|entry| (entry["verb"] == "watch") == (entry["stage"] == "ResponseStarted"))
            .map(|entry| Request {
                verb: text(&entry["verb"]),
                resource: text(&entry["objectRef"]["resource"]),
                user_agent: text(&entry["userAgent"]),
                code: entry["responseStatus"]["code"].as_u64().unwrap_or_default(),
            })
            .collect()
    }
}

/// The most hosts that were provisioning at any one revision.
pub fn peak_provisioning(history: &[Revision<Host>]) -> usize {
    let mut provisioning = HashSet::new();
    let counts = history.iter().map(|Revision { object, deleted, .. }| {
        if object.is_provisioning() && !deleted {
            provisioning.insert(object.uid());
        } else {
            provisioning.remove(&object.uid());
        }
        provisioning.len()
    });
    counts.max().unwrap_or(0)
}
