//! Asks the server which objects of a collection exist, and in which versions.
//!
//! Every question is a list of metadata with no `resourceVersion`. So its answer is never stale, and
//! it needs no permission that a watch does not need.

use std::time::Duration;

use kube::api::ListParams;
use kube::core::Request;
use kube::runtime::watcher;
use kube::{Api, Client, Resource};
use serde::Deserialize;
use tokio::time::timeout;

use super::retry::no_reply;
use crate::ObjectKey;

const PAGE_SIZE: u32 = 500;

/// The objects that one watch selects, whatever their kind.
#[derive(Clone)]
pub struct Collection {
    client: Client,
    path: String,
    pub namespace: Option<String>,
    pub labels: Option<String>,
    pub fields: Option<String>,
}

/// One version of one object.
pub struct Stamp {
    pub key: ObjectKey,
    pub version: Option<String>,
}

impl Stamp {
    pub fn of(object: &impl Resource) -> Self {
        Self { key: ObjectKey::of(object), version: object.meta().resource_version.clone() }
    }

    pub fn revision(&self) -> Option<u64> {
        self.version.as_deref()?.parse().ok()
    }
}

#[derive(Default)]
pub struct Listing {
    /// The revision that the server answered from, if that is a number.
    pub revision: Option<u64>,
    pub objects: Vec<Stamp>,
}

#[derive(Deserialize)]
struct Page {
    metadata: Metadata,
    items: Option<Vec<Item>>,
}

#[derive(Deserialize)]
struct Item {
    metadata: Metadata,
}

/// Not `ObjectMeta`, whose annotations and managed fields can be most of an object.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: Option<String>,
    name: String,
    uid: String,
    resource_version: Option<String>,
    r#continue: Option<String>,
}

impl Collection {
    pub fn new<K: Resource + Clone>(api: &Api<K>, config: &watcher::Config) -> Self {
        let present = |text: Option<&str>| text.filter(|it| !it.is_empty()).map(str::to_owned);
        Self {
            client: api.clone().into_client(),
            path: api.resource_url().to_owned(),
            namespace: present(api.namespace()),
            labels: present(config.label_selector.as_deref()),
            fields: present(config.field_selector.as_deref()),
        }
    }

    /// Whether an object can leave it without being deleted.
    pub fn has_selectors(&self) -> bool {
        self.labels.is_some() || self.fields.is_some()
    }

    pub fn spans(&self, namespace: Option<&str>) -> bool {
        self.namespace.is_none() || self.namespace.as_deref() == namespace
    }

    /// All its objects. Each page has `deadline` to arrive in.
    pub async fn list(&self, deadline: Duration) -> kube::Result<Listing> {
        let params = self.params(self.fields.clone()).limit(PAGE_SIZE);
        self.pages(&self.path, params, deadline).await
    }

    /// The object with `key`'s name, if it is in the collection.
    pub async fn find(&self, key: &ObjectKey, deadline: Duration) -> kube::Result<Listing> {
        let fields: Vec<_> = self.fields.iter().cloned().chain([name_selector(key)]).collect();
        self.pages(&self.path_for(key), self.params(Some(fields.join(","))), deadline).await
    }

    /// Whether this very object exists, within the selectors or not.
    pub async fn server_has(&self, key: &ObjectKey, deadline: Duration) -> kube::Result<bool> {
        let params = ListParams::default().fields(&name_selector(key));
        let found = self.pages(&self.path_for(key), params, deadline).await?;
        Ok(found.objects.iter().any(|it| it.key == *key))
    }

    fn params(&self, field_selector: Option<String>) -> ListParams {
        ListParams { label_selector: self.labels.clone(), field_selector, ..ListParams::default() }
    }

    /// With the namespace in the path, the server reads one key and not the whole kind.
    fn path_for(&self, key: &ObjectKey) -> String {
        match (&self.namespace, key.namespace(), self.path.rsplit_once('/')) {
            (None, Some(namespace), Some((prefix, plural))) => {
                format!("{prefix}/namespaces/{namespace}/{plural}")
            }
            _ => self.path.clone(),
        }
    }

    async fn pages(
        &self,
        path: &str,
        mut params: ListParams,
        deadline: Duration,
    ) -> kube::Result<Listing> {
        let mut listing = Listing::default();
        loop {
            let request =
                Request::new(path).list_metadata(&params).map_err(kube::Error::BuildRequest)?;
            let page = timeout(deadline, self.client.request::<Page>(request)).await;
            let Page { metadata, items } = page.map_err(|_| no_reply(deadline))??;
            listing.objects.extend(items.into_iter().flatten().map(|Item { metadata: it }| {
                Stamp {
                    key: ObjectKey::new(it.namespace.as_deref(), &it.name, &it.uid),
                    version: it.resource_version,
                }
            }));
            listing.revision = metadata.resource_version.and_then(|it| it.parse().ok());
            params.continue_token = metadata.r#continue.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(listing);
            }
        }
    }
}

/// The field selector for objects with `key`'s name. Some kinds allow any character in one.
pub fn name_selector(key: &ObjectKey) -> String {
    let name = key.name().replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
    format!("metadata.name={name}")
}
